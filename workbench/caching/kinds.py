"""What each kind of layer cache holds and how far back it can be cut.

This is the only module that knows mlx-lm's cache internals. A kind is found by exact class: a
subclass may keep state that we cannot see, so it is unknown and is only ever copied whole.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import cache as stock

from workbench.caching.arrays import arrays_in, bytes_in, compact, with_arrays

Layer = Any
Cache = list[Layer]
Rows = Any  # (keys, values) of some positions; None for a layer that has no such thing.


@dataclass(frozen=True, eq=False)
class Contents:
    """One layer's cache in a form that is the same for every kind."""

    kind: str
    offset: int | None  # Tokens seen; None where the layer does not count them.
    positions: np.ndarray  # [slots]: the token position in each slot, -1 if it is unused.
    keys: mx.array | None  # [heads, slots, dim], dequantized and lazy.
    values: mx.array | None
    state: tuple[mx.array, ...]  # Recurrent state, or whatever an unknown class holds.
    used_bytes: int
    allocated_bytes: int
    dtype: str
    can_trim: bool  # Whether trimming is exact however many tokens are dropped.


def _shallow(layer: Layer, **changes: object) -> Layer:
    """A new layer object around the very same array objects."""
    twin = object.__new__(type(layer))
    twin.__dict__ = vars(layer) | changes
    return twin


def _mapped(layer: Layer, change: Callable[[mx.array], mx.array], **changes: object) -> Layer:
    keys, values = tree_map(change, (layer.keys, layer.values))
    return _shallow(layer, keys=keys, values=values, **changes)


def _dtype_name(array: mx.array) -> str:
    return str(array.dtype).removeprefix("mlx.core.")


class Kind:
    """A cache that can only be copied whole. Subclasses know more about theirs."""

    name = "unknown"
    by_position = False  # Whether it is just a row for every token, which prefixes can share.
    saves = False  # Whether `dump` is the whole of it. If not, loading replays the tokens.

    def forgets(self, layer: Layer) -> bool:
        """Whether a time may come when it cannot trim, so that it needs checkpoints."""
        return not self.by_position

    def landmarks(self, layer: Layer) -> tuple[int, ...]:
        """Lengths at which it begins to forget, around which an audit should look."""
        return ()

    def can_trim(self, layer: Layer, length: int) -> bool:
        """Whether cutting it back to its first `length` tokens is exact."""
        return False

    def trimmed(self, layer: Layer, length: int) -> Layer:
        """The layer cut back. It may write into `layer`'s arrays, so keep only one of them."""
        raise NotImplementedError

    def clone(self, layer: Layer) -> Layer:
        """An independent layer. MLX shares the buffers until either one writes."""
        return copy.deepcopy(layer)

    def snapshot(self, layer: Layer) -> Layer:
        """An independent layer with no more memory behind it than it needs."""
        return with_arrays(layer, compact)

    def detached(self, layer: Layer) -> Layer:
        """A layer taken out of a batch, made to let go of the other rows."""
        return layer

    def backup(self, layer: Layer) -> Layer | None:
        """A layer that stays good if the next forward pass is torn, where that costs no copy."""
        return None

    def dump(self, layer: Layer) -> Any:
        """The layer as nested lists of arrays and JSON scalars."""
        return layer.state

    def load(self, empty: Layer, dumped: Any) -> Layer:
        """The inverse of `dump`, given a layer that the model has just made."""
        empty.state = dumped
        return empty

    def contents(self, layer: Layer) -> Contents:
        state, size = tuple(arrays_in(layer)), bytes_in(layer)
        offset = getattr(layer, "offset", None)
        return Contents(
            kind=self.name,
            offset=offset if isinstance(offset, int) else None,
            positions=np.empty(0, np.int64),
            keys=None,
            values=None,
            state=state,
            used_bytes=size,
            allocated_bytes=size,
            dtype="/".join(dict.fromkeys(map(_dtype_name, state))),
            can_trim=False,
        )


class Recurrent(Kind):
    """Gated delta, Mamba and convolution state, which every token rewrites."""

    name = "recurrent"
    saves = True

    def clone(self, layer: Layer) -> Layer:
        return _shallow(layer, **tree_map(copy.copy, vars(layer)))

    backup = clone

    def detached(self, layer: Layer) -> Layer:
        return self.snapshot(layer)


class Attention(Kind):
    """`keys` and `values` in slots along axis -2, and the count of tokens seen in `offset`."""

    saves = True

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        """The token position in each slot, or -1."""
        raise NotImplementedError

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        """Keys and values as attention sees them, and a name for how they are stored."""
        return layer.keys, layer.values, _dtype_name(layer.keys)

    def clone(self, layer: Layer) -> Layer:
        return _mapped(layer, copy.copy)

    def backup(self, layer: Layer) -> Layer:
        # Sharing the Python objects adds no reference to their buffers, so MLX still updates
        # them in place. A pass writes only to slots that the layer as it stands never reads.
        return _shallow(layer)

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
        return _shallow(layer, offset=min(length, layer.offset))

    def snapshot(self, layer: Layer) -> Layer:
        keys, values = rows_of(layer, 0, layer.offset) or (None, None)
        return _shallow(layer, keys=keys, values=values)


class Quantized(Plain):
    """Keys and values are each (packed bits, scales, biases)."""

    name = "quantized"

    def floats(self, layer: Layer) -> tuple[mx.array, mx.array, str]:
        keys, values = (
            mx.dequantize(*packed, group_size=layer.group_size, bits=layer.bits)
            for packed in (layer.keys, layer.values)
        )
        return keys, values, f"{layer.bits}-bit"


class Concatenated(Plain):
    """Attends to its whole buffer, so moving the offset is not enough."""

    def trimmed(self, layer: Layer, length: int) -> Layer:
        if layer.keys is None:
            return layer
        return _mapped(layer, lambda array: array[..., :length, :], offset=length)


class Chunked(Attention):
    """Holds tokens from `start_position` on. A token attends within its own chunk."""

    name = "chunked"

    def landmarks(self, layer: Layer) -> tuple[int, ...]:
        return (layer.chunk_size,)

    def positions(self, layer: Layer, slots: int) -> np.ndarray:
        index = layer.start_position + np.arange(slots)
        return np.where(index < layer.offset, index, -1)

    def can_trim(self, layer: Layer, length: int) -> bool:
        return length - length % layer.chunk_size >= layer.start_position

    def trimmed(self, layer: Layer, length: int) -> Layer:
        return _shallow(layer, offset=min(length, layer.offset))

    def snapshot(self, layer: Layer) -> Layer:
        if layer.keys is None:
            return _shallow(layer)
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
                return _shallow(layer, offset=length, _idx=length)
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
        if layer.keys is None:
            return _shallow(layer)
        window = self.trimmed(layer, layer.offset)
        return _mapped(window, lambda array: compact(array[..., : layer.offset, :]))

    def backup(self, layer: Layer) -> Layer:
        full = layer.keys is not None and layer.offset >= layer.keys.shape[2] == layer.max_size
        return _shallow(layer, stale_at=layer.offset) if full else _shallow(layer)

    def dump(self, layer: Layer) -> Any:
        return layer.state, getattr(layer, "stale_at", None)

    def load(self, empty: Layer, dumped: Any) -> Layer:
        empty.state, empty.stale_at = dumped
        return empty


UNKNOWN = Kind()
KINDS: dict[type, Kind] = {
    stock.KVCache: Plain(),
    stock.QuantizedKVCache: Quantized(),
    stock.ConcatenateKVCache: Concatenated(),
    stock.ChunkedKVCache: Chunked(),
    stock.RotatingKVCache: Window(),
    stock.ArraysCache: Recurrent(),
}


def kind_of(layer: Layer) -> Kind:
    """The kind of exactly this class."""
    return KINDS.get(type(layer), UNKNOWN)


def contents(layer: Layer) -> Contents:
    """What a layer holds."""
    return kind_of(layer).contents(layer)


def rows_of(layer: Layer, start: int, stop: int) -> Rows:
    """A copy of what a layer holds for positions `start` to `stop`, if it is held by position."""
    if not kind_of(layer).by_position or layer.keys is None:
        return None
    return cut_rows((layer.keys, layer.values), start, stop)


def with_rows(empty: Layer, runs: Sequence[Rows], length: int) -> Layer:
    """A layer like `empty` that holds the first `length` positions of consecutive runs."""
    if runs[0] is None:
        return empty

    def join(*parts: mx.array) -> mx.array:
        # Room to grow is made in the same copy, or the next token would cause another.
        *leading, _, width = parts[0].shape
        spare = mx.zeros((*leading, stock.KVCache.step, width), parts[0].dtype)
        return mx.concatenate([*parts, spare], axis=-2)

    keys, values = tree_map(join, *runs)
    return kind_of(empty).trimmed(_shallow(empty, keys=keys, values=values, offset=length), length)


def cut_rows(rows: Rows, start: int, stop: int) -> Rows:
    """A copy of some positions of `rows`."""
    return rows and tree_map(lambda array: compact(array[..., start:stop, :]), rows)


def leaves(cache: Iterable[Layer], prefix: str = "") -> list[tuple[str, Layer]]:
    """Every layer cache with a label: "3", or "3.1" inside a CacheList."""
    found = []
    for index, layer in enumerate(cache):
        if type(layer) is stock.CacheList:
            found += leaves(layer.caches, f"{prefix}{index}.")
        elif layer is not None:
            found.append((f"{prefix}{index}", layer))
    return found


def layers_of(cache: Iterable[Layer]) -> list[Layer]:
    """Every layer cache, in the order of `leaves`."""
    layers = [layer for layer in cache if layer is not None]
    is_flat = stock.CacheList not in map(type, layers)  # Every step comes here: skip the labels.
    return layers if is_flat else [layer for _, layer in leaves(layers)]


def nested_like(cache: Iterable[Layer], layers: Iterable[Layer]) -> Cache:
    """The inverse of `layers_of`: `layers` in the nesting of `cache`."""
    supply, nested = iter(layers), []
    for layer in cache:
        if type(layer) is stock.CacheList:
            nested.append(stock.CacheList(*nested_like(layer.caches, supply)))
        else:
            nested.append(None if layer is None else next(supply))
    return nested
