"""The lens: each layer's leading tokens, and how the written token and its rivals stand there."""

from itertools import repeat

from workbench.experiments.inside.lens import Lens
from workbench.views import theme
from workbench.views.shading import CSS
from workbench.views.theme import Html, muted, tag

_LEADERS = 3
_SHOWN_FROM = 0.001  # Below this probability, the rank says more.


def lens_html(lens: Lens) -> Html:
    facts = [lens.trace.meta.get("model"), f"step {lens.step:,}", lens.trace.meta.get("policy")]
    return theme.card("Lens", *lens_parts(lens), facts=facts, css=CSS)


def lens_parts(lens: Lens, rivals: int | None = None) -> list[Html | None]:
    """The verdict and the table, whose first row is the model's output."""
    label, tokens = lens.trace.label, [lens.token, *lens.rivals[:rivals]]
    written, last = theme.token(label(lens.token), theme.BLUE), len(lens.logits) - 1
    if lens.decided_at is None:
        verdict = [written, f" was written, though the last layer ranks it {lens.ranks()[-1]:,}."]
    else:
        verdict = [written, " leads from ", tag("b", f"layer {lens.decided_at}"), " to the end."]
    colours = dict(zip([lens.token, *lens.rivals], theme.PALETTE, strict=False))

    def leader(layer: int, token: int) -> Html:
        share = muted(theme.percent(lens.probs(token)[layer]))
        return theme.join([theme.token(label(token), colours.get(token)), share], " ")

    leaders = [
        theme.join([leader(layer, token) for token in row], " ")
        for layer, row in enumerate(lens.top(_LEADERS).tolist())
    ]
    standings = [map(_standing, lens.ranks(t), lens.probs(t), repeat(colours[t])) for t in tokens]
    names = [theme.token(label(token), colours[token]) for token in tokens]
    rows = list(zip(range(last + 1), leaders, *standings, strict=True))[::-1]
    table = theme.table(
        ["layer", "leading tokens", *names], rows, "rl" + "r" * len(tokens), "wb-lens"
    )
    key = muted(" Ranks and probabilities are from before the sampler.")
    warning = theme.warning(lens.warning) if lens.warning else None
    return [tag("div", *verdict, key), warning, table]


def _standing(rank: int, prob: float, colour: str) -> Html:
    share = theme.percent(prob) if prob >= _SHOWN_FROM else "\u00a0"
    return theme.meter(prob, theme.join([muted(f"#{rank:,}"), share], " "), colour)
