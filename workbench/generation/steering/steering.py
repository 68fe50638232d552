"""What a run's sampler sees, where that is not simply the model's row."""

from collections.abc import Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from workbench.generation.steering.ban import Ban
from workbench.generation.steering.mix import Mix
from workbench.sampling.candidates import Candidates
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.draw import Draw, State
from workbench.sampling.sampler import Sampler
from workbench.traces.records import TakenBack


class Seen(NamedTuple):
    """The logits for the sampler, the contexts' `rows` behind them, and what was tried before."""

    logits: np.ndarray
    rows: Mapping[str, Candidates] = MappingProxyType({})
    taken_back: tuple[TakenBack, ...] = ()


class Steering(NamedTuple):
    """A run's mix and its ban, of which one may be missing."""

    sampler: Sampler
    mix: Mix | None
    ban: Ban | None

    def mixed(
        self,
        logits: np.ndarray,
        others: Sequence[np.ndarray],
        state: State,
        barred: Sequence[int] = (),
    ) -> Seen:
        """The mix of the model's `logits` with the `others`, less the `barred` tokens."""
        if not (self.mix or barred):
            return Seen(logits)
        rows = {"model": (main := Candidates.of(logits))}
        if self.mix is None:
            mixed = logits.copy()
        else:
            fitted = (Candidates.of(_fitted(row, len(logits))) for row in others)
            rows |= zip(self.mix.sources, fitted, strict=True)

            def allowed() -> Candidates:
                legal = allowed_by(self.sampler, main, state)
                return legal.with_logits(-np.inf, barred) if barred else legal

            mixed = self.mix.logits(list(rows.values()), allowed)
        mixed[list(barred)] = -np.inf
        return Seen(mixed, rows)

    def draw(
        self,
        logits: np.ndarray,
        others: Sequence[np.ndarray],
        state: State,
        seed: int,
        given: int | None,
        last: bool,
    ) -> tuple[Seen, Draw] | None:
        """This step's draw. None if the ban has gone back to an earlier step instead.

        `given` is tried first, whatever is drawn, and `last` says that there is no room after it.
        """
        if (ban := self.ban) is None:
            seen = self.mixed(logits, others, state)
            return seen, self.sampler.step(seen.logits, state, seed)
        allowed = cache(lambda: allowed_by(self.sampler, Candidates.of(logits), state))
        step = ban.step
        while ban.step == step and (barred := ban.barred(allowed)) is not None:
            seen = self.mixed(logits, others, state, barred)
            draw = self.sampler.step(seen.logits, state, seed)
            if ban.push(draw.token if given is None else given, state, last):
                return seen._replace(taken_back=tuple(ban.places[step].taken_back)), draw
            given = None
        return None


def allowed_by(sampler: Sampler, candidates: Candidates, state: State) -> Candidates:
    """The candidates that the sampler's grammar and other constraints leave."""
    for stage, memory in zip(sampler.running, state.memories, strict=True):
        if isinstance(stage, Constraint):
            candidates = stage.run(candidates, state.history, memory)
    return candidates


def _fitted(row: np.ndarray, width: int) -> np.ndarray:
    """Models of one family pad their heads to different widths, with tokens that never occur."""
    return row[:width] if len(row) >= width else np.pad(row, (0, width - len(row)), "minimum")
