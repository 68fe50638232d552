"""Choosing one answer from k runs of a prompt: the chance that it is right, and what it costs.

Each is the mean over all ways to take k of the n runs, so it uses every run and has no bias.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from workbench.caching.overlap import shared_length

ALL_SUBSETS_UP_TO = 2**14  # Enough for any k of 16 runs.
SAMPLED_SUBSETS = 4096  # Past that: a standard error below 0.008 for each prompt.


def best_of(right: np.ndarray, scores: np.ndarray, k: int) -> float:
    """The chance that the highest-scoring of k runs is right. A tie is settled by lot."""
    _, rank, counts = np.unique(scores, return_inverse=True, return_counts=True)
    all_at_or_below = [math.comb(int(n), k) / math.comb(len(scores), k) for n in counts.cumsum()]
    return float(np.diff(all_at_or_below, prepend=0) @ (np.bincount(rank, right) / counts))


def vote(
    answers: Sequence[str | None],
    right: np.ndarray,
    k: int,
    weights: np.ndarray | None = None,
    kept: int | None = None,
) -> float:
    """The chance that a vote among k runs is right. None abstains, and a tie is settled by lot.

    With `weights`, only the `kept` heaviest runs vote, each with its weight.
    """
    distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
    if not distinct:
        return 0.0
    order = np.arange(len(answers)) if weights is None else np.argsort(-weights, kind="stable")
    ballots = np.array([[answer == each for each in distinct] for answer in answers], float)
    is_right = right @ ballots > 0
    if weights is not None:
        ballots *= weights[:, None]
    tallies = _voters(len(answers), k, kept or k) @ ballots[order]
    leading = (tallies >= tallies.max(axis=1, keepdims=True) * (1 - 1e-12)) & (tallies > 0)
    return float(np.mean(leading[:, is_right].sum(axis=1) / leading.sum(axis=1).clip(1)))


@lru_cache(maxsize=2)
def _voters(n: int, k: int, kept: int) -> np.ndarray:
    """[subsets, n]: 1 for the first `kept` members of each subset of k."""
    if math.comb(n, k) <= ALL_SUBSETS_UP_TO:
        members = np.array([*itertools.combinations(range(n), k)])
    else:
        members = np.sort(np.random.default_rng(0).random((SAMPLED_SUBSETS, n)).argsort()[:, :k])
    voters = np.zeros((len(members), n))
    np.put_along_axis(voters, members[:, :kept], 1, axis=1)
    return voters


def distinct_positions(texts: Sequence[tuple[int, ...]], k: int) -> float:
    """The expected number of tokens in k of these texts, counting each shared beginning once."""
    ordered, n = sorted(texts), len(texts)
    total = k / n * sum(map(len, ordered))
    # In sorted order, a text shares the most with the chosen one just before it.
    neighbours = shared = np.array([shared_length(*pair) for pair in itertools.pairwise(ordered)])
    for gap in range(1, n - k + 2 if k > 1 else 0):
        total -= shared.sum() * (math.comb(n - gap - 1, k - 2) / math.comb(n, k))
        shared = np.minimum(shared[:-1], neighbours[gap:])
    return float(total)
