"""Linear, embedding and expert layers whose products the kernels compute."""

from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from workbench.models.cpu.kernels import pages
from workbench.models.cpu.kernels.simd import LANES
from workbench.models.cpu.ops import Matrix, embed, project
from workbench.models.cpu.program import Constant, state
from workbench.models.cpu.symbols import Symbol, Untraceable, in_stock_mlx, to_mlx
from workbench.models.cpu.tracing import Recordings
from workbench.models.rebinding import blank

_FLOAT_FORMATS = {mx.float32: "float32", mx.bfloat16: "bfloat16", mx.float16: "float16"}


def widened(array: mx.array) -> mx.array:
    """An evaluated handle on `array`, as float32 if it has 16-bit floats."""
    array = array.astype(mx.float32 if array.dtype in _FLOAT_FORMATS else array.dtype)
    mx.eval(array)
    return array


def stop_replaying(twin: Any) -> None:
    """`twin` is being changed in mid-pass, so no recording that includes it holds any longer."""
    if state.recorder:
        raise Untraceable
    while (twin := vars(twin).get("_parent")) is not None:
        vars(twin)["_recordings"] = None


class _WeightLayer(nn.Module):
    """Keeps its weight as stored. `_stock` is the layer as MLX would run it."""

    _matrix: Matrix | None
    _stock: nn.Module
    _is_head: bool
    _recordings: Recordings
    _trusted: bool

    @property
    def weight(self) -> mx.array:
        """For code that reads it directly, and may take its type for that of activations."""
        stored = self["weight"]
        return stored.astype(mx.float32) if stored.dtype in _FLOAT_FORMATS else stored

    def __setattr__(self, name: str, value: Any) -> None:
        """Gemma 3n clips weights on every pass. The kernels would go on reading the old ones."""
        stop_replaying(self)
        vars(self)["_matrix"] = None
        for layer in (self, self._stock):
            nn.Module.__setattr__(layer, name, value)

    def _compute(self, host: Callable[..., Symbol], stock: Callable[..., Any], *args: Any) -> Any:
        if self._matrix is None or any(type(value) is mx.array for value in args if state.recorder):
            return _in_mlx(stock, *args)
        if state.recorder:
            return host(*args)
        result = self._recordings.run(host, args, {})
        if result is NotImplemented:
            return _in_mlx(stock, *args)
        return to_mlx(result) if type(result) is np.ndarray else result

    def _wanted(self, x: Any) -> Any:
        return _kept(x) if self._is_head else x

    def _project(self, x: Symbol, experts: Symbol | None = None) -> Symbol:
        assert self._matrix is not None
        return project(x, self._matrix, experts)


class _Linear(_WeightLayer):
    def __call__(self, x: Any) -> Any:
        return self._compute(self._affine, self._stock, self._wanted(x))

    def _affine(self, x: Symbol) -> Symbol:
        return self._project(x) + self["bias"] if "bias" in self else self._project(x)


class _Embedding(_WeightLayer):
    def __call__(self, x: Any) -> Any:
        return self._compute(self._look_up, self._stock, x)

    def _look_up(self, x: Symbol) -> Symbol:
        assert self._matrix is not None
        return embed(x, self._matrix)

    def as_linear(self, x: Any) -> Any:
        return self._compute(self._project, self._stock.as_linear, self._wanted(x))


class _Experts(_WeightLayer):
    def __call__(self, x: Any, indices: Any, sorted_indices: bool = False) -> Any:
        return self._compute(self._route, self._stock, x, indices)

    def _route(self, x: Symbol, indices: Symbol) -> Symbol:
        rows = (*np.broadcast_shapes(x.shape[:-2], indices.shape), x.shape[-2])
        if x.shape[:-1] != rows:
            x = _in_mlx(mx.broadcast_to, x, (*rows, x.shape[-1]))
        last = self["weight"].shape[0] - 1
        experts = _in_mlx(lambda i: mx.broadcast_to(mx.clip(i, 0, last)[..., None], rows), indices)
        y, bias = self._project(x, experts), self.get("bias")
        return y if bias is None else y + _in_mlx(lambda i: bias[i][..., None, :], indices)


_LAYERS: dict[type, type] = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
    SwitchLinear: _Experts,
    QuantizedSwitchLinear: _Experts,
}


def host_layer(module: nn.Module, path: str | None = None) -> nn.Module | None:
    """The twin of one of these layers, or None for any other class, subclasses included.

    If `path` shows it to be the output head, it computes only the positions that are wanted.
    """
    if type(module) not in _LAYERS:
        return None
    parts = {
        name: widened(item) if isinstance(item, mx.array) and name != "weight" else item
        for name, item in module.items()
    }
    parts["weight"] = mx.contiguous(module["weight"])  # A copy only if it was transposed.
    stock, layer = blank(type(module)), blank(_twin_class(type(module)))
    for twin in (stock, layer):
        vars(twin).update(vars(module))
        dict.update(twin, parts)
    is_head = path is not None and (path.endswith("lm_head") or isinstance(layer, _Embedding))
    vars(layer).update(_stock=stock, _matrix=_matrix(stock), _is_head=is_head)
    vars(layer).update(_recordings=Recordings(), _trusted=True, _multiplies=True)
    return layer


@cache
def _twin_class(kind: type) -> type:
    return type(kind.__name__, (_LAYERS[kind], kind), {})


def _matrix(layer: nn.Module) -> Matrix | None:
    """The layer's weights for the kernel, or None if it does not read their shape or format."""
    weight = layer["weight"]
    data = Constant(np.asarray(weight.view(mx.uint8)))
    pages.move_later(data.array)
    columns, depth = weight.shape[-2:]
    if "scales" not in layer:
        readable = weight.dtype in _FLOAT_FORMATS and depth % LANES == 0 and weight.size
        return Matrix(_FLOAT_FORMATS[weight.dtype], columns, depth, data) if readable else None
    if layer.mode != "affine":
        return None
    scales, biases = (Constant(np.ascontiguousarray(layer[name])) for name in ("scales", "biases"))
    depth = depth * 32 // layer.bits
    return Matrix(layer.bits, columns, depth, data, scales, biases, layer.group_size)


def _kept(x: Any) -> Any:
    """The positions that the output head is wanted for."""
    if state.recorder:
        if not state.keep:  # What follows the last cache update only feeds the head.
            state.recorder.drop_unsecured()
        state.recorder.flush()  # Caches can then be updated while helpers start on the head.
    return x[:, max(x.shape[1] - max(state.keep, 1), 0) :] if x.ndim == 3 else x


def _in_mlx(function: Callable[..., mx.array], *args: Any) -> Any:
    def call(*values: Any) -> mx.array:
        return function(*values).astype(mx.float32)

    return in_stock_mlx(state.recorder, call, args, {}) if state.recorder else call(*args)
