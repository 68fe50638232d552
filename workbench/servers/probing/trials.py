"""Asking a server small questions within a budget, with every sampler off unless named."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

from workbench.errors import WorkbenchError
from workbench.sampling.engines.dialects import engine_named
from workbench.sampling.partial.served import Served
from workbench.sampling.stages.catalogue import SETTINGS
from workbench.servers.apis.base import SWITCHES, Api, Call
from workbench.servers.chunks import Chunk, read_chunk
from workbench.servers.connection import ServerError
from workbench.servers.probing.report import REFUSED, UNKNOWN, Finding

# Logprobs closer than this may change places from rounding alone.
MARGIN = 0.3
# Not in OpenAI's API, but sent to many servers of it.
EXTRAS = ("top_k", "min_p", "repeat_penalty")
_REJECTED = (400, 404, 422)
_MOST_REQUESTS_A_CALL = 4
_FIRST_PROMPT = "Once upon a"
_STAMPS = ("id", "created_at", "timings")


class Undecided(Exception):
    """An experiment cannot be run here, for the reason given."""


class Trials:
    """A server under test, and the findings so far."""

    def __init__(self, api: Api, max_requests: int) -> None:
        self.api = api
        self.findings: dict[str, Finding] = {}
        self.seeds = count(1)
        self._first, self._budget = api.http.requests, max_requests
        self._chat = False
        self.nonce = 0  # From the server's ids and clock: new in each probe, same in a recording.
        extras = () if api.exact else EXTRAS
        self.settings = [name for name in SWITCHES if name in (*api.settings, *extras)]
        self.off = {k: SETTINGS[k].default for k in self.settings if k not in extras}
        # The experiments on penalties share these runs.
        self.unpenalised = cache(lambda prompt, n: self.ask(prompt, self.greedy(), n, top=True))
        if (first := self._accepted(top=True)) is None:
            self._chat = True  # Some servers have no plain completions.
            first = self.ask(_FIRST_PROMPT, top=True)
        if not (first.tokens and first.tokens[0].leaders):
            raise api.http.error("gives no top logprobs, which a probe needs.")
        for name in extras:
            if self._accepted(off := {name: SETTINGS[name].default}):
                self.off |= off

    def _accepted(self, settings: dict[str, Any] | None = None, top: bool = False) -> Chunk | None:
        try:
            return self.ask(_FIRST_PROMPT, settings, top=top)
        except ServerError as error:
            if error.status not in _REJECTED:
                raise
            return None

    @property
    def requests(self) -> int:
        return self.api.http.requests - self._first

    def reserve(self, calls: int) -> None:
        """Give up on an experiment if so many more calls could pass the budget."""
        if self.requests + calls * _MOST_REQUESTS_A_CALL > self._budget:
            raise Undecided(f"the {self._budget} requests were used up")

    def ask(
        self,
        prompt: str,
        settings: Mapping[str, Any] | None = None,
        tokens: int = 1,
        *,
        seed: int | None = None,
        top: bool = False,
        unsaid: Iterable[str] = (),
        cold: bool = False,
    ) -> Chunk:
        """The answer to a plain prompt, with the settings in `unsaid` left to the server."""
        self.reserve(1)
        stated = {k: v for k, v in {**self.off, **(settings or {})}.items() if k not in unsaid}
        call = Call(prompt, stated, tokens, seed, min(self.api.top, 20) * top, cold=cold)
        if self._chat:
            call = replace(call, prompt=[{"role": "user", "content": f"Go on: {prompt}"}])
        with self.api.http.reading():
            (answer,) = self.api.answers(call)
        self.nonce = self.nonce or zlib.crc32(repr([answer.get(k) for k in _STAMPS]).encode())
        try:
            chunk = read_chunk(answer)
        except WorkbenchError as error:
            raise self.api.http.error(f"gave an answer that cannot be read. {error}") from None
        return chunk._replace(text=chunk.text.lstrip(" "))  # As some servers do.

    def find(self, topic: str, name: str, experiment: Callable[..., Finding], *given: Any) -> None:
        """Run an experiment on these trials, and keep its finding."""
        try:
            with self.api.http.reading():
                finding = experiment(self, *given)
        except Undecided as reason:
            finding = Finding(UNKNOWN, str(reason))
        except ServerError as error:
            if error.status not in (*_REJECTED, 500):
                raise
            refused = topic == "settings" and error.status in _REJECTED
            finding = Finding(REFUSED, str(error), 0.0) if refused else Finding(UNKNOWN, str(error))
        self.findings[name] = replace(finding, topic=topic, name=name)

    def found(self, name: str) -> Any:
        """A finding's value, such as whether a setting is honoured; None if there is none."""
        return self.findings[name].value if name in self.findings else None

    def need(self, *names: str) -> None:
        """Give up on an experiment unless the server honours these settings."""
        for name in names:
            if not self.found(name):
                raise Undecided(f"it needs {name} to work")

    def greedy(self) -> dict[str, Any]:
        """Settings under which the server draws its likeliest token."""
        if self.found("top_k") and not self.found("temperature"):
            return {"top_k": 1}
        self.need("temperature")
        return {"temperature": 0.0}

    def most(self, name: str, wanted: float) -> float:
        """`wanted`, or the most that the server takes. OpenAI's API takes 2 of everything."""
        row = engine_named(self.api.engine)
        return float(min(wanted, row.settings[name].high if self.api.exact else 2))


def ranked(step: Served) -> list[tuple[str, float]]:
    """A step's alternatives as text and logprob, likeliest first."""
    listed = [(t.piece.decode(errors="replace"), t.logprob) for t in step.leaders]
    return sorted(
        ((t, p) for t, p in listed if p is not None and p > -math.inf), key=lambda e: -e[1]
    )


def gap(step: Served) -> float:
    """How far the likeliest token leads the next, in nats."""
    leaders = ranked(step)
    return leaders[0][1] - leaders[1][1] if len(leaders) > 1 else math.inf


def spelt(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
