"""A prefix-cache simulation, and its hit rate against capacity."""

from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure

from workbench.experiments.simulation import Simulation
from workbench.views import theme
from workbench.views.figures import plot_text, themed_figure


def simulation_html(simulation: Simulation) -> str:
    """The headline figures of one replay."""
    unit, capacity = simulation.log.unit, simulation.capacity_tokens
    figures = {
        f"of prompt {unit} served from the cache": theme.percent(simulation.hit_rate),
        "requests": len(simulation.served),
        f"{unit} held at most": simulation.peak_tokens,
        "blocks evicted": simulation.evictions,
    }
    room = "unlimited" if capacity is None else f"room for {capacity:,} {unit}"
    return theme.card(
        "Prefix-cache simulation", theme.stats(figures), facts=[simulation.policy, room]
    )


def plot_curve(simulation: Simulation, curve: pd.DataFrame) -> Figure:
    """A line for each policy. Markers differ because lines often coincide."""
    figure, axes = themed_figure(width=7, height=3.6)
    unit = simulation.log.unit
    for policy, marker in zip(curve.columns, cycle("os^Dv")):
        style = {"color": theme.GREY, "linestyle": "--"} if policy == "belady" else {}
        label = "belady (knows the future)" if policy == "belady" else plot_text(policy)
        axes.plot(100 * curve[policy], marker=marker, fillstyle="none", label=label, **style)
    axes.set(xscale="log", xlabel=f"capacity ({unit})", ylabel="hit rate (%)", ylim=(0, None))
    axes.legend(frameon=False)
    return figure
