"""Taps on the kernels. A recording hands out its arrays after the native call that made them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.models.cpu.caches import CachedHeads
from workbench.models.cpu.program import ARENA, state
from workbench.models.cpu.symbols import Opaque, Symbol, Untraceable, constant, to_mlx
from workbench.models.tapped_pass import as_numpy


def run_layer(layer: Callable[[], Any]) -> Any:
    """Call one of the model's layers for the open tap."""
    return state.tap.run_layer(layer, _given, _keep_hidden)


def keep_attention(q: Any, k: Any, v: Any, output: Any, options: dict[str, Any]) -> None:
    """Hand an attention call to the open tap."""

    def add(q: Any, k: Any, v: Any, output: Any, *settings: Any) -> None:
        checked = (v(), output()) if state.tap.wants_values else (None, None)
        named = {name: read() for name, read in zip(options, settings, strict=True)}
        state.tap.add_attention(q(), k(), *checked, **named)

    _when_computed(add, q, k, v, output, *options.values())


def _given() -> Any:
    given, recorder = state.tap.given, state.recorder
    if recorder is None:
        return given.astype(mx.float32)
    slot = recorder.shared_step(_given_now, (), ARENA)
    return Symbol(recorder, given.shape, mx.float32, slot)


def _given_now(_: np.ndarray) -> mx.array:
    return state.tap.given.astype(mx.float32)


def _keep_hidden(hidden: Any) -> None:
    _when_computed(lambda read: state.tap.hidden.append(read()), hidden)


def _when_computed(use: Callable[..., None], *arrays: Any) -> None:
    """Call `use` with a function for each array that gives a copy of it in NumPy."""
    recorder = state.recorder
    if recorder is None:
        use(*[partial(_copied, array) for array in arrays])
        return
    slots: list[int] = [ARENA]
    regions: list[Any] = []
    readers = [_reader(array, slots, regions) for array in arrays]

    def step(*values: Any) -> None:
        use(*[partial(read, values) for read in readers])

    recorder.after_calls(step, slots, regions)


def _reader(array: Any, slots: list[int], regions: list[Any]) -> Callable[[Any], Any]:
    """A function from the values of `slots` to the array. Adds what it reads to both lists."""
    first, kind = len(slots), type(array)
    if kind is CachedHeads:
        slots += array.slots
        regions += array.new
        return _history_reader(array, slice(first, len(slots)))
    if kind is Symbol and array.region:
        regions.append(array.region)
        read = array.region.reader()
        return lambda values: read(values[0]).copy()
    if kind is Symbol or kind is Opaque:
        slots.append(array.slot)
        return lambda values: _copied(values[first])
    if kind in (tuple, list, dict):
        raise Untraceable
    fixed = _copied(constant(array)) if kind is mx.array else array
    return lambda _: fixed


def _history_reader(history: CachedHeads, held: slice) -> Callable[[Any], np.ndarray]:
    kinds = (np.float32,) if history.stored == "float32" else (np.uint32, np.float32, np.float32)
    new = [region.reader(kind) for region, kind in zip(history.new, kinds, strict=False)]
    group, bits = 1 << history.group_shift, history.stored

    def read(values: Any) -> np.ndarray:
        if not new:
            return _copied(values[held][0])
        parts = [
            np.concatenate([add(values[0])] if old is None else [old, add(values[0])], axis=2)
            for old, add in zip(values[held], new, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        packed, scales, biases = map(to_mlx, parts)
        return np.asarray(mx.dequantize(packed, scales, biases, group, int(bits)))

    return read


def _copied(value: Any) -> Any:
    return as_numpy(value).copy() if type(value) is mx.array else value
