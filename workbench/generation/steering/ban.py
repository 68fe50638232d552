"""Sending a run back to where a banned phrase began, to draw again without that token."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from workbench.errors import WorkbenchError
from workbench.generation.steering.phrases import Phrases, Scan
from workbench.sampling.candidates import Candidates
from workbench.sampling.draw import State
from workbench.traces.records import TakenBack

MAX_DEAD_ENDS = 1000
_ONE_BY_ONE = 32  # Dead tokens at a step, after which all that contain a phrase are barred.


@dataclass(eq=False)
class Place:
    """A step that the run may come back to, and what has been learned there."""

    scan: Scan  # Of the text before it.
    safe: int  # How many leading steps can no longer be taken back from here.
    state: State | None = None  # The sampler's.
    token: int = -1  # The latest that was written here.
    began: set[int] = field(default_factory=set)  # Tokens that began a phrase.
    dead: set[int] = field(default_factory=set)  # Tokens after which there is no way on.
    taken_back: list[TakenBack] = field(default_factory=list)
    # Whether a grammar left nothing but tokens in `began`, so that they are tried again.
    exhausted: bool = False


class Ban:
    """One run's search for a text without the phrases. Steps before `fixed` are the user's.

    The first `settled` steps will never be taken back. Under a grammar, whose dead ends can lie
    any distance ahead, those are only the user's.
    """

    def __init__(self, phrases: Phrases, tokens: list[int], fixed: int, grammar: bool) -> None:
        self._phrases, self._fixed, self._grammar = phrases, fixed, grammar
        self._dead_ends = self.settled = 0
        self.places = [Place(Scan(), 0)]  # One for each step, and one for the next.
        for token in tokens:
            self.push(token, None, last=False)

    @property
    def step(self) -> int:
        """The step to be drawn next."""
        return len(self.places) - 1

    def push(self, token: int, state: State | None, last: bool) -> bool:
        """Take the token that was drawn in `state`, or go back if it completes a phrase."""
        here, step = self.places[-1], self.step
        here.state, here.token = state, token
        scan = self._phrases.after(here.scan, token, last)
        if scan.found is None or step < self._fixed:
            # Going back to where a phrase began reopens any other that was under way there.
            safe = self.places[scan.open_from].safe if scan.origins else scan.steps
            self.places.append(Place(scan, safe))
            self.settled = max(self.settled, min(self._fixed, step + 1), safe * (not self._grammar))
            return True
        here.dead.add(token)
        if len(here.dead) == _ONE_BY_ONE:
            here.dead |= self._phrases.spelled_by
        start, phrase = scan.found
        open_steps = range(max(start, self._fixed), step)
        start = next((each for each in open_steps if not self.places[each].exhausted), step)
        self.places[start].began.add(self.places[start].token)
        attempt = self._attempt(start, [place.token for place in self.places[start:]], phrase)
        self._back_to(start).taken_back.append(attempt)
        return False

    def barred(self, allowed: Callable[[], Candidates]) -> list[int] | None:
        """The tokens not to draw next. None if no `allowed` one is left: it went back a step."""
        here = self.places[-1]
        for barred in (list(here.began | here.dead), list(here.dead)):
            if not barred or np.count_nonzero(allowed().positions(barred) >= 0) < len(allowed()):
                return barred
            here.exhausted = True
        self._dead_ends += 1
        if self.step == self.settled or self._dead_ends > MAX_DEAD_ENDS:
            raise WorkbenchError(
                f"No way was found past the banned phrases in {self._dead_ends:,} dead ends: the "
                "grammar leads only to them. Ban less, or loosen the grammar."
            )
        before = self._back_to(self.step - 1)
        before.dead.add(before.token)
        return None

    def _back_to(self, step: int) -> Place:
        """Drop the places after `step`, which inherits what was taken back at them."""
        here, lead = self.places[step], [self.places[step].token]
        for place in self.places[step + 1 :]:
            later = place.taken_back
            here.taken_back += (self._attempt(step, lead + t.tokens, t.phrase) for t in later)
            lead.append(place.token)
        del self.places[step + 1 :]
        return here

    def _attempt(self, step: int, tokens: list[int], phrase: str) -> TakenBack:
        return TakenBack(step, tokens, self._phrases.vocabulary.decode(tokens), phrase)
