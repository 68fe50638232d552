"""The setting that does best on a metric, and whether that could be luck."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.display import Shown
from workbench.errors import WorkbenchError
from workbench.experiments.analysis.catalogue import Metric
from workbench.experiments.analysis.reports import Group, pair_up
from workbench.experiments.analysis.statistics import compare
from workbench.experiments.analysis.tables import listed, number
from workbench.sampling.sampler import Sampler


@dataclass(frozen=True, repr=False)
class Winner(Shown):
    """What `results.best` returns.

    `value` flatters the winner, which was picked for it. `held_out` is what picking on one half of
    the prompts gives on the other half, both ways round. `rivals` are the settings that the win
    was not confirmed against.
    """

    sampler: Sampler
    settings: dict[str, Any]  # Its place on the axes, for `results.where`.
    label: str
    metric: str
    value: float
    held_out: float
    rivals: tuple[str, ...]

    @property
    def may_be_luck(self) -> bool:
        return bool(self.rivals)

    @property
    def verdict(self) -> str:
        if not self.rivals:
            return "It also beats every other setting on prompts that did not pick it."
        more = [f"{len(self.rivals) - 3:,} more"] * (len(self.rivals) > 3)
        return (
            "The win may be luck: prompts that did not pick it do not confirm it against "
            f"{listed([*self.rivals[:3], *more])}."
        )

    def __repr__(self) -> str:
        return (
            f"{self.label} has the best {self.metric}, {number(self.value)}; on held-out prompts "
            f"a pick gets {number(self.held_out)}. {self.verdict}"
        )


def pick(
    groups: Sequence[Group],
    samplers: Mapping[str, Sampler],
    metric: Metric,
    lower: bool,
    confidence: float,
) -> Winner:
    """The best of the groups. `samplers` are by variant id."""

    def leader(among: Sequence[Group]) -> int | None:
        values = {index: metric.value(group.succeeded) for index, group in enumerate(among)}
        defined = [index for index, value in values.items() if not math.isnan(value)]
        return (min if lower else max)(defined, key=values.__getitem__, default=None)

    if len(groups) < 2 or (best := leader(groups)) is None:
        raise WorkbenchError(f"A winner needs two settings, and a value of {metric.name}.")
    # Ids are hashes, so this split has nothing to do with the order or the results.
    ids = sorted({run.key.prompt_id for group in groups for run in group.runs})
    first, second = (
        [Group(g.values, [run for run in g.runs if run.key.prompt_id in half]) for g in groups]
        for half in (set(ids[::2]), set(ids[1::2]))
    )
    held_out = [
        math.nan if (at := leader(picking)) is None else metric.value(judging[at].succeeded)
        for picking, judging in ((first, second), (second, first))
    ]

    def beats(other: Group) -> bool:
        # It must beat all of them, which needs no correction for their number.
        (test,) = compare([pair_up(metric, second[best], other, "prompt")], confidence)
        return test.verdict == ("lower" if lower else "higher")

    picked = leader(first) == best
    rivals = [g for g in second if g is not second[best] and not (picked and beats(g))]
    rivals.sort(key=lambda g: metric.value(g.succeeded), reverse=not lower)
    won, labels = groups[best], tuple(group.label for group in rivals)
    figures = metric.value(won.succeeded), sum(held_out) / 2
    sampler = samplers[won.runs[0].key.variant_id]
    return Winner(sampler, dict(won.values), won.label, metric.name, *figures, labels)
