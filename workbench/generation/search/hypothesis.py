"""One text of a search, as a rule sees it."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, whole_number
from workbench.generation.run import Run
from workbench.generation.steering.mix import log_softmax
from workbench.generation.steering.phrases import Phrases, Scan
from workbench.generation.steering.steering import Seen, allowed_by
from workbench.sampling.candidates import Candidates
from workbench.sampling.draw import Draw
from workbench.traces.trace import Trace


class Prediction:
    """The logits that follow one text, shared by all the hypotheses that have it."""

    def __init__(self, run: Run, rows: Sequence[np.ndarray], seconds: float) -> None:
        logits, *others = rows
        self.seen = run.steering.mixed(logits, others, run.state) if run.steering else Seen(logits)
        self.raw = Candidates.of(self.seen.logits)
        self.seconds = seconds


class Hypothesis:
    """A text under way. `extend` and `copy` give new ones and leave this one as it is.

    `score` starts as the text's summed log-probability, and a rule may set it.
    """

    def __init__(self, run: Run, random: np.random.Generator, phrases: Phrases | None) -> None:
        self.run, self.score = run, 0.0
        self.random = random  # The search's own, for a rule that resamples.
        self.prediction: Prediction | None = None  # Set for the step in which a rule is given it.
        self.source: Prediction | None = None  # What its last token was chosen from, in this step.
        self.step = self.index = 0  # When the rule was given it or its parent, and in which place.
        self._seed, self._phrases, self._scan = run.trace.seed, phrases, Scan()

    def __repr__(self) -> str:
        return f"<Hypothesis {self.text!r}, score {self.score:.4g}{', done' * self.done}>"

    def __len__(self) -> int:
        return len(self.trace)

    def __bool__(self) -> bool:
        return True

    @property
    def trace(self) -> Trace:
        return self.run.trace

    @property
    def tokens(self) -> list[int]:
        """The generated tokens."""
        return self.trace.tokens

    @property
    def text(self) -> str:
        return self.trace.text

    @property
    def done(self) -> bool:
        """Whether the text has ended, as a run of `wb.generate` would."""
        return self.run.done

    @property
    def banned(self) -> bool:
        """Whether the last token completed a banned phrase. The search drops such a text."""
        return self._scan.found is not None

    @property
    def logprobs(self) -> np.ndarray:
        """The model's log-probability of each next token, before the sampler or a grammar."""
        return log_softmax(self._prediction.raw)

    @property
    def allowed(self) -> Candidates:
        """The model's candidates that the grammar and the other constraints leave."""
        return allowed_by(self.trace.sampler, self._prediction.raw, self.run.state)

    @cached_property
    def draw(self) -> Draw:
        """The sampler's draw of the next token, with this hypothesis's own noise."""
        return self.trace.sampler.step(self._prediction.raw, self.run.state, self._seed)

    def logprob(self, token: Any) -> Any:
        """The entry of `logprobs` for one token, or for each of an array, in float64."""
        raw = self._prediction.raw
        top, log_total = raw.normalizer
        return raw.logits_of(token) - top - log_total

    def copy(self) -> Hypothesis:
        """The same text and score with noise of its own, so that it goes its own way."""
        other = self._clone()
        other._seed = int(self.random.integers(2**53))
        return other

    def extend(self, token: int | None = None) -> Hypothesis:
        """This text and one more token: the one given, or else the one drawn."""
        draw, prediction = self.draw, self._prediction
        origin = "sampled" if token is None else "forced"
        last = prediction.raw.vocab_size - 1
        token = draw.token if token is None else whole_number("token", token, 0, last)
        child = self._clone()
        child.run, child.prediction, child.source = self.run.fork(self._seed), None, prediction
        child.run.write(prediction.seen, draw, token, origin, prediction.seconds)
        child.score += float(self.logprob(token))
        if self._phrases:
            child._scan = self._phrases.after(self._scan, token, child.done)
            if child.banned:
                child.score = -math.inf
        return child

    def at(self, step: int, index: int, prediction: Prediction | None) -> Hypothesis:
        """This hypothesis as number `index` of a new step."""
        other = self._clone()
        other.step, other.index, other.prediction, other.source = step, index, prediction, None
        return other

    def _clone(self) -> Hypothesis:
        other = copy.copy(self)
        vars(other).pop("draw", None)
        return other

    @property
    def _prediction(self) -> Prediction:
        if self.prediction is None:
            why = "has ended" if self.done else "was extended in this step"
            raise WorkbenchError(
                f"This hypothesis {why}, so it has no next token. Return it as is."
            )
        return self.prediction
