"""A server's answer as a trace: OpenAI's formats, llama.cpp's and Ollama's, whole or in chunks.

A whole response is a stream of one chunk, so saved files and live clients share all of this.
"""

import codecs
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, whole_number
from workbench.files.presets.loading import parse_preset
from workbench.files.text import parse_json, read_text
from workbench.sampling.evidence import Listed, SeenVocabulary, Served
from workbench.sampling.sampler import Sampler
from workbench.sampling.stages.catalogue import SETTINGS, is_off
from workbench.traces.storage import container
from workbench.traces.storage.logit_storage import MEMORY_BUDGET
from workbench.traces.trace import Trace
from workbench.traces.trace_file import read_trace
from workbench.traces.transcript import Event, Transcript

_NOT_GIVEN = -9999  # OpenAI's logprob for a token outside the top 20.
_ASK_FOR = {
    "llama.cpp": '"n_probs": 20',
    "Ollama": '"logprobs": true and "top_logprobs": 20',
    "OpenAI chat": '"logprobs": true and "top_logprobs": 20',
    "OpenAI completions": '"logprobs": 5',
}
_ENDINGS = {"length": "max_tokens", "limit": "max_tokens", "word": "stop", "tool_calls": "eos"}
# Byte-level BPE spells each byte that is not printable Latin-1 as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BPE_BYTES = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class Chunk(NamedTuple):
    """What one JSON body says. `format` is a key of `_ASK_FOR`."""

    format: str
    tokens: tuple[Served, ...] = ()
    text: str = ""
    thinking: str = ""
    finish_reason: str | None = None
    calls: Sequence[Any] = ()  # Tool calls, or in a stream their fragments.


def parse_line(line: str) -> Any:
    """The JSON on a line of server-sent events or of JSON Lines; None if it carries none."""
    field, _, rest = (line := line.strip()).partition(":")
    if field in ("", "event", "id", "retry"):
        return None
    data = rest.strip() if field in ("data", "error") else line
    if data in ("", "[DONE]"):
        return None
    body = parse_json(data, "A line of the stream")
    return {"error": body} if field == "error" else body


def read_chunk(body: Any, choice: int = 0) -> Chunk:
    """A whole response, or one chunk of a stream. `choice` picks among an `n` above 1."""
    try:
        if error := body.get("error"):
            message = error.get("message", error) if isinstance(error, dict) else error
            raise WorkbenchError(f"The server answered with an error: {message!s:.300}")
        if "choices" in body:
            own = (one for one in body["choices"] if one.get("index", 0) == choice)
            return _openai(next(own, {}))
        if "done" in body or "response" in body:
            return _ollama(body)
        if "content" in body or "completion_probabilities" in body:
            return _llama_cpp(body) if body.get("index", 0) == choice else Chunk("llama.cpp")
    except WorkbenchError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise WorkbenchError(f"This is not laid out as a server's response ({error!r}).") from None
    raise WorkbenchError(
        "This is not a chat or completion response of OpenAI, llama.cpp or Ollama. If it is a "
        "request or a preset, open it with wb.load_preset."
    )


def _openai(choice: Mapping[str, Any]) -> Chunk:
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or message.get("refusal") or ""
    thinking = message.get("reasoning_content") or message.get("reasoning") or ""
    logprobs = choice.get("logprobs") or {}
    if "token_logprobs" in logprobs:
        tokens = tuple(_columns(logprobs))
    else:
        entries = logprobs.get("content") or logprobs.get("refusal") or []
        tokens = tuple(map(_served, entries))
        if entries and _from_mlx_lm(entries[0]) and "top_logprobs" in entries[0]:
            tokens = _spelling(text, tokens)
    format = "OpenAI completions" if "text" in choice else "OpenAI chat"
    calls = message.get("tool_calls") or ()
    return Chunk(format, tokens, "" + text, "" + thinking, choice.get("finish_reason"), calls)


def _ollama(body: Mapping[str, Any]) -> Chunk:
    message = body.get("message") or body
    text = message.get("content") or message.get("response") or ""
    tokens = tuple(map(_served, body.get("logprobs") or ()))
    reason = body.get("done_reason", "stop") if body.get("done") else None
    thinking, calls = message.get("thinking") or "", message.get("tool_calls") or ()
    return Chunk("Ollama", tokens, "" + text, "" + thinking, reason, calls)


def _llama_cpp(body: Mapping[str, Any]) -> Chunk:
    tokens = tuple(map(_served, body.get("completion_probabilities") or ()))
    reason = body.get("stop_type", "stop") if body.get("stop") else None
    return Chunk("llama.cpp", tokens, "" + body.get("content", ""), "", reason)


def _served(entry: Mapping[str, Any]) -> Served:
    if entry.keys() & {"prob", "probs", "top_probs"}:
        raise WorkbenchError(
            "These are probabilities after sampling, not the model's own. Ask a llama.cpp of 2025 "
            'or later again, with "n_probs": 20 and without "post_sampling_probs".'
        )
    token, leaders = _listed(entry), list(map(_listed, entry.get("top_logprobs") or ()))
    if len(leaders) > 1 and leaders[0] == token and not _from_mlx_lm(entry):
        leaders = _without_if_last(token, leaders)  # vLLM lists the drawn token first, at any rank.
    return Served(token, tuple(leaders))


def _without_if_last(token: Listed, leaders: list[Listed]) -> list[Listed]:
    """A drawn token may be listed at any rank, and must not pass for the last of the likeliest."""
    others = [other for other in leaders if other != token]
    last = all((other.logprob or 0) > (token.logprob or 0) for other in others)
    return others if last else leaders


def _listed(entry: Mapping[str, Any]) -> Listed:
    text = entry.get("token", "")
    if entry.get("bytes") is not None:
        piece = bytes(list(entry["bytes"]))
    else:
        piece = tokenizer_piece(text) if _from_mlx_lm(entry) else _piece(text)
    return Listed(piece, _logprob(entry["logprob"]), entry.get("id"))


def tokenizer_piece(text: str) -> bytes:
    """The bytes of a token as byte-level BPE or SentencePiece spells it."""
    if re.fullmatch("<0x[0-9A-F]{2}>", text):
        return bytes.fromhex(text[3:5])
    if all(32 < ord(letter) < 256 + len(_UNPRINTABLE) for letter in text):
        return text.translate(_BPE_BYTES).encode("latin-1")
    return text.replace("▁", " ").encode()


def _from_mlx_lm(entry: Mapping[str, Any]) -> bool:
    """mlx_lm.server alone gives ids without bytes. It spells tokens as the tokenizer does."""
    return "id" in entry and "bytes" not in entry


def _piece(text: str) -> bytes:
    if text.startswith("bytes:"):  # Part of a character, as in "bytes: \xe2\x80".
        return codecs.decode(text.removeprefix("bytes:"), "unicode_escape").encode("latin-1")
    return text.encode(errors="replace")


def _logprob(value: Any) -> float | None:
    if value is None or float(value) <= _NOT_GIVEN:
        return None
    if math.isnan(value):
        raise ValueError("a logprob is NaN")
    return float(value)


def _columns(logprobs: Mapping[str, Any]) -> Iterator[Served]:
    """The completions format: parallel lists, in which the drawn token is always listed."""
    tops = [top or {} for top in logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])]
    longest = max(map(len, tops), default=0)
    for text, logprob, top in zip(
        logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True
    ):
        token = Listed(_piece(text), _logprob(logprob))
        leaders = [Listed(_piece(other), _logprob(value)) for other, value in top.items()]
        yield Served(
            token, tuple(leaders if len(top) < longest else _without_if_last(token, leaders))
        )


def _spelling(text: str, steps: Sequence[Served]) -> tuple[Served, ...]:
    """mlx_lm.server reports an arbitrary leader in place of the drawn token, so find the leaders
    that spell the text. The last step may instead be an end token, or one that is not listed."""
    wanted = text.encode(errors="replace")
    ways: list[tuple[bytes, tuple[Listed, ...]]] = [(wanted, ())]  # What is left, and the tokens.
    for step in steps[:-1]:
        ways = [
            (rest.removeprefix(leader.piece), (*tokens, leader))
            for rest, tokens in ways[:64]
            for leader in step.leaders
            if rest.startswith(leader.piece)
        ]
    last = {leader.piece: leader for leader in steps[-1].leaders}
    ways = [way for way in ways if way[0] in last] or ways
    if len(ways) != 1:
        raise WorkbenchError(
            "With top_logprobs, mlx_lm.server does not say which tokens it drew, and the listed "
            'ones do not spell its text in just one way. Ask with "logprobs": true alone, or for '
            "one token at a time."
        )
    rest, tokens = ways[0]
    drawn = *tokens, last.get(rest, Listed(rest, None))
    return tuple(Served(token, step.leaders) for token, step in zip(drawn, steps, strict=True))


class ResponseReader:
    """Adds a response to a trace as it comes. The trace's vocabulary is a `SeenVocabulary`.

    `sampler_known` says that the trace's sampler is all that the server applied.
    """

    def __init__(
        self, trace: Trace, sampler_known: bool = True, choice: int = 0, earlier: str | None = None
    ) -> None:
        self.trace = trace
        self._sampler_known, self._choice = sampler_known, choice
        self._chunks: list[Chunk] = []
        self._earlier = trace.text if earlier is None else earlier  # Of a branch.

    def feed(self, body: Any, seconds: float = 0.0) -> Chunk:
        """Add a step for each token in `body`, which took `seconds` to come."""
        chunk = read_chunk(body, self._choice)
        steps = [part for served in chunk.tokens for part in _with_skipped(served)]
        for served in steps:
            self.trace.append_served(
                served, seconds / len(steps), sampler_known=self._sampler_known
            )
        self._chunks.append(chunk)
        return chunk._replace(tokens=tuple(steps))

    def finish(self, reason: str | None = None, error: str | None = None) -> Trace:
        """End the trace for `reason`, or else for the server's. Without either it was cut short."""
        chunks = self._chunks
        if reason is None:
            said = [chunk for chunk in chunks if chunk.text or chunk.thinking]
            if said and not any(chunk.tokens for chunk in chunks):
                raise WorkbenchError(
                    "The response has no logprobs. Send the request again with "
                    f"{_ASK_FOR[said[0].format]}."
                )
            reason = next((c.finish_reason for c in reversed(chunks) if c.finish_reason), None)
        if reason is None:
            reason, error = "error", "The stream was cut short before the server ended it."
        self.trace.finish(_ENDINGS.get(reason, reason), self._transcript(), error)
        return self.trace

    def _transcript(self) -> Transcript:
        trace, vocabulary = self.trace, self.trace.vocabulary
        assert vocabulary is not None
        answer = self._earlier + "".join(chunk.text for chunk in self._chunks)
        thinking = "".join(chunk.thinking for chunk in self._chunks)
        calls = _calls([call for chunk in self._chunks for call in chunk.calls])
        events = [Event("thinking", thinking), Event("text", answer), *calls]
        pieces = [vocabulary.pieces[token] for token in trace.tokens]
        spelt, thought = b"".join(pieces), thinking.strip().encode(errors="replace")
        # Servers take the markers out of the text, but not out of the tokens.
        end = spelt.find(thought) + len(thought) if thought in spelt else 0
        starts = list(accumulate(map(len, pieces), initial=0))[:-1]
        segments = tuple("thinking" if start < end else "text" for start in starts)
        text = spelt.decode(errors="replace") if end or (calls and spelt) else thinking + answer
        return Transcript(text, tuple(event for event in events if event.text), segments)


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
    memory_budget = whole_number("memory_budget", memory_budget)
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
    bodies = list(map(parse_line, lines[:-1]))
    with suppress(WorkbenchError):  # A stream that stops in mid-line ends as cut short.
        bodies.append(parse_line(lines[-1]))
    return [body for body in bodies if body is not None]


def _trace_of(bodies: list[Any], choice: int) -> Trace:
    facts: dict[str, Any] = {}
    for body in bodies:  # A stream has its settings at the end.
        if isinstance(body, dict):
            facts |= body | (verbose if isinstance(verbose := body.get("__verbose"), dict) else {})
    settings = facts.get("generation_settings")
    settings = settings if isinstance(settings, dict) else {}
    sampler, seed = reported_sampler(settings), settings.get("seed", -1)
    seeded = isinstance(seed, int) and 0 <= seed < 2**32 - 1  # The largest means a random one.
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


def reported_sampler(reported: Mapping[str, Any]) -> Sampler | None:
    """The sampler that llama.cpp says it ran, less what is off. None if that is not all of it."""
    if not reported or reported.get("grammar") or reported.get("ignore_eos"):
        return None
    fields: dict[str, Any] = {  # It prints float32 values with float64's digits.
        name: float(str(np.float32(value))) if isinstance(value, float) else value
        for name, value in reported.items()
        if name in SETTINGS or name == "samplers"
    }
    try:
        biases = ((entry["token"], entry["bias"]) for entry in fields.get("logit_bias", ()))
        fields["logit_bias"] = [[token, False if bias is None else bias] for token, bias in biases]
        request = json.dumps({"n_probs": 1, **fields})
        sampler = parse_preset(request, "generation_settings.json", "llama.cpp").sampler
    except (WorkbenchError, LookupError, TypeError):
        return None
    running = {name for stage in sampler.stages if not is_off(stage) for name in stage.given}
    running -= {name for name in ("min_keep", "dynatemp_range") if not fields.get(name)}
    if "dynatemp_range" not in running:
        running.discard("dynatemp_exponent")
    sampler = sampler.replace(**dict.fromkeys(sampler.settings.keys() - running))
    return sampler.with_stages(sampler.stages)
