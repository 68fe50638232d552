"""A reply's text split into thinking, answer and tool calls, under the model's chat format.

A marker counts only where the format gives it a meaning. Thinking opens only before the answer,
a call does not end inside one of its arguments, and text that a grammar holds is all answer.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from workbench.models.text.chat_format import ChatFormat
from workbench.traces.transcript import Event

# What follows a marker that a sentence only mentions, as in "Use `<tool_call>` here".
_PROSE = re.compile(r"""[`'".,;:)]| [a-z]""")
_BEFORE_FIRST_KEY = re.compile(r'(\[\s*)?(\{\s*("\w{0,8})?)?')
_BARE_CALL = re.compile(r'(\[\s*)?\{\s*"(name|type|function)"')
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
# An argument that is still open, in the formats that do not write it as a quoted string.
_OPEN_ARGUMENT = re.compile(r"<(parameter|param|\w*arg_value)\b(?!.*</\1>)", re.DOTALL)
_ARGUMENT_QUOTES = ('<|"|>', "<escape>")


def split_at_first(text: str, needles: Collection[str], final: bool) -> tuple[str, str | None, str]:
    """Split around the needle that is complete soonest, the longest of those that end together.

    With no match, the last part is the tail that more text could turn into one.
    """
    if not any(needle[0] in text for needle in needles):  # Nearly every token.
        return text, None, ""
    found = [(at + len(needle), at) for needle in needles if (at := text.find(needle)) >= 0]
    if found:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    longest = 0 if final else max(map(len, needles), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        tail = text[start:]
        if any(needle.startswith(tail) for needle in needles):
            return text[:start], None, tail
    return text, None, ""


class ReplyPart(NamedTuple):
    """A stretch of a reply. `events` is None for content, which is an event of its own `kind`."""

    kind: str
    text: str
    events: tuple[Event, ...] | None = None


class ReplyParser:
    """A state machine whose parts add up to its input, however that is cut.

    Each state is a method that consumes what it can of `_unread`, and returns the next state, or
    None to wait for more text. `may_think` and `may_call` say which markers can open a block, and
    `verbatim` that nothing ends the answer once it has begun.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        tools: Sequence[Any] | None = None,
        *,
        in_thinking: bool = False,
        in_answer: bool = False,
        may_think: bool = True,
        may_call: bool = True,
        verbatim: bool = False,
    ) -> None:
        self._format, self._channels, self._tools = chat_format, chat_format.channels, tools
        self._may_think, self._verbatim = may_think and not in_answer, verbatim
        self._bare_calls = may_call and bool(tools) and chat_format.bare_calls
        self._message_ends = self._channels.message_ends if self._channels else ()
        self._answer_ends = [*self._message_ends] if not verbatim else []
        if may_call and chat_format.tool_start:
            self._answer_ends.append(chat_format.tool_start)
        self._state: Callable[[], Any] = self._opened_thinking if in_thinking else self._between
        self._after_block = False
        self._opening = self._body = ""  # Of the tool call being read.
        self._recipient: str | None = None
        self._unread, self._final = "", False
        self._parts: list[ReplyPart] = []

    def __copy__(self) -> "ReplyParser":
        other = object.__new__(ReplyParser)
        vars(other).update(vars(self), _state=getattr(other, self._state.__name__))
        return other

    def feed(self, text: str, final: bool = False) -> list[ReplyPart]:
        """The parts that are now certain."""
        self._unread, self._final, self._parts = self._unread + text, final, []
        while state := self._state():
            self._state = state
        return self._parts

    def _emit(self, kind: str, text: str, events: tuple[Event, ...] | None = None) -> None:
        """Consume `text`, with which `_unread` begins."""
        if text or events:
            self._parts.append(ReplyPart(kind, text, events))
            self._unread = self._unread[len(text) :]

    def _leading(self, markers: Collection[str]) -> str | None:
        """The marker that `_unread` begins with, or "". None if it is too soon to tell."""
        if found := next(filter(self._unread.startswith, markers), ""):
            return found
        undecided = not self._final and any(m.startswith(self._unread) for m in markers)
        return None if undecided or not self._unread else ""

    def _between(self) -> Any:
        """Before the answer: at the start of the reply, or after a block."""
        if self._channels:
            openers = self._channels.header_starts
        else:
            openers = (self._format.think_start,) if self._format.think_start else ()
            space = self._unread[: len(self._unread) - len(self._unread.lstrip())]
            # A blank line after a block is layout, where stop strings do not apply.
            layout = (Event("text", space),) if space and self._after_block else None
            self._emit("text", space, layout)
        if (marker := self._leading(openers if self._may_think else ())) is None:
            return None
        if marker and self._channels:
            return self._header
        if marker:
            self._emit("thinking", marker, ())
            return self._thinking
        return self._bare_call if self._bare_calls else self._answer

    def _header(self) -> Any:
        assert self._channels
        header, end, _ = self._unread.partition(self._channels.header_end)
        if not end:
            if self._final:  # Cut short before it said what follows.
                self._emit("thinking", header, ())
            return None
        if recipient := re.search(self._channels.recipient, header):
            return self._open_call(header + end, recipient[1])
        thinking = self._channels.thinking in header
        self._emit("thinking" if thinking else "text", header + end, ())
        return self._thinking if thinking else self._answer

    def _opened_thinking(self) -> Any:
        """Some models open the block although the prompt has."""
        if (marker := self._leading([self._format.think_start])) is None:
            return None
        self._emit("thinking", marker, ())
        return self._thinking

    def _thinking(self) -> Any:
        ends = self._message_ends or [self._format.think_end]
        content, marker, _ = split_at_first(self._unread, ends, self._final)
        self._emit("thinking", content)
        if marker is None:
            return None
        self._emit("thinking", marker, ())
        self._after_block = True
        self._may_think = bool(self._channels) or not self._verbatim
        return self._between

    def _answer(self) -> Any:
        content, marker, rest = split_at_first(self._unread, self._answer_ends, self._final)
        self._emit("text", content)
        if marker is None:
            return None
        if marker in self._message_ends:
            self._emit("text", marker, ())
            self._may_think = True
            return self._between
        if rest in ("", " ") and not self._final:
            return None
        if marker[-1] in ">]" and _PROSE.match(rest):
            self._emit("text", marker)
            return self._answer
        return self._open_call(marker)

    def _bare_call(self) -> Any:
        """JSON with no marker is a call only if all of it proves to be one."""
        text = self._unread
        if not self._final and (_BEFORE_FIRST_KEY.fullmatch(text) or _BARE_CALL.match(text)):
            return None
        if _BARE_CALL.match(text) and re.search('"(parameters|arguments)"', text):
            return self._open_call("")
        return self._answer

    def _open_call(self, opening: str, recipient: str | None = None) -> Any:
        self._opening, self._body, self._recipient = opening, "", recipient
        self._emit("tool_call", opening, ())
        return self._call

    def _call(self) -> Any:
        end = self._format.tool_end
        content, marker, _ = split_at_first(
            self._unread, [end] if end else self._message_ends, self._final
        )
        self._emit("tool_call", content, ())
        self._body += content
        if marker is None and not self._final:
            return None
        events = self._parsed_call(marker or "")
        if marker and _in_argument(self._body, parses=not events[0].error):
            self._emit("tool_call", marker, ())
            self._body += marker
            return self._call
        if end and not marker:
            reason = "The output ended inside this tool call."
            events = (Event("text", self._opening + self._body, error=reason),)
        self._emit("tool_call", marker or "", events)
        self._after_block = True
        return self._between

    def _parsed_call(self, closing: str) -> tuple[Event, ...]:
        """An event for each call in the body, or else all its text with the reason."""
        try:
            if self._recipient is None:
                parsed = self._format.tool_parser(self._body, self._tools)
            else:
                parsed = {"name": self._recipient, "arguments": json.loads(self._body)}
            # Some parsers give Python literals, such as sets, which no tool could be sent.
            calls = json.loads(json.dumps(parsed if isinstance(parsed, list) else [parsed]))
            if not calls or not all(map(_is_call, calls)):
                raise ValueError("it needs a name, and an object as its arguments.")
        except Exception as error:  # The parsers raise whatever json, ast or regex raise.
            said = self._body if self._channels else self._opening + self._body + closing
            return (Event("text", said, error=f"Malformed tool call: {error}"),)
        return tuple(Event("tool_call", self._body, {"arguments": {}, **call}) for call in calls)


def _in_argument(body: str, parses: bool) -> bool:
    """Whether the text of a call stops inside the value of an argument."""
    if not body.lstrip().startswith(("{", "[")):
        unpaired = any(body.count(quote) % 2 for quote in _ARGUMENT_QUOTES)
        return unpaired or bool(_OPEN_ARGUMENT.search(body))
    outside_strings = _STRING.sub("", body.rpartition("\n")[2])  # A string holds no line break.
    return not parses and ('"' in outside_strings or "'" in outside_strings)


def _is_call(call: object) -> bool:
    return (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments", {}), dict)
    )
