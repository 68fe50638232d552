"""A sweep on disk: a folder of Parquet files, which `pandas.read_parquet` reads as it is.

    _manifest.json       the format's version, model, options, prompts, samplers, library versions
    part-*.parquet       runs that finished together
    _failed/*.parquet    runs that failed, which the next call tries again
    _unfinished.parquet  the tokens so far of runs that were under way, to go on from
    _scores/*.parquet    each scorer's values, or the final answers that the user's function read

Every file appears whole or not at all, and the manifest is written before any run that it
describes. So a process may be killed at any moment.
"""

import fcntl
import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from workbench.atomic import PathLike, atomic_path, write_text
from workbench.errors import WorkbenchError, notice
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.sweeps.plan import Plan, Variant, digest, identity_of
from workbench.files.text import read_json
from workbench.generation.options import is_saved_amateur, saved_form, saved_options
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.models.model import Model
from workbench.sampling.constraints.schemas import is_wrapped

FORMAT, VERSION = "mlx-workbench-sweep", 2
MANIFEST, FAILED, SCORES, LOCK = "_manifest.json", "_failed", "_scores", "_lock"
UNFINISHED = "_unfinished.parquet"
LIBRARIES = ("mlx-workbench", "mlx", "mlx-lm", "numpy", "transformers")

_KEY = {"prompt_id": pa.string(), "variant_id": pa.string(), "seed": pa.uint64()}
_RUN = {
    "tokens": pa.list_(pa.int32()),
    **dict.fromkeys(["text", "answer", "finish_reason", "error"], pa.string()),
    **dict.fromkeys(["surprise", "distortion"], pa.float64()),
}
_SINCE_2 = dict.fromkeys(["prompt_positions", "cache_bytes", "confidence"], pa.float64())
# For people who read the files directly. We read these from the manifest.
_LEGIBLE = dict.fromkeys(["prompt", "sampler", "cache_policy"], pa.string())
_SCHEMA = pa.schema(_LEGIBLE | _KEY | _RUN | _SINCE_2)


class Store:
    """A store that is open for writing, with its `variants`, `runs` and `unfinished` runs."""

    def __init__(self, folder: Path, model: Model | Remote, plan: Plan) -> None:
        self.folder = folder
        self._manifest: dict[str, Any] = _manifest_of(plan) | {"variants": {}}
        if (folder / MANIFEST).exists():
            old = _read_manifest(folder)
            check_same_model(old["model"], model, folder)
            amateur, saved = plan.options.get("amateur"), old["options"].get("amateur")
            if isinstance(amateur, Model) and saved and is_saved_amateur(amateur, saved):
                self._manifest["options"]["amateur"] = saved
            self._manifest = _merged(old, self._manifest, folder)
        self.variants = _variants(self._manifest, folder)
        self.runs = _read_runs(_parts(folder), self._manifest)
        self.unfinished = _read_runs(list(folder.glob(UNFINISHED)), self._manifest)
        self._by_id = {variant.id: variant for variant in self.variants}

    def describe(self, plan: Plan) -> None:
        """Write the manifest, once the plan's variants have their final ids."""
        self._by_id |= {variant.id: variant for variant in plan.variants}
        self._manifest["variants"] |= {variant.id: variant.to_json() for variant in plan.variants}
        write_text(self.folder / MANIFEST, json.dumps(self._manifest, indent=1))

    def add(self, runs: Sequence[SweepRun]) -> None:
        """Keep runs that have ended. Adding the same ones again doubles nothing."""
        for folder, failed in ((self.folder, False), (self.folder / FAILED, True)):
            if part := [run for run in runs if run.failed == failed]:
                folder.mkdir(exist_ok=True)
                name = f"part-{digest([run.key for run in part])}.parquet"
                _write(folder / name, part, self._by_id)
        self.runs |= {run.key: run for run in runs}

    def keep_unfinished(self, runs: Iterable[SweepRun]) -> None:
        """Keep the longest text so far of each run, and drop those that have since finished."""
        by_length = sorted([*self.unfinished.values(), *runs], key=lambda run: len(run.tokens))
        self.unfinished = {
            run.key: run
            for run in by_length
            if run.key not in self.runs or self.runs[run.key].failed
        }
        if self.unfinished:
            _write(self.folder / UNFINISHED, list(self.unfinished.values()), self._by_id)
        else:
            (self.folder / UNFINISHED).unlink(missing_ok=True)


@contextmanager
def open_store(folder: Path, model: Model | Remote, plan: Plan) -> Iterator[Store]:
    """Create or resume a store, and keep other writers out."""
    with _locked(folder):
        yield Store(folder, model, plan)


def read_store(path: PathLike) -> tuple[Plan, dict[RunKey, SweepRun]]:
    """A store's plan, with variants rebuilt from their descriptions, and each of its runs once."""
    folder = store_folder(path)
    files = _parts(folder)  # Listed first: a writer's manifest is then new enough for all of them.
    manifest = _read_manifest(folder)
    variants = _variants(manifest, folder)
    plan = Plan(
        manifest["model"],
        saved_options(manifest["options"]),
        manifest["prompts"],
        variants,
        manifest["columns"],
    )
    return plan, _read_runs(files, manifest)


def stored_options(folder: Path) -> dict[str, Any]:
    """The options of the store in `folder`, if there is one."""
    return saved_options(_read_manifest(folder)["options"]) if (folder / MANIFEST).is_file() else {}


def check_same_model(stored: Mapping[str, Any], model: Model | Remote, where: object) -> None:
    """Refuse a model that could write other tokens. Its name does not matter."""
    ours = identity_of(model)
    why = model.mismatch(stored.get("fingerprint"))
    for part in ("eos_ids", "max_positions"):
        if stored.get(part) != ours[part]:
            why = why or f"has {part} {ours[part]}, not {stored.get(part)}"
    if why:
        raise WorkbenchError(
            f"{where} holds runs of another model, {stored.get('name')}: this {model.name} {why}. "
            f"Load the same one (revision {stored.get('revision')}), or use another store."
        )


def store_folder(path: object) -> Path:
    """The `store` argument, checked."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise WorkbenchError(f"store must be the path of a folder, not {path!r:.60}.")
    return Path(path).expanduser()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        foreign = any(file.name != LOCK and file.name[0] != "." for file in folder.iterdir())
        if foreign and not (folder / MANIFEST).exists():
            raise WorkbenchError(
                f"{folder} holds other files and no {MANIFEST}. Give store a new or empty folder. "
                "If it is a store of several models, pass a list or mapping of them."
            )
        lock = (folder / LOCK).open("a")
    except OSError as error:
        raise WorkbenchError(
            f"Cannot use {folder} as a store: {error.strerror}. Give a writable folder."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It dies with its process.
        except BlockingIOError:
            raise WorkbenchError(
                f"Another sweep is writing to {folder}. Wait for it, or read it with wb.load_sweep."
            ) from None
        yield


def _manifest_of(plan: Plan) -> dict[str, Any]:
    versions = {name: version(name) for name in LIBRARIES} | {"python": platform.python_version()}
    manifest = {"format": FORMAT, "version": VERSION, "versions": [versions], "model": plan.model}
    manifest |= {
        "options": saved_form(plan.options),
        "prompts": plan.prompts,
        "columns": plan.columns,
    }
    if plan.options.get("mix"):
        raise WorkbenchError("A store cannot tell whether your mix has changed. Leave store out.")
    try:
        return json.loads(json.dumps(manifest))
    except (TypeError, ValueError) as error:
        raise WorkbenchError(
            f"A store keeps prompts and options as JSON, but: {error}. Give them as plain values."
        ) from None


def _merged(old: dict[str, Any], new: dict[str, Any], folder: Path) -> dict[str, Any]:
    defaults = Request("")  # For options that are newer than the store.
    for name, value in new["options"].items():
        stored = saved_options(old["options"]).get(name, getattr(defaults, name))
        # As text, since a schema's key order decides the order of the output.
        if json.dumps(stored) != json.dumps(value):
            raise WorkbenchError(
                f"{folder} holds runs with {name}={stored!r:.80}, not {value!r:.80}. Pass the "
                "same value, or use another store."
            )
    schema = old["options"].get("json_schema")
    if "gbnf" not in old["options"] and schema is not None and is_wrapped(schema):
        raise WorkbenchError(
            f"{folder} holds runs from before a wrapped json_schema was enforced, and new runs "
            "would not compare with them. Use another store."
        )
    versions = old["versions"] + [each for each in new["versions"] if each not in old["versions"]]
    grown = {part: old[part] | new[part] for part in ("prompts", "variants")}
    grown["columns"] = old["columns"] | {
        key: old["columns"].get(key, {}) | each for key, each in new["columns"].items()
    }
    return new | grown | {"versions": versions}


def _variants(manifest: Mapping[str, Any], folder: Path) -> list[Variant]:
    try:
        return [Variant.from_json(*saved) for saved in manifest["variants"].items()]
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged_manifest(folder, error) from None


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise WorkbenchError(
            f"{folder} has no {MANIFEST}. Give the folder that was passed as store."
        )
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise _damaged_manifest(folder, "its format is unknown")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise WorkbenchError(
            f"{folder} is a store of format {manifest.get('version')!r}, and this version of the "
            f"workbench reads up to {VERSION}. Upgrade mlx-workbench."
        )
    manifest.setdefault("columns", {})  # Format 1 has none.
    kinds = dict.fromkeys(["model", "options", "prompts", "columns", "variants"], dict)
    for part, kind in (kinds | {"versions": list}).items():
        if not isinstance(manifest.get(part), kind):
            raise _damaged_manifest(folder, f"it lacks {part!r}")
    return manifest


def _damaged_manifest(folder: Path, cause: object) -> WorkbenchError:
    return WorkbenchError(
        f"{folder / MANIFEST} is no sweep's manifest ({cause}). Restore it, or use another store."
    )


def _parts(folder: Path) -> list[Path]:
    """Failures come first, so that a later success takes their place."""
    return [*folder.glob(f"{FAILED}/part-*.parquet"), *folder.glob("part-*.parquet")]


def _read_runs(files: Sequence[Path], manifest: Mapping[str, Any]) -> dict[RunKey, SweepRun]:
    runs = {}
    for file in files:
        with _reading(file, "and sweep again") as table:
            for record in table.drop_columns(list(_LEGIBLE)).to_pylist():
                key = RunKey(*map(record.pop, _KEY))
                if key.variant_id not in manifest["variants"]:
                    raise KeyError(key.variant_id)
                record["tokens"] = tuple(record["tokens"])
                columns = manifest["columns"].get(key.prompt_id, {})
                runs[key] = SweepRun(
                    key, manifest["prompts"][key.prompt_id], **record, columns=columns
                )
    return runs


@contextmanager
def _reading(file: Path, then: str) -> Iterator[pa.Table]:
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as part:
            yield part.read(use_threads=False)
    except (pa.ArrowException, OSError, KeyError, TypeError, UnicodeError) as error:
        raise WorkbenchError(
            f"{file} is damaged or belongs to another store ({error!r:.200}). Delete it {then}."
        ) from error


def read_scores(folder: Path, only: str | None = None) -> dict[str, dict[RunKey, Any]]:
    """The values that `save_scores` kept, by name."""
    scores = {}
    for file in sorted(folder.glob(f"{SCORES}/score-{digest(only) if only else '*'}.parquet")):
        with _reading(file, "and score again") as table:
            columns = table.to_pydict()
            keys = map(RunKey, *(columns[name] for name in _KEY))
            scores[columns["name"][0]] = dict(zip(keys, columns["value"], strict=True))
    return dict(sorted(scores.items()))


def save_scores(folder: Path, name: str, values: Mapping[RunKey, Any]) -> None:
    """Keep a scorer's values. Older ones stay only if runs that both have show the same scorer."""
    try:
        old = read_scores(folder, name).get(name, {})
        if {repr(old[key]) == repr(values[key]) for key in old.keys() & values.keys()} == {True}:
            values = {**old, **values}
        columns = {
            n: pa.array([getattr(key, n) for key in values], kind) for n, kind in _KEY.items()
        }
        table = pa.table(columns | {"name": [name] * len(values), "value": list(values.values())})
        (folder / SCORES).mkdir(exist_ok=True)
        with atomic_path(folder / SCORES / f"score-{digest(name)}.parquet") as partial:
            pq.write_table(table, partial, write_page_checksum=True)
    except (OSError, WorkbenchError) as error:  # Someone else's store can still be scored.
        notice(f"{name} is not kept in the store: {error}")


def _write(file: Path, runs: Sequence[SweepRun], variants: Mapping[str, Variant]) -> None:
    records = [
        {
            "prompt": run.prompt if isinstance(run.prompt, str) else json.dumps(run.prompt),
            "sampler": repr(variants[run.key.variant_id].sampler),
            "cache_policy": variants[run.key.variant_id].policy_name,
            **run.key._asdict(),
            **{name: getattr(run, name) for name in _RUN | _SINCE_2},
        }
        for run in runs
    ]
    with atomic_path(file) as partial:
        pq.write_table(pa.Table.from_pylist(records, _SCHEMA), partial, write_page_checksum=True)
