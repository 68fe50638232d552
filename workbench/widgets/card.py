"""A card: the frame of every widget, with its panes, its errors and its lifetime."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from IPython.display import display

from workbench.views import theme
from workbench.views.theme import Html, tag
from workbench.widgets.worker import error_message

_CSS = theme.CSS + theme.stylesheet("widgets/card.css")
_DEAD = "This widget is no longer running. Run its cell to bring it back."

# By cell id: the message id of the cell's last run, and the `close` of each widget that it made.
_made: dict[str, tuple[str, list[weakref.WeakMethod]]] = {}


class Pane(anywidget.AnyWidget):
    """HTML with `controls` in it. `act` is given each control's call, and an input's values."""

    _esm = theme.asset("widgets/pane.js")
    html = traitlets.Unicode().tag(sync=True)
    answered = traitlets.Unicode().tag(sync=True)  # The id of the last message dealt with.

    def __init__(self, name: str, act: Callable[[list[Any], list[Any]], object]) -> None:
        super().__init__()
        self.add_class(f"wb-{name}")

        def receive(_: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
            act(message["call"], [*message.get("values", ()), *map(bytes, buffers)])
            self.answered = message.get("id", "")

        self.on_msg(receive)


class _CardScript(anywidget.AnyWidget):
    _esm = theme.asset("widgets/card.js")


class Card(widgets.VBox):
    """A subclass has a `do_<name>` method for each control's call, and a `draw` for its panes."""

    def __init__(self, name: str, css: str) -> None:
        super().__init__()
        for cls in (*theme.ROOT_CLASSES.split(), "wb-widget", f"wb-{name}"):
            self.add_class(cls)
        self.failure: str | None = None
        self._edit_failed = False
        self._drawing = threading.RLock()  # Workers and the kernel's thread both draw.
        self._css = _CSS + css

    def lay_out(self, *parts: widgets.Widget) -> None:
        """Fill the card, and draw it for the first time."""
        dead = tag("div", theme.warning(_DEAD), cls="wb-dead")
        sheet = widgets.HTML(theme.join([tag("style", Html(self._css)), dead]))
        self.children = [box("frame", sheet, _CardScript()), *parts]
        self.refresh()

    def pane(self, name: str, owner: object = None) -> Pane:
        """A pane of class `wb-name`. Its controls call `do_` methods of `owner` or this card."""
        return Pane(name, partial(self.act, owner=owner))

    def act(self, call: list[Any], values: list[Any], owner: object = None) -> None:
        """Do what a control asks. If that is refused, say why and put the control back."""
        name, *arguments = call
        # Clicking a button first submits the box that had focus. Keep that box's error on show.
        if values or not self._edit_failed:
            self.failure = None
        self._edit_failed = False
        try:
            self.action(owner or self, name)(*arguments, *values)
        except Exception as error:
            self.failure, self._edit_failed = error_message(error), bool(values)
        self.refresh()

    def action(self, owner: object, name: str) -> Callable[..., object]:
        """What the call `name` runs."""
        return getattr(owner, f"do_{name}")

    def fail(self, message: str) -> None:
        """Show the error of work in the background."""
        self.failure = message
        self.refresh()

    def failure_note(self) -> Html | None:
        """The last error, for `draw` to place."""
        return theme.note(self.failure, kind="error") if self.failure else None

    def refresh(self) -> None:
        """Bring the panes in line with what is in force. Safe from any thread."""
        with self._drawing:
            if self.comm is not None:
                self.draw()

    def draw(self) -> None:
        """Set each pane's HTML."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the card with its parts, each of which Jupyter would otherwise keep for ever."""
        with self._drawing:
            _close_all(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """The HTML is for a reader that runs no widgets, such as an untrusted notebook."""
        remedy = "If this line stays, install ipywidgets and anywidget where Jupyter itself runs."
        plain = {
            "text/plain": f"<{type(self).__name__}>",
            "text/html": tag("p", _DEAD, " ", remedy),
        }
        return {**super()._repr_mimebundle_(**options), **plain}

    def _ipython_display_(self) -> None:
        """The widget, then a hidden line that replaces JupyterLab's "model not found"."""
        sheet = tag("style", Html(theme.stylesheet("widgets/reopened.css")))
        line = tag("p", _DEAD, cls="wb-reopened", style="display:none")
        display(self._repr_mimebundle_(), raw=True)
        display({"text/html": sheet + line}, raw=True)


def box(name: str, *children: widgets.Widget) -> widgets.Box:
    """Widgets in a flex box of the class `wb-name`."""
    return widgets.Box(children).add_class(f"wb-{name}")


def close_on_rerun(close: Callable[[], None]) -> None:
    """Call the method `close` once this cell, run again, makes a widget in its place.

    Jupyter keeps every widget and every cell's value, so each run would leave a model behind.
    """
    request = getattr(get_ipython(), "parent_header", None) or {}
    cell = request.get("metadata", {}).get("cellId")
    if cell is None:
        return
    run = request["header"]["msg_id"]
    last_run, closers = _made.get(cell, (run, []))
    if last_run != run:
        for closer in closers:
            if method := closer():
                method()
        closers = []
    _made[cell] = run, [*closers, weakref.WeakMethod(close)]


def _close_all(widget: widgets.Widget) -> None:
    parts = getattr(widget, "layout", None), getattr(widget, "style", None)
    for part in (*getattr(widget, "children", ()), *filter(None, parts)):
        _close_all(part)
    widgets.Widget.close(widget)
