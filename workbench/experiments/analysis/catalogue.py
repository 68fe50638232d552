"""The built-in metrics that need only tokens and text, each as a `Metric` of a group of runs.

Their formulas are in `experiments/metrics.py`. `scoring.py` adds those that need to know more.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.experiments import metrics
from workbench.experiments.analysis import statistics
from workbench.experiments.analysis.sweep_run import SweepRun

Runs = Sequence[SweepRun]

SHARE = (0.0, 1.0)
POSITIVE = (0.0, math.inf)
_OF_ORDER = re.compile(r"(seq_rep|distinct)_([1-9]\d{0,2})")


def _only_part(parts: np.ndarray) -> np.ndarray:
    return parts[..., 0]


@dataclass(frozen=True)
class Metric:
    """`combine` of the mean over prompts of `parts`, which describes one prompt's runs.

    A `corpus` metric is a property of a set of texts and no average: tables give it for all of a
    setting's texts at once, and comparisons for each prompt's texts. It never mixes settings,
    whose runs share their noise and so resemble each other.
    """

    name: str
    help: str
    parts: Callable[[Runs], Sequence[float]]
    bounds: statistics.Bounds = statistics.UNBOUNDED
    combine: Callable[[np.ndarray], np.ndarray] = _only_part
    corpus: bool = False
    lower_is_better: bool = False
    logarithmic: bool = False  # Its interval is found for its logarithm, which is far less skewed.
    note: Callable[[Runs], str] = lambda runs: ""  # What a table must say about these runs.

    def value(self, runs: Runs) -> float:
        """The metric of runs that did not fail, with every prompt weighing the same."""
        if self.corpus:
            corpora: dict[str, list[SweepRun]] = defaultdict(list)
            for run in runs:
                corpora[run.key.variant_id].append(run)
            return float(_mean([self.parts(each) for each in corpora.values() or [[]]])[0])
        parts = list(self.by_unit(runs, "prompt").values())
        return float(self.combine(np.mean(parts, axis=0))) if parts else math.nan

    def of_each(self, runs: Runs) -> list[float]:
        """The metric of each run alone; NaN for one that failed."""
        return [
            math.nan if run.failed else float(self.combine(np.asarray(self.parts([run]))))
            for run in runs
        ]

    def by_unit(self, runs: Runs, over: str) -> dict[Hashable, np.ndarray]:
        """The parts for each prompt or seed at which the metric is defined."""
        cells: dict[Hashable, dict[str, list[SweepRun]]] = defaultdict(lambda: defaultdict(list))
        for run in runs:
            cells[run.seed if over == "seed" else run.key.prompt_id][run.key.variant_id].append(run)
        means = {
            unit: _mean([self.parts(cell) for cell in by_variant.values()])
            for unit, by_variant in cells.items()
        }
        return {unit: parts for unit, parts in means.items() if not np.isnan(parts).any()}

    def per_unit(self, parts: np.ndarray) -> np.ndarray:
        """One number for each unit's row of `parts`, whose mean is the metric."""
        if not len(parts):
            return np.empty(0)
        if self.combine is _only_part:  # Exactly, so that ties stay ties.
            return _only_part(parts)
        return statistics.pseudo_values(parts, self.combine)


def _mean(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """The mean of the rows without NaN; NaN if there are none."""
    defined = [row for row in rows if not any(map(math.isnan, row))]
    return np.add.reduce(defined) / len(defined) if defined else np.full(len(rows[0]), math.nan)


def mean_of(*parts: Callable[[SweepRun], float]) -> Callable[[Runs], Sequence[float]]:
    """A metric's `parts`: the mean of each function over the runs for which all are defined."""
    return lambda runs: _mean([[part(run) for part in parts] for run in runs]).tolist()


def _of_corpus(measure: Callable[[metrics.Corpus], float]) -> Callable[[Runs], Sequence[float]]:
    return lambda runs: [measure([run.tokens for run in runs])]


def _seq_rep(n: int) -> Metric:
    help = f"Share of a text's token {n}-grams that repeat an earlier one"
    parts = mean_of(lambda run: metrics.seq_rep(run.tokens, n))
    return Metric(f"seq_rep_{n}", help, parts, SHARE, lower_is_better=True)


def _distinct(n: int) -> Metric:
    help = f"Distinct token {n}-grams as a share of all, across texts"
    parts = _of_corpus(lambda corpus: metrics.distinct(corpus, n))
    return Metric(f"distinct_{n}", help, parts, SHARE, corpus=True)


BUILT_IN = {
    metric.name: metric
    for metric in [
        Metric(
            "perplexity",
            "Exponential of the mean surprise per token under the raw model",
            mean_of(lambda run: run.surprise * len(run.tokens), lambda run: len(run.tokens)),
            (1.0, math.inf),
            lambda parts: np.exp(parts[..., 0] / parts[..., 1]),
            lower_is_better=True,
            logarithmic=True,
        ),
        Metric(
            "distortion",
            "Mean KL of the sampled distribution from the raw one, in nats per token",
            mean_of(lambda run: run.distortion),
            POSITIVE,
            lower_is_better=True,
        ),
        Metric(
            "loop_rate",
            "Share of runs that end in a phrase said three times",
            mean_of(lambda run: metrics.find_loop(run.tokens) is not None),
            SHARE,
            lower_is_better=True,
        ),
        _seq_rep(4),
        Metric(
            "diversity",
            "Product of the shares of unrepeated word 2-, 3- and 4-grams within texts",
            lambda runs: np.mean([metrics.diversity_counts(run.text) for run in runs], 0).tolist(),
            SHARE,
            metrics.diversity_of_counts,
        ),
        _distinct(2),
        Metric(
            "self_bleu",
            "Mean BLEU-4 of each text against the others",
            _of_corpus(metrics.self_bleu),
            SHARE,
            corpus=True,
            lower_is_better=True,
        ),
        Metric(
            "zipf",
            "Negated log-log slope of token frequency against rank",
            _of_corpus(metrics.zipf_slope),
            POSITIVE,
            corpus=True,
            lower_is_better=True,
        ),
        Metric("length", "Tokens generated", mean_of(lambda run: len(run.tokens)), POSITIVE),
    ]
}


def text_metric(name: str) -> Metric | None:
    """One of `BUILT_IN`, `seq_rep_N` or `distinct_N`; None for any other name."""
    if match := _OF_ORDER.fullmatch(name):
        return (_seq_rep if match[1] == "seq_rep" else _distinct)(int(match[2]))
    return BUILT_IN.get(name)
