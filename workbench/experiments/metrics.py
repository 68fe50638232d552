"""Measures of generated text, as plain functions of token ids or words.

A measure that is undefined for its input, such as the 4-grams of three tokens, is NaN.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

import numpy as np

from workbench.caching.overlap import shared_length
from workbench.errors import WorkbenchError, whole_number

Corpus = Sequence[Sequence[int]]

LOOP_TURNS = 3
DIVERSITY_ORDERS = (2, 3, 4)
ZIPF_RANKS = 5000
BLEU_SMOOTHING = 0.1  # NLTK's method 1: the matches credited to an order that has none.


def find_loop(tokens: Sequence[int]) -> tuple[int, int] | None:
    """The start and period of the loop that `tokens` end in, or None.

    A loop is a closing phrase of two or more tokens that occurs three times in a row (Holtzman
    et al. 2020), so a single token has to occur six times. Where loops nest, this is the one that
    starts first, at its shortest period.
    """
    backwards = list(tokens)[::-1]
    size = len(backwards)
    # The Z algorithm: matched[p] closing tokens equal those p places before them.
    matched = [0] * (size // LOOP_TURNS + 1)
    left = right = longest = 0
    loop = None
    for period in range(1, len(matched)):
        run = min(right - period, matched[period - left]) if period < right else 0
        while period + run < size and backwards[run] == backwards[period + run]:
            run += 1
        matched[period] = run
        span = period + run
        if span > right:
            left, right = period, span
        if span >= LOOP_TURNS * max(period, 2) and span > longest:
            longest, loop = span, (size - span, period)
    return loop


def ngram_counts(items: Sequence[Hashable], n: int) -> tuple[int, int]:
    """How many distinct n-grams one sequence has, and how many in all."""
    n = whole_number("n", n, 1)
    if n > len(items):
        return 0, 0
    return len(set(zip(*(items[i:] for i in range(n)), strict=False))), len(items) - n + 1


def seq_rep(tokens: Sequence[Hashable], n: int = 4) -> float:
    """The share of a text's n-grams that repeat an earlier one (Welleck et al. 2020)."""
    distinct, total = ngram_counts(tokens, n)
    return 1 - distinct / total if total else math.nan


def diversity_counts(text: str) -> list[int]:
    """Distinct and total word n-grams of each order in turn: what `diversity` sums over texts."""
    words = text.split()
    return [count for n in DIVERSITY_ORDERS for count in ngram_counts(words, n)]


def diversity_of_counts(counts: np.ndarray) -> np.ndarray:
    """Diversity from summed `diversity_counts` along the last axis."""
    with np.errstate(invalid="ignore"):
        return np.prod(counts[..., 0::2] / counts[..., 1::2], axis=-1)


def diversity(texts: Sequence[str]) -> float:
    """SimCTG's product of 1 − rep-n for n = 2, 3, 4, on words, with counts summed over texts."""
    counts = [diversity_counts(text) for text in texts]
    return float(diversity_of_counts(np.sum(counts, axis=0))) if counts else math.nan


def distinct(corpus: Corpus, n: int = 2) -> float:
    """Distinct n-grams as a share of all n-grams, across the whole corpus."""
    if whole_number("n", n, 1) > max(map(len, corpus), default=0):
        return math.nan
    for _, grams in _ngrams(corpus, n):
        share = (int(grams.max()) + 1) / len(grams)
    return share


def self_bleu(corpus: Corpus, n: int = 4) -> float:
    """Mean BLEU-n of each text against all the others, smoothed as by NLTK's method 1.

    It rises with the number of texts, so compare corpora of one size only.
    """
    n = whole_number("n", n, 1)
    size = len(corpus)
    if size < 2:
        return math.nan
    lengths = np.array([len(tokens) for tokens in corpus])
    matches = np.array(
        [_clipped_matches(texts, grams, size) for texts, grams in _ngrams(corpus, n)]
    )
    totals = np.maximum(lengths - np.arange(n)[:, None], 1)
    precision = np.where(matches > 0, matches, BLEU_SMOOTHING) / totals
    brevity = np.minimum(1 - _closest_other(lengths) / totals[0], 0)
    scores = np.exp(np.log(precision).mean(axis=0) + brevity)
    return float(np.where(matches[0] > 0, scores, 0).mean())


def zipf_slope(corpus: Corpus) -> float:
    """The negated log-log slope of frequency against rank, over the 5,000 commonest tokens."""
    _, counts = np.unique(_flat(corpus), return_counts=True)
    counts = np.sort(counts)[::-1][:ZIPF_RANKS]
    if len(counts) < 2:
        return math.nan
    return -float(np.polyfit(np.log(np.arange(1, len(counts) + 1)), np.log(counts), 1)[0])


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples passes."""
    samples = whole_number("samples", samples)
    passed = whole_number("passed", passed, 0, samples)
    check_runs(f"pass@{k}", whole_number("k", k, 1), samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def check_runs(metric: str, k: int, runs: int) -> None:
    """Refuse to take k of fewer runs."""
    if k > runs:
        raise WorkbenchError(
            f"{metric} needs at least {k} runs of each prompt, and there are {runs}. "
            "Lower k or sweep more seeds."
        )


def first_difference(a: Sequence[int], b: Sequence[int]) -> int | None:
    """The first step at which two runs differ or one has ended; None if they are equal."""
    shared = shared_length(tuple(a), tuple(b))
    return None if shared == len(a) == len(b) else shared


def _flat(corpus: Corpus) -> np.ndarray:
    return np.fromiter(chain.from_iterable(corpus), np.int64)


def _ngrams(corpus: Corpus, highest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each order from 1, every n-gram's text and its id; ids count up from 0 without gaps."""
    lengths = [len(tokens) for tokens in corpus]
    tokens = np.unique(_flat(corpus), return_inverse=True)[1]
    texts = np.repeat(np.arange(len(corpus)), lengths)
    ends = np.repeat(np.cumsum(lengths), lengths)
    starts, grams = np.arange(len(tokens)), tokens
    yield texts, grams
    for offset in range(1, highest):
        fits = starts + offset < ends[starts]
        starts = starts[fits]
        longer = grams[fits] * len(tokens) + tokens[starts + offset]
        grams = np.unique(longer, return_inverse=True)[1]
        yield texts[starts], grams


def _clipped_matches(texts: np.ndarray, grams: np.ndarray, size: int) -> np.ndarray:
    """Each text's n-grams that another text has too, each at most as often as any one other has.

    Only the text that uses an n-gram most can be clipped, and then by the runner-up. That spares
    comparing every pair of texts.
    """
    pairs, counts = np.unique(grams * size + texts, return_counts=True)
    order = np.lexsort((-counts, pairs // size))
    (grams, texts), counts = np.divmod(pairs[order], size), counts[order]
    leads = np.diff(grams, prepend=-1) != 0
    runner_up = np.where(np.roll(leads, -1), 0, np.roll(counts, -1))
    return np.bincount(texts, np.where(leads, runner_up, counts), minlength=size)


def _closest_other(lengths: np.ndarray) -> np.ndarray:
    """For each length, the closest among the others; the shorter on a tie."""
    order = np.argsort(lengths)
    ranked = np.concatenate([[-np.inf], lengths[order], [np.inf]])
    below, own, above = ranked[:-2], ranked[1:-1], ranked[2:]
    return np.where(own - below <= above - own, below, above)[np.argsort(order)]
