import gc
import pickle
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import RotatingKVCache

import workbench as wb
from tests.support import examples
from workbench.caching.arrays import bytes_in
from workbench.caching.kinds import contents, layers_of
from workbench.caching.lossy.policy import as_policy
from workbench.caching.stepping import extend_together
from workbench.models.tiny import ARCHITECTURES

TOKENS = np.random.default_rng(0).integers(0, 256, 24).tolist()
NAMES = ["q8", "k8v4", "kfp8", "window5+sinks2", "keynorm6", "q4+keynorm7+window2+sinks1"]


def even_or_recent(held):
    return (held.positions % 2 == 0) | (held.positions > held.newest - 3)


@pytest.fixture(scope="module")
def llama():
    return wb.tiny("llama", num_key_value_heads=2)


def logits(model, policy, tokens=TOKENS):
    return wb.Context(model, policy=policy).extend_all(tokens)


def masked_pass(model, visible):
    """No cache at all: Llama's own layers under an explicit mask."""
    body = model.module.model
    hidden = body.embed_tokens(mx.array([TOKENS]))
    key, query = np.arange(len(TOKENS)), np.arange(len(TOKENS))[:, None]
    for layer in body.layers:
        hidden = layer(hidden, mx.array((key <= query) & visible(key, query)))
    return np.array(model.module.lm_head(body.norm(hidden))[0])


class ListCache:
    """The definition: a Python list for each head, of what survives a round trip."""

    def __init__(self, keys=lambda x: x, values=lambda x: x, budget=np.inf):
        self.round_trips, self.budget, self.offset, self.heads = (keys, values), budget, 0, [[], []]

    def update_and_fetch(self, *new):
        keys, values = (np.array(trip(x))[0, :, 0] for trip, x in zip(self.round_trips, new))  # noqa: B905
        for head, key, value in zip(self.heads, keys, values, strict=True):
            if len(head) == self.budget:
                del head[np.argmax([np.linalg.norm(old) for old, _ in head])]
            head.append((key, value))
        self.offset += 1
        return [mx.array(np.array(self.heads)[None, :, :, part]) for part in (0, 1)]


def affine(bits):
    return lambda x: mx.dequantize(*mx.quantize(x, 32, bits), 32, bits)


def fp8(x):
    return mx.from_fp8(mx.to_fp8(x), mx.float32)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("policy", "visible"),
    [
        ("window5", lambda key, query: key > query - 5),
        ("window1+sinks3", lambda key, query: (key == query) | (key < 3)),
        (even_or_recent, lambda key, query: (key % 2 == 0) | (key > query - 3)),
    ],
)
def test_eviction_equals_an_uncached_pass_under_a_mask(policy, visible, kernels):
    model = wb.tiny("llama", kernels=kernels)
    context = wb.Context(model, policy=policy)
    chunks = [TOKENS[:3], TOKENS[3:12], TOKENS[12:13], TOKENS[13:]]
    found = np.concatenate([context.extend_all(chunk) for chunk in chunks])
    np.testing.assert_allclose(found, masked_pass(model, visible), atol=1e-4)
    assert np.abs(found - logits(model, None)).max() > 0.01


@pytest.mark.parametrize(
    ("name", "definition"),
    [
        ("k8v4", {"keys": affine(8), "values": affine(4)}),
        ("k3", {"keys": affine(3)}),
        ("k5vfp8", {"keys": affine(5), "values": fp8}),
        ("keynorm6", {"budget": 6}),
    ],
)
def test_policies_equal_their_definitions(name, definition):
    model = wb.tiny("llama", kernels=False, num_key_value_heads=2)
    cache = [ListCache(**definition) for _ in range(2)]
    expected = [np.array(model.module(mx.array([[token]]), cache)[0, 0]) for token in TOKENS]
    np.testing.assert_allclose(logits(model, name), expected, atol=1e-4)


@settings(max_examples=examples(12))
@given(
    name=st.sampled_from(NAMES),
    moves=st.lists(st.integers(-9, 9) | st.just("fork"), min_size=1, max_size=6),
)
def test_chunks_rewinds_and_forks_leave_no_mark(llama, name, moves):
    context = wb.Context(llama, policy=name)
    for turn, move in enumerate(moves):
        if move == "fork":
            context, parent = context.fork(), context
            parent.extend([1, 2])
        elif move < 0:
            context.rewind(min(-move, len(context)))
        elif move:
            context.extend(TOKENS[turn : turn + move])
    found, fresh = context.extend([7]), logits(llama, name, context.tokens)[-1]
    np.testing.assert_allclose(found, fresh, rtol=0, atol=0)


def test_a_wrapped_ring_rounds_alike_after_a_rewind():
    model = wb.tiny("gemma3_text")
    context, expected = wb.Context(model, policy="q4"), logits(model, "q4", TOKENS[:18])
    for position, token in enumerate(TOKENS[:18]):
        context.extend([9])
        assert context.rewind(1).method == "trim"
        np.testing.assert_array_equal(context.extend([token]), expected[position])


@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"mamba2"}))
def test_every_architecture_with_attention_takes_a_policy(architecture):
    model = wb.tiny(architecture)
    for name in ("window5+sinks2", "fp8+keynorm7"):
        context = wb.Context(model, policy=name)
        context.extend(TOKENS[:14])
        context.rewind(4)
        expected = logits(model, name, TOKENS[:13])[-3:]
        np.testing.assert_allclose(context.extend_all(TOKENS[10:13]), expected, atol=1e-4)
        table = context.inspect()
        assert set(table[table["kind"] == "lossy"]["tokens"]) == {7}
        assert "plain" not in set(table["kind"])


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"bits": 8}])
@pytest.mark.parametrize("name", ["k8vfp8", "window5+sinks2", "keynorm6"])
def test_half_precision_and_quantized_weights_on_stock_mlx(name, options):
    model = wb.tiny("llama", kernels=False, **options)
    context = wb.Context(model, policy=name)
    context.extend(TOKENS[:12])
    context.rewind(3)
    assert wb.diff_caches(context).same
    early = logits(model, name, TOKENS[:6])
    np.testing.assert_allclose(early, logits(model, None, TOKENS[:6]), atol=0.1)


@pytest.mark.parametrize(
    ("name", "per_head"),
    [
        ("q8", 24 * 2 * (32 + 8)),
        ("k8v4", 24 * (32 + 8 + 16 + 8)),
        ("vfp8", 24 * (128 + 32)),
        ("window5+sinks2", 7 * 256),
        ("keynorm6", 6 * (256 + 4)),
    ],
)
def test_bytes_are_what_is_stored(llama, name, per_head):
    context = wb.Context(llama, policy=name)
    context.extend(TOKENS)
    table = context.inspect()
    assert table["used_bytes"].sum() == 4 * per_head
    assert table["allocated_bytes"].sum() == pytest.approx(bytes_in(context.cache), rel=0.03)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.usefixtures("exact_allocations")
def test_a_window_frees_the_chunk_it_was_cut_from(kernels):
    context = wb.Context(wb.tiny("llama", kernels=kernels), policy="window4", checkpoint_bytes=0)
    context.extend(TOKENS * 10)
    gc.collect()
    before = mx.get_active_memory()
    del context.cache[:]
    assert 0 < before - mx.get_active_memory() < 20_000  # The whole chunk took 122,880.


def test_a_head_size_that_fills_no_group_is_padded():
    model = wb.tiny("llama", head_dim=48)
    np.testing.assert_allclose(logits(model, "q8"), logits(model, None), atol=0.05)


def test_a_models_own_window_still_applies(llama):
    (layer, _) = as_policy("window4+sinks1").make_cache(llama)
    layer.update_and_fetch(*[mx.zeros((1, 2, 9, 32))] * 2)
    assert layer.make_mask(1, window_size=2).tolist() == [[False] * 8 + [True] * 2]
    with pytest.raises(wb.WorkbenchError, match="own window"):
        as_policy("keynorm4").make_cache(llama)[0].make_mask(1, window_size=2)


@pytest.mark.parametrize("policy", [*NAMES, wb.CachePolicy(keep=even_or_recent, label="even")])
def test_save_and_load(llama, policy, tmp_path):
    context = wb.Context(llama, policy=policy)
    context.extend(TOKENS)
    context.save(tmp_path / "lossy.safetensors")
    before = llama.tokens_processed
    given = None if isinstance(policy, str) else policy
    loaded = wb.load_context(llama, tmp_path / "lossy.safetensors", policy=given)
    assert llama.tokens_processed == before
    np.testing.assert_array_equal(loaded.extend([1, 2]), context.extend([1, 2]))


@pytest.mark.parametrize("name", ["q4", "window5+sinks2", "keynorm6"])
def test_one_seed_one_text_warm_drafted_and_batched(llama, name):
    options = {"max_tokens": 10, "seed": 3, "cache_policy": name}
    sampler, prefix = wb.Sampler(temperature=0.05), wb.PrefixCache()
    cold = wb.generate(llama, TOKENS, sampler, **options)
    np.testing.assert_allclose(cold.logits(0), logits(llama, name)[-1], atol=1e-4)
    wb.generate(llama, TOKENS[:20], sampler, prefix_cache=prefix, **options)
    warm = wb.generate(llama, TOKENS, sampler, prefix_cache=prefix, **options)
    drafted = wb.generate(llama, TOKENS, sampler, draft=wb.tiny("llama", seed=1), **options)
    requests = [wb.Request(prompt, sampler, **options) for prompt in (TOKENS, TOKENS[:5])]
    assert warm.reuse.reused >= 19
    assert (
        cold.tokens == warm.tokens == drafted.tokens == wb.generate_batch(llama, requests)[0].tokens
    )


@pytest.mark.parametrize("kernels", [True, False])
def test_of_keys_that_tie_for_longest_the_oldest_goes(kernels):
    context = wb.Context(wb.tiny("llama", kernels=kernels), policy="keynorm6+sinks1")
    context.extend([7] * 20)  # In the first layer, one key at twenty angles.
    assert (contents(context.cache[0]).positions == [0, 15, 16, 17, 18, 19]).all()


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_rounding_does_not_choose_among_tied_keys(architecture, tmp_path):
    text = [token % 12 for token in TOKENS]
    stock = wb.tiny(architecture, kernels=False)
    context = wb.Context(stock, policy="keynorm7")
    context.extend(text[:12])
    context.save(tmp_path / "saved")
    rows = [wb.load_context(stock, tmp_path / "saved"), wb.Context(stock, policy="keynorm7")]
    reloaded, batched = extend_together(rows, [text[12:], text], every=True)
    on_kernels = logits(wb.tiny(architecture), "keynorm7", text)
    np.testing.assert_allclose(batched, on_kernels, atol=1e-4)
    np.testing.assert_allclose(reloaded, on_kernels[12:], atol=1e-4)


def test_key_norm_spares_sinks_and_the_window(llama):
    context = wb.Context(llama, policy="keynorm8+window3+sinks2")
    context.extend(TOKENS)
    heads = np.concatenate([contents(layer).positions for layer in layers_of(context.cache)])
    assert (heads[:, [0, 1, -3, -2, -1]] == [0, 1, 21, 22, 23]).all()
    assert len({tuple(head) for head in heads}) > 1


@pytest.mark.parametrize("name", [*NAMES, "fp8", "v2", "kfp8v4", "q4+chunked"])
def test_names_round_trip_and_policies_pickle(name):
    policy = as_policy(name)
    assert policy.name == name
    assert pickle.loads(pickle.dumps(policy)) == policy


def test_spellings_share_a_name_and_rules_do_not():
    assert as_policy("Sinks4 + K8V8 + window9").name == "q8+window9+sinks4"
    first, second = as_policy(even_or_recent), as_policy(even_or_recent)
    assert first.name != second.name
    assert pickle.loads(pickle.dumps(first)).name == first.name


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("q7", "width 7"),
        ("q0", "width 0"),
        ("int4", "'int4' is unknown"),
        (4, "is unknown"),
        ("q8+k4", "repeats"),
        ("sinks4", "needs a window"),
        ("window0", "gives up nothing"),
        ("keynorm4+sinks4", "at least 5"),
        ("keynorm4+chunked", "cannot be chunked"),
        (lambda held: held.positions, "Return booleans"),
        (lambda held: held.positions > np.array([[0], [1]]), "same number in each head"),
    ],
)
def test_bad_policies_are_refused(llama, policy, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        logits(llama, policy)


def test_a_failing_rule_leaves_the_context_as_it_was(llama):
    def rule(held):
        if held.newest == 8 and held.layer == 1:
            raise RuntimeError("broken rule")
        return even_or_recent(held)

    context = wb.Context(llama, policy=rule)
    expected = context.extend(TOKENS[:6])
    with pytest.raises(RuntimeError, match="broken rule"):
        context.extend(TOKENS[6:])
    np.testing.assert_array_equal(context.logits, expected)


def test_refused_without_attention_layers_and_outside_a_context(llama):
    with pytest.raises(wb.WorkbenchError, match="has none"):
        wb.Context(wb.tiny("mamba2"), policy="q8")
    with pytest.raises(wb.WorkbenchError, match=r"through a wb\.Context"):
        llama.forward([TOKENS], as_policy("keynorm4").make_cache(llama))


@dataclass
class Rings:
    """Unhashable, as any dataclass is by default."""

    name: str = "rings"

    def make_cache(self, model):
        return [RotatingKVCache(6) for _ in model.module.layers]


def test_a_policy_class_of_the_users_need_not_be_hashable(llama):
    options = {"max_tokens": 9, "seed": 0, "prefix_cache": wb.PrefixCache()}
    expected = wb.generate(llama, [1, 2], cache_policy="window6", **options)
    first, again = (wb.generate(llama, [1, 2], cache_policy=Rings(), **options) for _ in range(2))
    batch = wb.generate_batch(
        llama, [wb.Request([1, 2], cache_policy=Rings(), max_tokens=9, seed=s) for s in (0, 1)]
    )
    assert (again.meta["policy"], again.reuse.reused) == ("rings", 2)
    for trace in (first, again, batch[0], wb.branch(llama, first, 7)):
        np.testing.assert_allclose(trace.logits(8), expected.logits(8), atol=1e-4)
    assert as_policy(Rings()) == pickle.loads(pickle.dumps(as_policy(Rings())))
    assert as_policy(Rings()) != as_policy(Rings("other"))
    with pytest.raises(wb.WorkbenchError, match="makes its own layers"):
        wb.sweep(llama, ["a"], cache_policy=Rings())
    with pytest.raises(wb.WorkbenchError, match="makes its own layers"):
        wb.cache_fidelity(llama, TOKENS, Rings())
