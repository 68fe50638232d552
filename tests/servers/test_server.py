"""`wb.connect` against a mock: what is sent, what comes back, and what goes wrong."""

import gzip
import json
import pickle
import time
import traceback

import numpy as np
import pytest
from scipy.special import log_softmax

import workbench as wb
from benchmarks.peers.live import free_port
from tests.servers import mock as toy
from tests.servers.mock import serving
from workbench.servers.connection import Connection

KEY = "sk-secret-1234567890"
WARM = wb.Sampler(temperature=0.9, top_k=5)
PLAIN = {"chat": False, "max_tokens": 6, "seed": 3}


@pytest.fixture
def mock():
    with serving(owner="vllm") as running:
        yield running


@pytest.fixture
def server(mock):
    return wb.connect(mock.url, api_key=KEY)


def test_a_trace_has_the_servers_tokens_and_probabilities(server):
    updates = list(stream := wb.stream(server, "the cat", WARM, **PLAIN))
    trace, tokens = stream.trace, toy.encode("the cat")
    assert (len(trace), trace.finish_reason) == (6, "max_tokens")
    assert [update.step for update in updates] == list(range(6))
    assert "".join(update.text for update in updates) == trace.text
    assert trace.sampler == WARM.with_engine("vllm")
    for step, token in zip(trace, toy.encode(trace.text), strict=True):
        row = toy.logits(tokens)
        assert step.surprise == pytest.approx(-log_softmax(row)[token])
        best = np.exp(np.sort(row)[-5:] / 0.9)
        assert step.final_prob == pytest.approx(np.exp(row[token] / 0.9) / best.sum())
        tokens.append(token)


def test_settings_go_under_the_servers_names_and_the_rest_are_turned_off(mock, server):
    wb.generate(server, "the cat", wb.Sampler(repeat_penalty=1.2, do_sample=False), max_tokens=1)
    sent = mock.requests[-1]
    assert sent["messages"] == [{"role": "user", "content": "the cat"}]
    assert (sent["repetition_penalty"], sent["temperature"], sent["min_p"]) == (1.2, 0, 0)
    assert "repeat_penalty" not in sent and mock.headers[-1]["Authorization"] == f"Bearer {KEY}"


def test_a_schema_that_allows_any_json_is_still_sent(mock, server):
    trace = wb.generate(server, "the cat", json_schema={}, max_tokens=1)
    assert mock.requests[-1]["response_format"]["json_schema"]["schema"] == {}
    assert not trace.sampler_known


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (wb.Sampler(typical_p=0.5), {}, "has no typical_p"),
        (wb.Sampler(repeat_penalty=2, repeat_last_n=8), {}, "repeat_last_n"),
        (wb.Sampler("llama.cpp", temperature=2, top_p=0.5), {}, "cannot run the order"),
        (wb.Sampler.chain(lambda c, history: c), {}, "no engine has this stage"),
        (None, {"cache_policy": "q4"}, "cache_policy cannot be sent"),
        (None, {"regex": "a"}, "regex cannot be sent"),
        (None, {"prefix_cache": object()}, "prefix_cache"),
        (None, {"seed": 2**40}, "seed must be"),
    ],
)
def test_what_it_lacks_is_refused_before_anything_is_sent(mock, server, sampler, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.generate(server, "the cat", sampler, **options)
    assert not mock.requests


def test_an_unknown_engine_takes_only_openais_settings_and_claims_no_final_probability():
    with serving() as mock:
        server = wb.connect(f"{mock.url}/v1/")
        with pytest.raises(wb.WorkbenchError, match=r"has no top_k.*engine="):
            wb.generate(server, "the cat", WARM)
        trace = wb.generate(server, "the cat", wb.Sampler(top_p=0.5), **PLAIN)
    assert "top_k" not in mock.requests[0]
    assert np.isnan(trace[0].final_prob) and trace[0].surprise > 0


def test_a_branch_goes_on_from_the_forced_token_even_from_a_file(mock, server, tmp_path):
    wb.generate(server, "the cat", WARM, **PLAIN).save(tmp_path / "trace.safetensors")
    trace = wb.load_trace(tmp_path / "trace.safetensors")
    branch = wb.branch(wb.connect(mock.url), trace, 2, " dog")
    start = "".join(trace.text.partition(step.text)[1] for step in trace[:2]) + " dog"
    assert mock.requests[-1]["prompt"] == f"the cat{start}"
    assert branch.text.startswith(start) and (len(branch), branch[2].origin) == (6, "forced")
    assert wb.branch(server, trace, 6, max_tokens=2).text.startswith(trace.text)
    with pytest.raises(wb.WorkbenchError, match="chat=False"):
        wb.branch(server, wb.generate(server, "the cat", max_tokens=2), 1)
    with pytest.raises(wb.WorkbenchError, match="a trace that it made"):
        wb.branch(server, wb.generate(wb.tiny(), "a", max_tokens=2), 1)


def test_the_tuner_writes_on_the_server(mock, server):
    tuner = wb.tune(wb.generate(server, "the cat", WARM, **PLAIN), server)
    assert tuner.widget is not None
    tuner.sampler = tuner.sampler.replace(top_k=1)
    text = tuner.regenerate()
    assert mock.requests[-1]["top_k"] == 1 and [step.rank for step in text] == [text[0].rank] * 6
    assert len(tuner.generate("red blue")) == 6 and mock.requests[-1]["prompt"] == "red blue"
    tuner.close()
    assert wb.tune(server).sampler == server.sampler


def test_a_sweep_is_bounded_resumes_and_keeps_no_key(mock, tmp_path):
    def sweep(prompts):
        server = wb.connect(mock.url, api_key=KEY, concurrency=2)
        grid = wb.grid(temperature=[0, 1])
        return wb.sweep(server, prompts, grid, seeds=range(3), max_tokens=4, store=tmp_path)

    mock.delay = 0.02
    first = sweep(["the cat"])
    assert (len(mock.requests), mock.most_open) == (6, 2)
    results = sweep(["red blue", "the cat"])
    assert (len(mock.requests), results.work.resumed) == (12, 6)
    assert results.trace(11).text == first.to_frame().text[5]
    assert "6 from the store" in repr(results) and results._repr_html_()
    ids = {}  # The server gives none, and yet they must agree between connections.
    for _, run in results.rows.values():
        for word, token in zip(run.text.split(), run.tokens, strict=True):
            assert ids.setdefault(token, word) == word
    assert not any(KEY.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_sweep_stops_sending_at_a_rate_limit_and_keeps_its_runs(mock):
    def limited(handler, body):
        return mock.complete(handler, body) if len(mock.requests) < 3 else handler.reply(429, {})

    mock.failure = limited
    results = wb.sweep(
        wb.connect(mock.url, concurrency=1), ["the cat"], seeds=range(9), max_tokens=2
    )
    assert len(mock.requests) == 3
    assert [run.failed for _, run in results.rows.values()] == [False] * 2 + [True] * 7


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": {"message": f"Bad key {KEY}"}}), "refused the key"),
        ((429, {"error": "Slow down."}, {"Retry-After": "7"}), "rate limit.*in 7 s"),
        ((500, f"Failed for {KEY}"), r"HTTP 500: Failed for \[key\]"),
        ((200, {"error": f"No {KEY} here"}), r"No \[key\] here"),
        ((307, "", {"Location": "/elsewhere"}), "redirects"),
        ((200, "<html>", {"Content-Type": "text/html"}), "not JSON"),
        ((200, {"choices": [{"text": "Hi", "finish_reason": "stop"}]}), "no logprobs"),
    ],
)
def test_a_failure_is_explained_without_the_key(mock, server, answer, message):
    mock.failure = lambda handler, body: handler.reply(*answer)
    with pytest.raises(wb.WorkbenchError, match=message) as caught:
        wb.generate(server, "the cat")
    shown = "".join(traceback.format_exception(caught.value)) + repr(caught.value.trace)
    assert KEY not in shown + repr(server) + repr(caught.value.trace.meta)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("key", [KEY, "sk/with+signs=1234", "hunter2"])
@pytest.mark.parametrize("status", [200, 500])
def test_no_part_of_a_quoted_key_is_kept(mock, tmp_path, key, status):
    quoted = json.dumps({"error": f"{key} {'.' * (293 - len(key))} {key}"})  # Cut in the key.
    quoted = quoted.replace("/", "\\/").replace("=", "\\u003D")
    mock.failure = lambda handler, body: handler.reply(status, quoted)
    server = wb.connect(mock.url, api_key=key, record=True)
    with pytest.raises(wb.WorkbenchError) as caught:
        wb.generate(server, "the cat")
    with pytest.raises(wb.WorkbenchError) as probed:
        wb.probe(server, progress=False)
    server.save(tmp_path / "toy.json.gz")
    kept = gzip.decompress((tmp_path / "toy.json.gz").read_bytes()).decode()
    kept += f"{caught.value} {caught.value.trace.error} {probed.value}"
    assert key[:4] not in kept and key[-7:] not in kept and "[key]" in kept


@pytest.mark.parametrize("key", ["toy", "x", "1"])
def test_a_stand_in_key_changes_no_name_or_text(mock, key):
    plain, keyed = (wb.connect(mock.url, api_key=each) for each in (None, key))
    assert repr(keyed) == repr(plain)
    assert len({wb.generate(each, "the cat", WARM, **PLAIN).text for each in (plain, keyed)}) == 1


@pytest.mark.parametrize("url", ["api.example.invalid/v1", "response.json", KEY])
def test_plain_http_is_never_guessed_for_another_host(url):
    with pytest.raises(wb.WorkbenchError, match="starts with http"):
        Connection(url, KEY, 1, 1)  # Unlike `connect`, this sends nothing even if it is accepted.


@pytest.mark.parametrize("record", [False, True])
@pytest.mark.parametrize(
    ("cut", "headers"), [("", {}), ("", {"Content-Length": "99999"}), ('data: {"choi', {})]
)
def test_a_stream_cut_short_keeps_its_tokens(mock, record, cut, headers):
    mock.cut_after, mock.cut_with, mock.stream_headers = 3, cut, headers
    server = wb.connect(mock.url, record=record)
    with pytest.raises(wb.WorkbenchError, match=r"cut its \w+ short") as caught:
        wb.generate(server, "the cat", WARM, **PLAIN)
    trace = caught.value.trace
    assert (len(trace), trace.finish_reason, len(trace.text.split())) == (3, "error", 3)


def test_a_sweep_keeps_the_tokens_of_a_run_that_was_cut(mock):
    def cutting(handler, body):
        mock.cut_after = 3 if body["seed"] else None
        mock.complete(handler, body)

    mock.failure = cutting
    results = wb.sweep(wb.connect(mock.url, concurrency=1), ["a"], seeds=[0, 1], max_tokens=6)
    assert [(len(r.tokens), r.failed) for _, r in results.rows.values()] == [(6, False), (3, True)]


def test_cancelling_keeps_the_tokens_and_frees_the_connection(mock):
    server = wb.connect(mock.url, concurrency=1, timeout=5)
    for _ in range(2):
        stream = wb.stream(server, "the cat", WARM, **PLAIN)
        next(stream)
        stream.cancel()
        assert (len(stream.trace), stream.trace.finish_reason) == (1, "cancelled")


def test_silence_times_out(mock):
    server = wb.connect(mock.url, timeout=1)
    mock.failure = lambda handler, body: time.sleep(1.5)
    with pytest.raises(wb.WorkbenchError, match="timed out"):
        wb.generate(server, "the cat")


def test_a_proxy_in_the_environment_is_not_used(mock, monkeypatch):
    with serving() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        wb.generate(wb.connect(mock.url), "the cat", max_tokens=1)
    assert (len(mock.requests), len(proxy.requests)) == (1, 0)


def test_a_bad_address_or_key_is_refused_without_repeating_a_secret(mock):
    address = mock.url.removeprefix("http://")
    for url, key, message in [
        (f"http://127.0.0.1:{free_port()}", KEY, "cannot be reached"),
        (f"http://me:{KEY}@{address}", None, "api_key"),
        (f"{mock.url}?key={KEY}", None, "api_key"),
        (f"ftp://{address}", None, "HTTP address"),
        (mock.url, f"{KEY}\nmore", "one line"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message) as caught:
            wb.connect(url, api_key=key)
        assert KEY not in str(caught.value)
    with pytest.raises(wb.WorkbenchError, match="pickled"):
        pickle.dumps(wb.connect(address, api_key=KEY))


def test_a_recording_stands_in_for_the_server(mock, tmp_path):
    server, path = wb.connect(mock.url, api_key=KEY, record=True), tmp_path / "toy.json.gz"
    text = wb.generate(server, "the cat", WARM, **PLAIN).text
    server.save(path)
    assert KEY.encode() not in gzip.decompress(path.read_bytes())
    assert wb.generate(wb.connect(path), "the cat", WARM, **PLAIN).text == text
    with pytest.raises(wb.WorkbenchError, match="is a recording"):
        wb.generate(wb.connect(path), "the dog", WARM, **PLAIN)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("answer", [{}, {"tokens": [1]}, {"tokens": [{"id": 1, "piece": [300]}]}])
def test_tokens_in_an_unknown_shape_are_the_servers_fault(mock, answer):
    mock.pages = {"/props": {"default_generation_settings": {}}}  # As llama.cpp has.
    mock.failure = lambda handler, body: handler.reply(200, answer)
    with pytest.raises(wb.WorkbenchError, match="gave an answer that cannot be read"):
        wb.generate(wb.connect(mock.url), "the cat", chat=False)
