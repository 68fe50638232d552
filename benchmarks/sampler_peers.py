"""The samplers of llama.cpp, transformers and mlx-lm, built from the workbench's setting names.

llama.cpp is called through llama-cpp-python's own bindings, which follow the build they ship.
"""

import ctypes

import numpy as np

CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class LlamaChain:
    """llama.cpp's default order, with only the stages that are set. It needs no model."""

    def __init__(self, vocab_size: int, history: list[int], settings: dict, seed: int = 0) -> None:
        from llama_cpp import llama_cpp as lib

        get, keep = settings.get, settings.get("min_keep", 0)
        makers = {
            "repeat_penalty": lambda r: lib.llama_sampler_init_penalties(
                vocab_size,
                get("repeat_last_n", 64),
                r,
                get("frequency_penalty", 0.0),
                get("presence_penalty", 0.0),
            ),
            "top_n_sigma": lib.llama_sampler_init_top_n_sigma,
            "top_k": lib.llama_sampler_init_top_k,
            "typical_p": lambda p: lib.llama_sampler_init_typical(p, keep),
            "top_p": lambda p: lib.llama_sampler_init_top_p(p, keep),
            "min_p": lambda p: lib.llama_sampler_init_min_p(p, keep),
            "xtc_probability": lambda q: lib.llama_sampler_init_xtc(
                q, get("xtc_threshold", 0.1), keep, seed
            ),
            "temperature": lambda t: lib.llama_sampler_init_temp_ext(
                t, get("dynatemp_range", 0.0), get("dynatemp_exponent", 1.0)
            ),
        }
        self.lib = lib
        self.handle = lib.llama_sampler_chain_init(lib.llama_sampler_chain_params(no_perf=True))
        for name, make in makers.items():
            if name in settings:
                lib.llama_sampler_chain_add(self.handle, make(settings[name]))
        lib.llama_sampler_chain_add(self.handle, lib.llama_sampler_init_dist(seed))
        for token in history:
            lib.llama_sampler_accept(self.handle, token)
        self.buffer = np.zeros(vocab_size, CANDIDATE)

    def __del__(self) -> None:
        self.lib.llama_sampler_free(self.handle)

    def fill(self, logits: np.ndarray) -> None:
        """Lay out a row as the chain wants it. The chain reorders this buffer as it runs."""
        self.buffer["id"], self.buffer["logit"] = np.arange(len(logits)), logits
        self.view = self.lib.llama_token_data_array(
            self.buffer.ctypes.data_as(self.lib.llama_token_data_p), len(logits), -1, False
        )

    def apply(self) -> None:
        """Run the chain on the filled buffer, the draw included."""
        self.lib.llama_sampler_apply(self.handle, ctypes.byref(self.view))

    def probs(self, logits: np.ndarray) -> np.ndarray:
        """The final distribution over the whole vocabulary."""
        self.fill(logits)
        self.apply()
        kept = ctypes.string_at(self.view.data, self.view.size * CANDIDATE.itemsize)
        survivors, probs = np.frombuffer(kept, CANDIDATE), np.zeros(len(logits))
        probs[survivors["id"]] = survivors["p"]
        return probs


def transformers_processors(settings: dict):
    """The processors that `generate` itself would build, in its order."""
    from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig

    native = {"top_k": None, **settings}
    native["repetition_penalty"] = native.pop("repeat_penalty", None)
    if bias := native.pop("logit_bias", None):
        native["sequence_bias"] = [[[token], offset] for token, offset in bias.items()]
    config = GenerationConfig(do_sample=True, num_beams=1, **native)
    config._eos_token_tensor = None
    model = GenerationMixin()
    model.config = PreTrainedConfig()
    return model._get_logits_processor(config, input_ids_seq_length=1, device="cpu")


def mlx_lm_chain(settings: dict):
    """A function from tokens and a row of logits to a token, as `generate_step` runs it."""
    import mlx.core as mx
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    get, window = settings.get, settings.get("repeat_last_n", 20)
    processors = make_logits_processors(
        get("logit_bias"),
        *(get("repeat_penalty"), window),
        *(get("presence_penalty"), window),
        *(get("frequency_penalty"), window),
    )
    filters = ("top_p", "min_p", "top_k", "xtc_probability", "xtc_threshold", "xtc_special_tokens")
    sampler = make_sampler(
        get("temperature", 1.0),
        min_tokens_to_keep=max(get("min_keep", 1), 1),
        **{name: settings[name] for name in filters if name in settings},
    )

    def sample(tokens: mx.array, row: mx.array) -> mx.array:
        logits = row[None]
        for processor in processors:
            logits = processor(tokens, logits)
        return sampler(logits - mx.logsumexp(logits, keepdims=True))

    return sample
