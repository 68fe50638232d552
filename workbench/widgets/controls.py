"""Buttons and inputs as HTML, for a `Pane`.

Each carries a call, such as `("fold", "top_k")`, which runs its owner's `do_fold("top_k")`.
An input adds its value as the last argument. Controls hold no state: the card draws them from
what is in force, and only a user's own act sends anything back.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from workbench.views.theme import Html, muted, printable, tag

PaneCall = tuple[Any, ...]
PRIMARY = "wb-button wb-primary"
MAX_UPLOAD = 4_000_000  # Bytes. Jupyter drops the connection at a message of 10 MiB.


def calling(call: PaneCall, help: str, enabled: bool = True) -> dict[str, Any]:
    """The attributes that make any button a control. A disabled one keeps the keyboard's focus."""
    disabled = None if enabled else "true"
    return {"data_call": json.dumps(call), "title": help, "aria_disabled": disabled}


def button(
    label: object, help: str, call: PaneCall, cls: str = "wb-button", enabled: bool = True
) -> Html:
    """A button. `cls` may also be `PRIMARY`, `wb-link`, `wb-tool` or `wb-plain`."""
    return tag("button", label, cls=cls, **calling(call, help, enabled))


def toolbar(*controls: object) -> Html:
    """Controls in a line, which wraps."""
    return tag("div", *controls, cls="wb-controls")


def labelled(label: str, control: Html, cls: str = "") -> Html:
    """A control after its name."""
    return tag("label", muted(label), control, cls=f"wb-labelled {cls}".strip())


def text_box(
    name: str,
    help: str,
    call: PaneCall,
    value: object,
    *,
    live: bool = True,
    lines: bool = False,
    enter: PaneCall | None = None,
    enabled: bool = True,
    hint: str | None = None,
) -> Html:
    """A box that sends each keystroke if `live`, and otherwise the finished text.

    Enter makes the call `enter`. In a box of several `lines`, Shift+Enter then starts a line.
    """
    attributes: dict[str, Any] = _input(name, help, call, enabled) | {
        "placeholder": hint,
        "data_live": _flag(live),
        "data_enter": enter and json.dumps(enter),
    }
    text = "" if value is None else str(value)
    if lines:  # HTML drops a line break that opens a textarea.
        return tag("textarea", "\n" + text, rows=1, dir="auto", **attributes)
    return tag("input", type="text", value=text, **attributes)


def menu(
    name: str,
    help: str,
    call: PaneCall,
    options: Iterable[tuple[str, Any]],
    chosen: object = None,
) -> Html:
    """A choice among (label, JSON value) pairs."""
    entries = (
        tag("option", printable(label), value=json.dumps(value), selected=_flag(value == chosen))
        for label, value in options
    )
    return tag("select", *entries, **_input(name, help, call))


def checkbox(name: str, help: str, call: PaneCall, value: bool) -> Html:
    """A switch."""
    return tag("input", type="checkbox", checked=_flag(value), **_input(name, help, call))


def slider(
    name: str,
    help: str,
    call: PaneCall,
    value: float | None,
    steps: tuple[float, float, float],
    log: bool = False,
) -> Html:
    """A track of (low, high, step) beside a box with the exact value. Both send text.

    The value may lie between steps, or past an end. With `log`, `steps` are powers of ten.
    """
    low, high, step = steps
    place = low if value is None else math.log10(max(value, 10**low)) if log else value
    track: dict[str, Any] = {"min": low, "max": high, "step": step, "value": place}
    track |= _input(name, help, call)
    return tag(
        "span",
        tag("input", type="range", data_live="", data_log=_flag(log), **track),
        text_box(f"{name}, exactly", help, call, value, live=False, hint="off"),
        cls="wb-slider",
    )


def file_button(label: str, help: str, call: PaneCall) -> Html:
    """A button that sends a file's name and size, and its bytes if it is within `MAX_UPLOAD`."""
    chooser = tag("input", type="file", data_limit=MAX_UPLOAD, **_input(label, help, call))
    return tag("label", label, chooser, cls="wb-button wb-upload", title=help)


def typed_integer(typed: str) -> int | str:
    """The whole number in a box, or else its text, for whatever checks the value to refuse."""
    return int(typed) if typed.strip().removeprefix("-").isdecimal() else typed


def _input(name: str, help: str, call: PaneCall, enabled: bool = True) -> dict[str, Any]:
    return calling(call, help) | {"aria_label": name, "disabled": _flag(not enabled)}


def _flag(on: bool) -> str | None:
    return "" if on else None
