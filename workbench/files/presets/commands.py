"""Engines' command lines, wherever they are kept: a script, a router's INI file or llama-swap's.

This is no shell. It finds the commands that start an engine and reads their own words, and refuses
any word whose value only a shell would know.
"""

import configparser
import re
import shlex
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from workbench.errors import WorkbenchError, one_of
from workbench.files.presets.preset import OPTION_OF_FIELD
from workbench.files.text import fields_of, plain_name, scalar
from workbench.sampling.stages.catalogue import SETTINGS

Command = tuple[str, dict[str, Any]]  # The engine that it starts, and its flags as request fields.

# llama.cpp's flags are its request fields with hyphens, except these.
FLAG_OF_FIELD = {
    "temperature": "temp",
    "typical_p": "typical",
    "dynatemp_exponent": "dynatemp_exp",
    "mirostat_eta": "mirostat_lr",
    "mirostat_tau": "mirostat_ent",
    "dry_sequence_breakers": "dry_sequence_breaker",
    "top_n_sigma": "top_nsigma",
}
_FIELD_OF_FLAG = {
    **{flag: name for name, flag in FLAG_OF_FIELD.items()},
    **dict.fromkeys(("n", "predict"), "n_predict"),
    **dict.fromkeys(("r", "reverse_prompt"), "stop"),
    **dict.fromkeys(("sys", "system_prompt"), "system"),
    **dict.fromkeys(("m", "hf", "hf_repo"), "model"),
    **dict.fromkeys(("sampling_seq", "sampler_seq"), "samplers"),
    "s": "seed",
    "l": "logit_bias",
    "p": "prompt",
    "a": "alias",
    "c": "ctx_size",
    "t": "threads",
    "ngl": "n_gpu_layers",
    "min_tokens_to_keep": "min_keep",
}
_LISTS = ("stop", "logit_bias", "dry_sequence_breakers")  # Given once for each item.
_SHAPE_THE_TEXT = {*SETTINGS, *OPTION_OF_FIELD, "samplers", "system"}
# A variable after one of these is its value. After another flag, it could hold more flags.
_TAKE_A_VALUE = re.compile(
    r"model|alias|prompt|host|port|mmproj|parallel|np|b|ub|ts|ct[kv]|f|\w*threads\w*|cache_type_\w+"
    r"|\w+_(size|layers|file|path|dir|key|split|gpu|moe|model|template|draft)"
)
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r", '\\"': '"', "\\'": "'", "\\\\": "\\"}

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*+"|\\.|\$\([^()]*\)|[^\s;&|<>()'"\\])++"""
_TOKEN = re.compile(
    rf"#[^\n]*|&?\d?[<>]+&?[ \t]*(?:{_WORD})?"  # A comment or a redirection.
    rf"|(?P<word>{_WORD})|(?P<end>[;&|()\n])|(?P<stray>\S)",
    re.DOTALL,
)
_LITERAL = re.compile(r"""\\.|'[^']*'|("(?:\\.|[^"\\])*+")""", re.DOTALL)
_VARIABLE = re.compile(r"\$[\w{(][^\s\"]*|`[^`]+`|%[A-Za-z_]\w*%")
_CALLERS_ARGUMENTS = ("$@", "$*", "${@}", "%*")
_FLAG = re.compile(r"--?[A-Za-z][\w-]*(=[\s\S]*)?")
_PROGRAM = re.compile(
    r"(?:.*[/\\=])?(?:"
    r"(?P<llama>llama-(?:server|cli|completion)|[\w.-]*llamafile|llama\.cpp:[\w.-]+)"
    r"|(?P<mlx>mlx_lm(?:\.(?:server|generate|chat))?)"
    r"|(?P<other>vllm|ollama|sglang|koboldcpp|llama_cpp|mlx_vlm|text-generation-launcher)[\w.]*"
    r")(?:\.exe)?"
)
# What may precede a program: a launcher with its options, a variable's setting, a shell's prompt.
_LAUNCHER = re.compile(
    r"exec|nohup|nice|sudo|env|time|taskset|numactl|caffeinate|then|else|do|\$|-\S+|[\d,-]+|\w+=.*"
)
# These mention an engine without starting it.
_MENTIONS = re.compile(r"@?echo|printf|p?kill|killall|pgrep|grep|which|command|cd|c?make|git|pip3?")


def in_script(text: str, model: str | None) -> Command:
    """The command in a script that starts an engine. Flags alone are llama.cpp's."""
    return _read(*_chosen(_starts(text), model))


def in_router(text: str, model: str | None) -> Command:
    """A section of llama.cpp's INI presets, laid over the section `[*]`."""
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, inline_comment_prefixes=(";", "#")
    )
    try:
        # llama.cpp calls what precedes every section "default", and has no indented continuations.
        parser.read_string("[default]\n" + re.sub(r"(?m)^[ \t]+", "", text))
    except configparser.Error as error:
        raise WorkbenchError(f"It is not a valid INI file: {error}") from None
    parser.remove_option("default", "version")
    sections = {
        name: {_field(key.removeprefix("llama_arg_")): v for key, v in parser.items(name)}
        for name in parser.sections()
        if name != "default" or parser.items(name)
    }
    shared = sections.pop("*", {})
    return "llama.cpp", _fields((shared | _chosen(sections or {"*": {}}, model)).items())


def in_llama_swap(config: dict[str, Any], model: str | None) -> Command:
    """A model of a llama-swap configuration, with its macros filled in."""
    entry = _chosen({str(name): entry for name, entry in config["models"].items()}, model)
    entry = fields_of(entry) if isinstance(entry, dict) else {}
    text = re.sub(r"(?m)^\s*#.*", "", str(entry.get("cmd", "")))
    macros: dict[str, Any] = {}
    for scope in (config, entry):
        macros |= scope["macros"] if isinstance(scope.get("macros"), dict) else {}
    for name, value in reversed(macros.items()):  # A macro may use earlier ones.
        if len(text) + text.count(f"${{{name}}}") * len(str(value)) > 2**20:
            raise WorkbenchError("Its macros make a command of over 1 MiB. Write it out.")
        text = text.replace(f"${{{name}}}", re.sub(r"(?m)^\s*#.*", "", str(value)))
    starts = _starts(text.replace("\\\n", " ").replace("\n", " "))
    if len(starts) != 1:
        raise WorkbenchError("The model's cmd does not start one llama.cpp or mlx-lm server.")
    engine, fields = _read(*_chosen(starts, None))
    return engine, fields | {name: entry[name] for name in ("filters",) if name in entry}


def _chosen(entries: Mapping[str, Any], model: str | None) -> Any:
    """The entry for `model`. Only that one is read, so a fault in another does no harm."""
    if not entries:
        raise WorkbenchError("It has no sampling setting. Check that it is the right file.")
    if model is None and len(entries) > 1:
        raise WorkbenchError(
            f"It sets up {len(entries)} servers or models. Say which: pass model= as one of "
            f"{', '.join(map(repr, entries)):.400}. In a terminal, that is --preset-model."
        )
    return entries[next(iter(entries)) if model is None else one_of("model", model, entries)]


def _starts(text: str) -> dict[str, tuple[str, tuple[str, ...]]]:
    """The engine and the words of each command that starts one, by its alias or model."""
    for name in re.findall(r"(?m)^[^#\n]*\bLLAMA_ARG_(\w+)=", text):
        if _field(name) in _SHAPE_THE_TEXT:
            raise WorkbenchError(
                f"It sets LLAMA_ARG_{name} in the environment. Write it as a flag."
            )
    commands = [
        words
        for words in _split(text)
        if not _MENTIONS.fullmatch(words[0]) and not {"--help", "--version"} & set(words)
    ]
    started = [*filter(None, (_started_by(words) or _by_flags(words) for words in commands))]
    readable = [command for command in started if command[0] in ("llama.cpp", "mlx-lm")]
    distinct = dict.fromkeys((engine, tuple(words)) for engine, words in readable or started[:1])
    found: dict[str, tuple[str, tuple[str, ...]]] = {}
    for number, (engine, words) in enumerate(distinct, 1):
        pairs = {_field(flag): _unquoted(value) for flag, value in pairwise(words)}
        label = pairs.get("alias") or pairs.get("model") or f"command {number}"
        found[f"{label} ({number})" if label in found else label] = engine, words
    return found


def _split(text: str) -> list[list[str]]:
    """Each command's words, still quoted. A line that begins with a flag continues a command."""
    text = re.sub(r"(?im)^[ \t]*(```|@?rem\b|::).*", "", text)  # Markdown fences, batch comments.
    text = re.sub(r"""(?m)(^|[ \t])#[^\n'"]*\\[ \t]*$""", "", text)  # A comment ends with its line.
    text = re.sub(r"[\\^`][ \t]*\n", " ", text)
    text = re.sub(r"(--samplers[ =]+)(\w+(?:;\w+)+)", r"\1'\2'", text)
    commands: list[list[str]] = []
    ended = True
    for token in _TOKEN.finditer(text):
        if token["stray"]:
            raise WorkbenchError(f"Its command line has an unclosed {token[0]}. Check its quotes.")
        if word := token["word"]:
            if ended and not (commands and _FLAG.fullmatch(word)):
                commands.append([])
            commands[-1].append(word)
        ended = bool(token["end"]) or (ended and not word)
    return commands


def _started_by(words: list[str]) -> tuple[str, list[str]] | None:
    """The engine that a command names, and the words after its name."""
    for index, word in enumerate(words):
        program, rest = _PROGRAM.fullmatch(word.strip("'\"")), words[index + 1 :]
        if program is None or words[index - 1 : index] in (["--name"], ["-s"], ["-S"]):
            continue  # A container or a terminal may be named after its server.
        if program["mlx"] == "mlx_lm":
            if rest[:1] not in (["server"], ["generate"], ["chat"]):
                continue
            rest = rest[1:]
        if program["other"] and rest:
            return program["other"], rest
        if rest and (_FLAG.fullmatch(rest[0]) or _variable_in(rest[0])):
            return "mlx-lm" if program["mlx"] else "llama.cpp", rest
    return None


def _by_flags(words: list[str]) -> tuple[str, list[str]] | None:
    """As `_started_by`, for llama.cpp under another name, such as ./main or "$SERVER"."""
    if _FLAG.fullmatch(words[0]):
        return "llama.cpp", words
    flags = {word.partition("=")[0] for word in words if _FLAG.fullmatch(word)}
    samples = any(flag[1] == "-" and _field(flag) in (*SETTINGS, "samplers") for flag in flags)
    if not samples and not ({"-m", "--model"} & flags and any(".gguf" in word for word in words)):
        return None
    program = next((i for i, word in enumerate(words) if not _LAUNCHER.fullmatch(word)), 0)
    return "llama.cpp", words[program + 1 :]


def _read(engine: str, words: tuple[str, ...]) -> Command:
    if engine not in ("llama.cpp", "mlx-lm"):
        raise WorkbenchError(
            f"It runs {engine}, and only llama.cpp's and mlx-lm's command lines are read. "
            "Write its settings as a JSON request, and pass engine=."
        )
    pairs: list[tuple[str, str]] = []
    awaits_value = False
    for word in words:
        if word.strip('"') in _CALLERS_ARGUMENTS:
            continue
        if _FLAG.fullmatch(word.strip("'\"")):
            flag, equals, word = (word if word[0] == "-" else _unquoted(word)).partition("=")
            field = "max_tokens" if (engine, flag) == ("mlx-lm", "-m") else _field(flag)
            pairs.append((field, "true"))
            awaits_value = True
            if not equals:
                continue
        name = pairs[-1][0] if awaits_value else ""
        if variable := _variable_in(word):
            is_one_word = word.startswith('"') and "[@]" not in word
            is_value = name and (is_one_word or _TAKE_A_VALUE.fullmatch(name))
            if not is_value or name in _SHAPE_THE_TEXT:
                raise WorkbenchError(
                    f"Its command depends on {variable:.40}, whose value only a shell can know. "
                    "Write the value in its place."
                )
        if name:
            pairs[-1] = (name, _unquoted(word))
        awaits_value = False
    return engine, _fields(pairs)


def _field(flag: str) -> str:
    name = plain_name(flag.lstrip("-"))
    return _FIELD_OF_FLAG.get(name, name)


def _variable_in(word: str) -> str | None:
    """The first part of a word that a shell would replace."""
    live = _LITERAL.sub(lambda part: re.sub(r"\\.", "", part[1] or " "), word)
    return found[0] if (found := _VARIABLE.search(live)) else None


def _unquoted(word: str) -> str:
    if word.startswith('"'):  # shlex leaves these escapes in.
        word = re.sub(r"\\([$`])", r"\1", word)
    return " ".join(shlex.split(word.removeprefix("$") if word.startswith("$'") else word))


def _fields(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Flags as request fields. The last of a repeated one counts, unless they make a list."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        text = re.sub(r"\\.", lambda escape: _ESCAPES.get(escape[0], escape[0]), value)
        fields[name] = [*fields.get(name, ()), text] if name in _LISTS else text
    if fields.get("dry_sequence_breakers") == ["none"]:
        fields["dry_sequence_breakers"] = []
    if "logit_bias" in fields:  # Written as 15043+1 or 15043-inf.
        biases = (re.split(r"(?=[+-])", entry, maxsplit=1) for entry in fields["logit_bias"])
        fields["logit_bias"] = [[scalar(part) for part in bias] for bias in biases]
    return fields
