"""`wb.connect`: a running engine, which `generate` and the rest take in place of a model."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

from workbench.atomic import PathLike
from workbench.errors import WorkbenchError, truth, whole_number
from workbench.generation.branching import Given, branch_request
from workbench.generation.options import INHERITED, fresh_seed
from workbench.generation.remote import Remote
from workbench.generation.request import Request
from workbench.generation.streams import Stream
from workbench.sampling.constraints.schemas import plain_schema
from workbench.sampling.engines.dialects import engine_named
from workbench.sampling.partial.served import Listed, SeenVocabulary, Served
from workbench.sampling.sampler import Sampler
from workbench.servers.apis.base import TEMPLATE_OPTIONS, Api, Call, SentPrompt
from workbench.servers.apis.detection import detect
from workbench.servers.chunks import MAX_SEED
from workbench.servers.connection import Connection
from workbench.servers.fitting import fitted
from workbench.servers.playback import ExchangeLog, Playback
from workbench.servers.responses import ResponseReader, pieces_of
from workbench.servers.served_run import ServedRun
from workbench.traces.trace import Trace

_OURS = ("prompt", "sampler", "max_tokens", "seed", "chat", "record")  # Not passed on as they are.


def connect(
    url: str | PathLike,
    model: str | None = None,
    api_key: str | None = None,
    *,
    engine: str | None = None,
    top: int | None = None,
    timeout: float = 120,
    concurrency: int = 4,
    record: bool = False,
) -> "Server":
    """Connect to llama.cpp, Ollama or an OpenAI-compatible server, or open a recording of one.

    model: needed only where the server has several.
    engine: the dialect that it samples in, where that cannot be seen. `wb.probe` finds it.
    top: alternatives to ask for at each step; by default 64, or the most that the API gives.
    timeout: the longest silence to wait through, in seconds.
    concurrency: the most requests that are open at once.
    record: keep every answer, for `server.save`.
    """
    if not isinstance(url, str | os.PathLike) or not isinstance(model, str | None):
        raise WorkbenchError("url and model must be text, as in 'http://localhost:11434', 'smol'.")
    if not (isinstance(timeout, Real) and 0 < timeout < 1e6):
        raise WorkbenchError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    playback = None
    if not isinstance(url, str) or (url.endswith(".gz") and "://" not in url):
        playback = Playback(url)
        url = playback.url
        model, engine, top = playback.options
    engine_named(engine)
    concurrency = whole_number("concurrency", concurrency, 1, 256)
    top = None if top is None else whole_number("top", top, 1, 1000)
    http = Connection(url, api_key, timeout, concurrency, playback)
    if truth("record", record):
        http.recorder = ExchangeLog(http.url, (model, engine, top))
    with http.reading():
        api = detect(http, model, engine)
    api.top = top or api.top
    return Server(api)


class Server(Remote):
    """A model on a running server. Its traces hold the leading tokens of each step.

    The draw is the server's, so a seed gives other text than on a loaded model, and repeats it
    only if the server does.
    """

    def __init__(self, api: Api) -> None:
        self.api, self.url, self.concurrency = api, api.http.url, api.http.concurrency
        self.name = api.model or "the default model"
        # A name alone says little, so then the address counts too.
        identity = api.title, api.identity, self.url if api.identity == api.model else None
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self._vocabulary = SeenVocabulary()  # Shared, so that ids agree between its traces.

    @property
    def engine(self) -> str | None:
        """The dialect that it samples in; None if that is unknown."""
        return self.api.engine

    @cached_property
    def sampler(self) -> Sampler:
        with self.api.http.reading():
            return self.api.defaults()

    def fit(self, sampler: Sampler) -> Sampler:
        return fitted(self.api, sampler)[0]

    def prompt_of(self, request: Request) -> SentPrompt:
        """A string as a user's turn, unless `chat=False`. The server has the template."""
        prompt: Any = request.prompt
        if isinstance(prompt, str) and prompt:
            return prompt if request.chat is False else [{"role": "user", "content": prompt}]
        if isinstance(prompt, Sequence) and prompt:
            if all(isinstance(token, Integral) for token in prompt):
                return [whole_number("A token id", token) for token in prompt]
            if all(isinstance(turn, Mapping) for turn in prompt) and request.chat is not False:
                return [dict(turn) for turn in prompt]
        raise WorkbenchError(
            f"The prompt must be some text, a chat's messages or token ids, not {prompt!r:.60}."
        )

    def stream(self, request: Request) -> Stream:
        call, sampler, seed = self._call(request)
        meta = {"prompt": request.prompt if isinstance(request.prompt, str) else None}
        meta |= self._described(request)
        if call.is_chat and not isinstance(request.prompt, str):
            meta["messages"] = call.prompt  # type: ignore[assignment]
        with self.api.http.reading():
            if tokens := self.api.tokenize(call):
                call = replace(call, prompt=[self._vocabulary.add(piece, i) for i, piece in tokens])
        ids = [token for token in call.prompt if isinstance(token, int)]
        return self._run(Trace(ids, sampler, seed, self._vocabulary, meta), call)

    def stream_branch(
        self, trace: Trace, step: int, token: Given, changes: dict[str, Any]
    ) -> Stream:
        if not isinstance(trace, Trace) or self.mismatch(trace.meta.get("fingerprint")):
            raise WorkbenchError(
                f"A branch on {self} needs a trace that it made. Generate one with it first."
            )
        step = whole_number("step", step, 0, len(trace))
        request = branch_request(trace, step, int(token is not None), changes)
        given = trace.prompt_tokens or trace.meta["prompt"] or trace.meta["messages"]
        call, sampler, seed = self._call(replace(request, prompt=given))
        head = trace.head(step, sampler, seed)
        head.meta |= self._described(request) | {"branched_at": step}
        if token is not None:
            _force(head, trace, token)
        text = _spelt(head, trace)
        if len(head):
            if trace.thinking or call.options.keys() & {"json_schema", "gbnf"}:
                raise WorkbenchError(
                    "A server cannot go on from the middle of a grammar, or of an answer whose "
                    "thinking it has parsed. Branch from step 0."
                )
            options = {k: v for k, v in call.options.items() if k not in TEMPLATE_OPTIONS}
            with self.api.http.reading():
                prompt = self.api.continued(call, head.tokens, text)
            call = replace(call, prompt=prompt, options=options)
        return self._run(head, replace(call, max_tokens=call.max_tokens - len(head)), text)

    def save(self, path: PathLike) -> None:
        """Write the requests and answers so far, which `wb.connect(path)` plays back."""
        if self.api.http.recorder is None:
            raise WorkbenchError("Nothing was recorded. Pass record=True to wb.connect.")
        if not str(path).endswith(".gz"):
            raise WorkbenchError(f"A recording's name ends in .gz, unlike {path}. Add .json.gz.")
        self.api.http.recorder.save(path)

    def __str__(self) -> str:
        title = f"{self.api.title} {self.api.version}".strip()
        where = "from a recording" if self.api.http.playback else f"at {self.url}"
        return f"{self.name} on {title} {where}"

    def __repr__(self) -> str:
        return f"<Server {self}>"

    def __reduce__(self) -> Any:
        raise WorkbenchError("A server cannot be pickled, since it may hold a key. Connect again.")

    def _call(self, request: Request) -> tuple[Call, Sampler, int]:
        """`request` in the server's terms, and the sampler and seed that will run."""
        api, prompt = self.api, self.prompt_of(request)
        options = {
            field.name: value
            for field in fields(request)
            if field.name not in _OURS
            and (value := getattr(request, field.name)) not in (field.default, (), [])
        }
        for name in options.keys() - api.options:
            raise WorkbenchError(f"{name} cannot be sent to {api.title}. Leave it out.")
        if "json_schema" in options:  # A server would take a wrapper for a schema with no rule.
            options["json_schema"] = plain_schema(options["json_schema"])
        seed = fresh_seed() if request.seed is None else request.seed
        seed = whole_number(f"On {api.title}, seed", seed, 0, MAX_SEED)
        sampler, settings, order = fitted(api, request.sampler or self.sampler)
        call = Call(prompt, settings, request.max_tokens, seed, api.top, order, options, True)
        return call, sampler, seed

    def _described(self, request: Request) -> dict[str, Any]:
        inherited = {name: getattr(request, name) for name in INHERITED}
        origin = {"model": self.name, "server": str(self), "fingerprint": self.fingerprint}
        return origin | inherited | {"draft": None, "policy": None}

    def _run(self, trace: Trace, call: Call, text: str = "") -> Stream:
        """Go on from `trace`, which spells `text`."""
        # The trace's sampler is not all that ran if the server adds a grammar, or if a branch
        # resets what it remembers: a stage's state, or the tokens that vLLM counts as generated.
        hidden = call.options.keys() - {"stop", *TEMPLATE_OPTIONS}
        counts = call.settings.get("presence_penalty") or call.settings.get("frequency_penalty")
        reset = len(trace) > 0 and (trace.sampler.stateful or (counts and self.engine == "vllm"))
        known = self.api.exact and self.api.raw(call) and not (hidden or reset)
        run = ServedRun(self.api, call, ResponseReader(trace, known, text=text))
        if len(trace) and not pieces_of(trace)[-1]:  # Servers spell an end token as nothing.
            run.close("eos")
        elif call.max_tokens <= 0:
            run.close("max_tokens")
        return Stream(run, run)


def _force(head: Trace, parent: Trace, token: Given) -> None:
    """Add `token` to `head`. Text that is no listed token becomes one step, however long."""
    words: Any = parent.vocabulary
    within = len(head) < len(parent)
    if isinstance(token, str) and token:
        listed = parent[len(head)].evidence.ids.tolist() if within else []  # type: ignore[union-attr]
        found = [each for each in listed if words.pieces[each] == token.encode()]
        number = found[0] if found else words.add(token.encode())
    elif isinstance(token, Integral) and token in words.pieces.seen:
        number = int(token)
    else:
        raise WorkbenchError(
            f"token must be some text, or an id that the server has listed, not {token!r:.60}."
        )
    if within:
        head.append_forced(parent, number)
    else:
        given = Listed(words.pieces[number], None, number if words.has_ids else None)
        head.append_served(Served(given), 0.0, "forced")


def _spelt(head: Trace, parent: Trace) -> str:
    """What the tokens of `head` spell. Ollama lists a part of a character as U+FFFD, so such
    characters are looked up in the text of `parent`."""
    pieces, lost = pieces_of(head), "\ufffd".encode()
    with suppress(UnicodeDecodeError):
        if lost not in b"".join(pieces) or lost in parent.text.encode():
            return b"".join(pieces).decode()
        forced = pieces.pop() if head[-1].origin == "forced" else b""
        parts = re.split("\ufffd+", b"".join(pieces).decode(errors="replace"))
        following = b"".join(pieces_of(parent)[len(pieces) :][:1])
        found = re.match(r"\s?[^\x00-\x7f]+".join(map(re.escape, parts)), parent.text)
        if found and lost not in forced and (parts[-1] or lost not in following):
            return found[0] + forced.decode()
    raise WorkbenchError(
        "This branch starts inside a character, which cannot be sent to a server. Branch from an "
        "earlier step."
    )
