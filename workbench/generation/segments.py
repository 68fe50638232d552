"""From tokens to text, thinking and tool-call events.

Each step takes a stream and holds back only what may yet become something else:

    bytes -> characters -> StopFilter -> BlockSplitter -> CallParser -> events

No step sees token boundaries, so the events cannot depend on them.
"""

import codecs
import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.transcript import Event, Transcript, merged

if TYPE_CHECKING:
    from workbench.models.tokens import Markers


def scan(text: str, needles: Collection[str], final: bool) -> tuple[str, str | None, str]:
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


class StopFilter:
    """Passes text on until a stop string, which it leaves in `match`."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._held = ""
        self.match: str | None = None

    def feed(self, text: str, final: bool = False) -> str:
        """The text that is now known to come before any stop string."""
        if self.match is not None:
            return ""
        if not self._stops:
            return text
        before, self.match, self._held = scan(self._held + text, self._stops, final)
        return before


class Piece(NamedTuple):
    """Content of a block, or a marker that opens or closes one."""

    kind: str
    text: str
    is_marker: bool = False


class BlockSplitter:
    """Splits text at thinking and tool-call markers. Its pieces add up to its input."""

    def __init__(self, markers: "Markers | None", in_thinking: bool = False) -> None:
        # For each kind of block: the markers it heeds, and the block that each leads to. A marker
        # that leads nowhere new, such as a second <think>, is still kept out of the content.
        self._exits: dict[str, dict[str, str]] = {"text": {}, "thinking": {}, "tool_call": {}}
        if markers is not None:
            for inside, marker, then in [
                ("text", markers.think_end, "text"),
                ("text", markers.tool_end, "text"),
                ("text", markers.think_start, "thinking"),
                ("text", markers.tool_start, "tool_call"),
                ("thinking", markers.think_start, "thinking"),
                ("thinking", markers.think_end, "text"),
                ("tool_call", markers.tool_end, "text"),
            ]:
                if marker:
                    self._exits[inside][marker] = then
        self._kind = "thinking" if in_thinking else "text"
        self._held = ""

    def feed(self, text: str, final: bool = False) -> Iterator[Piece]:
        """The pieces that are now certain."""
        self._held += text
        while True:
            exits = self._exits[self._kind]
            content, marker, self._held = scan(self._held, exits, final)
            if content:
                yield Piece(self._kind, content)
            if marker is None:
                return
            yield Piece(exits[marker] if self._kind == "text" else self._kind, marker, True)
            self._kind = exits[marker]


class CallParser:
    """Turns pieces into events, gathering each tool call for one of mlx-lm's parsers."""

    def __init__(
        self, parse: Callable[..., Any] | None, tools: Sequence[Any] | None, has_end_marker: bool
    ) -> None:
        self._parse = parse
        self._tools = tools
        self._has_end_marker = has_end_marker
        self._body: list[str] | None = None

    def feed(self, pieces: Iterable[Piece], final: bool = False) -> Iterator[Event]:
        """Events for the pieces; a tool call comes whole, once it is closed."""
        for piece in pieces:
            if piece.kind != "tool_call":
                if not piece.is_marker:
                    yield Event(piece.kind, piece.text)
            elif self._body is None:
                self._body = []
            elif piece.is_marker:
                yield from self._calls("".join(self._body))
                self._body = None
            else:
                self._body.append(piece.text)
        if final and self._body is not None:
            body, self._body = "".join(self._body), None
            if self._has_end_marker:
                yield Event("text", body, error="The output ended inside this tool call.")
            else:
                yield from self._calls(body)

    def _calls(self, body: str) -> list[Event]:
        if self._parse is None:
            return [Event("text", body, error="mlx-lm has no parser for this model's tool calls.")]
        try:
            parsed = self._parse(body, self._tools)
        except Exception as error:  # The parsers raise whatever json, ast or regex raise.
            return [Event("text", body, error=f"Malformed tool call: {error}")]
        try:
            # Some parsers give Python literals, such as sets, which no tool could be sent.
            calls = json.loads(json.dumps(parsed if isinstance(parsed, list) else [parsed]))
        except (TypeError, ValueError) as error:
            return [Event("text", body, error=f"Malformed tool call: {error}")]
        if not calls or not all(map(_is_call, calls)):
            reason = "Malformed tool call: it needs a name, and an object as its arguments."
            return [Event("text", body, error=reason)]
        return [Event("tool_call", body, {"arguments": {}, **call}) for call in calls]


def _is_call(call: object) -> bool:
    return (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments", {}), dict)
    )


class Segmenter:
    """The steps above, joined. Push each token, then close; `transcript` sums up the run.

    Stop strings are sought in everything generated, thinking and markers included.
    """

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        markers: "Markers | None" = None,
        *,
        stop: Sequence[str] = (),
        in_thinking: bool = False,
        tools: Sequence[Any] | None = None,
    ) -> None:
        if stop and vocabulary is None:
            raise WorkbenchError(
                f"stop={stop!r} needs text, and this model has no tokenizer. "
                "Pass one to wb.Model, or leave stop out."
            )
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopFilter(stop)
        self._blocks = BlockSplitter(markers, in_thinking)
        self._calls = CallParser(
            markers.tool_parser if markers else None, tools, bool(markers and markers.tool_end)
        )
        self._eos: bytes | None = None  # Held back: it is text only if another token follows.
        self._decoded = 0
        self._token_starts: list[int] = []  # In characters.
        self._pieces: list[Piece] = []
        self._taken = 0
        self._events: list[Event] = []

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared."""
        return self._stops.match is not None

    def push(self, token: int) -> list[Event]:
        """The events that this token completes."""
        events = self._feed(self._eos) if self._eos else []
        self._eos = None
        self._token_starts.append(self._decoded)
        if self._vocabulary is None:
            return events
        if token in self._vocabulary.eos:
            self._eos = self._vocabulary.pieces[token]
            return events
        return events + self._feed(self._vocabulary.pieces[token])

    def close(self) -> list[Event]:
        """The events still held back when the run ends."""
        return self._feed(b"", final=True)

    def take_text(self) -> str:
        """What the transcript's text has gained since the last call."""
        fresh, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(piece.text for piece in fresh)

    def transcript(self) -> Transcript:
        """The run so far, closed. A token belongs to the segment in which it begins."""
        self.close()
        ends, length = [], 0
        for piece in self._pieces:
            length += len(piece.text)
            ends.append(length)
        kinds = [piece.kind for piece in self._pieces] + ["stop" if self.stopped else "text"]
        segments = [kinds[bisect_right(ends, start)] for start in self._token_starts]
        if self._eos is not None:
            segments[-1] = "eos"
        text = "".join(piece.text for piece in self._pieces)
        return Transcript(text, tuple(merged(self._events)), tuple(segments))

    def _feed(self, data: bytes, final: bool = False) -> list[Event]:
        characters = self._decoder.decode(data, final)
        self._decoded += len(characters)
        pieces = list(self._blocks.feed(self._stops.feed(characters, final), final))
        events = list(self._calls.feed(pieces, final))
        self._pieces += pieces
        self._events += events
        return events
