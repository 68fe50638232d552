"""The layers of an mlx-lm cache list, and the kind of each.

A kind is found by exact class: a subclass may keep state that we cannot see, so it is unknown and
is only ever copied whole.
"""

from collections.abc import Iterable

from mlx_lm.models import cache as stock

from workbench.caching.kinds.attention import Chunked, Concatenated, Plain, Quantized
from workbench.caching.kinds.recurrent import Recurrent
from workbench.caching.kinds.window import Window
from workbench.caching.layer import Cache, Contents, Kind, Layer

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


def nearest_kind(layer: Layer) -> Kind:
    """The kind of its nearest base class: good for showing or sizing it, never for trimming."""
    return next((KINDS[base] for base in type(layer).__mro__ if base in KINDS), UNKNOWN)


def contents(layer: Layer) -> Contents:
    """What a layer holds."""
    return kind_of(layer).contents(layer)


def layout_of(cache: Iterable[Layer]) -> tuple[tuple[type, str], ...]:
    """Each layer's class and settings. One set of weights can be run with several layouts."""
    return tuple((type(layer), str(kind_of(layer).settings(layer))) for layer in layers_of(cache))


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
