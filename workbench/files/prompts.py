"""Prompt sets: text lines, or records that hold text, token ids or a conversation."""

from collections.abc import Iterable
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, suggestion
from workbench.files.chats import CHAT_FIELDS, Chat, chat_in, chat_of, is_message, without_reply
from workbench.files.records import (
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    FileRecord,
    items_of,
    read_records,
    suffix_of,
    unpacked,
)
from workbench.files.text import fields_of, plain_name, read_text, scalar

LoadedPrompt = str | Chat | list[int]

# A column of an earlier group is the prompt, whatever else is there.
_PROMPT_NAMES = (
    ("prompt", "prompts"),
    (*CHAT_FIELDS, "turns", "question", "questions", "instruction", "query", "text", "input"),
    ("problem", "content"),
)
_LIST_FIELDS = (*CHAT_FIELDS, "turns")  # Their list is one prompt.
_INSTRUCTION_INPUTS = ("input", "context")


class TextWithColumns(str):
    """A prompt that carries `columns` of its record into a sweep, through any slice or shuffle."""

    columns: dict[str, Any]


class ListWithColumns(list[Any]):
    """The same for messages and token ids."""

    columns: dict[str, Any]


def load_prompts(
    path: PathLike,
    column: str | None = None,
    *,
    expected: str | None = None,
    keep: str | Iterable[str] = (),
) -> list[LoadedPrompt]:
    """The prompts in a file, in order: strings, or message lists for conversations.

    The suffix gives the format: .csv and .tsv need a header, .json, .jsonl and .parquet hold
    strings or records, and anything else has a prompt on each line. Any may end in .gz. `column`
    names the column or field, where the file does not make it plain. An instruction is joined to
    its input, a `system` column comes first, and a conversation loses its closing assistant turn.

    `expected` names the column of right answers, and `keep` others to group a sweep's results by.
    Each prompt then has them in its `.columns`.
    """
    records = _records(path, column)
    if not records:
        raise WorkbenchError(f"{path} holds no prompts. Check that it is the right file.")
    name = _prompt_column(records, path, column)
    wanted = {each: plain_name(each) for each in ([keep] if isinstance(keep, str) else keep)}
    wanted |= {} if expected is None else {"expected": plain_name(expected)}
    present = {each: None for _, record in records if isinstance(record, dict) for each in record}
    if missing := [each for each in wanted.values() if each not in present]:
        hint = suggestion(missing[0], present) if present else "It has only prompts."
        raise WorkbenchError(f"{path} has no column {missing[0]!r}. {hint}")
    prompts, is_table = [], suffix_of(path) in TABLE_SUFFIXES
    for place, record in records:
        fields = record if isinstance(record, dict) else {}
        prompt = _prompt(_value(fields, name, place, column) if fields else record, place)
        own = {shown: fields.get(each) for shown, each in wanted.items()}
        prompts.append(_with_columns(prompt, own, place, is_table) if wanted else prompt)
    return prompts


def _with_columns(
    prompt: LoadedPrompt, own: dict[str, Any], place: str, is_table: bool
) -> LoadedPrompt:
    if "expected" in own and (own["expected"] is None or not str(own["expected"]).strip()):
        raise WorkbenchError(f"{place} has no right answer. Fill it in or remove it.")
    carrier = TextWithColumns(prompt) if isinstance(prompt, str) else ListWithColumns(prompt)
    carrier.columns = {n: scalar(v) if is_table and n != "expected" else v for n, v in own.items()}
    return carrier


def _records(path: PathLike, column: str | None) -> list[FileRecord]:
    """A record for each prompt: a mapping under plain names, or the prompt itself."""
    if suffix_of(path) not in RECORD_SUFFIXES:
        lines = read_text(path).split("\n")
        if column is not None:
            raise WorkbenchError(f"{path} is read as lines, which have no column. Name it .csv.")
        return [(str(path), line.strip()) for line in lines if line.strip()]
    records = read_records(path, lambda names: _named(names, column))
    if column is None and records and all(is_message(value) for _, value in records):
        return [(str(path), [value for _, value in records])]
    if len(records) == 1 and isinstance(fields := records[0][1], dict):
        # A set wrapped in an object: {"prompts": [...]} or {"data": [{...}]}.
        named = _named(fields, column)
        lists = [name for name in named or fields if isinstance(fields[name], list)]
        if len(lists) == 1 >= len(named) and lists[0] not in (*_LIST_FIELDS, "prompt"):
            records = items_of(fields[lists[0]], path)
    return [(place, each) for place, record in records for each in _instances(record)]


def _instances(record: Any) -> list[Any]:
    """Self-Instruct gives one instruction several inputs, each of which makes a prompt."""
    instances = record.get("instances") if isinstance(record, dict) else None
    if instances and isinstance(instances, list) and all(isinstance(i, dict) for i in instances):
        return [record | fields_of(instance) for instance in instances]
    return [record]


def _named(names: Iterable[str], column: str | None) -> list[str]:
    """Those of `names` that could hold the prompts."""
    present = list(names)
    if column is None and "instruction" in present:
        present = [name for name in present if name not in _INSTRUCTION_INPUTS]
    groups = _PROMPT_NAMES if column is None else [(plain_name(column),)]
    matches = ([name for name in present if name in group] for group in groups)
    return next(filter(None, matches), [])


def _prompt_column(records: list[FileRecord], path: PathLike, column: str | None) -> str:
    mappings = [record for _, record in records if isinstance(record, dict)]
    # A field that is blank throughout is no rival.
    names = list({name: None for fields in mappings for name in fields if fields[name]})
    found = _named(names, column)
    if len(found) == 1 or not mappings:
        return "".join(found)
    if column is not None:
        raise WorkbenchError(f"{path} has no column {column!r}. {suggestion(column, names)}")
    raise WorkbenchError(
        f"{path} does not say which column holds the prompts: {', '.join(found or names):.200}. "
        "Pass column= with its name, under a header row that names each column once."
    )


def _value(fields: dict[str, Any], name: str, place: str, column: str | None) -> Any:
    """What a record's column says, with the fields that belong to it."""
    value = unpacked(fields.get(name), place) if name in _LIST_FIELDS else fields.get(name)
    if column is None and fields.get("tools") not in (None, "", "[]", []):
        raise WorkbenchError(
            f"{place} has tools, which a prompt cannot carry. Pass column={name!r} to read the "
            "prompts alone, and give tools= when you generate."
        )
    if name == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # Later turns follow replies that the file does not have.
    if name in CHAT_FIELDS and isinstance(value, list):
        return chat_in(fields, name, place)
    if name == "instruction" and column is None and value and isinstance(value, str):
        inputs = (fields.get(other) for other in _INSTRUCTION_INPUTS)
        value = "\n\n".join([value, *(str(x) for x in inputs if x is not None and str(x).strip())])
    if column is None and isinstance(value, str) and value.strip() and fields.get("system"):
        return chat_in(fields | {name: [{"role": "user", "content": value}]}, name, place)
    return value


def _prompt(value: object, place: str) -> LoadedPrompt:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value:
        if all(type(item) is int for item in value):
            return value
        if chat := without_reply(chat_of(value, place)):
            return chat
    raise WorkbenchError(f"{place} has no prompt (found {value!r:.60}). Fill it in or remove it.")
