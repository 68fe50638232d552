"""Several rows' caches as one, for one-token steps, and whether a model can be trusted with that.

Rows are prefilled alone and only then merged, so padding never passes through a layer: it is
only masked. mlx-lm does the merging.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from workbench.caching.kinds import contents, kind_of, layers_of
from workbench.models.model import Model

# Slots added when a batch runs out. Every split copies the spare ones too, so mlx-lm's 256 would
# make a sweep of short texts several times slower.
_GROWTH = 16
_TRIAL_LENGTHS = (2, 11)
_verdicts: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()


class CacheBatch:
    """A cache list with a slot for each row. The caches it is made from are left as they were."""

    def __init__(self, caches: Sequence[list[Any]]) -> None:
        self.cache = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
        self.width = len(caches)
        for layer in layers_of(self.cache):
            layer.step = _GROWTH

    def select(self, slots: list[int]) -> None:
        """Keep these slots, in this order. One that is named twice is split in two."""
        if slots != list(range(self.width)):
            indices = mx.array(slots)
            for layer in self.cache:
                layer.filter(indices)
            self.width = len(slots)

    def extend(self, caches: Sequence[list[Any]]) -> None:
        """Add a slot for each cache."""
        if caches:
            for layer, other in zip(self.cache, CacheBatch(caches).cache, strict=True):
                layer.extend(other)
            self.width += len(caches)

    def extract(self, slot: int) -> list[Any]:
        """One row's cache, for `Context.adopt`, which detaches it from the batch's buffers."""
        return [layer.extract(slot) for layer in self.cache]


class Footprint:
    """The bytes that a cache like this one, which is not empty, needs at other lengths."""

    def __init__(self, cache: list[Any]) -> None:
        self._layers: Counter[tuple[int, float]] = Counter()  # (Bytes a slot, most slots).
        for layer in layers_of(cache):
            held = contents(layer)
            if slots := int(np.count_nonzero(np.atleast_2d(held.positions)[0] >= 0)):
                most = kind_of(layer).capacity(layer)
                self._layers[held.used_bytes // slots, math.inf if math.isnan(most) else most] += 1
            else:
                self._layers[held.used_bytes, 1] += 1

    def at(self, length: int) -> int:
        """Bytes after `length` tokens."""
        return int(sum(n * size * min(length, most) for (size, most), n in self._layers.items()))


def can_batch(model: Model) -> bool:
    """Whether a step over merged caches gives each row the logits that it would get alone.

    The kinds of cache are not enough to tell, since a module may read one offset for all rows or
    ignore the padding mask. So the first call for a model tries it, on a few made-up tokens.
    """
    if model not in _verdicts:
        _verdicts[model] = all(map(_merges, model.make_cache())) and _passes_trial(model)
    return _verdicts[model]


def _merges(layer: Any) -> bool:
    """Exact types only: merging a subclass would drop whatever it adds."""
    if type(layer) is CacheList:
        return all(map(_merges, layer.caches))
    if type(layer) is RotatingKVCache:
        return layer.keep == 0
    return type(layer) in (KVCache, ArraysCache)


def _passes_trial(model: Model) -> bool:
    with model.lock:
        processed = model.tokens_processed
        try:
            return _steps_agree(model)
        except Exception:  # Modules fail on an array of offsets in every possible way.
            return False
        finally:
            model.tokens_processed = processed  # The count is of the user's tokens.


def _steps_agree(model: Model) -> bool:
    """Whether two rows of unequal length get the same logits together as apart."""
    random = np.random.default_rng(0)
    caches = [model.make_cache() for _ in _TRIAL_LENGTHS]
    for cache, length in zip(caches, _TRIAL_LENGTHS, strict=True):
        model.forward(random.integers(model.vocab_size, size=(1, length)), cache, keep=0)
    tokens = random.integers(model.vocab_size, size=(len(caches), 1))
    batch = CacheBatch(caches)
    together = model.forward(tokens, batch.cache)[:, 0]
    batch.extract(0)  # It fails on state that a module leaves unset.
    alone = np.concatenate(
        [model.forward([token], cache)[0] for token, cache in zip(tokens, caches, strict=True)]
    )
    dtypes = {str(contents(layer).dtype) for layer in layers_of(caches[0])}
    tolerance = 0.05 if any("16" in dtype for dtype in dtypes) else 1e-3
    return bool(np.all((together - alone).std(axis=1) <= tolerance * alone.std(axis=1)))
