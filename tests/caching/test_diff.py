import copy

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import QuantizedKVCache

import workbench as wb
from tests.support import examples
from workbench.models.tiny import ARCHITECTURES

TEXT = list(b"the quick brown fox")


@pytest.fixture(scope="module")
def llama():
    return wb.tiny("llama", num_key_value_heads=2, num_hidden_layers=3)


def filled(model, tokens=TEXT, chunk=64, cache=None):
    cache = cache or model.make_cache()
    for start in range(0, len(tokens), chunk):
        model.forward([tokens[start : start + chunk]], cache)
    return cache


def place(diff):
    return diff.first.layer, diff.first.part, diff.first.head, diff.first.position


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [*((name, "float32") for name in ARCHITECTURES), ("llama", "bfloat16"), ("lfm2", "bfloat16")],
)
def test_rounding_and_slot_order_are_no_difference_but_another_token_is(architecture, dtype):
    model = wb.tiny(architecture, dtype=dtype, kernels=dtype == "float32")
    whole = filled(model)
    assert wb.diff_caches(whole, filled(model, chunk=1)).same
    assert wb.diff_caches(whole, filled(model, [*TEXT[:-1], 0]))


@settings(max_examples=examples(25))
@given(
    layer=st.integers(0, 1),
    part=st.sampled_from(["keys", "values"]),
    head=st.integers(0, 1),
    position=st.integers(0, 17),
    change=st.sampled_from([0.01, -3.0, np.nan, np.inf]),
)
def test_a_planted_fault_is_named(llama, layer, part, head, position, change):
    good, bad = filled(llama), filled(llama)
    getattr(bad[layer], part)[0, head, position, 5] += change
    bad[layer].keys[0, 0, 18] *= 2  # Later in this layer.
    bad[2].keys[0, 0, 0] *= 2  # Earlier, but in a later layer.
    for diff in (wb.diff_caches(good, bad), wb.diff_caches(bad, tokens=TEXT, model=llama)):
        assert place(diff) == (str(layer), part, head, position)
    assert diff.first.token == chr(TEXT[position])


def test_a_ring_is_searched_in_time_order():
    model = wb.tiny("llama_sliding")
    ring = filled(model, chunk=1)  # Its slots hold positions 16, 17, 18, 11, 12, 13, 14, 15.
    ring[0].keys[0, 0, 0] += 1
    ring[0].keys[0, 0, 5] += 1
    diff = wb.diff_caches(ring, filled(model))
    assert (diff.first.position, diff.first.count) == (13, 2)


@pytest.mark.parametrize("architecture", ["llama_sliding", "llama4"])
def test_mlx_lms_own_bad_trims_are_found(architecture):
    model = wb.tiny(architecture)
    cache = filled(model, chunk=1)
    for layer in cache:
        layer.trim(5)
    diff = wb.diff_caches(cache, tokens=TEXT[:-5], model=model)
    assert diff.first.layer == "0"


def test_offsets_and_unused_slots(llama):
    long = filled(llama)
    long[1].trim(2)
    assert place(wb.diff_caches(long, filled(llama))) == ("1", "tokens", None, 17)
    assert place(wb.diff_caches(llama.make_cache(), long)) == ("0", "tokens", None, 0)
    long[0].trim(2), long[2].trim(2)
    long[0].keys[0, 0, 18] = np.nan
    assert wb.diff_caches(long, filled(llama, TEXT[:-2])).same


def test_nan_does_not_agree_with_itself(llama):
    cache = filled(llama)
    cache[1].values[0, 1, 4, 0] = np.nan
    assert "NaN" in wb.diff_caches(cache, cache).first.reason


def test_recurrent_state_is_named_by_head():
    good = filled(wb.tiny("qwen3_5"))
    bad = copy.deepcopy(good)
    bad[2][1] = bad[2][1] * mx.array([1, 1.1])[:, None, None]
    assert place(wb.diff_caches(good, bad)) == ("2", "state 1", 1, None)


def test_the_tolerance_follows_the_coarser_format(llama):
    exact, coarse = filled(llama), filled(llama, cache=[QuantizedKVCache(32, 8) for _ in range(3)])
    assert wb.diff_caches(exact, coarse).same
    assert wb.diff_caches(exact, coarse, tolerance=1e-4).first.layer == "0"


def test_contexts_report_evictions_and_their_own_tokens(llama):
    exact, other, window = wb.Context(llama), wb.Context(llama), wb.Context(llama, policy="window4")
    exact.extend(TEXT), window.extend(TEXT), other.extend([*TEXT[:6], 0, *TEXT[7:]])
    assert wb.diff_caches(exact, window).first.reason == "missing from the second cache"
    diff = wb.diff_caches(exact, other)
    assert diff.first.position == diff.tokens_part_at == 6
    assert list(diff.to_frame()["layer"]) == ["0", "0", "1", "1", "2", "2"]
    assert wb.diff_caches(window).logit_error < 1e-4


def test_rounding_in_a_real_model_is_within_the_tolerance(smol):
    tokens = smol.encode_text("The keeper climbed the stairs at dusk, with a can of oil.")
    assert wb.diff_caches(filled(smol, tokens, chunk=1), tokens=tokens, model=smol).same


def test_bad_input_is_refused(llama):
    cache = filled(llama)
    with pytest.raises(wb.WorkbenchError, match="different layers"):
        wb.diff_caches(cache, cache[:2])
    with pytest.raises(wb.WorkbenchError, match="second cache"):
        wb.diff_caches(cache)
    with pytest.raises(wb.WorkbenchError, match="tolerance"):
        wb.diff_caches(cache, cache, tolerance=np.nan)
