import math
from types import SimpleNamespace

import pytest

import workbench as wb
from workbench.sampling.engines.defaults import from_generation_config

ROW = [2.0, 1.0, 0.0]


def resolve(explicit, generation_config=None, model_type=None, **options):
    model = SimpleNamespace(generation_config=generation_config, model_type=model_type)
    return wb.Sampler.for_model(model, **options, **explicit)


def test_each_layer_beats_those_below_it():
    model = SimpleNamespace(
        model_type="qwen3_5_moe", generation_config={"temperature": 0.3, "top_p": 0.4, "top_k": 7}
    )
    preset = wb.Sampler("llama.cpp", temperature=0.2, top_p=0.5)
    sampler = wb.Sampler.for_model(model, preset, temperature=0, min_p=None)
    found = {name: (value, sampler.sources[name]) for name, value in sampler.settings.items()}
    assert found == {
        "temperature": (0, "explicit"),
        "top_p": (0.5, "preset"),
        "top_k": (7, "generation_config.json"),
        "presence_penalty": (1.5, "Qwen3.5 profile"),
        "repeat_last_n": (64, "Qwen3.5 profile"),
        "repeat_penalty": (1, "Qwen3.5 profile"),
        "min_p": (0.05, "llama.cpp default"),
    }
    assert wb.Sampler.from_json(sampler.to_json()).sources == sampler.sources
    assert sampler.replace(top_k=3).sources == {**sampler.sources, "top_k": "explicit"}


def test_what_a_preset_only_implies_ranks_below_the_model():
    preset = wb.Sampler("ollama", top_k=40, top_p=0.9).with_sources({"top_k": "ollama default"})
    sampler = resolve({}, preset=preset, generation_config={"top_k": 5, "top_p": 0.1})
    assert (sampler.settings["top_k"], sampler.settings["top_p"]) == (5, 0.9)


@pytest.mark.parametrize(
    "think, expected", [(None, (1, 0.95)), (True, (1, 0.95)), (False, (0.7, 0.8))]
)
def test_qwen_profile(think, expected):
    found = resolve({}, model_type="qwen3_5", think=think).settings
    assert (found["temperature"], found["top_p"], found["top_k"]) == (*expected, 20)


def test_a_model_that_says_nothing_is_sampled_as_it_is():
    sampler = resolve({}, generation_config={"eos_token_id": 2}, model_type="llama")
    assert (sampler.settings, sampler.sources) == ({"temperature": 1}, {"temperature": "default"})


@pytest.mark.parametrize("engine", [None, "transformers", "tgi", "llama.cpp", "vllm"])
def test_greedy_and_sampling_override_each_other_on_any_engine(engine):
    greedy, sampling = {"do_sample": False}, {"do_sample": True, "temperature": 0.9, "top_k": 2}
    assert resolve({}, generation_config=greedy, engine=engine).probs(ROW)[0] == 1
    assert resolve({"top_k": 2}, generation_config=greedy, engine=engine).probs(ROW)[0] < 1
    assert resolve({"temperature": 0}, generation_config=sampling, engine=engine).probs(ROW)[0] == 1


def test_a_default_that_the_engine_lacks_is_labelled_and_a_request_is_refused():
    sampler = resolve({}, model_type="qwen3_5", engine="transformers").replace(top_k=3)
    assert "Qwen3.5" in wb.Sampler.from_json(sampler.to_json()).ignored["presence_penalty"]
    with pytest.raises(wb.WorkbenchError, match="no presence_penalty"):
        resolve({"presence_penalty": 1}, engine="transformers")


def test_a_presets_order_holds():
    preset = wb.Sampler("llama.cpp", order=["temperature", "top_k"], temperature=2)
    sampler = resolve({"min_p": 0.1}, preset=preset)
    assert [stage.name for stage in sampler.stages] == ["min_p", "temperature", "top_k"]
    assert "top_p" in sampler.ignored


def test_biases_in_a_generation_config():
    config = {"suppress_tokens": [1], "bad_words_ids": [[2], [3, 4]], "sequence_bias": [[[5], 2.0]]}
    settings, _ = from_generation_config(config)
    assert settings == {"logit_bias": {1: -math.inf, 2: -math.inf, 5: 2}}
    assert list(resolve({}, generation_config=config).ignored) == ["bad_words_ids"]
    with pytest.raises(wb.WorkbenchError, match="suppress_tokens"):
        from_generation_config({"suppress_tokens": 5})
