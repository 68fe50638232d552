"""What a model can be trusted with, found by trying it once on a few made-up tokens.

The kinds of cache are not enough to tell: a module may read one offset for all rows, or ignore the
mask. These passes are left out of `tokens_processed`.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from workbench.caching.batch import Batch
from workbench.caching.kinds import kind_of, layers_of
from workbench.caching.layer import Cache, Extent
from workbench.caching.lossy.policy import CachePolicy
from workbench.models.identity import probe_tokens
from workbench.models.model import Model

# Rows may share a pass if they take "any" numbers of tokens, "equal" numbers, or never.
Batching = Literal["any", "equal"] | None


def batching(model: Model, policy: str | None, make_cache: Callable[[], Cache]) -> Batching:
    """When rows under this cache policy get the same logits together as apart."""

    def batched(cache: Cache) -> list[Any]:
        return [kind_of(layer).batched(layer) for layer in layers_of(cache)]

    def try_it() -> Batching:
        if None in (layers := batched(make_cache())):
            return None
        if policy and None not in batched(model.make_cache()):
            # A lossy cache amplifies rounding, so the module is judged on its exact one.
            return batching(model, None, model.make_cache)
        # Padding before an empty row has negative positions, which some modules turn into NaN.
        pads = all(layer.pads for layer in layers)
        if pads and _agrees(model, make_cache, [0, 6], [1, 2], [1, 1], [2, 1]):
            return "any"
        return "equal" if _agrees(model, make_cache, [2, 7], [1, 1], [2, 2]) else None

    return model.once(try_it, f"batching under {policy}")


def reads_stepwise(model: Model, policy: CachePolicy | None) -> bool:
    """Whether a cache under `policy` has to take its tokens one at a time.

    A rule decides after every token. Quantizing amplifies rounding, so it reads in chunks only
    where those give the very bits of single steps, or where half precision would blur them anyway.
    """
    if policy and policy.by_rule:
        return True
    if not (policy and policy.quantizes) or policy.chunked or model.half_precision:
        return False

    def chunks_differ() -> bool:
        tokens, cache = probe_tokens(model.vocab_size, 5), model.make_cache()
        steps = [model.probe([[token]], cache, 1)[0, 0] for token in tokens]
        return not np.array_equal(steps, model.probe([tokens], model.make_cache(), len(tokens))[0])

    return model.once(chunks_differ)


def _agrees(
    model: Model, make_cache: Callable[[], Cache], lengths: list[int], *passes: list[int]
) -> bool:
    """Whether two rows that hold `lengths` tokens can take so many more in each shared pass."""
    tokens = probe_tokens(model.vocab_size, None)
    first, second = np.sum([lengths, *passes], axis=0)
    texts = tokens[:first], tokens[-second:]
    caches: list[Any] = [make_cache(), make_cache()]
    try:
        alone = [model.probe([text], make_cache(), 1)[0, 0] for text in texts]
        for cache, text, length in zip(caches, texts, lengths, strict=True):
            if length:
                model.probe([text[:length]], cache, 0)
        for counts in passes:
            padding = [max(counts) - count for count in counts]
            batch = Batch(caches, lengths, padding, make_cache(), Extent())
            rows = zip(texts, lengths, counts, padding, strict=True)
            ids = [[0] * pad + text[start : start + count] for text, start, count, pad in rows]
            together = model.probe(ids, batch.cache, 1)[:, 0]
            lengths = np.add(lengths, counts).tolist()
            caches = batch.seats()
        caches[0].layers(lengths[0], make_cache())  # It fails on state that a module leaves unset.
    except Exception:  # Modules fail on an array of offsets in every possible way.
        return False
    return all(map(model.rounding.agree, together, alone))
