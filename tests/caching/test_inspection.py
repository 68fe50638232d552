import pickle

import mlx.core as mx
import numpy as np
import pandas as pd
import pytest
from mlx_lm.models.cache import BatchKVCache, KVCache, QuantizedKVCache, RotatingKVCache

import workbench as wb
from workbench.caching.arrays import arrays_in
from workbench.models.tiny import ARCHITECTURES

TEXT = list(b"the quick brown fox")


def decoded(model, tokens=TEXT, policy=None):
    context = wb.Context(model, policy=policy)
    for token in tokens:
        context.extend([token])
    return context


def feed(layer, start, stop):
    """Keys of length position + 1 in head 0 and twice that in head 1; values ten times those."""
    lengths = np.arange(start + 1, stop + 1)[None, None, :, None] * np.array([1, 2])[:, None, None]
    keys = mx.array(lengths * np.full(64, 1 / 8, np.float32)).astype(mx.float32)
    layer.update_and_fetch(keys, 10 * keys)
    return layer


def test_layers_of_a_window_model():
    table = decoded(wb.tiny("llama_sliding")).inspect()
    assert isinstance(table, pd.DataFrame)
    assert table.to_numpy().tolist() == [
        ["0", "window", 19, 8, 8 * 256, 8 * 256, "float32", False],
        ["1", "plain", 19, 19, 19 * 256, 256 * 256, "float32", True],
    ]
    assert type(table[table["can_trim"]]) is type(table.to_frame()) is pd.DataFrame
    assert pickle.loads(pickle.dumps(table)).slots().equals(table.slots())
    assert arrays_in([table.surveys, table.text]) == []


def test_a_ring_is_shown_by_slot_and_its_norms_by_time():
    ring = RotatingKVCache(max_size=6, keep=2)
    for position in range(11):
        feed(ring, position, position + 1)
    table = wb.inspect_cache([ring], tokens=TEXT[:11], model=wb.tiny("llama"))
    assert list(table.slots()["position"]) == [0, 1, 10, 7, 8, 9]
    assert "".join(table.slots()["token"]) == "thbck "
    norms = table.norms()
    assert list(norms["position"]) == [0, 1, 7, 8, 9, 10] * 2
    np.testing.assert_allclose(norms["key_norm"], (norms["position"] + 1) * (norms["head"] + 1))
    np.testing.assert_allclose(norms["value_norm"], 10 * norms["key_norm"])


def test_quantized_subclassed_and_unknown_layers():
    class Mine(KVCache):
        pass

    class Strange:
        def __init__(self):
            self.memory = mx.full((4,), 2.0)

    table = wb.inspect_cache([feed(QuantizedKVCache(), 0, 3), feed(Mine(), 0, 3), Strange()])
    assert list(table["kind"]) == ["quantized", "Mine", "unknown"]
    assert list(table["can_trim"]) == [True, False, False]
    np.testing.assert_allclose(table.norms()["key_norm"], [1, 2, 3, 2, 4, 6] * 2, rtol=1e-3)
    assert table.norms()["token"].isna().all()
    assert list(table.state_norms()["norm"]) == [4]
    assert table.memory()["total"].isna().all()


def test_heads_that_keep_different_tokens_are_listed_apart():
    model = wb.tiny("llama", num_key_value_heads=2)
    table = decoded(model, policy="keynorm5").inspect()
    slots, norms = table.slots(0), table.norms(0)
    assert list(slots["head"]) == [0] * 5 + [1] * 5
    assert list(slots["position"]) == list(norms["position"])
    exact = decoded(model).inspect().norms(0).set_index(["head", "position"])["key_norm"]
    np.testing.assert_allclose(exact[zip(norms["head"], norms["position"])], norms["key_norm"])  # noqa: B905


def test_recurrent_norms_by_head():
    context = decoded(wb.tiny("falcon_h1"))
    norms = context.inspect().state_norms().query("layer == '1.0' and array == 1")
    state = np.array(context.cache[1][0][1])[0]
    np.testing.assert_allclose(norms["norm"], np.linalg.norm(state, axis=(1, 2)), rtol=1e-5)
    assert set(context.inspect().norms(1)["layer"]) == {"1.1"}


@pytest.mark.parametrize(
    ("architecture", "policy"),
    [*((name, None) for name in ARCHITECTURES), ("llama", "q4+window6"), ("lfm2", "keynorm6")],
)
def test_predicted_memory_is_what_decoding_then_uses(architecture, policy):
    context = decoded(wb.tiny(architecture), TEXT[:3], policy)
    early = context.inspect()
    for token in TEXT[3:]:
        context.extend([token])
    measured = [table["used_bytes"].sum() for table in (early, context.inspect())]
    assert list(early.memory([3, len(TEXT)])["total"]) == measured


def test_the_prefix_tree_and_its_log():
    model, cache = wb.tiny("llama"), wb.PrefixCache(max_bytes=10**6)
    assert cache.inspect().empty
    for text in (b"red fox", b"red hen"):
        context, _ = cache.resume(model, list(text))
        context.extend(list(text)[len(context) :])
        cache.store(context)
    tree = cache.inspect()
    assert list(tree["text"]) == ["red ", "fox", "hen"]
    assert list(tree["parent"][1:]) == [tree["id"][0]] * 2
    assert tree["nbytes"].sum() == cache.nbytes
    assert list(tree.log["kind"]) == ["miss", "store", "hit", "store"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.inspect_cache("cache"), "list of mlx-lm layer caches"),
        (lambda: wb.inspect_cache([1, 2]), "list of mlx-lm layer caches"),
        (lambda: wb.inspect_cache([KVCache()]).memory(), "Extend it first"),
        (lambda: wb.inspect_cache([KVCache()]).norms(5), "Unknown layer '5'"),
        (lambda: wb.inspect_cache([feed(KVCache(), 0, 2)]).memory([-1]), "at least 1"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


@pytest.mark.parametrize("layer", [KVCache(), BatchKVCache([0, 1])])
def test_a_batch_is_not_passed_off_as_one_row(layer):
    layer.update_and_fetch(*[mx.zeros((2, 1, 3, 8))] * 2)
    with pytest.raises(wb.WorkbenchError, match="holds a batch"):
        wb.inspect_cache([layer])
