"""A lossy layer that keeps the attention each of its tokens has received.

In a pass it only appends. The step then records the pass's attention and applies the rule, so the
one mask that all layers share is right, and the CPU kernels read the cache in place.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx
import numpy as np

from workbench.caching.kinds import KINDS, kind_of
from workbench.caching.layer import Contents, Extent, Layer, dtype_name, shallow
from workbench.caching.lossy.layer import Lossy, LossyKVCache
from workbench.caching.slots import SlotCache, compacted
from workbench.models.tapped_pass import AttentionCall

_QUERIES = 32  # Queries whose attention weights are in memory at once.


class ScoredKVCache(LossyKVCache):
    """Its `scores` are [rows, heads, slots, 2]: newest and summed, NaN where none was observed."""

    scores: np.ndarray

    def __init__(self, policy: Any, layer: int) -> None:
        super().__init__(policy, layer)
        self.scores = _unobserved(self.positions)

    def quantization(self, key_dim: int, value_dim: int) -> Sequence[tuple[int, int] | None] | None:
        return super().quantization(key_dim, value_dim)  # The kernels ignore an inherited one.

    def store(self, new: Sequence[Any]) -> None:
        size, scores = self.size(), self.scores
        super().store(new)
        self.scores = _unobserved(self.positions)
        self.scores[:, :, :size] = scores

    def can_trim(self, row: int, length: int) -> bool:
        # The dropped tokens must all be held still, and their attention must not have been summed.
        unobserved = (self.positions[row, 0] >= length) & np.isnan(self.scores[row, 0, :, 0])
        return np.count_nonzero(unobserved) >= self.lengths[row] - length

    def needed(self) -> int:
        return int((self.positions[:, 0] >= 0).sum(axis=1).max())

    def take(self, slots: np.ndarray, spare: int) -> None:
        super().take(slots, spare)
        self.scores = _scores_at(self.scores, slots)

    def row(self, row: int, length: int) -> Self:
        return LossyKVCache.row(shallow(self, scores=self.scores[row : row + 1]), row, length)

    @classmethod
    def gathered(cls, sources: Sequence[tuple[Self, list[int]]], host: Any, extent: Extent) -> Self:
        merged, start = super().gathered(sources, host, extent), 0
        merged.scores = _unobserved(merged.positions)
        for layer, rows in sources:
            merged.scores[start : start + len(rows), :, : layer.size()] = layer.scores[rows]
            start += len(rows)
        return merged


class Scored(Lossy):
    """A lossy layer whose scores go wherever its tokens do."""

    def can_trim(self, layer: Any, length: int) -> bool:
        return layer.can_trim(0, length)

    def trimmed(self, layer: Any, length: int) -> LossyKVCache:
        cut = super().trimmed(layer, length)
        return shallow(cut, scores=layer.scores[:, :, : cut.size()])

    def dump(self, layer: Any) -> list[Any]:
        return [*super().dump(layer), layer.scores]

    def load(self, empty: LossyKVCache, dumped: Any) -> LossyKVCache:
        return shallow(super().load(empty, dumped[:-1]), scores=np.array(dumped[-1]))

    def contents(self, layer: Any) -> Contents:
        held, scores = super().contents(layer), layer.scores[0]
        return replace(
            held,
            attention=scores,
            used_bytes=held.used_bytes + scores.nbytes,
            allocated_bytes=held.allocated_bytes + scores.nbytes,
        )


KINDS[ScoredKVCache] = Scored()


def recast(layer: Layer, empty: Layer) -> Layer:
    """Move what `layer` holds into the class and policy of `empty`. It has evicted nothing yet."""
    if ScoredKVCache not in (type(layer), type(empty)):
        return layer
    if type(layer) is type(empty):
        return shallow(layer, policy=empty.policy)
    slots: Any = layer if isinstance(layer, SlotCache) else kind_of(layer).batched(layer)
    if not slots.size():
        return empty
    if not isinstance(empty, LossyKVCache):
        return kind_of(empty).unbatched(slots, empty)
    if slots is not layer:
        keys, values = slots.parts
        empty = shallow(empty, dims=(keys.shape[3], values.shape[3]), dtype=dtype_name(keys))
    else:
        empty = shallow(empty, dims=slots.dims, dtype=slots.dtype)
    other = shallow(empty, parts=slots.parts, lengths=slots.lengths)
    other.positions = slots.positions[:, :1]
    if type(other) is ScoredKVCache:
        other.positions = other.positions.repeat(slots.parts[0].shape[1], axis=1)
        other.scores = _unobserved(other.positions)
    return other


def observe(layers: Sequence[Layer], calls: Sequence[AttentionCall]) -> None:
    """Record a pass's attention in the layers that it has just run on."""
    by_cache: dict[int, list[AttentionCall]] = {}
    for call in calls:
        by_cache.setdefault(call.cache, []).append(call)
    alike: dict[object, dict[ScoredKVCache, list[AttentionCall]]] = {}
    for index, its_calls in by_cache.items():
        if type(layer := layers[index]) is ScoredKVCache:
            shapes = layer.positions.shape, *(call.queries.shape for call in its_calls)
            is_small = its_calls[0].queries.shape[2] == 1
            alike.setdefault(shapes if is_small else index, {})[layer] = its_calls
    for group in alike.values():
        _observe_together(group)


def _observe_together(group: dict[ScoredKVCache, list[AttentionCall]]) -> None:
    """Layers of one shape are stacked as rows. Calls that share a layer's keys are averaged.

    Padding attends only to its own slot, which is a hole, so it adds nothing to any token.
    """
    before = np.concatenate([layer.scores for layer in group])
    (rows, heads, slots, _), scores, sharing = before.shape, np.zeros_like(before), 0
    for calls in zip(*group.values(), strict=True):
        _, query_heads, count, _ = calls[0].queries.shape
        for start in range(0, count, _QUERIES):
            weights = np.concatenate([c.weights(slice(start, start + _QUERIES)) for c in calls])
            weights = weights.reshape(rows, heads, -1, weights.shape[2], slots).sum(axis=2)
            scores[..., 1] += weights.sum(axis=2)
        scores[..., 0] += weights[:, :, -1]
        sharing += query_heads // heads
    scores /= sharing
    scores[..., 1] += np.fmax(before[..., 1], 0)
    for layer, own in zip(group, scores.reshape(len(group), -1, heads, slots, 2), strict=True):
        layer.scores = own


def evict(layers: Sequence[Layer]) -> None:
    """Apply each scored layer's rule."""
    scored = [layer for layer in layers if type(layer) is ScoredKVCache and layer.size()]
    alike: dict[object, list[ScoredKVCache]] = {}
    for layer in scored:
        alike.setdefault(layer if layer.policy.keep else layer.positions.shape, []).append(layer)
    for group in alike.values():
        _evict_together(group)
    mx.eval([layer.parts for layer in scored])


def _evict_together(layers: list[ScoredKVCache]) -> None:
    """A built-in rule takes the layers as rows of one batch, which saves most of its time."""
    stacked = {
        name: np.concatenate([getattr(layer, name) for layer in layers])
        for name in ("positions", "lengths", "scores")
    }
    stays = shallow(layers[0], **stacked).stays()
    if stays.all():
        return
    positions, slots = compacted(stacked["positions"], stays)
    scores, rows = _scores_at(stacked["scores"], slots), len(layers[0].lengths)
    for index, layer in enumerate(layers):
        own = slice(index * rows, (index + 1) * rows)
        layer.positions, layer.scores = positions[own], scores[own]
        SlotCache.take(layer, slots[own], spare=1)


def _scores_at(scores: np.ndarray, slots: np.ndarray) -> np.ndarray:
    rows, heads, size, _ = scores.shape
    return scores.reshape(-1, 2).take(
        np.arange(rows * heads).reshape(rows, heads, 1) * size + slots, 0
    )


def _unobserved(positions: np.ndarray) -> np.ndarray:
    return np.full((*positions.shape, 2), np.nan, np.float32)
