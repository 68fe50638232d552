"""A server's answers kept in a file, to stand in for it later."""

import gzip
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2

from workbench.atomic import PathLike, atomic_path
from workbench.errors import WorkbenchError
from workbench.files.text import read_json

FORMAT, VERSION = "mlx-workbench-recording", 1
_HEADERS = ("content-type", "server", "access-control-allow-methods")


class ExchangeLog:
    """Keeps each request, less its headers, with as much of its answer as was read.

    `options` are the model, engine and top that `connect` was given.
    """

    def __init__(self, url: str, options: tuple[Any, ...]) -> None:
        self._head = {"format": FORMAT, "version": VERSION, "url": url, "options": options}
        self._exchanges: list[dict[str, Any]] = []

    def keep(self, url: str, response: httpx2.Response, lines: Iterator[str]) -> Iterator[str]:
        """`lines`, which are kept as they pass."""
        kept = [] if response.is_success else [response.reason_phrase]
        exchange = {
            "path": httpx2.URL(url).path,
            "request": response.request.content.decode(),
            "status": response.status_code,
            "headers": {k: response.headers[k] for k in _HEADERS if k in response.headers},
            "response": kept,
        }
        self._exchanges.append(exchange)
        for line in lines:
            if response.is_success:  # A refusal may quote a part of the key.
                kept.append(line)
            yield line

    def save(self, path: PathLike) -> None:
        """Write what has passed so far."""
        exchanges = [each | {"response": "".join(each["response"])} for each in self._exchanges]
        content = json.dumps(self._head | {"exchanges": exchanges}).encode()
        with atomic_path(path) as partial:
            partial.write_bytes(gzip.compress(content, mtime=0))


class Playback(httpx2.BaseTransport):
    """Answers from a recording. Equal requests get their answers in turn, and then round again."""

    def __init__(self, path: PathLike) -> None:
        self._name = Path(path).name
        self._answers: dict[tuple[str, str], deque[tuple[int, Any, str]]] = defaultdict(deque)
        saved = read_json(path)
        try:
            if (saved["format"], saved["version"]) != (FORMAT, VERSION):
                raise ValueError("it has another format or version")
            self.url = str(saved["url"])
            model, engine, top = saved["options"]
            self.options = model, engine, top
            for each in saved["exchanges"]:
                answer = each["status"], each["headers"], each["response"]
                self._answers[each["path"], each["request"]].append(answer)
        except (KeyError, TypeError, ValueError) as error:
            raise WorkbenchError(
                f"Cannot read {path} as a recording: {error}. Pass what server.save wrote."
            ) from None

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        answers = self._answers.get((request.url.path, request.content.decode()))
        if not answers:
            raise WorkbenchError(
                f"{self._name} is a recording, and has no answer to this request. Use the prompt, "
                "settings and seed that were recorded, or connect to a running server."
            )
        answers.rotate(-1)
        status, headers, text = answers[-1]
        return httpx2.Response(status, headers=headers, text=text)
