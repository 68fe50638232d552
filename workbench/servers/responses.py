"""A server's answer as a trace, from a live run or a saved file.

A whole response is a stream of one chunk, so both are read the same way.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, byte_count, whole_number
from workbench.files.text import parse_json, read_text
from workbench.sampling.partial.served import Listed, SeenVocabulary, Served
from workbench.sampling.sampler import Sampler
from workbench.servers.chunks import MAX_SEED, Chunk, json_on, read_chunk, reported_sampler
from workbench.traces.storage import container
from workbench.traces.storage.logit_storage import MEMORY_BUDGET
from workbench.traces.trace import Trace
from workbench.traces.trace_file import read_trace
from workbench.traces.transcript import Event, Transcript

_ENDINGS = {"length": "max_tokens", "limit": "max_tokens", "word": "stop", "tool_calls": "eos"}


class ResponseReader:
    """Adds a response to a trace as it comes. The trace's vocabulary is a `SeenVocabulary`.

    `sampler_known` says that the trace's sampler is all that the server applied.
    """

    def __init__(self, trace: Trace, sampler_known: bool, choice: int = 0, text: str = "") -> None:
        self.trace = trace
        self._sampler_known, self._choice = sampler_known, choice
        self._earlier = text  # What a branch's first steps spell.
        self._chunks: list[Chunk] = []

    def feed(self, body: Any, seconds: float = 0.0) -> Chunk:
        """Add a step for each token in `body`, which took `seconds` to come."""
        chunk = read_chunk(body, self._choice)
        steps = [part for served in chunk.tokens for part in _with_skipped(served)]
        for served in steps:
            self.trace.append_served(served, seconds / len(steps), "sampled", self._sampler_known)
        self._chunks.append(chunk)
        return chunk

    def finish(self, reason: str | None = None, error: str | None = None) -> Trace:
        """End the trace for `reason`, or else for the server's. Without either it was cut short."""
        chunks = self._chunks
        if reason is None:
            said = [chunk for chunk in chunks if chunk.text or chunk.thinking]
            if said and not any(chunk.tokens for chunk in chunks):
                raise WorkbenchError(
                    f"The response has no logprobs. Send the request again with {said[0].ask_for}."
                )
            reason = next((c.finish_reason for c in reversed(chunks) if c.finish_reason), None)
        if reason is None:
            reason, error = "error", "The stream was cut short before the server ended it."
        self.trace.finish(_ENDINGS.get(reason, reason), self._transcript(), error)
        return self.trace

    def _transcript(self) -> Transcript:
        answer = self._earlier + "".join(chunk.text for chunk in self._chunks)
        thinking = "".join(chunk.thinking for chunk in self._chunks)
        calls = _calls([call for chunk in self._chunks for call in chunk.calls])
        events = [Event("thinking", thinking), Event("text", answer), *calls]
        pieces = pieces_of(self.trace)
        spelt, thought = b"".join(pieces), thinking.strip().encode(errors="replace")
        # Servers take the markers out of the text, but not out of the tokens.
        end = spelt.find(thought) + len(thought) if thought in spelt else 0
        starts = list(accumulate(map(len, pieces), initial=0))[:-1]
        segments = tuple("thinking" if start < end else "text" for start in starts)
        text = spelt.decode(errors="replace") if end or (calls and spelt) else thinking + answer
        return Transcript(text, tuple(event for event in events if event.text), segments)


def pieces_of(trace: Trace) -> list[bytes]:
    assert trace.vocabulary is not None
    return [trace.vocabulary.pieces[token] for token in trace.tokens]


def _with_skipped(served: Served) -> Iterator[Served]:
    """llama.cpp skips tokens that end inside a character, and gives the next one their bytes.
    They become one step of unknown probability."""
    whole = served.token.piece
    own = next(
        (t.piece for t in served.leaders if t.id is not None and t.id == served.token.id), b""
    )
    if own and own != whole and whole.endswith(own) and 0x80 <= own[0] < 0xC0:
        yield Served(Listed(whole.removesuffix(own), None))
    yield served


def _calls(fragments: Sequence[Any]) -> list[Event]:
    """Tool calls. Ollama sends each whole, and an OpenAI stream its arguments in pieces."""
    calls: list[list[str]] = []
    for function in (fragment.get("function") or {} for fragment in fragments):
        if function.get("name") or not calls:
            calls.append([function.get("name", ""), ""])
        arguments = function.get("arguments") or ""
        calls[-1][1] += arguments if isinstance(arguments, str) else json.dumps(arguments)
    events = []
    for name, text in calls:
        try:
            call = {"name": name, "arguments": parse_json(text or "{}", f"The call of {name}")}
            events.append(Event("tool_call", json.dumps(call), call))
        except WorkbenchError as error:
            events.append(Event("text", text, error=str(error)))
    return events


def load_trace(path: PathLike, *, memory_budget: int = MEMORY_BUDGET, choice: int = 0) -> Trace:
    """What `Trace.save` wrote, or a server's saved response with logprobs. It needs no model.

    `choice` picks one of the answers of a response that has several.
    """
    memory_budget = byte_count("memory_budget", memory_budget)
    if not container.is_text(path):
        return read_trace(Trace, path, memory_budget)
    text = read_text(path)
    try:
        return _trace_of(_bodies(text), whole_number("choice", choice))
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot open {Path(path).name} as a trace. {error}") from None


def _bodies(text: str) -> list[Any]:
    """One JSON value, a JSON list of chunks, JSON Lines or server-sent events."""
    while text.startswith("HTTP/"):  # As `curl -i` saves it.
        text = text.partition("\n\n")[2]
    lines = text.strip().split("\n")
    try:
        whole = parse_json(text, "It")
    except WorkbenchError:
        if not lines[0].startswith(("data:", "event:", "id:", ":")) and lines[0][-1:] != "}":
            raise
    else:
        return whole if isinstance(whole, list) else [whole]
    *complete, last = map(json_on, lines)
    bodies = [parse_json(data, "A line of the stream") for data in complete if data]
    with suppress(WorkbenchError):  # A stream that stops in mid-line ends as cut short.
        bodies.append(parse_json(last, "The last line"))
    return bodies


def _trace_of(bodies: list[Any], choice: int) -> Trace:
    facts: dict[str, Any] = {}
    for body in bodies:  # A stream has its settings at the end.
        if isinstance(body, dict):
            facts |= body | (verbose if isinstance(verbose := body.get("__verbose"), dict) else {})
    settings = facts.get("generation_settings")
    settings = settings if isinstance(settings, dict) else {}
    sampler, seed = reported_sampler(settings), settings.get("seed", -1)
    seeded = isinstance(seed, int) and 0 <= seed <= MAX_SEED
    meta = {key: facts[key] for key in ("model", "prompt") if isinstance(facts.get(key), str)}
    meta["seed_known"] = seeded
    trace = Trace([], sampler or Sampler(), seed if seeded else 0, SeenVocabulary(), meta)
    reader, ended = ResponseReader(trace, sampler is not None, choice), False
    for body in bodies:
        try:
            chunk = reader.feed(body)
        except WorkbenchError as error:
            if len(trace) and isinstance(body, dict) and body.get("error"):
                return reader.finish("error", str(error))
            raise
        if ended and chunk.tokens:
            raise WorkbenchError("It holds several responses. Save each in a file of its own.")
        ended |= chunk.finish_reason is not None
    reader.finish()
    if not len(trace):
        raise WorkbenchError(f"It has no tokens with logprobs for choice {choice}.")
    return trace
