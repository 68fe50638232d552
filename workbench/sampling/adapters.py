"""Samplers inside mlx-lm's own loop, and mlx-lm's logits processors inside a chain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.draw import Draw, State, signed_seed
from workbench.sampling.stage import Candidates, History, Stage

Processor = Callable[[mx.array, mx.array], mx.array]


def from_mlx_lm(processor: Processor, name: str | None = None) -> Stage:
    """A stage that calls `processor(tokens, logits)` as mlx-lm would, with one float32 row."""
    if not callable(processor):
        raise WorkbenchError(f"{processor!r} is not a logits processor. Pass one function.")
    name = name or getattr(processor, "__name__", type(processor).__name__)
    return Stage(str(name), partial(_process, processor), {}, help="An mlx-lm logits processor.")


def _process(processor: Processor, c: Candidates, history: History) -> np.ndarray:
    row = mx.array(c.spread(c.logits, -np.inf)[None], mx.float32)
    result = processor(mx.array(history.window(-1, c.vocab_size).astype(np.int32)), row)
    if (shape := getattr(result, "shape", None)) != (1, c.vocab_size):
        raise WorkbenchError(f"It returned shape {shape}. Return logits of (1, {c.vocab_size}).")
    return np.array(mx.array(result).astype(mx.float32))[0, c.ids]


def to_mlx_lm(
    start: Callable[[np.ndarray], State], step: Callable[[Any, State, int], Draw], seed: int
) -> dict[str, Any]:
    """A sampler's `start` and `step` as mlx-lm's `logits_processors` and `sampler`.

    mlx-lm shows the history to processors only, so the chain runs there and the draw follows.
    """
    noise_seed = signed_seed(seed)
    draw: Draw | None = None

    def process(tokens: mx.array, logits: mx.array) -> mx.array:
        nonlocal draw
        if logits.ndim != 2 or logits.shape[0] != 1:
            raise WorkbenchError(f"Logits of shape {logits.shape} are not one row. Pass (1, V).")
        seen = np.array(tokens)
        if draw and len(seen) and np.array_equal(seen[:-1], draw.state.history.tokens):
            state = draw.accept(seen[-1])
        else:  # A new run, whose tokens so far are its prompt.
            state = start(seen)
        draw = step(logits[0], state, seed)
        final = draw.path[-1]
        return mx.array(final.spread(np.maximum(final.logprobs, -1e30), -np.inf)[None], mx.float32)

    def sample(logprobs: mx.array) -> mx.array:
        if draw is None:
            raise WorkbenchError(
                "This sampler needs its logits processor. Pass both: "
                "mlx_lm.generate(model, tokenizer, prompt, **sampler.to_mlx_lm())."
            )
        # Drawn from what mlx-lm passes, so that the user's later processors still count.
        candidates = Candidates.of(logprobs.reshape(-1))
        return mx.array([candidates.draw(noise_seed, draw.state.history.digest)])

    return {"sampler": sample, "logits_processors": [process]}
