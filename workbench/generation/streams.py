"""One run, stepped by whoever reads it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from workbench.generation.run import Update
from workbench.traces.trace import Trace


class Driver(Protocol):
    """What moves a run on: a `Batcher`, or a server's answer."""

    @property
    def busy(self) -> bool: ...
    def step(self) -> object: ...
    def close(self, reason: str = ...) -> None: ...


class Driven(Protocol):
    """What a stream needs of a `Run`."""

    trace: Trace
    listener: Callable[[Update], object] | None
    exception: Exception | None

    def cancel(self) -> None: ...


class Stream:
    """An iterator of one `Update` for each token. `trace` grows with it, and is there at once.

    A failure is raised after the tokens before it. A KeyboardInterrupt in the model ends the
    stream, and dropping an unfinished stream cancels it; either way the trace keeps its tokens.
    """

    def __init__(self, driver: Driver, run: Driven) -> None:
        self.trace = run.trace
        self._driver = driver
        self._run = run
        self._stepping = threading.Lock()
        self._updates: deque[Update] = deque()
        run.listener = self._updates.append
        self._raise_failure()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Update:
        try:
            with self._stepping:
                while self._driver.busy and not self._updates:
                    self._driver.step()
        except KeyboardInterrupt:
            self._driver.close("interrupted")
        if self._updates:
            return self._updates.popleft()
        self._raise_failure()
        raise StopIteration

    def cancel(self) -> None:
        """Stop within a token or a prefill chunk. Safe from any thread."""
        self._run.cancel()
        if self._stepping.acquire(blocking=False):  # Nobody may ever read on, so end it here.
            try:
                self._driver.step()
            finally:
                self._stepping.release()

    def result(self) -> Trace:
        """Run to the end and return the trace."""
        self._run.listener = None  # Nobody will read the updates.
        try:
            deque(self, maxlen=0)
        except KeyboardInterrupt:
            self._driver.close("interrupted")
        return self.trace

    def __del__(self) -> None:
        self._driver.close()

    def _raise_failure(self) -> None:
        error, self._run.exception = self._run.exception, None
        if error is not None:
            raise error
