"""Changes to a looping sampler, tried over seeds and ranked."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.atomic import PathLike
from workbench.display import Shown
from workbench.errors import WorkbenchError, one_of
from workbench.experiments.analysis.catalogue import BUILT_IN
from workbench.experiments.sweeps.results import SweepResults
from workbench.experiments.sweeps.sweep import sweep
from workbench.files.presets.exports import Export, export_preset
from workbench.generation.options import ENDING_OPTIONS, PROMPT_OPTIONS, STEERING_OPTIONS
from workbench.generation.request import Request
from workbench.models.model import Model, check_model
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import keywords
from workbench.traces.replay import with_constraints
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

UNCHANGED = "unchanged"


class Remedy(NamedTuple):
    """How one sampler fared. `repetition` is seq-rep-4, which also sees loops that vary."""

    name: str
    sampler: Sampler
    loop_rate: float
    distortion: float
    repetition: float
    length: float
    runs: int
    distinct: int  # Different texts among the runs: a greedy sampler has one for each prompt.
    failed: int


@dataclass(frozen=True, eq=False, repr=False)
class Remedies(Shown):
    """`ranked` by loop rate, then by distortion. `results` is the sweep, with every text."""

    ranked: tuple[Remedy, ...]
    results: SweepResults

    @property
    def winner(self) -> Remedy:
        """The remedy that loops least, and of those the one that stays closest to the model."""
        return self.ranked[0]

    @property
    def helped(self) -> bool:
        """Whether the winner loops less than the unchanged sampler."""
        return self.winner.loop_rate < self[UNCHANGED].loop_rate

    def to_frame(self) -> "pd.DataFrame":
        """A row per remedy, best first."""
        import pandas as pd

        return pd.DataFrame(self.ranked, columns=list(Remedy._fields))

    def export(
        self, format: str, path: PathLike | None = None, remedy: str | None = None
    ) -> Export:
        """The winner, or the remedy named, as a preset. Refused if that would lose the remedy."""
        chosen = self.winner if remedy is None else self[remedy]
        if lost := self._lost(chosen, format):
            fit = (r for r in self.ranked if r.name != UNCHANGED and not self._lost(r, format))
            hint = next((f", or remedy={other.name!r}" for other in fit), "")
            raise WorkbenchError(
                f"The {format} format cannot say {', '.join(lost)}, which {chosen.name!r} needs. "
                f"Choose another format{hint}."
            )
        return export_preset(chosen.sampler, format, path)

    def _lost(self, remedy: Remedy, format: str) -> list[str]:
        """The remedy's own settings that the format cannot express."""
        before, after = self[UNCHANGED].sampler, remedy.sampler
        anyway = export_preset(before, format).dropped
        return [
            name
            for name in export_preset(after, format).dropped
            if name != "order"
            and (name not in anyway or before.settings.get(name) != after.settings.get(name))
        ]

    def __getitem__(self, name: str) -> Remedy:
        by_name = {remedy.name: remedy for remedy in self.ranked}
        return by_name[one_of("remedy", name, by_name)]

    def __iter__(self) -> Iterator[Remedy]:
        return iter(self.ranked)

    def __repr__(self) -> str:
        return "\n".join(
            f"{r.loop_rate:>5.0%} loop, distortion {r.distortion:.3f}: {r.name}" for r in self
        )


def try_remedies(
    trace: Trace,
    model: Model,
    remedies: Mapping[str, Sampler] | Iterable[Sampler] | None,
    changes: list[dict[str, Any]],
    window: int,
    *,
    prompts: Any = None,
    seeds: Iterable[int] = range(8),
    **options: Any,
) -> Remedies:
    """See `LoopDiagnosis.try_remedies`. The default is `changes`, then the usual remedies."""
    check_model(model)
    if model.vocabulary != trace.vocabulary:
        raise WorkbenchError(
            f"{model.name} has other tokens than this trace. Load {trace.meta.get('model')}."
        )
    base = trace.sampler
    if any(isinstance(stage, Constraint) for stage in base.stages):
        base = base.with_stages(s for s in base.stages if not isinstance(s, Constraint))
    samplers = {UNCHANGED: base}
    for name, sampler in (
        _suggested(base, changes, window) if remedies is None else _named(remedies)
    ):
        if sampler not in samplers.values():
            samplers[name] = sampler
    request = Request.of(trace, **dict.fromkeys(options.keys() & {"cache_policy"}))
    names = *ENDING_OPTIONS, *PROMPT_OPTIONS, *STEERING_OPTIONS, "cache_policy"
    inherited = {name: request.options[name] for name in names}
    inherited["min_tokens"] = min(request.min_tokens, options.get("max_tokens", len(trace)))
    inherited["max_tokens"] = len(trace)
    if prompts is None:  # The tokens have been through the template already.
        prompts = [trace.prompt_tokens]
        if request.negative_prompt is None and request.mix is None:  # Else those need it.
            inherited |= dict.fromkeys(PROMPT_OPTIONS)
    constrained = {name: with_constraints(s, trace.sampler) for name, s in samplers.items()}
    results = sweep(model, prompts, constrained, seeds=seeds, **inherited | options)
    scored = [_scored(name, sampler, results) for name, sampler in samplers.items()]
    scored.sort(key=lambda r: (r.failed, r.loop_rate, r.distortion))
    return Remedies(tuple(scored), results)


def _named(remedies: Any) -> Iterator[tuple[str, Sampler]]:
    listed = remedies if isinstance(remedies, Iterable) else [remedies]
    pairs = remedies.items() if isinstance(remedies, Mapping) else ((repr(s), s) for s in listed)
    for name, sampler in pairs:
        if not isinstance(sampler, Sampler) or name == UNCHANGED:
            raise WorkbenchError(
                f"Each remedy must be a wb.Sampler under a name other than {UNCHANGED!r}, "
                f"not {name!r:.60}: {sampler!r:.60}."
            )
        yield str(name), sampler


def _suggested(
    base: Sampler, changes: list[dict[str, Any]], window: int
) -> Iterator[tuple[str, Sampler]]:
    """The changes that the diagnosis points to, then the usual ones, as the engine allows."""
    now = {control.key: control.value for control in base.controls}
    temperature = 0 if now.get("do_sample") is False else now.get("temperature", 1)
    warmer = {"temperature": round(max(0.7, temperature + 0.3), 2)}
    changes = [*changes, warmer | ({"do_sample": True} if now.get("do_sample") is False else {})]
    for name, start, rise in [
        ("repeat_penalty", 1, 0.1),
        ("repeat_penalty", 1, 0.25),
        ("presence_penalty", 0, 1),
        ("frequency_penalty", 0, 0.3),
        ("dry_multiplier", 0, 0.8),
    ]:
        changes += [{name: round(now.get(name, start) + rise, 2)}]
    for change in changes:
        try:
            sampler = base.replace(**change)
            looks_back = {c.key: c.value for c in sampler.controls}.get("repeat_last_n", -1)
            if any(name.endswith("_penalty") for name in change) and 0 < looks_back < window:
                change["repeat_last_n"] = window
                sampler = base.replace(**change)
        except WorkbenchError:  # The engine lacks it.
            continue
        if not change.keys() & sampler.ignored.keys():
            yield keywords(change), sampler


def _scored(name: str, sampler: Sampler, results: SweepResults) -> Remedy:
    runs = [run for variant, run in results.rows.values() if variant.name == name]
    done = [run for run in runs if not run.failed]
    return Remedy(
        name,
        sampler,
        loop_rate=BUILT_IN["loop_rate"].value(done),
        distortion=BUILT_IN["distortion"].value(done),
        repetition=BUILT_IN["seq_rep_4"].value(done),
        length=BUILT_IN["length"].value(done),
        runs=len(done),
        distinct=len({(run.key.prompt_id, run.tokens) for run in done}),
        failed=len(runs) - len(done),
    )
