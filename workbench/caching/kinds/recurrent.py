"""Gated delta, Mamba and convolution state, which every token rewrites."""

import copy
from collections.abc import Sequence
from typing import Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache

from workbench.caching.layer import BatchLayer, Kind, Layer, shallow


class Recurrent(Kind):
    """It can never be trimmed, so it is always checkpointed."""

    name = "recurrent"
    saves = True

    def capacity(self, layer: Layer) -> float:
        return 0

    def clone(self, layer: Layer) -> Layer:
        return shallow(layer, **tree_map(copy.copy, vars(layer)))

    backup = clone

    def batched(self, layer: Layer) -> BatchLayer:
        return _States(layer.cache)

    def unbatched(self, row: Layer, empty: Layer) -> Layer:
        return self.snapshot(shallow(empty, cache=row))


class _States(ArraysCache):
    """Several rows' state. Padding would pass through it, so they all take as many tokens."""

    pads = False

    def __init__(self, arrays: Sequence[mx.array | None]) -> None:
        super().__init__(len(arrays))
        self.cache = list(arrays)

    def can_trim(self, row: int, length: int) -> bool:
        return False

    def prepare(self, lengths: np.ndarray, padding: np.ndarray) -> None:
        self.cache = list(map(copy.copy, self.cache))

    def row(self, row: int, length: int) -> list[mx.array | None]:
        return [None if array is None else array[row : row + 1] for array in self.cache]

    @classmethod
    def gathered(cls, sources: Sequence[tuple[Self, list[int]]], *_: object) -> Self:
        def state(index: int) -> mx.array | None:
            if sources[0][0][index] is None:
                return None
            return mx.concatenate([layer[index][mx.array(rows)] for layer, rows in sources])

        return cls([state(index) for index in range(len(sources[0][0].cache))])
