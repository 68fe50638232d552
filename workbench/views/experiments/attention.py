"""Attention on the text, with the sink's share set apart, and a map of the heads."""

from collections.abc import Callable

import numpy as np

from workbench.experiments.inside.attention import Attention
from workbench.views import theme
from workbench.views.shading import CSS, shaded_text
from workbench.views.theme import Html, muted, tag

HeadControl = Callable[[str, int, int], Html]  # From a tooltip, a layer and a head.
_NAMED = 5  # Positions that are listed with their weights.


def attention_html(attention: Attention) -> Html:
    meta = attention.trace.meta
    facts = [meta.get("model"), f"step {attention.step:,}", meta.get("policy")]
    return theme.card("Attention", *attention_parts(attention), facts=facts, css=CSS)


def attention_parts(attention: Attention, cell: HeadControl | None = None) -> list[Html | None]:
    """The selected heads' weights on the text, and all the heads. `cell` fills a head's box."""
    if not attention.layers:
        return [theme.note("This model has no attention: all its layers are recurrent.")]
    chosen, labels = attention.heads(*attention.selection), attention.labels
    weights, seen = attention.mean(*attention.selection), attention.visible[chosen].mean(axis=0)
    rest = np.append(0, weights[1:])
    top = float(rest.max()) or 1.0

    def describe(position: int) -> tuple[str, str | None]:
        title = f"position {position}: {theme.percent(weights[position])}"
        if seen[position] < 1:
            title += f"; evicted or outside the window in {1 - seen[position]:.0%} of these heads"
        return title, "wb-unseen" if not seen[position] else None if position else "wb-outlined"

    learned = float(attention.learned_sink[chosen].mean())
    shares = [_share(tag("span", "first token", cls="wb-token wb-outlined"), weights[0])]
    shares += [_share("learned sink", learned)] if learned else []
    strongest = [at for at in np.argsort(-rest, kind="stable")[:_NAMED] if rest[at]]
    shares += [
        _share(theme.token(labels[at], title=f"position {at}"), rest[at]) for at in strongest
    ]
    keys = [theme.ramp("0", f"{theme.percent(top)}, leaving the sink out")]
    keys += [] if seen.all() else [tag("span", "evicted or outside the window", cls="wb-unseen")]
    written = theme.token(attention.trace[attention.step].text, theme.BLUE)
    without = sorted(set(range(attention.layer_count)) - set(attention.layers))
    return [
        theme.warning(attention.warning) if attention.warning else None,
        theme.row(tag("span", tag("b", _selected(attention)), " before ", written), *shares),
        shaded_text(labels, rest / top, describe),
        theme.legend({}, *keys),
        theme.section("Each head's share beyond the sink", _head_map(attention, chosen, cell)),
        muted(f"Layers with no attention: {', '.join(map(str, without))}.") if without else None,
    ]


def _share(name: object, weight: float) -> Html:
    return tag("span", name, " ", theme.percent(weight))


def _selected(attention: Attention) -> str:
    layer, head = attention.selection
    if layer is None:
        return "Mean of all heads" if head is None else f"Mean of head {head} in all layers"
    return f"Mean of layer {layer}" if head is None else f"Layer {layer}, head {head}"


def _head_map(attention: Attention, chosen: np.ndarray, cell: HeadControl | None) -> Html:
    beyond, labels = 1 - attention.sink, attention.labels
    peaks = attention.weights[:, :, 1:].argmax(axis=2) + 1 if labels[1:] else None

    def box(index: int, head: int) -> Html:
        layer, share = attention.layers[index], float(beyond[index, head])
        if np.isnan(share):
            return tag("td")
        title = f"layer {layer}, head {head}: {theme.percent(max(share, 0))} beyond the sink"
        if peaks is not None:
            title += f", most on {labels[peaks[index, head]]!r} at {peaks[index, head]}"
        marked = (
            "wb-outlined" if chosen[index, head] and attention.selection != (None, None) else None
        )
        style = f"background-color:{theme.heat(share, theme.PURPLE)}"
        return tag("td", cell and cell(title, layer, head), cls=marked, style=style, title=title)

    count, heads = chosen.shape
    every = -(-count // 32)
    numbers = (tag("td", None if n % every else layer) for n, layer in enumerate(attention.layers))
    rows = (
        tag("tr", tag("td", head or "head 0"), *(box(index, head) for index in range(count)))
        for head in range(heads)
    )
    top = tag("tr", tag("td", "layer"), *numbers)
    return tag("table", top, *rows, cls="wb-heads", style=f"max-width:{46 + 36 * count}px")
