"""One step: the tokens in the running, and the funnel of stages that narrowed them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from workbench.sampling.explanation import Explanation, Fate, Token
from workbench.sampling.partial.candidates import count_of
from workbench.sampling.partial.unknown import bounds
from workbench.traces.step import Step
from workbench.traces.summary import Alternative, Level
from workbench.views import theme
from workbench.views.sampling.sampler import stage_values
from workbench.views.text import excerpt
from workbench.views.theme import Html, number, percent, tag
from workbench.views.traces.steering import mixed_html

ROWS = 9
_CONTEXT = 24  # Tokens shown before a step.


def step_html(step: Step) -> Html:
    """A step after the text that led to it. It needs no user's code, and says what it lacks."""
    source = _source(step)
    figures = {
        f"under the {source}": percent(step.raw_prob),
        "when drawn": percent(step.final_prob),
        "nats of surprise": number(step.surprise),
    }
    if step.recorded:
        figures |= {"rank": number(step.rank), "nats of entropy": number(step.entropy)}
    figures["tokens left"] = number(step.survivors)
    if step.evidence:
        figures["of the mass unseen"] = percent(step.evidence.unseen)
    if step.explainable:
        body = account(step.explanation, step.token, source)
    elif step.recorded:
        body = theme.columns(*recorded_account(step))
    else:
        body = theme.note("Made with record=False, so the stages' work was not kept.")
    forced_by = step.recorded and step.forced_by
    numbered = getattr(step.trace.vocabulary, "has_ids", True)
    facts = [
        f"token {step.token}" if numbered else None,
        f"forced by {forced_by}" if forced_by else step.origin,
    ]
    parts = _lead_up(step), theme.stats(figures), mixed_html(step), body
    return theme.card(f"Step {step.index}", *parts, facts=facts)


def explanation_html(explanation: Explanation) -> Html:
    """A sampler's account of one row of logits."""
    drawn = theme.join(["drew ", theme.token(explanation.label(explanation.token))])
    return theme.card("Explanation", account(explanation, explanation.token), facts=[drawn])


def account(explanation: Explanation, written: int, source: str = "model") -> Html:
    """Candidates beside the funnel, at a step where the text has the token `written`."""
    rows = [as_alternative(fate) for fate in contenders(explanation, written)]
    by_stage = [
        [report.name, _leading(report.leading_before), _leading(report.leading_after)]
        for report in explanation
    ]
    leading = theme.table(["stage", "before", "after"], by_stage)
    table = candidates({"final": rows}, roles(written, explanation.token), source=source)
    caveat = explanation.caveat and theme.muted(explanation.caveat)
    stages = theme.details("Leading tokens at each stage", leading) if by_stage else None
    return theme.join([theme.columns(table, funnel(explanation, source)), caveat, stages])


def recorded_account(step: Step) -> tuple[Html, Html]:
    """The candidates and the funnel that a step keeps even when its sampler cannot run."""
    size = (step.evidence.vocab_size or 1) if step.evidence else len(step.logits)
    rows = [_level(Level(_source(step), size, 0, step.entropy), size)]
    rows += [_level(level, size) for level in step.funnel]
    badges = roles(step.token, step.drawn)
    return candidates({"final": step.alternatives}, badges, source=_source(step)), _funnel(rows)


def contenders(explanation: Explanation, *wanted: int) -> list[Fate]:
    """The drawn token, the `wanted` ones, and the likeliest before or after the chain, by rank."""
    leaders = sorted(
        explanation.fates(ROWS), key=lambda f: -max(bounds(f.raw_prob)[0], bounds(f.final_prob)[0])
    )
    fates = {token: explanation.fate(token) for token in {explanation.token, *wanted} - {None}}
    for fate in leaders:
        if len(fates) < ROWS:
            fates.setdefault(fate.token, fate)
    return sorted(fates.values(), key=lambda fate: (bounds(fate.raw_rank or math.inf), fate.token))


def as_alternative(fate: Fate) -> Alternative:
    """A fate as a row of `candidates`."""
    return Alternative(fate.token, fate.text, fate.raw_prob, fate.final_prob, fate.removed_by)


def roles(written: int, drawn: int | None) -> dict[int, Html]:
    """Badges for the token in the text and, if it is another, the one that is drawn."""
    if drawn is None:
        return {written: theme.badge("in the text")}
    if written == drawn:
        return {drawn: theme.badge("drawn", theme.BLUE)}
    return {written: theme.badge("in the text"), drawn: theme.badge("drawn", theme.RED)}


def candidates(
    samplers: Mapping[str, Sequence[Alternative]],
    badges: Mapping[int, Html],
    chip: Callable[[Alternative], Html] = lambda token: theme.token(token.text),
    title: str = "token",
    source: str = "model",
) -> Html:
    """A row per token: its probability under the model, then its outcome under each sampler."""
    colours = [theme.PURPLE, theme.BLUE][-len(samplers) :]
    rows = []
    for outcomes in zip(*samplers.values(), strict=True):
        token = outcomes[0]
        name = tag("span", chip(token), " ", badges.get(token.id), style="white-space:nowrap")
        raw = theme.meter(token.raw_prob, colour=theme.GREY)
        rows.append([name, raw, *map(_outcome, outcomes, colours)])
    model = tag("span", source, title="The probability before any stage")
    return theme.table([title, model, *samplers], rows, "lr" + "r" * len(samplers), "wb-odds")


def funnel(explanation: Explanation, source: str = "model") -> Html:
    """A row per stage: the tokens that it left, the probability that it cut, the entropy after."""
    raw = explanation.raw
    size = max(raw.vocab_size, 2**16) if bounds(count_of(raw))[1] == math.inf else raw.vocab_size
    rows = [_level(Level(source, count_of(raw), 0, raw.entropy), size)]
    for report in explanation:
        level = Level(report.name, report.survivors, report.mass_removed, report.entropy_after)
        rows.append(_level(level, size, stage_values(report.stage), report.note))
    return _funnel(rows)


def _source(step: Step) -> str:
    """What the logits that the sampler saw came from."""
    return "mix" if step.mixed else "model"


def _funnel(rows: Iterable[Sequence[object]]) -> Html:
    helps = {
        "tokens left": "The bars are on a log scale",
        "mass cut": "The share of the probability reaching this stage that it removed",
        "entropy": "In nats, after this stage",
    }
    headers = [tag("span", name, title=help) for name, help in helps.items()]
    return theme.table(["stage", *headers], rows, "llrr", "wb-funnel")


def _level(level: Level, size: int, values: str = "", note: str = "") -> list[object]:
    remark = tag("div", theme.muted(note)) if note else None
    name = theme.join([level.name, "\xa0", theme.muted(values), remark])
    colour = theme.GREY if level.name in ("model", "mix") else theme.BLUE
    width = math.log1p(bounds(level.survivors)[0]) / math.log1p(size)
    left = theme.meter(width, number(level.survivors), colour)
    cut = percent(level.mass_removed) if level.mass_removed else ""
    return [name, left, cut, f"{level.entropy or 0.0:.2f}"]


def _outcome(token: Alternative, colour: str) -> Html:
    if token.removed_by and not token.final_prob:
        return theme.badge(f"✕ {token.removed_by}", theme.ORANGE, f"Removed by {token.removed_by}")
    return theme.meter(token.final_prob, colour=colour)


def _leading(tokens: Iterable[Token]) -> Html:
    shown = (
        theme.join([theme.token(t.text), "\xa0", theme.muted(percent(t.prob))]) for t in tokens
    )
    return theme.join(shown, " ")


def _lead_up(step: Step) -> Html:
    start = max(step.index - _CONTEXT, 0)
    words = "…" * (start > 0) + excerpt(step.trace, start, step.index)
    return tag("div", theme.muted(tag("bdi", words)), " ", theme.token(step.text, theme.BLUE))
