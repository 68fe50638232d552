import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import cache as stock

import workbench as wb
from tests.generation.support import WARM, assert_true_to_a_fresh_pass, tiny
from tests.support import examples
from workbench.caching.batch import CacheBatch, Footprint, can_batch
from workbench.caching.kinds import contents, layers_of
from workbench.models.tiny import ARCHITECTURES

BATCHABLE = [name for name in ARCHITECTURES if name != "llama4"]
moves = st.tuples(
    st.lists(st.integers(0, 9), min_size=1, max_size=3),  # Slots to keep.
    st.lists(st.tuples(st.integers(1, 14), st.integers(0, 5)), max_size=2),  # Length, rewind.
    st.integers(1, 9),  # Steps.
)


def fresh(model, tokens):
    return np.array(model.module(mx.array([tokens])))[0, -1]


@pytest.mark.parametrize("architecture", BATCHABLE)
@settings(max_examples=examples(2))
@given(moves=st.lists(moves, min_size=2, max_size=4))
def test_rows_that_split_leave_and_join_keep_their_logits(architecture, moves):
    model, random = tiny(architecture), np.random.default_rng(0)

    def prefilled(length, rewind):
        context = wb.Context(model)
        context.extend(random.integers(256, size=length + rewind))
        context.rewind(rewind)
        return context

    contexts = [prefilled(3, 0), prefilled(10, 1)]
    batch, rows = CacheBatch([c.cache for c in contexts]), [c.tokens for c in contexts]
    for slots, arrivals, steps in moves:
        slots = [slot % len(rows) for slot in slots]
        joining = [prefilled(*arrival) for arrival in arrivals]
        batch.select(slots)
        batch.extend([context.cache for context in joining])
        rows = [list(rows[slot]) for slot in slots] + [context.tokens for context in joining]
        for _ in range(steps):
            tokens = random.integers(256, size=(len(rows), 1)).tolist()
            logits = model.forward(tokens, batch.cache)[:, 0]
            rows = [row + token for row, token in zip(rows, tokens, strict=True)]
        np.testing.assert_allclose(logits, [fresh(model, row) for row in rows], atol=1e-4)
    for slot, row in enumerate(rows):
        context = wb.Context(model)
        context.adopt(batch.extract(slot), row)
        np.testing.assert_allclose(context.extend([1, 2]), fresh(model, [*row, 1, 2]), atol=1e-4)
    for context in contexts:
        np.testing.assert_allclose(context.extend([1]), fresh(model, context.tokens), atol=1e-4)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_which_tiny_models_are_batched(architecture, kernels):
    assert can_batch(tiny(architecture, kernels=kernels)) == (architecture in BATCHABLE)


class Subclass(stock.KVCache):
    pass


@pytest.mark.parametrize(
    "layer",
    [stock.QuantizedKVCache, Subclass, lambda: stock.RotatingKVCache(64, keep=2)],
)
def test_kinds_that_do_not_merge_are_not_batched(layer):
    module = wb.tiny(head_dim=64).module
    module.make_cache = lambda: [layer(), stock.KVCache()]
    assert not can_batch(wb.Model(module))


class Careless(nn.Module):
    """A llama that treats a batch in one of the ways that real modules get wrong."""

    def __init__(self, fault):
        super().__init__()
        self.inner, self.fault = wb.tiny().module, fault

    def make_cache(self):
        return self.inner.make_cache()

    def __call__(self, inputs, cache=None):
        if cache and self.fault == "one offset":
            int(cache[0].offset)
        if cache and self.fault == "no mask" and inputs.shape[1] == 1:
            cache[0].make_mask = lambda *_, **__: None
        logits = self.inner(inputs, cache)
        if cache and self.fault == "no mask":
            vars(cache[0]).pop("make_mask", None)
        return logits


@pytest.mark.parametrize("fault", ["one offset", "no mask", None])
def test_a_module_that_mistreats_a_batch_runs_row_by_row(fault):
    model = wb.Model(Careless(fault), kernels=False)
    assert can_batch(model) == (fault is None)
    assert model.tokens_processed == 0
    requests = [wb.Request([7] * length, WARM, max_tokens=5) for length in (1, 9)]
    for trace in wb.generate_batch(model, requests):
        assert len(trace) == 5
        assert_true_to_a_fresh_pass(model, trace)


@pytest.mark.parametrize("architecture", BATCHABLE)
def test_a_footprint_predicts_the_bytes_in_use(architecture):
    context = wb.Context(tiny(architecture))
    context.extend([1, 2, 3])
    footprint = Footprint(context.cache)
    context.extend([4] * 30)
    context.extend([5])
    assert footprint.at(34) == sum(contents(layer).used_bytes for layer in layers_of(context.cache))
