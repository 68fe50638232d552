"""Attention caches for a batch whose rows hold, and take, different numbers of tokens.

A pass appends the same number of slots to every row, after padding the shorter rows on the left.
Padding and rewound tokens stay as holes, which the mask hides, so a row's keys are always in the
order of their positions. No slot in use is written again, so a shallow copy is a snapshot. Only a
row that nothing refers to may be overwritten.
"""

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import mlx.core as mx
import numpy as np

from workbench.caching.layer import Extent, Kind, Layer, shallow

Parts = tuple[mx.array, ...]  # Each is [rows, heads, slots, anything], with room to spare.

_SPARE = 16  # Slots beyond those needed, or an eighth more.
_AHEAD = 64  # Slots for tokens that are expected, at most, or half as many again.
_UNDO = 16  # Tokens kept beyond a window, so that a rejected draft can be trimmed.


class _End:
    """How far some buffers have been filled. Shallow copies share this, as they do the buffers.

    No array that shares their memory uses a later slot, so whoever stands here may write in place.
    """

    def __init__(self, parts: Parts = (), size: int = -1) -> None:
        self.first, self.size = [weakref.ref(part) for part in parts[:1]], size

    def is_at(self, parts: Parts, size: int) -> bool:
        readable = all(part.dtype != mx.bfloat16 for part in parts)  # By NumPy.
        return size == self.size and self.first[0]() is parts[0] and readable

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _End, ()  # A deep copy shares the memory too, but could not tell the original.


class SlotCache:
    """Keys and values of several rows. With a `window`, only that and the `sinks` are seen."""

    pads = True
    longest = 0  # Tokens, in the longest row, that it is expected to reach.

    def __init__(
        self, parts: Parts = (), held: Any = (), length: int = 0, window: int = 0, sinks: int = 0
    ) -> None:
        """One row that has seen `length` tokens, of which the first slots hold those at `held`."""
        self.parts, self.window, self.sinks = parts, window, sinks
        # [rows, heads or 1, slots in use], with -1 for a hole. These arrays are never written to.
        self.positions = np.array(held, np.int32, ndmin=3)
        self.lengths = np.array([length], np.int32)
        self.padding = np.zeros(1, np.int32)  # Of the coming pass.
        self._end = _End()

    @property
    def state(self) -> Parts:
        return self.parts

    @property
    def offset(self) -> int | mx.array:
        first = self.lengths - self.padding
        return int(first[0]) if len(first) == 1 else mx.array(first)

    def size(self) -> int:
        """Slots in use, holes included."""
        return self.positions.shape[2]

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        """Which of the slots that `update_and_fetch` will return each new token may see."""
        queries = self._coming(count).positions[:, 0]
        keys = np.concatenate([self.positions[:, 0], queries], axis=1)
        narrowest = min(self.window or np.inf, window_size or np.inf)
        if keys.min() >= 0 and keys.shape[1] <= narrowest and (count == 1 or not return_array):
            return None if count == 1 else "causal"
        seen = self.sees(queries[:, :, None], keys[:, None])
        return _mask(seen, queries, keys, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.append((keys, values))
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        keys, values = (self.in_use(part) for part in self.parts)
        return keys, values

    def in_use(self, part: mx.array) -> mx.array:
        """`part` without its spare rows and slots."""
        return part[: len(self.lengths), :, : self.size()]

    def quantization(self, key_dim: int, value_dim: int) -> Sequence[tuple[int, int] | None] | None:
        """For the CPU kernels, which read `parts` in place and then call `append`."""
        return None, None

    def append(self, new: Sequence[Any]) -> None:
        """Store a pass's tokens. Slots stay where they are, since the mask is already made.

        `new` holds MLX arrays, or NumPy arrays from the CPU kernels.
        """
        size, count = self.size(), new[0].shape[2]
        on_host = isinstance(new[0], np.ndarray)
        if not self.parts or size + count > self.parts[0].shape[2]:
            old = shallow(self)
            like = self.parts or tuple(mx.array(part[:1, :, :1]) for part in new)
            self._allocate(like, len((self.parts or new)[0]), size, size + count)
            if size:
                self._copy_rows(old, {row: row for row in range(len(self.lengths))}, reused=False)
        targets: Sequence[Any] = self._host_views() if on_host else ()
        if not targets:  # MLX copies a buffer that another array shares, so afterwards none does.
            new = [mx.array(part) for part in new] if on_host else new
            self._end.size = -1
            targets, self._end = self.parts, _End(self.parts)
        for part, added in zip(targets, new, strict=True):
            part[: len(added), :, size : size + count] = added
        if on_host:  # Stock attention is given views of the buffers, which a tap may keep.
            self._end.size = size + count
        coming, self.lengths, self.padding = self._coming(count)
        self.positions = np.concatenate([self.positions, coming], axis=2)

    def sees(self, query: Any, keys: np.ndarray) -> np.ndarray:
        """Which of `keys` the window shows to the token at position `query`, or to later ones."""
        return (keys >= 0) & ((keys < self.sinks) | (keys > query - (self.window or 2**30)))

    def can_trim(self, row: int, length: int) -> bool:
        held = self.positions[row]
        needed = min(length, self.sinks + self.window - 1) if self.window else length
        return np.count_nonzero(self.sees(length, held) & (held < length)) == needed * len(held)

    def prepare(self, lengths: np.ndarray, padding: np.ndarray) -> None:
        if lengths.tolist() != self.lengths.tolist():  # Lists: this runs for every layer and pass.
            self.positions = np.where(self.positions < lengths[:, None, None], self.positions, -1)
        self.lengths, self.padding = lengths, padding
        self.drop_waste()

    def needed(self) -> int:
        """The slots that the fullest row cannot do without."""
        longest = max(self.lengths.tolist())
        return min(longest, self._reach) if self.window else longest

    @property
    def _reach(self) -> int:
        """The most slots that a row needs under a window."""
        return self.window + self.sinks + _UNDO

    def drop_waste(self) -> None:
        """Compact once holes and tokens behind the window outnumber the spare slots."""
        if self.size() > _with_spare(needed := self.needed()):
            oldest = self.lengths[:, None, None] - 1 - _UNDO
            self.compact(self.sees(oldest, self.positions), _with_spare(needed) - needed)

    def compact(self, stays: np.ndarray, spare: int = 0) -> None:
        """Copy the slots that stay, a mask like `positions`, to the right end of new buffers."""
        self.positions, slots = compacted(self.positions, stays)
        self.take(slots, spare)

    def take(self, slots: np.ndarray, spare: int) -> None:
        """Make new buffers of these `slots` [rows, heads or 1, any], and some to spare."""
        if not slots.size:
            self.parts = ()
            return
        rows, (_, heads, capacity, _) = len(slots), self.parts[0].shape
        index = np.zeros((rows, heads, slots.shape[2] + spare), np.int32)
        index[:, :, : slots.shape[2]] = slots
        index += np.arange(rows * heads, dtype=np.int32).reshape(rows, heads, 1) * capacity
        # One with no spare slots is a snapshot, which stays lazy in case it is never kept.
        self.parts = tuple(_gathered(part, index, lazy=not spare) for part in self.parts)
        self._end = _End(self.parts, slots.shape[2])

    def row(self, row: int, length: int) -> Self:
        """A copy of one row's first `length` tokens, with no holes and no spare slots."""
        one = shallow(
            self,
            parts=tuple(part[row : row + 1] for part in self.parts),
            positions=self.positions[row : row + 1],
            lengths=np.array([length], np.int32),
            padding=np.zeros(1, np.int32),
            longest=0,
        )
        one.compact((one.positions >= 0) & (one.positions < length))
        return one

    @classmethod
    def gathered(cls, sources: Sequence[tuple[Self, list[int]]], host: Any, extent: Extent) -> Self:
        fullest = max((layer for layer, _ in sources), key=SlotCache.size)
        lengths = np.concatenate([layer.lengths[rows] for layer, rows in sources])
        size, width = fullest.size(), len(lengths)
        holes = np.full((width, fullest.positions.shape[1], size), -1, np.int32)
        merged = shallow(fullest, longest=extent.tokens, positions=holes, lengths=lengths)
        reused = bool(host and host.size() == size > 0 and width <= len(host.parts[0]) <= 2 * width)
        if reused:
            merged.parts, merged._end = host.parts, host._end
        else:
            growing = host and width > len(host.lengths)  # Then more rows are likely to join.
            room = min(width * 3 // 2, extent.rows) if growing else 0
            merged._allocate(fullest.parts if size else (), max(width, room), size, size)
        start = 0
        for layer, rows in sources:
            moves = dict(enumerate(rows, start))
            if reused and layer is host:  # A row that keeps its place needs no copy.
                moves = {place: row for place, row in moves.items() if place != row}
            if moves and layer.size():
                merged._copy_rows(layer, moves, reused)
            if reused and layer.size() < size:
                merged._zero_rows(list(moves), layer.size())
            merged.positions[start : start + len(rows), :, : layer.size()] = layer.positions[rows]
            start += len(rows)
        return merged

    def _allocate(self, like: Parts, rows: int, filled: int, needed: int) -> None:
        """Take new buffers. Growing copies them, so they have room for tokens that are expected."""
        expected = filled + self.longest - int(self.lengths.max())
        if self.window:  # It is compacted on passing this size.
            expected = min(expected, _with_spare(self._reach) + 1)
        slots = max(_with_spare(needed), min(expected, needed + max(_AHEAD, needed // 2)))
        self.parts = tuple(mx.zeros((rows, p.shape[1], slots, p.shape[3]), p.dtype) for p in like)
        self._end = _End(self.parts, filled)

    def _copy_rows(self, source: "SlotCache", moves: dict[int, int], reused: bool) -> None:
        """Fill each place in `moves` from that row of `source`, in `reused` buffers or new ones."""
        held = source.size()
        if views := self._host_views():
            for view, old in zip(views, map(np.asarray, source.parts), strict=True):
                for place, row in moves.items():
                    view[place, :, :held] = old[row, :, :held]
            return
        places, rows = mx.array(list(moves)), mx.array(list(moves.values()))
        copies = [part[rows, :, :held] for part in source.parts]
        if reused:
            mx.eval(copies)  # While they refer to the buffers, a write would copy those.
        for part, copied in zip(self.parts, copies, strict=True):
            part[places, :, :held] = copied

    def _zero_rows(self, places: list[int], start: int) -> None:
        """Clear what earlier rows left from slot `start` on. A NaN would get through the mask."""
        for part in self._host_views() or self.parts:
            for place in places:
                part[place, :, start : self.size()] = 0

    def _host_views(self) -> list[Any]:
        """The buffers as NumPy arrays, which are quicker to write, if that is safe. Else none."""
        safe = self._end.is_at(self.parts, self.size()) and mx.default_device() == mx.cpu
        return [np.asarray(part) for part in self.parts] if safe else []

    def _coming(self, count: int) -> "_Coming":
        rows = tuple(self.lengths.tolist()), tuple(self.padding.tolist())
        return _coming(*rows, self.positions.shape[1], count)


class _Coming(NamedTuple):
    positions: np.ndarray  # Of a pass's tokens [rows, heads, count], with -1 for padding.
    lengths: np.ndarray  # Afterwards.
    padding: np.ndarray  # What is left of it, as stock MLX makes a long pass in two calls.


@lru_cache(4)  # Every layer asks the same.
def _coming(lengths: tuple[int, ...], padding: tuple[int, ...], heads: int, count: int) -> _Coming:
    before, unused = np.array([lengths, padding], np.int32)[:, :, None, None]
    steps = np.arange(count, dtype=np.int32) - unused
    positions = np.where(steps < 0, -1, before + steps).repeat(heads, axis=1)
    real = count - unused.ravel()
    return _Coming(positions, before.ravel() + real.clip(0), (-real).clip(0))


class SideBySide:
    """Rows of a class that stores keys in its own way. Each row's own cache does the storing."""

    pads = True
    _first: np.ndarray  # For each row, the position at which the next call's slots begin.
    _padding: np.ndarray  # What is left of it.

    def __init__(self, kind: Kind, layers: list[Layer]) -> None:
        self._kind, self._layers = kind, layers

    @property
    def state(self) -> list[Any]:
        return [layer.state for layer in self._layers]

    @property
    def offset(self) -> mx.array:
        return mx.array(self._first)

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array:
        ends = self._first[:, None] + count
        keys = ends + np.arange(-ends.max(), 0)
        return _mask((keys >= 0)[:, None], keys[:, -count:], keys, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        count, fetched = keys.shape[2], []
        for row, (layer, pad) in enumerate(zip(self._layers, self._padding.tolist(), strict=True)):
            new = keys[row : row + 1, :, pad:], values[row : row + 1, :, pad:]
            fetched.append(layer.update_and_fetch(*new) if pad < count else new)
        self._first, self._padding = self._first + count, (self._padding - count).clip(0)
        size = int(self._first.max())
        keys, values = (
            mx.concatenate([mx.pad(a, [(0, 0), (0, 0), (size - a.shape[2], 0), (0, 0)]) for a in p])
            for p in zip(*fetched, strict=True)
        )
        return keys, values

    def can_trim(self, row: int, length: int) -> bool:
        return self._kind.can_trim(self._layers[row], length)

    def prepare(self, lengths: np.ndarray, padding: np.ndarray) -> None:
        self._layers = [self.row(row, length) for row, length in enumerate(lengths.tolist())]
        self._first, self._padding = lengths - padding, padding

    def row(self, row: int, length: int) -> Layer:
        return self._kind.trimmed(self._kind.clone(self._layers[row]), length)

    @classmethod
    def gathered(cls, sources: Sequence[tuple[Self, list[int]]], *_: object) -> Self:
        layers = [layer._layers[row] for layer, rows in sources for row in rows]
        return cls(sources[0][0]._kind, layers)


def compacted(positions: np.ndarray, stays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `positions` that stay, with any holes on the left, and the slots that they come from."""
    width = int(stays.sum(axis=2).max())
    slots = np.argsort(stays, axis=2, kind="stable")[:, :, stays.shape[2] - width :]
    return np.take_along_axis(np.where(stays, positions, -1), slots, axis=2), slots


def _mask(seen: np.ndarray, queries: np.ndarray, keys: np.ndarray, window: int | None) -> mx.array:
    """[rows, 1, queries, keys]. Padding sees its own slot, so that no softmax is over nothing."""
    distance = queries[:, :, None] - keys[:, None]
    visible = seen & (distance >= 0) & (distance < (window or 2**30))
    steps = np.arange(-queries.shape[1], 0)
    visible[:, steps, steps] = True
    return mx.array(visible[0] if len(visible) == 1 else visible[:, None])


def _gathered(part: mx.array, index: np.ndarray, lazy: bool) -> mx.array:
    """The vectors of `part` at `index`, which counts through its rows, heads and slots."""
    if lazy or part.dtype == mx.bfloat16 or mx.default_device() != mx.cpu:
        return part.flatten(0, 2)[mx.array(index)]
    return mx.array(np.asarray(part).reshape(-1, part.shape[3]).take(index, 0))  # Twice as fast.


def _with_spare(slots: int) -> int:
    return slots + max(_SPARE, slots // 8)
