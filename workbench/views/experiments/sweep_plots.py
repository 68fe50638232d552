"""Figures of a sweep, for a paper or a talk."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from workbench.experiments.analysis.tables import level, number
from workbench.experiments.sweeps.results import SweepResults
from workbench.views import theme
from workbench.views.experiments.sweep import trouble_by_cell
from workbench.views.figures import plot_text, themed_figure

LABELLED_POINTS = 12  # Past this, only the frontier is named.
_K_STYLE: dict[str, Any] = {"ha": "center", "va": "top", "fontsize": 8, "color": theme.GREY}
_BLUES = LinearSegmentedColormap.from_list("blues", ["#c4dcf2", "#0b4a8f"]).with_extremes(
    bad="#ccc"
)


def plot_heatmap(results: SweepResults, metric: str, x: str | None, y: str | None) -> Figure:
    """A metric over two axes, with its value in each cell."""
    pivot = results.pivot(metric, x, y)
    values = pivot.to_numpy(float)
    rows, columns = values.shape
    figure, axes = themed_figure(
        width=min(4 + 0.8 * columns, 14), height=min(1.3 + 0.45 * rows, 12)
    )
    image = axes.imshow(values, cmap=_BLUES, aspect="auto")
    marks = trouble_by_cell(results, pivot)
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if np.isfinite(value) and image.norm(value) > 0.6 else "#222222"
        words = f"{number(value)}\n{marks[row][column]}".strip()
        axes.text(column, row, words, ha="center", va="center", color=ink, fontsize=9)
    for axis, index in ((axes.xaxis, pivot.columns), (axes.yaxis, pivot.index)):
        labels = [plot_text(level(value)[:40]) for value in index] if index.name else []
        axis.set_ticks(range(len(labels)), labels)
        axis.set_label_text(plot_text(index.name or ""))
    if sum(len(level(value)) for value in pivot.columns) > 9 * columns:
        figure.set_figheight(figure.get_figheight() + 1.2)
        figure.autofmt_xdate(rotation=30)
    pooled = [
        axis
        for axis in [*results.axes, *results.prompt_axes]
        if axis not in (pivot.index.name, pivot.columns.name)
    ]
    title = f"{metric}, pooled over {', '.join(pooled)}" if pooled else metric
    axes.set_title(plot_text(title), loc="left", fontsize=11)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


def plot_frontier(results: SweepResults, quality: str, diversity: str) -> Figure:
    """Each setting's quality against its diversity, with better up and to the right."""
    points = results.frontier(quality, diversity).dropna()
    best, rest = points[points.on_frontier].sort_values(diversity), points[~points.on_frontier]
    figure, axes = themed_figure(width=7.5, height=4.4)
    axes.plot(best[diversity], best[quality], "o-", color=theme.BLUE, label="frontier")
    if len(rest):
        axes.plot(rest[diversity], rest[quality], "o", color=theme.GREY, mfc="none", label="beaten")
    if quality == "perplexity" and len(points):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "235"))
    axes.margins(0.14, 0.1)
    for axis, name in ((axes.xaxis, diversity), (axes.yaxis, quality)):
        lower = results.metric(name).lower_is_better
        axis.set_inverted(lower)
        axis.set_label_text(plot_text(f"{name} ({'lower' if lower else 'higher'} is better)"))
    axes.legend(frameon=False, loc="lower left", fontsize=9)
    named = points if len(points) <= LABELLED_POINTS else best
    _name_points(figure, list(named[[diversity, quality]].itertuples()))
    return figure


def plot_scaling(results: SweepResults, methods: Any, ks: Any) -> Figure:
    """A panel for each setting, with a line for each way of choosing among k runs."""
    points = results.scaling(methods, ks)
    settings = points.groupby("setting", sort=False)
    columns = min(len(settings), 3)
    rows = -(-len(settings) // columns)
    size = {"width": 4 + 2.3 * columns, "height": 0.9 + 3 * rows}
    figure, _ = themed_figure(rows, columns, **size, sharex=True, sharey=True)
    panels = list(figure.axes)
    for axes, (setting, own) in zip(panels, settings, strict=False):
        lines = own.groupby("method", sort=False)
        for index, ((method, line), colour) in enumerate(zip(lines, cycle(theme.PALETTE))):
            kind, colon, detail = str(method).partition(":")
            style, colour = ("o--", theme.GREY) if kind == "pass" else ("o-", colour)
            label = plot_text(f"{kind}@k{colon}{detail}") + " (any right)" * (kind == "pass")
            axes.plot(line.tokens, line.accuracy, style, color=colour, ms=4, label=label)
            if index == 0:  # More bands would hide the lines.
                axes.fill_between(line.tokens, line.low, line.high, color=colour, alpha=0.13, lw=0)
        cost = own.groupby("k").tokens.first()
        for k, tokens in cost[~(cost.shift(-1) < 1.1 * cost)].items():  # Labels need room.
            axes.text(tokens, 0.97, f"k={k}", transform=axes.get_xaxis_transform(), **_K_STYLE)
        axes.set_title(plot_text(str(setting)), loc="left", fontsize=10)
        axes.set(xscale="log", ylim=(0, 1.1), yticks=np.linspace(0, 1, 6))
        axes.margins(x=0.1)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:,g}" * (f"{x:e}"[0] in "235"))
    for axes in panels[len(settings) :]:
        axes.remove()
    figure.supxlabel("token positions computed for each prompt", fontsize=10)
    figure.supylabel("accuracy", fontsize=10)
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper right", ncols=4, frameon=False, fontsize=9)
    return figure


def _name_points(figure: Figure, points: list[tuple[Any, ...]]) -> None:
    """Put each name on the first side of its point where it covers no other name or point."""
    (axes,) = figure.axes
    figure.draw_without_rendering()
    dots = axes.transData.transform(np.reshape([at for _, *at in points], (-1, 2)))
    taken = [Bbox([dot - 4, dot + 4]) for dot in dots]
    sides = [(6, 4, "left", "bottom"), (-6, -4, "right", "top"), (6, -4, "left", "top")]
    for label, x, y in points:
        for dx, dy, ha, va in [*sides, (-6, 4, "right", "bottom")]:
            place: dict[str, Any] = {"xytext": (dx, dy), "textcoords": "offset points"}
            name = axes.annotate(
                plot_text(label), (x, y), fontsize=8, in_layout=False, ha=ha, va=va, **place
            )
            box = name.get_window_extent()
            if not box.count_overlaps(taken) and all(axes.bbox.containsx(e) for e in box.intervalx):
                taken.append(box)
                break
            name.remove()
