"""Two models side by side: the figures, the error by layer, and the text where they differ."""

import numpy as np
import pandas as pd

from workbench.experiments.model_comparison import ModelComparison
from workbench.views import theme
from workbench.views.shading import CSS, shaded_text
from workbench.views.theme import Html, muted, tag

_TEXTS = 5  # Those with the highest mean KL are shown.
_HEADERS = ["measure", "value", "95% interval over texts"]
_MEASURES = {
    "kl_mean": ("mean KL (nats)", theme.number),
    "flips": ("top token flips", theme.percent),
    "sampler_change": ("moved after sampler", theme.percent),
    "reference_perplexity": ("perplexity of the first", theme.number),
    "perplexity": ("perplexity of the second", theme.number),
    "perplexity_ratio": ("change in perplexity", lambda ratio: f"{ratio - 1:+.1%}"),
}


def comparison_html(comparison: ModelComparison) -> Html:
    steps, worst = comparison.steps, comparison.texts.nlargest(_TEXTS, "kl_mean")
    finite = steps["kl"][np.isfinite(steps["kl"])]
    full = max(finite.quantile(0.99) if len(finite) else 0, 1e-3)
    texts = [
        _text(comparison, number, steps[steps["text"] == number], full) for number in worst["text"]
    ]
    some = len(worst) < len(comparison.texts)
    flip = tag("span", "the top token flips", cls="wb-flip")
    return theme.card(
        "Two models",
        theme.note(comparison.verdict),
        theme.columns(theme.table(_HEADERS, _rows(comparison), "lrr"), _layers(comparison)),
        theme.section(
            f"The {len(worst)} texts that differ most" if some else "Where they differ", *texts
        ),
        theme.legend({}, theme.ramp("KL 0", f"{full:.2g}+ nats"), flip),
        muted(_footnote(comparison)),
        facts=[" → ".join(comparison.names), _extent(comparison)],
        css=CSS,
    )


def comparison_text(comparison: ModelComparison) -> str:
    """For a terminal."""
    lines = [f"{' -> '.join(comparison.names)}: {_extent(comparison)}", ""]
    lines += [f"{a:<26}{b:>10}  {c}".rstrip() for a, b, c in [_HEADERS, *_rows(comparison)]]
    lines += ["", comparison.verdict]
    if comparison.begins_at is not None:
        worst = comparison.layers.nlargest(3, "growth").itertuples()
        added = (f"layer {row.layer} {row.growth:+.2%}" for row in worst if row.growth > 0)
        last = comparison.layers["error"].iloc[-1]
        lines.append(f"Hidden state error: {', '.join(added)}; {last:.2%} after the last.")
    return "\n".join(map(theme.printable, [*lines, _footnote(comparison)]))


def _extent(comparison: ModelComparison) -> str:
    count = len(comparison.openings)
    return f"{len(comparison.steps):,} predictions in {count:,} text{'s' * (count > 1)}"


def _footnote(comparison: ModelComparison) -> str:
    rough = " ~ marks a rough interval: add texts." * bool(comparison.summary()["rough"].any())
    return f"KL is from the first model. The sampler is {comparison.sampler!r}.{rough}"


def _rows(comparison: ModelComparison) -> list[list[str]]:
    rows = []
    for measure, value, low, high, rough in comparison.summary().itertuples():
        name, worded = _MEASURES[measure]
        interval = "–" if np.isnan(low + high) else f"{'~ ' * rough}{worded(low)} to {worded(high)}"
        rows.append([name, worded(value), interval])
    return rows


def _layers(comparison: ModelComparison) -> Html | None:
    if comparison.begins_at is None:
        return None
    errors, worst = comparison.layers["error"], comparison.worst_layer
    bars = []
    for layer, error in enumerate(errors):
        colour = theme.ORANGE if layer == worst else theme.BLUE
        style = f"height:{error / errors.max():.1%};background-color:{colour}"
        bars.append(tag("span", style=style, title=f"layer {layer}: {error:.3%}"))
    key = theme.legend({f"layer {worst} adds the most": theme.ORANGE})
    ends = tag("div", muted("layer 0"), key, muted(len(errors) - 1), cls="wb-ends")
    title = f"Error of the hidden state, up to {100 * errors.max():.3g}%"
    return theme.section(title, tag("div", *bars, cls="wb-errors"), ends)


def _text(comparison: ModelComparison, number: int, steps: pd.DataFrame, full: float) -> Html:
    kl, flips = np.append(0, steps["kl"]), np.append(False, steps["flip"])
    probs = np.exp(-steps[["reference_surprise", "surprise"]].to_numpy())

    def describe(position: int) -> tuple[str, str | None]:
        title = f"text {number}, position {position}"
        if position:
            change = " → ".join(map(theme.percent, probs[position - 1]))
            title += f": KL {kl[position]:.2g}; this token {change}"
        return title, "wb-flip" if flips[position] else None

    return shaded_text([comparison.openings[number], *steps["token"]], kl / full, describe)
