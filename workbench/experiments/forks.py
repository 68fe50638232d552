"""The tokens that decide how a run ends, found by rolling out from their rivals (Bigelow 2024)."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.display import Shown
from workbench.errors import WorkbenchError, whole_number
from workbench.generation.batcher import IN_FLIGHT, Batcher
from workbench.generation.branching import branch_run, check_origin
from workbench.generation.request import known_options
from workbench.generation.run import Run
from workbench.models.model import Model, check_model
from workbench.progress import progress_bar
from workbench.sampling.draw import Draw
from workbench.sampling.sampler import Sampler
from workbench.sampling.setting import Setting
from workbench.traces.replay import step_index
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

_Z = 1.959964  # Of a 95% interval.


@dataclass(frozen=True)
class Way:
    """A token that a step could have had, or None for all the unlikely ones, and what it led to."""

    token: int | None
    prob: float
    starts: list[int] = field(repr=False)  # The first token of each rollout.
    outcomes: Counter[Hashable] = field(default_factory=Counter)

    def share(self, outcome: Hashable) -> tuple[float, float, float]:
        """The share of the rollouts that had `outcome`, and the ends of its Wilson interval."""
        hits, count = self.outcomes[outcome], self.outcomes.total()
        middle, reach = hits + _Z**2 / 2, _Z * math.sqrt(hits * (1 - hits / count) + _Z**2 / 4)
        return hits / count, (middle - reach) / (count + _Z**2), (middle + reach) / (count + _Z**2)


class Fork(NamedTuple):
    """A step, and how much its token raised the chance of the run's outcome, with a 95% interval.

    `ways` begins with the step's own token. It is empty if that had no likely rival.
    """

    step: int
    prob: float
    shift: float
    low: float
    high: float
    ways: list[Way]


@dataclass(frozen=True, repr=False)
class Forks(Shown):
    """A `Fork` for each of the `steps` looked at. `outcome` is the trace's own."""

    trace: Trace
    outcome: Hashable
    sampler: Sampler
    steps: list[Fork]

    @property
    def rollouts(self) -> int:
        return sum(way.outcomes.total() for fork in self.steps for way in fork.ways)

    @property
    def decisive(self) -> list[Fork]:
        """The steps whose interval leaves out zero, largest shift first."""
        clear = (fork for fork in self.steps if fork.low > 0 or fork.high < 0)
        return sorted(clear, key=lambda fork: -abs(fork.shift))

    def to_frame(self) -> pd.DataFrame:
        """A row for each step."""
        import pandas as pd

        rows = [(fork.step, self.trace[fork.step].text, *fork[1:5]) for fork in self.steps]
        return pd.DataFrame(rows, columns=["step", "text", *Fork._fields[1:5]])

    def __repr__(self) -> str:
        found = (f"{self.trace[f.step].text!r} at step {f.step}" for f in self.decisive[:3])
        said = ", ".join(found) or "no single token"
        return f"<Forks from {self.rollouts:,} rollouts: {said} decided {self.outcome!r}>"


def forks(
    model: Model,
    trace: Trace,
    outcome: Callable[[Trace], Hashable],
    *,
    samples: int = 16,
    alternatives: int = 3,
    min_prob: float = 0.05,
    steps: Iterable[int] | None = None,
    sampler: Sampler | None = None,
    seed: int = 0,
    prefix_cache: PrefixCache | None = None,
    progress: bool = True,
    **options: Any,
) -> Forks:
    """How far each token of `trace` shifted the chance of the ending that `outcome(trace)` names.

    At each step it makes `samples` rollouts from the token written, from each of up to so many
    `alternatives` with at least `min_prob`, and from the rest if together they have as much.
    `sampler` is the trace's, unless that never had a choice: then it is the model's distribution.
    `options` are those of `branch`.
    """
    check_model(model)
    check_origin(model, trace)
    if not callable(outcome):
        raise WorkbenchError(f"outcome must be a function of a trace, not {outcome!r:.60}.")
    if trace.partial:
        raise WorkbenchError("forks needs whole rows of logits. Use a trace saved without top=.")
    samples = whole_number("samples", samples, 1, 100_000)
    alternatives = whole_number("alternatives", alternatives)
    min_prob = Setting(0.05, 0, 1, excluded=(0,), name="min_prob").check(min_prob)
    random, own = np.random.default_rng(whole_number("seed", seed)), _outcome_of(trace, outcome)
    chosen = range(len(trace)) if steps is None else {step_index(s, len(trace)) for s in steps}
    if sampler is None:
        sampler = trace.sampler if any(0 < step.final_prob < 1 for step in trace) else Sampler()
    replay = trace.replay(sampler)
    options = known_options(options) | {"sampler": replay.sampler, "record": False}
    ways = {
        step: _ways(replay[step].draw, trace[step].token, samples, alternatives, min_prob, random)
        for step in sorted(chosen)
    }
    tried = [(step, way) for step, its in ways.items() if its[1:] for way in its]

    def rollouts() -> Iterator[tuple[Run, Way]]:
        for step, way in tried:
            for token in way.starts:
                changes = options | {"seed": int(random.integers(2**53))}
                yield branch_run(model, trace, step, token, changes, "sampled"), way

    total, waiting, running = samples * len(tried), rollouts(), dict[Run, Way]()
    blocks = iter(lambda: dict(islice(waiting, IN_FLIGHT)), {})
    batcher = Batcher(model, prefix_cache=prefix_cache or trace.prefix_cache)
    with progress_bar(total=total, desc="Rollouts", delay=1, disable=not progress) as bar:
        for ended, _ in batcher.work_through(blocks, running):
            for run in ended:
                if run.exception:
                    raise run.exception
                running[run].outcomes[_outcome_of(run.trace, outcome)] += 1
                bar.update()
    return Forks(trace, own, replay.sampler, [_fork(step, ways[step], own) for step in ways])


def _ways(
    draw: Draw, token: int, samples: int, most: int, min_prob: float, random: np.random.Generator
) -> list[Way]:
    ids, probs = draw.ids, np.where(draw.ids == token, 0, draw.probs)
    likely = sorted(np.flatnonzero(probs >= min_prob), key=lambda place: -probs[place])[:most]
    rivals = [Way(int(ids[at]), float(probs[at]), [int(ids[at])] * samples) for at in likely]
    probs[likely] = 0
    if (rest := float(probs.sum())) >= min_prob:
        rivals.append(Way(None, rest, random.choice(ids, samples, p=probs / rest).tolist()))
    return [Way(token, draw.prob(token), [token] * samples), *rivals]


def _outcome_of(trace: Trace, outcome: Callable[[Trace], Hashable]) -> Hashable:
    value = outcome(trace)
    value = value.item() if isinstance(value, np.generic) else value
    by_identity = value is not None and type(value).__eq__ is object.__eq__
    if by_identity or not isinstance(value, Hashable) or value != value:
        raise WorkbenchError(
            f"outcome returned {value!r:.60}, which cannot be compared between runs. Return text, "
            "a number, True or False, a tuple or None."
        )
    return value


def _fork(step: int, ways: list[Way], outcome: Hashable) -> Fork:
    """Σ p(rival) · (share after the own token − share after the rival).

    The interval joins the shares' Wilson intervals (Zou and Donner 2008), and is widened by the
    probability of the tokens that were not tried.
    """
    prob, rivals = ways[0].prob, [-way.prob for way in ways[1:]]
    ways = ways if rivals else []
    shift = below = above = 0.0
    for weight, way in zip([-sum(rivals), *rivals], ways, strict=False):
        share, low, high = way.share(outcome)
        down, up = sorted([weight * (low - share), weight * (high - share)])
        shift, below, above = shift + weight * share, below + down**2, above + up**2
    untried = max(1 - prob + sum(rivals), 0.0)
    low, high = shift - math.sqrt(below) - untried, shift + math.sqrt(above) + untried
    return Fork(step, prob, shift, low, high, ways)
