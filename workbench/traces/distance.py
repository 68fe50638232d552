"""How far apart two samplers' distributions are, and which differences between them cause it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.sampling.draw import Draw, State
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.partial_draw import PartialDraw
from workbench.sampling.stage import Stage

NEGLIGIBLE = 1e-9  # Below this a distance is float rounding.


def total_variation(first: Draw, second: Draw) -> float:
    """The share of probability that one distribution would have to move to become the other."""
    if not (first.settled and second.settled):
        assert isinstance(first, PartialDraw) and isinstance(second, PartialDraw)
        return first.distance(second)
    ids, others = first.ids, second.ids
    if np.array_equal(ids, others):
        return float(np.abs(first.probs - second.probs).sum()) / 2
    at = others.searchsorted(ids).clip(max=len(others) - 1)
    matched = np.where(others[at] == ids, second.probs[at], 0.0)
    return min(float(np.maximum(first.probs - matched, 0.0).sum()), 1.0)


class Cause(NamedTuple):
    """One difference between two chains, and the distance that is left once it is undone."""

    stage: str
    difference: str
    remaining: float


class _Link(NamedTuple):
    key: tuple[str, int]  # The stage's name, and its number among stages of that name.
    stage: Stage  # With every argument spelt out among its options.
    memory: Any


def causes(first: Draw, second: Draw) -> list[Cause]:
    """How `second`'s chain differs from `first`'s, the largest effect first.

    The first chain is turned into the second one edit at a time, always by the edit that brings
    the distributions closest. Edits that change nothing here are left out.
    """

    def tried(chain: list[_Link]) -> Iterator[tuple[Cause, list[_Link], Draw]]:
        for name, difference, edited in _edits(chain, goal):
            state = State(first.state.history, tuple(link.memory for link in edited))
            try:
                draw = first.under([link.stage for link in edited], state)
            except ValueError:  # A mix of two engines may be invalid.
                continue
            if not isinstance(left := total_variation(draw, second), Unknown):
                yield Cause(name, difference, left if left > NEGLIGIBLE else 0.0), edited, draw

    found = []
    chain, goal, before = _links(first), _links(second), first
    remaining = total_variation(first, second)
    while remaining > NEGLIGIBLE and (edits := list(tried(chain))):
        least = min(cause.remaining for cause, _, _ in edits)
        cause, chain, after = next(e for e in edits if e[0].remaining <= least + NEGLIGIBLE)
        if total_variation(before, after) > NEGLIGIBLE:
            found.append(cause)
        before, remaining = after, cause.remaining
    return found


def _links(draw: Draw) -> list[_Link]:
    seen: Counter[str] = Counter()
    links = []
    for stage, memory in zip(draw.stages, draw.state.memories, strict=True):
        seen[stage.name] += 1
        arguments = (getattr(stage.function, "__kwdefaults__", None) or {}) | stage.arguments
        spelt_out = replace(stage, settings={}, given={}, options=arguments)
        links.append(_Link((stage.name, seen[stage.name]), spelt_out, memory))
    return links


def _edits(chain: list[_Link], goal: list[_Link]) -> Iterator[tuple[str, str, list[_Link]]]:
    """Each single step from `chain` towards `goal`: the stage, the words, and the new chain."""
    places = {link.key: place for place, link in enumerate(goal)}
    # When temperature and a filter swap places, either could be blamed. Try temperature first.
    for at, link in sorted(enumerate(chain), key=lambda item: item[1].key[0] != "temperature"):
        name, rest = link.stage.name, chain[:at] + chain[at + 1 :]
        if link.key not in places:
            yield name, "does not run", rest
            continue
        to = _best_place(rest, link, places, at)
        if to != at:
            passed = ", ".join(other.stage.name for other in rest[min(at, to) : max(at, to)])
            words = f"runs {'after' if to > at else 'before'} {passed}"
            yield name, words, [*rest[:to], link, *rest[to:]]
        for option, value in goal[places[link.key]].stage.options.items():
            if (old := link.stage.options.get(option)) != value:
                changed = link._replace(stage=link.stage.variant(**{option: value}))
                words = f"has {option}={value!r} in place of {old!r}"
                yield name, words, [*rest[:at], changed, *rest[at:]]
    for link in goal:
        if all(link.key != other.key for other in chain):
            to = _best_place(chain, link, places, 0)
            yield link.stage.name, "runs as well", [*chain[:to], link, *chain[to:]]


def _best_place(rest: list[_Link], link: _Link, places: dict[tuple[str, int], int], at: int) -> int:
    """The position in `rest` that leaves the fewest stages out of order; the nearest to `at`."""
    sides = [np.sign(places.get(other.key, places[link.key]) - places[link.key]) for other in rest]
    wrong = [sides[:to].count(1) + sides[to:].count(-1) for to in range(len(rest) + 1)]
    return min(range(len(wrong)), key=lambda to: (wrong[to], abs(to - at)))
