"""Figures of the studies of a model: cache fidelity, the lens, attention, two models."""

from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from workbench.experiments.fidelity import FLOOR, Fidelity
from workbench.experiments.inside.attention import Attention
from workbench.experiments.inside.lens import Lens
from workbench.experiments.model_comparison import ModelComparison
from workbench.views import theme
from workbench.views.figures import plot_text, themed_figure


def plot_fidelity(fidelity: Fidelity) -> Figure:
    figure, (trade, along) = themed_figure(1, 2, width=10, height=4, sharey=True)
    floor, *rows = fidelity.to_frame().itertuples()
    run = max(len(fidelity.labels) // 24, 1)
    # A policy that never came into play sits at or under the floor, and zero has no logarithm.
    lowest = min((row.kl_mean for row in rows if row.came_into_play), default=1e-6)
    bottom = max(lowest, 1e-12) / 20
    for row, colour, marker in zip(rows, cycle(theme.PALETTE), cycle("osD^vP*"), strict=False):
        name = plot_text(row.policy) + ("" if row.came_into_play else " (not in play)")
        point = row.bytes / 1e6, max(row.kl_mean, bottom)
        trade.plot(*point, marker, color=colour, label=name, markersize=7, clip_on=False)
        trade.vlines(point[0], point[1], max(row.kl_p99, bottom), color=colour, alpha=0.45)
        kl = fidelity.steps(row.policy)["kl"].rolling(run, min_periods=1).mean()
        along.plot(np.maximum(kl, bottom / 10), color=colour, marker=marker, markevery=[-1])
    trade.axvline(floor.bytes / 1e6, color=theme.GREY, linestyle=":", label="exact cache")
    if floor.kl_mean > bottom:
        trade.axhline(floor.kl_mean, color=theme.GREY, linestyle="--", label=FLOOR)
    trade.set(yscale="log", xlim=(0, None), ylim=(bottom, None), xlabel="cache (MB)")
    trade.set_ylabel("KL from the exact cache (nats)")
    title = f"Mean and 99th percentile; floor {floor.kl_mean:.0e}"
    trade.set_title(title, fontsize=10, loc="left")
    along.set_xlabel("position")
    along.set_title(f"Along the text (mean of {run} tokens)", fontsize=10, loc="left")
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def plot_lens(lens: Lens) -> Figure:
    figure, (ranks, probs) = themed_figure(1, 2, width=10, height=3.2, sharex=True)
    for token, marker in zip([lens.token, *lens.rivals], "osD^", strict=False):
        style = {"marker": marker, "markersize": 3, "linewidth": 2 if token == lens.token else 1}
        name = plot_text(repr(lens.trace.label(token)))
        ranks.plot(lens.ranks(token), label=name, clip_on=False, **style)
        probs.plot(lens.probs(token), clip_on=False, **style)
    ranks.set(yscale="log", ylim=(lens.logits.shape[1], 1), xlabel="layer", ylabel="rank")
    probs.set(ylim=(0, 1), xlabel="layer", ylabel="probability")
    probs.locator_params("x", integer=True)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    return figure


def plot_attention(attention: Attention) -> Figure:
    attention.mean()  # Refuses a model without attention.
    figure, (sink, rest) = themed_figure(1, 2, width=10, height=4, sharey=True, width_ratios=[1, 7])
    rows, labels = range(len(attention.layers)), attention.labels
    sink.barh(rows, np.nanmean(attention.sink, axis=1), color=theme.GREY)
    sink.set(xlim=(0, 1), xlabel="sink", ylabel="layer")
    every = -(-len(rows) // 16)
    sink.set_yticks(rows[::every], attention.layers[::every])
    means = np.nanmean(attention.weights, axis=1)
    means[:, 0] = np.nan
    image = rest.imshow(means, aspect="auto", origin="lower", cmap="Oranges", vmin=0)
    rest.grid(False)
    if len(labels) <= 64:
        names = [plot_text(theme.visible(label)) for label in labels]
        rest.set_xticks(range(len(labels)), names, rotation=90, fontsize=8)
    else:
        rest.set_xlabel("position")
    figure.colorbar(image, label="mean weight of the layer's heads")
    return figure


def plot_comparison(comparison: ModelComparison) -> Figure:
    figure, (layers, spread) = themed_figure(1, 2, width=10, height=3.2)
    layers.plot(100 * comparison.layers["error"], marker="o", markersize=3, clip_on=False)
    layers.set(xlabel="layer", ylabel="error of the hidden state (%)", ylim=(0, None))
    layers.locator_params("x", integer=True)
    kl = np.sort(comparison.steps["kl"])[::-1]
    spread.plot(np.linspace(0, 100, len(kl)), kl)
    spread.set(xlabel="predictions, worst first (%)", ylabel="KL from the first model (nats)")
    spread.set_yscale("log" if (kl > 0).any() else "linear")
    return figure
