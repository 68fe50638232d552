"""What a run's tokens say: text, thinking and tool calls, as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class Event:
    """A stretch of output with its markers taken off.

    `kind` is "text", "thinking" or "tool_call". A tool call has its `name` and `arguments` in
    `call`. One that could not be parsed is of kind "text", with the reason in `error`.
    """

    kind: str
    text: str
    call: dict[str, Any] | None = None
    error: str | None = None


@dataclass(frozen=True)
class Transcript:
    """A finished run's `text` (markers included), its events, and each token's segment."""

    text: str
    events: tuple[Event, ...]
    segments: tuple[str, ...]


def merged(events: Iterable[Event]) -> list[Event]:
    """Join neighbouring text, and thinking. What is left does not depend on token boundaries."""
    joined: list[Event] = []
    for kind, group in groupby(events, lambda e: None if e.call or e.error else e.kind):
        run = list(group)
        joined += [replace(run[0], text="".join(event.text for event in run))] if kind else run
    return joined
