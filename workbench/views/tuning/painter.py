"""Draws the tuner's panes off the kernel's thread, and gives up on a picture that is stale."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from workbench.traces.replay import Replay, ReplayStep
from workbench.traces.trace import Trace
from workbench.views import step as step_view
from workbench.views import text, theme
from workbench.views.tuning import panels
from workbench.views.tuning.pane import Pane, TextPane
from workbench.views.tuning.tree import parting
from workbench.views.worker import Worker, describe

if TYPE_CHECKING:
    from workbench.sampling.sampler import Sampler
    from workbench.views.tuner import Tuner

SLICE = 8  # Steps of work between looks at whether anyone still wants it.
GLANCE = 24  # Steps to scan before the first paint, which settles most changes in one.
SCAN_PAUSE = 0.02  # Seconds before a long scan, in which the kernel's threads send the picture.
STREAM_PAUSE = 0.05  # Seconds between pictures of a growing text, to leave the model the CPU.


class Stale(BaseException):
    """A newer picture has been asked for. Like a cancellation, it is no error."""


class Painter:
    """Paints the selected step first, then any new tokens, then scans for the divergence."""

    def __init__(
        self, tuner: Tuner, act: Callable[[str, int], object], on_error: Callable[[str], object]
    ) -> None:
        self.text, self.text_a = TextPane(act, "text-b"), TextPane(act, "text-a")
        self.side, self.side_a = Pane(act, "side"), Pane(act, "side")
        self.verdict, self.title = Pane(act, "verdict"), Pane(act, "title")
        self.candidates, self.funnel = Pane(act, "candidates"), Pane(act, "funnel")
        self.tree = Pane(act, "tree")
        self.found: list[int] | None = None  # The tokens of a search.
        self.worker = Worker(on_error)
        self._tuner = tuner
        self._spans: WeakKeyDictionary[Trace, list[str]] = WeakKeyDictionary()
        self._unsegmented: WeakSet[Trace] = WeakSet()
        self._replays: dict[str, tuple[object, Replay]] = {}
        self._asked = False  # A picture is waiting, and will show whatever is newest.
        self._subject: object = None

    def refresh(self) -> None:
        """Ask for a picture. A new token lets the last one finish; any other change ends it."""
        tuner = self._tuner
        subject = tuner.trace, tuner.sampler, tuner.step, tuner.pinned, self.found, tuner.busy
        if subject != self._subject or not self._asked:
            replace, self._subject, self._asked = subject != self._subject, subject, True
            self.worker.submit(self._paint, replace=replace)

    def _paint(self, stop: threading.Event) -> None:
        self._asked = False
        tuner = self._tuner
        trace, pinned = tuner.trace, tuner.pinned
        if trace is None:
            self.verdict.html = theme.muted("Write a prompt and press Generate.")
            return
        index = min(tuner.step, len(trace) - 1)
        with suppress(Stale):
            try:
                self._paint_all(trace, tuner.sampler, index, pinned, stop)
            except Exception as error:  # A user's stage may raise anything.
                self._paint_recorded(trace, index, describe(error))
                self._paint_text(self.text, trace, stop)
        if tuner.busy:
            stop.wait(STREAM_PAUSE)

    def _paint_all(
        self,
        trace: Trace,
        sampler: Sampler,
        index: int,
        pinned: Replay | None,
        stop: threading.Event,
    ) -> None:
        replay = self._replay("B", trace, sampler)
        self._paint_step(replay, index, pinned, stop)
        settled = _settle(replay, GLANCE)
        self._paint_verdict(replay, index, pinned, settled)
        self._paint_text(self.text, trace, stop)
        if pinned is not None:
            self._paint_text(self.text_a, pinned.trace, stop)
        if not settled:
            stop.wait(SCAN_PAUSE)
            _scan(replay, stop)
            self._paint_verdict(replay, index, pinned, True)
        if pinned is not None:
            own = self._replay("A", pinned.trace, pinned.sampler)
            _scan(own, stop)
            self.text_a.marks = {"diverges": _divergence(own), "parts": parting(own.trace, trace)}

    def _paint_step(
        self, replay: Replay, index: int, pinned: Replay | None, stop: threading.Event
    ) -> None:
        if index < 0:
            self.candidates.html = self.funnel.html = self.title.html = ""
            return
        now = _reach(replay, index, stop)
        account, other = now.explanation, None
        if pinned is not None:
            other = _reach(
                self._replay("A on B", replay.trace, pinned.sampler), index, stop
            ).explanation
        live = self._tuner.model is not None
        self.candidates.html = panels.candidates(now, account, other, self.found, live)
        self.funnel.html = step_view.funnel(account)

    def _paint_verdict(
        self, replay: Replay, index: int, pinned: Replay | None, settled: bool
    ) -> None:
        trace, at = replay.trace, _divergence(replay) if settled else None
        parts = None if pinned is None else parting(pinned.trace, trace)
        self.text.marks = {"selected": index, "diverges": at, "parts": parts}
        if not settled:
            self.verdict.html = theme.muted("Looking for the first change…")
        elif trace.finish_reason is None and at is None:
            self.verdict.html = theme.muted("Writing…" if len(trace) else "Reading the prompt…")
        else:
            self.verdict.html = panels.verdict(replay, at, self._tuner.model is not None)
        if index >= 0:
            self.title.html = panels.step_title(trace, index, at)
        if pinned is not None:
            self.side_a.html = panels.side("A", pinned)
            self.side.html = panels.side("B", replay, pinned.trace)

    def _paint_recorded(self, trace: Trace, index: int, error: str) -> None:
        """The setting cannot run here, so show the step as it was recorded, and say so."""
        self.verdict.html = theme.note(f"{error} Shown as recorded.", kind="error")
        self.text.marks = {"selected": index}
        if index >= 0:
            self.title.html = panels.step_title(trace, index, None)
            self.candidates.html, self.funnel.html = step_view.recorded_account(trace[index])

    def _paint_text(self, pane: TextPane, trace: Trace, stop: threading.Event) -> None:
        spans = self._spans.setdefault(trace, [])
        if spans and trace.transcript and trace in self._unsegmented:
            self._unsegmented.discard(trace)  # Thinking and tool calls are known only at the end.
            spans = self._spans[trace] = []
        if trace.transcript is None:
            self._unsegmented.add(trace)
        for step, piece in text.pieces(trace, len(spans)):
            spans.append(text.span(step, piece))
            if stop.is_set():
                break
        pane.show(spans)
        if pane is self.text:
            self.tree.html = panels.tree(self._tuner.branches, trace)
        _check(stop)

    def _replay(self, role: str, trace: Trace, sampler: Sampler) -> Replay:
        """The last replay in this role if it still applies, so that its scan is not repeated."""
        key = trace, len(trace), sampler
        if role not in self._replays or self._replays[role][0] != key:
            self._replays[role] = key, trace.replay(sampler)
        return self._replays[role][1]


def _settle(replay: Replay, steps: int) -> bool:
    """Scan on; True once the divergence is known. A trace's own sampler changes nothing."""
    return replay.sampler == replay.trace.sampler or replay.scan(steps)


def _divergence(replay: Replay) -> int | None:
    return None if replay.sampler == replay.trace.sampler else replay.diverges_at


def _scan(replay: Replay, stop: threading.Event) -> None:
    while not _settle(replay, SLICE):
        _check(stop)


def _reach(replay: Replay, index: int, stop: threading.Event) -> ReplayStep:
    """A step of a replay. A sampler with memory has to be led through all the steps before."""
    if replay.sampler.stateful:
        for earlier in range(0, index, 16 * SLICE):
            replay[earlier]
            _check(stop)
    return replay[index]


def _check(stop: threading.Event) -> None:
    if stop.is_set():
        raise Stale
