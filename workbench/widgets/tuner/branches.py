"""Every text that a tuner has made, as a tree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.caching.overlap import parts_at
from workbench.sampling.sampler import Sampler
from workbench.traces.trace import Trace


class Branch(NamedTuple):
    """A trace that leaves the branch numbered `parent` at `step`. A root has no parent."""

    trace: Trace
    parent: int | None = None
    step: int = 0


class Pinned(NamedTuple):
    """Setting A of a comparison, and its text."""

    sampler: Sampler
    trace: Trace


def depth_first(branches: Sequence[Branch]) -> Iterator[tuple[int, int]]:
    """Each branch's number and depth, with children after their parent."""
    children: dict[int | None, list[int]] = {}
    for number, branch in enumerate(branches):
        children.setdefault(branch.parent, []).append(number)
    pending = [(number, 0) for number in reversed(children.get(None, []))]
    while pending:
        number, depth = pending.pop()
        yield number, depth
        pending += [(child, depth + 1) for child in reversed(children.get(number, []))]


def comparable(first: Trace, second: Trace) -> bool:
    """Whether two traces drew on the same noise, so that only their samplers tell them apart."""
    return first.seed == second.seed and first.prompt_tokens == second.prompt_tokens


def parting(first: Trace, second: Trace) -> int | None:
    """The first step at which two traces have different tokens."""
    return parts_at(first.tokens, second.tokens)


def was_stopped(trace: Trace) -> bool:
    """Whether the user ended a run before its end."""
    return trace.finish_reason in ("cancelled", "interrupted")
