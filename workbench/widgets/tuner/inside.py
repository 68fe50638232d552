"""The tuner's lens and attention panels, which run the model off the kernel's thread."""

import threading
from functools import partial
from typing import Any

from workbench.experiments.inside.attention import Attention, attention
from workbench.experiments.inside.lens import Lens, lens
from workbench.models.model import Model
from workbench.views import theme
from workbench.views.experiments.attention import attention_parts
from workbench.views.experiments.lens import lens_parts
from workbench.views.theme import Html
from workbench.widgets.card import Card
from workbench.widgets.controls import button, menu, toolbar
from workbench.widgets.tuner.state import TunerState
from workbench.widgets.worker import Worker, error_message

_PANELS = {
    "Sampler": "What each stage did to this step's candidates",
    "Lens": "What the model would predict after each layer",
    "Attention": "Where the model looked for this token",
}


class InsidePanels:
    """Tabs that put the lens or attention in the place of the sampler's account of a step."""

    def __init__(self, tuner: TunerState, card: Card) -> None:
        self.tabs, self.pane = card.pane("panels", self), card.pane("inside", self)
        self.worker = Worker(card.fail)
        self.panel = "Sampler"
        self.selection: tuple[int | None, int | None] = None, None  # A layer and a head.
        self._tuner = tuner
        self._wanted: object = None
        self._last: tuple[object, Lens | Attention] | None = None

    def do_panel(self, name: str) -> None:
        self.panel = name

    def do_heads(self, layer: int | None, head: int | None) -> None:
        self.selection = layer, head

    def do_layer(self, layer: int | None) -> None:
        self.selection = layer, self.selection[1]

    def do_head(self, head: int | None) -> None:
        self.selection = self.selection[0], head

    def refresh(self) -> None:
        """Ask for the selected step's picture, unless that is on show or on its way."""
        model, trace = self._tuner.model, self._tuner.trace
        if not isinstance(model, Model) or trace is None:
            self.panel, self.tabs.html = "Sampler", ""
        else:
            self.tabs.html = theme.join(map(self._tab, _PANELS))
        step = min(self._tuner.step, len(trace) - 1) if trace is not None else -1
        subject = None if self.panel == "Sampler" or step < 0 else (self.panel, model, trace, step)
        if (subject, self.selection) != self._wanted:
            self._wanted = subject, self.selection
            self.worker.submit(partial(self._paint, subject, self.selection), replace=True)

    def _tab(self, name: str) -> Html:
        cls = "wb-plain wb-panel-tab" + " wb-open" * (name == self.panel)
        return button(name, _PANELS[name], ("panel", name), cls)

    def _paint(self, subject: Any, selection: Any, stop: threading.Event) -> None:
        try:
            parts = self._parts(subject, selection) if subject else []
        except Exception as error:  # Such as another model's trace.
            parts = [theme.note(error_message(error), kind="error")]
            self.selection = None, None  # It may be the cause, and its menus have gone.
        if not stop.is_set():
            self.pane.html = theme.join(parts)

    def _parts(self, subject: Any, selection: Any) -> list[Html | None]:
        if self._last is None or self._last[0] != subject:
            panel, *arguments = subject
            self._last = subject, (lens if panel == "Lens" else attention)(*arguments)
        result = self._last[1]
        if isinstance(result, Lens):
            return lens_parts(result, rivals=2)
        if not result.layers:
            return attention_parts(result)
        return [_menus(result, *selection), *attention_parts(result.only(*selection), _head_button)]


def _menus(result: Attention, layer: int | None, head: int | None) -> Html:
    layers = [("all layers", None), *((f"layer {n}", n) for n in dict.fromkeys(result.layers))]
    heads = [("all heads", None), *((f"head {n}", n) for n in range(result.weights.shape[1]))]
    return toolbar(
        menu("Layer", "Show one layer, or the mean", ("layer",), layers, layer),
        menu("Head", "Show one head, or the mean", ("head",), heads, head),
    )


def _head_button(title: str, layer: int, head: int) -> Html:
    return button(None, title, ("heads", layer, head), "wb-plain")
