"""The `mx` that the twin's code sees.

It is MLX, except that it records calls while the thread is recording, and that it sends attention
to the kernel in any case.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from workbench.models.cpu.program import state
from workbench.models.cpu.symbols import Opaque, Symbol, Untraceable, record, to_mlx
from workbench.models.cpu.tapping import keep_attention
from workbench.models.cpu.tracing import Growing, Recordings
from workbench.models.rebinding import BUILT_IN, Rebinder, is_library_code


class RecordingRebinder(Rebinder):
    """Makes copies of mlx-lm's functions that see this `mx`."""

    def member(self, value: Any) -> Any:
        return _ArrayStandIn if value is mx.array else self(value)

    def counterpart(self, function: Any) -> Any:
        if function is mx.fast.scaled_dot_product_attention:
            return _attention()
        if type(function) is BUILT_IN or function is nn.silu or function is nn.gelu_approx:
            return _recordable(function)
        if not is_library_code(function):
            return lambda *args, **kwargs: _unrecorded(function, args, kwargs)
        copy = self.rebound(function)
        if type(function) is FunctionType:
            return copy
        return lambda *args, **kwargs: (copy if state.recorder else function)(*args, **kwargs)


class _ArrayType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, mx.array)

    def __call__(cls, value: Any, *args: Any, **kwargs: Any) -> Any:
        if state.recorder and type(value) is Opaque and type(value.example) is int:
            slot = state.recorder.step(mx.array, value.slot)
            value = Symbol(state.recorder, (), mx.int32, slot)
        return _recordable(mx.array)(value, *args, **kwargs)


class _ArrayStandIn(metaclass=_ArrayType):
    """`mx.array`, which is both called and tested for."""


def _unrecorded(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if state.recorder:
        raise Untraceable
    return function(*args, **kwargs)


def _recordable(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def call(*args: Any, **kwargs: Any) -> Any:
        if state.recorder is None:
            return function(*args, **kwargs)
        return record(state.recorder, name, function, args, kwargs)

    return call


def _attention() -> Callable[..., Any]:
    plain, recordings = _recordable(mx.fast.scaled_dot_product_attention), Recordings()

    def attend(q: Any, k: Any, v: Any, **options: Any) -> Any:
        if state.recorder is None:
            result = recordings.run(plain, (q, Growing(k), Growing(v)), options)
            if result is not NotImplemented:
                return to_mlx(result)
        return plain(q, k, v, **options)

    def tapped(q: Any, k: Any, v: Any, **options: Any) -> Any:
        output = attend(q, k, v, **options)
        if state.tap and state.tap.wants_attention:
            keep_attention(q, k, v, output, options)
        return output

    return tapped
