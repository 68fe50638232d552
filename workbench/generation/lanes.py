"""The runs that are decoding. Those with the same tokens so far share a lane.

Between steps, a lane's context holds all of its tokens but the last, which was only just drawn. A
step reads that token and any that are known or guessed to follow it, so decoding, checking a draft
and scoring given text are the same step.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import commonprefix
from typing import Any

import numpy as np

from workbench.caching.context import Context
from workbench.caching.stepping import CHUNK, Feed
from workbench.generation.drafts.speculation import Speculator, speculate
from workbench.generation.prefill import PASS_TOKENS
from workbench.generation.run import Run

# Gives each feed's logits, or the exception that its own pass raised.
Read = Callable[[Sequence[Feed]], list[np.ndarray | Exception]]
# Called with runs that have ended, and a way to get a context of their own if one is wanted.
Retire = Callable[[list[Run], Callable[[], Context] | None], None]


@dataclass(eq=False)
class Lane:
    """Runs with one text and one draft. Any `contexts` after the first are those of their mix."""

    runs: list[Run]
    contexts: list[Context]
    speculator: Speculator | None = None
    ahead: list[int] = field(default_factory=list)  # Read in this step, after the last token.

    def feeds(self, most: int) -> list[Feed]:
        """This step's tokens, with up to `most` that are given or guessed."""
        given = [list(islice(run.given, min(most, run.room - 1))) for run in self.runs]
        self.ahead = list(commonprefix(given))  # noqa: RUF071
        if self.speculator and self.speculator.guesses:
            self.ahead = [guess.token for guess in self.speculator.guesses]
            for context in self.contexts:
                context.checkpoint()
        last, feeds = self.runs[0].last_token, []
        for context, prompt in zip(self.contexts, self.runs[0].prompts, strict=True):
            # If a ban took back all of the run's tokens, the prompt's last is read again.
            end = context.stage([prompt[-1] if last < 0 else last, *self.ahead])
            feeds.append(next(context.feeds(end, keep=1 + len(self.ahead))))
        # A feed that wants no logits is still replaying after a rewind. The others wait for it.
        return [feed for feed in feeds if not feed.keep] or feeds

    def split(self, parts: list[list[Run]]) -> list[Lane]:
        """A lane for each part of its runs. The first takes over its contexts."""
        lanes = [Lane(runs, self.contexts, self.speculator) for runs in parts[:1]]
        for runs in parts[1:]:
            contexts = [context.fork() for context in self.contexts]
            lanes.append(Lane(runs, contexts, self.speculator and self.speculator.fork()))
        return lanes


class Lanes:
    """Advances every lane by a step."""

    def __init__(self, read: Read, retire: Retire) -> None:
        self.lanes: list[Lane] = []
        self._read, self._retire = read, retire

    def join(self, runs: list[Run], contexts: list[Context], seconds: float) -> None:
        """Draw the first token of runs that take over a prefilled context."""
        by_draft: dict[object, list[Run]] = {}
        for run in runs:
            by_draft.setdefault(run.request.draft, []).append(run)
        rows = [context.logits[None] for context in contexts]
        for draft, alike in by_draft.items():
            own = [context.fork() for context in contexts] if len(by_draft) > 1 else contexts
            useful = draft and not any(context.stepwise for context in contexts)
            lane = Lane(alike, own, Speculator(alike[0], own[0].model) if useful else None)
            self.lanes += self._draw(lane, rows, seconds)

    def step(self) -> None:
        """One forward pass for each lane, and the tokens that follow from it."""
        start = time.perf_counter()
        most = max(min(PASS_TOKENS // len(self.lanes), CHUNK) - 1, 0)
        drafting = [(lane.speculator, lane.runs[0]) for lane in self.lanes if lane.speculator]
        try:
            if drafting and not speculate(drafting, len(self.lanes), most):
                return
        except Exception as error:  # A draft model failed. The lanes without a draft go on.
            for run in (run for lane in self.lanes if lane.speculator for run in lane.runs):
                run.fail(error)
            self.reap()
            return
        results = self._forward(self.lanes, most)
        seconds, stepped = time.perf_counter() - start, []
        for lane, rows in zip(self.lanes, results, strict=True):
            if isinstance(rows, Exception):
                for run in lane.runs:
                    run.fail(rows)
                self._drop_ended(lane, lane.runs)
            else:
                stepped += self._draw(lane, rows, seconds) if len(rows[0]) else [lane]
        self.lanes = stepped

    def reap(self) -> None:
        """Let go of runs that ended between steps."""
        for lane in self.lanes:
            lane.runs = self._drop_ended(lane, lane.runs)
        self.lanes = [lane for lane in self.lanes if lane.runs]

    def _forward(self, lanes: list[Lane], most: int) -> list[list[np.ndarray] | Exception]:
        """For each lane, the logits [tokens, vocabulary] of each of its contexts."""
        feeds = [lane.feeds(most) for lane in lanes]
        results: Iterator[Any] = iter(self._read([feed for its in feeds for feed in its]))
        by_lane = [list(islice(results, len(its))) for its in feeds]
        return [next((r for r in rows if isinstance(r, Exception)), rows) for rows in by_lane]

    def _draw(self, lane: Lane, rows: list[np.ndarray], seconds: float) -> list[Lane]:
        """Each run draws while it writes what was read. The lane splits where they part."""
        runs, speculator, parts = lane.runs, lane.speculator, list[list[Run]]()
        guessed, count = bool(speculator and speculator.guesses), min(map(len, rows))
        length = runs[0].length
        for index, (logits, *others) in enumerate(zip(*rows, strict=False)):
            read = lane.ahead[index] if index + 1 < count else None
            # A draft's pass is charged to its first token, since the others may be rejected.
            share = seconds * (index == 0) if guessed else seconds / count
            sibling = None
            for run in runs:
                draw = run.advance(logits, share, read if guessed else None, sibling, others)
                sibling = sibling if run.steering else draw
                if speculator and draw:
                    speculator.record(run, draw, index)
                elif speculator and not run.done:
                    speculator.sent_back(run)
            ways: dict[tuple[int, int | None], list[Run]] = {}
            for run in self._drop_ended(lane, runs):
                ways.setdefault((run.length, run.last_token), []).append(run)
            runs = ways.pop((length + index + 1, read), [])
            parts += ways.values()
            if not runs:
                break
        lanes = lane.split(parts)
        for each in lanes:
            for context, prompt in zip(each.contexts, each.runs[0].prompts, strict=True):
                _cut_back(context, len(prompt) + len(each.runs[0].written))
        return lanes

    def _drop_ended(self, lane: Lane, runs: list[Run]) -> list[Run]:
        """Those of a lane's `runs` that go on."""
        if not (ended := [run for run in runs if run.done]):
            return runs
        longest = max(run.length for run in ended)
        self._retire(ended, lambda: _cut_back(lane.contexts[0].fork(), longest))
        return [run for run in runs if not run.done]


def _cut_back(context: Context, length: int) -> Context:
    """`context`, with all but the last of a run's `length` tokens and nothing beyond."""
    if (extra := len(context) - (length - 1)) > 0:
        context.rewind(extra, defer=True)
    return context
