"""What a tapped pass hands out. `taps.py` is the way in."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

Array = Any  # MLX's on stock MLX, where it stays on the device; NumPy's on the CPU kernels.


def as_numpy(array: Array) -> np.ndarray:
    """As float32, unless it is a boolean mask."""
    if isinstance(array, mx.array) and array.dtype != mx.bool_:
        array = array.astype(mx.float32)
    return np.asarray(array)


@dataclass(eq=False)
class AttentionCall:
    """One attention call. Its slots are those that the cache's `update_and_fetch` returned."""

    queries: Array  # [rows, heads, new tokens, size]
    keys: Array  # [rows, key heads, slots, size]
    scale: float
    mask: Array | str | None = None  # As `mx.fast.scaled_dot_product_attention` takes them.
    sinks: Array | None = None
    values: Array | None = None  # This and the output are kept only to check the tap.
    output: Array | None = None
    layer: int = -1  # Its index in `module.layers`.
    cache: int = -1  # The index of the keys' cache, with nested cache lists flattened.

    def visible(self, queries: slice = slice(None)) -> np.ndarray:
        """The mask of these queries, boolean or additive: [rows, heads, queries, slots]."""
        count, slots = self.queries.shape[2], self.keys.shape[2]
        if isinstance(self.mask, str):
            mask: Any = np.tri(count, slots, slots - count, bool)
        else:
            mask = np.True_ if self.mask is None else as_numpy(self.mask)
        return np.broadcast_to(mask, (*self.queries.shape[:3], slots))[:, :, queries]

    def weights(self, queries: slice = slice(None)) -> np.ndarray:
        """Float32 [rows, heads, queries, slots]. What a row lacks of 1 went to a learned sink."""
        q, k = self.queries[:, :, queries], self.keys
        if isinstance(k, mx.array):
            q, k = q.astype(mx.float32), k.astype(mx.float32)
        rows, heads, count, size = q.shape
        grouped = (q * self.scale).reshape(rows, k.shape[1], -1, size)
        scores = np.asarray(grouped @ k.swapaxes(2, 3)).reshape(rows, heads, count, -1)
        if self.mask is not None:
            mask = self.visible(queries)
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        top = scores.max(axis=3, keepdims=True)
        rest: Any = 0
        if self.sinks is not None:
            sinks = as_numpy(self.sinks)[:, None, None]
            rest = np.exp(sinks - (top := np.maximum(top, sinks)))
        scores = np.exp(scores - top)
        scores /= scores.sum(axis=3, keepdims=True) + rest
        return scores


@dataclass(eq=False)
class TappedPass:
    """What is wanted of one pass, and then what it gave. Rows are padded on the left."""

    wants_hidden: bool = False
    wants_attention: bool = False
    wants_values: bool = False
    # With these, no layer runs: each gives this hidden state, in a tuple of `arity` if that is set.
    given: Array | None = None
    arity: int = 0
    hidden: list[Array] = field(default_factory=list)  # By layer: [rows, new tokens, width].
    attention: list[AttentionCall] = field(default_factory=list)

    def add_hidden(self, hidden: Any) -> None:
        """Keep a layer's output, which the model may go on to change in place."""
        self.hidden.append(copy.copy(hidden))

    def add_attention(self, q: Any, k: Any, v: Any, output: Any, **options: Any) -> None:
        """Keep an attention call, given the arguments of MLX's function and its result."""
        # The cache goes on to change its arrays in place.
        q, k, v = (copy.copy(x) if type(x) is mx.array else x for x in (q, k, v))
        call = AttentionCall(q, k, options["scale"], options.get("mask"), options.get("sinks"))
        if self.wants_values:
            call.values, call.output = v, copy.copy(output)
        self.attention.append(call)

    def run_layer(
        self, layer: Callable[[], Any], given: Callable[[], Any], keep: Callable[[Any], None]
    ) -> Any:
        """A layer's result. Its hidden state is the whole of that, or the first of a tuple."""
        if self.given is not None:
            return (given(), *[None] * (self.arity - 1)) if self.arity else given()
        result = layer()
        self.arity = len(result) if type(result) is tuple else 0
        keep(result[0] if self.arity else result)
        return result

    @property
    def signature(self) -> tuple[Any, ...]:
        """All that a recording of the pass depends on."""
        return self.wants_hidden, self.wants_attention, self.given is None

    @property
    def reads_layers(self) -> bool:
        """Whether the calls of the model's layers must go through `run_layer`."""
        return self.wants_hidden or self.given is not None


class _Interception(threading.local):
    around: Callable[[Callable[[], Any]], Any]


_interception = _Interception()


@contextmanager
def intercepted(
    layers: Sequence[nn.Module], around: Callable[[Callable[[], Any]], Any]
) -> Iterator[None]:
    """Send each call of these layers, which are copies and never the user's, through `around`."""
    kinds, outer = list(map(type, layers)), getattr(_interception, "around", around)
    try:
        _interception.around = around
        for layer, kind in zip(layers, kinds, strict=True):
            object.__setattr__(layer, "__class__", _intercepting(kind))
        yield
    finally:
        _interception.around = outer
        for layer, kind in zip(layers, kinds, strict=True):
            object.__setattr__(layer, "__class__", kind)


@lru_cache(64)
def _intercepting(kind: Any) -> type:
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _interception.around(partial(kind.__call__, self, *args, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call})
