"""The runs of a sweep, and the questions that can be asked of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.atomic import PathLike
from workbench.display import Shown, show
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.experiments import metrics
from workbench.experiments.analysis import answers, reports
from workbench.experiments.analysis.catalogue import BUILT_IN, Metric
from workbench.experiments.analysis.reports import Group
from workbench.experiments.analysis.scoring import FINAL_ANSWER, Scoring, score_of
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.analysis.tables import Table, frame_to_csv, tidy
from workbench.experiments.analysis.winner import Winner, pick
from workbench.experiments.sweeps.plan import Plan, Variant, is_reserved
from workbench.experiments.sweeps.rerun import reopen
from workbench.experiments.sweeps.scheduling import Work
from workbench.experiments.sweeps.store import save_scores
from workbench.generation.remote import Remote
from workbench.models.model import Model
from workbench.sampling.sampler import Sampler
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Names = str | Sequence[str]
Baseline = Mapping[str, Any] | Sampler | str | None


class LabelledRun(NamedTuple):
    variant: Variant
    run: SweepRun


@dataclass(frozen=True, eq=False, repr=False)
class SweepResults(Shown):
    """What `wb.sweep` and `wb.load_sweep` return. `where` and `score` give new results.

    A prompt, sampler or seed that was given twice has two rows, but statistics count it once.
    """

    plan: Plan
    rows: Mapping[int, LabelledRun]
    scoring: Scoring
    model: Model | Remote | None = None
    work: Work | None = None
    store: Path | None = None
    # With several models: for each row, the results of its model alone, and its row there.
    sources: Sequence[tuple["SweepResults", int]] = ()

    @classmethod
    def of(
        cls,
        plan: Plan,
        rows: Sequence[LabelledRun],
        stored: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> "SweepResults":
        """Results with these rows, in this order, and the scores that a store had."""
        scoring = Scoring([run for _, run in rows], stored or {}, frozenset(stored or ()))
        return cls(plan, dict(enumerate(rows)), scoring, **more)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def axes(self) -> dict[str, list[Any]]:
        """The values of each setting that differs between these runs, or the samplers' names."""
        variants = dict.fromkeys(row.variant for row in self.rows.values())
        levels = {
            a: list(dict.fromkeys(self.plan.values[v][a] for v in variants)) for a in self.plan.axes
        }
        names = {(v.model, v.name, v.policy_name) for v in variants if v.name}
        shown = ("model", "sampler", "cache_policy") if len(names) == len(variants) else levels
        return {a: values for a, values in levels.items() if len(values) > 1 and a in shown}

    @cached_property
    def prompt_axes(self) -> dict[str, list[Any]]:
        """The values of each of the prompts' own columns that differs between these runs."""
        rows = {row.run.key.prompt_id: row for row in self.rows.values()}.values()
        levels = {a: {self._value(row, a): None for row in rows} for a in self.plan.prompt_axes}
        return {axis: list(values) for axis, values in levels.items() if len(values) > 1}

    def to_frame(self) -> "pd.DataFrame":
        """A row per run. A setting that is off is None, and a failed run's metrics are NaN."""
        import pandas as pd

        runs = [run for _, run in self.rows.values()]
        columns: dict[str, Any] = {
            "prompt": [run.prompt for run in runs],
            "prompt_index": [self.plan.prompt_index[run.key.prompt_id] for run in runs],
            "seed": [run.seed for run in runs],
        }
        for axis in [*self.plan.prompt_axes, *self.plan.axes]:
            values = [self._value(row, axis) for row in self.rows.values()]
            columns[axis] = np.array(values, object) if None in values else values
        columns |= {
            "text": [run.text for run in runs],
            "answer": [run.answer for run in runs],
            "tokens": [list(run.tokens) for run in runs],
            "finish_reason": [run.finish_reason for run in runs],
            "error": [run.error for run in runs],
        }
        if right := self.scoring.right_answers:
            forms = [" or ".join(right.get(run.key.prompt_id, ())) or None for run in runs]
            finals = [self.scoring.final_answers.get(run.key) for run in runs]
            columns |= {"expected": forms, "final_answer": finals}
        for metric in map(self.metric, self.usual_metrics):
            columns[metric.name] = metric.of_each(runs)
        return pd.DataFrame(columns, index=pd.Index(self.rows, name="row"))

    def to_csv(self, path: PathLike | None = None) -> str:
        """`to_frame()` as CSV that is safe to open in a spreadsheet, also written to `path`."""
        return frame_to_csv(self.to_frame().reset_index(), path)

    def trace(self, row: int) -> Trace:
        """The run at this index of `to_frame()`, generated again in full and checked against it."""
        if whole_number("row, an index of to_frame(),", row) not in self.rows:
            raise WorkbenchError(f"These results have no row {row}. Use an index of to_frame().")
        source, row = self._source(row)
        if source.model is None:
            raise WorkbenchError("Reopening a run needs its model: wb.load_sweep(store, model).")
        return reopen(source.model, source.plan, *source.rows[row])

    def model_of(self, row: int) -> Model | Remote | None:
        """The model that made this row, if it is loaded."""
        return self._source(row)[0].model

    def where(self, **values: Any) -> "SweepResults":
        """Only the runs with these values. A list means any of them.

        A name is a setting, a column of the prompts, `seed`, `prompt_index` or `final_answer`.
        """
        rows = dict(self.rows)
        for name, wanted in values.items():
            axis = self._axis(name, "seed", "prompt_index", "final_answer")
            many = isinstance(wanted, list | tuple | set | range | np.ndarray)
            allowed = [tidy(value) for value in (wanted if many else [wanted])]
            if axis == "final_answer":
                allowed = [None if each is None else answers.canonical(each) for each in allowed]
            found = {index: self._value(row, axis) for index, row in rows.items()}
            rows = {index: rows[index] for index, value in found.items() if value in allowed}
            if not rows:
                known = ", ".join(map(repr, dict.fromkeys(found.values())))
                raise WorkbenchError(f"No run has {name}={wanted!r}. Choose from {known:.200}.")
        return replace(self, rows=rows)

    def score(self, **scorers: Callable[[SweepRun], float | bool | None]) -> "SweepResults":
        """Add metrics of your own, each a function from a run to a number, a bool or None.

        results.score(correct=lambda run: "Paris" in run.answer).summary(["correct", "pass@4"])
        """
        results = self
        for name, scorer in scorers.items():
            taken = name in self.plan.axes or name in self.plan.prompt_axes or is_reserved(name)
            if taken or not callable(scorer):
                raise WorkbenchError(
                    f"Cannot score {name}={scorer!r}. Give a function, under a name that is not "
                    "already a column or a metric."
                )
            values = {key: score_of(name, scorer, run) for key, run in self._succeeded.items()}
            results = results._with(name, values)
        return results

    def read_answers(self, read: Callable[[str], object]) -> "SweepResults":
        """Find final answers with your own function, from a reply to its answer or None."""
        found: dict[RunKey, str | None] = {}
        for key, run in self._succeeded.items():
            if not isinstance(answer := read(run.answer), str | Real | None):
                raise WorkbenchError(f"An answer is text, a number or None, not {answer!r:.60}.")
            found[key] = None if answer is None else answers.canonical(answer) or None
        return self._with(FINAL_ANSWER, found)

    def metric(self, name: str) -> Metric:
        """The built-in metric or scorer of this name."""
        found = self.scoring.metric(str(name))
        longest = self.plan.options["max_tokens"]
        return replace(found, bounds=(0, longest)) if name == "length" else found

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys([*self.scoring.names, *BUILT_IN, "cache_bytes"]))

    @property
    def usual_metrics(self) -> list[str]:
        """The columns of `to_frame()`, and a summary's default."""
        return [*self.scoring.names, *(name for name, each in BUILT_IN.items() if not each.corpus)]

    def groups(self, by: Names | None = None) -> list[Group]:
        """The distinct runs at each combination of the axes in `by`; all settings by default."""
        axes = list(map(self._axis, _names(self.axes if by is None else by)))
        runs: dict[tuple[Any, ...], dict[Any, SweepRun]] = defaultdict(dict)
        for row in self.rows.values():
            runs[tuple(self._value(row, axis) for axis in axes)][row.run.key] = row.run
        return [Group(dict(zip(axes, at, strict=True)), list(runs[at].values())) for at in runs]

    def summary(
        self,
        metrics: Names | None = None,
        *,
        by: Names | None = None,
        confidence: float = 0.95,
        over: str = "prompt",
    ) -> Table:
        """Each setting's metrics with intervals. Axes left out of `by` are pooled."""
        chosen = self._metrics(self.usual_metrics if metrics is None else metrics)
        groups = self.groups(by)
        split_prompts = any(axis in self.plan.prompt_axes for axis in groups[0].values)
        return reports.summary(groups, chosen, confidence, over, split_prompts)

    def compare(
        self,
        metrics: Names,
        baseline: Baseline = None,
        *,
        by: Names | None = None,
        confidence: float = 0.95,
        over: str = "prompt",
    ) -> Table:
        """Every setting against `baseline`, paired by prompt, with Holm's correction.

        The baseline is a sampler, its name, or values such as `{"top_p": 0.9}`; by default the
        first setting. Along an axis that the values leave open, each setting meets its own level.
        """
        groups = self.groups(by)
        pairs = [
            (group, other)
            for group, other in zip(groups, self._baselines(groups, baseline), strict=True)
            if other not in (None, group)
        ]
        if not pairs:
            raise WorkbenchError("No setting has a baseline to meet. Sweep at least two settings.")
        return reports.comparison(pairs, self._metrics(metrics), confidence, over)

    def best(
        self, metric: str, *, lower_is_better: bool | None = None, confidence: float = 0.95
    ) -> Winner:
        """The winning setting, and whether prompts that did not pick it confirm the win."""
        measure = self.metric(metric)
        lower = measure.lower_is_better if lower_is_better is None else lower_is_better
        samplers = {variant.id: variant.sampler for variant in self.plan.variants}
        return pick(self.groups(), samplers, measure, lower, confidence)

    def scaling(
        self, methods: Names | None = None, ks: Sequence[int] | None = None
    ) -> "pd.DataFrame":
        """Accuracy and token positions computed for each setting, way of choosing and k.

        `methods` are metrics without their k, as "maj" or "best:reward". By default k doubles up
        to the number of runs that every prompt has.
        """
        import pandas as pd

        groups = self.groups()
        counts = [n for g in groups for n in Counter(key for key, _ in g.draws).values()]
        most = min(counts, default=1)
        ks = sorted({most, *(2**n for n in range(most.bit_length()))}) if ks is None else ks
        if methods is None:
            confident = not any(math.isnan(run.confidence) for run in self._succeeded.values())
            votes = ["maj", *["deepconf"] * confident] if self.scoring.right_answers else []
            methods = [*votes, "best", "pass"]
        frames = []
        for k in ks:
            tokens = [self.metric(f"tokens@{k}").value(group.succeeded) for group in groups]
            for method in _names(methods):
                kind, colon, detail = method.partition(":")
                found = self.summary(name := f"{kind}@{k}{colon}{detail}").frame
                columns = {"setting": [g.label for g in groups], "method": method, "k": k}
                columns |= {"tokens": tokens, "accuracy": found[name]}
                ends = {end: found[f"{name}_{end}"] for end in ("low", "high")}
                frames.append(pd.DataFrame(columns | ends))
        return pd.concat(frames, ignore_index=True)

    def pivot(self, metric: str, x: str | None = None, y: str | None = None) -> "pd.DataFrame":
        """A metric with axis `x` across and `y` down, by default the first two, over all others."""
        import pandas as pd

        if x is None and y is None:
            x, y = [None, None, *[*self.axes, *self.prompt_axes][:2]][-2:]
        x, y = (axis and self._axis(axis) for axis in (x, y))
        if x is not None and x == y:
            raise WorkbenchError(f"x and y are both {x!r}. Choose two different axes.")
        measure = self.metric(metric)
        groups = self.groups([axis for axis in (y, x) if axis])
        cells = {(g.values.get(y or ""), g.values.get(x or "")): g.succeeded for g in groups}
        down, across = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
        values = [[measure.value(cells.get((a, b), [])) for b in across] for a in down]
        return pd.DataFrame(
            values, pd.Index(down, object, name=y), pd.Index(across, object, name=x)
        )

    def frontier(self, quality: str = "perplexity", diversity: str = "self_bleu") -> "pd.DataFrame":
        """Both metrics for each setting, and whether no other setting beats it on the pair."""
        import pandas as pd

        groups, pair = self.groups(), [self.metric(quality), self.metric(diversity)]
        points = np.array([[metric.value(group.succeeded) for metric in pair] for group in groups])
        best = reports.frontier(points * [-1 if metric.lower_is_better else 1 for metric in pair])
        columns = {quality: points[:, 0], diversity: points[:, 1], "on_frontier": best}
        return pd.DataFrame(columns, index=pd.Index([g.label for g in groups], name="setting"))

    def divergences(self, baseline: Baseline = None) -> dict[int, tuple[SweepRun, int | None]]:
        """By row: the baseline's run of that prompt and seed, and the step at which they part.

        The step is None for equal runs. Rows whose baseline failed or is absent are left out.
        """
        groups = self.groups()
        partners = {}
        for group, other in zip(groups, self._baselines(groups, baseline), strict=True):
            partners[tuple(group.values.values())] = other.draws if other else {}
        found = {}
        for index, (variant, run) in self.rows.items():
            draws = partners[tuple(self.plan.values[variant][axis] for axis in self.axes)]
            if partner := draws.get((run.key.prompt_id, run.seed)):
                found[index] = partner, metrics.first_difference(run.tokens, partner.tokens)
        return found

    def plot_heatmap(self, metric: str, x: str | None = None, y: str | None = None) -> "Figure":
        """`pivot` as a matplotlib figure."""
        return show(self, "heatmap", metric, x, y)

    def plot_frontier(self, quality: str = "perplexity", diversity: str = "self_bleu") -> "Figure":
        """`frontier` as a matplotlib figure."""
        return show(self, "frontier", quality, diversity)

    def plot_scaling(
        self, methods: Names | None = None, ks: Sequence[int] | None = None
    ) -> "Figure":
        """`scaling` as a matplotlib figure: accuracy against the tokens really computed."""
        return show(self, "scaling", methods, ks)

    def __repr__(self) -> str:
        axes = ", ".join(self.axes) or "one setting"
        failed = sum(run.failed for _, run in self.rows.values())
        facts = [f"{len(self):,} runs over {axes}", failed and f"{failed:,} failed", self.work]
        return f"<SweepResults: {'; '.join(str(fact) for fact in facts if fact)}>"

    def _metrics(self, names: Names) -> list[Metric]:
        if not (chosen := _names(names)):
            raise WorkbenchError(f"No metric was named. Choose from {', '.join(BUILT_IN)}.")
        return list(map(self.metric, chosen))

    @cached_property
    def _succeeded(self) -> dict[RunKey, SweepRun]:
        return {run.key: run for _, run in self.rows.values() if not run.failed}

    def _source(self, row: int) -> tuple["SweepResults", int]:
        return self.sources[row] if self.sources else (self, row)

    def _with(self, name: str, values: Mapping[RunKey, Any]) -> "SweepResults":
        """These results with a scorer's values, which each model's store keeps too."""
        by_store: dict[Path, dict[RunKey, Any]] = defaultdict(dict)
        for index, (_, run) in self.rows.items():
            source, row = self._source(index)
            if source.store and run.key in values:
                by_store[source.store][source.rows[row].run.key] = values[run.key]
        for folder, own in by_store.items():
            save_scores(folder, name, own)
        given, stored = {**self.scoring.given, name: values}, self.scoring.stored - {name}
        return replace(self, scoring=Scoring(self.scoring.runs, given, stored))

    def _axis(self, name: str, *others: str) -> str:
        """The name in tables of a setting, or of a prompts' column by either of its names."""
        renamed = {own: shown for shown, own in self.plan.prompt_axes.items()}
        known = [*self.plan.axes, *self.plan.prompt_axes, *others]
        return one_of("axis", name if name in known else renamed.get(name, name), known)

    def _value(self, row: LabelledRun, name: str) -> Any:
        if name in self.plan.prompt_axes:
            return row.run.columns.get(self.plan.prompt_axes[name])
        if name == "prompt_index":
            return self.plan.prompt_index[row.run.key.prompt_id]
        if name == "final_answer":
            return self.scoring.final_answers.get(row.run.key, math.nan)
        return row.run.seed if name == "seed" else self.plan.values[row.variant][name]

    def _baselines(self, groups: Sequence[Group], baseline: Baseline) -> list[Group | None]:
        # Pairs share their prompts, so a baseline leaves the prompts' columns open.
        first = {a: value for a, value in groups[0].values.items() if a in self.plan.axes}
        if isinstance(baseline, Mapping) and (own := baseline.keys() & self.plan.prompt_axes):
            raise WorkbenchError(
                f"Comparisons pair runs by prompt, and {own.pop()} belongs to prompts. Use summary."
            )
        if baseline is None or isinstance(baseline, Mapping):
            return reports.baselines(groups, first if baseline is None else baseline)
        for variant, _ in self.rows.values():
            if baseline in (variant.sampler, variant.name):
                return reports.baselines(groups, {a: self.plan.values[variant][a] for a in first})
        raise WorkbenchError(
            f"The baseline {baseline!r} is not in this sweep. Give one of its samplers, or "
            f"values such as {dict(first)}."
        )


def _names(names: Names | Mapping[str, Any]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
