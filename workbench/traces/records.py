"""What a run leaves at each step, and how a sampler is run over that again."""

import math
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.draw import Draw, State
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.sampler import Sampler
from workbench.sampling.stages.catalogue import built_in
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.storage.logit_storage import LogitRow
from workbench.traces.summary import Level, Odds, Summary, funnel_of, odds_of, summary_of


class Mixed(NamedTuple):
    """A token's probability under the "model", under each other context, and in the "mix"."""

    id: int
    text: str
    probs: dict[str, float]


class TakenBack(NamedTuple):
    """Tokens that were written from `step` on, and withdrawn because they spelled `phrase`."""

    step: int
    tokens: list[int]
    text: str
    phrase: str


@dataclass(slots=True)
class Record:
    """One step as it happened. Branches share it. It has a `row`, `evidence`, or neither."""

    token: int
    origin: str
    seconds: float
    sampler: Sampler
    seed: int
    drawn: int  # What the sampler drew, which a forced or given token replaced.
    survivors: int | None
    row: LogitRow | None = None
    evidence: Evidence | None = None
    sampler_known: bool = True  # False if a server did not say how it sampled.
    checksum: int | None = None  # Of what users' stages returned.
    mixed: tuple[Mixed, ...] = ()
    taken_back: tuple[TakenBack, ...] = ()
    # Worked out when first needed.
    surprise: float | None = None
    odds: Odds | None = None
    summary: Summary | None = None
    funnel: tuple[Level, ...] | None = None

    @property
    def served(self) -> bool:
        """Whether a server made the draw, with noise of its own."""
        return self.evidence is not None and self.evidence.vocab_size is None

    def describe(self, draw: Draw) -> None:
        """Fill in from the step's draw all that is missing."""
        self.odds = self.odds or odds_of(draw, self.token)
        self.summary = self.summary or summary_of(draw, self.token)
        if self.funnel is None:
            self.funnel = funnel_of(draw)


def checksum_of(draw: Draw) -> int | None:
    """A checksum of all that users' own stages returned; None if there are none."""
    crc = None
    for stage, after in zip(draw.stages, draw.path[1:], strict=True):
        if not built_in(stage):
            crc = zlib.crc32(after.logits.data, zlib.crc32(after.ids.data, crc or 0))
    return crc


@dataclass(frozen=True)
class StepLog:
    """A prompt and the records after it, which are only ever added to."""

    prompt: Sequence[int]
    vocabulary: Vocabulary | None
    records: list[Record]

    def logits(self, index: int) -> np.ndarray:
        """The raw logits of a step."""
        row, evidence = self.records[index].row, self.records[index].evidence
        if evidence is not None:
            raise WorkbenchError(
                f"Step {index} holds only {len(evidence.ids):,} tokens, not a whole row of logits. "
                f"They are in trace[{index}].evidence, with the mass of the rest."
            )
        if row is None:
            raise WorkbenchError(
                f"Step {index} was made with record=False, so its logits were not kept. "
                "Generate again with the same seed and record=True."
            )
        return row.read()

    def label(self, token: int | None) -> str:
        """A token's text, or its id where there is no vocabulary."""
        if token is None:
            return "unknown"
        return self.vocabulary.label(token) if self.vocabulary else f"#{token}"


class Player:
    """Runs one sampler at any step of a log, in the state that the tokens before it lead to."""

    def __init__(self, log: StepLog, sampler: Sampler) -> None:
        self._log = log
        self._sampler = sampler
        # Mirostat's state depends on every earlier row of logits, so all its states are kept. Any
        # other follows from the tokens, and only the latest are kept, for reading in order.
        self._remembers = any(s.init and not isinstance(s, Constraint) for s in sampler.stages)
        self._states: dict[int, State] = {}
        self._warned = False
        self._equals: dict[int, bool] = {}  # By id: comparing samplers costs as much as a draw.

    def state(self, index: int) -> State:
        """The sampler's state before step `index`, which may be one past the last."""
        if (known := self._states.get(index)) is not None:
            return known
        if not self._sampler.runnable:
            raise WorkbenchError(
                f"{self._sampler!r} has someone's own stage, and a saved trace holds no code. "
                "Define the stage again and pass a sampler that uses it."
            )
        log = self._log
        if not self._remembers:
            tokens = [record.token for record in log.records[:index]]
            return self._sampler.start(log.prompt, tokens, log.vocabulary)
        if not self._states:
            self._states[0] = self._sampler.start(log.prompt, (), log.vocabulary)
        for earlier in range(len(self._states) - 1, index):
            self.draw(earlier)
        return self._states[index]

    def made(self, record: Record) -> bool:
        """Whether this player's sampler is the one that made `record`."""
        if not record.sampler_known:
            return False
        if (key := id(record.sampler)) not in self._equals:
            self._equals[key] = record.sampler == self._sampler
        return self._equals[key]

    def draw(self, index: int) -> Draw:
        """The sampler's draw at a step. Where it made that step, the draw is checked against it."""
        record = self._log.records[index]
        state = self.state(index)
        draw = self._sampler.step(record.evidence or self._log.logits(index), state, record.seed)
        if self.made(record):
            if record.served or draw.token is None:
                draw.token = record.drawn
            else:
                self._check(index, record, draw)
        following = draw.accept(record.token)
        if self._remembers:
            self._states[index + 1] = following
        else:
            self._states = {index: state, index + 1: following}
        return draw

    def _check(self, index: int, record: Record, draw: Draw) -> None:
        """Warn or fail if the sampler that made a step does not repeat it.

        Built-in stages are pure, so they differ only on another machine or in another release.
        That is only a warning, so that the trace stays usable, and rounding is ignored.
        """
        if record.checksum is not None and draw.settled and record.checksum != checksum_of(draw):
            raise WorkbenchError(
                f"Step {index} differs from the recorded run, so it cannot be explained. A stage "
                f"of {self._sampler!r} has changed, or depends on something other than its "
                "arguments. Keep a stage's memory in init and accept, then generate again."
            )
        moved = False
        if record.odds is not None and not isinstance(prob := draw.prob(record.token), Unknown):
            moved = not math.isclose(prob, record.odds.final_prob, rel_tol=1e-4, abs_tol=1e-12)
        if (moved or draw.token != record.drawn) and not self._warned:
            self._warned = True
            warnings.warn(
                f"Step {index} differs from the saved trace: this machine or release resolves a "
                "near tie differently. The trace's own numbers are the saved ones; explanations "
                "and replays are computed here.",
                RuntimeWarning,
                stacklevel=3,
            )
