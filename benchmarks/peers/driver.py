"""What benchmarks ask of an engine, and the version for MLX models."""

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

import workbench as wb


class Driver(Protocol):
    def prefill(self, prompt: Sequence[int], rows: int = 1) -> np.ndarray:
        """Start afresh: read `prompt` once, share it among `rows`, and give its logits [V]."""

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """Feed each row a token and give the logits [rows, V], valid until the next call."""


class Mlx:
    """A workbench model on mlx-lm's own caches."""

    def __init__(self, model: wb.Model) -> None:
        self.model = model
        self.cache: list[Any] = []

    def prefill(self, prompt: Sequence[int], rows: int = 1) -> np.ndarray:
        self.cache = self.model.make_cache()
        logits = self.model.forward([prompt], self.cache)[0, 0]
        if rows > 1:
            self.cache = [layer.merge([layer] * rows) for layer in self.cache]
            mx.eval([layer.state for layer in self.cache])
        return logits

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        return self.model.forward([[token] for token in tokens], self.cache)[:, 0]


def stock_mlx_lm(name: str) -> Mlx:
    """mlx-lm's module with nothing replaced, in float32, its faster type on a CPU."""
    return Mlx(wb.load(name, kernels=False, dtype="float32"))
