"""Draws the tuner's panes off the kernel's thread, and gives up on a picture that is stale."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from workbench.errors import WorkbenchError
from workbench.sampling.sampler import Sampler
from workbench.traces.replay import Replay, ReplayStep
from workbench.traces.trace import Trace
from workbench.views import text, theme
from workbench.views.traces import step as step_view
from workbench.views.traces.replay import earliest, unchanged
from workbench.widgets.card import Card
from workbench.widgets.tuner import panels
from workbench.widgets.tuner.branches import Pinned, parting, was_stopped
from workbench.widgets.tuner.first_change import FirstChange
from workbench.widgets.tuner.state import TunerState
from workbench.widgets.tuner.text_pane import TextPane
from workbench.widgets.worker import Worker, error_message

SLICE = 8  # Steps to scan between checks that the picture is still wanted.
GLANCE = 24  # Steps to scan before the marks move, which settles most changes in one go.
BATCH = 256  # Tokens of a long text that are shown at a time.
SEND_PAUSE = 0.015  # Seconds without the GIL, in which the kernel's threads send a picture.
STREAM_PAUSE = 0.05  # Seconds between pictures of a growing text, to leave the model the CPU.


class Stale(BaseException):
    """A newer picture has been asked for. Like a cancellation, it is no error."""


@dataclass
class _Text:
    """The tokens of a trace that have been drawn, and which of them the user chose."""

    ended: bool  # Thinking and tool calls are known only at the end, so then it is drawn again.
    spans: list[str] = field(default_factory=list)
    chosen: list[int] = field(default_factory=list)


class Painter:
    """Paints the selected step first, then any new tokens, then scans for the divergence."""

    def __init__(self, tuner: TunerState, card: Card) -> None:
        self.text, self.text_a = TextPane("text-b", card.act), TextPane("text-a", card.act)
        self.side, self.side_a = card.pane("side"), card.pane("side")
        self.verdict, self.title = card.pane("verdict"), card.pane("title")
        self.account = card.pane("account")  # The candidates and the funnel, in one message.
        self.tree, self.exported = card.pane("branches"), card.pane("export")
        self.format = "python"  # Of the export.
        self.query = ""  # Of the search, with the tokens that it found.
        self.found: list[int] | None = None
        self.step = 0  # The one that `account` shows.
        self.worker = Worker(card.fail)
        self._tuner = tuner
        self._texts: WeakKeyDictionary[Trace, _Text] = WeakKeyDictionary()
        self._searches: dict[str, tuple[object, FirstChange]] = {}
        self._asking = threading.Lock()
        self._asked = False  # A picture is waiting, and will show whatever is newest.
        self._written = 0
        self._subject: object = None

    def refresh(self) -> None:
        """Ask for a picture. A new token lets the last one finish; any other change ends it."""
        tuner = self._tuner
        with self._asking:
            subject = tuner.trace, tuner.sampler, tuner.step, tuner.pinned, self.found, self.format
            written = sum(len(b.trace) + bool(b.trace.finish_reason) for b in tuner.branches)
            replace = subject != self._subject
            if replace or (written != self._written and not self._asked):
                self._subject, self._written, self._asked = subject, written, True
                self.worker.submit(self._paint, replace=replace)

    def _paint(self, stop: threading.Event) -> None:
        self._asked = False
        tuner = self._tuner
        trace, pinned = tuner.trace, tuner.pinned
        if trace is None:
            self.verdict.html = theme.muted("Write a prompt and press Generate.")
            self._paint_export()
            return
        self.step = min(tuner.step, len(trace) - 1)
        with suppress(Stale):
            try:
                self._paint_all(trace, tuner.sampler, pinned, stop)
            except Exception as error:  # A user's stage may raise anything.
                self._paint_recorded(trace, error_message(error))
                self._paint_export()
                self._paint_text(self.text, trace, stop)
        if tuner.busy:
            stop.wait(STREAM_PAUSE)

    def _paint_all(
        self, trace: Trace, sampler: Sampler, pinned: Pinned | None, stop: threading.Event
    ) -> None:
        change = self._search("B", trace, sampler)
        replay = change.replay
        self._paint_step(replay, pinned, stop)
        stop.wait(SEND_PAUSE)
        self._paint_export()
        settled = change.scan(GLANCE)
        at = change.step if settled else None
        self._paint_marks(replay, pinned, at)
        if not settled:
            self.verdict.html = theme.muted("Looking for the first change…")
        chosen = self._paint_text(self.text, trace, stop)
        if pinned is not None:
            self.side_a.html, self.side.html = panels.sides(pinned, Pinned(sampler, trace))
            self._paint_text(self.text_a, pinned.trace, stop)
        if not settled:
            stop.wait(SEND_PAUSE)
            at = _scan(change, stop)
            self._paint_marks(replay, pinned, at)
        served = [step.index for step in trace if step.served] if trace.partial else []
        barred = _barred(replay, sorted({*chosen, *served}), stop)
        self.text.marks = self.text.marks | {"impossible": barred}
        if at is None:
            stopped = was_stopped(trace) or (pinned is not None and was_stopped(pinned.trace))
            resumable = stopped and self._tuner.model is not None
            self.verdict.html = panels.steady(_steady(replay, chosen, barred), resumable)
        if pinned is not None:
            at = _scan(self._search("A", pinned.trace, pinned.sampler), stop)
            self.text_a.marks = {"diverges": earliest(at), "parts": parting(pinned.trace, trace)}

    def _paint_step(self, replay: Replay, pinned: Pinned | None, stop: threading.Event) -> None:
        if self.step < 0:
            self.account.html = self.title.html = ""
            return
        now, other = _reach(replay, self.step, stop), None
        if pinned is not None:
            under_a = self._search("A on B", replay.trace, pinned.sampler).replay
            other = _reach(under_a, self.step, stop).explanation
        account, live = now.explanation, self._tuner.model is not None
        candidates = panels.candidates(now, account, other, self.found, live)
        self.account.html = panels.account(candidates, step_view.funnel(account))

    def _paint_export(self) -> None:
        try:
            self.exported.html = panels.export(*self._tuner.export(self.format))
        except WorkbenchError as error:
            self.exported.html = theme.note(str(error), kind="error")

    def _paint_marks(self, replay: Replay, pinned: Pinned | None, at: int | None) -> None:
        parts = None if pinned is None else parting(pinned.trace, replay.trace)
        first = earliest(at)
        marks = {"selected": self.step, "diverges": first, "parts": parts}
        self.text.marks = self.text.marks | marks
        if at is not None:
            self.verdict.html = panels.changed(replay, at, self._tuner.model is not None)
        if self.step >= 0:
            self.title.html = panels.step_title(replay.trace, self.step, first)

    def _paint_recorded(self, trace: Trace, error: str) -> None:
        """The setting cannot run here, so show the step as it was recorded, and say so."""
        self.verdict.html = theme.note(f"{error} Shown as recorded.", kind="error")
        self.text.marks = {"selected": self.step}
        if self.step >= 0:
            self.title.html = panels.step_title(trace, self.step, None)
            self.account.html = panels.account(*step_view.recorded_account(trace[self.step]))

    def _paint_text(self, pane: TextPane, trace: Trace, stop: threading.Event) -> list[int]:
        """Show a trace's tokens, and return the steps that the user chose."""
        ended, drawn = trace.finish_reason is not None, self._texts.get(trace)
        afresh = drawn is None
        if drawn is None or drawn.ended != ended:
            drawn = self._texts[trace] = _Text(ended)
        if pane is self.text:
            self.tree.html = panels.tree(self._tuner.branches, trace)
        for step, piece in text.pieces(trace, len(drawn.spans)):
            drawn.spans.append(text.span(step, piece))
            drawn.chosen += text.chosen([step])
            if afresh and len(drawn.spans) % BATCH == 0:
                pane.show(drawn.spans)
            _check(stop)
        pane.show(drawn.spans)
        return drawn.chosen

    def _search(self, role: str, trace: Trace, sampler: Sampler) -> FirstChange:
        """The last search in this role if it still applies, so that its scan is not repeated."""
        key = trace, len(trace), sampler
        if role not in self._searches or self._searches[role][0] != key:
            self._searches[role] = key, FirstChange(trace.replay(sampler))
        return self._searches[role][1]


def _is_own(replay: Replay) -> bool:
    return replay.sampler == replay.trace.sampler


def _scan(change: FirstChange, stop: threading.Event) -> int | None:
    while not change.scan(SLICE):
        _check(stop)
    return change.step


def _barred(replay: Replay, chosen: list[int], stop: threading.Event) -> list[int]:
    """Of these steps, those whose token the replay's sampler could never draw."""
    if _is_own(replay):
        return [index for index in chosen if not replay.trace[index].final_prob]
    steps = [index for index in chosen if index < len(replay)]
    if steps:
        _reach(replay, steps[-1], stop)
    barred = []
    for index in steps:
        _check(stop)
        if replay[index].possible is False:
            barred.append(index)
    return barred


def _steady(replay: Replay, chosen: list[int], barred: list[int]) -> str:
    trace = replay.trace
    if trace.finish_reason is None:
        return "Writing…" if len(trace) else "Reading the prompt…"
    if not len(trace):
        return "No token was written."
    if _is_own(replay) and not trace.sampler_known:
        return "The server did not say how it sampled. Add a stage to see what it would do here."
    if _is_own(replay) and not chosen:
        return "Click a token to see why, or move a slider to see what would change."
    return unchanged(len(trace), chosen, barred)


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
