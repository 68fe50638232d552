"""Records a function once for each kind of input, and runs the recording from then on."""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx

from workbench.models.cpu.caches import CachedHeads, CacheSymbol, attend, finish
from workbench.models.cpu.ops import OPERATIONS
from workbench.models.cpu.program import ARENA, Program, Recorder, state
from workbench.models.cpu.symbols import Opaque, Symbol, Untraceable, substitute

_KEPT = 96  # Recordings of one function: every batch width of a sweep, and some prompt lengths.
_OPERATIONS = OPERATIONS | {"scaled_dot_product_attention": attend}
_PLAIN = (type(None), bool, float, str)


class Growing(NamedTuple):
    """Marks an argument as keys or values, whose length is not worth a recording of its own."""

    array: mx.array


class Recordings:
    """The recordings of one function."""

    def __init__(self) -> None:
        self._programs: Callable[[Hashable], list[Program | None]] = lru_cache(_KEPT)(lambda _: [])

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`function`'s result, with NumPy arrays for what kernels made, or NotImplemented."""
        inputs: list[Any] = []
        try:
            wanted = state.keep, state.tap and state.tap.signature
            programs = self._programs((wanted, _signature((args, kwargs), inputs)))
        except Untraceable:
            return NotImplemented
        for program in programs:
            if program is None:
                return NotImplemented
            if (values := program.start(inputs)) is not None:
                return program.finish(values)
        programs.append(_record(function, args, kwargs, len(inputs)))
        return self.run(function, args, kwargs)


def _signature(value: Any, inputs: list[Any]) -> Any:
    """All that a recording may depend on. What may vary between runs is added to `inputs`."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is list or kind is tuple:
        return kind, *[_signature(item, inputs) for item in value]
    if kind is dict:
        return kind, *[(name, _signature(item, inputs)) for name, item in value.items()]
    inputs.append(value.array if kind is Growing else value)
    if kind is mx.array:
        return None if value.dtype == mx.bool_ else (value.shape, value.dtype)
    if kind is Growing:
        return kind, value.array.shape[:2], value.array.shape[3:]
    if kind is int:
        return kind
    if hasattr(value, "update_and_fetch"):
        return kind, getattr(getattr(value, "offset", None), "shape", None)
    raise Untraceable


def _record(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], inputs: int
) -> Program | None:
    recorder = Recorder(_OPERATIONS)
    first = recorder.slot(inputs)
    slots, caches = iter(range(first, first + inputs)), []

    def stand_in(value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is Growing:
            return CachedHeads(next(slots), value.array.shape)
        if kind is mx.array and value.dtype != mx.bool_:
            return Symbol(recorder, value.shape, value.dtype, next(slots), borrowed=True)
        if kind is mx.array or kind is int:
            return Opaque(next(slots), value)
        caches.append(CacheSymbol(recorder, next(slots), value))
        return caches[-1]

    try:
        state.recorder = recorder
        args, kwargs = substitute((args, kwargs), stand_in)
        result = function(*args, **kwargs)
        finish(recorder, caches)
        _record_result(recorder, result)
    except (Untraceable, TypeError, ValueError, AttributeError, IndexError):
        # Stand-ins raise these in code that expects more of them. A real fault will recur.
        return None
    finally:
        state.recorder = None
    return recorder.close()


def _record_result(recorder: Recorder, result: Any) -> None:
    reads = [ARENA]

    def getter(leaf: Any) -> Callable[[Any], Any]:
        if type(leaf) in _PLAIN:
            return lambda _: leaf
        if type(leaf) is not Symbol:
            raise Untraceable
        if leaf.slot is None:
            read = leaf.in_arena().reader()
            return lambda values: read(values[0])
        reads.append(leaf.slot)
        return operator.itemgetter(len(reads) - 1)

    getters = substitute(result, getter)
    recorder.step(lambda *values: substitute(getters, lambda get: get(values)), *reads)
