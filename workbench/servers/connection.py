"""HTTP to one address, with errors in plain words and a key that never leaves its header."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import count

import httpx2

from workbench.errors import WorkbenchError
from workbench.servers.chunks import Body, error_message, json_on
from workbench.servers.playback import ExchangeLog, Playback
from workbench.traces.trace import Trace

CONNECT_SECONDS = 10
# A shorter key, such as "ollama" or "EMPTY", may also be a model's name or a word that it writes.
_UNMISTAKABLE_KEY = 12
_LOOPBACK = r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/.*)?"


class ServerError(WorkbenchError):
    """A request failed. `status` is the HTTP status, and `trace` the run so far, if any."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.trace: Trace | None = None


class Connection:
    """Requests to paths under `url`. It uses no proxy and follows no redirect."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float,
        concurrency: int,
        playback: Playback | None = None,
    ) -> None:
        self._base, self._key = _checked_url(url), _checked_key("" if api_key is None else api_key)
        self._key_pattern = _key_pattern(self._key)
        self.url = self._scrubbed(self._base)
        self.timeout, self.concurrency = timeout, concurrency
        self._counter = count(1)
        self.requests = 0
        # No keep-alive: a server may close an idle connection just as a request goes out on it.
        limits = httpx2.Limits(max_connections=concurrency, max_keepalive_connections=0)
        self.playback = playback
        self.recorder: ExchangeLog | None = None
        self._client = httpx2.Client(
            transport=playback or httpx2.HTTPTransport(limits=limits, trust_env=False),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
            trust_env=False,
            follow_redirects=False,
        )

    def look(self, path: str, fatal: tuple[int, ...] = ()) -> tuple[Body, httpx2.Headers]:
        """The JSON object at `path` and its headers; empty after a status that is not `fatal`."""
        try:
            with self._open(path, None) as (headers, lines):
                return self._parsed("".join(lines)), headers
        except ServerError as error:
            if error.status is None or error.status in fatal:
                raise
            return {}, httpx2.Headers()

    def post(self, path: str, body: Body) -> Body:
        """The server's whole answer."""
        with self._open(path, body) as (_, lines):
            return self._parsed("".join(lines))

    def stream(self, path: str, body: Body) -> Generator[Body, None, None]:
        """The answer's chunks as they come. Closing the iterator hangs up, which stops the run."""
        with self._open(path, body) as (headers, lines):
            whole = headers.get("content-type", "").startswith("application/json")
            texts = map(json_on, ["".join(lines)] if whole else lines)
            yield from map(self._parsed, filter(None, texts))

    def error(self, what: str, status: int | None = None) -> ServerError:
        """An error about this server."""
        return ServerError(f"The server at {self.url} {what}", status)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that takes answers apart, so that an unexpected shape is a `ServerError`."""
        try:
            yield
        except WorkbenchError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.error(f"gave an answer that cannot be read ({error!r:.100}).") from None

    def _parsed(self, text: str) -> Body:
        with suppress(RecursionError, TypeError, ValueError):
            return {**json.loads(text)}
        raise self.error("cut its answer short, or sent what is not JSON. Check the address.", 200)

    def _scrubbed(self, text: str, error: bool = False) -> str:
        """`text` without the key. All that a server says passes through here before it is read."""
        long = len(self._key) >= _UNMISTAKABLE_KEY
        if long or (self._key and (error or '"error":' in text)):
            return self._key_pattern.sub("[key]", text)
        return text

    @contextmanager
    def _open(self, path: str, body: Body | None) -> Iterator[tuple[httpx2.Headers, Iterator[str]]]:
        """The headers and the lines of a successful answer."""
        self.requests = next(self._counter)
        try:
            content = None if body is None else json.dumps(body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise WorkbenchError(f"A request must be plain JSON values, but: {error}.") from None
        method, headers = "GET" if body is None else "POST", {"Content-Type": "application/json"}
        try:
            with self._client.stream(
                method, self._base + path, content=content, headers=headers
            ) as response:
                lines: Iterator[str]
                lines = (self._scrubbed(line, response.is_error) for line in _lines(response))
                if self.recorder:
                    lines = self.recorder.keep(self.url + path, response, lines)
                if not response.is_success:
                    raise self.error(self._refusal(response, "".join(lines)), response.status_code)
                yield response.headers, lines
        except httpx2.HTTPError as error:
            # Not chained: the original holds the request, and so the key.
            raise self.error(self._scrubbed(self._failure(error), True)) from None

    def _refusal(self, response: httpx2.Response, text: str) -> str:
        status = response.status_code
        if status in (401, 403):  # What the server says here may quote a part of the key.
            remedy = "refused the key. Check" if self._key else "wants a key. Pass"
            return f"{remedy} api_key (HTTP {status})."
        if 300 <= status < 400:
            return f"redirects (HTTP {status}), which is never followed. Give the final address."
        try:
            said = error_message(json.loads(text)["error"])
        except (KeyError, TypeError, ValueError):
            said = error_message(text.strip())
        if status == 429:
            wait = response.headers.get("retry-after", "")
            when = f"in {wait} s" if wait.isdecimal() else "later"
            return f"has hit a rate limit (HTTP 429): {said} Try {when}, or lower concurrency."
        return f"answered HTTP {status}: {said}"

    def _failure(self, error: httpx2.HTTPError) -> str:
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return f"cannot be reached ({error}). Check that it is running, and the port."
        if isinstance(error, httpx2.PoolTimeout):
            return f"has {self.concurrency} requests of ours open. End one, or raise concurrency."
        if isinstance(error, httpx2.TimeoutException):
            return f"timed out: it sent nothing for {self.timeout:g} s. Raise timeout."
        return f"cut its answer short ({error}). See its log."


def _key_pattern(key: str) -> re.Pattern[str]:
    """The key, with any of its characters escaped as JSON allows. A short one only as a word."""
    letters = "".join(rf"(?:\\?{re.escape(c)}|(?i:\\u{ord(c):04x}))" for c in key)
    return re.compile(letters if len(key) >= _UNMISTAKABLE_KEY else rf"(?<!\w){letters}(?!\w)")


def _lines(response: httpx2.Response) -> Iterator[str]:
    """Each line with its end. `iter_lines` would also break at U+2028, which JSON leaves bare."""
    pending = b""
    for data in response.iter_bytes():
        *whole, pending = (pending + data).split(b"\n")
        yield from (line.decode(errors="replace") + "\n" for line in whole)
    yield pending.decode(errors="replace")


def _checked_url(url: str) -> str:
    """The address without a final slash. No message repeats it, in case it holds a secret."""
    url = url.strip()
    try:  # To guess http:// for another host would send it the key in the clear.
        parts = httpx2.URL(f"http://{url}" if re.fullmatch(_LOOPBACK, url) else url)
    except httpx2.InvalidURL:
        parts = httpx2.URL()
    if parts.scheme not in ("http", "https") or not parts.host:
        raise WorkbenchError(
            "url must be an HTTP address that starts with http:// or https://, such as "
            "'http://localhost:11434', or a recording's .json.gz."
        )
    if parts.userinfo or parts.query or parts.fragment:
        raise WorkbenchError("url cannot hold a password or a query. Pass a key as api_key.")
    return str(parts).rstrip("/")


def _checked_key(key: object) -> str:
    if not (isinstance(key, str) and key.isascii() and key.strip().isprintable()):
        raise WorkbenchError("api_key must be one line of ASCII text.")
    return key.strip()
