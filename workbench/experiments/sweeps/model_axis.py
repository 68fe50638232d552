"""Several models in one sweep. Each is swept alone, into its own store, and the results joined."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from workbench.errors import WorkbenchError
from workbench.experiments.analysis.sweep_run import RunKey
from workbench.experiments.analysis.tables import listed
from workbench.experiments.arguments import several
from workbench.experiments.sweeps.plan import Plan, Variant, digest, numbers
from workbench.experiments.sweeps.results import LabelledRun, SweepResults
from workbench.experiments.sweeps.scheduling import Work
from workbench.experiments.sweeps.store import MANIFEST
from workbench.generation.remote import Remote
from workbench.models.model import Model, check_model
from workbench.models.text.prompts import CLOCK

_PREFIX = "model="  # Parquet readers make a column of a folder that is named so.


def named_models(given: Any) -> dict[str, Model | Remote]:
    """Each model under its label. A lone model, which is no axis, has the label ""."""
    many = isinstance(given, Mapping | list | tuple)
    models = list(given.values()) if isinstance(given, Mapping) else given if many else [given]
    for model in several("model", models):
        if not isinstance(model, Remote):
            check_model(model)
    if not many:
        return {"": given}
    names = list(map(str, given)) if isinstance(given, Mapping) else [m.name for m in models]
    labels = zip(names, numbers(names, range(len(names))), models, strict=True)
    return {name + number or " #1": model for name, number, model in labels}


def folder_of(store: Path, label: str) -> Path:
    """Where the runs of one model go."""
    if not label:
        return store
    folder = store / f"{_PREFIX}{quote(label, safe='')}"
    if (store / MANIFEST).exists():
        raise WorkbenchError(
            f"{store} is the store of one model. Use another, or move its files into a folder "
            f"inside it that is named for that model, like {folder.name}."
        )
    return folder


def stored_labels(store: Path) -> list[str]:
    """The models that have a folder in `store`; [""] if it is one model's."""
    found = sorted(store.glob(f"{_PREFIX}*/{MANIFEST}"))
    return [unquote(file.parent.name.removeprefix(_PREFIX)) for file in found] or [""]


def _undated(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` without the date, which only some models' templates are given."""
    variables = {k: v for k, v in (options.get("template_options") or {}).items() if k != CLOCK}
    return {**options, "template_options": variables or None}


def joined(parts: Mapping[str, SweepResults]) -> SweepResults:
    """One set of results with a `model` axis. Prompts pair by text, since tokens may differ."""
    if "" in parts:
        return parts[""]
    options = _undated(next(iter(parts.values())).plan.options)
    prompts: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    scores: dict[str, dict[RunKey, Any]] = {}
    variants: list[Variant] = []
    rows, sources = [], []
    for label, part in parts.items():
        own_options = _undated(part.plan.options)
        if differing := [n for n, value in options.items() if own_options.get(n, value) != value]:
            raise WorkbenchError(
                f"The models were swept with different {listed(differing)}. Load each one's folder."
            )
        ids = {own: digest(prompt) for own, prompt in part.plan.prompts.items()}
        prompts |= {ids[own]: prompt for own, prompt in part.plan.prompts.items()}
        columns |= {ids[own]: each for own, each in part.plan.columns.items()}
        ours = {
            v: replace(v, id=f"{v.id}-{digest(label)}", model=label) for v in part.plan.variants
        }
        variants += ours.values()
        for index, (variant, run) in part.rows.items():
            key = RunKey(ids[run.key.prompt_id], ours[variant].id, run.seed)
            rows.append(LabelledRun(ours[variant], replace(run, key=key)))
            sources.append((part, index))
            for name, values in part.scoring.given.items():
                if run.key in values:
                    scores.setdefault(name, {})[key] = values[run.key]
    plan = Plan({"name": listed(parts)}, options, prompts, variants, columns)
    works = [astuple(part.work) for part in parts.values() if part.work]
    work = Work(*map(sum, zip(*works, strict=True))) if works else None
    order = sorted(range(len(rows)), key=lambda at: plan.prompt_index[rows[at].run.key.prompt_id])
    rows, sources = [rows[at] for at in order], [sources[at] for at in order]
    return SweepResults.of(plan, rows, scores, work=work, sources=sources)
