"""A sweep on a dask.distributed cluster. Workers generate, and only the caller writes the store."""

import math
import pickle
import threading
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from workbench.errors import WorkbenchError
from workbench.experiments.running import IN_FLIGHT, Job, Progress, blocks_of, run_jobs
from workbench.generation.batcher import MAX_ROWS
from workbench.models.model import Model

# In a worker: the model of the latest sweep, by fingerprint. Its tasks take turns.
_loaded: dict[str, Model] = {}
_turn = threading.Lock()


def check_client(executor: Any) -> None:
    """Refuse anything but a client, without needing dask to be installed."""
    if not hasattr(executor, "nthreads"):
        raise WorkbenchError(
            f"executor must be a dask.distributed Client, not {executor!r:.60}. Install "
            "mlx-workbench[cluster] and pass Client(LocalCluster())."
        )


def tasks_of(jobs: Sequence[Job], workers: int) -> list[list[Job]]:
    """Split jobs between prompts where that keeps the workers busy, and else between seeds."""
    blocks = blocks_of(jobs)
    if len(blocks) < workers:
        blocks = blocks_of(jobs, min(math.ceil(len(jobs) / workers), MAX_ROWS))
    enough = min(IN_FLIGHT, len(jobs) / (2 * workers))
    tasks: list[list[Job]] = [[]]
    for block in blocks:
        if len(tasks[-1]) >= enough:
            tasks.append([])
        tasks[-1] += block
    return tasks


def run_on_cluster(
    client: Any, model: Model, jobs: Sequence[Job], max_bytes: int
) -> Generator[Progress, None, None]:
    """Report each task as it finishes. The scheduler gives a dead worker's tasks to others."""
    from distributed import as_completed

    tasks = [_packed(task) for task in tasks_of(jobs, max(len(client.nthreads()), 1))]
    # A task and not scattered data, so that the scheduler can make it again if its holder dies.
    recipe = client.submit(bytes, _packed(model.recipe or _by_value(model)), pure=False)
    work = partial(_work, fingerprint=model.fingerprint, max_bytes=max_bytes)
    futures = client.map(work, tasks, recipe=recipe, pure=False, key="sweep")
    try:
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
            future.release()
    finally:
        client.cancel([recipe, *futures])


def _by_value(model: Model) -> Callable[[], Model]:
    """A model that was wrapped by hand has no name to load it by, so its weights travel."""
    config = {"model_type": model.model_type, "max_position_embeddings": model.max_positions}
    options: dict[str, Any] = {"kernels": model.kernels, "name": model.name, "config": config}
    return partial(Model, model.module, model.tokenizer, **options)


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


def _work(task: bytes, recipe: bytes, fingerprint: str, max_bytes: int) -> Progress:
    with _turn:
        if fingerprint not in _loaded:
            _loaded.clear()
            model = pickle.loads(recipe)()
            if model.fingerprint != fingerprint:
                raise WorkbenchError(
                    f"A worker loaded {model.name} with other weights or another precision than "
                    "yours. Give all machines the same files, and load it with dtype='float32' "
                    "if only some have a GPU."
                )
            _loaded[fingerprint] = model
        reports = list(run_jobs(_loaded[fingerprint], pickle.loads(task), max_bytes))
    runs = [run for report in reports for run in report.runs]
    return Progress(runs, sum(report.computed for report in reports))
