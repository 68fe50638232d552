"""What the cache explorer's tabs share: typed boxes, jobs, and one setting that Stop keeps."""

from functools import partial

from workbench.views.theme import Html
from workbench.widgets.card import Card, box
from workbench.widgets.controls import PaneCall, button, labelled, text_box
from workbench.widgets.worker import Worker


class Tab:
    """Controls, the outcome of the last job, and a view that is redrawn when the work ends.

    Only jobs touch the cache, one at a time.
    """

    title: str

    def __init__(self, card: Card, **boxes: str) -> None:
        self.boxes = boxes  # The text in each, by label.
        self.wanted: int | None = None  # A value for the setting, until its job has run.
        self.worker = Worker(card.fail, self._on_idle)
        self.controls = card.pane("tab-controls", self)
        self.notes, self.outcome, self.view = map(card.pane, ("notes", "outcome", "view"))
        self.widget = box("tab", self.controls, self.notes, self.outcome, self.view)
        self._refresh = card.refresh

    def controls_html(self) -> Html:
        """The controls, which must not read the cache: a job may be changing it."""
        raise NotImplementedError

    def draw_view(self) -> None:
        """Draw the cache. Called between jobs."""
        raise NotImplementedError

    def apply(self, value: int) -> None:
        """Put a value of the setting in force."""
        raise NotImplementedError

    def do_choose(self, value: int) -> None:
        """Change the setting after the jobs before it."""

        def change(stop: object) -> None:
            self.apply(value)
            if self.wanted == value:
                self.wanted = None

        self.wanted = value
        self.worker.submit(change)

    def do_stop(self) -> None:
        """Drop the jobs, but not a change of the setting, which its control already shows."""
        self.worker.cancel()
        if (wanted := self.wanted) is not None:
            self.do_choose(wanted)

    def do_queue(self, job: str, *boxes: str) -> None:
        """Queue the method `job`, with the text that `boxes` have now and the stop event."""
        self.worker.submit(partial(getattr(self, job), *(self.boxes[label] for label in boxes)))

    def do_edit(self, label: str, typed: str) -> None:
        self.boxes[label] = typed

    def text_box(self, label: str, help: str, cls: str, enter: PaneCall | None = None) -> Html:
        """One of `boxes`, after its label."""
        field = text_box(label, help, ("edit", label), self.boxes[label], enter=enter)
        return labelled(label, field, cls)

    def stop_button(self) -> Html:
        """Stop, enabled while there is work."""
        help = "Stop within a token or a prefill chunk"
        return button("Stop", help, ("stop",), enabled=self.worker.busy)

    def _on_idle(self) -> None:
        self.draw_view()
        self._refresh()
