"""A trace as a figure to keep."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from workbench.sampling.partial.unknown import bounds
from workbench.traces.trace import Trace
from workbench.views import theme
from workbench.views.figures import plot_text, themed_figure

_NAMED_PEAKS = 6


def plot_trace(trace: Trace) -> Figure:
    """Entropy, surprise and survivors by step. The most surprising tokens are named."""
    figure, (entropy, surprise, survivors) = themed_figure(3, width=9, height=5.2, sharex=True)
    edges = np.arange(len(trace) + 1) - 0.5
    if trace.unrecorded():
        entropy.set_title("Entropy is not kept with record=False", fontsize=9, loc="left")
    else:
        grey = {"color": theme.GREY, "alpha": 0.35, "fill": True}
        entropy.stairs(trace.column("entropy"), edges, label="model", **grey)
        entropy.stairs(trace.column("final_entropy"), edges, color=theme.BLUE, label="final")
        _bands(entropy, [step.entropy for step in trace], edges, theme.GREY)
        _bands(entropy, [step.final_entropy for step in trace], edges, theme.BLUE)
        entropy.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.95))

    nats = trace.column("surprise")
    surprise.stairs(np.where(np.isfinite(nats), nats, np.nan), edges, color=theme.ORANGE, fill=True)
    surprise.margins(y=0.2)
    for step in _peaks(nats):
        label = plot_text(theme.visible(trace[step].text))
        above = {"xytext": (0, 2), "textcoords": "offset points", "ha": "center"}
        surprise.annotate(label, (step, nats[step]), fontsize=8, **above)

    counts = trace.column("survivors")
    survivors.stairs(counts, edges, baseline=0.7, color=theme.BLUE, alpha=0.7, fill=True)
    most = _bands(survivors, [step.survivors for step in trace], edges, theme.BLUE)
    survivors.set_ylim(0.7, 2 * max(most, 5))
    if trace.partial:
        entropy.set_title("Hatched: bounds. Blank: unknown.", fontsize=9, loc="left")
    survivors.set(yscale="log", xlabel="step", ylabel="survivors", xlim=(-0.5, edges[-1] + 0.5))
    survivors.yaxis.set_major_formatter("{x:,.0f}")
    survivors.tick_params(axis="y", which="minor", labelleft=False)
    entropy.set_ylabel("entropy (nats)")
    surprise.set_ylabel("surprise (nats)")
    figure.align_ylabels()
    return figure


def _bands(axes: Any, values: list[float], edges: np.ndarray, colour: str) -> float:
    """Hatch the range of each unknown value that has one. Returns the highest finite bound."""
    low, high = np.array([bounds(value) for value in values], float).reshape(-1, 2).T
    bounded = (low < high) & np.isfinite(high)
    if bounded.any():
        low, top = np.where(bounded, low, np.nan), np.where(bounded, high, np.nan)
        style = {"step": "post", "facecolor": "none", "edgecolor": colour, "hatch": "////", "lw": 0}
        axes.fill_between(np.repeat(edges, 2)[1:-1], np.repeat(low, 2), np.repeat(top, 2), **style)
    return float(high[np.isfinite(high)].max(initial=0))


def _peaks(values: np.ndarray) -> list[int]:
    """The highest steps that lie far enough apart for their labels not to meet."""
    chosen: list[int] = []
    for step in np.argsort(-values)[: 10 * _NAMED_PEAKS].tolist():
        if np.isfinite(values[step]) and all(abs(step - c) > len(values) / 10 for c in chosen):
            chosen.append(step)
    return chosen[:_NAMED_PEAKS]
