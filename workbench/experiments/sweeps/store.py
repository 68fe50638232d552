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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from workbench.atomic import atomic_path, write_text
from workbench.errors import WorkbenchError, notice
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun
from workbench.experiments.sweeps.plan import Plan, Variant, digest
from workbench.files.text import read_json
from workbench.generation.options import is_saved_amateur, saved_form, saved_options
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.models.model import Model
from workbench.sampling.constraints.schemas import is_wrapped

FORMAT, VERSION = "mlx-workbench-sweep", 2
MANIFEST, FAILED, SCORES, LOCK = "_manifest.json", "_failed", "_scores", "_lock"
UNFINISHED, _PARTS = "_unfinished.parquet", "part-*.parquet"
LIBRARIES = ("mlx-workbench", "mlx", "mlx-lm", "numpy", "transformers")

_KEY = {"prompt_id": pa.string(), "variant_id": pa.string(), "seed": pa.uint64()}
_RUN = {
    "tokens": pa.list_(pa.int32()),
    **dict.fromkeys(["text", "answer", "finish_reason", "error"], pa.string()),
    **dict.fromkeys(["surprise", "distortion"], pa.float64()),
    **dict.fromkeys(["prompt_positions", "cache_bytes", "confidence"], pa.float64()),  # Format 2.
}
# For people who read the files directly. We read these from the manifest.
_LEGIBLE = dict.fromkeys(["prompt", "sampler", "cache_policy"], pa.string())
_SCHEMA = pa.schema(_LEGIBLE | _KEY | _RUN)


class Store:
    """A store that is open for writing. `runs` are those that succeeded or are unfinished."""

    def __init__(self, folder: Path, model: Model | Remote, plan: Plan) -> None:
        self.folder, self._manifest = folder, _manifest_of(plan)
        if (folder / MANIFEST).exists():
            old = _read_manifest(folder)
            check_same_model(old["model"], model, folder)
            amateur, saved = plan.options.get("amateur"), old["options"].get("amateur")
            if isinstance(amateur, Model) and saved and is_saved_amateur(amateur, saved):
                self._manifest["options"]["amateur"] = saved
            self._manifest = _merged(old, self._manifest, folder)
        stored = _plan_in(self._manifest, folder)
        self.variants = stored.variants
        self.runs = _read_runs([*folder.glob(UNFINISHED), *folder.glob(_PARTS)], stored)
        self._legible: dict[str, dict[str, str]] = {}  # By variant id.

    def describe(self, plan: Plan) -> None:
        """Write the manifest, once the plan's variants have their final ids."""
        for v in (*self.variants, *plan.variants):
            self._legible[v.id] = {"sampler": repr(v.sampler), "cache_policy": v.policy_name}
        self._manifest["variants"] |= {variant.id: variant.to_json() for variant in plan.variants}
        write_text(self.folder / MANIFEST, json.dumps(self._manifest, indent=1))

    def add(self, runs: Sequence[SweepRun]) -> None:
        """Take in runs, and write those that have ended. Adding them again doubles nothing."""
        for folder, failed in ((self.folder, False), (self.folder / FAILED, True)):
            if part := [run for run in runs if run.failed == failed and not run.unfinished]:
                name = f"part-{digest([run.key for run in part])}.parquet"
                _write(folder / name, self._table(part))
        self.runs |= {run.key: run for run in runs if not run.failed}

    def save_unfinished(self) -> None:
        """Write the tokens so far of the runs that have not ended."""
        if unfinished := [run for run in self.runs.values() if run.unfinished]:
            _write(self.folder / UNFINISHED, self._table(unfinished))
        else:
            (self.folder / UNFINISHED).unlink(missing_ok=True)

    def _table(self, runs: Sequence[SweepRun]) -> pa.Table:
        records = [
            {"prompt": run.prompt if isinstance(run.prompt, str) else json.dumps(run.prompt)}
            | self._legible[run.key.variant_id]
            | run.key._asdict()
            | {name: getattr(run, name) for name in _RUN}
            for run in runs
        ]
        return pa.Table.from_pylist(records, _SCHEMA)


@contextmanager
def open_store(folder: Path, model: Model | Remote, plan: Plan) -> Iterator[Store]:
    """Create or resume a store, and keep other writers out."""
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
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Released if the process dies.
        except BlockingIOError:
            raise WorkbenchError(
                f"Another sweep is writing to {folder}. Wait for it, or read it with wb.load_sweep."
            ) from None
        yield Store(folder, model, plan)


def read_store(folder: Path) -> tuple[Plan, dict[RunKey, SweepRun]]:
    """A store's plan, and each run that has ended. A success takes the place of a failure."""
    # Listed first: a writer's manifest is then new enough for all of them.
    files = [*folder.glob(f"{FAILED}/{_PARTS}"), *folder.glob(_PARTS)]
    plan = _plan_in(_read_manifest(folder), folder)
    return plan, _read_runs(files, plan)


def stored_options(folder: Path | None) -> dict[str, Any]:
    """The options of the store in `folder`, if there is one."""
    if folder is None or not (folder / MANIFEST).is_file():
        return {}
    return saved_options(_read_manifest(folder)["options"])


def identity_of(model: Model | Remote) -> dict[str, Any]:
    """What a store records of its model."""
    known = {name: getattr(model, name) for name in ("name", "revision", "fingerprint")}
    return known | {"eos_ids": list(model.eos_ids), "max_positions": model.max_positions}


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


def _manifest_of(plan: Plan) -> dict[str, Any]:
    versions = {name: version(name) for name in LIBRARIES} | {"python": platform.python_version()}
    manifest = {"format": FORMAT, "version": VERSION, "versions": [versions], "model": plan.model}
    manifest |= {"options": saved_form(plan.options), "prompts": plan.prompts}
    manifest |= {"columns": plan.columns, "variants": {}}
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


def _plan_in(manifest: Mapping[str, Any], folder: Path) -> Plan:
    try:
        variants = [Variant.from_json(*saved) for saved in manifest["variants"].items()]
    except (AttributeError, KeyError, TypeError) as error:
        raise _damaged_manifest(folder, error) from None
    options = saved_options(manifest["options"])
    return Plan(manifest["model"], options, manifest["prompts"], variants, manifest["columns"])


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


def _read_runs(files: Sequence[Path], plan: Plan) -> dict[RunKey, SweepRun]:
    """Of two runs with one key, that of the later file."""
    runs, variant_ids = {}, {variant.id: variant.id for variant in plan.variants}
    for file in files:
        with _reading(file, "and sweep again") as table:
            for record in table.drop_columns(list(_LEGIBLE)).to_pylist():
                prompt_id, variant_id, seed = map(record.pop, _KEY)
                key = RunKey(prompt_id, variant_ids[variant_id], seed)  # An unknown id raises.
                record["tokens"] = tuple(record["tokens"])
                record["columns"] = plan.columns.get(prompt_id, {})
                runs[key] = SweepRun(key, plan.prompts[prompt_id], **record)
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
        _write(folder / SCORES / f"score-{digest(name)}.parquet", table)
    except (OSError, WorkbenchError) as error:  # Someone else's store can still be scored.
        notice(f"{name} is not kept in the store: {error}")


def _write(file: Path, table: pa.Table) -> None:
    file.parent.mkdir(exist_ok=True)
    with atomic_path(file) as partial:
        pq.write_table(table, partial, write_page_checksum=True)
