"""Beside the real transformers and llama.cpp. Run by `make peers`."""

import numpy as np
import pytest
from hypothesis import assume, given, settings

from benchmarks.sampler_peers import LlamaChain, transformers_processors
from tests.sampling import reference
from tests.support import examples
from workbench.testing import strategies

pytestmark = pytest.mark.peers
steps = strategies.steps(min_size=2, ties=False, masked=False)


@settings(max_examples=examples(200))
@given(strategies.samplers("transformers"), steps)
def test_transformers(sampler, step):
    torch = pytest.importorskip("torch")
    sampler = sampler.replace(do_sample=None, logit_bias={1: 0.5})
    assume(step.prompt and reference.survives_float32(sampler, step))
    tokens, row = torch.tensor([step.prompt + step.generated]), torch.tensor(step.logits)[None]
    theirs = transformers_processors(sampler.settings)(tokens, row).softmax(-1)[0]
    np.testing.assert_allclose(sampler.probs(*step), theirs.numpy(), atol=2e-4)


@settings(max_examples=examples(200))
@given(strategies.samplers("llama.cpp", max_stages=8), steps)
def test_llama_cpp(sampler, step):
    pytest.importorskip("llama_cpp")
    chosen = sampler.settings
    sampler = sampler.replace(
        **dict.fromkeys(["logit_bias", "dry_multiplier", "mirostat", "adaptive_target"]),
        xtc_probability=round(chosen.get("xtc_probability", 0)),
        repeat_last_n=abs(chosen.get("repeat_last_n", 64)),  # Only its server knows −1.
    )
    # Typical sampling has no defined result there once a probability is 0.
    account = sampler.explain(*step)
    before = [report.before for report in account if report.name == "typical"]
    assume(all(not c.masked and c.probs.min() > 1e-37 for c in before))
    assume(reference.survives_float32(sampler, step))
    chain = LlamaChain(len(step.logits), step.prompt + step.generated, sampler.settings)
    np.testing.assert_allclose(sampler.probs(*step), chain.probs(step.logits), atol=2e-4)
