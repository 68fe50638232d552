"""How much memory caches may take by default, and how much a row will need."""

import math
import os
from collections import Counter

import mlx.core as mx
import numpy as np
from mlx.utils import tree_reduce

from workbench.caching.kinds import UNKNOWN, layers_of, nearest_kind
from workbench.caching.layer import Cache
from workbench.models.model import Model

MIB = 2**20


def budget(model: Model, least: int, share: float) -> int:
    """The weights' size or `least` if that is more, capped at a `share` of the memory left."""
    weights = weight_bytes(model)
    return int(min(max(least, weights), max(device_bytes() - weights, 0) * share))


def device_bytes() -> int:
    """What Metal recommends a process to stay within; elsewhere, three quarters of the memory."""
    return int(mx.device_info().get("max_recommended_working_set_size", machine_bytes() * 3 // 4))


def machine_bytes() -> int:
    """The physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def weight_bytes(model: Model) -> int:
    """The size of the parameters, which is also what a one-token pass has to read."""

    def add_up() -> int:
        return tree_reduce(lambda total, w: total + w.nbytes, model.module.parameters(), 1)

    return model.once(add_up, "weight bytes")


class Footprint:
    """The bytes that a cache like this one, which holds `length` tokens, needs at other lengths."""

    def __init__(self, cache: Cache, length: int) -> None:
        self._layers: Counter[tuple[int, float]] = Counter()  # (Bytes a slot, most slots).
        self.is_exact = True  # Else it is an upper bound.
        self.used = 0  # By this very cache.
        for layer in layers_of(cache):
            kind = nearest_kind(layer)
            held, most = kind.contents(layer), kind.capacity(layer)
            slots = int(np.count_nonzero(np.atleast_2d(held.positions)[0] >= 0))
            self.used += held.used_bytes
            self.is_exact &= not math.isnan(most)
            if kind is UNKNOWN:  # For all we know, it grows with every token.
                slots = length
            if slots:
                self._layers[held.used_bytes // slots, math.inf if math.isnan(most) else most] += 1
            else:
                self._layers[held.used_bytes, 1] += 1

    @classmethod
    def of(cls, model: Model) -> "Footprint":
        """That of the model's own cache, from a pass over one token."""

        def footprint() -> Footprint:
            model.probe([[0]], cache := model.make_cache(), 0)
            return cls(cache, 1)

        return model.once(footprint)

    def at(self, length: int) -> int:
        """Bytes after `length` tokens."""
        return int(sum(n * size * min(length, most) for (size, most), n in self._layers.items()))
