"""The one error type, and the argument checks that every folder shares."""

import difflib
import sys
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral


class WorkbenchError(ValueError):
    """Bad input. The message names the value, the cause and the remedy."""


def notice(message: str) -> None:
    """Tell the user, in one line, of something that is no error."""
    print(f"workbench: {message}", file=sys.stderr, flush=True)


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or lists them all when none is close."""
    names = list(choices)
    close = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(names)}."


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    """`value`, if it is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise WorkbenchError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")
    return value


def truth(what: str, value: object) -> bool:
    """`value` as a bool, if it equals one, as NumPy's do."""
    if not isinstance(value, Hashable) or value not in (True, False):
        raise WorkbenchError(f"{what} must be True or False, not {value!r}.")
    return bool(value)


def whole_number(what: str, value: object, minimum: int = 0, maximum: int | None = None) -> int:
    """`value` as an int, if it is an integer within the inclusive bounds."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise WorkbenchError(f"{what} must be a whole number {bounds}, not {value!r}.")


def byte_count(what: str, value: object) -> int:
    """A memory budget as an int. It may be written as a float, such as 2e9."""
    is_whole_float = isinstance(value, float) and value.is_integer()
    return whole_number(what, int(value) if is_whole_float else value)  # type: ignore[call-overload]


def whole_text(what: str, text: str) -> str:
    """`text`, unless it holds a lone surrogate, which UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WorkbenchError(
            f"{what} is not valid Unicode: {text[error.start]!r} at {error.start} is half a "
            "character. Remove it, or read the text as UTF-8."
        ) from None
    return text
