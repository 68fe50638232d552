"""Partial evidence against the whole rows that it was cut from."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support import examples
from tests.traces.support import BYTES, SAMPLERS, fake_logits, run, softmax
from workbench.sampling.partial.served import Listed, SeenVocabulary, Served
from workbench.sampling.partial.unknown import bounds

ENGINES = [None, "llama.cpp", "mlx-lm", "vllm", "ollama-wip"]
SETTINGS = {
    "temperature": [0, 0.4, 0.8, 1.7],
    "top_k": [1, 3, 12, 40],
    "top_p": [0.3, 0.8, 0.97],
    "min_p": [0.01, 0.2],
    "repeat_penalty": [0.7, 1.4],
    "presence_penalty": [-1.5, 1],
    "repeat_last_n": [2],
    "dry_multiplier": [2],
    "no_repeat_ngram_size": [1],
    "logit_bias": [{7: 9.0, 8: -math.inf}],
    "epsilon_cutoff": [0.02],
    "top_a": [0.3],
    "typical_p": [0.6],
    "top_n_sigma": [1],
    "xtc_probability": [0.5],
    "min_keep": [4],
    "mirostat": [2],
    "dynatemp_range": [0.5],
}


@st.composite
def samplers(draw):
    names = draw(st.lists(st.sampled_from([*SETTINGS, *list(SETTINGS)[:4]]), max_size=4))
    sampler = wb.Sampler(**{name: draw(st.sampled_from(SETTINGS[name])) for name in names})
    try:
        return sampler.with_engine(draw(st.sampled_from(ENGINES)))
    except wb.WorkbenchError:
        return sampler


def rounded(tokens):
    """Logits with many ties, as bfloat16 gives."""
    return np.round(fake_logits(tokens) * 2) / 2


def as_served(trace, top, ids=True, prompt=True):
    """The trace as a server would report it."""
    vocabulary = SeenVocabulary()
    known = [vocabulary.add(bytes([t]), t) for t in trace.prompt_tokens] if ids and prompt else []
    served = wb.Trace(known, trace.sampler, 0, vocabulary)
    for step in trace:
        logprobs = np.log(softmax(step.logits))
        order = [step.token, *np.argsort(-logprobs, kind="stable")[:top].tolist()]
        own, *leaders = (Listed(bytes([t]), logprobs[t], t if ids else None) for t in order)
        served.append_served(Served(own, tuple(leaders)), 0.0)
    return served


def cut(trace, top, folder):
    trace.save(folder / "cut.safetensors", top=top)
    return wb.load_trace(folder / "cut.safetensors")


def assert_holds(answer, truth):
    low, high = bounds(answer)
    assert low - 1e-7 <= truth <= high + 1e-7, (answer, truth)


def assert_replays_agree(partial, whole, same_noise):
    for ours, true in zip(partial, whole, strict=True):
        assert_holds(ours.final_prob, true.final_prob)
        assert ours.possible in (None, true.possible)
        if not same_noise and true.draw.coins:
            continue
        assert_holds(ours.survivors, true.survivors)
        if same_noise:
            assert ours.token in (None, true.token)
            assert ours.changed in (None, true.changed)
        for report, truth in zip(ours.explanation, true.explanation, strict=True):
            for name in ("survivors", "removed", "mass_removed", "entropy_after"):
                assert_holds(getattr(report, name), getattr(truth, name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("partial")


@settings(max_examples=examples(80))
@given(
    samplers(),
    st.sampled_from([1, 4, 20, 64]),
    st.sampled_from([None, rounded]),
    st.integers(0, 99),
)
def test_every_answer_from_a_cut_row_holds_of_the_whole_row(folder, sampler, top, model, seed):
    whole = run(wb.Sampler(temperature=0.9), 4, seed, model=model)
    partial = cut(whole, top, folder)
    ours, truth = partial.replay(sampler), whole.replay(sampler)
    assert_replays_agree(ours, truth, same_noise=True)
    ends = [math.inf if r.diverges_at is None else r.diverges_at for r in (ours, truth)]
    assert_holds(*ends)
    for token in (0, 7, 8, 200):
        fate, true = ours[3].explanation.fate(token), truth[3].explanation.fate(token)
        for name in ("raw_prob", "raw_rank", "final_prob"):
            assert_holds(getattr(fate, name), getattr(true, name))
        assert not fate.removed_by or true.removed_by in fate.removed_by.split(" or ")


@settings(max_examples=examples(80))
@given(samplers(), st.sampled_from([0, 1, 5, 20]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_every_answer_from_logprobs_holds_of_the_whole_row(sampler, top, ids, prompt, seed):
    whole = run(sampler, 4, seed, model=lambda tokens: fake_logits(tokens[-1:]) - seed % 12)
    served = as_served(whole, top, ids, prompt)
    for ours, true in zip(served, whole, strict=True):
        assert ours.raw_prob == pytest.approx(true.raw_prob)
        for name in ("final_prob", "rank", "entropy", "distortion"):
            assert_holds(getattr(ours, name), getattr(true, name))
    assert_replays_agree(served.replay(sampler), whole.replay(sampler), same_noise=False)


@settings(max_examples=examples(12))
@given(samplers(), st.sampled_from([3, 20]), st.integers(0, 99))
def test_distances_between_engines_hold_of_the_whole_row(folder, sampler, top, seed):
    whole = run(wb.Sampler(), 2, seed)
    try:
        truth = wb.compare_engines(whole, sampler)
    except wb.WorkbenchError:
        return
    ours = wb.compare_engines(cut(whole, top, folder), sampler)
    for engine in truth.samplers:
        assert_holds(ours.distance(engine), truth.distance(engine))
    assert len(ours.to_frame()) == len(truth.to_frame())
    assert "nan" not in ours._repr_html_()


@pytest.mark.parametrize(
    "sampler",
    [
        wb.Sampler(top_k=40, temperature=1.5),
        wb.Sampler("llama.cpp", top_k=40, top_p=0.95, min_p=0.05, temperature=0.8),
        wb.Sampler("llama.cpp", top_k=40, repeat_penalty=1.1, xtc_probability=0.5, typical_p=0.9),
        wb.Sampler(top_k=40, mirostat=2),
        wb.Sampler("mlx-lm", top_p=0.8, temperature=2),
        wb.Sampler(min_p=0.05),
        wb.Sampler(temperature=0),
        wb.Sampler(top_k=3).with_stage(wb.grammar(regex="[\\x00-\\x7f]*")),
    ],
    ids=repr,
)
def test_a_chain_that_the_leaders_settle_replays_exactly(folder, sampler):
    whole = run(wb.Sampler(top_k=40).with_stage(wb.grammar(regex="[\\x00-\\x7f]*")), 12)
    options = {"constraints": False}
    ours, truth = (t.replay(sampler, **options).to_frame() for t in (cut(whole, 64, folder), whole))
    assert ours.drop(columns="final_prob").equals(truth.drop(columns="final_prob"))
    np.testing.assert_allclose(ours.final_prob, truth.final_prob, rtol=1e-12)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_a_small_file_keeps_the_numbers_that_ran(folder, sampler):
    whole = run(sampler, 6)
    small = cut(cut(whole, 8, folder), 3, folder)
    assert small.to_frame().drop(columns="unseen").equals(whole.to_frame())
    for step in small:
        listed = softmax(whole.logits(step.index))[step.evidence.ids].sum()
        assert step.evidence.unseen == pytest.approx(1 - listed)
        assert len(step.evidence.ids) <= 4
        assert "nan" not in step._repr_html_()
    assert not small.sampler.runnable or small.replay(small.sampler).diverges_at is None
    with pytest.raises(wb.WorkbenchError, match="not a whole row"):
        small.logits(0)


def test_keeping_the_whole_vocabulary_leaves_nothing_unknown(folder):
    whole, sampler = run(wb.Sampler(), 4), wb.Sampler(typical_p=0.5)
    assert (
        cut(whole, 999, folder).replay(sampler).to_frame().equals(whole.replay(sampler).to_frame())
    )


def half_listed(sampler):
    trace = wb.Trace([], sampler, 0, SeenVocabulary())
    leaders = Listed(b"a", math.log(0.3)), Listed(b"b", math.log(0.2))
    trace.append_served(Served(leaders[0], leaders), 0.0)
    return trace


def test_the_listed_tokens_are_not_renormalised():
    step = half_listed(wb.Sampler())[0]
    assert (step.raw_prob, step.final_prob) == pytest.approx((0.3, 0.3))
    assert (step.rank, step.evidence.unseen) == (1, pytest.approx(0.5))
    assert isinstance(step.entropy, wb.Unknown)
    assert step.entropy.low == pytest.approx(-0.3 * math.log(0.3) - 0.7 * math.log(0.2))
    assert half_listed(wb.Sampler(top_k=2))[0].final_prob == pytest.approx(0.6)
    third = half_listed(wb.Sampler(top_k=3))
    assert bounds(third[0].final_prob) == pytest.approx((0.3 / 0.7, 0.6))
    row = third.to_frame().iloc[0]
    assert math.isnan(row.final_prob)
    assert (row.final_prob_low, row.final_prob_high) == bounds(third[0].final_prob)
    assert third.replay(third.sampler).to_frame().final_prob_high[0] == row.final_prob_high
    assert "42.9%–60.0%" in third._repr_html_()


def test_a_servers_draw_changes_only_where_that_is_certain():
    trace = half_listed(wb.Sampler())
    assert trace.replay(trace.sampler).diverges_at is None
    assert trace.replay(wb.Sampler(top_k=1)).diverges_at is None
    assert trace.replay(wb.Sampler(top_k=2, xtc_probability=1)).diverges_at == 0
    open_ended = trace.replay(wb.Sampler(top_k=2))
    assert (bounds(open_ended.diverges_at), open_ended[0].changed) == ((0, math.inf), None)
    assert "unknown" in repr(open_ended)
    assert "changes nothing" not in open_ended._repr_html_()


def test_top_logprobs_padded_with_minus_infinity_are_not_scaled_up():
    row = np.full(2000, -np.inf)
    row[[7, 9, 11]] = np.log([0.3, 0.15, 0.05])
    fate = wb.Sampler(top_k=2).explain(row).fate(7)
    assert (fate.raw_prob, fate.final_prob) == pytest.approx((0.3, 2 / 3))
    assert wb.compare_engines(row).probs["llama.cpp"][7] == pytest.approx(0.3)
    assert isinstance(wb.Sampler().explain(row).fate(1999).raw_prob, wb.Unknown)
    for masked in (row + 9, row - 99, row - np.log(0.5)):  # Logits, or logprobs that add up to 1.
        assert wb.Sampler().explain(masked).fate(7).raw_prob == pytest.approx(0.6)


@pytest.mark.parametrize("error", [-1e-7, 0, 1e-7])
def test_bounds_hold_where_a_servers_rounding_outweighs_the_rest(error):
    logprobs = np.array([0, -20, -22, -23.0])
    evidence = wb.Evidence.of_logprobs({0: error, 1: -20, 2: -22})
    assert evidence.surprise(3).low <= 23
    for temperature in (1, 3):
        weights = np.exp(logprobs / temperature)
        draw = (sampler := wb.Sampler(temperature=temperature)).step(evidence, sampler.start(), 0)
        low, high = draw.prob_bounds([0, 3])
        assert low[0] - 1e-6 <= weights[0] / weights.sum() <= high[0] + 1e-6
        assert low[1] <= weights[3] / weights.sum() <= high[1]


def test_a_short_row_with_minus_infinity_says_that_it_was_scaled_up():
    explanation = wb.Sampler().explain([math.log(0.3), math.log(0.2), -math.inf])
    assert "only 50.0% of the mass" in repr(explanation)
    assert "only 50.0% of the mass" in explanation._repr_html_()
    evidence = wb.Evidence.of_logprobs({0: math.log(0.3), 1: math.log(0.2)})
    assert wb.compare_engines(evidence).probs["llama.cpp"][0] == pytest.approx(0.3)
    with pytest.raises(wb.WorkbenchError, match="not logits"):
        wb.Evidence.of_logprobs({0: 2.0, 1: 1.0})


@pytest.mark.parametrize("penalty", [{}, {"presence_penalty": 0.2}, {"repeat_penalty": 1.1}])
def test_a_loop_is_diagnosed_as_far_as_the_evidence_goes(folder, penalty):
    def cycling(tokens):
        return fake_logits(tokens) / 3 + 9 * (np.arange(256) == 97 + len(tokens) % 3)

    whole = run(wb.Sampler(top_k=4, min_p=0.1, **penalty), 12, vocabulary=BYTES, model=cycling)
    truth = wb.diagnose_loop(whole)
    assert truth.period == 3
    small = wb.diagnose_loop(cut(whole, 16, folder))
    assert small.turns == truth.turns
    assert [reason[:2] for reason in small.reasons] == [reason[:2] for reason in truth.reasons]
    ours = wb.diagnose_loop(as_served(whole, 5, ids=False))
    assert (ours.start, ours.phrase) == (truth.start, truth.phrase)
    for turn, true in zip(ours.turns, truth.turns, strict=True):
        assert turn.raw_escape == pytest.approx(true.raw_escape)
        assert_holds(turn.escape, true.escape)
    assert ours.reasons[0].kind == ("unknown" if penalty else "no_penalty")
    assert "nan" not in ours._repr_html_() + repr(ours)


def test_saving_as_html_points_to_the_page(folder):
    with pytest.raises(wb.WorkbenchError, match=r"trace\.to_html\(path\)"):
        run(wb.Sampler(), 1).save(folder / "x.HTML")
    assert not (folder / "x.HTML").exists()


def test_a_small_file_branches_like_the_whole_one_unless_a_state_is_lost(folder):
    model = wb.tiny("llama")
    whole = wb.generate(model, "Hi", wb.Sampler(top_p=0.9), max_tokens=8, seed=0)
    small = cut(whole, 2, folder)
    assert wb.branch(model, small, 4, 7).tokens == wb.branch(model, whole, 4, 7).tokens
    with pytest.raises(wb.WorkbenchError, match="did not keep"):
        small.head(4, wb.Sampler(mirostat=2)).state()
