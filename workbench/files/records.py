"""A file of records in any container: CSV, JSON, JSON Lines or Parquet, gzipped or not."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError
from workbench.files.text import MAX_BYTES, fields_of, parse_json, plain_name, read_bytes, read_text

FileRecord = tuple[str, Any]  # Its place in the file, for errors, and its value.
HeaderTest = Callable[[list[str]], object]

TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".jsonl", ".ndjson", ".parquet")
_SEPARATORS = ",;\t|"
_TITLE_LINES = 20


def suffix_of(path: PathLike) -> str:
    """The suffix that gives a file's format: `.csv` for `A.CSV.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_records(path: PathLike, is_header: HeaderTest) -> list[FileRecord]:
    """The rows of a table, the items of a JSON list or the lines of JSON Lines.

    `is_header` says whether a line's cells name a column that the caller wants.
    """
    suffix = suffix_of(path)
    if suffix in TABLE_SUFFIXES:
        return list(_table_rows(read_text(path), path, is_header))
    if suffix == ".parquet":
        return items_of(_parquet_rows(path), path, "row")
    return _json_records(read_text(path), path)


def items_of(values: list[Any], path: PathLike, word: str = "item") -> list[FileRecord]:
    """The records in one of a file's lists."""
    return [(f"{path}, {word} {number}", _plain(value)) for number, value in enumerate(values, 1)]


def unpacked(value: Any, place: str) -> Any:
    """The list that a field holds as JSON text, as tables do; else the value as it is."""
    is_list = isinstance(value, str) and re.match(r"""\[\s*[-\d{"'\]]""", value)
    return parse_json(value, place) if is_list else value


def _json_records(text: str, path: PathLike) -> list[FileRecord]:
    # Not splitlines(): JSON strings may hold U+2028 and its kin unescaped.
    lines = {f"{path}, line {n}": x for n, x in enumerate(text.split("\n"), 1) if x.strip()}
    records: list[FileRecord] = []
    try:
        for place, line in lines.items() if len(lines) > 1 else ():
            records.append((place, _plain(parse_json(line, place))))
    except WorkbenchError:
        if records:  # The first line was a whole value, so this is JSON Lines.
            raise
    if records:
        return records
    whole = parse_json(text, path)
    return items_of(whole, path) if isinstance(whole, list) else [(str(path), _plain(whole))]


def _plain(value: Any) -> Any:
    """A mapping under plain names. A line of an API batch gains the fields of its request."""
    if not isinstance(value, dict):
        return value
    fields = fields_of(value)
    for name in ("body", "params", "request"):
        if isinstance(fields.get(name), dict):
            fields = fields_of(fields[name]) | fields
    return fields


def _parquet_rows(path: PathLike) -> list[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path)))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_BYTES:
            raise WorkbenchError(f"{path} unpacks to more than {MAX_BYTES:,} bytes. Split it.")
        return file.read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise WorkbenchError(f"{path} is not valid Parquet: {error}") from None


def _table_rows(text: str, path: PathLike, is_header: HeaderTest) -> Iterator[FileRecord]:
    separator, titles = _find_header(text, path, is_header)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    body = io.StringIO(text.split("\n", titles)[-1])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        header = _names(header_cells := next(reader))
        if twice := [name for name in header if header.count(name) > 1 and is_header([name])]:
            raise WorkbenchError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        for cells in reader:
            place = f"{path}, line {titles + reader.line_num}"
            # Skip empty rows, the end of a Markdown code block, and a repeated header.
            if "".join(cells).strip() in ("", "```") or cells == header_cells:
                continue
            if "".join(cells[len(header) :]).strip():
                raise WorkbenchError(
                    f"{place} has more cells than the header. Put text that holds "
                    f"{separator!r} in double quotes."
                )
            padded = zip(header, cells + [""] * len(header), strict=False)
            yield place, {name: cell.strip() for name, cell in padded if name}
    except csv.Error as error:
        raise WorkbenchError(
            f"{path}, line {titles + reader.line_num}: {error}. Check its double quotes."
        ) from None


def _names(cells: list[str]) -> list[str]:
    """A row's cells as column names, up to the last that is filled."""
    names = [plain_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(text: str, path: PathLike, is_header: HeaderTest) -> tuple[str, int]:
    """The separator, and the number of title lines above the header.

    The header is the first line that names a wanted column and is not part of a table that began
    above it. A title may name one too ("Prompts"), so a header of several columns comes first.
    """
    lines: list[tuple[int, str]] = []  # Those that begin outside a quoted cell.
    quotes = 0
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        if quotes % 2 == 0:
            lines.append((number, "" if line.startswith(("```", "# ")) else line[:10_000]))
        quotes += line.count('"')
    ranked = []
    for separator in "\t" * (suffix_of(path) == ".tsv") + _SEPARATORS:
        parsed = (csv.reader([x], delimiter=separator, skipinitialspace=True) for _, x in lines)
        rows = [_names(next(reader)) for reader in parsed]
        for index, names in enumerate(rows):
            found = is_header(names) and not _is_data(rows, index)
            # With no header, the widest line at the top is what an error should list.
            rank = (0, len(names) == 1) if found else (1, -len(names))
            ranked.append((rank, lines[index][0], separator))
    _, number, separator = min(ranked, key=lambda entry: entry[:2])
    return separator, number


def _is_data(rows: list[list[str]], index: int) -> bool:
    """Whether a row continues a table, as opposed to starting one below a title."""
    if index == 0:
        return False
    row, above = rows[index], rows[index - 1]
    if len(row) == 1:
        return index > 1 and bool(above and rows[index - 2])
    if not any(len(below) > 1 for below in rows[index + 1 :]):
        return True
    # A title may hold a separator too, but seldom reads as a row of names.
    row_is_names, above_is_names = (all(n.isidentifier() for n in r if n) for r in (row, above))
    return len(above) >= len(row) and (above_is_names or not row_is_names)
