"""From tokens to text, thinking and tool-call events.

Each step takes a stream and holds back only what may yet become something else:

    bytes -> characters -> StopFilter -> ReplyParser -> StopFilter on the answer -> events

No step sees token boundaries, so the events cannot depend on them.
"""

import codecs
import copy
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import Any

from workbench.errors import WorkbenchError
from workbench.generation.text.replies import ReplyParser, ReplyPart, split_at_first
from workbench.models.text.chat_format import ChatFormat
from workbench.sampling.constraints.grammar import is_grammar, preambles_of
from workbench.sampling.stage import Stage
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.transcript import Event, Transcript, merged


class StopFilter:
    """Passes text on until a stop string, which it leaves in `match`."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._held = ""
        self.match: str | None = None

    def feed(self, text: str, final: bool = False, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string."""
        if self.match is not None:
            return ""
        if not self._stops:
            return text
        passed, match, rest = split_at_first(self._held + text, self._stops, final)
        while match and not may_stop:  # A later match may overlap this one.
            more, following, rest = split_at_first(match[1:] + rest, self._stops, final)
            passed, match = passed + match[0] + more, following
        self.match, self._held = match, rest
        return passed


class Segmenter:
    """The steps above, joined. Push each token, then close; `transcript` sums up the run.

    Stop strings are sought in the answer. One that holds a marker or is a special token is sought
    everywhere, as all are with `stop_in_thinking`. None counts within the first `min_tokens`.
    `stages` is the sampler's chain, whose grammar decides where markers can count.
    """

    def __init__(
        self,
        vocabulary: Vocabulary | None,
        chat_format: ChatFormat | None = None,
        *,
        stop: Sequence[str] = (),
        stop_token_ids: Collection[int] = (),
        stop_in_thinking: bool = False,
        min_tokens: int = 0,
        in_thinking: bool = False,
        in_answer: bool = False,
        tools: Sequence[Any] | None = None,
        stages: Sequence[Stage] = (),
    ) -> None:
        if stop and vocabulary is None:
            raise WorkbenchError(
                f"stop={stop!r} needs text, and this model has no tokenizer. "
                "Pass one to wb.Model, or leave stop out."
            )
        chat_format = chat_format or ChatFormat()
        anywhere = {s for s in stop if stop_in_thinking or _is_markup(s, chat_format, vocabulary)}
        self._stops, self._answer_stops = StopFilter(anywhere), StopFilter({*stop} - anywhere)
        self._stop_token_ids, self._min_tokens = stop_token_ids, min_tokens
        self._parser = ReplyParser(
            chat_format,
            tools,
            in_thinking=in_thinking,
            in_answer=in_answer,
            **_under_grammar(stages, chat_format, bool(tools)),
        )
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # An EOS or stop token, with its segment. It is text only if another token follows.
        self._end: tuple[bytes, str] | None = None
        self._decoded = 0
        self._token_starts: list[int] = []  # In characters.
        self._parts: list[ReplyPart] = []
        self._taken = 0
        self._events: list[Event] = []

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared, or the last token is a stop token."""
        by_token = self._end is not None and self._end[1] == "stop"
        return by_token or bool(self._stops.match or self._answer_stops.match)

    def push(self, token: int) -> list[Event]:
        """The events that this token completes."""
        events = self._feed(self._end[0]) if self._end else []
        self._end = None
        self._token_starts.append(self._decoded)
        piece = self._vocabulary.pieces[token] if self._vocabulary else b""
        if token in self._stop_token_ids:
            self._end = piece, "stop"
        elif self._vocabulary and token in self._vocabulary.eos:
            self._end = piece, "eos"
        elif piece:
            events += self._feed(piece)
        return events

    def close(self) -> list[Event]:
        """The events still held back when the run ends."""
        return self._feed(b"", final=True)

    def fork(self) -> "Segmenter":
        """A copy that goes on by itself."""
        other = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, list | StopFilter | ReplyParser | codecs.IncrementalDecoder):
                setattr(other, name, copy.copy(value))
        return other

    def take_text(self) -> str:
        """What the transcript's text has gained since the last call."""
        fresh, self._taken = self._parts[self._taken :], len(self._parts)
        return "".join(part.text for part in fresh)

    def transcript(self) -> Transcript:
        """The run so far, closed. A token belongs to the segment in which it begins."""
        self.close()
        ends = list(accumulate(len(part.text) for part in self._parts))
        kinds = [part.kind for part in self._parts]
        kinds.append("stop" if self._stops.match or self._answer_stops.match else "text")
        segments = [kinds[bisect_right(ends, start)] for start in self._token_starts]
        if self._end is not None:
            segments[-1] = self._end[1]
        text = "".join(part.text for part in self._parts)
        return Transcript(text, tuple(merged(self._events)), tuple(segments))

    def _feed(self, data: bytes, final: bool = False) -> list[Event]:
        characters = self._decoder.decode(data, final)
        self._decoded += len(characters)
        may_stop = len(self._token_starts) > self._min_tokens
        parsed = self._parser.feed(self._stops.feed(characters, final, may_stop), final)
        events: list[Event] = []
        for part in self._until_stop(parsed, final, may_stop):
            self._parts.append(part)
            events += [Event(part.kind, part.text)] if part.events is None else part.events
        self._events += events
        return events

    def _until_stop(
        self, parts: list[ReplyPart], final: bool, may_stop: bool
    ) -> Iterator[ReplyPart]:
        """`parts`, up to a stop string in the answer. One cannot reach across a marker."""
        for part in parts:
            is_answer = part.kind == "text" and part.events is None
            if text := self._answer_stops.feed(part.text * is_answer, not is_answer, may_stop):
                yield ReplyPart("text", text)
            if not (is_answer or self._answer_stops.match):
                yield part
        if final and (text := self._answer_stops.feed("", final, may_stop)):
            yield ReplyPart("text", text)


def _is_markup(stop: str, chat_format: ChatFormat, vocabulary: Vocabulary | None) -> bool:
    if any(marker in stop for marker in chat_format.markers):
        return True
    return vocabulary is not None and not vocabulary.special.isdisjoint(vocabulary.ids_of(stop))


def _under_grammar(
    stages: Sequence[Stage], chat_format: ChatFormat, tools: bool
) -> dict[str, bool]:
    """The parser's options where a grammar holds the whole answer. JSON never holds a call."""
    for stage in filter(is_grammar, stages):
        preambles = preambles_of(stage.options)
        if all(each.marker.decode() in ("", chat_format.think_end) for each in preambles):
            may_call = tools and "json_schema" not in stage.options
            return {"may_think": bool(preambles), "may_call": may_call, "verbatim": True}
    return {}
