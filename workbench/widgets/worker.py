"""Runs a widget's slow work off the kernel's thread, so that the notebook stays usable."""

import atexit
import threading
from collections.abc import Callable, Sequence

from workbench.errors import WorkbenchError
from workbench.generation.streams import Stream
from workbench.models.device import short_lived_thread

_EXIT_SECONDS = 60  # A job looks at its event between passes, which are shorter than this.


def error_message(error: BaseException) -> str:
    """An error as one message for a widget to show."""
    return str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"


class _Thread(threading.Thread):
    """A thread that gives back what MLX holds for it, and that Python waits for at exit."""

    def __init__(self, work: Callable[[], None], cancel: Callable[[], None]) -> None:
        # A daemon: Python joins other threads before `atexit` could cancel their jobs.
        super().__init__(target=work, name="workbench-worker", daemon=True)
        self.cancel = cancel

    def run(self) -> None:
        with short_lived_thread():
            super().run()
        self.cancel = lambda: None  # A finished thread keeps no widget alive.


@atexit.register
def _finish_threads() -> None:
    """A thread that is still inside MLX when Python shuts down aborts the process."""
    for thread in threading.enumerate():
        if isinstance(thread, _Thread):
            thread.cancel()
            thread.join(_EXIT_SECONDS)


class Worker:
    """Runs jobs one at a time, in order, on a thread that lives only while there is work.

    A job is a function of a `threading.Event`, which is set when the job should give up. It runs
    from start to end on one thread, as MLX needs. An idle worker holds no thread and no job, so
    a widget that is dropped needs no closing.

        worker = Worker(on_error=show_message, on_idle=redraw)
        worker.submit(lambda stop: context.extend(ids))
    """

    def __init__(
        self, on_error: Callable[[str], object], on_idle: Callable[[], object] | None = None
    ) -> None:
        self.streams: Sequence[Stream] = ()  # Cancelled with the jobs, even in a prefill.
        self._on_error = on_error
        self._on_idle = on_idle
        self._lock = threading.Lock()
        self._waiting: list[Callable[[threading.Event], object]] = []
        self._stop: threading.Event | None = None  # The running job's.
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        """Whether a job is running or waiting."""
        with self._lock:
            return self._stop is not None or bool(self._waiting)

    def submit(self, job: Callable[[threading.Event], object], *, replace: bool = False) -> None:
        """Run `job` after the others, or with `replace` in place of them."""
        with self._lock:
            if replace:
                self._cancel()
            self._waiting.append(job)
            if self._thread is None:
                self._thread = _Thread(self._run, self.cancel)
                self._thread.start()

    def cancel(self) -> None:
        """Drop the waiting jobs and ask the running one to give up."""
        with self._lock:
            self._cancel()
            streams, self.streams = self.streams, ()
        for stream in streams:
            stream.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the work is done. False if `timeout` seconds passed first."""
        if thread := self._thread:
            thread.join(timeout)
        return not self.busy

    def _cancel(self) -> None:
        self._waiting.clear()
        if self._stop:
            self._stop.set()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                job = self._waiting.pop(0)
                self._stop = stop = threading.Event()
            self._attempt(job, stop)
            with self._lock:
                self._stop = None
            if self._on_idle and not self.busy:
                self._attempt(self._on_idle)

    def _attempt(self, work: Callable[..., object], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._on_error(error_message(error))
