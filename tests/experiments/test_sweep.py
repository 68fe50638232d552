import gc
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import examples
from workbench.experiments.analysis.sweep_run import SweepRun

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model():
    return wb.tiny("llama")


@wb.stage
def favour(candidates, history, bonus=0.0):
    return candidates.logits + bonus * (candidates.ids % 2)


def assert_equals_generate(model, results, **options):
    for variant, run in results.rows.values():
        alone = wb.generate(
            model,
            run.prompt,
            variant.sampler,
            seed=run.seed,
            cache_policy=variant.policy,
            **options,
        )
        assert (list(run.tokens), run.text) == (alone.tokens, alone.text)
        assert (run.answer, run.finish_reason) == (alone.answer, alone.finish_reason)


@settings(max_examples=examples(6))
@given(
    st.sampled_from(["llama", "mamba2", "gemma3_text"]),
    st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=3),
    st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=2),
    st.sampled_from([0, 2**28]),
)
def test_every_run_equals_the_same_call_of_generate(architecture, prompts, seeds, max_bytes):
    model = wb.tiny(architecture)
    samplers = [*wb.grid(temperature=[0, 1], repeat_penalty=[None, 1.5]), wb.Sampler(mirostat=2)]
    results = wb.sweep(model, prompts, samplers, seeds=seeds, max_tokens=5, max_bytes=max_bytes)
    frame = results.to_frame()
    rows = [(prompt, seed) for prompt in prompts for _ in samplers for seed in seeds]
    assert list(zip(frame.prompt, frame.seed, strict=True)) == rows
    assert_equals_generate(model, results, max_tokens=5)


@pytest.mark.parametrize(
    "options",
    [
        {"stop": list("abcdefghijklmnopqrstuvwxyz")},
        {"chat": True},
        {"think": True, "think_budget": 2},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
    ],
)
def test_options_mean_what_they_do_to_generate(model, options):
    samplers = wb.grid(temperature=[0.5, 1])
    results = wb.sweep(model, ["x", CHAT], samplers, seeds=[0, 1], max_tokens=14, **options)
    assert_equals_generate(model, results, max_tokens=14, **options)
    assert results.trace(5).tokens == results.to_frame().tokens[5]


def test_cache_policies_are_an_axis(model):
    results = wb.sweep(model, "a long prompt", max_tokens=12, cache_policy=[None, "q4", "window2"])
    frame = results.to_frame()
    assert list(frame.cache_policy) == ["exact", "q4", "window2"]
    assert frame.perplexity.nunique() == 3
    assert_equals_generate(model, results, max_tokens=12)
    assert results.trace(2).meta["policy"] == "window2"


@pytest.mark.parametrize("architecture", ["llama", "mamba2", "gemma3_text"])
def test_each_distinct_prefix_goes_through_the_model_once(architecture):
    model, opening = wb.tiny(architecture), "The same long opening for all, then "
    prompts = [opening + "zebras", opening + "an ant", opening + "an owl"]
    results = wb.sweep(model, prompts, wb.grid(temperature=[0, 0.9, 1]), seeds=[0, 1], max_tokens=6)
    texts = [(*run.prompt.encode(), *run.tokens[:-1]) for _, run in results.rows.values()]
    prefixes = {text[: n + 1] for text in texts for n in range(len(text))}
    assert results.work.computed == model.tokens_processed == len(prefixes)
    assert results.work.separately == sum(map(len, texts))


def test_run_metrics_agree_with_the_logits(model):
    sampler = wb.Sampler(top_k=3)
    results = wb.sweep(model, "abc", sampler, max_tokens=8)
    row, trace = results.to_frame().iloc[0], results.trace(0)
    logits = np.array([trace.logits(step) for step in range(8)], float)
    raw = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    assert row.perplexity == pytest.approx(np.prod(raw[range(8), row.tokens]) ** (-1 / 8), 1e-4)
    assert row.distortion == pytest.approx(-np.log(np.sort(raw)[:, -3:].sum(axis=1)).mean(), 1e-4)


def test_prompts_keep_their_form_and_repeats_are_run_and_counted_once(model):
    prompts = ["ab", CHAT, "ab", [97, 98], [1, 2]]
    results = wb.sweep(model, prompts, seeds=[3, 3], max_tokens=4)
    frame = results.to_frame()
    assert list(frame.prompt[::2]) == prompts
    assert list(frame.prompt_index[::2]) == [0, 1, 0, 0, 2]
    assert results.work.ran == results.summary().to_frame().runs[0] == 3


@pytest.mark.parametrize("prompt", ["abc", CHAT, [1, 2, 3], np.array([1, 2, 3])])
def test_one_prompt_needs_no_list_around_it(model, prompt):
    assert len(wb.sweep(model, prompt, max_tokens=1)) == 1


def test_no_tokenizer_and_no_tokens_are_fine(model):
    bare = wb.Model(model.module)
    assert_equals_generate(bare, wb.sweep(bare, [[1], [2]], max_tokens=3), max_tokens=3)
    empty = wb.sweep(model, ["a", "b"], max_tokens=0)
    assert empty.to_frame().perplexity.isna().all()
    assert empty.summary().to_frame().length[0] == 0


def test_grids_over_an_engine_a_base_and_a_stage():
    assert wb.grid(temperature=[0.5, 1], top_k=[None, 2], min_p=0.1) == [
        wb.Sampler(temperature=t, top_k=k, min_p=0.1) for t in (0.5, 1) for k in (None, 2)
    ]
    assert wb.grid(engine=["vllm", None], top_k=2) == [
        wb.Sampler(e, top_k=2) for e in ("vllm", None)
    ]
    assert wb.grid("vllm", top_k=np.array([2])) == [wb.Sampler("vllm", top_k=2)]
    assert wb.grid(wb.Sampler("vllm", top_k=2), top_p=[0.5]) == [
        wb.Sampler("vllm", top_k=2, top_p=0.5)
    ]
    assert wb.grid(favour, bonus=[1, 2]) == [wb.Sampler.chain(favour(b)) for b in (1, 2)]


def test_columns_always_tell_settings_apart(model):
    def axes(samplers):
        return wb.sweep(model, "a", samplers, max_tokens=1).axes

    assert axes(wb.grid(favour, bonus=[1, 2])) == {"bonus": [1, 2]}
    assert axes(wb.grid(top_k=[None, 2], min_p=0.1)) == {"top_k": [None, 2]}
    assert axes({"a": wb.Sampler(), "b": wb.Sampler(top_k=2)}) == {"sampler": ["a", "b"]}
    orders = [["top_p", "temperature"], ["temperature", "top_p"]]
    assert axes(wb.grid(order=orders, top_p=0.5, temperature=2)) == {
        "sampler": ["top_p → temperature", "temperature → top_p"]
    }
    twins = [wb.Sampler.chain(wb.stage(lambda c, h, *, n=n: c.logits * n)) for n in (1, 2)]
    assert axes(twins) == {"sampler": ["<lambda> #1", "<lambda> #2"]}
    rules = [lambda held, n=n: held.positions >= n for n in (0, 1)]
    assert wb.sweep(model, "a", twins, max_tokens=1, cache_policy=rules).axes == axes(twins) | {
        "cache_policy": ["keep(<lambda>) #1", "keep(<lambda>) #2"]
    }
    clashing = wb.stage(lambda candidates, history, length=1: candidates)
    assert axes(wb.grid(clashing, length=[1, 2])) == {"length_setting": [1, 2]}


def test_a_failing_stage_ends_only_its_own_runs(model):
    broken = wb.Sampler.chain(
        wb.stage(lambda c, history: c.logits + 1 / (2 - len(history.generated)))
    )
    results = wb.sweep(model, ["a", "b"], {"sound": wb.Sampler(), "broken": broken}, max_tokens=4)
    frame = results.to_frame().set_index("sampler")
    assert frame.error["broken"].str.contains("ZeroDivisionError").all()
    assert frame.perplexity["broken"].isna().all()
    assert list(frame.length["sound"]) == [4, 4]
    assert "2 failed" in repr(results)
    with pytest.raises(wb.WorkbenchError, match=r"Every run failed.*ZeroDivisionError"):
        wb.sweep(model, "a", broken, max_tokens=4)


def test_a_run_that_cannot_be_made_again_is_refused(model):
    rng = random.Random(0)
    impure = wb.stage(lambda candidates, history: candidates.ids == rng.randrange(256))
    with pytest.raises(wb.WorkbenchError, match="parts from its stored tokens at step 0"):
        wb.sweep(model, "a", wb.Sampler.chain(impure), max_tokens=3).trace(0)


def test_a_near_tie_that_fell_the_other_way_is_forced(model):
    rounding, first = [1e-6], wb.generate(model, "a", max_tokens=1).logits(0)

    @wb.stage
    def tie(candidates, history):
        if len(history.generated):
            return candidates
        tied = candidates.logits.astype(float) - first + rounding[0] * (candidates.ids == 7)
        return candidates.with_logits(tied).keep(np.isin(candidates.ids, [5, 7]))

    results = wb.sweep(model, "a", wb.Sampler(temperature=0).with_stage(tie), max_tokens=4)
    rounding[0] = -1e-6
    trace = results.trace(0)
    assert trace.tokens == results.to_frame().tokens[0]
    assert [step.origin for step in trace] == ["forced", "sampled", "sampled", "sampled"]


def test_runs_keep_summaries_and_no_traces(model):
    wb.sweep(model, "a", seeds=[0, 1], max_tokens=2)
    tracemalloc.start()
    results = wb.sweep(model, "a", seeds=range(300), max_tokens=4, progress=False)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert all(isinstance(run, SweepRun) for _, run in results.rows.values())
    assert held < 300 * 2000  # The logits of one run alone would take 4,096 bytes.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": ["a", ""]}, "Prompt 1"),
        ({"prompts": pd.DataFrame({"prompt": ["a"]})}, "one column"),
        ({"prompts": Path("prompts.csv")}, "load_prompts"),
        ({"samplers": []}, "samplers is empty"),
        ({"samplers": {"temperature": [1, 2]}}, "wb.grid"),
        ({"seeds": 8}, "range"),
        ({"seeds": [None]}, "seed"),
        ({"seeds": range(10**12)}, "limit"),
        ({"seed": 1}, "seeds"),
        ({"temperature": 1}, "wb.grid"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"executor": "local"}, "Client"),
        ({"cache_policy": "tiny"}, "cache policy"),
        ({"store": 3}, "store"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(model, change, message):
    before = model.tokens_processed
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.sweep(model, **{"prompts": ["a"], **change})
    assert model.tokens_processed == before


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"temprature": [1]}, "temperature"),
        ({"top_p": []}, "empty"),
        ({"top_p": [2]}, "top_p"),
        ({"cache_policy": ["q4"]}, "wb.sweep"),
        ({"top_k": range(1, 1000), "temperature": range(1000)}, "limit"),
        ({"top_k": range(1, 10**12)}, "limit"),
    ],
)
def test_bad_grids_are_refused(lists, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.grid(**lists)


def test_a_draft_changes_no_run_and_is_no_part_of_a_store(model, tmp_path):
    def sweep(**options):
        return wb.sweep(model, ["abab", "b"], wb.grid(top_k=[1, 9]), max_tokens=9, **options)

    draft, plain = wb.tiny("llama"), sweep().to_frame()
    for each in (draft, "lookup"):
        pd.testing.assert_frame_equal(sweep(draft=each).to_frame(), plain, atol=1e-5)
    assert draft.tokens_processed > 0
    assert [sweep(draft=each, store=tmp_path).work.ran for each in ("lookup", None)] == [4, 0]


def test_cache_bytes_are_what_each_run_holds_at_its_end(model):
    results = wb.sweep(model, ["abcdef", "abcdefgh"], max_tokens=5, cache_policy=[None, "window4"])
    cache = model.make_cache()
    model.forward([[1]], cache)
    a_token = sum(2 * layer.keys[:, :, :1].nbytes for layer in cache)
    exact, window = results.summary("cache_bytes").to_frame().cache_bytes
    assert exact == (7 + 4) * a_token
    assert 4 * a_token <= window < 6 * a_token
