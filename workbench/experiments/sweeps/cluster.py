"""A sweep on a dask.distributed cluster. Workers generate, and only the caller writes the store."""

import hashlib
import math
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.errors import WorkbenchError, notice
from workbench.experiments.sweeps.own_code import (
    MADE_UP,
    RUNS_WITH_PROBE,
    same_probe,
    telling_runs,
    with_probes,
)
from workbench.experiments.sweeps.plan import Plan, Variant
from workbench.experiments.sweeps.rerun import reproduces
from workbench.experiments.sweeps.scheduling import (
    Progress,
    SweepJob,
    blocks_of,
    run_jobs,
)
from workbench.generation.batcher import IN_FLIGHT, MAX_ROWS
from workbench.models.model import Model

# Seconds without a worker until the sweep says so, and until it stops if none was asked for.
NOTICE_AFTER, GIVE_UP_AFTER = 3.0, 20.0

_WORKER_ID = uuid.uuid4().hex  # Names this process, and so the versions that it imported.
# In a worker: the latest sweep's model and draft, by a hash of their loaders. Tasks take turns.
_loaded: dict[str, list[Any]] = {}
_turn = threading.Lock()


def check_client(executor: Any) -> None:
    """Refuse anything but a client, without needing dask to be installed."""
    if not hasattr(executor, "nthreads"):
        raise WorkbenchError(
            f"executor must be a dask.distributed Client, not {executor!r:.60}. Install "
            "mlx-workbench[cluster] and pass Client(LocalCluster())."
        )


def _tasks_of(jobs: Sequence[SweepJob], workers: int) -> list[list[SweepJob]]:
    """Split jobs between prompts where that keeps the workers busy, and else between seeds."""
    blocks = blocks_of(jobs)
    if len(blocks) < workers:
        blocks = blocks_of(jobs, min(math.ceil(len(jobs) / workers), MAX_ROWS))
    enough = min(IN_FLIGHT, len(jobs) / (2 * workers))
    tasks: list[list[SweepJob]] = [[]]
    for block in blocks:
        if len(tasks[-1]) >= enough:
            tasks.append([])
        tasks[-1] += block
    return tasks


def run_on_cluster(
    client: Any,
    model: Model,
    plan: Plan,
    jobs: Sequence[SweepJob],
    max_bytes: int | None,
    draft: Any,
) -> Generator[Progress, None, None]:
    """Report each task as it finishes. The scheduler gives a dead worker's tasks to others."""
    from distributed import KilledWorker

    own = {variant.id: variant for variant in plan.variants if any(variant.own_code)}
    tasks = [
        _packed((task, _own_code_in(task, plan, own)))
        for task in _tasks_of(jobs, max(len(client.nthreads()), 1))
    ]
    packed = _packed([_loader(model), _loader(draft)])
    # A task and not scattered data, so that the scheduler can make it again if its holder dies.
    loader = client.submit(bytes, packed, pure=False)
    work = partial(_work, loader_id=hashlib.sha256(packed).hexdigest(), max_bytes=max_bytes)
    futures = client.map(work, tasks, loader=loader, pure=False, key="sweep")
    checked = set()
    try:
        for future in _as_completed(client, futures):
            worker, report = future.result()
            # A probe cannot see everything, nor any cache rule: make some runs again here.
            for key in own.keys() & {run.key.variant_id for run in report.runs if not run.failed}:
                if (code := (worker, own[key].own_code)) not in checked:
                    checked.add(code)
                    runs = [run for run in report.runs if run.key.variant_id == key]
                    if not reproduces(model, plan, own[key], telling_runs(runs, RUNS_WITH_PROBE)):
                        raise _stale(own[key])
            yield report
            future.release()
    except KilledWorker as error:
        raise WorkbenchError(
            "Every worker that took one part of this sweep died, most often for lack of memory. "
            "Give each more, or lower max_bytes. With a store, the same call then resumes."
        ) from error
    finally:
        client.cancel([loader, *futures])


def _as_completed(client: Any, futures: Sequence[Any]) -> Iterator[Any]:
    """The futures as they end. Without workers it says so, and waits only if some may come."""
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    left, last_seen, told = len(futures), time.monotonic(), False
    while left:
        try:
            future = ended.get(timeout=NOTICE_AFTER / 4)
        except queue.Empty:
            if client.nthreads():
                last_seen, told = time.monotonic(), False
            waited = time.monotonic() - last_seen
            if waited > NOTICE_AFTER and not told:
                notice("The cluster has no workers. Waiting for one; an interrupt keeps the runs.")
                told = True
            if waited > GIVE_UP_AFTER and _wants_no_workers(client.cluster):
                raise WorkbenchError(
                    "The cluster has no workers and has asked for none. Call cluster.scale(n)."
                ) from None
        else:
            left, last_seen = left - 1, time.monotonic()
            yield future


def _wants_no_workers(cluster: Any) -> bool:
    """Whether none will come. A batch queue may take hours, and a bare address has no cluster."""
    return cluster is not None and not cluster.plan and not getattr(cluster, "_adaptive", None)


def _own_code_in(task: Sequence[SweepJob], plan: Plan, own: Mapping[str, Variant]) -> Plan:
    """What a worker needs to probe the stages of one task."""
    texts = {MADE_UP, *(job.key.prompt_id for job in task)}
    used = [own[key] for key in own.keys() & {job.key.variant_id for job in task}]
    probed = [replace(v, probe={text: v.probe[text] for text in texts}) for v in used if v.probe]
    return Plan({}, {"max_tokens": plan.options["max_tokens"]}, {}, probed)


def _stale(variant: Variant) -> WorkbenchError:
    return WorkbenchError(
        f"On a worker, {variant.own_code_names} does not do what it does here, so that worker's "
        "runs were dropped. It may have an older import, or other files or environment variables. "
        "Make them the same and call client.restart()."
    )


def _loader(model: Any) -> Callable[[], Any]:
    """How a worker gets this model. A draft that is no model travels as it is."""
    if not isinstance(model, Model):
        return lambda: model
    # One that was wrapped by hand has no name to load it by, so its weights travel.
    by_value = partial(Model, model.module, model.tokenizer, kernels=model.kernels, name=model.name)
    limits = model.max_positions, model.eos_ids  # The caller may have changed them since loading.
    return partial(_load, model.recipe or by_value, model.fingerprint, limits)


def _packed(value: object) -> bytes:
    """Bytes, which dask passes on untouched; it would take tuples and dataclasses apart."""
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise WorkbenchError(
            f"The model or one of your stages cannot be sent to a worker: {error}. Use wb.load, "
            "keep such objects out of a stage's closure and globals, or leave executor out."
        ) from error


def _load(recipe: Callable[[], Model], fingerprint: str, limits: tuple[Any, Any]) -> Model:
    model = recipe()
    if why := model.mismatch(fingerprint):
        raise WorkbenchError(
            f"Beside yours, the {model.name} that a worker loaded {why}. "
            "Give all machines the same files, and load it with dtype='float32' if only some "
            "have a GPU."
        )
    model.max_positions, model.eos_ids = limits
    return model


def _work(
    task: bytes, loader: bytes, loader_id: str, max_bytes: int | None
) -> tuple[str, Progress]:
    with _turn:
        if loader_id not in _loaded:
            _loaded.clear()
            _loaded[loader_id] = [load() for load in pickle.loads(loader)]
        (model, draft), (jobs, plan) = _loaded[loader_id], pickle.loads(task)
        here = with_probes(model, plan, [job.prompt for job in jobs])
        for ours, callers in zip(here.variants, plan.variants, strict=True):
            if not same_probe(ours.probe, callers.probe):
                raise _stale(ours)
        reports = list(run_jobs(model, jobs, max_bytes, draft))
    runs = [run for report in reports for run in report.runs]
    return _WORKER_ID, Progress(runs, sum(report.computed for report in reports))
