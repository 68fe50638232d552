"""Sweep results and their tables as HTML."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

import pandas as pd

from workbench.experiments.analysis.reports import failure_notes, metric_notes
from workbench.experiments.analysis.sweep_run import SweepRun
from workbench.experiments.analysis.tables import Table, level, number
from workbench.experiments.analysis.winner import Winner
from workbench.experiments.sweeps.results import SweepResults
from workbench.views import theme
from workbench.views.rows import shown_rows
from workbench.views.text import ENDINGS
from workbench.views.theme import Html, readable, tag

CSS = theme.stylesheet("views/experiments/sweep.css")
_VERDICTS = {"higher": ("▲", theme.ORANGE), "lower": ("▼", theme.BLUE)}
_CUTS = ("max_tokens", "context_limit")


def results_html(results: SweepResults) -> Html:
    """What was run, the work saved, and each setting's metrics."""
    groups = results.groups()
    metrics = [results.metric(name) for name in results.usual_metrics]
    mark = trouble_marker(results)
    failing = [row for row, group in enumerate(groups) if len(group.succeeded) < len(group.runs)]
    marks = [mark(group.runs) for group in groups]
    chosen = shown_rows(len(groups), failing, (row for row, words in enumerate(marks) if words))
    shown = [groups[row] for row in chosen]
    columns = [_shaded([metric.value(group.succeeded) for group in shown]) for metric in metrics]
    rows = [
        [*(_text(level(value)) for value in group.values.values()), *cells]
        + [theme.muted(marks[row])] * any(marks)
        for row, group, *cells in zip(chosen, shown, *columns, strict=True)
    ]
    header = [*results.axes, *(tag("span", each.name, title=each.help) for each in metrics)]
    header += ["runs"] * any(marks)
    failures, caveats = failure_notes(groups), metric_notes(groups, metrics)
    hidden = f"Showing {len(shown)} of {len(groups):,} settings, any with marked runs first. "
    return theme.card(
        "Sweep",
        theme.stats(_headline(results)),
        theme.note(*failures, kind="error") if failures else None,
        theme.table(header, rows, "l" * len(results.axes) + "r" * len(metrics) + "r" * any(marks)),
        theme.note(" ".join(caveats)) if caveats else None,
        theme.muted(
            hidden * (len(groups) > len(shown)),
            "For intervals use .summary(), and for verdicts .compare().",
        ),
        facts=facts(results),
        css=CSS,
    )


def facts(results: SweepResults) -> list[str]:
    """The model and the limit, for a title line."""
    limit = f"{results.plan.options['max_tokens']:,} tokens"
    ending = f"every run cut at {limit}" if _all_cut(results) else f"up to {limit}"
    return [results.plan.model["name"], ending]


def trouble_marker(results: SweepResults) -> Callable[[Sequence[SweepRun]], str]:
    """Words for some of these runs, as in "1 failed, 2 cut". If all were cut, `facts` says so."""
    cuts = () if _all_cut(results) else _CUTS

    def mark(runs: Sequence[SweepRun]) -> str:
        failed, cut = sum(run.failed for run in runs), sum(r.finish_reason in cuts for r in runs)
        return ", ".join([f"{failed:,} failed"] * bool(failed) + [f"{cut:,} cut"] * bool(cut))

    return mark


def trouble_by_cell(results: SweepResults, pivot: pd.DataFrame) -> list[list[str]]:
    """The marks of each cell of a pivot of these results."""
    axes, mark = (pivot.index.name, pivot.columns.name), trouble_marker(results)
    groups = results.groups([axis for axis in axes if axis])
    runs = {tuple(map(group.values.get, axes)): group.runs for group in groups}
    return [[mark(runs.get((a, b), [])) for b in pivot.columns] for a in pivot.index]


def _all_cut(results: SweepResults) -> bool:
    return all(run.finish_reason == "max_tokens" for _, run in results.rows.values())


def _headline(results: SweepResults) -> dict[str, object]:
    keys = [run.key for _, run in results.rows.values()]
    counts = {
        "runs": len(results),
        "prompts": len({key.prompt_id for key in keys}),
        "settings": len({key.variant_id for key in keys}),
        "seeds": len({key.seed for key in keys}),
    }
    figures: dict[str, object] = {name[:-1] if n == 1 else name: n for name, n in counts.items()}
    if work := results.work:
        if work.resumed:
            figures["from the store"] = work.resumed
        if work.separately:
            saved = f"of {work.separately:,} token positions shared"
            figures |= {saved: f"{work.saved:.0%}", "seconds": work.seconds}
    return figures


def table_html(table: Table) -> Html:
    """A summary or a comparison, with intervals set lighter than their values."""
    rows = [
        [*map(_text, row[: table.labels]), *map(_result, row[table.labels :])] for row in table.rows
    ]
    return theme.card(
        table.title,
        theme.table(table.header, rows, table.alignment),
        tag("div", " ".join(table.notes), cls="wb-muted wb-footnote") if table.notes else None,
        css=CSS,
    )


def winner_html(winner: Winner) -> Html:
    """The best setting, with a warning if its win is not confirmed."""
    figures = {winner.metric: winner.value, "for a pick, on held-out prompts": winner.held_out}
    return theme.card(
        "Best setting",
        theme.stats({"setting": winner.label} | {name: number(x) for name, x in figures.items()}),
        theme.note(winner.verdict, kind="warning" if winner.may_be_luck else "info"),
    )


def heatmap_html(
    results: SweepResults, pivot: pd.DataFrame, action: Callable[[int, int], Mapping[str, Any]]
) -> Html:
    """A pivot as buttons. `action` gives the attributes of the one at a row and column."""
    values = pivot.to_numpy(float)
    shade = _scale(values.ravel().tolist())
    down, across, marks = pivot.index, pivot.columns, trouble_by_cell(results, pivot)

    def cell(row: int, column: int) -> Html:
        value = values[row, column]
        style = f"background-color:{shade(value)}"
        words = marks[row][column]
        mark = (
            tag("small", words, cls="wb-failed" if "failed" in words else None) if words else None
        )
        return tag("td", tag("button", number(value), mark, style=style, **action(row, column)))

    def label(axis: pd.Index, value: object) -> Html:
        return tag("th", _text(level(value)) if axis.name else "")

    title = tag("tr", tag("th"), tag("th", across.name, colspan=len(across), cls="wb-axis"))
    head = tag("tr", tag("th", down.name, cls="wb-axis"), *(label(across, v) for v in across))
    body = (
        tag("tr", label(down, value), *(cell(row, column) for column in range(len(across))))
        for row, value in enumerate(down)
    )
    return tag("div", tag("table", title, head, *body, cls="wb-heatmap"), cls="wb-scroll")


def run_html(run: SweepRun, divergence: tuple[SweepRun, int | None] | None, *more: object) -> Html:
    """A run's text. What it shares with its baseline is faint, up to the word where they part."""
    marks: list[object] = [theme.muted(f"seed {run.seed}")]
    text: list[object] = [readable(run.text)]
    if run.failed:
        marks.append(theme.badge(run.error, theme.RED))
    elif divergence and divergence[1] is not None:
        common = commonprefix([run.text, divergence[0].text])  # noqa: RUF071
        mid_word = run.text[len(common) :][:1].isalnum()
        shared = re.sub(r"[0-9A-Za-z']{1,30}\Z", "", common) if mid_word else common
        fork = tag("span", cls="wb-parting", title=f"The baseline: {divergence[0].text:.400}")
        text = [theme.muted(readable(shared)), fork, readable(run.text[len(shared) :])]
        marks.append(theme.badge(f"parts at step {divergence[1]}", theme.ORANGE))
    elif divergence and divergence[0].key != run.key:
        marks.append(theme.badge("same as the baseline"))
    if run.finish_reason in ENDINGS:
        marks.append(theme.muted(ENDINGS[run.finish_reason]))
    head = theme.row(*marks, *more)
    return tag("div", head, tag("div", *text, cls="wb-prose", dir="auto"), cls="wb-run")


def answer_badge(results: SweepResults, run: SweepRun) -> Html | None:
    """A run's final answer and whether it is right, if its prompt has a right answer."""
    scoring = results.scoring
    if run.key not in scoring.correct:
        return None
    answer, expected = scoring.final_answers[run.key], scoring.right_answers[run.key.prompt_id][0]
    if scoring.correct[run.key]:
        return theme.badge(f"✓ {answer:.40}", theme.GREEN)
    said = "no final answer" if answer is None else f"✗ {answer:.40}"
    return theme.badge(f"{said}, expected {expected:.40}", theme.RED)


def _text(text: str) -> Html:
    return tag("bdi", theme.printable(text))


def _result(cell: str) -> Html:
    if cell in _VERDICTS:
        arrow, colour = _VERDICTS[cell]
        return theme.badge(f"{arrow} {cell}", colour)
    if cell == "inconclusive":
        return theme.muted(cell)
    value, bracket, rest = cell.partition(" [")
    return theme.join([value, tag("span", bracket + rest, cls="wb-muted wb-interval")])


def _scale(values: list[float]) -> Callable[[float], str]:
    """Shades from the least value to the greatest, by ratio if they are more than tenfold apart."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    warp = math.log if max(finite) > 10 * min(finite) > 0 else float
    low, span = warp(min(finite)), warp(max(finite)) - warp(min(finite))
    return lambda value: theme.heat((warp(value) - low) / span if span else 0, theme.BLUE)


def _shaded(values: list[float]) -> list[Html]:
    shade = _scale(values)
    return [theme.cell(number(value), shade(value)) for value in values]
