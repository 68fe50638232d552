"""Prompts × samplers × seeds: `grid`, `sweep` and `load_sweep`."""

import itertools
import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, notice, one_of, whole_number
from workbench.experiments.arguments import several, several_texts
from workbench.experiments.sweeps import cluster
from workbench.experiments.sweeps.model_axis import folder_of, joined, named_models, stored_labels
from workbench.experiments.sweeps.plan import Plan, variants_of
from workbench.experiments.sweeps.prompts import read_prompts
from workbench.experiments.sweeps.results import LabelledRun, SweepResults
from workbench.experiments.sweeps.session import Session
from workbench.experiments.sweeps.store import (
    check_same_model,
    identity_of,
    read_scores,
    read_store,
    store_folder,
    stored_options,
)
from workbench.generation.options import INHERITED, fresh_seed
from workbench.generation.remote import Remote
from workbench.generation.request import Request, check_same_tokens
from workbench.models.model import Model
from workbench.models.text.prompts import CLOCK, reads_clock
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import SETTINGS

Models = Model | Remote | Sequence[Model | Remote] | Mapping[str, Model | Remote]

MAX_SAMPLERS, MAX_RUNS = 100_000, 2_000_000


def grid(base: Sampler | Stage | str | None = None, /, **lists: Any) -> list[Sampler]:
    """A sampler for each combination of the values, the last setting varying fastest.

    `base` is a sampler to vary, a stage of your own, or an engine's name; `engine` may be a list
    too. None is a setting left off, and a single value holds for all.
    """
    if "cache_policy" in lists:
        raise WorkbenchError("A cache policy is no sampler setting. Pass the list to wb.sweep.")
    if isinstance(base, Stage):
        base = Sampler.chain(base)
    start = base if isinstance(base, Sampler) else Sampler(base)
    axes = {name: several(name, values) for name, values in lists.items()}
    if (size := math.prod(map(len, axes.values()))) > MAX_SAMPLERS:
        raise WorkbenchError(
            f"This grid has {size:,} samplers, past the limit of {MAX_SAMPLERS:,}. Use fewer."
        )

    def sampler(engine: str | None = start.engine, **settings: Any) -> Sampler:
        ordered = start.with_engine(engine)
        if (order := settings.pop("order", None)) is not None:
            return Sampler(engine, order=order, **ordered.settings | settings)
        return ordered.replace(**settings)

    return [sampler(**dict(zip(axes, at, strict=True))) for at in itertools.product(*axes.values())]


def sweep(
    model: Models,
    prompts: Any,
    samplers: Sampler | Iterable[Sampler] | Mapping[str, Sampler] | None = None,
    *,
    seeds: Iterable[int] = (0,),
    max_tokens: int = 256,
    store: PathLike | None = None,
    executor: Any = None,
    cache_policy: Any = None,
    draft: Model | Literal["lookup"] | None = None,
    max_bytes: int | None = None,
    progress: bool = True,
    **options: Any,
) -> SweepResults:
    """Generate from every prompt with every sampler and seed, computing shared prefixes once.

    Each run equals the same call of `wb.generate`, whose `options` (stop, chat, think,
    json_schema and so on) hold for all of them.

    model: a model or a server, or a list or a mapping from names as one more axis.
    prompts: each may be a record, as {"prompt": ..., "expected": ..., "depth": ...}.
    samplers: a list such as `wb.grid` gives, or a mapping from names; by default the model's own.
    store: a folder to write runs to as they finish. Runs that it has already are not made again.
    executor: a dask.distributed client to run on.
    cache_policy: a lossy cache, or a list of them as one more axis, in which None is exact.
    draft: a smaller model or "lookup". It changes no text, so a store does not record it.
    max_bytes: the memory for the caches of runs in flight, on each worker.
    """
    models = named_models(model)
    if executor is not None:
        cluster.check_client(executor)
        if options.get("amateur") or options.get("mix"):
            raise WorkbenchError("An amateur or a mix stays in this process. Leave executor out.")
    folder = None if store is None else store_folder(store)
    folders = {label: folder and folder_of(folder, label) for label in models}
    if options.get("stop"):  # A resumed store keeps its own rule.
        stored = stored_options(next(iter(folders.values())))
        options = {"stop_in_thinking": stored.get("stop_in_thinking", False)} | options
    options = _options(options | {"max_tokens": max_tokens})
    prompts, policies = several_texts("prompts", prompts), several("cache_policy", cache_policy)
    if samplers is not None and not (isinstance(samplers, Mapping) and samplers):
        samplers = several("samplers", samplers)
    draft, seeds, sessions = Request("", draft=draft).draft, _seeds(seeds), {}
    for label, each in models.items():
        if isinstance(each, Remote):
            if executor is not None or draft is not None:
                raise WorkbenchError("A server does its own work. Leave executor and draft out.")
            variants = variants_of(samplers or [each.sampler], policies, each.fit)
        else:
            own = samplers or [Sampler.for_model(each, think=options["think"])]
            variants = variants_of(own, policies)
            each.probe_again()
            if isinstance(draft, Model):
                check_same_tokens(each, draft, "draft")
        if len(models) * len(prompts) * len(variants) * len(seeds) > MAX_RUNS:
            raise WorkbenchError(
                f"This sweep is past the limit of {MAX_RUNS:,} runs. Split it by prompts or seeds."
            )
        dated = _with_date(options, each, folders[label])
        read = read_prompts(each, prompts, dated)
        given, columns = {p.id: p.given for p in read}, {p.id: p.columns for p in read if p.columns}
        plan = Plan(identity_of(each), dated, given, variants, columns)
        sessions[label] = Session(each, plan, read, seeds, folders[label])
    try:
        return joined({n: s.run(executor, max_bytes, draft, progress) for n, s in sessions.items()})
    except KeyboardInterrupt:
        notice(f"Interrupted. {_rescue(sessions, folder)}")
    except WorkbenchError as error:
        if all(r.failed or r.unfinished for s in sessions.values() for r in s.runs.values()):
            raise
        raise WorkbenchError(f"{error} {_rescue(sessions, folder)}") from error
    # Raised anew for a short traceback. Returning would pass off part of a sweep as the whole.
    interrupt = KeyboardInterrupt()
    interrupt._render_traceback_ = lambda: ["KeyboardInterrupt"]  # type: ignore[attr-defined]
    raise interrupt


def _rescue(sessions: Mapping[str, Session], folder: Path | None) -> str:
    """Keep the work of a sweep that stopped, in a new store if it had none; say how to resume."""
    runs = [run for each in sessions.values() for run in each.runs.values() if not run.failed]
    begun = sum(run.unfinished for run in runs)
    kept = f"Kept {len(runs) - begun:,} finished and {begun:,} unfinished runs"
    if folder is not None:
        return f"{kept} in {folder}. To resume, run the same sweep again."
    if not runs:
        return "No run had started."
    folder = Path(tempfile.mkdtemp(suffix=".sweep"))
    for label, session in sessions.items():
        session.save_to(folder_of(folder, label))
    return f"{kept}. To resume, run the same sweep with store={str(folder)!r}."


def load_sweep(store: PathLike, model: Models | None = None) -> SweepResults:
    """Every run and score in a store, even while a sweep writes. Only `.trace` needs the model."""
    folder, models = store_folder(store), {} if model is None else named_models(model)
    labels = stored_labels(folder)
    if models.keys() - set(labels):
        held = f"the models {', '.join(labels)}" if any(labels) else "one model"
        raise WorkbenchError(f"{store} holds {held}. Pass model as it was passed to wb.sweep.")
    parts = {label: _load(folder_of(folder, label), models.get(label)) for label in labels}
    if not (started := {label: part for label, part in parts.items() if len(part)}):
        raise WorkbenchError(f"{store} has no finished runs yet. Run or resume its sweep first.")
    return joined(started)


def _load(folder: Path, model: Model | Remote | None) -> SweepResults:
    plan, runs = read_store(folder)
    if model is not None:
        check_same_model(plan.model, model, folder)
    used = {key.variant_id for key in runs}
    variants = {variant.id: variant for variant in plan.variants if variant.id in used}
    plan = replace(plan, variants=list(variants.values()))
    place = {variant_id: index for index, variant_id in enumerate(variants)}
    order = sorted(
        runs, key=lambda k: (plan.prompt_index[k.prompt_id], place[k.variant_id], k.seed)
    )
    rows = [LabelledRun(variants[key.variant_id], runs[key]) for key in order]
    return SweepResults.of(plan, rows, read_scores(folder), model=model, store=folder)


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every shared option, checked and with its default."""
    known = [*INHERITED, "response_format", "seeds", "samplers", "store", "cache_policy"]
    for name in given:
        if name in SETTINGS:
            raise WorkbenchError(f"{name} is a sampler's setting. Pass wb.grid({name}=[...]).")
        one_of("sweep option", name, known)
    request = Request("", **given)
    return {name: getattr(request, name) for name in INHERITED}


def _with_date(
    options: dict[str, Any], model: Model | Remote, folder: Path | None
) -> dict[str, Any]:
    """`options` with the chat template's clock stopped, so that prompts keep their tokens."""
    if isinstance(model, Remote) or options["chat"] is False or not reads_clock(model.tokenizer):
        return options
    date = {CLOCK: datetime.now().isoformat(timespec="seconds")}
    if stored := stored_options(folder):
        date = {k: v for k, v in (stored.get("template_options") or {}).items() if k == CLOCK}
    return _options(options | {"template_options": date | (options["template_options"] or {})})


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise WorkbenchError(
            f"seeds={seeds!r} could be a seed or a count. Pass a list, or range(8) for eight seeds."
        )
    checked = (whole_number("Each seed", seed, -1, 2**64 - 1) for seed in several("seeds", seeds))
    return [fresh_seed() if seed < 0 else seed for seed in checked]
