"""What one JSON body from a server says, in OpenAI's formats, llama.cpp's and Ollama's."""

import codecs
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.files.presets.loading import parse_preset
from workbench.sampling.partial.served import Listed, Served
from workbench.sampling.sampler import Sampler
from workbench.sampling.stages.catalogue import SETTINGS, is_off

Body = dict[str, Any]
MAX_SEED = 2**32 - 2  # llama.cpp takes 2³² − 1 for a random seed.
_NOT_GIVEN = -9999  # OpenAI's logprob for a token outside the top 20.
_TOP_LOGPROBS = '"logprobs": true and "top_logprobs": 20'
# Byte-level BPE spells each byte that is not printable Latin-1 as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BPE_BYTES = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class Chunk(NamedTuple):
    """What one JSON body says."""

    ask_for: str  # What a request in this format needs in order to get logprobs.
    tokens: tuple[Served, ...] = ()
    text: str = ""
    thinking: str = ""
    finish_reason: str | None = None
    calls: Sequence[Any] = ()  # Tool calls, or in a stream their fragments.


def json_on(line: str) -> str:
    """The JSON text on a line of server-sent events or of JSON Lines; empty if it carries none."""
    field, _, data = (line := line.strip()).partition(":")
    if field in ("", "event", "id", "retry") or data.strip() == "[DONE]":
        return ""
    return {"data": data, "error": f'{{"error": {data}}}'}.get(field, line)


def error_message(error: Any) -> str:
    """The words in a body's "error" field."""
    return f"{error.get('message', error) if isinstance(error, dict) else error!s:.300}"


def read_chunk(body: Any, choice: int = 0) -> Chunk:
    """A whole response, or one chunk of a stream. `choice` picks among an `n` above 1."""
    try:
        if error := body.get("error"):
            raise WorkbenchError(f"The server answered with an error: {error_message(error)}")
        if "choices" in body:
            own = (one for one in body["choices"] if one.get("index", 0) == choice)
            return _openai(next(own, {}))
        if "done" in body or "response" in body:
            return _ollama(body)
        if "content" in body or "completion_probabilities" in body:
            return _llama_cpp(body if body.get("index", 0) == choice else {})
    except WorkbenchError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise WorkbenchError(f"This is not laid out as a server's response ({error!r}).") from None
    raise WorkbenchError(
        "This is not a chat or completion response of OpenAI, llama.cpp or Ollama. If it is a "
        "request or a preset, open it with wb.load_preset."
    )


def _openai(choice: Body) -> Chunk:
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
    ask_for = '"logprobs": 5' if "text" in choice else _TOP_LOGPROBS
    calls = message.get("tool_calls") or ()
    # Here and below, adding "" refuses what is not text.
    return Chunk(ask_for, tokens, "" + text, "" + thinking, choice.get("finish_reason"), calls)


def _ollama(body: Body) -> Chunk:
    message = body.get("message") or body
    text = message.get("content") or message.get("response") or ""
    tokens = tuple(map(_served, body.get("logprobs") or ()))
    reason = body.get("done_reason", "stop") if body.get("done") else None
    thinking, calls = message.get("thinking") or "", message.get("tool_calls") or ()
    return Chunk(_TOP_LOGPROBS, tokens, "" + text, "" + thinking, reason, calls)


def _llama_cpp(body: Body) -> Chunk:
    tokens = tuple(map(_served, body.get("completion_probabilities") or ()))
    reason = body.get("stop_type", "stop") if body.get("stop") else None
    return Chunk('"n_probs": 20', tokens, "" + body.get("content", ""), "", reason)


def _served(entry: Body) -> Served:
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


def _listed(entry: Body) -> Listed:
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


def _from_mlx_lm(entry: Body) -> bool:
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


def _columns(logprobs: Body) -> Iterator[Served]:
    """The completions format: parallel lists, in which the drawn token is always listed."""
    tops = [top or {} for top in logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])]
    longest = max(map(len, tops), default=0)
    for text, logprob, top in zip(
        logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True
    ):
        token = Listed(_piece(text), _logprob(logprob))
        leaders = [Listed(_piece(other), _logprob(value)) for other, value in top.items()]
        if len(top) == longest:
            leaders = _without_if_last(token, leaders)
        yield Served(token, tuple(leaders))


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


def reported_sampler(reported: Body) -> Sampler | None:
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
