"""An OpenAI-style server on loopback, with a toy model of whole words and faults to order."""

import json
import re
import secrets
import threading
import time
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
from scipy.special import log_softmax

import workbench as wb
from workbench.sampling.engines.dialects import ENGINES

_KNOWN = "one two three four five red blue the cat and dog so on"
WORDS = [f" {word}" for word in [*_KNOWN.split(), *(f"w{n}x" for n in range(140))]]
IDS = {word: token for token, word in enumerate(WORDS)}


def encode(text):
    words = re.findall(r"\w+", text)
    return [IDS.get(f" {word}", 13 + zlib.crc32(word.encode()) % 140) for word in words]


def logits(tokens):
    """Random by the last two tokens. It likes to repeat a pair, and can count to five."""
    row = np.random.default_rng(tokens[-2:]).normal(8, 1.5, len(WORDS))
    earlier = [after for before, after in pairwise(tokens) if before == tokens[-1]]
    if earlier or tokens[-1] == IDS[" four"]:
        row[earlier[-1] if earlier else IDS[" five"]] = row.max() + 1
    return row


class Mock:
    """`ignores`, `defaults`, `seeded`, `stale` and `crosstalk` are what a probe should find.

    `failure` answers a completion in the server's place, and `requests` has every body.
    """

    def __init__(self, engine="vllm", owner="someone", **faults):
        self.engine, self.owner = engine, owner
        self.ignores, self.defaults, self.order = (), {}, None
        self.seeded, self.stale, self.crosstalk = True, False, False
        self.failure, self.cut_after, self.delay = None, None, 0
        self.cut_with, self.stream_headers = "", {}
        self.own_seed, self.pages = None, {}
        vars(self).update(faults)
        self.requests, self.headers, self.open, self.most_open = [], [], 0, 0
        self._seen, self._lock = set(), threading.Lock()

    def steps(self, body):
        text = body.get("prompt") or " ".join(turn["content"] for turn in body["messages"])
        prompt, generated = encode(text), []
        given = self.defaults | body
        if "repetition_penalty" in body:
            given["repeat_penalty"] = body["repetition_penalty"]
        row = ENGINES[self.engine]
        settings = {k: v for k, v in given.items() if k in row.settings and k not in self.ignores}
        if settings.get("temperature") == 0 and row.refusal("temperature", 0):
            settings |= {"temperature": None, "top_k": 1}
        sampler = wb.Sampler(self.engine, order=self.order, **settings)
        seed = body["seed"] if self.seeded and "seed" in body else secrets.randbits(32)
        seed = seed if self.own_seed is None else self.own_seed
        wrong = (self.stale and text in self._seen) or (self.crosstalk and self.open > 1)
        self._seen.add(text)
        top = body.get("top_logprobs") or body.get("logprobs") or 0
        for _ in range(body["max_tokens"]):
            scores = logits(prompt + generated) * (1.3 if wrong and len(prompt) > 3 else 1)
            generated.append(token := sampler.sample(scores, prompt, generated, seed))
            logprobs = log_softmax(scores)
            listed = [
                {"token": WORDS[each], "logprob": logprobs[each]}
                for each in (token, *np.argsort(-scores)[:top])
            ]
            yield listed[0] | {"top_logprobs": listed[1:]}

    def complete(self, handler, body):
        def answer(steps, reason):
            text = "".join(step["token"] for step in steps)
            said = {"text": text} if "prompt" in body else {"delta": {"content": text}}
            logprobs = {"content": steps} if body.get("logprobs") else None
            return {"choices": [said | {"logprobs": logprobs, "finish_reason": reason}]}

        try:
            steps = list(self.steps(body))
        except wb.WorkbenchError as error:
            return handler.reply(400, {"error": {"message": str(error)}})
        if not body.get("stream"):
            return handler.reply(200, answer(steps, "length"))
        chunks = [*(answer([step], None) for step in steps), answer([], "length")]
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks[: self.cut_after])
        headers = {"Content-Type": "text/event-stream"} | self.stream_headers
        return handler.reply(200, text + self.cut_with, headers)


class _Handler(BaseHTTPRequestHandler):
    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {"Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        mock = self.server.mock
        pages = {"/v1/models": {"data": [{"id": "toy", "owned_by": mock.owner}]}} | mock.pages
        self.reply(*((200, pages[self.path]) if self.path in pages else (404, {})))

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock._lock:
            mock.requests.append(body)
            mock.headers.append(self.headers)
            mock.open += 1
            mock.most_open = max(mock.most_open, mock.open)
        time.sleep(mock.delay if body.get("max_tokens") == 4 else 0)
        try:
            (mock.failure or mock.complete)(self, body)
        finally:
            with mock._lock:
                mock.open -= 1

    def log_message(self, *_):
        pass


@contextmanager
def serving(*arguments, **options):
    """A running `Mock`, with its `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock = mock = Mock(*arguments, **options)
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
