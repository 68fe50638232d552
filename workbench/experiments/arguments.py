"""Arguments that take one value or several."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import mlx.core as mx

from workbench.errors import WorkbenchError
from workbench.traces.trace import Trace

MAX_VALUES = 2_000_000


def several(what: str, given: Any) -> list[Any]:
    """A non-empty list, from a collection or one value. A string, mapping or trace is one value."""
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Trace)
    if not (items := list(islice(given, MAX_VALUES + 1)) if many else [given]):
        raise WorkbenchError(f"{what} is empty, so there is nothing to run. Give at least one.")
    if len(items) > MAX_VALUES:
        raise WorkbenchError(f"{what} is past the limit of {MAX_VALUES:,} values. Use fewer.")
    return items


def several_texts(what: str, given: Any) -> list[Any]:
    """`several` for prompts and texts, where a list of messages or of token ids is one value."""
    if isinstance(given, os.PathLike) or (hasattr(given, "columns") and hasattr(given, "shape")):
        raise WorkbenchError(
            f"{what} is a {type(given).__name__}. Pass one column of a table, or read a file with "
            "wb.load_prompts. A sweep also takes a table's .to_dict('records')."
        )
    items = several(what, given.tolist() if isinstance(given, mx.array) else given)
    is_message = isinstance(items[0], Mapping) and "prompt" not in items[0]
    if is_message or isinstance(items[0], Integral):
        return [given if isinstance(given, list) else items]  # A loaded list carries its columns.
    return items
