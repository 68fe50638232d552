"""Sliding windows, which mlx-lm keeps in a ring."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import RotatingKVCache

from workbench.caching.arrays import compact
from workbench.caching.kinds.attention import AttentionKind, mapped
from workbench.caching.layer import BatchLayer, Layer, shallow
from workbench.caching.slots import SlotCache
from workbench.models.model import Model


class Window(AttentionKind):
    """The first `keep` tokens, then a ring whose next write is at `_idx`.

    A pass over several tokens unrolls the ring and leaves it longer than `max_size`, which is
    why a rejected draft can be trimmed. The next token never reads a full ring's oldest slot, so
    that slot may hold anything: `stale_at`, our own attribute, is the offset at which it does.
    """

    name = "window"
    rotates = True

    def fit(self, layers: Sequence[Layer], model: Model) -> None:
        """Widen a ring that is narrower than its mask, whose logits would silently be wrong."""
        widths = model.once(partial(_masks_asked_of_rings, model), "ring masks")
        for layer in layers:
            layer.max_size = widths.get(layer.max_size, layer.max_size)

    def landmarks(self, layer: Layer) -> tuple[int, ...]:
        return (layer.max_size,)

    def capacity(self, layer: Layer) -> float:
        return layer.max_size

    def live(self, layer: Layer, positions: np.ndarray) -> np.ndarray:
        recent = positions > layer.offset - layer.max_size + layer.keep
        return (positions >= 0) & (recent | (positions < layer.keep))

    def _first(self, layer: Layer) -> int:
        """The position that the ring's oldest slot stands for."""
        slots = 0 if layer.keys is None else layer.keys.shape[2]
        return layer.keep + max(layer.offset - slots, 0)

    def _oldest(self, layer: Layer) -> int:
        """The oldest position that the ring really holds."""
        return self._first(layer) + (getattr(layer, "stale_at", None) == layer.offset)

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        index = np.arange(slots)
        if layer.offset < slots:
            return np.where(index < layer.offset, index, -1)
        ring = np.roll(np.arange(self._first(layer), layer.offset), layer._idx - layer.keep)
        return np.concatenate([index[: layer.keep], np.where(ring < self._oldest(layer), -1, ring)])

    def can_trim(self, layer: Layer, length: int) -> bool:
        needed = length - (layer.max_size - layer.keep - 1)
        return max(needed, layer.keep) >= self._oldest(layer)

    def trimmed(self, layer: Layer, length: int) -> Layer:
        if layer.keys is None:
            return layer
        keep, ring = layer.keep, layer.max_size - layer.keep
        if layer.keys.shape[2] <= layer.max_size:
            if length == layer.offset:
                return layer
            if self._oldest(layer) == keep:
                return shallow(layer, offset=length, _idx=length)
            # A wrapped ring can lose only its newest token. The others stay in their slots, so
            # attention sums them in the same order as in a fresh run, and rounds alike.
            return shallow(layer, offset=length, _idx=layer._idx - 1, stale_at=length)
        # One token short of a full ring, the first dropped token stays as the stale slot.
        start = max(self._oldest(layer), length - ring)
        stop = length if length < layer.max_size else start + ring
        shift = self._first(layer) - keep

        def cut(array: mx.array) -> mx.array:
            ordered = layer._temporal_order(array)
            sinks = ordered[..., : min(keep, length), :]
            return mx.concatenate([sinks, ordered[..., start - shift : stop - shift, :]], axis=2)

        stale_at = length if stop > length else None
        return mapped(layer, cut, offset=length, _idx=keep + length - start, stale_at=stale_at)

    def snapshot(self, layer: Layer) -> Layer:
        window = self.trimmed(layer, layer.offset)
        return mapped(window, lambda array: compact(array[..., : layer.offset, :]))

    def backup(self, layer: Layer) -> Layer:
        full = layer.keys is not None and layer.offset >= layer.keys.shape[2] == layer.max_size
        return shallow(layer, stale_at=layer.offset) if full else shallow(layer)

    def batched(self, layer: Layer) -> BatchLayer | None:
        if layer.keep:  # mlx-lm's mask hides sinks from a chunk, and not from a single token.
            return None
        if layer.keys is None:
            return SlotCache(window=layer.max_size)
        parts = layer._temporal_order(layer.keys), layer._temporal_order(layer.values)
        held = np.arange(layer.offset - parts[0].shape[2], layer.offset)
        held[held < self._oldest(layer)] = -1
        return SlotCache(parts, held, layer.offset, layer.max_size)

    def unbatched(self, row: Any, empty: Layer) -> Layer:
        if not row.parts:
            return copy.copy(empty)
        stale = row.size() < min(row.offset, empty.max_size)  # One short, after a trim.
        keys, values = (mx.pad(part, [(0, 0), (0, 0), (stale, 0), (0, 0)]) for part in row.parts)
        changes = {"offset": row.offset, "stale_at": row.offset if stale else None}
        return shallow(empty, keys=keys, values=values, _idx=keys.shape[2], **changes)

    def dump(self, layer: Layer) -> Any:
        return layer.state, getattr(layer, "stale_at", None)

    def load(self, empty: Layer, dumped: Any) -> Layer:
        empty.state, empty.stale_at = dumped
        return empty


def _masks_asked_of_rings(model: Model) -> dict[int, int]:
    """The widest mask asked for, by ring size: one ring's mask serves all layers of its size."""
    cache, widest = model.make_cache(), dict[int, int]()

    def make_mask(size: int, length: int, window_size: int | None = None, **options: Any) -> Any:
        widest[size] = max(widest.get(size, size), window_size or 0)
        return RotatingKVCache(size).make_mask(length, window_size, **options)

    for layer in cache:
        for ring in getattr(layer, "caches", [layer]):
            if type(ring) is RotatingKVCache:
                ring.make_mask = partial(make_mask, ring.max_size)
    with model.lock:
        model.module(mx.array([[0]]), cache=cache)  # MLX is lazy, so nothing is computed.
    return widest
