"""What an eviction rule is given, and the built-in rules, which are written as a user's are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.errors import WorkbenchError, whole_number

_POOL = 5  # Positions over which SnapKV averages its scores.
_TIE = 1e-4  # Squared key lengths within this share of the longest tie. Float32 rounds by far less.


@dataclass(frozen=True, eq=False)
class Held:
    """What a keep rule sees of one layer, once the newest token has been added.

    The built-in rules get a batch at once: a first axis of rows, and position -1 for a hole.
    """

    layer: int
    newest: Any  # The position of the token being read.
    positions: np.ndarray  # [heads, tokens], oldest first
    protected: np.ndarray  # Those that stay whatever the rule says.
    _decode: Callable[[], Sequence[mx.array]] = field(repr=False)
    _scores: np.ndarray | None = field(repr=False)

    @cached_property
    def keys(self) -> np.ndarray:
        """[heads, tokens, dim], in float32."""
        return np.array(self._decode()[0].astype(mx.float32))

    @cached_property
    def values(self) -> np.ndarray:
        """[heads, tokens, dim], in float32."""
        return np.array(self._decode()[1].astype(mx.float32))

    @property
    def attention(self) -> np.ndarray:
        """[heads, tokens]: the newest query's, averaged over the query heads of each key head."""
        return self._score(0)

    @property
    def summed_attention(self) -> np.ndarray:
        """As `attention`, summed over every query that has been observed."""
        return self._score(1)

    def top(self, scores: Any, count: int) -> np.ndarray:
        """Booleans for `count` tokens in each head: the protected, then those that score highest.

        Of equal scores, the newer stays.
        """
        present = self.positions >= 0
        if (excess := present.shape[-1] - whole_number("count", count)) <= 0:
            return present
        scores = np.where(present, np.where(self.protected, np.inf, scores), -np.inf)
        if excess == 1:  # As at every step, where a sort would cost more than the rest.
            return present & (np.arange(count + 1) != scores.argmin(axis=-1, keepdims=True))
        np.put_along_axis(present, scores.argsort(kind="stable")[..., :excess], False, axis=-1)
        return present

    def _score(self, index: int) -> np.ndarray:
        if self._scores is None:
            raise WorkbenchError(
                "This rule runs before the newest token attends, so there is no attention to read. "
                "Use wb.CachePolicy(keep=rule, after='step'), or after='prompt'."
            )
        return self._scores[..., index].copy()


KeepRule = Callable[[Held], np.ndarray]


def key_norm(held: Held, budget: int) -> np.ndarray:
    """The shortest keys (Devoto et al., 2024). Of those that tie for longest, the oldest goes.

    Ties are common, since RoPE keeps a key's length: every repeated token makes one in the first
    layer. Compared exactly, they would be settled by rounding.
    """
    if held.positions.shape[-1] <= budget:
        return held.positions >= 0
    squares = np.einsum("...d,...d->...", held.keys, held.keys)
    longest = squares.max(axis=-1, keepdims=True, where=~held.protected, initial=0)
    return held.top(-np.minimum(squares, longest * (1 - _TIE)), budget)


def h2o(held: Held, budget: int) -> np.ndarray:
    """Half for recent tokens, and half for the most attended so far (Zhang et al., 2023)."""
    recent = held.positions > held.newest - budget // 2
    return held.top(np.where(recent, np.inf, held.summed_attention), budget)


def tova(held: Held, budget: int) -> np.ndarray:
    """The most attended by the newest query, over all heads (Oren et al., 2024)."""
    return held.top(held.attention.mean(axis=-2, keepdims=True), budget)


def snapkv(held: Held, budget: int, observed: int) -> np.ndarray:
    """The `observed` last tokens, and the passages that they attend to most (Li et al., 2024)."""
    recent = held.positions > held.newest - observed
    votes = np.where(recent, 0, held.summed_attention)
    padded = np.pad(votes, [(0, 0)] * (votes.ndim - 1) + [(_POOL // 2, _POOL // 2)])
    pooled = sum(padded[..., shift : shift + votes.shape[-1]] for shift in range(_POOL))
    return held.top(np.where(recent, np.inf, pooled), budget)


def checked(answer: object, held: Held) -> np.ndarray:
    """What stays of `held`, given what a user's rule returned."""
    stays, shape = np.asarray(answer), held.positions.shape
    if stays.dtype != bool or stays.shape not in (shape, shape[1:]):
        raise WorkbenchError(
            f"The keep rule returned {stays.dtype} of shape {stays.shape}. "
            f"Return booleans of shape {shape}, like held.positions, or {shape[1:]}."
        )
    stays = stays | held.protected
    if len(set(counts := stays.sum(axis=1).tolist())) > 1 or not counts[0]:
        raise WorkbenchError(
            f"The keep rule left {counts} tokens in the heads of layer {held.layer}. Keep the "
            "same number in each head, and at least one, counting held.protected."
        )
    return stays
