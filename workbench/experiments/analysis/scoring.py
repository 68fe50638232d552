"""Metrics that need more than a run's tokens: scorers, right answers, and choosing among k runs."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, suggestion
from workbench.experiments import metrics
from workbench.experiments.analysis import answers, selection, statistics
from workbench.experiments.analysis.catalogue import (
    BUILT_IN,
    POSITIVE,
    SHARE,
    Metric,
    Runs,
    mean_of,
    text_metric,
)
from workbench.experiments.analysis.sweep_run import RunKey, SweepRun

Scores = Mapping[RunKey, float]

FINAL_ANSWER = "final_answer"
GRADED = ("accuracy", "unanswered")
DEEPCONF_KEEPS = 90  # Percent: the paper's cautious setting. Its bold one is 10.
_AT_K_HELP = {
    "pass": "Chance that at least one of {k} runs is right",
    "best": "Chance that the best of {k} runs by {by} is right",
    "maj": "Chance that the commonest answer of {k} runs is right",
    "deepconf": "Chance that {k} runs, voting by confidence, are right",
    "tokens": "Token positions computed for {k} runs of a prompt, with shared ones once",
}
_AT_K = re.compile(rf"({'|'.join(_AT_K_HELP)})@([1-9]\d{{0,5}})(?::(.+))?")


def is_built_in(name: str) -> bool:
    """Whether `name` is a metric's whatever the scorers are called."""
    return bool(text_metric(name) or _AT_K.fullmatch(name))


def runs_needed(name: str) -> int:
    """How many runs of each prompt a built-in metric takes. Any other name is refused."""
    if not (is_built_in(name) or name in (*GRADED, "cache_bytes")):
        raise _unknown(name, [])
    return int(match[2]) if (match := _AT_K.fullmatch(name)) else 1


def score_of(name: str, scorer: Callable[[SweepRun], object], run: SweepRun) -> float:
    """What a user's scorer gives a run; NaN if it leaves the run out."""
    if (value := scorer(run)) is None:
        return math.nan
    if not isinstance(value, Real | np.bool_):
        raise WorkbenchError(
            f"The scorer {name} returned {value!r:.60}. Return a number, True or False, or None "
            "to leave a run out."
        )
    return float(value)


@dataclass(frozen=True, eq=False)
class Scoring:
    """What is known of `runs` beyond their tokens. A score from a store may lack the newer runs."""

    runs: Runs
    # By name, what the user's functions gave: each scorer's values, and any `FINAL_ANSWER`.
    given: Mapping[str, Mapping[RunKey, Any]]
    stored: frozenset[str]  # Those that only a store supplied.

    @cached_property
    def scores(self) -> dict[str, Scores]:
        return {name: values for name, values in self.given.items() if name != FINAL_ANSWER}

    @cached_property
    def right_answers(self) -> dict[str, list[str]]:
        """By prompt id."""
        given = {run.key.prompt_id: run.expected for run in self.runs if run.expected is not None}
        return {prompt_id: answers.right_answers(each) for prompt_id, each in given.items()}

    @cached_property
    def final_answers(self) -> Mapping[RunKey, str | None]:
        """None for a reply with none. Failed runs, and those with no right answer, are absent."""
        if FINAL_ANSWER in self.given:
            return self.given[FINAL_ANSWER]
        return {
            run.key: answers.final_answer(run.answer, right[0], run.cut_short)
            for run in self.runs
            if not run.failed and (right := self.right_answers.get(run.key.prompt_id))
        }

    @cached_property
    def correct(self) -> Scores:
        return {
            key: float(answer in self.right_answers[key.prompt_id])
            for key, answer in self.final_answers.items()
            if key.prompt_id in self.right_answers
        }

    @property
    def names(self) -> list[str]:
        """The scorers, after the metrics of right answers if there are any."""
        return list(dict.fromkeys([*(GRADED if self.right_answers else ()), *self.scores]))

    def metric(self, name: str) -> Metric:
        """The scorer or built-in metric of this name."""
        if name in self.scores:
            return _mean_score(name, f"Mean of the scorer {name}", self.scores[name])
        if name == "accuracy":
            share = _mean_score(name, "Share of right final answers", self._graded(name))
            return replace(share, note=self._unanswered)
        if name == "unanswered":
            none = {key: float(self.final_answers[key] is None) for key in self._graded(name)}
            share = _mean_score(name, "Share of replies in which no final answer was found", none)
            return replace(share, lower_is_better=True)
        if name == "cache_bytes":
            help, parts = "Bytes in a run's cache at its end", mean_of(lambda run: run.cache_bytes)
            return Metric(name, help, parts, POSITIVE, lower_is_better=True, note=_unrecorded(name))
        if match := _AT_K.fullmatch(name):
            return self._at_k(name, match[1], int(match[2]), match[3])
        if found := text_metric(name):
            return found
        raise _unknown(name, self.scores)

    def _at_k(self, name: str, method: str, k: int, detail: str | None) -> Metric:
        if detail and method in ("maj", "tokens"):
            raise WorkbenchError(f"{name} takes nothing after a colon. Write {method}@{k}.")
        if detail and method == "best" and detail not in self.scores:
            raise WorkbenchError(f"{name} names no scorer. Add it with score({detail}=...).")
        if detail and method == "deepconf" and not re.fullmatch(r"[1-9]\d?|100", detail):
            raise WorkbenchError(f"{name} must end in the percentage to keep, as deepconf@{k}:10.")
        help = _AT_K_HELP[method].format(k=k, by=detail or "mean log-probability")

        def positions(runs: Runs) -> list[float]:
            metrics.check_runs(name, k, len(runs))
            read = [run.tokens[:-1] for run in runs]  # No pass reads a run's last token.
            return [runs[0].prompt_positions + selection.distinct_positions(read, k)]

        def chance(runs: Runs) -> list[float]:
            """That the method picks a right answer, from the runs of one prompt."""
            if not (runs := [r for r in runs if not math.isnan(marks.get(r.key, math.nan))]):
                return [math.nan]
            metrics.check_runs(name, k, len(runs))
            right = np.array([marks[run.key] for run in runs])
            if method == "pass":
                return [metrics.pass_at_k(len(runs), int(right.sum()), k)]
            if method == "best":
                return [selection.best_of(right, self._ranking(name, detail, runs), k)]
            ballots = [self.final_answers[run.key] for run in runs]
            if method == "maj":
                return [selection.vote(ballots, right, k)]
            kept = max(1, k * int(detail or DEEPCONF_KEEPS) // 100)
            return [selection.vote(ballots, right, k, _confidences(name, runs), kept)]

        if method == "tokens":
            note = _unrecorded("prompt_positions")
            return Metric(name, help, positions, POSITIVE, lower_is_better=True, note=note)
        votes = method in ("maj", "deepconf")
        marks = self._graded(name) if votes else self._marks(name, method, detail)
        note = self._unanswered if marks is self.correct else _lacking(marks)
        return Metric(name, help, chance, SHARE, note=note)

    def _ranking(self, name: str, scorer: str | None, runs: Runs) -> np.ndarray:
        scores = [self.scores[scorer].get(run.key) if scorer else -run.surprise for run in runs]
        if None in scores:
            raise WorkbenchError(f"{name} needs every run scored. Call score({scorer}=...).")
        return np.nan_to_num(np.array(scores, float), nan=-np.inf, neginf=-np.inf)

    def _graded(self, name: str) -> Scores:
        if not self.right_answers:
            raise WorkbenchError(
                f"{name} needs the prompts' right answers. Sweep wb.load_prompts(path, "
                "expected='answer'), or records such as {'prompt': ..., 'expected': ...}."
            )
        return self.correct

    def _marks(self, name: str, method: str, detail: str | None) -> Scores:
        """Which runs pass: by the scorer named, else by their answers, else by the only scorer."""
        scorer = detail if method == "pass" else None
        if self.right_answers and scorer in (None, *{"accuracy"} - self.scores.keys()):
            return self.correct
        usable = [
            n for n, each in self.scores.items() if scorer in (None, n) and _pass_or_fail(each)
        ]
        usable = [each for each in usable if each not in self.stored] or usable
        if len(usable) != 1:
            raise WorkbenchError(
                f"{name} needs right answers, or exactly one scorer that returns True or False, "
                f"and finds {len(usable)}. Add it with results.score(correct=...), or name it as "
                "in 'pass@2:correct'."
            )
        return self.scores[usable[0]]

    def _unanswered(self, runs: Runs) -> str:
        said = "replies have no final answer, and count as wrong: see where(final_answer=None)"
        none = _note(lambda run: self.final_answers.get(run.key, "") is None, said)
        return f"{none(runs)} {_lacking(self.correct)(runs)}".strip()


def _mean_score(name: str, help: str, values: Scores) -> Metric:
    parts = mean_of(lambda run: values.get(run.key, math.nan))
    bounds = SHARE if _pass_or_fail(values) else statistics.UNBOUNDED
    return Metric(name, help, parts, bounds, note=_lacking(values))


def _confidences(name: str, runs: Runs) -> np.ndarray:
    if np.isnan(values := np.array([run.confidence for run in runs])).any():
        raise WorkbenchError(
            f"{name} needs each run's confidence, which is recorded only when its prompt has an "
            "expected answer as it runs. Sweep into a new store."
        )
    return values


def _pass_or_fail(values: Scores) -> bool:
    return all(value in (0, 1) or math.isnan(value) for value in values.values())


def _note(applies: Callable[[SweepRun], bool], said: str) -> Callable[[Runs], str]:
    """A `Metric.note` that counts the runs of which something must be said."""
    return lambda runs: f"{n:,} of {len(runs):,} {said}." if (n := sum(map(applies, runs))) else ""


def _lacking(values: Scores) -> Callable[[Runs], str]:
    return _note(lambda run: run.key not in values, "runs were never scored, and are left out")


def _unrecorded(name: str) -> Callable[[Runs], str]:
    said = f"runs have no record of {name}, and are left out"
    return _note(lambda run: math.isnan(getattr(run, name)), said)


def _unknown(name: str, scorers: Sequence[str] | Mapping[str, Scores]) -> WorkbenchError:
    known = [*BUILT_IN, *GRADED, "cache_bytes", "pass@2", "maj@2", "best@2", "deepconf@2", *scorers]
    return WorkbenchError(f"Unknown metric {name!r}. {suggestion(name, known)}")
