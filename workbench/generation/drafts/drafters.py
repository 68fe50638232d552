"""Guesses at a run's next tokens: from a smaller model, or from the text so far."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple, Self

import numpy as np

from workbench.caching.budgets import weight_bytes
from workbench.caching.context import Context
from workbench.caching.stepping import CHUNK, extend_together, step
from workbench.generation.run import Run
from workbench.models.model import Model

# Costs are in plain steps. They are estimated, not timed, so that a run makes the same rounds
# every time.
CHECK_COST = 0.1  # Of one more position in the target's pass.
_HIGHEST_COST = 0.8  # A draft that is always right goes on, whatever its size.


class Guess(NamedTuple):
    """A drafted token, and the distribution that it was drawn from."""

    token: int
    ids: np.ndarray
    probs: np.ndarray


# What a drafter needs before its next guess: a context, and tokens for it to read.
Unread = tuple[Context, list[int]]


class LookupDrafter:
    """Guesses that the text goes on as it did after the latest copy of its last few tokens."""

    longest = 15  # Guesses in one round.
    cost = CHECK_COST  # Of making and checking one.
    _NGRAMS = (6, 3, 2)

    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # The position after an n-gram.
        self._indexed = 0

    def fork(self) -> Self:
        other = copy.copy(self)
        other._follower = dict(self._follower)
        return other

    def forget(self, length: int) -> None:
        """The run's tokens beyond the first `length` no longer hold."""
        self._follower, self._indexed = {}, 0

    def propose(self, run: Run, count: int, guesses: list[Guess]) -> Iterable[Unread]:
        """Add up to `count` tokens to `guesses`. That takes no pass."""
        if not count:
            return ()
        tokens = run.tokens
        for end in range(self._indexed, len(tokens)):
            for n in self._NGRAMS:
                if end >= n:
                    self._follower[tuple(tokens[end - n : end])] = end
        self._indexed = len(tokens)
        matches = (self._follower.get(tuple(tokens[-n:])) for n in self._NGRAMS)
        if source := next(filter(None, matches), None):
            repeated = islice(cycle(tokens[source : source + count]), count)  # It may be a loop.
            guesses += (Guess(token, np.array([token]), np.ones(1)) for token in repeated)
        return ()


class ModelDrafter:
    """Runs the run's own sampler and noise on a smaller model's logits."""

    longest = 7

    def __init__(self, run: Run, draft: Model, target: Model) -> None:
        self.cost = min(weight_bytes(draft) / weight_bytes(target) + CHECK_COST, _HIGHEST_COST)
        self.context = Context(draft)
        self._width = target.vocab_size
        # What `warm_up` reads. None from the first guess on; until then, forks share the context.
        self._prompt: list[int] | None = run.tokens if self._can_read(run.tokens) else []
        self._agreed = 0  # The context's first tokens, known to be the run's.

    def fork(self) -> Self:
        other = copy.copy(self)
        other.context = self.context.fork() if self._prompt is None else self.context
        return other

    def forget(self, length: int) -> None:
        """The run's tokens beyond the first `length` no longer hold."""
        self._agreed = min(self._agreed, length - 1)

    def warm_up(self) -> bool:
        """Read one chunk of the prompt. False once there is none."""
        if chunk := (self._prompt or [])[len(self.context) :][:CHUNK]:
            step([next(self.context.feeds(self.context.stage(chunk), keep=0))])
        return bool(chunk)

    def propose(self, run: Run, count: int, guesses: list[Guess]) -> Iterator[Unread]:
        """Add up to `count` tokens to `guesses`, yielding for a pass before each."""
        if (limit := self.context.model.max_positions) is not None:
            count = min(count, limit - run.length)
        if count <= 0:
            self.context.leave_batch()
            return
        tokens, state = run.tokens, run.state
        unread = tokens[self._rewind_to(tokens) :]
        while len(guesses) < count and self._can_read(unread):
            yield self.context, unread
            logits = self._fitted(self.context.logits)
            if not guesses:
                self.context.checkpoint()
            try:
                draw = run.trace.sampler.step(logits, state, run.trace.seed)
                state = draw.accept()
            except Exception:  # A stage may refuse a text that the target would never write.
                break
            guesses.append(Guess(draw.token, draw.ids, draw.probs))
            unread = [draw.token]

    def _rewind_to(self, tokens: list[int]) -> int:
        """Drop the guesses that the target refused, and say how many of `tokens` are held."""
        if self._prompt is not None:
            self.context, self._prompt = self.context.fork(), None
        held, kept = self.context.tokens, self._agreed
        while kept < min(len(held), len(tokens) - 1) and held[kept] == tokens[kept]:
            kept += 1
        self.context.rewind(len(held) - kept, defer=True)
        self._agreed = kept
        return kept

    def _can_read(self, tokens: list[int]) -> bool:
        model = self.context.model
        fits = model.max_positions is None or len(tokens) < model.max_positions
        return fits and max(tokens) < model.vocab_size

    def _fitted(self, logits: np.ndarray) -> np.ndarray:
        """Models of one family pad their heads to different widths."""
        missing = self._width - len(logits)
        if missing > 0:
            return np.pad(logits, (0, missing), constant_values=-np.inf)
        return logits[: self._width]


Drafter = LookupDrafter | ModelDrafter


def propose_all(wanted: Sequence[tuple[Drafter, Run, int]]) -> list[list[Guess]]:
    """Up to so many guesses from each drafter. Draft models make theirs in shared passes."""
    guesses: list[list[Guess]] = [[] for _ in wanted]
    asked = zip(wanted, guesses, strict=True)
    proposals = [iter(drafter.propose(run, count, its)) for (drafter, run, count), its in asked]
    while unread := dict(filter(None, (next(proposal, None) for proposal in proposals))):
        extend_together(list(unread), list(unread.values()))
    return guesses
