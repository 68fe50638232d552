"""JSON schemas, regexes and choices as llguidance's Lark source, refused if not enforceable."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from workbench.errors import WorkbenchError

# Left to itself llguidance allows only one tokenization of fixed text. With forcing off, the mask
# is exactly the tokens that continue the grammar, and the model spells text as it learned to.
_HEADER = '%llguidance {"no_forcing": true}\n'
# Free whitespace lets a weak model pad until the limit. A schema's "x-guidance" can override this.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_STRICT = {"lenient": False, "coerce_one_of": False}
_EXACT_INTEGERS = 2**53  # llguidance holds a schema's numbers as float64.
_MAX_DEPTH = 100


def schema_text(schema: object) -> str:
    """A schema, given as a mapping or as JSON text, as compact JSON in its own key order."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if parsed is True:
            parsed = {}
        if not isinstance(parsed, Mapping):
            raise ValueError(f"it is a {type(parsed).__name__}")
        text = json.dumps(dict(parsed), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise WorkbenchError(
            f"json_schema must be a JSON object, as a dict or as text, but {error}. "
            'An example is {"type": "integer"}.'
        ) from error
    _refuse_unenforceable(json.loads(text), depth=0)
    return text


def from_schema(text: str, after_thinking: bool) -> str:
    """Source for a schema from `schema_text`."""
    schema = json.loads(text)
    options = schema.get("x-guidance", _LAYOUT)
    if not isinstance(options, dict):
        raise WorkbenchError(f"x-guidance must be an object of options, not {options!r}.")
    schema["x-guidance"] = options | _STRICT
    # Models put a blank line after their thinking, and JSON with one before it is still valid.
    blank_line = r"/\n\n?/? " if after_thinking else ""
    return f"{_HEADER}start: {blank_line}value\nvalue: %json {json.dumps(schema)}"


def from_regex(regex: object) -> str:
    """Source for a pattern that the whole output must match. `\\d` is 0 to 9."""
    from llguidance import regex_to_lark

    if not isinstance(regex, str) or not regex:
        raise WorkbenchError(f"regex must be a non-empty string, not {regex!r}.")
    return f"{_HEADER}start: /{regex_to_lark(_encodable('regex', regex), 'd')}/"


def choice_list(choices: object) -> list[str]:
    """`choices`, if it is a list of non-empty strings."""
    listed = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping)
    options = list(choices) if listed else []  # type: ignore[call-overload]
    if not options or not all(isinstance(option, str) and option for option in options):
        raise WorkbenchError(
            f"choices must be a list of non-empty strings, such as ['yes', 'no'], not {choices!r}."
        )
    return options


def from_choices(choices: list[str]) -> str:
    """Source for exactly one of the strings."""
    literals = (json.dumps(_encodable("choices", choice)) for choice in choices)
    return f"{_HEADER}start: CHOICE\nCHOICE: {' | '.join(literals)}"


def _encodable(what: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(f"{what} holds {text!r}, which is not valid Unicode.") from error
    return text


def _refuse_unenforceable(node: Any, depth: int) -> None:
    """Refuse what llguidance accepts but does not uphold. It refuses other keywords itself."""
    if depth > _MAX_DEPTH:
        raise WorkbenchError(f"json_schema nests deeper than {_MAX_DEPTH} levels. Use $ref.")
    if isinstance(node, int) and abs(node) > _EXACT_INTEGERS:
        raise WorkbenchError(
            f"json_schema holds {node}, and integers beyond 2**53 cannot be enforced exactly. "
            "Use a smaller one, or a string with a pattern."
        )
    if isinstance(node, dict):
        least, required = node.get("minProperties"), node.get("required")
        named = len(required) if isinstance(required, list) else 0
        free_keys = node.get("additionalProperties") is not False or "patternProperties" in node
        if isinstance(least, int) and least > named + 1 and free_keys:
            raise WorkbenchError(
                f"minProperties={least} cannot be enforced, since the model could repeat a key. "
                "Name the properties under 'required'."
            )
        unit = node.get("multipleOf")
        if isinstance(unit, float) and not (unit * 1024).is_integer():
            raise WorkbenchError(
                f"multipleOf={unit} has no exact binary form, so validators would reject some of "
                "its multiples. Count in whole units, or use a string with a pattern."
            )
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        _refuse_unenforceable(child, depth + 1)
