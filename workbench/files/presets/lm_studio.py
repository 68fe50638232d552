"""LM Studio's presets, in the layouts of version 0.2 and of 0.3 and later."""

import re
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files.presets.preset import Preset, PresetBuilder
from workbench.files.text import fields_of
from workbench.sampling.stages.catalogue import SETTINGS

SECTIONS = ("operation", "inference_params")
# From the configuration schema in its SDK, lmstudio-js.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.1}
_OUR_NAMES = {
    "temp": "temperature",
    "antiprompt": "stop",
    "pre_prompt": "system",
    "system_prompt": "system",
    "max_predicted_tokens": "max_tokens",
    "top_k_sampling": "top_k",
    "top_p_sampling": "top_p",
    "min_p_sampling": "min_p",
    "locally_typical_sampling": "typical_p",
    "tail_free_sampling": "tfs_z",
}
_MIROSTAT = {"version": "mirostat", "learningRate": "mirostat_eta", "targetEntropy": "mirostat_tau"}


def lm_studio_fields(file: dict[str, Any]) -> dict[str, Any]:
    """A preset's prediction settings, under our names. An unticked box turns its setting off."""
    try:
        if "operation" in file:
            entries = map(fields_of, fields_of(file["operation"])["fields"])
            stated = {_snake_case(entry["key"].split(".")[-1]): entry["value"] for entry in entries}
        else:
            stated = fields_of(file["inference_params"])
        fields = {_MIROSTAT[key]: v for key, v in stated.pop("mirostat_sampling", {}).items()}
    except (AttributeError, KeyError, TypeError):
        raise WorkbenchError("It is not laid out as LM Studio saves. Export it again.") from None
    for key, value in stated.items():
        name = _OUR_NAMES.get(key, key)
        if isinstance(value, dict) and "checked" in value:
            off = SETTINGS[name].default if name in SETTINGS else None
            value = value.get("value") if value["checked"] else off
        fields[name] = None if value == {"type": "none"} else value
    return fields


def read_lm_studio(builder: PresetBuilder, engine: str | None) -> Preset:
    """LM Studio runs a GGUF model on llama.cpp, with defaults of its own."""
    builder.apply()
    builder.imply(_DEFAULTS, "implied by LM Studio")
    return builder.finish("LM Studio", engine or "llama.cpp")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
