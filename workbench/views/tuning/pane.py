"""The clickable parts of the tuner. They show finished HTML and report what was pressed."""

from collections.abc import Callable, Sequence

import anywidget
import traitlets

from workbench.views import theme

_MAX_TAIL = 128


class Pane(anywidget.AnyWidget):
    """HTML in which an element with `data-action` and `data-value` calls `act` with both."""

    _esm = theme.asset("tuning/pane.js")
    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, act: Callable[[str, int], object], name: str) -> None:
        super().__init__()
        self.add_class(f"wb-{name}")
        self.on_msg(lambda _, message, buffers: act(message["action"], message["value"]))


class TextPane(Pane):
    """Tokens. Marks move and tokens arrive without the text being drawn again.

    All of it is state, not messages, so a second view or a reloaded page shows the same.
    """

    _esm = theme.asset("tuning/text.js")
    tail = traitlets.Unicode().tag(sync=True)  # The tokens after those in `html`.
    marks = traitlets.Dict().tag(sync=True)  # A step for each class name.
    _spans: Sequence[str] = ()
    _settled = 0  # How many of them are in `html`.

    def show(self, spans: Sequence[str]) -> None:
        """Show a list of tokens, which may be the last one again with more at its end."""
        with self.hold_sync():
            if spans is not self._spans or len(spans) - self._settled > _MAX_TAIL:
                self._spans, self._settled = spans, len(spans)
                self.html = "".join(spans)
            self.tail = "".join(spans[self._settled :])
