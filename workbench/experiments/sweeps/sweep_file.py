"""A sweep described in a YAML or JSON file, for `workbench sweep`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.atomic import PathLike, atomic_path, writable_path
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.experiments.analysis.scoring import runs_needed
from workbench.experiments.arguments import several
from workbench.experiments.sweeps.results import SweepResults
from workbench.experiments.sweeps.sweep import grid, sweep
from workbench.files.chats import is_message
from workbench.files.presets.syntax import json_fields, yaml_fields
from workbench.files.prompts import load_prompts
from workbench.files.text import read_text, scalar
from workbench.generation.options import INHERITED
from workbench.models.loading import load
from workbench.sampling.constraints.grammar import RULES
from workbench.sampling.sampler import Sampler

MAX_BYTES = 2**20
PASSED_ON = (*INHERITED, "response_format", "cache_policy", "draft", "max_bytes")
TEXT_FIELDS = {*RULES, "response_format", "negative_prompt", "ban", "stop"}
FIELDS = ["model", "prompts", "column", "expected", "keep", "grid", "samplers", "seeds", "store"]
FIELDS += [*PASSED_ON, "metrics", "best", "plot_scaling"]


def run_sweep_file(
    path: PathLike,
    *,
    store: PathLike | None = None,
    progress: bool = True,
    report: Callable[[str], object] = lambda text: None,
) -> SweepResults:
    """Run or resume the sweep in a file, whose paths are relative to it.

    `store` replaces the file's own. With neither, it is NAME.sweep in the working directory.
    `report` is given the text of each table that the file asks for.
    """
    file, text = Path(path).expanduser(), read_text(path, MAX_BYTES)
    try:
        parse = json_fields if file.suffix.lower() == ".json" else yaml_fields
        arguments = _arguments(fields := parse(text, unique=True), file.parent)
        metrics = several("metrics", fields["metrics"]) if "metrics" in fields else None
        for name in [*(metrics or ()), *([fields["best"]] if "best" in fields else ())]:
            if runs_needed(str(name)) > len(arguments["seeds"]):
                raise WorkbenchError(f"{name} needs more seeds than {len(arguments['seeds'])}.")
    except WorkbenchError as error:
        raise WorkbenchError(f"{path}: {error}") from None
    arguments["store"] = store or arguments.get("store") or f"{file.stem}.sweep"
    names, figure = arguments.pop("model"), arguments.pop("plot_scaling", None)
    models = [*map(load, names)] if isinstance(fields["model"], list) else load(names[0])
    if arguments.get("draft") not in (None, "lookup"):
        arguments["draft"] = load(arguments["draft"])
    results = sweep(models, progress=progress, **arguments)
    report(f"{results}\n\n{results.summary(metrics)}\n")
    if "best" in fields:
        report(f"\n{results.best(fields['best'])}\n")
    if figure:
        with atomic_path(figure) as partial:
            results.plot_scaling().savefig(partial)
    return results


def _arguments(fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    for name in fields:
        one_of("field", name, FIELDS)

    def path(name: str, value: Any = None) -> Path:
        if not isinstance(value := value or fields.get(name), str):
            raise WorkbenchError(f"It needs {name} as a name or path, not {value!r:.60}.")
        return folder / Path(value).expanduser()

    arguments = {name: fields[name] for name in PASSED_ON if name in fields}
    arguments |= {name: scalar(arguments[name]) for name in arguments.keys() - TEXT_FIELDS}
    names = several("model", fields.get("model"))
    arguments["model"] = [path("model", n) if path("model", n).is_dir() else n for n in names]
    if fields.get("draft") is not None and path("draft").is_dir():
        arguments["draft"] = path("draft")
    if "plot_scaling" in fields:
        one_of("kind of figure", path("plot_scaling").suffix.lower(), [".png", ".pdf", ".svg"])
        arguments["plot_scaling"] = writable_path(path("plot_scaling"))
    if isinstance(fields.get("prompts"), list):
        arguments["prompts"] = [_prompt(entry) for entry in fields["prompts"]]
    else:
        arguments["prompts"] = load_prompts(
            path("prompts"),
            fields.get("column"),
            **{name: fields[name] for name in ("expected", "keep") if name in fields},
        )
    if "store" in fields:
        arguments["store"] = path("store")
    if isinstance(seeds := scalar(fields.get("seeds", 1)), list):
        arguments["seeds"] = [*map(scalar, seeds)]
    else:
        arguments["seeds"] = range(whole_number("seeds", seeds, 1))
    return arguments | {"samplers": _samplers(fields)}


def _prompt(entry: Any) -> Any:
    """Unquoted, YAML reads 42 as a number, no as False, and `Q: why?` as a mapping."""
    is_record = isinstance(entry, dict) and "prompt" in entry
    if not isinstance(entry, str | list) and not (is_message(entry) or is_record):
        raise WorkbenchError(
            f"The prompt {entry!r:.60} is not text. Put it in quotes, or write token ids as a "
            "list inside the list: [[42, 100]]."
        )
    return entry


def _samplers(fields: Mapping[str, Any]) -> list[Sampler] | dict[str, Sampler] | None:
    if "grid" in fields and "samplers" in fields:
        raise WorkbenchError(
            "It has both grid and samplers. Keep one; grid may be a list of grids."
        )
    if "grid" in fields:
        return [sampler for each in several("grid", fields["grid"]) for sampler in _grid(each)]
    if "samplers" in fields:
        named = _mapping("samplers", fields["samplers"]).items()
        return {name: Sampler(**_mapping(f"The sampler {name}", each)) for name, each in named}
    return None


def _grid(given: Any) -> list[Sampler]:
    lists = _mapping("A grid", given).items()
    return grid(**{name: [*map(scalar, several(name, values))] for name, values in lists})


def _mapping(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WorkbenchError(f"{what} must map names to values, but is {value!r:.60}.")
    # YAML reads 3e-4 as text.
    return {str(name): scalar(item) for name, item in value.items()}
