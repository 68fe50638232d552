"""Runs an mlx-lm module with its matrix products on the host."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np


def _multiply(x: mx.array, weight: mx.array) -> mx.array:
    rows = np.asarray(x.astype(mx.float32)).reshape(-1, x.shape[-1])
    return mx.array((rows @ np.asarray(weight).T).reshape(*x.shape[:-1], -1))


class _Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        y = _multiply(x, self["weight"])
        return y + self["bias"] if "bias" in self else y


class _Embedding(nn.Embedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return _multiply(x, self["weight"])


def _twin(node: Any) -> Any:
    if isinstance(node, nn.Module):
        kind = {nn.Linear: _Linear, nn.Embedding: _Embedding}.get(type(node), type(node))
        twin = dict.__new__(kind)
        vars(twin).update(vars(node))
        dict.update(twin, {name: _twin(child) for name, child in node.items()})
        return twin
    if type(node) in (list, tuple):
        return type(node)(map(_twin, node))
    if type(node) is dict:
        return {name: _twin(child) for name, child in node.items()}
    if isinstance(node, mx.array):
        if mx.issubdtype(node.dtype, mx.floating):
            node = mx.contiguous(node.astype(mx.float32))
        mx.eval(node)
    return node


def accelerate(module: nn.Module) -> Callable[[np.ndarray, Any, int], np.ndarray]:
    """A forward pass (tokens, cache, keep) -> float32 logits that leaves `module` as it is."""
    twin = _twin(module)

    def forward(tokens: np.ndarray, cache: Any, keep: int) -> np.ndarray:
        logits = twin(mx.array(tokens), cache=cache)
        return np.array(logits[:, logits.shape[1] - keep :].astype(mx.float32))

    return forward
