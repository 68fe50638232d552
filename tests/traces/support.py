"""Traces over made-up logits, from a loop that is independent of the product's."""

import zlib

import numpy as np

import workbench as wb
from workbench.generation.text.segments import Segmenter
from workbench.sampling.constraints.grammar import grammar_ended
from workbench.traces.storage import logit_storage

BYTES = wb.Vocabulary([bytes([byte]) for byte in range(256)])


def stored_bytes():
    """Bytes of logits that this process's traces hold in memory, and on disk."""
    return logit_storage._space.in_memory, logit_storage._space.on_disk


def fake_logits(tokens, width=256):
    """A model that is a hash of the text."""
    rng = np.random.default_rng(zlib.crc32(np.array(tokens, np.int64).tobytes()))
    return (3 * rng.normal(size=width)).astype(np.float32)


def go_on(trace, steps, forced=None, model=None):
    """Add up to `steps` tokens, the first being `forced` if given, and finish."""
    vocabulary, state, reason = trace.vocabulary, trace.state(), "max_tokens"
    for _ in range(steps):
        tokens = trace.prompt_tokens + trace.tokens
        logits = model(tokens) if model else fake_logits(tokens, len(vocabulary or BYTES))
        draw = trace.sampler.step(logits, state, trace.seed)
        token, origin = (draw.token, "sampled") if forced is None else (forced, "forced")
        trace.append(logits, draw, token, 0.01, origin)
        state, forced = draw.accept(token), None
        if grammar_ended(state.memories) or (vocabulary and token in vocabulary.eos):
            reason = "eos" if vocabulary.eos else "grammar"
            break
    segmenter = Segmenter(vocabulary)
    for token in trace.tokens:
        segmenter.push(token)
    trace.finish(reason, segmenter.transcript())
    return trace


def run(sampler, steps=12, seed=0, vocabulary=BYTES, model=None, **options):
    return go_on(wb.Trace([1, 2, 3], sampler, seed, vocabulary, **options), steps, model=model)


def softmax(logits):
    weights = np.exp(np.float64(logits) - np.max(logits))
    return weights / weights.sum()


@wb.stage
def odd_only(candidates, history, bonus=1.0):
    return np.where(candidates.ids % 2, candidates.logits * bonus, -np.inf)


SAMPLERS = [
    wb.Sampler(),
    wb.Sampler(temperature=0),
    wb.Sampler(temperature=0.8, top_p=0.9),
    wb.Sampler(temperature=0.85, top_p=0.9),
    wb.Sampler(repeat_penalty=1.3, presence_penalty=0.5, top_k=20),
    wb.Sampler("llama.cpp", xtc_probability=0.5, xtc_threshold=0.05, min_p=0.02),
    wb.Sampler(mirostat=2, mirostat_tau=3, mirostat_eta=0.5),
    wb.Sampler(min_p=0.01, adaptive_target=0.3),
    wb.Sampler.chain(odd_only(bonus=1.5)),
]
