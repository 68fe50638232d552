"""What a sweep keeps of each run: its tokens and a few numbers, never its logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.traces.trace import Trace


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
    confidence: float = math.nan  # DeepConf's: see `confidence.py`.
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
    def from_trace(cls, key: RunKey, prompt: Any, trace: Trace) -> "SweepRun":
        """The summary of a trace. One that is still running counts as interrupted."""
        surprise, distortion = (  # Rounded, so that an untouched distribution has exactly none.
            round(float(trace.column(name).mean()), 12) + 0.0 if len(trace) else math.nan
            for name in ("surprise", "distortion")
        )
        reason = trace.finish_reason or "interrupted"
        error = str(trace.error) if reason == "error" else None
        tokens = tuple(trace.tokens)
        written = tokens, trace.text, trace.answer, reason, error
        return cls(key, prompt, *written, surprise, distortion)
