import copy
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.traces.support import BYTES, SAMPLERS, fake_logits, go_on, run, softmax

samplers = st.sampled_from(SAMPLERS)


@given(samplers, st.integers(0, 99), st.sampled_from([0, 1e4]), st.booleans())
def test_each_number_equals_its_float64_definition(sampler, seed, shift, record):
    def model(tokens):
        logits = fake_logits(tokens) + np.float32(shift)
        logits[::7] = -np.inf
        return logits

    trace = run(sampler, 4, seed, model=model, record=record)
    state = sampler.start([1, 2, 3], vocabulary=BYTES)
    for step in trace:
        logits = model([1, 2, 3, *trace.tokens[: step.index]])
        draw = sampler.step(logits, state, seed)
        state, raw, final = draw.accept(), softmax(logits), draw.distribution()
        kept, finite = final > 0, raw > 0
        assert step.raw_prob == pytest.approx(raw[step.token], rel=1e-11)
        assert step.surprise == pytest.approx(-np.log(raw[step.token]), abs=1e-11)
        assert step.final_prob == pytest.approx(final[step.token], rel=1e-11)
        kl = final[kept] @ np.log(final[kept] / raw[kept])
        assert step.distortion == pytest.approx(kl, abs=1e-11)
        if record:
            assert np.array_equal(trace.logits(step.index), logits)
            assert step.rank == 1 + np.sum(logits > logits[step.token])
            assert step.entropy == pytest.approx(-raw[finite] @ np.log(raw[finite]), abs=1e-11)
            assert step.alternatives[0].id == logits.argmax()
            for other in step.alternatives:
                assert other.raw_prob == pytest.approx(raw[other.id], rel=1e-11)
                assert other.final_prob == final[other.id]
                assert other.removed_by == draw.explain().fate(other.id).removed_by


def test_the_frame_has_a_row_per_token_and_columns_per_stage():
    trace = run(wb.Sampler(top_k=5, top_p=0.9))
    frame = trace.to_frame()
    assert frame.token.tolist() == trace.tokens
    assert (frame.top_k_survivors == 5).all()
    assert frame.top_p_survivors.tolist() == frame.survivors.tolist()
    beyond = np.sort(softmax(trace.logits(2)))[:-5].sum()
    assert trace.column("top_k_mass_removed")[2] == pytest.approx(beyond)
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'entropy'"):
        trace.column("entrpy")
    assert run(wb.Sampler(), 0).to_frame().empty


@pytest.mark.parametrize("index", [12, -13, 1.0, "a", None])
def test_a_step_that_does_not_exist_is_refused(index):
    trace = run(wb.Sampler())
    assert trace[-1].index == trace[np.int64(11)].index == 11
    with pytest.raises(wb.WorkbenchError, match="step"):
        trace.logits(index)


def test_changing_what_a_trace_hands_out_does_not_change_it():
    trace = run(wb.Sampler(top_k=3))
    trace.logits(0)[:] = 0
    trace.tokens.clear()
    trace.prompt_tokens.clear()
    assert trace.replay(trace.sampler).diverges_at is None
    assert len(trace.tokens) == 12


def test_without_logits_only_the_kept_numbers_are_given():
    full, light = (run(SAMPLERS[2], record=record) for record in (True, False))
    frame = light.to_frame()
    assert frame.equals(full.to_frame()[frame.columns])
    for ask in (
        lambda: light.logits(0),
        lambda: light[0].rank,
        lambda: light[0].explanation,
        lambda: light.replay(light.sampler),
    ):
        with pytest.raises(wb.WorkbenchError, match="record=False"):
            ask()


def test_an_impure_stage_cannot_show_other_than_what_ran():
    noise = {"size": 0.0}

    @wb.stage
    def drifting(candidates, history):  # Moves only a token that the next stage removes.
        return candidates.logits - noise["size"] * (candidates.ids == candidates.logits.argmin())

    trace = run(wb.Sampler(temperature=0).with_stage(drifting))
    as_it_ran = run(trace.sampler).to_frame()
    noise["size"] = 1.0
    assert trace.to_frame().equals(as_it_ran)
    for ask in (lambda: trace[3].explanation, lambda: trace.replay(trace.sampler).diverges_at):
        with pytest.raises(wb.WorkbenchError, match="differs from the recorded run"):
            ask()


def test_a_branch_shares_its_head_and_explains_each_step_by_its_own_sampler():
    parent = run(SAMPLERS[6])
    branch = go_on(parent.head(5, wb.Sampler(top_k=2)), 3)
    assert len(parent) == 12
    assert branch.records[4].logits is parent.records[4].logits
    assert [step.explanation[0].name for step in branch] == ["mirostat"] * 5 + ["top_k"] * 3
    assert branch.to_frame().top_k_survivors.isna().tolist() == [True] * 5 + [False] * 3


@given(samplers, st.integers(0, 12))
def test_going_on_from_any_step_writes_the_same_text(sampler, step):
    trace = run(sampler)
    assert go_on(trace.head(step), 12 - step).tokens == trace.tokens


def test_a_copy_of_a_trace_under_a_grammar_still_explains():
    trace = run(wb.Sampler().with_stage(wb.grammar(regex="[a-z]+")), memory_budget=0)
    before = trace[3].explanation.probs
    assert np.array_equal(copy.deepcopy(trace)[3].explanation.probs, before)


def test_a_trace_can_be_read_while_it_grows(tmp_path):
    trace = wb.Trace([1, 2, 3], SAMPLERS[6], 0, BYTES, memory_budget=0)
    writer = threading.Thread(target=go_on, args=(trace, 150))
    writer.start()
    while writer.is_alive():
        assert trace.replay(trace.sampler).diverges_at is None
        trace.save(tmp_path / "t")
        tokens = wb.load_trace(tmp_path / "t").tokens
        assert tokens == trace.tokens[: len(tokens)]
    assert trace.to_frame().equals(run(SAMPLERS[6], 150).to_frame())


def test_without_a_tokenizer_tokens_show_as_ids():
    trace = run(wb.Sampler(), 2, vocabulary=None)
    assert (trace.text, trace[0].text) == ("", f"#{trace.tokens[0]}")
