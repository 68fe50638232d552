"""Intervals and paired tests over independent units, which in a sweep are prompts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench.errors import WorkbenchError

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)

RESAMPLES = 1999
RESAMPLED_AT_ONCE = 2**20  # Values; keeps memory flat however many prompts there are.
ROUNDING = 1e-9  # Relative spread below which values count as equal.
ROUGH_BELOW = 30  # Units. Simulated 95% intervals of lognormal values cover 88% to 93% below this.
SIGN_FLIPS_UP_TO = 200  # Differences. Past this the t-test agrees with the sign-flip test.
_SIZE_STEPS = 840  # Divisible by 1 to 8, so that shares of a few seeds keep their exact ratios.


@dataclass(frozen=True)
class Estimate:
    """A mean over `units` values and its interval, whose ends are NaN when there is none."""

    value: float
    low: float
    high: float
    units: int
    all_equal: bool = False  # Then the interval is a bound on unseen values, and no bootstrap's.
    rough: bool = False  # Too few units for the skew that they have, or could be hiding.


class Paired(NamedTuple):
    """A metric's value on two sides, for each unit that both have."""

    ours: np.ndarray
    theirs: np.ndarray
    tied: ArrayLike = False  # See `paired_p`.
    bounds: Bounds = UNBOUNDED  # Of a difference.


@dataclass(frozen=True)
class PairedTest:
    """One paired comparison. The interval stands alone; `p_holm` allows for the whole family."""

    estimate: Estimate
    p: float
    p_holm: float
    verdict: str  # "higher", "lower" or "inconclusive"


def estimate(values: ArrayLike, confidence: float = 0.95, bounds: Bounds = UNBOUNDED) -> Estimate:
    """The mean of independent values that lie within `bounds`, with a bootstrap interval.

    Percentile and BCa intervals are too narrow below about thirty values. This one is studentized,
    which follows skew, and never narrower than Student's, unless the bounds show that it can be.
    """
    from scipy import stats

    tail = _error_rate(confidence) / 2
    sample = np.asarray(values, float)
    size = len(sample)
    mean = float(sample.mean()) if size else math.nan
    if size < 2 or not math.isfinite(mean):
        return Estimate(mean, math.nan, math.nan, size)
    if _constant(sample):
        # Nothing to resample. A kind of value never seen in `size` draws is at most this common.
        unseen = 1 - tail ** (1 / size)
        low, high = (mean + unseen * (b - mean) if math.isfinite(b) else math.nan for b in bounds)
        return Estimate(mean, low, high, size, all_equal=True)
    variance = sample.var(ddof=1)
    counts = np.unique(sample, return_counts=True)[1]
    # Keeps a resample of equal values finite. Any more than ties call for would hide the skew.
    least_spread = variance * counts.max() / size**2

    def studentized(resample: np.ndarray, axis: int) -> np.ndarray:
        spread = resample.var(axis=axis) + least_spread
        return (resample.mean(axis=axis) - mean) / np.sqrt(spread / size)

    pivots = stats.bootstrap(
        (sample,),
        studentized,
        n_resamples=RESAMPLES,
        batch=max(1, RESAMPLED_AT_ONCE // size),
        confidence_level=confidence,
        method="percentile",
        rng=0,
    ).confidence_interval
    student = stats.t.isf(tail, size - 1)
    error = math.sqrt(variance / size)
    low, high = mean - max(pivots.high, student) * error, mean + max(-pivots.low, student) * error
    pass_or_fail = set(sample.tolist()) <= {-1, 0, 1} and bounds != UNBOUNDED
    skew = np.mean((sample - mean) ** 3) / variance**1.5
    rough = not pass_or_fail and size < max(ROUGH_BELOW, 25 * skew**2)  # Cochran's rule.
    if math.isfinite(span := bounds[1] - bounds[0]):
        # Values at the two bounds vary the most, so their (Clopper-Pearson) interval is enough.
        hits = size * (mean - bounds[0]) / span
        ends = stats.beta.ppf([tail, 1 - tail], [hits, hits + 1], [size - hits + 1, size - hits])
        bounds = tuple(bounds[0] + span * ends.round(6))
    low, high = float(max(low, bounds[0])), float(min(high, bounds[1]))
    return Estimate(mean, low, high, size, rough=bool(rough))


def paired_p(differences: ArrayLike, tied: ArrayLike = False) -> float:
    """The larger of the two-sided p-values of a paired t-test and of a sign-flip test.

    The t-test alone is too eager when most pairs tie. `tied` marks pairs with equal data, whose
    pseudo-values can still differ.
    """
    from scipy import stats

    sample = np.asarray(differences, float)
    if not np.isfinite(sample).all():
        return 1.0
    nonzero = np.abs(sample) > ROUNDING * np.abs(sample).max(initial=0)
    differing = sample[nonzero & ~np.asarray(tied, bool)]
    if len(differing) < 2:
        return 1.0
    few = len(differing) <= SIGN_FLIPS_UP_TO
    flipped = _sign_flip_p(differing) if few else 2.0 ** (1 - len(differing))
    if _constant(sample):
        return flipped
    return max(flipped, float(stats.ttest_1samp(sample, 0).pvalue))


def _sign_flip_p(differences: np.ndarray) -> float:
    """The share of all ways to flip the signs whose sum is as far from zero as this one.

    Sizes are rounded up to whole steps, so that the sums can be counted and need no sampling.
    """
    sizes = np.abs(differences)
    steps = np.ceil(sizes / sizes.max() * _SIZE_STEPS - 1e-6).clip(1).astype(int)
    smaller_side = min(steps[differences > 0].sum(), steps[differences < 0].sum())
    ways = np.zeros(smaller_side + 1)  # For the negative differences to add up to each total.
    ways[0] = 1
    for step in steps:
        ways[step:] += ways[:-step]
    return min(1.0, float(ways.sum()) * 2.0 ** (1 - len(steps)))


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's step-down adjustment, in the order given."""
    p = np.asarray(p_values, float)
    order = np.argsort(p)
    stepped = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)]


def compare(family: Sequence[Paired], confidence: float = 0.95) -> list[PairedTest]:
    """Judge several pairings together.

    A difference is called only if it survives Holm's correction and its interval leaves out zero.
    """
    alpha = _error_rate(confidence)
    p_values = [paired_p(each.ours - each.theirs, each.tied) for each in family]
    results = []
    for each, p, p_holm in zip(family, p_values, holm(p_values), strict=True):
        found = estimate(each.ours - each.theirs, confidence, each.bounds)
        if p_holm > alpha or found.low <= 0 <= found.high:
            verdict = "inconclusive"
        else:
            verdict = "higher" if found.value > 0 else "lower"
        results.append(PairedTest(found, p, float(p_holm), verdict))
    return results


def pseudo_values(parts: np.ndarray, combine: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """One number for each row of `parts` towards the statistic `combine(parts.mean(axis=0))`.

    These are jackknife pseudo-values, centred so that their mean is the statistic itself. A ratio
    of totals, such as perplexity, can then be treated like any other mean.
    """
    size = len(parts)
    if size < 2:
        return combine(parts)
    pooled = combine(parts.mean(axis=0))
    left_out = combine((parts.sum(axis=0) - parts) / (size - 1))
    return pooled + (size - 1) * (left_out.mean() - left_out)


def _constant(sample: np.ndarray) -> bool:
    return bool(np.ptp(sample) <= ROUNDING * np.abs(sample).max())


def _error_rate(confidence: object) -> float:
    if not isinstance(confidence, Real) or not 0.5 <= float(confidence) <= 0.999:
        raise WorkbenchError(
            f"confidence must be from 0.5 to 0.999, like 0.95, not {confidence!r}."
        )
    return 1 - float(confidence)
