"""Settings from layers of defaults, remembering which layer gave each value."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.errors import WorkbenchError
from workbench.sampling.engines.dialects import Engine
from workbench.sampling.engines.ordering import Order, unplaced
from workbench.sampling.stages.catalogue import SETTINGS, STAGES

# The fields of generation_config.json that hold one setting each, and our names for them.
CONFIG_FIELDS = {
    "repetition_penalty": "repeat_penalty",
    **{name: name for name in ("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h")},
    **{name: name for name in ("typical_p", "epsilon_cutoff", "eta_cutoff")},
    "no_repeat_ngram_size": "no_repeat_ngram_size",
}

_QWEN35 = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_QWEN35 |= {"presence_penalty": 1.5, "repeat_last_n": 64, "repeat_penalty": 1.0}
# By the start of `model_type`: the family's name, its settings, and changes with thinking off.
PROFILES = {"qwen3_5": ("Qwen3.5", _QWEN35, {"temperature": 0.7, "top_p": 0.8})}

# What a layer below a preset may set, so that a preset's "off" for it has to be kept.
LAYERED = {*CONFIG_FIELDS.values(), *_QWEN35} - {"repeat_last_n"}

# Settings that mean nothing unless tokens are drawn at random.
_SAMPLING = {
    name
    for stage in list(STAGES.values())[list(STAGES).index("temperature") :]
    for name in stage.settings
}


def from_generation_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that a generation_config.json states, and why any field is not fully applied."""
    settings = {ours: config[k] for k, ours in CONFIG_FIELDS.items() if config.get(k) is not None}
    unsupported = {}
    for field, tokens, offset in _biases(config):
        if len(tokens) == 1:
            bias = settings.setdefault("logit_bias", {})
            bias[tokens[0]] = bias.get(tokens[0], 0.0) + offset
        else:
            unsupported[field] = "only its single-token entries are applied"
    return settings, unsupported


def _biases(config: Mapping[str, Any]) -> Iterator[tuple[str, list[int], float]]:
    try:
        for token in config.get(field := "suppress_tokens") or ():
            yield field, [int(token)], -math.inf
        for tokens in config.get(field := "bad_words_ids") or ():
            yield field, [int(token) for token in tokens], -math.inf
        for tokens, offset in config.get(field := "sequence_bias") or ():
            yield field, [int(token) for token in tokens], float(offset)
    except (TypeError, ValueError):
        raise WorkbenchError(
            f"{field} cannot be {config[field]!r:.80}. Write it as transformers does."
        ) from None


def profile(model_type: str, think: bool) -> dict[str, dict[str, Any]]:
    """The settings that a model's family recommends, if any, under the name of their source."""
    for prefix, (family, settings, without_thinking) in PROFILES.items():
        if model_type.startswith(prefix):
            if think:
                return {f"{family} profile": settings}
            return {f"{family} profile, thinking off": settings | without_thinking}
    return {}


def resolve(
    engine: Engine, order: Order | None, layers: dict[str, dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """Each setting from the first of `layers` that has it, or else the engine's default.

    Returns the values, the source of each, and why any default was left out. The layers "explicit"
    and "preset" come first. Their values stay even if the engine cannot honour them, so that the
    sampler refuses them. With no word from any layer, the temperature is 1.
    """
    last = f"{engine.name} default" if engine.name else "default"
    values: dict[str, Any] = dict.fromkeys(layers["preset"])  # None unsets what is overruled.
    sources: dict[str, str] = {}
    left_out: dict[str, str] = {}
    samples = greedy = False  # What the user has asked for in the layers so far.
    for source, given in [*layers.items(), (last, engine.defaults or {"temperature": 1.0})]:
        # Whoever asks for a temperature or a filter means to sample, whatever lies underneath.
        layer = {
            k: v for k, v in given.items() if not (samples and k == "do_sample" and v is False)
        }
        layer, asked = in_terms_of(engine, layer), source in ("explicit", "preset")
        for name, value in layer.items():
            if name in sources or (greedy and name in _SAMPLING):
                continue
            if asked or not (reason := _obstacle(engine, order, name, value)):
                values[name], sources[name] = value, source
            elif value != SETTINGS[name].default:
                left_out.setdefault(name, f"{source} sets it to {value!r}, but {reason}")
        samples |= asked and not _SAMPLING.isdisjoint(layer)
        greedy |= source == "explicit" and layer.get("do_sample") is False
    return values, sources, left_out


def _obstacle(engine: Engine, order: Order | None, name: str, value: Any) -> str | None:
    if engine.refusal(name, value):
        return f"{engine.name or 'the workbench'} does not accept that"
    if order is not None and unplaced(engine, order, {name: value}):
        return "the preset's order leaves its stage out"
    return None


def in_terms_of(engine: Engine, settings: dict[str, Any]) -> dict[str, Any]:
    """Greedy decoding spelt as the engine spells it: temperature 0, or do_sample=False."""
    if settings.get("do_sample") is False and "do_sample" not in engine.settings:
        return {k: v for k, v in settings.items() if k != "do_sample"} | {"temperature": 0.0}
    if settings.get("temperature") == 0 and engine.refusal("temperature", 0):
        return {k: v for k, v in settings.items() if k != "temperature"} | {"do_sample": False}
    return settings
