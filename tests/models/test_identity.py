"""Models that give other logits are told apart everywhere, and equal ones are not."""

import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import xxhash
from mlx_lm.models import llama
from mlx_lm.tuner.lora import LoRALinear

import workbench as wb
from workbench.models import identity

FIXTURES = Path(__file__).with_name("fixtures")
PROMPT = list(range(40, 60))


def module_of(architecture="llama", dtype="float32"):
    """Weights that are the same on every device, as random ones are not."""
    module = wb.tiny(architecture, dtype=dtype).module
    random = np.random.RandomState(0)
    weights = sorted(nn.utils.tree_flatten(module.parameters()))
    return module.load_weights(
        [(name, mx.array(random.randint(-64, 65, w.shape) / 256, w.dtype)) for name, w in weights]
    )


def scale_mlp(module, factor):
    class Scaled(llama.MLP):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return super().__call__(x) * factor

    module.layers[0].mlp.__class__ = Scaled


def with_lora(module):
    attention = module.layers[0].self_attn
    lora = attention.q_proj = LoRALinear.from_base(attention.q_proj, r=2)
    lora.lora_a, lora.lora_b = mx.full(lora.lora_a.shape, 0.1), mx.full(lora.lora_b.shape, 0.01)
    return module


def edit_unprobed_row(module):
    row = min(set(range(256)) - set(identity.probe_tokens(256, None)))
    module.model.embed_tokens.weight[row, 3] += 2**-6


CHANGES = {
    "rope base, barely": lambda m: setattr(m.layers[1].self_attn.rope, "base", 10001.0),
    "attention scale": lambda m: setattr(m.layers[0].self_attn, "scale", 0.3),
    "LoRA scale": lambda m: setattr(m.layers[0].self_attn.q_proj, "scale", 10.0),
    "MLP subclass": lambda m: scale_mlp(m, 1.02),
    "one embedding row": edit_unprobed_row,
}


@pytest.mark.parametrize(("dtype", "kernels"), [("float32", True), ("bfloat16", False)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gets_nothing_of_the_originals(change, dtype, kernels, tmp_path):
    original, changed = (with_lora(module_of(dtype=dtype)) for _ in range(2))
    CHANGES[change](changed)
    original, changed = (wb.Model(module, kernels=kernels) for module in (original, changed))
    prefixes = wb.PrefixCache()
    trace = wb.generate(original, PROMPT, max_tokens=2, prefix_cache=prefixes)
    prefixes.resume(original, PROMPT)[0].save(tmp_path / "context")
    sweep = {"samplers": wb.grid(top_k=[1]), "seeds": [0], "max_tokens": 2, "progress": False}
    wb.sweep(original, [PROMPT], store=tmp_path / "store", **sweep)

    assert prefixes.resume(changed, PROMPT)[1].reason == "other_model"
    for use in (
        lambda: wb.load_context(changed, tmp_path / "context"),
        lambda: wb.branch(changed, trace, 1),
        lambda: wb.sweep(changed, [PROMPT], store=tmp_path / "store", **sweep),
    ):
        with pytest.raises(wb.WorkbenchError, match=r"other (weights|settings|logits)"):
            use()


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_first_use_is_followed(change, kernels):
    model, prefixes = wb.Model(with_lora(module_of()), kernels=kernels), wb.PrefixCache()
    trace = wb.generate(model, PROMPT, max_tokens=2, prefix_cache=prefixes)
    CHANGES[change](model.module)
    assert prefixes.resume(model, PROMPT)[1].reason == "other_model"
    assert model.mismatch(trace.meta["fingerprint"])


def test_a_users_own_attribute_is_followed_and_can_be_put_back():
    class Steered(llama.MLP):
        def __call__(self, x):
            return super().__call__(x) * self.strength

    model = wb.Model(module_of(), kernels=False)
    mlp = model.module.layers[0].mlp
    mlp.__class__, mlp.strength = Steered, 1
    before = model.fingerprint
    mlp.strength = 2
    wb.Context(model).extend([1])
    assert "other logits" in model.mismatch(before)
    mlp.strength = 1
    assert model.fingerprint == before


@pytest.mark.parametrize("kernels", [True, False])
def test_a_layer_that_records_activations_stays_the_same_model(kernels):
    class Recording(llama.MLP):
        def __call__(self, x):
            if x.shape[1] == 1:
                self.seen.append(x)
            return super().__call__(x)

    model = wb.Model(module_of(), kernels=kernels)
    mlp = model.module.layers[0].mlp
    mlp.__class__, mlp.seen = Recording, []
    trace = wb.generate(model, PROMPT, max_tokens=4)
    assert wb.branch(model, trace, 2).tokens == trace.tokens
    mlp.seen = []
    assert model.fingerprint == trace.meta["fingerprint"]
    model.module.layers[1].mlp.up_proj.weight[0, 0] += 1
    assert model.mismatch(trace.meta["fingerprint"]) == "has other weights"


def test_one_weight_of_one_expert_counts_even_if_edited_after_wrapping():
    model, edited = wb.tiny("gpt_oss"), wb.tiny("gpt_oss")
    assert model.fingerprint == model.recipe().fingerprint
    edited.module.layers[1].mlp.experts.up_proj.weight[1, 17, 5] += 1e-6
    assert edited.mismatch(model.fingerprint) == "has other weights"


def test_other_rounding_and_a_layer_that_only_watches_are_the_same_model():
    stock, watched = wb.Model(module_of(), kernels=False), module_of()
    scale_mlp(watched, 1 + 2**-22)
    for same in (wb.Model(module_of()), wb.Model(watched, kernels=False)):
        assert same.mismatch(stock.fingerprint) is None
        assert same.tokens_processed == 0
    assert same.fingerprint != stock.fingerprint


@pytest.mark.parametrize(("factor", "same"), [(1.01, True), (-4, False)])
def test_half_precision_from_another_machine_is_compared_within_rounding(factor, same, monkeypatch):
    ours, theirs = module_of(dtype="bfloat16"), module_of(dtype="bfloat16")
    scale_mlp(theirs, factor)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("platform.machine", lambda: "another")
        saved = wb.Model(theirs, kernels=False).fingerprint
    assert (wb.Model(ours, kernels=False).mismatch(saved) is None) == same


@pytest.mark.parametrize("saved", [None, 7, "", "a.b", "a.b.c.d.e", "0" * 32])
def test_a_damaged_fingerprint_matches_nothing(saved):
    assert "other weights" in wb.tiny(kernels=False).mismatch(saved)


def test_a_weight_of_2_gib_is_hashed_to_its_end():
    row, rows = mx.arange(2**14).astype(mx.bfloat16), 2**16 + 1
    expected = xxhash.xxh3_128(b"large(65537, 16384)mlx.core.bfloat16")
    for data in [np.array(row.view(mx.uint16)).tobytes()] * rows:
        expected.update(data)
    module = module_of()
    module.large = mx.broadcast_to(row, (rows, len(row)))
    assert identity.hash_arrays("", {"large": module.large}) == expected.hexdigest()
    assert len(wb.generate(wb.Model(module, kernels=False), PROMPT, max_tokens=1)) == 1


def test_wrapping_runs_nothing_and_the_first_run_one_probe():
    module = module_of()
    scale_mlp(module, 1)
    model = wb.Model(module, kernels=False)
    assert (model.vocab_size, module.layers[0].mlp.calls) == (256, 0)
    assert model.fingerprint == model.fingerprint
    assert (module.layers[0].mlp.calls, model.tokens_processed) == (1, 0)


@pytest.mark.parametrize("kind", ["weights-only", "probed"])
def test_saved_files_open_branch_and_resume(kind, tmp_path):
    model, other = wb.Model(module_of(), kernels=False), wb.tiny(kernels=False)
    folder = shutil.copytree(FIXTURES / kind, tmp_path / kind)
    context = wb.load_context(model, folder / "context.safetensors")
    assert model.tokens_processed == 0 and wb.diff_caches(context).same
    trace = wb.load_trace(folder / "trace.safetensors")
    assert wb.branch(model, trace, 1).tokens == trace.tokens
    options = {"seeds": [0, 1], "max_tokens": 3, "store": folder / "store", "progress": False}
    assert wb.sweep(model, [[1, 2, 3]], wb.grid(top_k=[1, 4]), **options).work.ran == 2
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.branch(other, trace, 1)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_variable_outside_the_module_is_seen_before_state_is_reused(kernels, tmp_path):
    module, strength = module_of(), np.ones((), np.float32)

    class Steered(llama.MLP):
        def __call__(self, x):
            return super().__call__(x) * float(strength)

    module.layers[0].mlp.__class__ = Steered
    model, prefixes = wb.Model(module, kernels=kernels), wb.PrefixCache()
    for value, reused in [(1, False), (1, True), (3, False), (1, True)]:
        strength.fill(value)
        trace = wb.generate(model, PROMPT, max_tokens=1, prefix_cache=prefixes)
        np.testing.assert_allclose(trace.logits(0), module(mx.array([PROMPT]))[0, -1], atol=1e-4)
        assert bool(trace.reuse.reused) == reused
    wb.sweep(model, [PROMPT], max_tokens=1, store=tmp_path / "store", progress=False)
    strength.fill(3)
    with pytest.raises(wb.WorkbenchError, match="gives other logits"):
        wb.sweep(model, [PROMPT], max_tokens=1, store=tmp_path / "store", progress=False)


def test_a_run_whose_model_changed_on_the_way_is_not_filed_under_the_new_model():
    model, prefixes = wb.Model(module_of(), kernels=False), wb.PrefixCache()
    stream = wb.stream(model, PROMPT, max_tokens=3, prefix_cache=prefixes)
    next(iter(stream))
    model.module.layers[0].self_attn.scale = 2.0
    assert len(stream.result()) == 3
    trace = wb.generate(model, PROMPT, max_tokens=1, prefix_cache=prefixes)
    np.testing.assert_allclose(trace.logits(0), model.module(mx.array([PROMPT]))[0, -1], atol=1e-4)
