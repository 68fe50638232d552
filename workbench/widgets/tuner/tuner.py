"""`wb.tune`: the tuner's state, joined to the widget that shows it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from workbench.bundled import bundled_folder
from workbench.errors import WorkbenchError
from workbench.generation.remote import Remote
from workbench.models.model import Model
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage
from workbench.servers.responses import load_trace
from workbench.traces.trace import Trace
from workbench.widgets.card import close_on_rerun
from workbench.widgets.tuner.state import TunerState
from workbench.widgets.tuner.widget import TunerWidget


class Tuner(TunerState):
    """A tuner that shows itself as a cell's value."""

    @cached_property
    def widget(self) -> TunerWidget:
        """The ipywidget, for use in a layout of your own."""
        return TunerWidget(self)

    def close(self) -> None:
        """Stop, remove the widget and let go of the model and the other branches."""
        if widget := vars(self).pop("widget", None):
            widget.close()
        super().close()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(**options), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        self.widget._ipython_display_()

    def __repr__(self) -> str:
        return f"<Tuner of {self.sampler!r} on {self.trace!r}>"


def tune(
    trace: Trace | Model | Remote | None = None,
    model: Model | Remote | None = None,
    *,
    sampler: Sampler | None = None,
    stages: Iterable[Stage] = (),
) -> Tuner:
    """Open the tuner on a trace, a model or server, both, or with neither on the bundled trace.

    `sampler` is the setting to start from. `stages` are your own, to offer beside the built-in.
    """
    if isinstance(trace, Model | Remote) and not isinstance(model, Model | Remote):
        trace, model = model, trace
    if not (isinstance(trace, Trace | None) and isinstance(model, Model | Remote | None)):
        raise WorkbenchError(
            f"tune takes a trace, a model or both, not {trace!r:.60} and {model!r:.60}. "
            "Get them from wb.generate or wb.load_trace, and wb.load."
        )
    if trace is None and model is None:
        trace = load_trace(bundled_folder("data") / "traces" / "sky.safetensors")
    tuner = Tuner(trace, model, stages)
    if sampler is not None:
        tuner.sampler = sampler
    close_on_rerun(tuner.close)
    return tuner
