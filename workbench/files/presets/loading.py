"""Opening a preset: telling which program wrote it, and handing it to that reader."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError
from workbench.files.presets import commands, engine_formats, front_ends, lm_studio, syntax
from workbench.files.presets.preset import Preset, PresetBuilder
from workbench.files.text import decode, fields_of, read_text, scalar
from workbench.sampling.stages.catalogue import SETTINGS

Reader = Callable[[PresetBuilder, str | None], Preset]

MAX_BYTES = 2**24
_TEXT_FIELDS = ("stop", "stop_strings", "system", "prompt")
_REQUEST_FIELDS = ("messages", "prompt")
_RESPONSE_FIELDS = (
    *("usage", "done", "response", "generated_text"),
    *("generation_settings", "completion_probabilities", "tokens_predicted"),
)
# JSON belongs to the first program of which it has a field.
_SIGNATURE_FIELDS: list[tuple[Reader, str]] = [
    (front_ends.read_sillytavern, r"temp|rep_pen|sampler_order|freq_pen|genamt"),
    (front_ends.read_webui, r"sampler_priority|temperature_last|repetition_penalty_range"),
    (
        engine_formats.read_generation_config,
        r"do_sample|transformers_version|\w+_token_id|max_new_tokens",
    ),
    (
        engine_formats.read_llama_cpp,
        r"n_predict|n_probs|samplers|cache_prompt|min_keep|mirostat\w*|dry_\w+|dynatemp_range"
        r"|repeat_penalty|repeat_last_n|top_n_sigma|adaptive_target",
    ),
]
_COMMAND_READERS = {
    "llama.cpp": engine_formats.read_llama_cpp,
    "mlx-lm": engine_formats.read_mlx_lm,
}


def load_preset(path: PathLike, engine: str | None = None, *, model: str | None = None) -> Preset:
    """Read a preset with the order, implied defaults and units of the program that wrote it.

    It may be generation_config.json, an Ollama Modelfile, a request to a server, a llama.cpp or
    mlx-lm command or script, a llama.cpp router's or llama-swap's configuration, or a preset of
    LM Studio, text-generation-webui or SillyTavern. `engine` says where it runs: needed where the
    file does not say, and otherwise a move. `model` chooses in a file that sets up several.
    """
    return parse_preset(read_text(path, MAX_BYTES), Path(path).name, engine, model)


def preset_from_bytes(
    data: bytes, name: str, engine: str | None = None, model: str | None = None
) -> Preset:
    """As `load_preset`, with all of its checks, from an uploaded file's content and name."""
    return parse_preset(decode(data, name, MAX_BYTES), name, engine, model)


def parse_preset(
    text: str, name: str = "preset", engine: str | None = None, model: str | None = None
) -> Preset:
    """As `load_preset`, from the file's decoded text and its name."""
    try:
        _refuse_response(text)
        reader, fields, surely_preset = _recognise(text, name.lower().removesuffix(".gz"), model)
        typed = {k: v if k in _TEXT_FIELDS else scalar(v) for k, v in fields.items()}
        preset = reader(PresetBuilder(name, typed), engine)
        known = surely_preset or fields.keys() & {*_REQUEST_FIELDS, *SETTINGS}
        if not known and all(field.status != "applied" for field in preset.fields):
            raise WorkbenchError("It has no sampling setting. Check that it is the right file.")
    except WorkbenchError as error:
        raise WorkbenchError(f"{name}: {error}") from None
    return preset


def _refuse_response(text: str) -> None:
    """A response echoes enough of its request to pass for one. It may be a saved stream."""
    first = None
    with suppress(ValueError, RecursionError):
        start = re.sub(r"\A\s*\[?\s*(event:.*\s*)?(data:\s*)?", "", text)
        first, _ = json.JSONDecoder().raw_decode(start)
    if isinstance(first, dict) and (
        first.keys() & _RESPONSE_FIELDS
        or ("content" in first and isinstance(first.get("stop"), bool))
        or str(first.get("choices")).startswith(("[{", "[]"))
    ):
        raise WorkbenchError(
            "It is a server's response, not a request or a preset. Open it with wb.load_trace."
        )


def _syntax_of(text: str, name: str) -> str:
    body = re.sub(r"(?m)^[ \t]*[#;].*", "", text).strip()
    if name.endswith((".yaml", ".yml")):
        return "yaml"
    if name.endswith(".json") or body.startswith("{"):
        return "json"
    # A systemd unit has sections too, but holds a command.
    if name.endswith(".ini") or (re.match(r"\[\S+\]\s*\n|[\w-]+ += ", body) and " --" not in body):
        return "ini"
    if "modelfile" in name or re.match(rf"(?i)({'|'.join(syntax.DIRECTIVES)})\s", body):
        return "modelfile"
    return "yaml" if re.match(r"\w+:\s", body) else "script"


def _recognise(text: str, name: str, model: str | None) -> tuple[Reader, dict[str, Any], bool]:
    """The file's reader and fields, and whether it is a preset even if it sets nothing."""
    kind = _syntax_of(text, name)
    fields = syntax.yaml_fields(text) if kind == "yaml" else {}
    if kind == "script":
        program, fields = commands.in_script(text, model)
    elif kind == "ini":
        program, fields = commands.in_router(text, model)
    elif isinstance(fields.get("models"), dict):
        program, fields = commands.in_llama_swap(fields, model)
    elif model is not None:
        raise WorkbenchError("It holds one preset, for any model. Leave model= out.")
    elif kind == "yaml":
        return front_ends.read_webui, fields, False
    elif kind == "modelfile":
        return engine_formats.read_ollama, syntax.modelfile_fields(text), True
    else:
        return _recognise_json(syntax.json_fields(text), name)
    return _COMMAND_READERS[program], fields, "model" in fields


def _recognise_json(fields: dict[str, Any], name: str) -> tuple[Reader, dict[str, Any], bool]:
    if "generation_config" in name:
        return engine_formats.read_generation_config, fields, True
    if any(isinstance(fields.get(section), dict) for section in lm_studio.SECTIONS):
        return lm_studio.read_lm_studio, lm_studio.lm_studio_fields(fields), True
    for nested in ("options", "extra_body"):
        if isinstance(fields.get(nested), dict):
            fields |= fields_of(fields.pop(nested))
            if nested == "options":
                return engine_formats.read_ollama, fields, True
    is_request = fields.keys() & _REQUEST_FIELDS
    for reader, pattern in _SIGNATURE_FIELDS:
        is_config = reader is engine_formats.read_generation_config
        if not (is_request and is_config) and any(re.fullmatch(pattern, key) for key in fields):
            return reader, fields, is_config
    return engine_formats.read_openai, fields, False
