"""JSON, YAML and Modelfiles as flat mappings of fields, before any field is understood."""

import re
from collections.abc import Iterable
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files.text import parse_json, plain_name

# Either kind of quotes may span lines: `ollama show` writes one pair around text that holds none.
_QUOTED = r'(?:\w+[ \t]+)?(?:"""[\s\S]*?"""|"[^"]*")'
_DIRECTIVE = re.compile(rf"[ \t]*(?:#.*|(\w+)[ \t]+({_QUOTED}|.*))?[ \t]*(?:\n|\Z)")
DIRECTIVES = (
    *("from", "parameter", "system", "template", "adapter", "license", "message", "requires"),
    *("renderer", "parser", "draft"),
)


def json_fields(text: str, *, unique: bool = False) -> dict[str, Any]:
    """A JSON object's fields. The last of a repeated key counts; `unique` refuses one."""
    hook = _without_repeats if unique else None
    return _fields(parse_json(text, "It", object_pairs_hook=hook), unique)


def yaml_fields(text: str, *, unique: bool = False) -> dict[str, Any]:
    """A YAML mapping's fields. The last of a repeated key counts; `unique` refuses one."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            if unique:
                _without_repeats((str(key.value), value) for key, value in node.value)
            return super().construct_mapping(node, deep)

    try:
        # Aliases can multiply a small file into a huge value.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise WorkbenchError("It uses a YAML alias (*name). Write the value out.")
        return _fields(yaml.load(text, Loader), unique)
    except WorkbenchError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # A bad date is a ValueError.
        raise WorkbenchError(f"It is not valid YAML: {error}") from None


def _fields(value: Any, unique: bool) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WorkbenchError(f"It holds {value!r:.60}, where names with values were expected.")
    pairs = ((plain_name(key), item) for key, item in value.items())
    return _without_repeats(pairs) if unique else dict(pairs)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise WorkbenchError(f"It has the key {key!r:.60} twice. Keep one, or merge them.")
        fields[key] = value
    return fields


def modelfile_fields(text: str) -> dict[str, Any]:
    """An Ollama Modelfile's parameters and directives. The last of a repeated one counts."""
    fields: dict[str, Any] = {}
    position = 0
    while position < len(text):
        match = _DIRECTIVE.match(text, position)
        word = match and match[1] and match[1].lower()
        if match and word == "parameter" and len(parts := match[2].split(None, 1)) == 2:
            name, value = plain_name(parts[0]), _unquoted(parts[1])
            fields[name] = [*fields.get(name, ()), value] if name == "stop" else value
        elif match and word in DIRECTIVES and word != "parameter" and match[2].count('"""') != 1:
            fields[word] = _unquoted(match[2])
        elif not match or word:
            raise WorkbenchError(
                f"Line {text.count(chr(10), 0, position) + 1} is not a Modelfile directive. "
                'Write `PARAMETER name value`, and close each """.'
            )
        position = match.end()
    return fields


def _unquoted(value: str) -> str:
    quoted = re.fullmatch(r'("""|")([\s\S]*)\1', value.strip())
    return quoted[2] if quoted else value.strip()
