import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.experiments import metrics

texts = st.lists(st.integers(0, 3), max_size=14)
corpora = st.lists(texts, min_size=2, max_size=6)


def grams(tokens, n):
    return [tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)]


def bleu(text, references, highest):
    """Sentence BLEU from its definition, against every reference in turn."""
    logs = []
    for n in range(1, highest + 1):
        own = Counter(grams(text, n))
        clipped = sum(
            min(count, max(grams(other, n).count(gram) for other in references))
            for gram, count in own.items()
        )
        if n == 1 and not clipped:
            return 0
        logs.append(math.log((clipped or 0.1) / max(own.total(), 1)))
    closest = min(map(len, references), key=lambda length: (abs(length - len(text)), length))
    return min(1, math.exp(1 - closest / len(text))) * math.exp(sum(logs) / highest)


@given(corpora, st.integers(1, 5))
@example([[], []], 4)
@example([[0, 1, 2], [0, 1], [0, 1, 2, 3]], 2)
def test_self_bleu_equals_comparing_every_pair(corpus, n):
    scores = [bleu(text, corpus[:i] + corpus[i + 1 :], n) for i, text in enumerate(corpus)]
    assert metrics.self_bleu(corpus, n) == pytest.approx(np.mean(scores))


@given(texts, st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(0, 30))
def test_find_loop_equals_trying_every_start_and_period(opening, phrase, length):
    tokens = opening + (phrase * 30)[:length]
    loops = (
        (start, period)
        for start, period in itertools.product(range(len(tokens)), range(1, len(tokens)))
        if len(tokens) - start >= 3 * max(period, 2)
        and tokens[start + period :] == tokens[start:-period]
    )
    assert metrics.find_loop(tokens) == next(loops, None)


@pytest.mark.parametrize(
    ("tokens", "loop"),
    [
        ([9, 1, 2, 1, 2, 1, 2], (1, 2)),
        ([9, 2, 1, 2, 1, 2], None),
        ([7] * 5, None),
        ([7] * 6, (0, 1)),
        ([1, 2] * 9 + [0], None),
        (([1] + [7] * 6) * 3, (0, 7)),
    ],
)
def test_loop_examples(tokens, loop):
    assert metrics.find_loop(tokens) == loop


@given(corpora, st.integers(1, 4))
def test_distinct_pools_ngrams_without_crossing_texts(corpus, n):
    pooled = [gram for text in corpus for gram in grams(text, n)]
    expected = len(set(pooled)) / len(pooled) if pooled else math.nan
    assert metrics.distinct(corpus, n) == pytest.approx(expected, nan_ok=True)


def test_seq_rep_counts_the_last_ngram():
    assert metrics.seq_rep([1, 2, 1, 2], 2) == pytest.approx(1 / 3)
    assert math.isnan(metrics.seq_rep([1, 2, 3], 4))


def test_diversity_sums_counts_over_texts_before_dividing():
    assert metrics.diversity(["a b a b a b", "a b\nc  d"]) == pytest.approx(5 / 8 * 4 / 6 * 3 / 4)
    assert math.isnan(metrics.diversity(["too short"]))


def test_zipf_slope_recovers_a_power_law_and_ignores_the_far_tail():
    assert metrics.zipf_slope([[r] * (3600 // r**2) for r in range(1, 7)]) == pytest.approx(2)
    head = [[rank] * (10_000 // rank) for rank in range(1, 5001)]
    assert metrics.zipf_slope([*head, range(6000, 9000)]) == metrics.zipf_slope(head)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    share = np.mean([any(subset) for subset in itertools.combinations(passes, k)])
    assert metrics.pass_at_k(len(passes), sum(passes), k) == pytest.approx(share)


def test_pass_at_k_refuses_more_than_was_sampled():
    with pytest.raises(WorkbenchError, match="more seeds"):
        metrics.pass_at_k(3, 1, 4)


def test_first_difference():
    assert metrics.first_difference([1, 2, 3], [1, 5, 3]) == 1
    assert metrics.first_difference([1, 2], [1, 2, 3]) == 2
    assert metrics.first_difference([1, 2], [1, 2]) is None
