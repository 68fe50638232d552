"""A text whose tokens are shaded by a measure, with long dull stretches left out."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.views import theme
from workbench.views.theme import Html, tag

CSS = theme.stylesheet("views/shading.css")
_WHOLE = 600  # Tokens. A longer text keeps its ends, its darkest tokens and its sharpest edges.
_DARKEST, _EDGES, _AROUND = 24, 8, 10


def shaded_text(
    labels: Sequence[str], shades: np.ndarray, describe: Callable[[int], tuple[str, str | None]]
) -> Html:
    """`shades` run from 0 to 1. `describe` gives a position's tooltip and its class."""
    count, parts, last = len(labels), [], -1
    shown = np.arange(count)
    if count > _WHOLE:
        darkest, edges = (np.argsort(-by, kind="stable") for by in (shades, abs(np.diff(shades))))
        centres = [0, count - _AROUND, count - 3 * _AROUND, *darkest[:_DARKEST], *edges[:_EDGES]]
        shown = np.unique(np.add.outer(centres, range(-_AROUND, _AROUND + 1)).clip(0, count - 1))
    for position in shown.tolist():
        if position > last + 1:
            parts.append(theme.muted(f" … {position - last - 1:,} tokens … "))
        title, cls = describe(last := position)
        style = f"background-color:{theme.heat(shades[position])}"
        parts.append(
            tag("bdi", theme.one_line(labels[position]), cls=cls, style=style, title=title)
        )
    return tag("div", *parts, cls="wb-shaded", style="white-space:pre-wrap")
