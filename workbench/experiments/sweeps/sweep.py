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
from workbench.experiments.analysis.scoring import Scoring
from workbench.experiments.analysis.tables import tidy
from workbench.experiments.arguments import several, several_texts
from workbench.experiments.sweeps import cluster
from workbench.experiments.sweeps.model_axis import folder_of, joined, named_models, stored_labels
from workbench.experiments.sweeps.plan import (
    Plan,
    encode,
    identity_of,
    plain_prompt,
    variants_of,
)
from workbench.experiments.sweeps.results import LabelledRun, SweepResults
from workbench.experiments.sweeps.session import Session
from workbench.experiments.sweeps.store import (
    check_same_model,
    read_scores,
    read_store,
    store_folder,
    stored_options,
)
from workbench.generation.options import INHERITED, fresh_seed
from workbench.generation.remote import Remote
from workbench.generation.request import Request, check_same_tokens
from workbench.models.model import Model
from workbench.models.text.prompts import CLOCK, Prompt, reads_clock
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
    if folder and options.get("stop"):  # A resumed store keeps its own rule.
        for label in models:
            stored = stored_options(folder_of(folder, label))
            options = {"stop_in_thinking": stored.get("stop_in_thinking", False)} | options
    options = _options(options | {"max_tokens": max_tokens})
    listed, policies = several_texts("prompts", prompts), several("cache_policy", cache_policy)
    if not isinstance(samplers, Mapping | None):
        samplers = several("samplers", samplers)
    seed_list, sessions = _seeds(seeds), {}
    for label, each in models.items():
        if isinstance(each, Remote):
            if executor is not None or draft is not None:
                raise WorkbenchError("A server does its own work. Leave executor and draft out.")
            variants = variants_of(
                each.sampler if samplers is None else samplers, policies, each.fit
            )
        else:
            own = Sampler.for_model(each, think=options["think"]) if samplers is None else samplers
            variants = variants_of(own, policies)
            each.probe_again()
        if len(models) * len(listed) * len(variants) * len(seed_list) > MAX_RUNS:
            raise WorkbenchError(
                f"This sweep is past the limit of {MAX_RUNS:,} runs. Split it by prompts or seeds."
            )
        if isinstance(Request("", draft=draft).draft, Model):
            check_same_tokens(each, draft, "draft")  # type: ignore[arg-type]
        dated = _with_date(options, each, folder and folder_of(folder, label))
        given, columns = _prompts(each, listed, dated)
        plain = {key: prompt for key, prompt, _ in given}
        plan = Plan(identity_of(each), dated, plain, variants, columns)
        sessions[label] = Session(each, plan, given, seed_list, draft)
    parts = {}
    try:
        for label, session in sessions.items():
            parts[label] = session.run(
                folder and folder_of(folder, label), executor, max_bytes, progress
            )
    except KeyboardInterrupt:
        notice(f"Interrupted. {_rescue(sessions, folder)}")
    except WorkbenchError as error:
        if not any(not run.failed for each in sessions.values() for run in each.runs.values()):
            raise
        raise WorkbenchError(f"{error} {_rescue(sessions, folder)}") from error
    else:
        return joined(parts)
    # A new one, without the model's frames. Returning would pass part of a sweep for the whole.
    interrupt = KeyboardInterrupt()
    interrupt._render_traceback_ = lambda: ["KeyboardInterrupt"]  # type: ignore[attr-defined]
    raise interrupt


def _rescue(sessions: Mapping[str, Session], folder: Path | None) -> str:
    """Keep the work of a sweep that stopped, in a new store if it had none; say how to resume."""
    done = sum(not run.failed for each in sessions.values() for run in each.runs.values())
    begun = sum(len(each.unfinished.keys() - each.runs.keys()) for each in sessions.values())
    kept = f"Kept {done:,} finished and {begun:,} unfinished runs"
    if folder is not None:
        return f"{kept} in {folder}. To resume, run the same sweep again."
    if not done + begun:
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
    scores = read_scores(folder)
    read = scores.pop("final_answer", None)
    scoring = Scoring(list(runs.values()), scores, read, frozenset(scores))
    return SweepResults(plan, dict(enumerate(rows)), scoring, model, store=folder)


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Every shared option, checked and with its default."""
    for name in given:
        if name in SETTINGS:
            raise WorkbenchError(f"{name} is a sampler's setting. Pass wb.grid({name}=[...]).")
        one_of(
            "sweep option",
            name,
            [*INHERITED, "response_format", "seeds", "samplers", "store", "cache_policy"],
        )
    request = Request("", **given)
    return {name: getattr(request, name) for name in INHERITED}


def _with_date(
    options: dict[str, Any], model: Model | Remote, folder: Path | None
) -> dict[str, Any]:
    """`options` with the chat template's clock stopped, so that prompts keep their tokens."""
    if isinstance(model, Remote) or options["chat"] is False or not reads_clock(model.tokenizer):
        return options
    date = {CLOCK: datetime.now().isoformat(timespec="seconds")}
    if stored := folder and stored_options(folder):
        date = {k: v for k, v in (stored.get("template_options") or {}).items() if k == CLOCK}
    return _options(options | {"template_options": date | (options["template_options"] or {})})


def _prompts(
    model: Model | Remote, prompts: Sequence[Any], options: Mapping[str, Any]
) -> tuple[list[tuple[str, Any, Prompt]], dict[str, dict[str, Any]]]:
    """Each prompt's id, plain form and tokens; and by id, the columns of those that have any."""
    given, columns = [], dict[str, dict[str, Any]]()
    for index, prompt in enumerate(prompts):
        own = getattr(prompt, "columns", {})
        if isinstance(prompt, Mapping) and "prompt" in prompt:
            own = dict(prompt)
            prompt = own.pop("prompt")
        try:
            prompt_id, encoded = encode(model, prompt, options)
            own = {str(name): _cell(name, value) for name, value in own.items()}
            if columns.setdefault(prompt_id, own) != own:
                raise WorkbenchError(
                    f"It repeats an earlier prompt, but with {own!r:.80} in place of "
                    f"{columns[prompt_id]!r:.80}. Remove one of them."
                )
        except WorkbenchError as error:
            raise WorkbenchError(f"Prompt {index}: {error}") from None
        tokens = replace(encoded, find=None)
        given.append((prompt_id, plain_prompt(prompt, encoded), tokens))
    return given, {prompt_id: own for prompt_id, own in columns.items() if own}


def _cell(name: str, value: Any) -> Any:
    """A column's value in a form that JSON keeps and a table can group by."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "expected" and isinstance(value, list | tuple):
        return [_cell("each right answer", each) for each in value] or None
    if not isinstance(value, str | int | float | None):
        raise WorkbenchError(f"{name} must be text or a number, not {value!r:.60}.")
    return None if value != value else tidy(value)  # NaN is a table's empty cell.


def _seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise WorkbenchError(
            f"seeds={seeds!r} could be a seed or a count. Pass a list, or range(8) for eight seeds."
        )
    checked = (whole_number("Each seed", seed, -1, 2**64 - 1) for seed in several("seeds", seeds))
    return [fresh_seed() if seed < 0 else seed for seed in checked]
