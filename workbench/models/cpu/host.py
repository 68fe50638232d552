"""The forward pass of any mlx-lm module, on kernels compiled for this processor."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from workbench.models.cpu.tracing import state
from workbench.models.cpu.twin import Twins


def accelerate(module: nn.Module) -> Callable[[np.ndarray, list[Any] | None, int], np.ndarray]:
    """A function `forward(tokens, cache, keep)` that leaves `module` and MLX as they are.

    It runs `tokens` [rows, length], advances and evaluates `cache`, and returns the float32
    logits [rows, keep, vocabulary] of the last `keep` positions. Activations are float32
    whatever the weights, which are taken as they stand now.
    """
    twin = Twins()(module)

    def forward(tokens: np.ndarray, cache: list[Any] | None, keep: int) -> np.ndarray:
        outer = state.root, state.keep  # The user's own layer may be running another model.
        try:
            state.root, state.keep = twin, keep
            logits = twin(mx.array(tokens), cache=cache)
        finally:
            state.root, state.keep = outer
        logits = logits[:, logits.shape[1] - keep :]
        if isinstance(logits, mx.array):
            logits = logits.astype(mx.float32)
        mx.eval(logits, [getattr(layer, "state", None) for layer in cache or ()])
        return np.array(logits, order="C")

    return forward
