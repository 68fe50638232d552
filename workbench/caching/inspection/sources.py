"""One way in for the inspectors: a Context or a bare cache list, read layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.caching.arrays import arrays_in
from workbench.caching.kinds import UNKNOWN, kind_of, leaves, nearest_kind
from workbench.caching.layer import Contents, Layer
from workbench.caching.stepping import TokenCache
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.models.tapped_pass import as_numpy

CacheLike = TokenCache | Sequence[Layer]


@dataclass(frozen=True)
class CacheText:
    """The tokens behind a cache, as far as they are known."""

    tokens: Sequence[int] = ()
    labels: Sequence[str] = ()
    policy: str | None = None  # The lossy cache that they were read into.

    def __getitem__(self, position: int) -> str | None:
        return self.labels[position] if 0 <= position < len(self.labels) else None


@dataclass(frozen=True)
class InspectedLayer:
    """One layer's contents, and how much of them it keeps. It refers to the cache's arrays."""

    label: str
    contents: Contents
    capacity: float  # Tokens held while decoding, at most. NaN where that cannot be known.
    live: np.ndarray  # Shaped like contents.positions: the slots that the next token reads.

    def states(self) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
        """Each state array's shape, and it as [heads, numbers]. Only 4-D ones have heads."""
        for state in self.contents.state:
            heads = state.shape[1] if state.ndim == 4 else 1
            numbers = as_numpy(state).astype(np.float32, copy=False)  # Even if it is a mask.
            yield state.shape, numbers.reshape(heads, state.size // max(heads, 1))


def read(
    source: CacheLike, tokens: Sequence[int] | None = None, model: Model | None = None
) -> tuple[list[InspectedLayer], CacheText]:
    """The layers of `source` and its text. A bare list needs `tokens` and `model` for labels."""
    cache: Any = source
    if isinstance(source, TokenCache):
        cache, tokens, model = source.cache, source.tokens, source.model
    layers = leaves(cache) if isinstance(cache, list | tuple) else []
    if not layers or not all(hasattr(layer, "__dict__") for _, layer in layers):
        raise WorkbenchError(
            f"Expected a wb.Context or a list of mlx-lm layer caches, not {source!r:.60}."
        )
    if not (model is None or isinstance(model, Model)):
        raise WorkbenchError(f"model must come from wb.load or wb.Model, not be {model!r:.60}.")
    ids = [] if tokens is None else model.check_tokens(tokens) if model else list(map(int, tokens))
    name = model.vocabulary.label if model and model.vocabulary else str
    policy = source.policy_name if isinstance(source, TokenCache) else None
    text = CacheText(ids, [name(token) for token in ids], policy)
    return [_inspected(*leaf) for leaf in layers], text


def _inspected(label: str, layer: Layer) -> InspectedLayer:
    kind = nearest_kind(layer)
    is_known = kind is not UNKNOWN or hasattr(layer, "left_padding")
    if is_known and any(array.shape[:1] > (1,) for array in arrays_in(layer)):
        raise WorkbenchError(f"Layer {label} holds a batch. Inspect one row of it at a time.")
    held = kind.contents(layer)
    if kind is not kind_of(layer):
        held = replace(held, kind=type(layer).__name__, can_trim=False)
    return InspectedLayer(label, held, kind.capacity(layer), kind.live(layer, held.positions))
