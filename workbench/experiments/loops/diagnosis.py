"""Where a trace starts to loop, and why its sampler did not get it out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.display import Shown
from workbench.errors import WorkbenchError
from workbench.experiments.loops.remedies import Remedies, try_remedies
from workbench.experiments.metrics import find_loop
from workbench.models.model import Model
from workbench.sampling.engines.dialects import window_is_off
from workbench.sampling.explanation import Explanation, Fate, Move
from workbench.sampling.partial.unknown import Unknown, between, bounds
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import built_in, is_off
from workbench.traces.step import Step
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

_AGAINST_REPETITION = ("penalties", "dry", "no_repeat_ngram")
_WINDOWS = {"penalties": "repeat_last_n", "dry": "dry_penalty_last_n"}


class Turn(NamedTuple):
    """One pass through the phrase, and the chance of leaving it somewhere along the way."""

    step: int
    raw_escape: float  # Under the model alone.
    escape: float  # Under the sampler.


class Reason(NamedTuple):
    """Why the loop held.

    `kind` is "no_penalty", "window", "breakers", "weak", "backfired", "cut", "sharpened",
    "reinforced" or "unknown".
    """

    kind: str
    stage: str | None
    text: str


class WayOut(NamedTuple):
    """The model's likeliest departure from the last whole turn."""

    step: int
    fate: Fate


@dataclass(frozen=True, eq=False, repr=False)
class LoopDiagnosis(Shown):
    """The loop that a trace ends in; `start` and `period` are None if it ends in none.

    `stages` is the chance of escaping the last whole turn after each stage. It and `way_out` are
    empty for a trace whose steps cannot be explained.
    """

    trace: Trace
    start: int | None = None
    period: int | None = None
    turns: tuple[Turn, ...] = ()
    stages: tuple[tuple[str, float], ...] = ()
    way_out: WayOut | None = None
    reasons: tuple[Reason, ...] = ()
    remedies: Remedies | None = None

    @property
    def phrase(self) -> str:
        """The text that repeats."""
        if self.start is None or self.period is None or self.trace.vocabulary is None:
            return ""
        return self.trace.vocabulary.decode(self.trace.tokens[self.start :][: self.period])

    def to_frame(self) -> "pd.DataFrame":
        """A row per whole turn, the phrase's first appearance included."""
        import pandas as pd

        index = pd.RangeIndex(1, len(self.turns) + 1, name="turn")
        return pd.DataFrame(self.turns, index, list(Turn._fields))

    def try_remedies(self, model: Model, remedies: Any = None, **options: Any) -> Remedies:
        """Generate again under each remedy, over seeds, and rank them.

        `remedies` maps names to samplers, or lists samplers; by default they follow from the
        diagnosis. `options` are `prompts`, `seeds`, `max_tokens` and others of `wb.sweep`.
        """
        if self.period is None:
            raise WorkbenchError("This trace ends in no loop, so there is nothing to remedy.")
        window = max(64, 4 * self.period)  # Wide enough to see several turns.
        return try_remedies(self.trace, model, remedies, self._changes(window), window, **options)

    def _changes(self, window: int) -> list[dict[str, Any]]:
        """The settings that would undo what the diagnosis found."""
        changes: list[dict[str, Any]] = []
        for kind, name, _ in self.reasons:
            if kind == "window":
                changes.append({_WINDOWS[str(name)]: window})
            elif kind == "breakers":
                changes.append({"dry_sequence_breakers": []})
            elif kind == "cut" and name != "temperature":
                changes += [
                    dict.fromkeys(s.given) for s in self.trace.sampler.stages if s.name == name
                ]
        return changes

    def __repr__(self) -> str:
        if self.start is None:
            return "<No loop: the trace does not end in a phrase said three times>"
        head = f"Loop from step {self.start}, period {self.period}: {self.phrase!r}"
        return "\n".join([head, *(f"- {reason.text}" for reason in self.reasons)])


def diagnose_loop(trace: Trace, model: Model | None = None, **options: Any) -> LoopDiagnosis:
    """Find the loop that `trace` ends in, the chance of escape at each turn, and why it held.

    That needs no model. With one, `remedies` is `try_remedies(model, **options)`.
    """
    if not isinstance(trace, Trace):
        raise WorkbenchError(f"diagnose_loop takes a trace from wb.generate, not {trace!r:.60}.")
    if options and model is None:
        raise WorkbenchError(f"{', '.join(options)} is for trying remedies. Pass the model too.")
    steps = trace[:]
    loop = find_loop([step.token for step in steps])
    if loop is None:
        return LoopDiagnosis(trace)
    start, period = loop
    passes = [steps[at : at + period] for at in range(start, len(steps) - period + 1, period)]
    turns = tuple(
        Turn(
            turn[0].index,
            _raw_escape([step.surprise for step in turn]),
            _escape([step.final_prob for step in turn]),
        )
        for turn in passes
    )
    diagnosis = _explained(LoopDiagnosis(trace, start, period, turns), passes[-1])
    if model is None:
        return diagnosis
    return replace(diagnosis, remedies=diagnosis.try_remedies(model, **options))


def _escape(stay: list[float]) -> float:
    least, most = map(math.prod, zip(*map(bounds, stay), strict=True))
    return between(max(1 - most, 0.0), max(1 - least, 0.0))


def _raw_escape(surprises: list[float]) -> float:
    least, most = map(sum, zip(*map(bounds, surprises), strict=True))
    return between(-math.expm1(-least), -math.expm1(-most))


def _explained(diagnosis: LoopDiagnosis, turn: list[Step]) -> LoopDiagnosis:
    """The diagnosis with what one turn shows about each stage."""
    chain = turn[-1].sampler.stages
    if not turn[-1].sampler_known:
        text = "The server did not say how it sampled, so what its sampler did is unknown."
        ways = (WayOut(s.index, fate) for s in turn for fate in _best_other(s.explanation, s.token))
        way_out = max(ways, key=lambda way: way.fate.raw_prob, default=None)
        reasons = (Reason("unknown", None, text), *_reinforcement(diagnosis.turns))
        return replace(diagnosis, way_out=way_out, reasons=reasons)
    if not all(step.explainable and step.sampler == turn[-1].sampler for step in turn):
        reasons = (*_penalty_reasons(turn, None), *_reinforcement(diagnosis.turns))
        return replace(diagnosis, reasons=reasons)
    moves: list[list[Move | None]] = [[] for _ in chain]  # Of the loop's tokens, by stage.
    exits = []
    for step in turn:  # One explanation at a time: each holds several whole rows.
        explanation = step.explanation
        own = explanation.fate(step.token).moves
        for index, column in enumerate(moves):
            column.append(own[index] if index < len(own) else None)
        exits += [WayOut(step.index, fate) for fate in _best_other(explanation, step.token)]
    stages = tuple(
        (stage.name, _escape([move.prob_after if move else 0.0 for move in column]))
        for stage, column in zip(chain, moves, strict=True)
    )
    way_out = max(exits, key=lambda way: way.fate.raw_prob, default=None)
    reasons = (
        *_penalty_reasons(turn, moves),
        *_narrowing(chain, stages, diagnosis.turns[-1].raw_escape, way_out),
        *_reinforcement(diagnosis.turns),
    )
    return replace(diagnosis, stages=stages, way_out=way_out, reasons=reasons)


def _best_other(explanation: Explanation, token: int) -> list[Fate]:
    others = [other for other in explanation.raw.ranked(2).tolist() if other != token]
    return [explanation.fate(other) for other in others[:1]]


def _penalty_reasons(turn: list[Step], moves: list[list[Move | None]] | None) -> Iterator[Reason]:
    sampler = turn[-1].sampler
    penalties = {i: stage for i, stage in enumerate(sampler.stages) if _penalises(stage)}
    if not penalties:
        yield Reason("no_penalty", None, "No built-in stage penalises repetition.")
    for index, stage in penalties.items():
        if why := next((sampler.ignored[k] for k in stage.given if k in sampler.ignored), None):
            yield Reason("no_penalty", stage.name, f"{stage.name} never ran: {why}.")
        elif text := _short_window(stage, len(turn)):
            yield Reason("window", stage.name, text)
        elif moves is not None:
            drops = [move.logit_before - move.logit_after for move in moves[index] if move]
            yield _too_weak(stage, turn, np.array(drops or [0.0]))


def _penalises(stage: Stage) -> bool:
    return stage.name in _AGAINST_REPETITION and built_in(stage) and not is_off(stage)


def _short_window(stage: Stage, period: int) -> str | None:
    key = _WINDOWS.get(stage.name, "")
    size = stage.values.get(key, -1)
    if window_is_off(size, stage.options):
        return f"The window is empty: on this engine {key}={size} turns the penalty off."
    if 0 < size < period:
        return (
            f"The window is shorter than the period: with {key}={size} and {period} tokens a "
            "turn, the penalty never sees what stood in the same place a turn ago."
        )
    return None


def _too_weak(stage: Stage, turn: list[Step], drops: np.ndarray) -> Reason:
    if np.isnan(drops).any():
        text = (
            f"What {stage.name} did to the loop is unknown: that takes raw logits and the prompt."
        )
        return Reason("unknown", stage.name, text)
    if not drops.any():
        effect = f"{stage.name} left every token of the loop as it was."
    else:
        effect = f"{stage.name} took only {drops.mean():.2g} from the loop's logits on average."
    values = stage.values
    breakers = values["dry_sequence_breakers"] if values.get("dry_multiplier") else ()
    text = "".join(step.text for step in turn)
    tokens = {step.token for step in turn}
    if inside := [b for b in breakers if (b in text if isinstance(b, str) else b in tokens)]:
        hint = f" The loop holds the breaker {inside[0]!r}, where DRY restarts its count."
        return Reason("breakers", stage.name, effect + hint)
    if stage.name == "penalties" and drops.any() and not values.get("frequency_penalty"):
        effect += " It counts a token once, so further turns add nothing."
    return Reason("weak", stage.name, effect)


def _narrowing(
    chain: tuple[Stage, ...],
    stages: tuple[tuple[str, float], ...],
    before: float,
    way_out: WayOut | None,
) -> Iterator[Reason]:
    """The stages that removed the best way out, or made escape much less likely."""
    for stage, (name, after) in zip(chain, stages, strict=True):
        change = f"the chance of escape in a turn from {_chance(before)} to {_chance(after)}."
        least, most = bounds(before)[0], bounds(after)[1]
        if way_out and way_out.fate.removed_by == name:
            fate = way_out.fate
            who = "Greedy decoding" if stage.values.get("temperature") == 0 else name
            text = (
                f"{who} cut the best way out, {fate.text!r} at step {way_out.step} "
                f"({_chance(fate.raw_prob)} under the model), and took {change}"
            )
            yield Reason("cut", name, text)
        elif _penalises(stage) and most < 0.9 * least:
            yield Reason(
                "backfired",
                name,
                f"{name} penalised the ways out more than the loop, and took {change}",
            )
        elif most < least / 2:
            kind = "sharpened" if name == "temperature" else "cut"
            yield Reason(kind, name, f"{name} took {change}")
        before = after


def _reinforcement(turns: tuple[Turn, ...]) -> Iterator[Reason]:
    first, last = turns[1].raw_escape, turns[-1].raw_escape
    if last < 0.9 * first:
        text = (
            f"The loop reinforces itself: the model's own chance of escape fell from "
            f"{_chance(first)} at the first repeat to {_chance(last)} at turn {len(turns)}."
        )
        yield Reason("reinforced", None, text)


def _chance(share: float) -> str:
    if isinstance(share, Unknown):
        return share.worded(_chance)
    return "over 99.9%" if 0.9995 <= share < 1 else f"{100 * share:.3g}%"
