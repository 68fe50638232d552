"""The lens: each layer's leading tokens, and how the written token and its rivals stand there."""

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
    label, tokens = lens.trace.log.label, [lens.token, *lens.rivals[:rivals]]
    written, last = theme.token(label(lens.token), theme.BLUE), len(lens.logits) - 1
    if lens.decided_at is None:
        verdict = [written, f" was written, though the last layer ranks it {lens.ranks()[-1]:,}."]
    else:
        verdict = [written, " leads from ", tag("b", f"layer {lens.decided_at}"), " to the end."]
    leaders = [
        theme.join([_leader(lens, layer, token) for token in row], " ")
        for layer, row in enumerate(lens.top(_LEADERS).tolist())
    ]
    standings = [
        [
            _standing(rank, prob, colour)
            for rank, prob in zip(lens.ranks(token), lens.probs(token), strict=True)
        ]
        for token, colour in zip(tokens, theme.PALETTE, strict=False)
    ]
    names = [
        theme.token(label(t), colour) for t, colour in zip(tokens, theme.PALETTE, strict=False)
    ]
    rows = list(zip(range(last + 1), leaders, *standings, strict=True))[::-1]
    table = theme.table(["layer", "leading tokens", *names], rows, "rl" + "r" * len(tokens))
    key = muted(" Ranks and probabilities are from before the sampler.")
    warning = theme.note(lens.warning, kind="warning") if lens.warning else None
    return [tag("div", *verdict, key), warning, tag("div", table, cls="wb-lens")]


def _standing(rank: int, prob: float, colour: str) -> Html:
    share = theme.percent(prob) if prob >= _SHOWN_FROM else "\u00a0"
    return theme.meter(prob, theme.join([muted(f"#{rank:,}"), share], " "), colour)


def _leader(lens: Lens, layer: int, token: int) -> Html:
    colour = dict(zip([lens.token, *lens.rivals], theme.PALETTE, strict=False)).get(token)
    share = theme.percent(lens.probs(token)[layer])
    return theme.join([theme.token(lens.trace.log.label(token), colour), muted(share)], " ")
