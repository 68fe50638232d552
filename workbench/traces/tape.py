"""What a run leaves at each step, and how a sampler is run over that again."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.catalogue import home
from workbench.sampling.constraint import Constraint
from workbench.sampling.draw import Draw, State
from workbench.sampling.sampler import Sampler
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.rows import Row
from workbench.traces.summary import Costs, Level, Summary

ORIGINS = ("sampled", "drafted", "forced", "given")


@dataclass(slots=True)
class Record:
    """One step as it happened. Branches share it; only `summary` and `funnel` come later."""

    token: int
    origin: str
    seconds: float
    sampler: Sampler
    seed: int
    drawn: int  # What the sampler drew, which a forced or given token replaced.
    final_prob: float
    survivors: tuple[int, ...]  # In the logits, then after each stage.
    row: Row | None = None
    costs: Costs | None = None  # In place of the row.
    summary: Summary | None = None
    funnel: tuple[Level, ...] | None = None
    seal: int | None = None

    def agrees_with(self, draw: Draw) -> bool:
        """Whether a new draw repeats the recorded one. Machines may differ in the last bits."""
        return (
            draw.token == self.drawn
            and tuple(map(len, draw.path)) == self.survivors
            and math.isclose(draw.prob(self.token), self.final_prob, rel_tol=1e-9, abs_tol=1e-300)
            and self.seal in (None, seal_of(draw))
        )


def seal_of(draw: Draw) -> int | None:
    """A checksum of all that users' own stages returned; None if there are none."""
    seal = None
    for stage, after in zip(draw.stages, draw.path[1:], strict=True):
        if home(stage) is None:
            seal = zlib.crc32(after.logits.data, zlib.crc32(after.ids.data, seal or 0))
    return seal


@dataclass(frozen=True)
class Tape:
    """A prompt and the records after it, which are only ever added to."""

    prompt: Sequence[int]
    vocabulary: Vocabulary | None
    records: list[Record]

    def logits(self, index: int) -> np.ndarray:
        """The raw logits of a step."""
        row = self.records[index].row
        if row is None:
            raise WorkbenchError(
                f"Step {index} was made with record=False, so its logits were not kept. "
                "Generate again with the same seed and record=True."
            )
        return row.read()

    def label(self, token: int) -> str:
        """A token's text, or its id where there is no vocabulary."""
        return self.vocabulary.label(token) if self.vocabulary else f"#{token}"


class Player:
    """Runs one sampler at any step of a tape, in the state that the tokens before it lead to."""

    def __init__(self, tape: Tape, sampler: Sampler) -> None:
        self._tape = tape
        self._sampler = sampler
        # Mirostat's state depends on every earlier row of logits, so all its states are kept. Any
        # other follows from the tokens, and only the next is kept, to make reading in order cheap.
        self._remembers = any(s.init and not isinstance(s, Constraint) for s in sampler.stages)
        self._states: dict[int, State] = {}
        self._equals: dict[
            int, bool
        ] = {}  # By a sampler's id: comparing two costs as much as a draw.

    def state(self, index: int) -> State:
        """The sampler's state before step `index`, which may be one past the last."""
        if (known := self._states.get(index)) is not None:
            return known
        if not self._sampler.runnable:
            raise WorkbenchError(
                f"{self._sampler!r} has someone's own stage, and a saved trace holds no code. "
                "Define the stage again and pass a sampler that uses it."
            )
        tape = self._tape
        if not self._remembers:
            tokens = [record.token for record in tape.records[:index]]
            return self._sampler.start(tape.prompt, tokens, tape.vocabulary)
        if not self._states:
            self._states[0] = self._sampler.start(tape.prompt, (), tape.vocabulary)
        for earlier in range(len(self._states) - 1, index):
            self.draw(earlier)
        return self._states[index]

    def made(self, record: Record) -> bool:
        """Whether this player's sampler is the one that made `record`."""
        if (key := id(record.sampler)) not in self._equals:
            self._equals[key] = record.sampler == self._sampler
        return self._equals[key]

    def draw(self, index: int) -> Draw:
        """The sampler's draw at a step. Where it made that step, the draw is checked against it."""
        record = self._tape.records[index]
        draw = self._sampler.step(self._tape.logits(index), self.state(index), record.seed)
        if self.made(record) and not record.agrees_with(draw):
            raise WorkbenchError(
                f"Step {index} does not come out as it ran, so it cannot be shown again. A stage "
                f"of {self._sampler!r} has changed, or depends on something other than its "
                "arguments. Keep a stage's memory in init and accept, then generate again."
            )
        following = draw.accept(record.token)
        if self._remembers:
            self._states[index + 1] = following
        else:
            self._states = {index + 1: following}
        return draw
