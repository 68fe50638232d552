"""The matplotlib side of the theme, kept apart so that HTML views do not import matplotlib."""

import io
from typing import Any

from matplotlib.figure import Figure

from workbench.views.theme import PALETTE


class NotebookFigure(Figure):
    """A figure that Jupyter can show although pyplot was never imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=2 * self.dpi)
        return image.getvalue(), {"width": round(self.get_figwidth() * self.dpi)}


def themed_figure(
    rows: int, cols: int, width: float, height: float, subplots: dict[str, Any]
) -> tuple[Figure, Any]:
    """A white figure, which reads on any page and in print, with light axes and our palette."""
    figure = NotebookFigure(figsize=(width, height), dpi=100, layout="constrained")
    axes = figure.subplots(rows, cols, **subplots)
    for panel in figure.axes:
        panel.set_prop_cycle(color=PALETTE)
        panel.spines[["top", "right"]].set_visible(False)
        panel.spines[["left", "bottom"]].set_color("#b8bcc4")
        panel.tick_params(which="both", color="#b8bcc4", labelcolor="#444444", labelsize=9)
        panel.grid(axis="y", color="#e8eaee", linewidth=0.8)
        panel.set_axisbelow(True)
    return figure, axes
