"""One set of settings on every engine: the distributions, their distances, and the reasons."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.display import Shown
from workbench.errors import WorkbenchError, one_of
from workbench.sampling.draw import Draw
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.explanation import Explanation
from workbench.sampling.partial.evidence import kept_row
from workbench.sampling.partial.unknown import Unknown, between, bounds
from workbench.sampling.sampler import Sampler
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.distance import NEGLIGIBLE, Cause, causes, total_variation
from workbench.traces.replay import step_index, with_constraints
from workbench.traces.trace import Trace
from workbench.traces.trace_data import Player

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class EngineComparison(Shown):
    """The engines side by side. Distances are total variation: 0 is equal, 1 is disjoint.

    `samplers` has the engines that took the settings and `refused` the others, with the reason.
    `by_step[s, a, b]` is the distance between two of the former at `steps[s]`. Distributions are
    those of `step`, the one at which engines differ most. A row of logits is step 0.
    Partial evidence may settle a distance only to `bounds`, of shape [2, steps, engines, engines].
    """

    settings: dict[str, Any]
    samplers: dict[str, Sampler]
    refused: dict[str, str]
    reference: str
    trace: Trace | None
    steps: list[int]
    bounds: np.ndarray
    runners: dict[str, Callable[[int], Draw]]

    @property
    def by_step(self) -> np.ndarray:
        """The distances, with NaN where they are unknown."""
        low, high = self.bounds
        return np.where(low == high, low, np.nan)

    @property
    def step(self) -> int:
        """The step at which some two engines differ most."""
        return self.steps[int(self.bounds[0].max(axis=(1, 2)).argmax())]

    @cached_property
    def draws(self) -> dict[str, Draw]:
        """Each engine's draw at `step`."""
        return {engine: run(self.step) for engine, run in self.runners.items()}

    @property
    def probs(self) -> dict[str, np.ndarray]:
        """Each engine's distribution over the whole vocabulary."""
        return {engine: draw.distribution() for engine, draw in self.draws.items()}

    @property
    def distances(self) -> "pd.DataFrame":
        """The distance between every two engines, averaged over the steps compared."""
        import pandas as pd

        return pd.DataFrame(self.by_step.mean(axis=0), [*self.samplers], [*self.samplers])

    def distance(self, engine: str, reference: str | None = None) -> float:
        """One entry of `distances`."""
        return between(*self._between(engine, reference).mean(axis=1).tolist())

    def widest(self, engine: str, reference: str | None = None) -> int:
        """The step at which `engine` is furthest from the reference; a settled one if any."""
        low, high = self._between(engine, reference)
        settled = np.where(low == high, low, 0)
        return self.steps[int((settled if settled.any() else low).argmax())]

    def causes(self, engine: str, reference: str | None = None) -> list[Cause]:
        """How `engine` differs from the reference at their `widest`, the largest effect first."""
        step = self.widest(engine, reference)
        own, other = (self.runners[name](step) for name in self._pair(engine, reference))
        return causes(other, own)

    def explain(self, engine: str) -> Explanation:
        """One engine's account, stage by stage."""
        return self.draws[self._pair(engine, None)[0]].explain()

    def diverges_at(self, engine: str) -> Any:
        """The first step of the trace at which this engine's rules would change the text."""
        sampler = self.samplers[self._pair(engine, None)[0]]
        if self.trace is None:
            raise WorkbenchError("A row of logits has no text to change. Compare on a trace.")
        return self.trace.replay(sampler).diverges_at

    def to_frame(self) -> "pd.DataFrame":
        """A row per engine: its distance from the reference and the cause, or why it refused."""
        import pandas as pd

        rows: list[dict[str, Any]] = []
        for engine, draw in self.draws.items():
            found, distance = self.causes(engine), self.distance(engine)
            unexplained = "unknown" if isinstance(distance, Unknown) else None
            rows.append(
                {
                    "engine": engine,
                    "survivors": len(draw.ids) if draw.settled else None,
                    "distance": distance,
                    "stage": found[0].stage if found else None,
                    "cause": "; ".join(f"{c.stage} {c.difference}" for c in found) or unexplained,
                    "refused": None,
                }
            )
            if np.isnan(self.by_step).any():
                rows[-1]["distance_low"], rows[-1]["distance_high"] = bounds(distance)
        rows += [{"engine": engine, "refused": why} for engine, why in self.refused.items()]
        return pd.DataFrame(rows).astype({"survivors": "Int64"})

    def _between(self, engine: str, reference: str | None) -> np.ndarray:
        a, b = (list(self.samplers).index(name) for name in self._pair(engine, reference))
        return self.bounds[:, :, a, b]

    def _pair(self, engine: str, reference: str | None) -> list[str]:
        pair = [engine, reference or self.reference]
        for name in pair:
            if name in self.refused:
                raise WorkbenchError(self.refused[name])
        return [one_of("engine", name, self.samplers) for name in pair]

    def __repr__(self) -> str:
        distances = ", ".join(f"{engine} {self.distance(engine):.3g}" for engine in self.samplers)
        refused = f"; refused by {', '.join(self.refused)}" if self.refused else ""
        return f"<Distance from {self.reference}: {distances}{refused}>"


def compare_engines(
    source: Any,
    settings: Sampler | Mapping[str, Any] | None = None,
    *,
    step: int | None = None,
    engines: Iterable[str] | None = None,
    reference: str | None = None,
    prompt: Any = (),
    generated: Any = (),
    vocabulary: Vocabulary | None = None,
    **named: Any,
) -> EngineComparison:
    """Run one set of settings on each engine, over a trace, a row of logits or `Evidence`.

    Settings are keywords, a mapping, a sampler or a preset; with none, a trace's own. One left out
    is off, whatever the engine's default. A trace is compared at every step unless given `step`.
    Logits may come with `prompt`, `generated` and `vocabulary`.
    """
    trace = source if isinstance(source, Trace) else None
    sampler = _sampler(settings, named, trace)
    if trace is None:
        if step is not None:
            raise WorkbenchError(f"step={step!r} needs a trace. Leave it out for a row of logits.")
        row, steps = kept_row(source), [0]
        Sampler().step(row, Sampler().start(prompt, generated), 0)  # Report bad input as such.
    elif len(prompt) or len(generated) or vocabulary:
        raise WorkbenchError(
            "A trace has its own prompt, generated and vocabulary. Leave them out."
        )
    else:
        step_index(0, len(trace))  # An empty trace has nothing to compare.
        steps = list(range(len(trace))) if step is None else [step_index(step, len(trace))]
        trace.replay(sampler)  # Report missing logits or code as such, not as a refusal.

    def runner(chosen: Sampler) -> Callable[[int], Draw]:
        if trace is not None:
            return Player(trace, with_constraints(chosen, trace.sampler)).draw
        return lambda _: chosen.step(row, chosen.start(prompt, generated, vocabulary), 0)

    samplers, runners, refused = {}, {}, {}
    names = [engines] if isinstance(engines, str) else ENGINES if engines is None else engines
    for engine in [one_of("engine", name, ENGINES) for name in names]:
        try:
            translated = sampler.with_engine(engine)
            run = runner(translated)
            run(0)  # Some refusals depend on the size of the vocabulary.
        except WorkbenchError as error:
            refused[engine] = str(error)
        else:
            samplers[engine], runners[engine] = translated, run
    if not samplers:
        reason = next(iter(refused.values()), "Name at least one in engines=.")
        raise WorkbenchError(f"No engine takes these settings. {reason}")
    if reference is None:
        reference = sampler.engine if sampler.engine in samplers else next(iter(samplers))
    elif reference in refused:
        raise WorkbenchError(f"{reference} cannot be the reference. {refused[reference]}")

    reference = one_of("reference", reference, samplers)
    by_step = [_distances([run(index) for run in runners.values()]) for index in steps]
    low_high = np.stack(by_step, axis=1)
    return EngineComparison(
        sampler.settings, samplers, refused, reference, trace, steps, low_high, runners
    )


def _sampler(settings: Any, named: dict[str, Any], trace: Trace | None) -> Sampler:
    settings = getattr(settings, "sampler", settings)
    if settings is None and trace is not None and not named:
        if not trace.sampler_known:
            raise WorkbenchError(
                "The server did not say how it sampled this trace. Give the settings, as in "
                "compare_engines(trace, temperature=0.7, top_p=0.9)."
            )
        return trace.sampler
    if isinstance(settings, Sampler):
        return settings.replace(**named)
    if settings is None or isinstance(settings, Mapping):
        return Sampler(**{**(settings or {}), **named})
    raise WorkbenchError(
        f"Settings are keywords, a mapping or a Sampler, not {settings!r}. "
        "Try compare_engines(trace, temperature=0.7, top_p=0.9)."
    )


def _distances(draws: list[Draw]) -> np.ndarray:
    matrix = np.zeros((2, len(draws), len(draws)))
    for a, b in combinations(range(len(draws)), 2):
        matrix[:, a, b] = matrix[:, b, a] = bounds(total_variation(draws[a], draws[b]))
    return np.where(matrix > NEGLIGIBLE, matrix, 0.0)
