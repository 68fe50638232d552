"""Beside the installed mlx-lm, and inside it."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, reject
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_repetition_penalty

import workbench as wb
from benchmarks.sampler_peers import mlx_lm_chain
from tests.sampling import reference
from workbench.testing import strategies


@pytest.fixture(autouse=True, scope="module")
def uncompiled():
    """On a CPU, mlx-lm's samplers would call a C++ compiler for each new setting."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@given(strategies.samplers("mlx-lm"), strategies.steps(min_size=201, ties=False))
def test_the_mlx_lm_engine_is_the_installed_mlx_lm(sampler, step):
    sampler = sampler.replace(xtc_probability=round(sampler.settings.get("xtc_probability", 0)))
    if not reference.survives_float32(sampler, step):
        reject()
    run = mlx_lm_chain(sampler.settings)
    with patch("mlx_lm.sample_utils.categorical_sampling", lambda z, t: mx.softmax(z / t)):
        theirs = np.array(
            run(mx.array(step.prompt + step.generated, mx.int32), mx.array(step.logits))
        )[0]
    if sampler.settings.get("temperature") == 0:
        theirs = np.eye(len(step.logits))[theirs]
    np.testing.assert_allclose(sampler.probs(*step), theirs, atol=2e-4)


def test_a_sampler_writes_the_same_text_inside_mlx_lm():
    model = wb.tiny("llama", kernels=False)
    sampler = wb.Sampler(presence_penalty=2, mirostat=2, xtc_probability=0.5, xtc_threshold=0.005)
    arguments = sampler.to_mlx_lm(seed=5)
    for prompt in ([1, 2, 3], [9]):
        steps = generate_step(mx.array(prompt), model.module, max_tokens=12, **arguments)
        ours = wb.generate(model, prompt, sampler, max_tokens=12, seed=5)
        assert [token for token, _ in steps] == ours.tokens


def test_the_sampler_alone_says_that_it_needs_its_processor():
    with pytest.raises(wb.WorkbenchError, match="Pass both"):
        wb.Sampler().to_mlx_lm()["sampler"](mx.zeros((1, 4)))


def test_a_logits_processor_is_a_stage():
    theirs = wb.from_mlx_lm(make_repetition_penalty(2.0, 2))
    ours = wb.stages.penalties(repeat_penalty=2, repeat_last_n=2)
    step = [3, -1, 2, -4, 1], [0, 1], [2]
    found, expected = (wb.Sampler.chain(wb.stages.top_k(4), s).probs(*step) for s in (theirs, ours))
    assert found == pytest.approx(expected)
    with pytest.raises(wb.WorkbenchError, match=r"'halve'.*shape"):
        wb.Sampler.chain(wb.from_mlx_lm(lambda _, z: z[:, :2], "halve")).probs(*step)
