"""Presets of text-generation-webui and SillyTavern, which carry their own order of stages."""

import re
from typing import Any

from workbench.errors import WorkbenchError, one_of
from workbench.files.presets.engine_formats import need_engine, order_of_llama_cpp
from workbench.files.presets.preset import OUR_NAMES, Preset, PresetBuilder
from workbench.files.text import parse_json
from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import SETTINGS, STAGES

WEBUI, KOBOLD = "text-generation-webui", "koboldcpp"

_NAMES = OUR_NAMES | {
    "temp": "temperature",
    "typical": "typical_p",
    "nsigma": "top_n_sigma",
    "rep_pen": "repeat_penalty",
    "freq_pen": "frequency_penalty",
    "presence_pen": "presence_penalty",
    "mirostat_mode": "mirostat",
    "rep_pen_range": "repeat_last_n",
    "repetition_penalty_range": "repeat_last_n",
}
_PRIORITY = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "dry", "temperature"),
    *("dynamic_temperature", "quadratic_sampling", "top_n_sigma", "top_k", "top_p"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "tfs", "top_a", "min_p", "adaptive_p"),
    *("mirostat", "xtc", "encoder_repetition_penalty", "no_repeat_ngram"),
)
# SillyTavern's own orders. It adds to a preset's list whatever that lacks, at the index here.
_TAVERN_ORDERS = {
    "samplers": (
        *("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"),
        *("temperature", "adaptive_p"),
    ),
    "sampler_priority": _PRIORITY,
}
_STAGE_OF_PRIORITY = {
    "repetition_penalty": "penalties",
    "typical_p": "typical",
    "tfs": "tail_free",
    "epsilon_cutoff": "epsilon",
    "eta_cutoff": "eta",
}
# KoboldCpp numbers its stages, and runs min-p straight after top-p.
_KOBOLD_STAGES = dict(
    enumerate(["top_k", "top_a", "top_p min_p", "tail_free", "typical", "temperature", "penalties"])
)
_BACK_END_OF = {
    "sampler_priority": WEBUI,
    "temperature_last": WEBUI,
    "samplers": "llama.cpp",
    "sampler_order": KOBOLD,
}


def read_webui(builder: PresetBuilder, engine: str | None) -> Preset:
    """A preset lists only what differs from the defaults of the web UI's transformers loader."""
    dynamic = _dynamic_temperature(builder, "dynamic_temperature", "dynatemp_low", "dynatemp_high")
    _adaptive_p_off_at_zero(builder)
    _read_settings(builder)
    if {"penalties", "dry"} & set(builder.active()):
        builder.imply({"repeat_last_n": 1024}, f"implied by {WEBUI}")
    builder.imply({"temperature": 1.0}, f"implied by {WEBUI}")
    back_end = one_of("engine", engine or WEBUI, [WEBUI, *ENGINES])
    if back_end in (WEBUI, "transformers"):
        _as_webui_runs(builder, dynamic)
        return builder.finish(WEBUI, None)
    builder.settings |= dynamic
    _whole_history_at_zero(builder)
    _skip_other_orders(builder, back_end)
    return builder.finish(WEBUI, back_end)


def read_sillytavern(builder: PresetBuilder, engine: str | None) -> Preset:
    """SillyTavern stores the fields of every back end, and each back end reads its own."""
    dynamic = _dynamic_temperature(builder, "dynatemp", "min_temp", "max_temp")
    if dynamic:
        builder.skip("temp", "dynatemp replaces it")
    builder.settings |= dynamic
    if "logit_bias" in builder.unread:
        builder.set("logit_bias", "logit_bias", _tavern_bias(builder.unread["logit_bias"]))
    builder.skip("max_length", "the size of the context, not a sampling setting")
    for key, usual in _TAVERN_ORDERS.items():
        if isinstance(listed := builder.unread.get(key), list):
            builder.unread[key] = order = list(listed)
            for index, name in enumerate(usual):
                if name not in order:
                    order.insert(index, name)
    if engine != "llama.cpp":
        _adaptive_p_off_at_zero(builder)
    _read_settings(builder)
    back_ends = [WEBUI, KOBOLD, *ENGINES]
    if engine is None:
        need_engine(builder, "SillyTavern preset", back_ends)
    back_end = one_of("engine", engine or WEBUI, back_ends)
    back_end = WEBUI if back_end == "transformers" else back_end
    _skip_other_orders(builder, back_end)
    if back_end == WEBUI:
        _as_webui_runs(builder, {})
    elif back_end == KOBOLD:
        _as_kobold_runs(builder)
    elif back_end == "llama.cpp":
        order_of_llama_cpp(builder)
    if back_end in ENGINES:
        builder.imply_engine(back_end)
    return builder.finish("SillyTavern", back_end if back_end in ENGINES else None)


def _tavern_bias(entries: Any) -> list[tuple[Any, Any]]:
    """An entry's text is `[ids]`, `{verbatim text}`, or a word that follows a space."""
    pairs = []
    try:
        for entry in entries:
            text = entry["text"].strip()
            if text.startswith("[") and text.endswith("]"):
                tokens = parse_json(text, "logit_bias")
            else:
                tokens = [text[1:-1] if text.startswith("{") and text.endswith("}") else f" {text}"]
            pairs += [(token, entry["value"]) for token in tokens if text]
    except (AttributeError, KeyError, TypeError):
        raise WorkbenchError(
            f"logit_bias cannot be {entries!r:.60}. Give each entry a text and a value."
        ) from None
    return pairs


def _adaptive_p_off_at_zero(builder: PresetBuilder) -> None:
    if builder.unread.get("adaptive_target") == 0:
        builder.set("adaptive_target", "adaptive_target", -1, "0 is off in this program")


def _read_settings(builder: PresetBuilder) -> None:
    for key in ("epsilon_cutoff", "eta_cutoff"):
        if isinstance(value := builder.unread.get(key), int | float):
            builder.set(key, key, value / 1e4, f"in units of 1e-4, so {value / 1e4:g}")
    if isinstance(text := builder.unread.get(key := "dry_sequence_breakers"), str):
        builder.set(key, key, parse_json(text if text.startswith("[") else f"[{text}]", key))
    builder.apply(_NAMES)


def _dynamic_temperature(builder: PresetBuilder, switch: str, *ends: str) -> dict[str, Any]:
    """Its lowest and highest temperature, as our centre and range."""
    if not builder.take(switch, "as dynatemp_range"):
        for key in ends:
            builder.skip(key, f"{switch} is off")
        return {}
    low, high = (SETTINGS["temperature"].check(builder.take(k, f"for {switch}", 1)) for k in ends)
    if low > high:
        raise WorkbenchError(f"{ends[0]} is {low}, above {ends[1]} at {high}. Swap them.")
    return {"temperature": (low + high) / 2, "dynatemp_range": (high - low) / 2}


def _whole_history_at_zero(builder: PresetBuilder) -> None:
    if builder.settings.get("repeat_last_n") == 0:
        builder.settings["repeat_last_n"] = -1


def _skip_other_orders(builder: PresetBuilder, back_end: str) -> None:
    for key, owner in _BACK_END_OF.items():
        if owner != back_end:
            builder.skip(key, f"only {owner} reads it")


def _as_webui_runs(builder: PresetBuilder, dynamic: dict[str, Any]) -> None:
    """Stages that the priority leaves out run first. DRY shares the penalties' window."""
    settings = builder.settings
    _whole_history_at_zero(builder)
    builder.skip("dry_penalty_last_n", "the web UI uses the repetition range")
    settings["dry_penalty_last_n"] = settings.get("repeat_last_n", -1)
    if settings.get("mirostat") == 1:
        builder.skip("mirostat_mode", "the web UI has version 2 only")
        del settings["mirostat"]
    priority = builder.take("sampler_priority", "as the order of stages", _PRIORITY)
    names = re.findall(r"\w+", str(priority))
    listed = [_STAGE_OF_PRIORITY.get(name, name) for name in dict.fromkeys(names)]
    temperatures = ["temperature", "dynamic_temperature"]
    if builder.take("temperature_last", "in the order of stages"):
        listed = [name for name in listed if name not in temperatures] + temperatures
    usual = ["logit_bias", *(_STAGE_OF_PRIORITY.get(name, name) for name in _PRIORITY)]
    unlisted = [name for name in usual if name not in listed]
    order: list[str | Stage] = []
    for name in (*unlisted, *listed, "greedy"):
        if name in STAGES:
            order.append(name)
        elif name == "dynamic_temperature" and dynamic:  # It runs as well as the fixed one.
            exponent = settings.get("dynatemp_exponent")
            order.append(STAGES["temperature"](**dynamic, dynatemp_exponent=exponent))
    builder.order = order


def _as_kobold_runs(builder: PresetBuilder) -> None:
    _whole_history_at_zero(builder)
    numbers = builder.take("sampler_order", "as the order of stages", [6, 0, 1, 3, 4, 2, 5])
    if not isinstance(numbers, list) or not all(n in list(_KOBOLD_STAGES) for n in numbers):
        raise WorkbenchError(f"sampler_order is {numbers!r:.60}. List numbers from 0 to 6.")
    listed = [name for n in dict.fromkeys(numbers) for name in _KOBOLD_STAGES[n].split()]
    builder.order = ["logit_bias", "dry", *listed, "xtc", "mirostat"]
