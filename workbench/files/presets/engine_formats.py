"""Presets in an engine's own words: generation_config.json, Ollama, llama.cpp and OpenAI's."""

import re
from collections.abc import Iterable
from typing import Any

from workbench.errors import WorkbenchError, one_of
from workbench.files.presets.preset import Preset, PresetBuilder
from workbench.sampling.engines.defaults import CONFIG_FIELDS, from_generation_config
from workbench.sampling.engines.dialects import ENGINES

_BIAS_FIELDS = ("suppress_tokens", "bad_words_ids", "sequence_bias")
# llama.cpp's stages by letter and by each name that it accepts; None where it has dropped one.
_LLAMA_CPP_STAGES = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "m": "min_p",
    "x": "xtc",
    "a": "adaptive_p",
    **dict.fromkeys(("y", "typ", "typ_p", "typical_p"), "typical"),
    **dict.fromkeys(("p", "nucleus"), "top_p"),
    **dict.fromkeys(("t", "temp"), "temperature"),
    **dict.fromkeys(("f", "tfs", "tfs_z"), None),
}


def read_generation_config(builder: PresetBuilder, engine: str | None) -> Preset:
    """transformers is greedy without do_sample, and takes the top 50 without top_k."""
    biases = {key: builder.take(key, "as logit_bias") for key in _BIAS_FIELDS}
    builder.settings, unsupported = from_generation_config(biases)
    for key, reason in unsupported.items():
        builder.skip(key, reason, matters=True)
    builder.apply(CONFIG_FIELDS)
    builder.imply(ENGINES["transformers"].defaults, "implied by transformers")
    return builder.finish("generation_config.json", engine or "transformers")


def read_ollama(builder: PresetBuilder, engine: str | None) -> Preset:
    """A Modelfile's parameters, or the `options` of a request."""
    builder.apply()
    own = engine if engine in ENGINES and engine.startswith("ollama") else "ollama"
    builder.imply_engine(own)
    return builder.finish("Ollama", engine or own)


def read_llama_cpp(builder: PresetBuilder, engine: str | None) -> Preset:
    """A request to its server, or its command line."""
    builder.apply()
    builder.imply_engine("llama.cpp")
    if "penalties" in builder.active():
        builder.imply({"repeat_last_n": 64}, "llama.cpp default")
    if engine in (None, "llama.cpp"):
        order_of_llama_cpp(builder)
    return builder.finish("llama.cpp", engine or "llama.cpp")


def read_mlx_lm(builder: PresetBuilder, engine: str | None) -> Preset:
    """The command line of its server, generator or chat."""
    builder.apply()
    builder.imply_engine("mlx-lm")
    return builder.finish("mlx-lm", engine or "mlx-lm")


def read_openai(builder: PresetBuilder, engine: str | None) -> Preset:
    """A request that any server accepts, and that each one runs in its own way."""
    if engine is None:
        builder.apply()
        need_engine(builder, "request", ENGINES)
        builder.imply({"temperature": 1.0}, "implied by the OpenAI API")
        return builder.finish("OpenAI-style request", None)
    dialect = ENGINES[one_of("engine", engine, ENGINES)]
    defaults = dict(dialect.defaults)
    if engine == "tgi":
        defaults |= _as_tgi_translates(builder)
    builder.apply({theirs: ours for ours, theirs in dialect.native_names.items()})
    builder.apply()
    if "temperature" in builder.settings and engine == "transformers":
        del defaults["do_sample"]
    builder.imply(defaults, f"{engine} default")
    return builder.finish("OpenAI-style request", engine)


def need_engine(builder: PresetBuilder, what: str, engines: Iterable[str]) -> None:
    """Refuse what engines run differently: any penalty, or two stages that need an order."""
    stages = [name for name in builder.active() if name != "logit_bias"]
    greedy = builder.settings.get("temperature") == 0 and not {"typical", "xtc"} & set(stages)
    if {"penalties", "dry"} & set(stages) or (len(stages) > 1 and not greedy):
        raise WorkbenchError(
            f"This {what} does not say which engine it is for, and engines differ in how they run "
            f"{' and '.join(stages)}. Pass engine= as one of {', '.join(engines)}."
        )


def order_of_llama_cpp(builder: PresetBuilder) -> None:
    """`samplers` reorders all after the bias. Adaptive-p runs only if listed, and always last."""
    stages = ENGINES["llama.cpp"].stages
    samplers = builder.take("samplers", "as the order of stages")
    if samplers is None:
        if "adaptive_p" in builder.active():
            builder.order = [name for name in stages if name != "adaptive_p"]
        return
    known = {name: name for name in stages} | _LLAMA_CPP_STAGES
    words = re.findall(r"\w+", str(samplers).lower().replace("-", "_"))
    if isinstance(samplers, str) and len(words) == 1 and words[0] not in known:
        words = list(words[0])
    listed = [name for word in words if (name := known[one_of("sampler", word, known)])]
    if len(set(words)) == len(words):  # SillyTavern lists typical under both of its names.
        listed = list(dict.fromkeys(listed))
    last = ["mirostat", *["adaptive_p"] * ("adaptive_p" in listed)]
    builder.order = ["logit_bias", *(name for name in listed if name not in last), *last]


def _as_tgi_translates(builder: PresetBuilder) -> dict[str, Any]:
    """What TGI's OpenAI-style endpoints make of a request; returns the defaults that follow."""
    presence = builder.unread.get("presence_penalty")
    if "messages" in builder.stated and isinstance(presence, int | float):
        builder.set("presence_penalty", "repeat_penalty", presence + 2)
    if builder.unread.get("temperature") == 0:
        builder.set("temperature", "temperature", 1.0, "as 1 without do_sample: a filter samples")
        return {"do_sample": False}
    return {"do_sample": True}
