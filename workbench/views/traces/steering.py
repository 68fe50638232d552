"""What steering did to a trace: the contexts behind a step's logits, and text taken back."""

from workbench.traces.step import Step
from workbench.traces.trace import Trace
from workbench.views import theme
from workbench.views.theme import Html, tag

_ATTEMPTS = 3  # Shown in the running text, at one step.
_STRUCK = f"color:{theme.RED};font-size:90%;margin:0 1px"


def steering_facts(trace: Trace) -> list[str]:
    """The steering options, in words."""
    meta, facts = trace.meta, []
    if meta.get("guidance_scale") not in (None, 1):
        facts.append(f"guidance {meta['guidance_scale']:g}")
    if amateur := meta.get("amateur"):
        name = amateur.rpartition(" (")[0].rpartition("/")[2]
        facts.append(f"contrast {meta['contrast']:g} with {name}")
    if mix := meta.get("mix"):
        facts.append(f"mix {mix}")
    if ban := meta.get("ban"):
        facts.append(f"{len(ban):,} banned, {len(trace.taken_back):,} taken back")
    return facts


def steering_note(trace: Trace) -> Html | None:
    """A reminder that the figures are not the model's own."""
    if not (steered := sum(bool(step.mixed) for step in trace)):
        return None
    where = "All steps are" if steered == len(trace) else f"{steered:,} of the steps are"
    return theme.muted(
        f"{where} steered: their surprise and rivals are those of the mix that the sampler saw. "
        "trace[i] shows the model's own."
    )


def struck(step: Step) -> Html:
    """The text that was taken back before this step's token was written."""
    shown = [
        tag("s", theme.one_line(each.text), style=_STRUCK, title=f"banned: {each.phrase}")
        for each in step.taken_back[:_ATTEMPTS]
    ]
    if (more := len(step.taken_back) - _ATTEMPTS) > 0:
        shown.append(tag("sup", f"+{more:,}", style=_STRUCK, title="more that were taken back"))
    return theme.join(shown)


def mixed_html(step: Step) -> Html | None:
    """A row per token: its probability in each context, and in the mix."""
    if not step.mixed:
        return None
    names = list(step.mixed[0].probs)
    colours = [theme.GREY, *[theme.PURPLE] * (len(names) - 2), theme.BLUE]
    rows = [
        [
            theme.token(token.text, theme.BLUE if token.id == step.token else None),
            *(theme.meter(p, colour=c) for p, c in zip(token.probs.values(), colours, strict=True)),
        ]
        for token in step.mixed
    ]
    table = theme.table(["token", *names], rows, "l" + "r" * len(names), "wb-odds")
    attempts = theme.join((theme.token(each.text, theme.RED) for each in step.taken_back[:24]), " ")
    taken_back = tag("div", theme.muted("Taken back from here: "), attempts) if attempts else None
    return theme.section("Before the sampler", table, taken_back)
