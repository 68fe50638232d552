"""Simulations are seeded. Limits leave about three standard errors around the stated rate."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support import examples
from workbench import WorkbenchError
from workbench.experiments.analysis import statistics
from workbench.experiments.analysis.statistics import UNBOUNDED, Paired, estimate, paired_p


def compare(differences):
    return statistics.compare([Paired(np.asarray(each), 0.0) for each in differences])


TRIALS = examples(300)
POPULATIONS = {
    "normal": (lambda rng, n: rng.normal(size=n), 0, UNBOUNDED),
    "skewed": (lambda rng, n: rng.exponential(size=n), 1, UNBOUNDED),
    "lognormal": (lambda rng, n: rng.lognormal(size=n), math.exp(0.5), UNBOUNDED),
    "mostly right": (lambda rng, n: rng.binomial(1, 0.75, n), 0.75, (0, 1)),
    "rare loops": (lambda rng, n: rng.binomial(8, rng.beta(0.3, 2.7, n)) / 8, 0.1, (0, 1)),
}


@pytest.mark.parametrize(
    ("population", "prompts", "at_least"),
    [
        ("normal", 3, 0.91),
        ("normal", 30, 0.91),
        ("skewed", 5, 0.86),
        ("skewed", 30, 0.91),
        ("lognormal", 12, 0.90),
        ("mostly right", 40, 0.91),
        ("rare loops", 12, 0.89),
    ],
)
def test_intervals_cover_without_being_needlessly_wide(population, prompts, at_least):
    draw, truth, bounds = POPULATIONS[population]
    rng = np.random.default_rng(0)
    found = [estimate(draw(rng, prompts), 0.95, bounds) for _ in range(TRIALS)]
    assert at_least <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.99


def test_intervals_of_a_pooled_ratio_cover():
    rng = np.random.default_rng(0)

    def covers():
        lengths = rng.choice([10, 100], 20)
        nats = lengths * rng.normal(np.where(lengths == 10, 3.0, 1.9), 0.3)
        parts = np.column_stack([nats, lengths])
        found = estimate(statistics.pseudo_values(parts, lambda p: np.exp(p[..., 0] / p[..., 1])))
        assert found.value == pytest.approx(math.exp(nats.sum() / lengths.sum()))
        return found.low <= math.exp(2) <= found.high

    assert np.mean([covers() for _ in range(TRIALS)]) >= 0.91


@pytest.mark.parametrize("population", POPULATIONS)
def test_false_positives_in_a_family_stay_near_the_stated_rate(population):
    draw, rng = POPULATIONS[population][0], np.random.default_rng(1)

    def any_called():
        baseline = draw(rng, 15)
        family = [draw(rng, 15) - baseline for _ in range(4)]
        return any(each.verdict != "inconclusive" for each in compare(family))

    assert np.mean([any_called() for _ in range(TRIALS // 2)]) <= 0.09


def test_a_real_difference_is_found_in_its_direction():
    noise = np.random.default_rng(2).normal(size=30)
    family = [noise + 1, noise - noise.mean(), noise - 1]
    assert [each.verdict for each in compare(family)] == ["higher", "inconclusive", "lower"]


@pytest.mark.parametrize("prompts", range(6))
def test_five_prompts_prove_nothing_however_well_they_agree(prompts):
    assert compare([100 + np.arange(prompts) / 1000])[0].verdict == "inconclusive"


def test_equal_values_give_no_false_certainty():
    never_looped = estimate(np.zeros(10), bounds=(0, 1))
    assert (never_looped.low, never_looped.high) == pytest.approx((0, 0.3085), abs=1e-4)
    assert math.isnan(estimate([0.1] * 7).low)
    assert [each.verdict for each in compare([np.zeros(9), np.ones(9)])] == [
        "inconclusive",
        "higher",
    ]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8), st.floats(0.001, 0.5))
@example([0.03, 0.04], 0.05)
def test_holm_rejects_what_the_step_down_procedure_does(p_values, alpha):
    waiting = sorted(p_values)
    while waiting and waiting[0] * len(waiting) <= alpha:
        waiting.pop(0)
    assert list(statistics.holm(p_values) > alpha) == [p in waiting for p in p_values]


def test_a_percentage_is_no_confidence():
    with pytest.raises(WorkbenchError, match=r"0\.95"):
        estimate([1, 2], 95)


@pytest.mark.parametrize(
    ("prompts", "disagree", "seeds"), [(30, 0.13, 1), (30, 0.27, 1), (100, 0.1, 1), (30, 0.2, 3)]
)
def test_false_positives_stay_below_the_stated_rate_when_most_prompts_tie(prompts, disagree, seeds):
    shape, odds = (examples(2000), seeds, prompts), [disagree / 2, 1 - disagree, disagree / 2]
    trials = np.random.default_rng(3).choice([-1, 0, 1], shape, p=odds).mean(axis=1)
    assert np.mean([paired_p(differences) <= 0.05 for differences in trials]) <= 0.055


@given(st.lists(st.integers(-8, 8).filter(bool), min_size=2, max_size=9))
def test_the_sign_flip_test_counts_every_way_to_flip(differences):
    sums = np.array([*itertools.product([-1, 1], repeat=len(differences))]) @ differences
    expected = np.mean(abs(sums) >= abs(sum(differences)))
    assert statistics._sign_flip_p(np.array(differences) / 3) == pytest.approx(expected)


def test_few_or_very_skewed_values_are_marked_as_rough():
    rng = np.random.default_rng(0)
    samples = rng.lognormal(size=12), rng.lognormal(0, 2, 60), rng.normal(size=60)
    assert [estimate(sample).rough for sample in samples] == [True, True, False]


def test_a_share_near_its_bound_has_no_wider_interval_than_the_binomial():
    assert estimate(np.arange(24) < 21, bounds=(0, 1)).low == pytest.approx(0.6764, abs=1e-4)
