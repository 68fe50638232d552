"""A run that a server makes, read chunk by chunk."""

import time
from collections.abc import Callable

from workbench.errors import WorkbenchError
from workbench.generation.run import Update
from workbench.servers.apis.base import Api, Call
from workbench.servers.connection import ServerError
from workbench.servers.responses import ResponseReader
from workbench.traces.trace import Trace
from workbench.traces.transcript import Event


class ServedRun:
    """To a `Stream`, this is both the run and what steps it. Nothing is sent before a step."""

    def __init__(self, api: Api, call: Call, reader: ResponseReader) -> None:
        self.trace: Trace = reader.trace
        self.listener: Callable[[Update], object] | None = None
        self.exception: Exception | None = None
        self._http, self._reader = api.http, reader
        self._answers = api.answers(call)
        self._cancelled, self._has_stop = False, "stop" in call.options
        self._held: list[Event] = []  # Text that came with no token.

    @property
    def busy(self) -> bool:
        return self.trace.finish_reason is None

    def step(self) -> None:
        """Read one chunk."""
        if self._cancelled or not self.busy:
            return self.close()
        try:
            with self._http.reading():
                return self._read()
        except WorkbenchError as error:
            failure = ServerError(str(error), getattr(error, "status", None))
        self._answers.close()
        failure.trace = self._reader.finish("error", str(failure))
        self.exception = failure
        return None

    def cancel(self) -> None:
        self._cancelled = True

    def close(self, reason: str = "cancelled") -> None:
        """Hang up, which ends the run on the server too."""
        self._answers.close()
        if self.busy:
            self._reader.finish(reason)

    def _read(self) -> None:
        began, first = time.perf_counter(), len(self.trace)
        if (body := next(self._answers, None)) is None:
            if self._held and first:
                self._send_update(first - 1)
            if self._reader.finish().finish_reason == "error":
                raise self._http.error("cut its stream short, before it had ended the run.")
            if self.trace.finish_reason == "stop" and not self._has_stop:
                self.trace.finish_reason = "eos"  # Most servers have one word for both.
            return
        chunk = self._reader.feed(body, time.perf_counter() - began)
        for step in range(first, len(self.trace) - 1):
            self._send_update(step)
        said = Event("thinking", chunk.thinking), Event("text", chunk.text)
        self._held += [event for event in said if event.text]
        if len(self.trace) > first:
            self._send_update(len(self.trace) - 1)

    def _send_update(self, step: int) -> None:
        events, self._held = tuple(self._held), []
        if self.listener:
            text = "".join(event.text for event in events)
            self.listener(Update(step, self.trace[step].token, text, events))
