"""A loop's diagnosis, and the remedies tried for it."""

import numpy as np

from workbench.experiments.loops.diagnosis import LoopDiagnosis
from workbench.experiments.loops.remedies import UNCHANGED, Remedies
from workbench.views import theme
from workbench.views.text import excerpt
from workbench.views.theme import BLUE, GREEN, GREY, ORANGE, Html, percent

_TURNS = 8
_LEAD_IN = 24  # Tokens shown before the loop.


def diagnosis_html(diagnosis: LoopDiagnosis) -> Html:
    """The loop in its text, the reasons, and the chance of escape by turn and by stage."""
    if diagnosis.start is None or diagnosis.period is None:
        return theme.card(
            "No loop", theme.muted("The trace does not end in a phrase said three times in a row.")
        )
    figures = {
        "starts at step": diagnosis.start,
        "tokens a turn": diagnosis.period,
        "whole turns": len(diagnosis.turns),
        "chance to escape the last": percent(diagnosis.turns[-1].escape),
    }
    card = theme.card(
        "Loop",
        theme.stats(figures),
        _text(diagnosis, diagnosis.start, diagnosis.period),
        *(theme.note(reason.text) for reason in diagnosis.reasons),
        theme.columns(_turns(diagnosis), _stages(diagnosis)),
        facts=[diagnosis.trace.meta.get("model")],
    )
    return theme.join([card, diagnosis.remedies and remedies_html(diagnosis.remedies)])


def remedies_html(remedies: Remedies) -> Html:
    """The ranking."""
    worst = float(np.nanmax([remedy.distortion for remedy in remedies])) or 1.0
    rows = []
    for remedy in remedies:
        name = theme.tag("span", remedy.name, cls=None if remedy.name == UNCHANGED else "wb-mono")
        won = remedy is remedies.winner and remedies.helped
        badges = [
            theme.badge("winner", GREEN) if won else None,
            theme.badge(f"{remedy.failed} failed", theme.RED) if remedy.failed else None,
        ]
        rows.append(
            [
                theme.join([name, *badges], " "),
                theme.bar(remedy.loop_rate, colour=ORANGE),
                theme.bar(remedy.distortion / worst, theme.number(remedy.distortion), BLUE),
                percent(remedy.repetition),
                remedy.length,
                f"{remedy.distinct} of {remedy.runs}",
            ]
        )
    headers = ["change", "runs that loop", "distortion, nats", "repeated 4-grams", "tokens"]
    return theme.card(
        "Remedies",
        None if remedies.helped else theme.note("None loops less than the unchanged sampler."),
        theme.table([*headers, "distinct texts"], rows, "lllrrr"),
        theme.muted(
            "Ranked by loop rate, then by distortion, KL(final ‖ raw) per token. "
            "A loop that varies a little shows only in the repeated 4-grams."
        ),
    )


def _text(diagnosis: LoopDiagnosis, start: int, period: int) -> Html:
    trace = diagnosis.trace
    first = max(start - _LEAD_IN, 0)
    style = f"background-color:{theme.tint(ORANGE, 0.3)};border-radius:3px"
    return theme.tag(
        "div",
        theme.muted("…" if first else None, excerpt(trace, first, start)),
        theme.tag("bdi", excerpt(trace, start, start + period), style=style),
        " ",
        theme.badge(f"× {len(diagnosis.turns)}", ORANGE),
        cls="wb-prose",
    )


def _turns(diagnosis: LoopDiagnosis) -> Html:
    count = len(diagnosis.turns)
    early = range(min(count, _TURNS // 2))
    shown = {*early, *np.linspace(early[-1], count - 1, _TURNS // 2 + 1).round().astype(int)}
    rows = [
        [number, turn.step, theme.bar(turn.raw_escape, colour=GREY), theme.bar(turn.escape)]
        for number, turn in enumerate(diagnosis.turns, 1)
        if number - 1 in shown
    ]
    table = theme.table(["turn", "step", "model alone", "with the sampler"], rows)
    return theme.section("Chance of escape at each turn", table)


def _stages(diagnosis: LoopDiagnosis) -> Html:
    if not diagnosis.trace[diagnosis.turns[-1].step].explainable:
        return theme.muted("Stage by stage needs the trace's logits and the code of its stages.")
    chances = [("model", diagnosis.turns[-1].raw_escape), *diagnosis.stages]
    rows = [
        [name, theme.bar(chance, colour=BLUE if index else GREY)]
        for index, (name, chance) in enumerate(chances)
    ]
    way = diagnosis.way_out
    return theme.section(
        "The last turn, stage by stage",
        theme.table(["after", "chance of escape"], rows),
        way and theme.tag("p", theme.muted(f"Best way out, at step {way.step}: {way.fate}")),
    )
