"""The two tables of an experiment: each setting's metrics, and paired differences between them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, one_of
from workbench.experiments.analysis import statistics
from workbench.experiments.analysis.catalogue import POSITIVE, Metric, Runs
from workbench.experiments.analysis.sweep_run import SweepRun
from workbench.experiments.analysis.tables import (
    Table,
    describe,
    interval,
    level,
    listed,
    number,
    tidy,
)


@dataclass(frozen=True, eq=False)
class Group:
    """The distinct runs that share the `values` of some axes."""

    values: Mapping[str, Any]
    runs: Runs

    @property
    def label(self) -> str:
        return describe(self.values)

    @cached_property
    def succeeded(self) -> Runs:
        return [run for run in self.runs if not run.failed]

    @cached_property
    def draws(self) -> dict[tuple[str, int], SweepRun]:
        """The runs that succeeded, by prompt and seed."""
        return {(run.key.prompt_id, run.seed): run for run in self.succeeded}


def baselines(groups: Sequence[Group], values: Mapping[str, Any]) -> list[Group | None]:
    """For each group, the one that differs from it only in taking these `values`."""
    first = groups[0].values
    fixed = {one_of("axis", axis, first): tidy(value) for axis, value in values.items()}
    if not any(fixed.items() <= group.values.items() for group in groups):
        example = ", ".join(f"{axis}={level(value)}" for axis, value in first.items())
        raise WorkbenchError(f"No setting has {describe(fixed)}. The first one is {example}.")
    by_values = {tuple(group.values.values()): group for group in groups}
    return [by_values.get(tuple({**group.values, **fixed}.values())) for group in groups]


def summary(
    groups: Sequence[Group],
    metrics: Sequence[Metric],
    confidence: float,
    over: str,
    split_prompts: bool = False,
) -> Table:
    """A row for each group, with each metric and its interval.

    `split_prompts` says that the groups are meant to have different prompts.
    """
    import pandas as pd

    _check_unit(over, metrics)
    records, rows, estimates = [], [], []
    for group in groups:
        found = [_estimate(metric, group.succeeded, confidence, over) for metric in metrics]
        failed = len(group.runs) - len(group.succeeded)
        record = {**group.values, "runs": len(group.succeeded), "failed": failed}
        for metric, each in zip(metrics, found, strict=True):
            record[metric.name] = each.value
            if not metric.corpus:
                record |= {f"{metric.name}_low": each.low, f"{metric.name}_high": each.high}
                estimates.append((metric, each))
        records.append(record)
        runs = f"{len(group.succeeded):,}" + (f" of {len(group.runs):,}" if failed else "")
        rows.append([*map(level, group.values.values()), runs, *map(_with_interval, found)])
    notes = _interval_notes(estimates, confidence, over) if estimates else []
    if corpus := [metric.name for metric in metrics if metric.corpus]:
        notes.append(f"For {listed(corpus)} a setting's texts are pooled, so there is no interval.")
        if any(len({run.key.variant_id for run in group.runs}) > 1 for group in groups):
            notes.append("A row of several settings has their mean.")
    if not split_prompts and any(g.draws.keys() != groups[0].draws.keys() for g in groups):
        notes.append("Rows differ in their prompts or seeds; compare() uses only the shared ones.")
    axes = list(groups[0].values)
    header = [*axes, "runs", *(metric.name for metric in metrics)]
    notes += [*metric_notes(groups, metrics), *failure_notes(groups)]
    return Table(pd.DataFrame(records), header, rows, len(axes), notes)


def comparison(
    pairs: Sequence[tuple[Group, Group]], metrics: Sequence[Metric], confidence: float, over: str
) -> Table:
    """A row for each metric and each pair of a group and its baseline, all judged as one family."""
    import pandas as pd

    _check_unit(over, metrics)
    cases = [(metric, *pair) for metric in metrics for pair in pairs]
    paired = [pair_up(*case, over) for case in cases]
    judged = statistics.compare(paired, confidence)
    records, rows = [], []
    for (metric, group, baseline), sides, result in zip(cases, paired, judged, strict=True):
        value, against = (float(side.mean()) if len(side) else math.nan for side in sides[:2])
        found = result.estimate
        names = {"metric": metric.name, "setting": group.label, "baseline": baseline.label}
        records.append(
            names
            | {"value": value, "baseline_value": against, "difference": found.value}
            | {"low": found.low, "high": found.high, f"{over}s": found.units}
            | {"p": result.p, "p_holm": result.p_holm, "verdict": result.verdict}
        )
        p = "<0.001" if result.p_holm < 0.001 else number(result.p_holm)
        figures = [number(value), number(against), _with_interval(found, signed=True), p]
        rows.append([*names.values(), *figures, result.verdict])
    estimates = [(case[0], result.estimate) for case, result in zip(cases, judged, strict=True)]
    notes = [
        f"Paired by {over}; p has Holm's correction over all rows of this table, and "
        "each interval stands alone. Inconclusive does not mean equal.",
        *_interval_notes(estimates, confidence, over, "difference"),
    ]
    needed = math.ceil(1 + math.log2(len(cases) / (1 - confidence)))
    if max(result.estimate.units for result in judged) < needed:
        notes.append(f"No row can be conclusive with fewer than {needed} {over}s.")
    if corpus := [metric.name for metric in metrics if metric.corpus]:
        notes.append(f"Here {listed(corpus)} is taken among one {over}'s texts at a time.")
    groups = list(dict.fromkeys(group for pair in pairs for group in pair))
    notes += [*metric_notes(groups, metrics), *failure_notes(groups)]
    header = ["metric", "setting", "baseline", "value", "against", "difference", "p", "verdict"]
    return Table(pd.DataFrame(records), header, rows, 3, notes, "Comparison")


def frontier(points: np.ndarray) -> np.ndarray:
    """Which of the points, [n, 2] with higher better, no other point dominates."""
    best = np.zeros(len(points), bool)
    leader = (math.nan, -math.inf)
    for index in np.lexsort((-points[:, 1], -points[:, 0])):
        point = tuple(points[index])
        if not np.isnan(point).any() and (point[1] > leader[1] or point == leader):
            best[index], leader = True, point
    return best


def _check_unit(over: str, metrics: Sequence[Metric]) -> None:
    one_of("unit", over, ["prompt", "seed"])
    if over == "seed" and (at_k := [metric.name for metric in metrics if "@" in metric.name]):
        raise WorkbenchError(f"{at_k[0]} is defined for each prompt. Leave out over='seed'.")


def _estimate(metric: Metric, runs: Runs, confidence: float, over: str) -> statistics.Estimate:
    if metric.corpus:
        return statistics.Estimate(metric.value(runs), math.nan, math.nan, 1)
    if metric.logarithmic:
        log = replace(metric, combine=lambda parts: np.log(metric.combine(parts)), bounds=POSITIVE)
        found = _estimate(replace(log, logarithmic=False), runs, confidence, over)
        value, low, high = np.exp([found.value, found.low, found.high]).tolist()
        return replace(found, value=value, low=low, high=high)
    values = metric.per_unit(np.array(list(metric.by_unit(runs, over).values())))
    if np.isnan(values).any():  # Defined for the whole, perhaps, but not with one unit left out.
        return statistics.Estimate(metric.value(runs), math.nan, math.nan, len(values))
    return statistics.estimate(values, confidence, metric.bounds)


def pair_up(metric: Metric, a: Group, b: Group, over: str) -> statistics.Paired:
    """The metric on both sides for each unit, from the prompts and seeds that both completed."""
    shared = a.draws.keys() & b.draws.keys()
    ours, theirs = (
        metric.by_unit([r for r in side.succeeded if (r.key.prompt_id, r.seed) in shared], over)
        for side in (a, b)
    )
    units = [unit for unit in ours if unit in theirs]
    first, second = (np.array([side[unit] for unit in units], ndmin=2) for side in (ours, theirs))
    first, second = first[: len(units)], second[: len(units)]
    tied = np.isclose(first, second, rtol=statistics.ROUNDING, atol=0).all(axis=1)
    second[tied] = first[tied]
    span = metric.bounds[1] - metric.bounds[0]
    return statistics.Paired(metric.per_unit(first), metric.per_unit(second), tied, (-span, span))


def _with_interval(found: statistics.Estimate, signed: bool = False) -> str:
    return f"{number(found.value, signed)} {interval(found.low, found.high)}".strip()


def _interval_notes(
    estimates: Sequence[tuple[Metric, statistics.Estimate]],
    confidence: float,
    over: str,
    what: str = "value",
) -> list[str]:
    units = [found.units for _, found in estimates]
    fewest, most = min(units), max(units)
    if most < 2:
        remedy = " Add prompts, or pass over='seed' to speak of this one only."
        return [f"An interval needs two {over}s with a value.{remedy if over == 'prompt' else ''}"]
    count = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    equal = {metric.name: None for metric, found in estimates if found.all_equal}
    resampled = [found.units for _, found in estimates if found.units > 1 and not found.all_equal]
    kind = "bootstrap intervals" if resampled and not equal else "intervals"
    notes = [f"Brackets are {confidence * 100:g}% {kind} over {count} {over}s."]
    if equal:
        notes.append(
            f"Where every {over} has the same {what} (see {listed(equal)}), they bound how far "
            f"unseen {over}s could move it within the metric's range; with no end to that range "
            "there is no bracket." + " The others are bootstrap intervals." * bool(resampled)
        )
    if rough := {metric.name: None for metric, found in estimates if found.rough}:
        notes.append(
            f"With so few {over}s they run narrow for {listed(rough)}, if values are skewed."
        )
    if over == "seed":
        notes.append("They say nothing about other prompts.")
    return notes


def metric_notes(groups: Sequence[Group], metrics: Sequence[Metric]) -> list[str]:
    """What the metrics have to say about these runs, each thing once."""
    runs = [run for group in groups for run in group.succeeded]
    said = defaultdict(list)
    for metric in metrics:
        said[metric.note(runs)].append(metric.name)
    return [f"For {listed(names)}, {note}" for note, names in said.items() if note]


def failure_notes(groups: Sequence[Group]) -> list[str]:
    """A sentence on the runs that failed, if any did."""
    errors = [run.error for group in groups for run in group.runs if run.failed]
    return (
        [f"Failed runs are left out: {len(errors):,}, the first with {errors[0]}"] if errors else []
    )
