"""Several rows' caches as one. Each kind of layer does its own merging, trimming and splitting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np

from workbench.caching.kinds import kind_of, layers_of, nested_like
from workbench.caching.layer import BatchLayer, Cache, Extent, Layer, shallow


class Batch:
    """The cache of one pass. It stays good afterwards, so a later pass that fails loses nothing.

    `sources` are cut back to `lengths`, and their new tokens follow so many slots of `padding`.
    `empty` is a cache of the same layout, as the model makes it.

    A batch goes on in the buffers of its host, the batch that most of its rows come from, if the
    other rows can take places there to which no `Seat` refers any longer.
    """

    def __init__(
        self,
        sources: Sequence["Cache | Seat"],
        lengths: list[int],
        padding: list[int],
        empty: Cache,
        extent: Extent,
    ) -> None:
        self.width, self._empty = len(sources), empty
        self._is_host = False  # Only one later batch may append to these buffers.
        host = _host_of(sources)
        moved = {place for place, source in enumerate(sources) if _row_in(host, source) != place}
        if host and moved and any(seat.row in moved for seat in host._seats):
            host = None
        self._seats: WeakSet[Seat] = host._seats if host else WeakSet()  # Of all in these buffers.
        self.layers: list[BatchLayer]
        if host:
            host._is_host = True
        if host and not moved and host.width == self.width:
            self.layers = list(map(shallow, host.layers))
        else:
            runs = groupby(sources, lambda s: id(s.batch if isinstance(s, Seat) else s))
            blocks = [_block(list(run)) for _, run in runs]
            self.layers = [
                layer.gathered(
                    [(layers[index], rows) for layers, rows in blocks],
                    host.layers[index] if host else None,
                    extent,
                )
                for index, layer in enumerate(blocks[0][0])
            ]
        shape = np.array(lengths, np.int32), np.array(padding, np.int32)
        for layer in self.layers:
            layer.prepare(*shape)
        # All at once: the CPU kernels would wait for each copy in turn.
        mx.async_eval([layer.state for layer in self.layers])

    @property
    def cache(self) -> Cache:
        """The list to give the model."""
        return nested_like(self._empty, self.layers)

    def seats(self) -> list["Seat"]:
        """A seat for each row, which keeps that row from being overwritten while it is held."""
        seats = [Seat(self, row) for row in range(self.width)]
        self._seats.update(seats)
        return seats


@dataclass(eq=False)
class Seat:
    """One row of a batch. Forks of a context share it until their next pass."""

    batch: Batch
    row: int

    def can_trim(self, length: int) -> bool:
        """Whether the row can stand for its first `length` tokens."""
        return all(layer.can_trim(self.row, length) for layer in self.batch.layers)

    def layers(self, length: int, empty: Cache) -> list[Layer]:
        """Those tokens as layers like those of `empty`, not yet evaluated."""
        pairs = zip(self.batch.layers, layers_of(empty), strict=True)
        return [kind_of(its).unbatched(layer.row(self.row, length), its) for layer, its in pairs]


def seating(sources: Sequence[Cache | Seat]) -> list[int]:
    """The sources' indices, in the order in which most rows keep their places and need no copy."""
    host, places = _host_of(sources), range(len(sources))
    staying = {_row_in(host, sources[index]): index for index in reversed(places)}
    others = iter(sorted({*places} - {staying.get(place) for place in places}))
    return [staying[place] if place in staying else next(others) for place in places]


def _host_of(sources: Sequence[Cache | Seat]) -> Batch | None:
    batches = Counter(s.batch for s in sources if isinstance(s, Seat) and not s.batch._is_host)
    return max(batches, key=batches.__getitem__, default=None)


def _row_in(batch: Batch | None, source: Cache | Seat) -> int | None:
    return source.row if isinstance(source, Seat) and source.batch is batch else None


def _block(sources: list[Any]) -> tuple[list[Any], list[int]]:
    """Rows of one batch, or one cache many times, as batched layers and the rows to take."""
    if isinstance(first := sources[0], Seat):
        return first.batch.layers, [seat.row for seat in sources]
    return [kind_of(layer).batched(layer) for layer in layers_of(first)], [0] * len(sources)
