import copy

import pytest
from mlx_lm.models.cache import RotatingKVCache, trim_prompt_cache

import workbench as wb
from tests.caching.toys import tiny
from workbench.testing import audit_cache


def trim_directly(cache, n):
    for layer in cache:
        layer.trim(n)


def actions(audit):
    return [(step.action, step.tokens) for step in audit.steps]


def test_it_finds_the_trim_of_a_full_ring():
    audit = audit_cache(tiny("llama_sliding"), trim=trim_directly)
    assert not audit
    assert actions(audit) == [("extend", 9), ("trim", 1), ("extend", 1)]
    assert audit.error > 0.01
    assert "2. trim the cache by 1 token\n" in repr(audit)
    assert "trim the cache by 1 token" in audit._repr_html_()


def test_it_finds_the_trim_into_a_discarded_chunk():
    audit = audit_cache(tiny("llama4"), trim=trim_prompt_cache, examples=8)
    assert actions(audit) == [("extend", 9), ("extend", 1), ("trim", 3), ("extend", 1)]


@pytest.mark.parametrize(("architecture", "length"), [("llama", 5), ("lfm2", 3)])
def test_it_finds_the_shallow_snapshot(architecture, length):
    audit = audit_cache(tiny(architecture), copy=lambda c: list(map(copy.copy, c)), examples=10)
    assert len(audit.steps) == length
    assert audit.steps[-1].on != audit.steps[-2].on


def test_correct_implementations_pass():
    model = tiny("llama_sliding")

    def replay(cache, n, tokens):
        fresh = model.make_cache()
        if tokens[:-n]:
            model.forward([tokens[:-n]], fresh)
        return fresh

    declining = audit_cache(model, trim=trim_prompt_cache, copy=copy.deepcopy, examples=8)
    assert declining.passed
    assert "declined" in declining.verdict
    assert audit_cache(model, trim=replay, examples=5)
    assert audit_cache(model, examples=5)
    assert audit_cache(
        tiny("llama", dtype="bfloat16", kernels=False), trim=trim_directly, examples=5
    )


def test_a_window_out_of_reach_is_mentioned():
    audit = audit_cache(tiny("llama_sliding"), trim=trim_directly, max_tokens=7, examples=3)
    assert "[8]" in audit.verdict


def test_a_model_whose_own_cache_is_wrong_is_blamed():
    module = wb.tiny("llama").module
    module.make_cache = lambda: [RotatingKVCache(3), RotatingKVCache(3)]
    assert "the fault is in the model" in audit_cache(wb.Model(module), examples=1).verdict


def test_an_exception_is_a_failure():
    audit = audit_cache(tiny("lfm2"), trim=trim_directly)
    assert actions(audit) == [("extend", 1), ("trim", 1)]
    assert "AttributeError" in audit.verdict
