"""What a sweep keeps of each run: its tokens and a few numbers, never its logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.sampling.draw import Draw
from workbench.traces.trace import Trace

TOP = 20  # Log-probabilities in a token's confidence.
# The paper's window of 2,048 is for runs of many thousand tokens, so a short run's is shorter.
WINDOW_SHARE, WINDOW_LIMITS = 8, (16, 2048)


class RunKey(NamedTuple):
    """What decides a run, given the model and the sweep's options. The ids are content hashes."""

    prompt_id: str
    variant_id: str
    seed: int


@dataclass(frozen=True, slots=True)
class SweepRun:
    """One finished run, as a scorer receives it."""

    key: RunKey
    prompt: Any  # As it was given: a string, messages or token ids.
    tokens: tuple[int, ...]
    text: str
    answer: str  # The text without thinking and tool calls.
    finish_reason: str
    error: str | None
    surprise: float  # Mean nats per token under the raw model.
    distortion: float  # Mean KL(final ‖ raw) in nats per token.
    # The next three are NaN where they were not recorded.
    prompt_positions: float = math.nan  # The prompt's tokens, less its part of what prompts share.
    cache_bytes: float = math.nan  # At the run's end.
    confidence: float = math.nan  # See `Confidence`.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)  # The prompt's own.

    @property
    def expected(self) -> Any:
        """The prompt's right answer, or None."""
        return self.columns.get("expected")

    @property
    def cut_short(self) -> bool:
        return self.finish_reason in ("max_tokens", "context_limit")

    @property
    def unfinished(self) -> bool:
        return self.finish_reason == "interrupted"

    @property
    def seed(self) -> int:
        return self.key.seed

    @property
    def failed(self) -> bool:
        return self.error is not None

    @classmethod
    def from_trace(cls, key: RunKey, prompt: Any, trace: Trace, **more: Any) -> "SweepRun":
        """The summary of a trace. One that is still running counts as interrupted."""
        odds: list[Any] = [record.odds or trace[at] for at, record in enumerate(trace.records)]
        steps = [(each.surprise, each.distortion) for each in odds] or [(math.nan, math.nan)]
        # Rounded, so that an untouched distribution has exactly no distortion.
        surprise, distortion = (round(mean, 12) + 0.0 for mean in np.mean(steps, 0).tolist())
        reason = trace.finish_reason or "interrupted"
        error = str(trace.error) if reason == "error" else None
        written = tuple(trace.tokens), trace.text, trace.answer, reason, error
        return cls(key, prompt, *written, surprise, distortion, **more)


class Confidence:
    """How sure the model was of a run, as DeepConf (Fu et al. 2025) measures it.

    Call it with each of the run's draws. A step drawn again replaces itself and all after it.
    """

    def __init__(self, max_tokens: int) -> None:
        self._window = int(np.clip(max_tokens // WINDOW_SHARE, *WINDOW_LIMITS))
        self._by_step: list[float] = []

    def __call__(self, step: int, draw: Draw) -> None:
        raw = draw.path[0]
        top, log_total = raw.normalizer
        self._by_step[step:] = [top + log_total - float(raw.best(TOP).logits.mean())]

    def lowest(self) -> float:
        """The lowest mean over a sliding window; NaN if there was no step."""
        if not (window := min(self._window, len(self._by_step))):
            return math.nan
        return float(np.convolve(self._by_step, np.ones(window), "valid").min() / window)
