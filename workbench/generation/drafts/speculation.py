"""Speculative decoding: check several guessed tokens in one forward pass.

The target draws each token exactly as it would with no draft, and a guess is accepted if it is
that token. So a draft decides only how many tokens a pass yields, never which.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from workbench.generation.drafts.drafters import (
    CHECK_COST,
    Drafter,
    Guess,
    LookupDrafter,
    ModelDrafter,
    propose_all,
)
from workbench.generation.run import Run
from workbench.models.model import Model
from workbench.sampling.draw import Draw

_LENGTHS = (1, 3, 7, 15)  # Of a draft. Few, since each new shape of pass takes time to set up.
_FADE = 0.85  # The weight that earlier guesses keep, after each draft.
# How many plain steps' time drafting may waste: at most in one stretch, and regained each round.
_CREDIT, _ALLOWANCE = 3.0, 0.04
# The first 3 rounds and every 16th draft nothing, so that the run can time its own plain steps.
_PLAIN_AT_FIRST, _PLAIN_EVERY = 3, 16


class Round(TypedDict):
    """One pass of the target, as kept in `trace.rounds`."""

    step: int  # Of the first token that it gave.
    drafted: list[int]
    accepted: int  # The first so many of `drafted`.
    tokens: int
    bounds: list[float]  # Σ min(p, q) at each guess that was judged.
    draft_seconds: float
    seconds: float  # All of the round, drafting included. In a batch, the runs share it.


class Speculator:
    """Decides how much one lane drafts, and records its rounds.

    Each draft has the length that pays best at its cost and the recent acceptance. Once drafting
    has used up its credit it rests, so a poor or slow draft loses only a few per cent.
    """

    def __init__(self, run: Run, target: Model) -> None:
        draft = run.request.draft
        self.drafter: Drafter = (
            ModelDrafter(run, draft, target) if isinstance(draft, Model) else LookupDrafter()
        )
        self.guesses: list[Guess] = []  # Of the round under way.
        self._hits, self._misses = 2.0, 1.0  # A hopeful start.
        self._rounds = 0
        self._credit = _CREDIT
        self._began: float | None = None
        self._draft_seconds = self._warm_up_seconds = 0.0

    def fork(self) -> Speculator:
        """A speculator for runs that have left this one's lane."""
        other = copy.copy(self)
        other.drafter = self.drafter.fork()
        return other

    def record(self, run: Run, draw: Draw, index: int) -> None:
        """Note a run's token number `index` of this round, which an interrupt may cut short."""
        if self._began is None:  # The token that follows the prompt.
            return
        if index == 0:
            drafted, step = [guess.token for guess in self.guesses], len(run.written) - 1
            so_far = {"accepted": 0, "tokens": 0, "bounds": [], "seconds": 0.0}
            run.trace.rounds.append(
                {"step": step, "drafted": drafted, "draft_seconds": self._draft_seconds, **so_far}
            )
        record: Round = run.trace.rounds[-1]
        record["tokens"] += 1
        if index < len(self.guesses):
            record["bounds"].append(_overlap(draw, self.guesses[index]))
            record["accepted"] += run.last_token == self.guesses[index].token
        record["seconds"] = time.perf_counter() - self._began

    def sent_back(self, run: Run) -> None:
        """Forget the tokens that a ban has taken back, and their rounds."""
        steps, rounds = len(run.written), run.trace.rounds
        self.drafter.forget(run.length)
        rounds[:] = [record for record in rounds if record["step"] < steps]
        for record in rounds[-1:]:
            kept = record["tokens"] = min(record["tokens"], steps - record["step"])
            record["accepted"] = min(record["accepted"], kept)
            del record["bounds"][kept:]

    def _count(self, run: Run, extra_cost: float) -> int:
        """The length of the next draft, once the last round's outcome is taken in."""
        cost = self.drafter.cost + extra_cost
        if self._began is not None and run.trace.rounds:
            drafted, accepted = len(self.guesses), run.trace.rounds[-1]["accepted"]
            self._rounds, self._began, self.guesses = self._rounds + 1, None, []
            self._credit = min(self._credit + accepted - drafted * cost + _ALLOWANCE, _CREDIT)
            if drafted:
                self._hits = _FADE * self._hits + accepted
                self._misses = _FADE * self._misses + (accepted < drafted)
        plain = self._rounds < _PLAIN_AT_FIRST or self._rounds % _PLAIN_EVERY == 0
        if plain or self._credit < 0 or run.given:
            return 0
        lengths = (length for length in _LENGTHS if length <= self.drafter.longest)
        best = max(lengths, key=lambda length: (1 + self._gain(length)) / (1 + length * cost))
        return min(best, run.room - 1)

    def _gain(self, length: int) -> float:
        """The guesses that a draft of `length` can expect to keep (Leviathan et al. 2023)."""
        acceptance = self._hits / (self._hits + self._misses)
        return sum(acceptance**n for n in range(1, length + 1))


def speculate(drafting: Sequence[tuple[Speculator, Run]], lanes: int, most: int) -> bool:
    """Give each speculator up to `most` guesses. `lanes` is how many share the next pass.

    False if the step went to a draft model's reading of the prompt instead.
    """
    start = time.perf_counter()
    # A longer pass costs a wide batch nearly as much as another pass would.
    check = CHECK_COST * lanes / (1 + CHECK_COST * (lanes - 1))
    wanted = [(s.drafter, run, min(s._count(run, check - CHECK_COST), most)) for s, run in drafting]
    for (speculator, _), (drafter, _, count) in zip(drafting, wanted, strict=True):
        if count and isinstance(drafter, ModelDrafter) and drafter.warm_up():
            speculator._warm_up_seconds += time.perf_counter() - start
            return False
    drafts = list(zip([speculator for speculator, _ in drafting], propose_all(wanted), strict=True))

    def rate(length: int) -> float:
        gain = sum(speculator._gain(min(length, len(guesses))) for speculator, guesses in drafts)
        return (lanes + gain) / (1 + length * check)

    # Every lane is padded to the longest draft, so they choose its length together.
    longest = max((0, *_LENGTHS), key=rate) if lanes > 1 else most
    for speculator, guesses in drafts:
        speculator.guesses = guesses[:longest]
        speculator._began, speculator._warm_up_seconds = start - speculator._warm_up_seconds, 0.0
        speculator._draft_seconds = time.perf_counter() - speculator._began
    return True


def _overlap(draw: Draw, guess: Guess) -> float:
    """Σ min(p, q): the highest chance of acceptance that any exact method could have."""
    return float(np.minimum(draw.distribution()[guess.ids], guess.probs).sum())
