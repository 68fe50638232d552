import copy

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models import cache as stock

import workbench as wb
from tests.generation.support import WARM, Counter, assert_true_to_a_fresh_pass, fail_when, tiny
from tests.support import examples
from workbench.caching.budgets import Footprint
from workbench.caching.kinds import KINDS, contents, layers_of
from workbench.caching.kinds.attention import Plain
from workbench.caching.layer import Extent
from workbench.caching.stepping import Feed, extend_together, passes, step
from workbench.models.tiny import ARCHITECTURES

BATCHABLE = [name for name in ARCHITECTURES if name != "llama4"]
# For each row of a pass: the context that it forks, the tokens that it drops and those it takes.
rows = st.tuples(st.integers(0, 9), st.sampled_from([0, 0, 0, 1, 4, 20]), st.integers(1, 12))
rounds = st.lists(st.lists(rows, min_size=1, max_size=4), min_size=3, max_size=5)


def can_batch(model):
    return wb.Context(model)._batching() is not None


def fresh(model, tokens):
    return np.array(model.module(mx.array([tokens])))[0]


def play(model, rounds, expected, policy=None, tolerance=1e-4):
    """Rows fork, rewind, rest and rejoin, and `expected(tokens)` judges every logit."""
    random, pool = np.random.default_rng(0), [wb.Context(model, policy=policy)]
    for index, moves in enumerate(rounds):
        contexts = [pool[-1 - source % len(pool)].fork() for source, _, _ in moves]
        for context, (_, dropped, _) in zip(contexts, moves, strict=True):
            context.rewind(min(dropped, len(context)), defer=True)
        counts = [count for _, _, count in moves]
        for counts in (counts, [1] * len(moves), [1 + index % 3] * len(moves)):  # noqa: B020
            new = [random.integers(256, size=count) for count in counts]
            found = extend_together(contexts, new, every=True)
        for context, logits in zip(contexts, found, strict=True):
            wanted = expected(context.tokens)[-len(logits) :]
            np.testing.assert_allclose(logits, wanted, rtol=0, atol=tolerance)
        pool += contexts
    for context in pool[1::2]:
        found = context.extend_all([1, 2])
        np.testing.assert_allclose(found, expected(context.tokens)[-2:], rtol=0, atol=tolerance)


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "gpt2"])
@settings(max_examples=examples(2))
@given(rounds=rounds, kernels=st.booleans())
def test_rows_that_fork_rewind_leave_and_join_keep_their_logits(architecture, kernels, rounds):
    model = tiny(architecture, kernels=kernels)
    play(model, rounds, lambda tokens: fresh(model, tokens))


@pytest.mark.parametrize("policy", ["q4", "k8v4+window5+sinks2", "fp8+keynorm7"])
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@settings(max_examples=examples(2))
@given(rounds=rounds)
def test_lossy_rows_get_the_very_bits_of_single_steps(architecture, policy, rounds):
    model = tiny(architecture)

    def stepped(tokens):
        context = wb.Context(model, policy=policy)
        return np.array([context.extend([token]) for token in tokens])

    play(model, rounds[:4], stepped, policy, tolerance=0)


# For each round: rows that end, rows that fork, new rows' prompts, and a row that sits it out.
turnovers = st.lists(
    st.tuples(
        st.sets(st.integers(0, 7), max_size=3),
        st.lists(st.integers(0, 7), max_size=3),
        st.lists(st.integers(1, 9), max_size=2),
        st.integers(0, 15),
    ),
    min_size=4,
    max_size=7,
)


@pytest.mark.parametrize(
    ("architecture", "policy", "options", "tolerance"),
    [
        ("llama", None, {}, 1e-4),
        ("llama", "q8", {}, 0),
        ("llama", "h2o8", {}, 1e-4),
        ("gemma3_text", None, {"kernels": False}, 1e-4),
        ("llama", None, {"kernels": False, "dtype": "bfloat16"}, 0.2),  # Only MLX copies these.
    ],
)
@settings(max_examples=examples(3))
@given(turnovers=turnovers)
def test_rows_that_take_the_places_of_ended_ones_keep_their_logits(
    architecture, policy, options, tolerance, turnovers
):
    model, random = tiny(architecture, **options), np.random.default_rng(0)

    def begin(length):
        context = wb.Context(model, policy=policy)
        context.extent = Extent(12, 40)
        context.extend(random.integers(256, size=length))
        return context

    def check(context, logits):
        alone = wb.Context(model, policy=policy).extend(context.tokens)
        np.testing.assert_allclose(logits, alone, rtol=0, atol=tolerance)

    live, left_behind = [begin(length) for length in (9, 3, 6, 9)], []
    for ends, forks, prompts, rests in turnovers:
        left_behind += [context.fork() for context in live[rests + 1 : rests + 2]]
        live += [live[index % len(live)].fork() for index in forks] + list(map(begin, prompts))
        live = [context for index, context in enumerate(live) if index not in ends] or [begin(2)]
        rows = live[:rests] + live[rests + 1 :]
        found = extend_together(rows, random.integers(256, size=(len(rows), 1)))
        list(map(check, rows, (logits[0] for logits in found)))
        del rows  # An ended row is vacant only once nothing refers to its context.
    for context in live + left_behind:
        check(context, context.extend([1]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_row_takes_over_from_one_that_ended_in_nan_without_a_copy_of_the_batch(dtype):
    model = wb.tiny(kernels=dtype == "float32", dtype=dtype)
    model.module.model.embed_tokens.weight[255] = mx.nan
    contexts = [wb.Context(model) for _ in range(4)]
    contexts[0]._batching = lambda: "any"  # The trial would meet the NaN.
    extend_together(contexts[:3], [range(9), [255] * 9, range(20, 29)])
    buffer = contexts[0]._state.cache.batch.layers[0].parts[0]
    alone = wb.Context(model).extend_all([3, 4, 5])
    contexts[3].extend([3, 4])
    del contexts[1]
    found = extend_together(contexts, [[1], [2], [5]])
    assert [context._state.cache.row for context in contexts] == [0, 2, 1]
    assert contexts[0]._state.cache.batch.layers[0].parts[0] is buffer
    assert np.isfinite(alone[-1, :255]).all()
    np.testing.assert_allclose(found[2][0], alone[-1], atol=1e-4 if model.kernels else 0.2)


@pytest.mark.parametrize("rows", [1, 2])
def test_forks_that_go_on_by_turns_never_write_to_the_same_slots(rows):
    model = tiny("llama")
    contexts = [wb.Context(model) for _ in range(rows)]
    extend_together(contexts, [range(8)] * rows)
    forks = [context.fork() for context in contexts]
    for token, turn in enumerate([contexts, forks, contexts, forks]):
        found = extend_together(turn, [[100 + token]] * rows)
        np.testing.assert_allclose(found[-1], fresh(model, turn[-1].tokens)[-1:], atol=1e-4)


def test_a_fork_from_passes_ago_keeps_its_row():
    model = tiny("llama")
    contexts = [wb.Context(model) for _ in range(3)]
    extend_together(contexts, [range(8), range(10, 18), range(20, 28)])
    fork = contexts[0].fork()
    for _ in range(2):
        extend_together(contexts, [[1]] * 3)
    del contexts[0]
    extend_together(contexts, [[2]] * 2)
    np.testing.assert_allclose(fork.extend([3]), fresh(model, fork.tokens)[-1], atol=1e-4)


def test_appending_in_place_spares_what_a_user_has_made_of_the_cache():
    model = tiny("llama")
    context = wb.Context(model)
    context.extend(range(8))
    cache = context.cache
    model.module(mx.array([[50]]), cache=cache)
    mx.eval([layer.state for layer in cache])
    longer = copy.deepcopy(cache)  # It shares the buffers, and uses one more slot of them.
    stock.trim_prompt_cache(cache, 1)
    context.extend([60])
    found = np.array(model.module(mx.array([[7]]), cache=longer))[0, 0]
    np.testing.assert_allclose(found, fresh(model, [*range(8), 50, 7])[-1], atol=1e-4)


class WhatIf(nn.Module):
    """Also runs its layer on other inputs, with a copy of the cache as it was."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.use_sliding = layer, False

    def __call__(self, x, mask=None, cache=None):
        before = copy.deepcopy(cache)
        result = self.layer(x, mask, cache)
        mx.eval(self.layer(-x, mask, before))
        return result


def test_a_users_layer_may_run_on_a_copy_of_its_cache():
    model = wb.tiny()
    expected = fresh(model, list(range(10)))[-1]
    model.module.model.layers[0] = WhatIf(model.module.model.layers[0])
    context = wb.Context(model)
    for tokens in (range(8), [8], [9]):
        found = context.extend(tokens)
    np.testing.assert_allclose(found, expected, atol=1e-4)


class Fading(stock.KVCache):
    """Differs from its base only further on than a trial looks."""

    def update_and_fetch(self, keys, values):
        late = (self.offset + mx.arange(keys.shape[2]) > 14)[:, None]
        return super().update_and_fetch(keys, mx.where(late, 0.5 * values, values))


@settings(max_examples=examples(3))
@given(rounds=rounds)
def test_a_registered_class_is_batched_and_does_its_own_storing(rounds):
    module = wb.tiny().module
    module.make_cache = lambda: [Fading(), Fading()]
    model = wb.Model(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(KINDS, Fading, Plain())
        assert can_batch(model)
        play(model, rounds, lambda ids: np.array(module(mx.array([ids]), module.make_cache()))[0])


@pytest.mark.parametrize("layout", ["llama", "gemma3_text", "gpt2", "concatenated", "window9"])
@pytest.mark.parametrize("held", [0, 12])
def test_padding_may_outlast_the_part_of_a_stock_pass_that_skips_the_head(layout, held):
    model = wb.tiny(layout if layout in ARCHITECTURES else "llama", kernels=False)
    if layout == "concatenated":
        model.module.make_cache = lambda: [stock.ConcatenateKVCache() for _ in range(2)]
    policy = layout if layout == "window9" else None
    texts = [list(range(24)), list(range(50, 51 + held)), list(range(90, 92 + held))]
    contexts = [wb.Context(model, policy=policy) for _ in texts]
    extend_together(contexts[1:], [text[:held] for text in texts[1:]])
    ends = [c.stage(text[len(c) :]) for c, text in zip(contexts, texts, strict=True)]
    feeds = [Feed(*each) for each in zip(contexts, ends, (3, 1, 2), strict=True)]
    assert len(passes(feeds)) == 1
    for context, text, rows in zip(contexts, texts, step(feeds), strict=True):
        alone = wb.Context(model, policy=policy).extend_all([*text, 7])
        np.testing.assert_allclose(rows, alone[-1 - len(rows) : -1], atol=1e-4)
        np.testing.assert_allclose(context.extend([7]), alone[-1], atol=1e-4)


def test_a_failed_pass_leaves_every_row_as_it_was(monkeypatch):
    model = tiny("gemma3_text")
    contexts = [wb.Context(model) for _ in range(2)]
    extend_together(contexts, [range(12), range(3)])
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        fail_when(patch, model, lambda _: True, MemoryError())
        extend_together(contexts, [[5, 6], [7]])
    with Counter(model) as used:
        found = extend_together(contexts, [[1], [2]])
    assert used.tokens == 2
    for context, logits in zip(contexts, found, strict=True):
        np.testing.assert_allclose(logits, fresh(model, context.tokens)[-1:], atol=1e-4)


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
    footprint = Footprint(context.cache, 3)
    context.extend([4] * 30)
    context.extend([5])
    assert footprint.at(34) == sum(contents(layer).used_bytes for layer in layers_of(context.cache))


class Opaque:
    """Keeps what a KVCache does, where no kind can see how."""

    def __init__(self):
        self.inner = stock.KVCache()

    def __getattr__(self, name):
        return getattr(self.__dict__.get("inner"), name)


@pytest.mark.parametrize("layer", [Subclass, Opaque])
def test_a_footprint_never_underestimates_a_class_of_ones_own(layer):
    cache = [layer(), layer()]
    tiny(kernels=False).forward([[1, 2, 3]], cache)
    assert Footprint(cache, 3).at(100_000) >= 100_000 * 2 * 2 * 32 * 4


def test_a_window_leaves_no_room_for_tokens_that_it_will_have_dropped():
    contexts = [wb.Context(tiny(), policy="window8") for _ in range(2)]
    contexts[0].extent = Extent(2, 1000)
    for token in range(60):
        extend_together(contexts, [[token]] * 2)
        # The window, 16 tokens for a draft to take back, and up to twice 16 to spare.
        assert contexts[0]._state.cache.batch.layers[0].parts[0].shape[2] <= 8 + 16 + 2 * 16 + 1


def test_a_budget_may_be_written_as_a_float():
    assert wb.Batcher(tiny(), max_bytes=2e9).max_bytes == 2 * 10**9
    assert wb.Context(tiny(), checkpoint_bytes=1e6).checkpoint_bytes == 10**6
    with pytest.raises(wb.WorkbenchError, match="max_bytes must be a whole number"):
        wb.Batcher(tiny(), max_bytes=0.5)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
@pytest.mark.parametrize("policies", [("snapkv34", "snapkv48"), ("q8+snapkv48", "q8+snapkv34")])
def test_prompts_that_are_read_together_keep_their_own_snapkv_budgets(architecture, policies):
    model = tiny(architecture)
    requests = [
        wb.Request(list(range(start, start + 60)), WARM, max_tokens=4, seed=0, cache_policy=policy)
        for start, policy in zip((0, 100), policies, strict=True)
    ]
    for trace, policy in zip(wb.generate_batch(model, requests), policies, strict=True):
        alone = wb.Context(model, policy=policy)
        alone.extend(trace.prompt_tokens)
        np.testing.assert_allclose(trace.logits(3), alone.extend(trace.tokens[:3]), atol=1e-4)
