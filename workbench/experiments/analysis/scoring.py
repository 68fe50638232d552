"""Metrics that need more than a run's tokens: scorers, right answers, and choosing among k runs."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real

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

GRADED = ("accuracy", "unanswered")
DEEPCONF_KEEPS = 90  # Percent: the paper's cautious setting. Its bold one is 10.
_AT_K = re.compile(r"(pass|maj|best|deepconf|tokens)@([1-9]\d{0,5})(?::(.+))?")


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
    scores: Mapping[str, Scores] = field(default_factory=dict)
    read: Mapping[RunKey, str | None] | None = None  # Final answers by the user's own function.
    stored: frozenset[str] = frozenset()  # The scores that only a store supplied.

    @cached_property
    def right_answers(self) -> dict[str, list[str]]:
        """By prompt id."""
        given = {run.key.prompt_id: run.expected for run in self.runs if run.expected is not None}
        return {prompt_id: answers.right_answers(each) for prompt_id, each in given.items()}

    @cached_property
    def final_answers(self) -> Mapping[RunKey, str | None]:
        """None for a reply with none. Failed runs, and those with no right answer, are absent."""
        if self.read is not None:
            return self.read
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
            values = self.scores[name]
            bounds = SHARE if _pass_or_fail(values) else statistics.UNBOUNDED
            parts = mean_of(lambda run: values.get(run.key, math.nan))
            return Metric(name, f"Mean of the scorer {name}", parts, bounds, note=_lacking(values))
        if name == "accuracy":
            correct = self._graded(name)
            parts = mean_of(lambda run: correct.get(run.key, math.nan))
            return Metric(name, "Share of right final answers", parts, SHARE, note=self._unanswered)
        if name == "unanswered":
            none = {key: float(self.final_answers[key] is None) for key in self._graded(name)}
            parts = mean_of(lambda run: none.get(run.key, math.nan))
            help = "Share of replies in which no final answer was found"
            return Metric(name, help, parts, SHARE, lower_is_better=True, note=_lacking(none))
        if name == "cache_bytes":
            help, parts = "Bytes in a run's cache at its end", mean_of(lambda run: run.cache_bytes)
            return Metric(name, help, parts, POSITIVE, lower_is_better=True, note=_unrecorded(name))
        if match := _AT_K.fullmatch(name):
            return self._at_k(name, match[1], int(match[2]), match[3])
        if found := text_metric(name):
            return found
        raise _unknown(name, self.scores)

    def _at_k(self, name: str, method: str, k: int, detail: str | None) -> Metric:
        def enough(runs: Runs) -> None:
            if len(runs) < k:
                raise WorkbenchError(
                    f"{name} needs at least {k} runs of each prompt, and there are {len(runs)}. "
                    "Lower k or sweep more seeds."
                )

        if detail and method in ("maj", "tokens"):
            raise WorkbenchError(f"{name} takes nothing after a colon. Write {method}@{k}.")
        if method == "tokens":

            def positions(runs: Runs) -> list[float]:
                enough(runs)
                read = [run.tokens[:-1] for run in runs]  # No pass reads a run's last token.
                return [runs[0].prompt_positions + selection.distinct_positions(read, k)]

            help = f"Token positions computed for {k} runs of a prompt, with shared ones once"
            note = _unrecorded("prompt_positions")
            return Metric(name, help, positions, POSITIVE, lower_is_better=True, note=note)

        votes = method in ("maj", "deepconf")
        marks = self._graded(name) if votes else self._marks(name, method, detail)
        chance, help = self._chooser(name, method, k, detail)

        def parts(runs: Runs) -> list[float]:
            if not (marked := [r for r in runs if not math.isnan(marks.get(r.key, math.nan))]):
                return [math.nan]
            enough(marked)
            return [chance(marked, np.array([marks[run.key] for run in marked]))]

        note = self._unanswered if marks is self.correct else _lacking(marks)
        return Metric(name, help, parts, SHARE, note=note)

    def _chooser(
        self, name: str, method: str, k: int, detail: str | None
    ) -> tuple[Callable[[Runs, np.ndarray], float], str]:
        """The chance of a right answer, from one prompt's runs and their marks; and its help."""

        def passes(runs: Runs, right: np.ndarray) -> float:
            return metrics.pass_at_k(len(runs), int(right.sum()), k)

        def best(runs: Runs, right: np.ndarray) -> float:
            scores = [self.scores[detail].get(r.key) if detail else -r.surprise for r in runs]
            if None in scores:
                raise WorkbenchError(f"{name} needs every run scored. Call score({detail}=...).")
            ranked = np.nan_to_num(np.array(scores, float), nan=-np.inf, neginf=-np.inf)
            return selection.best_of(right, ranked, k)

        def majority(runs: Runs, right: np.ndarray) -> float:
            return selection.vote([self.final_answers[run.key] for run in runs], right, k)

        def deepconf(runs: Runs, right: np.ndarray) -> float:
            weights = np.array([run.confidence for run in runs])
            if np.isnan(weights).any():
                raise WorkbenchError(
                    f"{name} needs each run's confidence, which is recorded only when its prompt "
                    "has an expected answer as it runs. Sweep into a new store."
                )
            kept = max(1, k * int(detail or DEEPCONF_KEEPS) // 100)
            return selection.vote(
                [self.final_answers[r.key] for r in runs], right, k, weights, kept
            )

        if method == "best" and detail and detail not in self.scores:
            raise WorkbenchError(f"{name} names no scorer. Add it with score({detail}=...).")
        if method == "deepconf" and not re.fullmatch(r"[1-9]\d?|100", detail or "1"):
            raise WorkbenchError(f"{name} must end in the percentage to keep, as deepconf@{k}:10.")
        by = detail or "mean log-probability"
        return {
            "pass": (passes, f"Chance that at least one of {k} runs is right"),
            "best": (best, f"Chance that the best of {k} runs by {by} is right"),
            "maj": (majority, f"Chance that the commonest answer of {k} runs is right"),
            "deepconf": (deepconf, f"Chance that {k} runs, voting by confidence, are right"),
        }[method]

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
        none = sum(self.final_answers.get(run.key, "") is None for run in runs)
        said = (
            f"{none:,} of {len(runs):,} replies have no final answer, and count as wrong: see "
            "where(final_answer=None). "
        )
        return (said * bool(none) + _lacking(self.correct)(runs)).strip()


def _pass_or_fail(values: Scores) -> bool:
    return all(value in (0, 1) or math.isnan(value) for value in values.values())


def _lacking(values: Scores) -> Callable[[Runs], str]:
    def note(runs: Runs) -> str:
        count = sum(run.key not in values for run in runs)
        return f"{count:,} of {len(runs):,} runs were never scored, and are left out." * bool(count)

    return note


def _unrecorded(name: str) -> Callable[[Runs], str]:
    def note(runs: Runs) -> str:
        count = sum(math.isnan(getattr(run, name)) for run in runs)
        return f"{count:,} runs have no record of {name}, and are left out." * bool(count)

    return note


def _unknown(name: str, scorers: Sequence[str] | Mapping[str, Scores]) -> WorkbenchError:
    known = [*BUILT_IN, *GRADED, "cache_bytes", "pass@2", "maj@2", "best@2", "deepconf@2", *scorers]
    return WorkbenchError(f"Unknown metric {name!r}. {suggestion(name, known)}")
