"""Running a sweep's jobs on a server, as many at once as its connection allows."""

import threading
import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import islice
from math import nan

from workbench.experiments.analysis.sweep_run import SweepRun
from workbench.experiments.sweeps.scheduling import Progress, SweepJob
from workbench.generation.remote import Remote
from workbench.sampling.partial.served import SeenVocabulary
from workbench.servers.connection import ServerError
from workbench.traces.trace import Trace

_MOST_FAILURES_IN_A_ROW = 8
_BAD_REQUEST, _TURNED_AWAY = (400, 422), (401, 403, 429)


def run_remotely(server: Remote, jobs: Sequence[SweepJob]) -> Generator[Progress, None, None]:
    """Generate every job. Once the server turns us away or keeps failing, no more are sent."""
    waiting, stopping = iter(jobs), threading.Event()
    running: set[Future[tuple[SweepRun, int | None]]] = set()
    failures, halted = 0, None
    with ThreadPoolExecutor(server.concurrency) as pool:
        try:
            while True:
                room = 0 if halted else server.concurrency - len(running)
                running |= {pool.submit(_run, server, j, stopping) for j in islice(waiting, room)}
                if not running:
                    break
                done, running = wait(running, return_when=FIRST_COMPLETED)
                ended = [future.result() for future in done]
                for run, status in ended:
                    failures = (failures + 1) * (run.failed and status not in _BAD_REQUEST)
                    if status in _TURNED_AWAY or failures >= _MOST_FAILURES_IN_A_ROW:
                        halted = run.error
                yield Progress([run for run, _ in ended], 0)
        finally:
            stopping.set()
    yield Progress([_failed(job, f"Not sent, after this: {halted}") for job in waiting], 0)


def _lasting_tokens(trace: Trace) -> tuple[int, ...]:
    """The server's ids, or else a hash of each token's text, which any later connection repeats."""
    words = trace.vocabulary
    assert isinstance(words, SeenVocabulary)
    spare = words.FIRST_SPARE
    return tuple(
        token if words.has_ids and token < spare else spare + zlib.crc32(words.pieces[token]) // 4
        for token in trace.tokens
    )


def _run(server: Remote, job: SweepJob, stopping: threading.Event) -> tuple[SweepRun, int | None]:
    """The run, and the HTTP status of its failure."""
    status = None
    try:
        stream = server.stream(job.request)
        trace = stream.trace
        for _ in stream:
            if stopping.is_set():
                stream.cancel()
    except ServerError as error:
        if error.trace is None:
            return _failed(job, str(error)), error.status
        trace, status = error.trace, error.status
    run = SweepRun.from_trace(job.key, trace=trace, **job.prompt.run_fields)
    return replace(run, tokens=_lasting_tokens(trace)), status


def _failed(job: SweepJob, error: str) -> SweepRun:
    nothing = (), "", "", "error", error, nan, nan
    return SweepRun(job.key, job.prompt.given, *nothing, columns=job.prompt.columns)
