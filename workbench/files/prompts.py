"""Prompt sets: text lines, CSV, JSON lists, JSON Lines, chat messages and ShareGPT."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, suggestion
from workbench.files.chats import CHAT_FIELDS, Chat, chat_of, is_message, without_reply
from workbench.files.text import fields_of, parse_json, parse_records, plain_name, read_text

Prompt = str | Chat | list[int]

# A column of the first group is the prompt whatever else is there.
_PROMPT_NAMES = (
    ("prompt", "prompts"),
    (*CHAT_FIELDS, "turns", "question", "questions", "instruction", "query", "text", "input"),
)
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20


def load_prompts(path: PathLike, column: str | None = None) -> list[Prompt]:
    """The prompts in a file, in order: strings, or message lists for conversations.

    The suffix gives the format: .csv and .tsv need a header, .json and .jsonl hold strings or
    records, and anything else has a prompt on each line. `column` names the column or field,
    where the file does not make it plain. A conversation loses its closing assistant turn.
    """
    text = read_text(path)
    suffix = Path(path).suffix.lower()
    if suffix in (".csv", ".tsv"):
        prompts = _from_table(text, path, column)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        prompts = _from_records(parse_records(text, path), path, column)
    elif column is not None:
        raise WorkbenchError(f"{path} is read as text lines, which have no column. Name it .csv.")
    else:
        prompts = [line.strip() for line in text.split("\n") if line.strip()]
    if not prompts:
        raise WorkbenchError(f"{path} holds no prompts. Check that it is the right file.")
    return prompts


def _named(names: Iterable[str], column: str | None) -> list[str]:
    """Those of `names` that could hold the prompts."""
    present = list(names)
    groups = _PROMPT_NAMES if column is None else [(plain_name(column),)]
    matches = ([name for name in present if name in group] for group in groups)
    return next(filter(None, matches), [])


def _choose(names: list[str], path: PathLike, column: str | None) -> str:
    found = _named(names, column)
    if len(found) == 1:
        return found[0]
    if column is not None and not found:
        raise WorkbenchError(f"{path} has no column {column!r}. {suggestion(column, names)}")
    raise WorkbenchError(
        f"{path} does not say which column holds the prompts: {', '.join(found or names):.200}. "
        "Pass column= with its name, under a header row that names each column once."
    )


def _from_table(text: str, path: PathLike, column: str | None) -> list[Prompt]:
    separator, header_line = _find_header(text, path, column)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = text.split("\n", header_line)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    prompts: list[Prompt] = []
    try:
        header = [plain_name(cell) for cell in next(reader)]
        index = header.index(_choose([name for name in header if name], path, column))
        width = max(place for place, name in enumerate(header) if name) + 1
        for row in reader:
            place = f"{path}, line {header_line + reader.line_num}"
            if not "".join(row).strip() or [plain_name(cell) for cell in row] == header:
                continue
            if "".join(row[width:]).strip():
                raise WorkbenchError(
                    f"{place} has more cells than the header. Put text that holds "
                    f"{separator!r} in double quotes."
                )
            cell = row[index].strip() if index < len(row) else ""
            if header[index] in (*CHAT_FIELDS, "turns") and cell.startswith("["):
                prompts += _from_records([(place, {header[index]: parse_json(cell, place)})], path)
            elif cell != "```":  # The end of a table that was copied from Markdown.
                prompts.append(_prompt(cell, place))
    except csv.Error as error:
        raise WorkbenchError(
            f"{path}, line {header_line + reader.line_num}: {error}. Check its double quotes."
        ) from None
    return prompts


def _find_header(text: str, path: PathLike, column: str | None) -> tuple[str, int]:
    """The separator and index of the first line that names a prompt column.

    A title may name one too ("Prompts"), so a wider header close below it wins.
    """
    lines = text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]
    own_first = "\t" * (Path(path).suffix.lower() == ".tsv") + _SEPARATORS
    splits = [
        (number, separator, [plain_name(cell) for cell in cells if cell.strip()])
        for number, line in enumerate(lines)
        for separator in own_first
        for cells in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]
    headers = [split for split in splits if _named(split[2], column)]
    wide = [split for split in headers if len(split[2]) > 1]
    # With no header, the widest reading of the top is what the error should list.
    number, separator, _ = (wide or headers or [max(splits, key=lambda split: len(split[2]))])[0]
    return separator, number


def _from_records(
    records: list[tuple[str, Any]], path: PathLike, column: str | None = None
) -> list[Prompt]:
    if column is None and records and all(is_message(value) for _, value in records):
        return [_prompt([value for _, value in records], str(path))]
    if len(records) == 1 and isinstance(records[0][1], dict):
        # A set wrapped in an object: {"prompts": [...]} or {"data": [{...}]}.
        fields = fields_of(records[0][1])
        named = _named(fields, column)
        lists = [name for name in named or fields if isinstance(fields[name], list)]
        if len(lists) == 1 >= len(named) and lists[0] not in (*CHAT_FIELDS, "turns", "prompt"):
            items = enumerate(fields[lists[0]], 1)
            records = [(f"{path}, item {number}", item) for number, item in items]
    rows = [(place, fields_of(v) if isinstance(v, dict) else v) for place, v in records]
    # A field that is blank throughout, like the `input` of many instruction sets, is no rival.
    names = {n: None for _, row in rows if isinstance(row, dict) for n in row if row[n]}
    name = _choose(list(names), path, column) if names else ""
    prompts = []
    for place, row in rows:
        value = row.get(name) if isinstance(row, dict) else row
        if name == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
            value = value[0]  # Later turns follow replies that the file does not have.
        if name in CHAT_FIELDS and isinstance(row, dict) and row.get("system"):
            value = [{"role": "system", "content": row["system"]}, *chat_of(value, place)]
        prompts.append(_prompt(value, place))
    return prompts


def _prompt(value: object, place: str) -> Prompt:
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value:
        if all(type(item) is int for item in value):
            return value
        if chat := without_reply(chat_of(value, place)):
            return chat
    raise WorkbenchError(f"{place} has no prompt (found {value!r:.60}). Fill it in or remove it.")
