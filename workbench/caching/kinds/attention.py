"""mlx-lm's attention caches: which token is in each slot, and how far back each can be cut."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import KVCache

from workbench.caching.arrays import bytes_in, compact
from workbench.caching.layer import BatchLayer, Contents, Kind, Layer, dtype_name, shallow
from workbench.caching.slots import SideBySide, SlotCache


def mapped(layer: Layer, change: Callable[[mx.array], mx.array], **changes: object) -> Layer:
    """A new layer object, with `change` applied to its keys and values."""
    if layer.keys is None:
        return shallow(layer)
    keys, values = tree_map(change, (layer.keys, layer.values))
    return shallow(layer, keys=keys, values=values, **changes)


def cut_span(span: Any, start: int, stop: int) -> Any:
    """A copy of some positions of (keys, values), or None of None."""
    return span and tree_map(lambda array: compact(array[..., start:stop, :]), span)


class AttentionKind(Kind):
    """`keys` and `values` in slots along axis -2, and the count of tokens seen in `offset`."""

    saves = True

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        """The token position in each slot, or -1."""
        raise NotImplementedError

    def attended(self, before: Layer, after: Layer, slots: int) -> np.ndarray:
        return self.positions(after, after.keys.shape[2])[None]

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        """Keys and values as attention sees them, and a name for how they are stored."""
        return layer.keys, layer.values, dtype_name(layer.keys)

    def clone(self, layer: Layer) -> Layer:
        return mapped(layer, copy.copy)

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


class Plain(AttentionKind):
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
        return mapped(layer, lambda array: compact(array[..., : layer.offset, :]))

    def batched(self, layer: Layer) -> BatchLayer | None:
        if type(layer) is not KVCache:
            return SideBySide(self, [layer])
        parts = () if layer.keys is None else (layer.keys, layer.values)
        return SlotCache(parts, np.arange(layer.offset), layer.offset)

    def unbatched(self, row: Any, empty: Layer) -> Layer:
        if not isinstance(row, SlotCache):
            return row
        keys, values = row.parts or (None, None)
        return shallow(empty, keys=keys, values=values, offset=row.size())

    def span(self, layer: Layer, start: int, stop: int) -> Any:
        return None if layer.keys is None else cut_span((layer.keys, layer.values), start, stop)

    def joined(self, empty: Layer, spans: Sequence[Any], length: int) -> Layer:
        def join(*parts: mx.array) -> mx.array:
            # Room to grow is made in the same copy, or the next token would cause another.
            *leading, _, width = parts[0].shape
            spare = mx.zeros((*leading, KVCache.step, width), parts[0].dtype)
            return mx.concatenate([*parts, spare], axis=-2)

        if spans[0] is None:
            return empty
        keys, values = tree_map(join, *spans)
        return self.trimmed(shallow(empty, keys=keys, values=values, offset=length), length)


class Quantized(Plain):
    """Keys and values are each (packed bits, scales, biases)."""

    name = "quantized"

    def batched(self, layer: Layer) -> None:
        return None

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        keys, values = (
            mx.dequantize(packed, scales, biases, layer.group_size, layer.bits)
            for packed, scales, biases in (layer.keys, layer.values)
        )
        return keys, values, f"{layer.bits}-bit"


class Concatenated(Plain):
    """Attends to its whole buffer, so moving the offset is not enough."""

    def trimmed(self, layer: Layer, length: int) -> Layer:
        return mapped(layer, lambda array: array[..., :length, :], offset=length)


class Chunked(AttentionKind):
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
        return mapped(layer, lambda array: compact(array[..., held, :]), start_position=start)
