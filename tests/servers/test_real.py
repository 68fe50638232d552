"""The real servers: live under `make servers`, and otherwise from their recorded answers.

`WORKBENCH_RECORD=1 make servers` records them again, as any change to a request needs.
"""

import gzip
import os
import shlex
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

import workbench as wb
from benchmarks.peers import live
from tests.support import ROOT
from workbench.servers.apis.base import Call
from workbench.servers.chunks import read_chunk

NO_MIN_P = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;xtc;temperature"
STARTERS = {
    "llama.cpp": live.llama_server,
    "ollama": live.ollama,
    "ollama-go": lambda folder: live.ollama(folder, go_engine=True),
    "mlx-lm": live.mlx_lm_server,
    "llama.cpp-no-min-p": lambda folder: live.llama_server(folder, "--samplers", NO_MIN_P),
}
CAPITAL, EMOJI = "The capital of France is", "😀🦊😀🦊😀🦊😀"
HOT = wb.Sampler(temperature=2, top_k=10, top_p=0.8)
GREEDY = wb.Sampler(temperature=0)
# " five" is its likeliest next word, and last came more than 64 tokens ago.
FAR = f"Take five{' and so on' * 25}. Count: one two three four"


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    if "WORKBENCH_SERVERS" not in os.environ:
        pytest.skip("`make servers` installs the servers and runs this")
    from benchmarks.peers.gguf_file import write_gguf

    request.getfixturevalue("smol")  # Downloads it, since mlx_lm.server is started offline.
    path = tmp_path_factory.mktemp("servers")
    # conda-forge's llama.cpp runs float32 four times as fast as bfloat16, and rounds far less.
    write_gguf(live.MODEL, path / "smol.gguf", float32=True)
    yield path
    shutil.rmtree(path)


@pytest.fixture(params=["recorded", pytest.param("live", marks=pytest.mark.live)])
def connected(request):
    @contextmanager
    def connect(name):
        path = ROOT / f"data/servers/{name}.json.gz"
        if request.param == "recorded":
            yield wb.connect(path)
            return
        folder, record = request.getfixturevalue("folder"), "WORKBENCH_RECORD" in os.environ
        with STARTERS[name](folder) as url:
            yield (server := wb.connect(url, record=record))
        if record:
            server.save(path)
            text = gzip.decompress(path.read_bytes()).replace(bytes(folder), b"~")
            path.write_bytes(gzip.compress(text, mtime=0))

    return connect


def check_runs(server):
    trace = wb.generate(server, CAPITAL, HOT, chat=False, max_tokens=8, seed=1)
    assert trace.sampler == HOT.with_engine(server.engine)
    assert "".join(step.text for step in trace) == trace.text
    assert all(step.final_prob != 0 for step in trace)
    assert 0.35 < np.exp(trace[0].evidence.logprobs.max()) < 0.55  # " Paris"
    branch = wb.branch(server, trace, 0, " the", sampler=GREEDY, max_tokens=3)
    assert branch.text.startswith(" the capital")


def check_tuner(server):
    tuner = wb.tune(wb.generate(server, CAPITAL, HOT, chat=False, max_tokens=3, seed=1), server)
    assert tuner.widget is not None
    tuner.sampler = tuner.sampler.replace(top_k=1)
    assert tuner.regenerate().text.startswith(" Paris")
    tuner.close()


def check_chat(server):
    stream = wb.stream(server, "Why is the sky blue?", max_tokens=12, seed=0)
    assert "".join(update.text for update in stream) == stream.trace.text
    assert (len(stream.trace), stream.trace.impossible) == (12, [])
    greedy = wb.generate(server, "Why is the sky blue?", GREEDY, max_tokens=6, seed=0)
    assert wb.branch(server, greedy, 3).text == greedy.text
    stop = "".join(step.text for step in greedy[2:4])
    stopped = wb.generate(server, "Why is the sky blue?", GREEDY, max_tokens=6, seed=0, stop=stop)
    assert stopped.text == greedy.text.partition(stop)[0]
    schema = {"type": "boolean"}
    answer = wb.generate(server, "Is it?", GREEDY, max_tokens=4, seed=0, json_schema=schema)
    assert answer.text.strip() in ("true", "false") and np.isnan(answer[0].final_prob)
    emoji = wb.generate(server, EMOJI, GREEDY, chat=False, max_tokens=9, seed=0)
    assert emoji.text.startswith("🦊😀")
    assert wb.branch(server, emoji, len(emoji), max_tokens=3).text.startswith(emoji.text)
    results = wb.sweep(server, [CAPITAL], [GREEDY], seeds=[0, 1], chat=False, max_tokens=1)
    assert results.to_frame().text.tolist() == [" Paris"] * 2


def test_llama_server(connected):
    with connected("llama.cpp") as server:
        check_runs(server)
        check_tuner(server)
        check_chat(server)
        first = wb.Sampler("vllm", **HOT.settings)  # Its order is sent along.
        trace = wb.generate(server, CAPITAL, first, chat=False, max_tokens=12, seed=1)
        assert trace.sampler.stages[0].name == "temperature" and not trace.impossible
        report = wb.probe(server)
    assert (report.engine, report.amiss) == ("llama.cpp", [])
    assert report.defaults == {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    assert report["default window"].value == (41, 98)


def test_a_stage_left_out_of_llama_server(connected):
    with connected("llama.cpp-no-min-p") as server:
        report = wb.probe(server, max_requests=80)
    assert (report.ignored, report.engine) == (["min_p"], None)


def test_ollama(connected):
    with connected("ollama") as server:
        assert server.engine == "ollama"
        check_runs(server)
        check_tuner(server)
        check_chat(server)
        report = wb.probe(server)
    assert (report.engine, report.ignored) == ("ollama", [])
    assert report.defaults == {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}


def test_ollamas_go_engine(connected):
    with connected("ollama-go") as server:
        assert server.engine == "ollama-go"
        check_runs(server)
        # As in the notebook, which plays this recording.
        wb.generate(server, "Why is the sky blue?", max_tokens=24, seed=0)
        texts = {
            wb.generate(
                server, "one two one two one", sampler, chat=False, max_tokens=8, seed=0
            ).text
            for sampler in wb.grid(temperature=0, repeat_penalty=[1.0, 2.0])
        }
        report = wb.probe(server)
    assert len(texts) == 1 and report.engine == "ollama-go"
    assert report.ignored == [
        "typical_p",
        "repeat_penalty",
        "presence_penalty",
        "frequency_penalty",
    ]


def test_mlx_lm_server(connected):
    with connected("mlx-lm") as server:
        assert server.engine == "mlx-lm"
        check_runs(server)
        wild = wb.generate(
            server, CAPITAL, wb.Sampler(temperature=3), chat=False, max_tokens=3, seed=0
        )
        assert "".join(step.text for step in wild).strip() == wild.text.strip()
        # Stock mlx-lm is slow on a CPU, so only its recording has a whole probe.
        whole = server.api.http.playback or server.api.http.recorder
        report = wb.probe(server, max_requests=300 if whole else 45)
    assert (report["temperature"].answer, report.ignored) == ("honoured", [])
    if whole:
        assert (report.engine, report.amiss, report.defaults) == ("mlx-lm", [], {"temperature": 0})


@pytest.mark.live
def test_llama_server_samples_what_its_export_says(folder):
    sampler = wb.Sampler(
        logit_bias={2531: 1.0},
        presence_penalty=2,
        dry_multiplier=1,
        temperature=3,
        top_k=9,
        top_p=0.8,
    )
    export = wb.export_preset(sampler, "llama.cpp")
    with live.llama_server(folder, *shlex.split(export.text), "--logit-bias", "2531+1") as url:
        server = wb.connect(url, top=200)
        prompt = f"four three four five{' and so on' * 25}. Count one two three four three four"
        trace = wb.generate(server, prompt, GREEDY, chat=False, max_tokens=1)
        asked = {"prompt": prompt, "n_predict": 1, "n_probs": 50, "post_sampling_probs": True}
        (step,) = server.api.http.post("/completion", asked)["completion_probabilities"]
    logits, real = np.full(49152, -np.inf), np.zeros(49152)
    logits[trace[0].evidence.ids] = trace[0].evidence.logprobs
    for listed in step["top_probs"]:
        real[listed["id"]] = listed["prob"]
    assert list(export.dropped) == ["logit_bias"]
    for ours in (sampler.replace(logit_bias=None), export.sampler):
        said = ours.probs(logits, trace.prompt_tokens, vocabulary=trace.vocabulary)
        np.testing.assert_allclose(said, real, atol=0.01)


@pytest.mark.live
def test_ollama_samples_what_its_export_says(folder, smol):
    sampler = wb.Sampler(repeat_penalty=1.5, temperature=2, top_p=0.8, top_k=40)
    export = wb.export_preset(sampler, "modelfile")
    with live.ollama(folder, parameters=export.text) as url:
        api = wb.connect(url).api
        for prompt in (CAPITAL, FAR):
            trace = wb.generate(smol, prompt, chat=False, max_tokens=1)
            probs = export.sampler.probs(trace.logits(0), trace.prompt_tokens)
            kept = {smol.vocabulary.decode([token]) for token in np.flatnonzero(probs)}
            answers = (next(api.answers(Call(prompt, {}, 1, seed))) for seed in range(25))
            drawn = {read_chunk(answer).text for answer in answers}
            assert len(drawn) > 1 and drawn <= kept and " five" not in drawn
