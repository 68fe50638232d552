"""mlx-lm's attention caches: which token is in each slot, and how far back each can be cut."""

import copy
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from workbench.caching.arrays import bytes_in, compact
from workbench.caching.layer import Contents, Kind, Layer, dtype_name, shallow


def _mapped(layer: Layer, change: Callable[[mx.array], mx.array], **changes: object) -> Layer:
    if layer.keys is None:
        return shallow(layer)
    keys, values = tree_map(change, (layer.keys, layer.values))
    return shallow(layer, keys=keys, values=values, **changes)


class Attention(Kind):
    """`keys` and `values` in slots along axis -2, and the count of tokens seen in `offset`."""

    saves = True

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        """The token position in each slot, or -1."""
        raise NotImplementedError

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        """Keys and values as attention sees them, and a name for how they are stored."""
        return layer.keys, layer.values, dtype_name(layer.keys)

    def clone(self, layer: Layer) -> Layer:
        return _mapped(layer, copy.copy)

    def backup(self, layer: Layer) -> Layer:
        # Sharing the Python objects adds no reference to their buffers, so MLX still updates
        # them in place. A pass writes only to slots that the layer as it stands never reads.
        return shallow(layer)

    def contents(self, layer: Layer) -> Contents:
        keys, values, dtype, positions = None, None, "", np.empty(0, np.int64)
        if layer.keys is not None:
            keys, values, dtype = self.floats(layer)
            keys, values, positions = keys[0], values[0], self.positions(layer, keys.shape[-2])
        size = bytes_in((layer.keys, layer.values))
        return Contents(
            kind=self.name,
            offset=layer.offset,
            positions=positions,
            keys=keys,
            values=values,
            state=(),
            used_bytes=size * int((positions >= 0).sum()) // max(len(positions), 1),
            allocated_bytes=size,
            dtype=dtype,
            can_trim=self.can_trim(layer, 0),
        )


class Plain(Attention):
    """Slot i holds token i, and is never written again."""

    name = "plain"
    by_position = True

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        index = np.arange(slots)
        return np.where(index < layer.offset, index, -1)

    def can_trim(self, layer: Layer, length: int) -> bool:
        return True

    def trimmed(self, layer: Layer, length: int) -> Layer:
        return shallow(layer, offset=min(length, layer.offset))

    def snapshot(self, layer: Layer) -> Layer:
        return _mapped(layer, lambda array: compact(array[..., : layer.offset, :]))


class Quantized(Plain):
    """Keys and values are each (packed bits, scales, biases)."""

    name = "quantized"

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        keys, values = (
            mx.dequantize(packed, scales, biases, layer.group_size, layer.bits)
            for packed, scales, biases in (layer.keys, layer.values)
        )
        return keys, values, f"{layer.bits}-bit"


class Concatenated(Plain):
    """Attends to its whole buffer, so moving the offset is not enough."""

    def trimmed(self, layer: Layer, length: int) -> Layer:
        return _mapped(layer, lambda array: array[..., :length, :], offset=length)


class Chunked(Attention):
    """Holds tokens from `start_position` on. A token attends within its own chunk."""

    name = "chunked"

    def landmarks(self, layer: Layer) -> tuple[int, ...]:
        return (layer.chunk_size,)

    def capacity(self, layer: Layer) -> float:
        return layer.chunk_size + 1  # The front is dropped before a token is added.

    def live(self, layer: Layer, positions: np.ndarray) -> np.ndarray:
        return positions >= layer.offset - layer.offset % layer.chunk_size

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        index = layer.start_position + np.arange(slots)
        return np.where(index < layer.offset, index, -1)

    def can_trim(self, layer: Layer, length: int) -> bool:
        return length - length % layer.chunk_size >= layer.start_position

    def trimmed(self, layer: Layer, length: int) -> Layer:
        return shallow(layer, offset=min(length, layer.offset))

    def snapshot(self, layer: Layer) -> Layer:
        start = layer.offset - layer.offset % layer.chunk_size
        held = slice(start - layer.start_position, layer.offset - layer.start_position)
        return _mapped(layer, lambda array: compact(array[..., held, :]), start_position=start)


class Window(Attention):
    """The first `keep` tokens, then a ring whose next write is at `_idx`.

    A pass over several tokens unrolls the ring and leaves it longer than `max_size`, which is
    why a rejected draft can be trimmed. The next token never reads a full ring's oldest slot, so
    that slot may hold anything: `stale_at`, our own attribute, is the offset at which it does.
    """

    name = "window"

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
        return _mapped(layer, cut, offset=length, _idx=keep + length - start, stale_at=stale_at)

    def snapshot(self, layer: Layer) -> Layer:
        window = self.trimmed(layer, layer.offset)
        return _mapped(window, lambda array: compact(array[..., : layer.offset, :]))

    def backup(self, layer: Layer) -> Layer:
        full = layer.keys is not None and layer.offset >= layer.keys.shape[2] == layer.max_size
        return shallow(layer, stale_at=layer.offset) if full else shallow(layer)

    def dump(self, layer: Layer) -> Any:
        return layer.state, getattr(layer, "stale_at", None)

    def load(self, empty: Layer, dumped: Any) -> Layer:
        empty.state, empty.stale_at = dumped
        return empty
