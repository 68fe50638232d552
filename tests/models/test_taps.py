import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gemma2

import workbench as wb
from workbench.caching.stepping import extend_together
from workbench.models.tapped_pass import as_numpy
from workbench.models.taps import attention_sites, head, tap
from workbench.models.tiny import ARCHITECTURES

TEXT = list(b"The sky is blue.")


def tapped(model, policy=None):
    """A chunk and then a decode step, with their logits."""
    context = wb.Context(model, policy=policy)
    with tap(model, hidden=True, attention=True) as passes:
        logits = [context.extend(TEXT[:-1]), context.extend(TEXT[-1:])]
    return passes, logits


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_and_stock_mlx_hand_out_the_same(architecture):
    fast, stock = wb.tiny(architecture), wb.tiny(architecture, kernels=False)
    fallbacks = fast.fallbacks
    (passes, logits), (expected, _) = tapped(fast), tapped(stock)
    assert np.array_equal(logits[0], wb.Context(fast).extend(TEXT[:-1]))
    for found, wanted, row in zip(passes, expected, logits, strict=True):
        for a, b in zip(found.hidden, wanted.hidden, strict=True):
            np.testing.assert_allclose(a, as_numpy(b), atol=2e-4)
        for a, b in zip(found.attention, wanted.attention, strict=True):
            np.testing.assert_allclose(a.weights(), b.weights(), atol=1e-4)
        for model, run in ((fast, found), (stock, wanted)):
            np.testing.assert_allclose(head(model, run.hidden[-1][0])[-1], row, atol=2e-4)
    assert {path: fast.fallbacks[path] for path in fallbacks} == fallbacks


@pytest.mark.parametrize("policy", ["q4", "window6+sinks2", "keynorm8"])
def test_lossy_caches_hand_out_the_keys_that_attention_saw(policy):
    fast, stock = (tapped(wb.tiny(kernels=kernels), policy)[0] for kernels in (True, False))
    for a, b in zip(fast[-1].attention, stock[-1].attention, strict=True):
        np.testing.assert_allclose(a.weights(), b.weights(), atol=1e-3)


def test_calls_name_their_layer_and_cache():
    assert attention_sites(wb.tiny("gemma4_text")) == ((0, 0), (1, 1), (2, 0), (3, 1))
    assert attention_sites(wb.tiny("falcon_h1")) == ((0, 1), (1, 3))
    assert attention_sites(wb.tiny("qwen3_5")) == ((1, 1), (3, 3))
    assert attention_sites(wb.tiny("mamba2")) == ()


@pytest.mark.parametrize(
    "options", [{}, {"kernels": False, "dtype": "bfloat16"}, {"kernels": False, "bits": 4}]
)
def test_a_row_of_a_batch_is_as_it_is_alone(options):
    model = wb.tiny(**options)
    with tap(model, hidden=True) as outer, tap(model, attention=True) as inner:
        extend_together([wb.Context(model), wb.Context(model)], [TEXT, TEXT[:5]])
        wb.Context(model).extend(TEXT[:5])
    assert outer == inner
    both, alone = inner
    np.testing.assert_allclose(
        as_numpy(both.hidden[1])[1, -5:], as_numpy(alone.hidden[1])[0], atol=0.05
    )
    weights = both.attention[1].weights(slice(-5, None))[1]
    np.testing.assert_allclose(weights[..., -5:], alone.attention[1].weights()[0], atol=0.01)
    assert not weights[..., :-5].any()


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.use_sliding, self.push = inner, False, mx.zeros(64)

    def __call__(self, *args, **kwargs):
        self.seen = self.inner(*args, **kwargs) + self.push
        return self.seen


@pytest.mark.parametrize("kernels", [True, False])
def test_a_layer_of_your_own_is_tapped_and_left_as_it_was(kernels):
    model = wb.tiny(kernels=kernels)
    layer = model.module.model.layers[0] = Steered(model.module.layers[0])
    for push in (0, 1):
        layer.push = mx.full(64, push, mx.float32)
        passes, _ = tapped(model)
        assert np.array_equal(as_numpy(passes[-1].hidden[0]), layer.seen)
    assert type(layer) is Steered
    assert len(passes[-1].attention) == 2


def test_another_threads_passes_are_not_tapped():
    model = wb.tiny()
    other = threading.Thread(target=lambda: wb.Context(model).extend(TEXT))
    with tap(model, hidden=True) as passes:
        other.start()
        wb.Context(model).extend(TEXT[:2])
    other.join()
    assert [len(run.hidden[0][0]) for run in passes] == [2]


@pytest.mark.parametrize("kernels", [True, False])
def test_attention_written_by_hand_is_refused_and_its_soft_cap_is_kept(kernels):
    settings = ARCHITECTURES["llama"] | {"final_logit_softcapping": 0.5}
    model = wb.Model(gemma2.Model(gemma2.ModelArgs.from_dict(settings)), kernels=kernels)
    with pytest.raises(wb.WorkbenchError, match=r"attention of .* cannot be read"):
        attention_sites(model)
    with tap(model, hidden=True) as passes:
        logits = wb.Context(model).extend(TEXT)
    np.testing.assert_allclose(head(model, passes[0].hidden[-1][0])[-1], logits, atol=1e-4)


def test_a_head_that_reads_more_than_the_last_layer_is_refused():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.layers = nn.Embedding(32, 16), [nn.Linear(16, 16), nn.Linear(16, 16)]

        def __call__(self, tokens, cache=None):
            first = self.layers[0](self.embed(tokens))
            return self.embed.as_linear(first + self.layers[1](first))

    with (
        pytest.raises(wb.WorkbenchError, match="last layer alone"),
        tap(wb.Model(Skipping()), hidden=True),
    ):
        pass


@pytest.mark.parametrize("kernels", [True, False])
def test_a_tapped_row_keeps_its_keys_when_another_takes_its_place(kernels):
    model = wb.tiny(kernels=kernels)
    contexts = [wb.Context(model) for _ in range(3)]
    with tap(model, attention=True) as passes:
        extend_together(contexts, [TEXT[:5], TEXT[5:10], TEXT[10:15]])
    keys = as_numpy(passes[-1].attention[0].keys).copy()
    del contexts[0]
    extend_together(contexts, [[1], [2]])
    np.testing.assert_array_equal(as_numpy(passes[-1].attention[0].keys), keys)
