import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import examples
from tests.traces.support import SAMPLERS, go_on, run

samplers, seeds = st.sampled_from(SAMPLERS), st.integers(0, 2**64 - 1)
LETTERS = wb.grammar(regex="[a-z]{3}(-[0-9]{2})+")


def first_difference(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), None)


@settings(max_examples=examples(70))
@given(samplers, samplers, seeds)
def test_replay_predicts_what_generating_again_does(old, new, seed):
    trace, again = run(old, seed=seed), run(new, seed=seed)
    replay = trace.replay(new)
    at = first_difference(trace.tokens, again.tokens)
    assert replay.diverges_at == at
    exact = len(trace) if at is None else at + 1
    assert [step.token for step in replay][:exact] == again.tokens[:exact]
    assert [step.conditional for step in replay] == [i >= exact for i in range(len(trace))]


@given(st.sampled_from(SAMPLERS[:-1]), st.sampled_from(SAMPLERS[:-1]), seeds)
def test_a_replay_keeps_the_grammar(old, new, seed):
    trace, again = (run(sampler.with_stage(LETTERS), seed=seed) for sampler in (old, new))
    assert trace.replay(new).diverges_at == first_difference(trace.tokens, again.tokens)


def test_the_grammar_can_be_dropped_or_replaced():
    trace = run(wb.Sampler().with_stage(LETTERS))
    free = trace.replay(wb.Sampler(), constraints=False)
    assert free.diverges_at == first_difference(trace.tokens, run(wb.Sampler()).tokens)
    digits = trace.replay(wb.Sampler().with_stage(wb.grammar(regex="[0-9]+")))
    assert (digits.diverges_at, digits[0].text.isdigit()) == (0, True)
    assert digits.to_frame().conditional.sum() == 11


@given(samplers, samplers, st.integers(0, 8), st.none() | st.integers(0, 255), seeds)
def test_no_branch_diverges_under_its_own_sampler(first, second, step, forced, seed):
    branch = go_on(run(first).head(step, second, seed), 4, forced)
    assert branch.replay(branch.sampler).diverges_at is None
    assert branch.replay(second).to_frame().changed.sum() == 0
    at = branch.replay(first).diverges_at
    assert at is None or at >= step + (forced is not None)


def test_a_branch_is_open_to_change_before_its_forced_token():
    parent = run(SAMPLERS[0])
    branch = go_on(parent.head(10), 3, forced=7)
    assert branch.replay(SAMPLERS[1]).diverges_at == parent.replay(SAMPLERS[1]).diverges_at < 10
    assert branch.replay(SAMPLERS[1])[10].pinned


@given(samplers, st.permutations(range(12)))
def test_steps_can_be_read_in_any_order(sampler, order):
    trace = run(SAMPLERS[2].with_stage(LETTERS))
    sampler = SAMPLERS[6] if sampler is SAMPLERS[-1] else sampler
    in_order = [step.draw.distribution() for step in trace.replay(sampler)]
    replay = trace.replay(sampler)
    assert all(np.array_equal(replay[i].draw.distribution(), in_order[i]) for i in order)


def test_only_the_steps_asked_for_are_run():
    seen = []

    @wb.stage
    def spy(candidates, history):
        seen.append(len(history.generated))
        return candidates

    replay = run(wb.Sampler()).replay(wb.Sampler.chain(spy))
    replay[9]
    assert not replay.scan(3)
    assert (seen, replay.scanned) == ([9, 0, 1, 2], 3)
    seen.clear()
    assert not replay.to_frame().conditional.any()
    assert seen == list(range(12))


def test_impossible_steps_are_those_that_the_sampler_cuts():
    trace = run(wb.Sampler(temperature=2))
    assert trace.replay(wb.Sampler(top_k=3)).impossible == [s.index for s in trace if s.rank > 3]
    worst = int(trace.logits(2).argmin())
    assert go_on(trace.head(2, wb.Sampler(top_k=3)), 2, worst).impossible == [2]


@given(samplers, samplers)
def test_distance_is_total_variation(first, second):
    trace = run(wb.Sampler(), 4)
    pairs = zip(trace.replay(first), trace.replay(second), strict=True)
    expected = [np.abs(a.draw.distribution() - b.draw.distribution()).sum() / 2 for a, b in pairs]
    assert trace.distance(first, second) == pytest.approx(expected, abs=1e-12)


def test_replay_takes_only_a_sampler():
    with pytest.raises(wb.WorkbenchError, match="takes a Sampler"):
        run(wb.Sampler()).replay({"temperature": 1})
