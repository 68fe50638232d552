import copy
import gc
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

import workbench as wb
from tests.support import ROOT, examples
from tests.traces.support import BYTES, SAMPLERS, fake_logits, go_on, odd_only, run, stored_bytes
from workbench.sampling.constraints.thinking import thinking_budget
from workbench.traces.storage import container

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.safetensors"
FIELDS = ["prompt_tokens", "tokens", "text", "events", "seed", "meta", "vocabulary", "rounds"]
FIELDS += ["finish_reason", "error", "reuse", "record", "cut_short"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "run.trace"


def assert_same(loaded, trace):
    assert [getattr(loaded, name) for name in FIELDS] == [getattr(trace, name) for name in FIELDS]
    assert loaded.to_frame().equals(trace.to_frame())
    for step in trace:
        if step.recorded:
            assert loaded.logits(step.index).tobytes() == step.logits.tobytes()


@settings(max_examples=examples(30))
@given(
    st.sampled_from(SAMPLERS),
    st.sampled_from(SAMPLERS[:6]),
    st.integers(0, 4),
    st.sampled_from([BYTES, None]),
    st.booleans(),
)
def test_a_trace_loads_exactly(path, first, second, step, vocabulary, record):
    parent = run(first, 4, 2**64 - 1, vocabulary, record=record, meta={"stop": ("é\n",)})
    trace = go_on(parent.head(step, second, 5), step, forced=9)
    trace.save(path)
    loaded = wb.load_trace(path)
    assert_same(loaded, trace)
    assert loaded.sampler == second


def test_a_generated_trace_keeps_its_grammar_budget_reuse_and_rounds(path):
    model, cache = wb.tiny("llama"), wb.PrefixCache()
    sampler = wb.Sampler().with_stage(thinking_budget(2))
    options = {"choices": ["yes", "no"], "draft": "lookup", "prefix_cache": cache}
    trace = wb.generate(model, "yes or no", sampler, seed=1, **options)
    trace.save(path)
    loaded = wb.load_trace(path)
    assert_same(loaded, trace)
    assert loaded.rounds and loaded.reuse
    assert loaded.sampler == trace.sampler
    assert loaded.replay(loaded.sampler).diverges_at is None


def test_a_users_stage_is_shown_but_never_run(path):
    trace = run(wb.Sampler(top_k=9).with_stage(odd_only))
    trace.save(path)
    wb.load_trace(path).save(path)
    loaded = wb.load_trace(path)
    assert_same(loaded, trace)
    assert [level[:2] for level in loaded[0].funnel] == [("odd_only", 128), ("top_k", 9)]
    assert not loaded[0].explainable
    for ask in (lambda: loaded[0].explanation, lambda: loaded.replay(loaded.sampler)):
        with pytest.raises(wb.WorkbenchError, match="holds no code"):
            ask()
    assert loaded.replay(trace.sampler).diverges_at is None
    assert loaded.replay(SAMPLERS[1]).diverges_at == trace.replay(SAMPLERS[1]).diverges_at


def test_a_loaded_trace_outlives_its_file_and_holds_no_descriptor(path):
    trace = run(SAMPLERS[2])
    trace.save(path)
    first = wb.load_trace(path)
    before = len(os.listdir("/dev/fd"))
    others = [wb.load_trace(path) for _ in range(20)]
    assert len(os.listdir("/dev/fd")) <= before
    others[0].save(path)
    path.write_bytes(b"gone")
    assert_same(first, trace)
    assert list(path.parent.iterdir()) == [path]


def test_logits_past_the_budget_stay_in_their_file(path):
    trace = run(SAMPLERS[2])
    trace.save(path)
    gc.collect()
    stored, descriptors = stored_bytes(), len(os.listdir("/dev/fd"))
    first = wb.load_trace(path, memory_budget=0)
    assert stored_bytes() == stored
    first.save(path)
    second = wb.load_trace(path, memory_budget=0)
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(wb.WorkbenchError, match="has changed since it was opened"):
        second.logits(0)
    path.unlink()
    assert_same(first, trace)
    assert_same(copy.deepcopy(first), trace)
    del first, second
    gc.collect()
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.filterwarnings("error")
def test_a_trace_opens_as_it_ran_where_arithmetic_differs(path, monkeypatch):
    def skew(factor):
        monkeypatch.setattr(
            wb.Sampler, "step", lambda self, row, *rest: step(self, row * factor, *rest)
        )

    trace, step = run(SAMPLERS[2]), wb.Sampler.step
    trace.save(path)
    skew(np.float32(1 + 2e-7))
    loaded = wb.load_trace(path)
    assert loaded.replay(loaded.sampler).diverges_at is None
    assert [step.explanation.token for step in loaded] == trace.tokens
    skew(np.float32(-1))
    assert_same(loaded := wb.load_trace(path), trace)
    with pytest.warns(RuntimeWarning, match="Step 0 differs from the saved") as caught:
        assert all(step.explanation.token != step.token for step in loaded)
    assert len(caught) == 1


def test_long_traces_are_streamed(path):
    tracemalloc.start()
    try:
        options = {"vocabulary": None, "memory_budget": 0}
        run(wb.Sampler(top_k=4), 150, model=lambda t: fake_logits(t, 50_000), **options).save(path)
        loaded = wb.load_trace(path, memory_budget=0)
        assert loaded.replay(loaded.sampler).diverges_at is None
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


@settings(max_examples=examples(100))
@given(st.data())
def test_a_cut_or_changed_file_is_refused(path, data):
    whole = bytearray(FIXTURE.read_bytes())
    at = data.draw(st.integers(0, 800) | st.integers(0, len(whole) - 1))
    if data.draw(st.booleans()):
        del whole[at:]
    else:
        whole[at] ^= data.draw(st.integers(1, 255))
    path.write_bytes(whole)
    with pytest.raises(wb.WorkbenchError, match=r"run\.trace"):
        wb.load_trace(path)


def test_foreign_missing_and_newer_files_are_told_apart(path, monkeypatch):
    save_file({"logits": np.zeros((1, 2), np.float32)}, path)
    with pytest.raises(wb.WorkbenchError, match="but not a trace"):
        wb.load_trace(path)
    for missing in (path.parent, path.parent / "absent", None):
        with pytest.raises(wb.WorkbenchError, match=r"trace\.save"):
            wb.load_trace(missing)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", "3")
        run(wb.Sampler()).save(path)
    with pytest.raises(wb.WorkbenchError, match="version 3"):
        wb.load_trace(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    trace = run(wb.Sampler())
    trace.save(path)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(wb.WorkbenchError, match="No space"):
        patch.setattr(os, "fsync", full)
        run(wb.Sampler(), seed=1).save(path)
    assert wb.load_trace(path).tokens == trace.tokens
    assert list(path.parent.iterdir()) == [path]


def test_a_version_1_file_still_opens_and_explains():
    trace = wb.load_trace(FIXTURE)
    assert [step.origin for step in trace] == ["sampled"] * 2 + ["forced"] + ["sampled"] * 2
    assert [step.funnel[0].name for step in trace] == ["odd_only"] * 2 + ["grammar"] * 3
    assert trace.replay(trace.sampler).diverges_at is None
    with safe_open(FIXTURE, "np") as tensors:
        assert np.array_equal(tensors.get_tensor("logits")[3], trace.logits(3))
        assert tensors.get_tensor("tokens").tolist() == trace.tokens


def test_the_bundled_trace_replays_with_no_model():
    (bundled,) = (ROOT / "data" / "traces").glob("*.safetensors")
    trace = wb.load_trace(bundled)
    assert trace.text == trace.vocabulary.decode(trace.tokens).removesuffix("<|im_end|>")
    assert trace.replay(trace.sampler).diverges_at is None


def test_a_trace_saved_when_ollama_meant_its_mlx_runner_keeps_that_order():
    trace = wb.load_trace(FIXTURE.with_name("version-1-ollama.safetensors"))
    replay = trace.replay(trace.sampler)
    assert trace.sampler.engine == "ollama-mlx"
    assert [step.survivors for step in replay] == [step.survivors for step in trace] == [17, 19, 19]
    assert replay.diverges_at is None


def test_version_2_files_open():
    whole = run(wb.Sampler(top_k=3, temperature=2), 4)
    small = wb.load_trace(FIXTURE.with_name("version-2-top.safetensors"))
    assert small.tokens == whole.tokens == [105, 204, 131, 202]
    sampler = wb.Sampler(top_k=2)
    assert small.replay(sampler).to_frame().equals(whole.replay(sampler).to_frame())
    served = wb.load_trace(FIXTURE.with_name("version-2-served.safetensors"))
    assert (served.text, served.sampler_known) == ("\n\nI'm excited to", False)
    assert (served[0].surprise, served[0].rank) == (2.096979856491089, 2)
