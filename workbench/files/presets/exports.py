"""A sampler in another engine's words, with what the move loses."""

import json
import math
import shlex
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from workbench.atomic import PathLike, write_text
from workbench.display import Shown
from workbench.errors import WorkbenchError, one_of
from workbench.files.presets.commands import FLAG_OF_FIELD
from workbench.files.presets.loading import parse_preset
from workbench.sampling.engines.defaults import in_terms_of
from workbench.sampling.engines.dialects import ENGINES, Engine, window_is_off
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import keywords
from workbench.sampling.stages.catalogue import (
    PENALTIES,
    SETTINGS,
    built_in,
    non_default,
    stages,
    turns_on,
)

Settings = dict[str, Any]
_LLAMA_CPP_ORDER = [n for n in ENGINES["llama.cpp"].stages if n not in ("logit_bias", "mirostat")]
# A window of -1 is everything, off or an error, by engine and version. A number is always itself.
WHOLE_HISTORY = 131_072
OPENAI_FIELDS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class Export(Shown):
    """`text` is the preset, `sampler` what its engine will run, `dropped` what it cannot say."""

    format: str
    text: str
    original: Sampler
    sampler: Sampler
    dropped: dict[str, str]

    def change_on(self, trace: Any) -> np.ndarray:
        """The total variation between the original and the export, at each step of a trace."""
        return trace.distance(self.original, self.sampler)

    def __str__(self) -> str:
        return self.text


def export_preset(
    sampler: Sampler, format: str, path: PathLike | None = None, *, engine: str | None = None
) -> Export:
    """Write `sampler` in one of `FORMATS`, and to `path` if given.

    Whatever the target would turn on by default is turned off in so many words. `engine` is the
    server that an OpenAI-style request will go to, by default vLLM, or a Modelfile's runner.
    """
    if not isinstance(sampler, Sampler):
        raise WorkbenchError(
            f"Cannot export {sampler!r:.60}. Pass a wb.Sampler, such as a preset's .sampler."
        )
    usual, write = FORMATS[one_of("format", format, FORMATS)]
    row = ENGINES[one_of("engine", engine or usual, ENGINES)]
    if format != "openai" and not str(row.name).startswith(usual):
        raise WorkbenchError(f"The {format} format is for {usual}. Leave engine out.")
    # The OpenAI API spells greedy decoding as temperature 0, whichever engine serves it.
    settings, order, dropped = translate(sampler, row, spelling=ENGINES[usual])
    unsaid = {"openai": SETTINGS.keys() - OPENAI_FIELDS, "llama.cpp": {"min_keep"}}.get(format, ())
    for name in [name for name in settings if name in unsaid]:
        if settings.pop(name) != SETTINGS[name].default:
            dropped[name] = f"the {format} format has no field for it"
    if format == "llama.cpp" and settings.pop("logit_bias", None):
        dropped["logit_bias"] = "llama-server ignores --logit-bias, so send it in each request"
    if _in_effect(sampler)[0].get("repeat_last_n") == -1:
        dropped.pop("repeat_last_n", None)
    text = write(settings, order)
    # Read back, so that `sampler` is what the text says. The mlx-lm text is Python.
    moved = (
        Sampler(row.name, **settings)
        if format == "mlx-lm"
        else parse_preset(text, format, row.name).sampler
    )
    dropped |= {k: why for k, why in moved.ignored.items() if k in PENALTIES}
    if runs := _other_order(order, moved):
        dropped["order"] = f"{row.name} runs {' → '.join(runs)}"
    if path is not None:
        write_text(path, text)
    return Export(format, text, sampler, moved, dropped)


def translate(
    sampler: Sampler, row: Engine, spelling: Engine | None = None
) -> tuple[Settings, list[str], dict[str, str]]:
    """The values that make `row` do as `sampler` does, the order of stages, and what `row` lacks.

    The values include "off" for what the engine turns on unasked, and every window that matters.
    """
    wanted, order, dropped = _in_effect(sampler)
    settings = {name: SETTINGS[name].default for name in row.defaults}
    if str(row.name).startswith("ollama"):
        settings["repeat_penalty"] = 1.0  # Its default was 1.1 until August 2026.
    for name, value in in_terms_of(spelling or row, wanted).items():
        if (name, value) == ("repeat_last_n", -1) and name not in row.settings:
            continue
        if row.refusal(name, value) and (name, value) != ("temperature", 0):
            dropped[name] = f"{row.name} does not accept {name}={value!r:.40}"
        elif name == "logit_bias" and any(isinstance(token, str) for token in value):
            dropped[name] = f"{row.name} takes token ids in it, not text"
        elif name in row.settings:
            settings[name] = value
    if not turns_on(settings, "penalties"):
        settings.pop("repeat_last_n", None)
    if settings.get("dry_multiplier"):
        settings.setdefault("dry_penalty_last_n", -1)
    for window in ("repeat_last_n", "dry_penalty_last_n"):
        if settings.get(window) == -1:
            settings[window] = 0 if row.name == "mlx-lm" else WHOLE_HISTORY
    return settings, order, dropped


def llama_cpp_samplers(order: list[str]) -> list[str]:
    """An order of stages as llama.cpp's `samplers`, which has no place for bias or mirostat."""
    named = dict.fromkeys("temperature" if name == "greedy" else name for name in order)
    return [name.replace("typical", "typ_p") for name in named if name in _LLAMA_CPP_ORDER]


def _in_effect(sampler: Sampler) -> tuple[Settings, list[str], dict[str, str]]:
    """The settings that do something, their stages in order, and the stages no engine has."""
    settings: Settings = {}
    order: list[str] = []
    dropped: dict[str, str] = {}
    for stage in sampler.stages:
        values = {k: v for k, v in non_default(stage.values).items() if k not in sampler.ignored}
        if not (built_in(stage) and hasattr(stages, stage.name)):
            dropped[stage.name] = "no engine has this stage"
        elif values and stage.name in order:
            dropped[stage.name] = "only the first stage of this name is kept"
        elif values:
            if stage.name == "penalties":  # From here on, a window of -1 is everything.
                window = values.get("repeat_last_n", -1)
                values["repeat_last_n"] = window or -1
                if window_is_off(window, stage.options):
                    continue
            if stage.options.get("zero_is_off") and values.get("top_p") == 0:
                continue
            settings |= values
            order.append(stage.name)
    return settings, order, dropped


def _other_order(order: list[str], moved: Sampler) -> list[str]:
    """These stages as `moved` runs them, or nothing if that does the same as `order`."""
    settings, theirs, _ = _in_effect(moved)
    runs = [name for name in theirs if name in order]
    swapped = [{a, b} for a, b in combinations(runs, 2) if order.index(a) > order.index(b)]
    harmless = [{"top_k", "min_p"}]  # Each keeps the same tokens, whichever comes first.
    if "dynatemp_range" not in settings:
        harmless.append({"top_k", "temperature"})
    return runs if any(pair not in harmless for pair in swapped) else []


def _modelfile(settings: Settings, order: list[str]) -> str:
    lines = [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(["# Add a FROM line that names your model.", *lines, ""])


def _llama_cpp(settings: Settings, order: list[str]) -> str:
    words = []
    for name, value in settings.items():
        flag = "--" + FLAG_OF_FIELD.get(name, name).replace("_", "-")
        items = [value]
        if name == "dry_sequence_breakers":
            if not all(isinstance(text, str) for text in value):
                raise WorkbenchError("llama.cpp takes DRY's breakers as text, not as token ids.")
            items = [text.replace("\\", "\\\\").replace("\n", "\\n") for text in value] or ["none"]
        words += [word for item in items for word in (flag, str(item))]
    wanted, usual = llama_cpp_samplers(order), llama_cpp_samplers(_LLAMA_CPP_ORDER)
    if wanted != sorted(wanted, key=usual.index) or "adaptive_p" in wanted:
        words += ["--samplers", ";".join(wanted)]
    return shlex.join(words) + "\n"


def _generation_config(settings: Settings, order: list[str]) -> str:
    engine, bias = ENGINES["transformers"], settings.get("logit_bias", {})
    # transformers refuses to save sampling fields beside do_sample=False.
    skipped = engine.shortcut.ignores if engine.shortcut and not settings["do_sample"] else ()
    fields = _native(engine, settings, "logit_bias", *skipped) | {
        "suppress_tokens": [token for token, offset in bias.items() if offset == -math.inf],
        "sequence_bias": [
            [[token], offset] for token, offset in bias.items() if offset > -math.inf
        ],
    }
    return json.dumps({k: v for k, v in fields.items() if v != []}, indent=2) + "\n"


def _mlx_lm(settings: Settings, order: list[str]) -> str:
    processors = {k: v for k, v in settings.items() if k in (*PENALTIES, "logit_bias")}
    for name in processors.keys() & set(PENALTIES):
        kind = name.replace("repeat", "repetition").removesuffix("_penalty")
        processors[f"{kind}_context_size"] = settings["repeat_last_n"]
    row = ENGINES["mlx-lm"]
    sampler = _native(row, settings, *processors, "repeat_last_n")
    processors = dict(sorted(_native(row, processors).items()))
    return (
        "from mlx_lm.sample_utils import make_logits_processors, make_sampler\n\n"
        f"sampler = make_sampler({keywords(sampler)})\n"
        f"logits_processors = make_logits_processors({keywords(processors)})\n"
    )


def _openai(settings: Settings, order: list[str]) -> str:
    if "logit_bias" in settings:
        settings = settings | {"logit_bias": openai_bias(settings["logit_bias"])}
    return json.dumps(settings, indent=2) + "\n"


def openai_bias(bias: dict[int, float]) -> dict[str, float]:
    """A bias within the OpenAI API's range, where -100 is a ban."""
    return {str(token): min(max(offset, -100), 100) for token, offset in bias.items()}


def _native(row: Engine, settings: Settings, *leave_out: str) -> Settings:
    return {row.native_names.get(k, k): v for k, v in settings.items() if k not in leave_out}


# Each format's engine and writer.
FORMATS = {
    "modelfile": ("ollama", _modelfile),
    "llama.cpp": ("llama.cpp", _llama_cpp),
    "generation_config": ("transformers", _generation_config),
    "mlx-lm": ("mlx-lm", _mlx_lm),
    "openai": ("vllm", _openai),
}
