"""Another sampler over a trace's own logits and noise: exact, and with no model."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from workbench.display import Shown
from workbench.errors import WorkbenchError, whole_number
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.draw import Draw
from workbench.sampling.explanation import Explanation
from workbench.sampling.partial.candidates import count_of
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.sampler import Sampler
from workbench.traces.table import with_bounds
from workbench.traces.trace_data import Player, TraceT

if TYPE_CHECKING:
    import pandas as pd

_MAY_BE_UNKNOWN = {"final_prob": float, "survivors": int}


class Replay(Shown, Generic[TraceT]):
    """What `sampler` would do at each step of `trace`, worked out when asked for.

    Up to and including `diverges_at`, that is what generating with it and the same seed does.
    Later steps are conditional on the old text, which the new sampler would not have written.
    `undecided` lists the steps scanned so far at which partial evidence leaves a change open.
    """

    def __init__(self, trace: TraceT, sampler: Sampler, constraints: bool = True) -> None:
        if not isinstance(sampler, Sampler):
            raise WorkbenchError(
                f"replay takes a Sampler, not {sampler!r}. Try wb.Sampler(temperature=1.2)."
            )
        self.trace = trace
        self.sampler = with_constraints(sampler, trace.sampler) if constraints else sampler
        self._length = len(trace)
        self._player = Player(trace, self.sampler)
        self.scanned = 0  # Steps looked at without finding a certain change.
        self.undecided: list[int] = []
        self._diverged = False
        # Refuse now what could never be answered.
        self._player.state(0)
        for step in trace.unrecorded()[:1]:
            trace.stored_logits(step)

    def scan(self, steps: int) -> bool:
        """Look at up to `steps` more steps. True once `diverges_at` is known."""
        end = min(self.scanned + whole_number("steps", steps), self._length)
        while self.scanned < end and not self._diverged:
            self._step(self.scanned)
        return self._diverged or self.scanned == self._length

    def _step(self, index: int) -> "ReplayStep":
        """The first unscanned step moves the scan on, so reading in order draws each once."""
        step = ReplayStep(self, index, self._player.draw(index))
        if index == self.scanned:
            self._diverged = bool(step.changed)
            if step.changed is None:
                self.undecided.append(index)
            self.scanned = index + (not self._diverged)
        return step

    @property
    def diverges_at(self) -> Any:
        """The first step at which the text would change; None if it would not.

        After an undecided step it is a `wb.Unknown`, from that step to the first certain change.
        """
        self.scan(len(self))
        if self.undecided:
            return Unknown(self.undecided[0], self.scanned if self._diverged else math.inf)
        return self.scanned if self._diverged else None

    @property
    def impossible(self) -> list[int]:
        """The steps whose token this sampler could not produce under any seed."""
        return [step.index for step in self if step.possible is False]

    def to_frame(self) -> "pd.DataFrame":
        """A row per step: the old token and its probability, and what would be drawn instead."""
        import pandas as pd

        names = ["old_token", "old_text", "token", "text", "final_prob", "survivors"]
        names += ["changed", "pinned", "conditional"]
        # Step by step, since each one's draw holds a whole row of logits.
        rows = [[getattr(step, name) for name in names] for step in self]
        columns: dict[str, Any] = {"step": range(len(self))}
        for place, name in enumerate(names):
            values, kind = [row[place] for row in rows], _MAY_BE_UNKNOWN.get(name)
            columns |= with_bounds(name, values, kind) if kind else {name: values}
        return pd.DataFrame(columns)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> "ReplayStep":
        return self._step(step_index(index, len(self)))

    def __iter__(self) -> Iterator["ReplayStep"]:
        return map(self._step, range(len(self)))

    def __repr__(self) -> str:
        at = self.diverges_at
        verdict = "the text does not change" if at is None else f"the text changes at step {at}"
        if isinstance(at, Unknown):
            verdict = f"whether the text changes at step {self.undecided[0]} is unknown"
        return f"<Replay under {self.sampler!r}: {verdict}>"


class ReplayStep(Shown):
    """One step of a replay: `token` is drawn now, where the trace has `old_token`.

    `token`, `possible` and `changed` are None where partial evidence does not settle them.
    """

    def __init__(self, replay: Replay, index: int, draw: Draw) -> None:
        self.replay = replay
        self.index = index
        self.draw = draw
        self._record = replay.trace.records[index]
        self.token = draw.token
        self.old_token = self._record.token

    @property
    def text(self) -> str:
        """The text of `token`."""
        return self.replay.trace.label(self.token)

    @property
    def old_text(self) -> str:
        """The text of `old_token`."""
        return self.replay.trace.label(self.old_token)

    @property
    def final_prob(self) -> float:
        """The old token's probability under the new sampler."""
        return self.draw.prob(self.old_token)

    @property
    def possible(self) -> bool | None:
        """Whether the old token survives the new sampler."""
        return self.draw.possible(self.old_token)

    @property
    def survivors(self) -> int:
        """How many tokens the new sampler left."""
        return count_of(self.draw.path[-1])

    @cached_property
    def pinned(self) -> bool:
        """Whether the user chose the old token, so that no sampler changes it.

        That is a forced or given token, or one that a branch kept from its parent although the
        branch's own sampler would draw another.
        """
        trace = self.replay.trace
        if self._record.origin in ("forced", "given"):
            return True
        own = trace.player(trace.sampler)
        if own.made(self._record) or self._record.served or not trace.sampler.runnable:
            return False
        return own.draw(self.index).draws(self.old_token) is False

    @property
    def changed(self) -> bool | None:
        """Whether the text would differ here."""
        stays = self.draw.draws(self.old_token)
        return False if stays or self.pinned else None if stays is None else True

    @property
    def conditional(self) -> bool:
        """Whether this step follows a certain or possible change, and so assumes the old text."""
        self.replay.scan(max(self.index - self.replay.scanned, 0))
        return min([self.replay.scanned, *self.replay.undecided[:1]]) < self.index

    @property
    def explanation(self) -> Explanation:
        """The new sampler's account of this step."""
        return self.draw.explain()

    def __repr__(self) -> str:
        change = {True: "changes", False: "stays", None: "may change"}[self.changed]
        if self.changed and self.token is not None:
            change = f"becomes {self.text!r}"
        given = ", given the old text" if self.conditional else ""
        return f"<Step {self.index}: {self.old_text!r} {change}{given}>"


def with_constraints(sampler: Sampler, original: Sampler) -> Sampler:
    """`sampler` behind the grammar and thinking budget of `original`, unless it has its own."""
    own = {stage.name for stage in sampler.stages}
    for stage in reversed(original.stages):
        if isinstance(stage, Constraint) and stage.name not in own:
            sampler = sampler.with_stage(stage)
    return sampler


def step_index(index: object, length: int) -> int:
    """A step's number, counted from the end if negative."""
    if not length:
        raise NoSuchStep(f"There is no step {index!r}: the trace is empty.")
    try:
        return whole_number("step", index, -length, length - 1) % length
    except WorkbenchError as error:
        raise NoSuchStep(*error.args) from None


class NoSuchStep(WorkbenchError, IndexError):
    """Bad input, and also what a sequence is expected to raise."""
