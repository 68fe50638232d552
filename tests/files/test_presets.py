import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.support import ROOT
from workbench.files.presets.loading import parse_preset, preset_from_bytes

LOGITS = np.random.default_rng(0).normal(0, 2, 80)
TAVERN = {
    "temp": 1.5,
    "min_p": 0.1,
    "top_k": 0,
    "top_p": 1,
    "rep_pen": 1,
    "rep_pen_slope": 1,
    "dry_sequence_breakers": '["\\n", ":"]',
    "logit_bias": [],
    "sampler_priority": ["temperature", "top_k", "min_p"],
    "samplers": ["top_k", "typ_p", "tfs_z", "typical_p", "min_p", "temperature"],
    "sampler_order": [6, 2, 5, 0, 1, 3, 4],
}


def read(fields, name="preset.json", engine=None):
    return parse_preset(json.dumps(fields), name, engine)


def names(preset):
    return [stage.name for stage in preset.sampler.stages]


def statuses(preset):
    return {field.name: field.status for field in preset.fields}


def test_generation_config_implies_greedy_and_the_top_50():
    greedy = read({"temperature": 0.7}, "generation_config.json")
    assert greedy.sampler.probs(LOGITS).max() == 1
    assert statuses(greedy) == {
        "temperature": "unsupported",
        "do_sample": "defaulted",
        "top_k": "defaulted",
    }
    moved = read({"temperature": 0.7}, "generation_config.json", "vllm")
    assert (moved.sampler.probs(LOGITS).max(), statuses(moved)["temperature"]) == (1, "unsupported")
    sampled = read({"do_sample": True, "suppress_tokens": [3], "num_beams": 4, "length_penalty": 1})
    assert np.count_nonzero(sampled.sampler.probs(LOGITS)) == 50
    assert sampled.sampler.settings["logit_bias"] == {3: -math.inf}
    assert list(sampled.lost) == ["num_beams"]


@pytest.mark.parametrize("dress", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_modelfile(dress):
    text = '''# A comment
from llama3
SYSTEM """Be brief.
PARAMETER temperature 9
"""
parameter\tTemperature  0
PARAMETER stop "<|end|>"
PARAMETER stop User:
PARAMETER num_predict -1
PARAMETER mirostat 2
'''
    preset = preset_from_bytes(dress(text).encode(), "mine")
    assert preset.sampler == wb.Sampler(
        "ollama", temperature=0, top_k=40, top_p=0.9, repeat_last_n=64
    )
    assert preset.options == {"stop": ["<|end|>", "User:"]}
    assert preset.system == "Be brief.\nPARAMETER temperature 9\n"
    assert list(preset.lost) == ["mirostat"]


def test_a_modelfile_as_ollama_shows_it():
    text = 'FROM x\nTEMPLATE "{{ .System }}\nuser:\n"\nSYSTEM "One\ntwo"\nPARAMETER top_k 3\n'
    text += "RENDERER qwen3\nPARSER qwen3\nDRAFT ./small\n"
    preset = parse_preset(text, "Modelfile")
    assert (preset.system, preset.sampler.settings["top_k"]) == ("One\ntwo", 3)
    assert not preset.lost


def test_a_llama_cpp_command_line_equals_its_request():
    command = parse_preset(
        "./llama-cli -m x.gguf --jinja --temp=1.2 --top-k -1 --typical 0.9 -n 9 \\\n"
        " --samplers 'temperature;typ_p;top_p' -l 5-inf -l 6+1.5 -p 'a # b' # --top-p 0.1"
    )
    fields = {"temperature": 1.2, "top_k": 0, "typical_p": 0.9, "n_predict": 9.0}
    request = read(
        fields
        | {"logit_bias": [[5, False], [6, 1.5]], "samplers": ["temperature", "typ_p", "top_p"]}
    )
    assert command.sampler == request.sampler
    assert names(command) == ["logit_bias", "temperature", "typical", "top_p"]
    assert command.options == request.options == {"max_tokens": 9}
    assert statuses(command)["top_p"] == "defaulted"
    assert "min_p" not in command.sampler.settings
    assert names(parse_preset("--sampling-seq tk")) == ["temperature", "top_k"]


def test_an_openai_request_asks_for_the_engine_only_where_it_matters():
    request = {"model": "m", "messages": [], "temperature": 0.7}
    assert read(request).sampler == wb.Sampler(temperature=0.7)
    with pytest.raises(wb.WorkbenchError, match=r"temperature and top_p\. Pass engine="):
        read(request | {"top_p": 0.9})
    assert read(request, engine="llama.cpp").sampler.settings["min_p"] == 0.05


def test_tgi_translates_an_openai_request():
    request = {"messages": [], "temperature": 0, "presence_penalty": -0.5}
    assert read(request, engine="tgi").sampler.settings["repeat_penalty"] == 1.5
    assert read(request, engine="tgi").sampler.probs(LOGITS).max() == 1
    np.testing.assert_allclose(
        read(request | {"top_p": 0.9}, engine="tgi").sampler.probs(LOGITS),
        wb.Sampler(top_p=0.9).probs(LOGITS),
    )


def test_webui_units_order_and_window():
    text = "eta_cutoff: 3\nTemperature: 2\ntemperature_last: true\nrepetition_penalty: 1.1\n"
    preset = parse_preset(text, "p.yaml")
    assert names(preset) == ["penalties", "eta", "temperature"]
    assert preset.sampler.settings["eta_cutoff"] == 3e-4
    assert preset.sampler.settings["repeat_last_n"] == 1024
    everything = parse_preset(text + "repetition_penalty_range: 0", "p.yaml")
    assert everything.sampler.settings["repeat_last_n"] == -1


def test_webui_dynamic_temperature():
    text = "dynamic_temperature: true\ndynatemp_low: 0.5\ndynatemp_high: 1.5\n"
    np.testing.assert_allclose(
        parse_preset(text).sampler.probs(LOGITS), wb.Sampler(dynatemp_range=0.5).probs(LOGITS)
    )


@pytest.mark.parametrize(
    ("engine", "first"),
    [("transformers", "temperature"), ("llama.cpp", "min_p"), ("koboldcpp", "min_p")],
)
def test_sillytavern_follows_the_back_ends_own_order_field(engine, first):
    preset = read(TAVERN, engine=engine)
    assert next(name for name in names(preset) if name in ("temperature", "min_p")) == first
    assert statuses(preset).keys() >= TAVERN.keys()
    assert not preset.lost


def test_sillytavern_adds_the_stages_that_an_older_list_lacks():
    fields = {"temp": 0.5, "rep_pen": 1.3, "top_k": 5, "genamt": 12, "max_length": 4096}
    preset = read(fields | {"samplers": ["temperature", "top_k"]}, engine="llama.cpp")
    assert names(preset)[0] == "penalties"
    assert names(preset).index("temperature") < names(preset).index("top_k")
    assert (preset.options, preset.lost) == ({"max_tokens": 12}, {})
    # The web UI by itself would run the min-p that is left out first.
    fields = {"temp": 2, "min_p": 0.1, "sampler_priority": ["temperature"]}
    assert names(read(fields, engine="transformers")) == ["temperature", "min_p"]


def test_a_bias_may_name_text():
    request = read({"n_predict": 1, "logit_bias": [["Hi", -2], [7, False]]})
    assert request.sampler.settings["logit_bias"] == {"Hi": -2, 7: -math.inf}
    entries = [{"text": text, "value": 1} for text in ("cat", "{dog}", "[4, 5]", "")]
    tavern = read({"temp": 1, "logit_bias": entries})
    assert tavern.sampler.settings["logit_bias"] == dict.fromkeys([" cat", "dog", 4, 5], 1)


@pytest.mark.parametrize("engine", [None, "llama.cpp"])
def test_the_web_ui_has_adaptive_p_off_at_zero(engine):
    np.testing.assert_array_equal(
        parse_preset("adaptive_target: 0\ntop_p: 0.8", "p.yaml", engine).sampler.probs(LOGITS),
        parse_preset("top_p: 0.8", "p.yaml", engine).sampler.probs(LOGITS),
    )


def test_both_layouts_of_lm_studio():
    stated = {
        "temperature": 0.2,
        "topKSampling": 7,
        "repeatPenalty": {"checked": False, "value": 1.4},
        "maxPredictedTokens": {"checked": True, "value": 9},
        "llama.presencePenalty": {"checked": True, "value": 0.5},
        "stopStrings": ["END"],
        "systemPrompt": "Be kind.",
    }
    entries = [{"key": f"llm.prediction.{key}", "value": value} for key, value in stated.items()]
    old = {"temp": 0.2, "top_k": 7, "repeat_penalty": 1, "n_predict": 9, "presence_penalty": 0.5}
    old |= {"antiprompt": ["END"], "pre_prompt": "Be kind."}
    expected = wb.Sampler(
        "llama.cpp", temperature=0.2, top_k=7, top_p=0.95, min_p=0.05, presence_penalty=0.5
    )
    for preset in read({"operation": {"fields": entries}}), read({"inference_params": old}):
        assert (preset.format, preset.system, preset.lost) == ("LM Studio", "Be kind.", {})
        assert preset.options == {"max_tokens": 9, "stop": ["END"]}
        assert preset.sampler == expected.replace(repeat_penalty=1)


@pytest.mark.parametrize(
    "text",
    [
        '{"content": "a", "prompt": "b", "generation_settings": {"temperature": 0.2}}',
        '{"model": "m", "seed": 3, "choices": [{"text": "a"}]}',
        '{"model": "m", "response": "a", "done": false}\n{"model": "m", "done": true}',
        'data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]',
        'data: {"content": "a", "stop": false}',
    ],
)
def test_a_response_is_no_preset(text):
    with pytest.raises(wb.WorkbenchError, match=r"wb\.load_trace"):
        parse_preset(text, "saved.json")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "is empty"), ("top_p: 0.5".encode("utf-16"), "not UTF-8"), (b" " * 2**25, "limit")],
    ids=["empty", "utf-16", "large"],
)
def test_an_upload_has_the_checks_of_a_file(data, message):
    with pytest.raises(wb.WorkbenchError, match=rf"up\.yaml.*{message}"):
        preset_from_bytes(data, "up.yaml")


def test_a_models_defaults_beat_those_that_the_engine_implies():
    model = wb.tiny()
    model.generation_config = {"top_k": 7, "temperature": 0.1}
    sampler = wb.Sampler.for_model(model, parse_preset("PARAMETER temperature 0.5"))
    assert sampler.settings.items() >= {"temperature": 0.5, "top_k": 7, "top_p": 0.9}.items()


@pytest.mark.parametrize(
    ("name", "engine"),
    [("Modelfile", None), ("p.yaml", None), ("p.json", None), ("p.json", "vllm")],
)
def test_a_setting_that_the_preset_turns_off_stays_off_over_a_model(name, engine):
    off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    off |= {"repeat_penalty": 1, "presence_penalty": 0}
    text = json.dumps({k.replace("repeat", "repetition"): v for k, v in off.items()})
    if name == "Modelfile":
        text = "\n".join(f"PARAMETER {k} {v}" for k, v in off.items())
    config = {"temperature": 0.5, "min_p": 0.1, "repetition_penalty": 1.3}
    model = SimpleNamespace(model_type="qwen3_5", generation_config=config)
    sampler = wb.Sampler.for_model(model, parse_preset(text, name, engine))
    assert {sampler.sources[setting] for setting in off} == {"preset"}
    np.testing.assert_allclose(sampler.probs(LOGITS, [1], [2]), wb.Sampler().probs(LOGITS))


def test_a_file_that_leaves_everything_to_its_engine_is_a_preset():
    assert parse_preset("llama-server -m x.gguf").sampler.settings["top_k"] == 40
    assert read({"messages": []}, engine="ollama").sampler.settings["top_p"] == 0.9
    assert parse_preset("min_p: 0.1", "p.yaml", "tgi").lost == {"min_p": "tgi lacks it"}


def test_a_request_is_no_generation_config():
    preset = read({"prompt": "Hi", "temperature": 0.5, "max_new_tokens": 5}, engine="vllm")
    assert preset.sampler == wb.Sampler("vllm", temperature=0.5)


def test_a_misspelt_field_is_reported_as_text():
    preset = parse_preset("top_p: 0.5\ntemprature: <b>", "p.yaml")
    assert "Did you mean 'temperature'" in preset.lost["temprature"]
    assert "&lt;b&gt;" in preset._repr_html_()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.json", json.dumps(TAVERN), "engine="),
        ("p.json", "[1]", "names with values"),
        ("p.json", '{"do_sample": true, "top_p": 7}', "top_p must be"),
        ("p.json", '{"colour": "red"}', "no sampling setting"),
        ("p.json", '{"repeat_penalty": 1.1, "repetition_penalty": 1.2}', "disagree"),
        ("p.yaml", "a: &x [1]\nb: *x", "alias"),
        ("p.yaml", "top_p: 0,9", "top_p must be"),
        ("Modelfile", 'FROM x\nSYSTEM """open', "Line 2"),
        ("run.sh", "llama-cli --samplers 'top_k;top_q'", "top_q"),
        ("run.sh", "python -m vllm.entrypoints.openai.api_server --seed 1", "only llama.cpp"),
        ("p.json", '{"operation": {"fields": [3]}}', "LM Studio"),
        ("p.json", '{"temp": 1, "logit_bias": [3]}', "logit_bias"),
        ("p.json", '{"n_predict": 1, "logit_bias": [["42", 1]]}', "the text '42'"),
        ("p.json", '{"temp": 1, "logit_bias": [{"text": "{42}", "value": 1}]}', "the text '42'"),
        ("notes.txt", "Dear diary", "no sampling setting"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_preset_is_named(name, text, message):
    with pytest.raises(wb.WorkbenchError, match=f"{name}: .*{message}"):
        parse_preset(text, name)


@pytest.mark.parametrize("path", sorted((ROOT / "data/presets").iterdir()), ids=lambda p: p.name)
def test_bundled_presets_lose_nothing(path):
    preset = wb.load_preset(path)
    assert not preset.lost
    assert "applied" in set(preset.to_frame()["status"])


def test_a_requests_rules_for_ending_become_options():
    ending = {"min_tokens": 3, "stop_token_ids": [5], "ignore_eos": True}
    assert read({"temperature": 0.5, **ending}, engine="vllm").options == ending
    banning = read({"n_predict": 9, "ignore_eos": True, "min_tokens": 0}, engine="llama.cpp")
    assert (banning.options, list(banning.lost)) == ({"max_tokens": 9}, ["ignore_eos"])


def test_a_negative_value_that_means_off_is_not_lost_in_a_move():
    request = {"n_probs": 1, "top_n_sigma": -1, "adaptive_target": -0.5}
    assert read(request, engine="ollama").lost == {}
