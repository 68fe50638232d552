"""Saved responses. The fixtures are real: SmolLM2-135M-Instruct on llama-server b9222, Ollama 0.24
and mlx_lm.server 0.32. The bodies written out below follow OpenAI's API reference."""

import gzip
import json
import math
from pathlib import Path

import pytest

import workbench as wb
from workbench.sampling.partial.unknown import bounds

RESPONSES = Path(__file__).parent / "fixtures" / "responses"
SEINE = [" located", " on", " the", " river", " Se"]
TOKENS = {
    "llama-completion.json": SEINE,
    "llama-completion.sse": SEINE,
    "llama-openai-completion.json": SEINE,
    "llama-openai-completion.sse": SEINE,
    "llama-openai-chat.json": ["A", " well", "-", "timed", " hello"],
    "llama-openai-chat.sse": ["A", "ha", "!", " Say", " hi"],
    "ollama-generate.json": [" Le", " Grand", " Ch", "amb", "re"],
    "ollama-generate.jsonl": [" Le", " Grand", " Ch", "amb", "re"],
    "ollama-chat.json": ["G", "reet", "ings", ",", " mate"],
    "ollama-chat.jsonl": ["G", "reet", "ings", ",", " mate"],
    "ollama-openai-chat.json": ["E", "a", "ah", " hi", "!"],
    "ollama-openai-chat.sse": ["E", "a", "ah", " hi", "!"],
    "mlx-lm-chat.json": ["Hello", "!", " I"],  # Its own entries say "Hey", "," and an emoji.
}


def body_of(name):
    return json.loads((RESPONSES / name).read_text())


@pytest.fixture
def opened(tmp_path):
    def open_(content, name="response.json", **options):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text)
        return wb.load_trace(tmp_path / name, **options)

    return open_


def entry(token, prob, *others):
    def listed(text, p):
        return {"token": text, "logprob": math.log(p) if p else -9999.0, "bytes": None}

    return listed(token, prob) | {"top_logprobs": [listed(*other) for other in others]}


def chat(*answers, **message):
    return {
        "choices": [
            {
                "index": index,
                "message": {"content": "".join(e["token"] for e in entries), **message},
                "logprobs": {"content": entries},
                "finish_reason": "stop",
            }
            for index, entries in enumerate(answers)
        ]
    }


@pytest.mark.parametrize("name", TOKENS)
def test_a_real_response_opens_shows_itself_and_is_saved_whole(name, tmp_path):
    trace = wb.load_trace(RESPONSES / name)
    assert [step.text for step in trace] == TOKENS[name]
    assert (trace.text, trace.finish_reason) == ("".join(TOKENS[name]), "max_tokens")
    assert trace.sampler_known == name.startswith("llama-completion")
    assert "nan" not in trace._repr_html_() + trace[0]._repr_html_() + repr(trace[0].explanation)
    trace.save(tmp_path / "saved")
    loaded = wb.load_trace(tmp_path / "saved")
    assert (loaded.vocabulary, loaded._repr_html_()) == (trace.vocabulary, trace._repr_html_())


@pytest.mark.parametrize(
    ("name", "key"),
    [("llama-completion.json", "completion_probabilities"), ("ollama-emoji.json", "logprobs")],
)
def test_the_probabilities_are_the_servers_own(name, key):
    for step, given in zip(wb.load_trace(RESPONSES / name), body_of(name)[key], strict=True):
        listed = {given["logprob"], *(other["logprob"] for other in given["top_logprobs"])}
        assert step.surprise == -given["logprob"]
        assert set(step.evidence.logprobs) == listed
        assert step.evidence.unseen == pytest.approx(1 - sum(map(math.exp, listed)))


def test_the_settings_in_a_response_predict_what_llama_cpp_drew_from():
    trace = wb.load_trace(RESPONSES / "llama-completion.json")
    expected = wb.Sampler("llama.cpp", temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
    assert (trace.sampler, trace.seed) == (expected, 1)
    assert trace.meta["prompt"] == "The capital of France is"
    finals = body_of("llama-post-sampling.json")["completion_probabilities"]
    assert trace[0].final_prob == pytest.approx(finals[0]["prob"], abs=1e-4)
    for step, final in zip(trace, finals, strict=True):
        low, high = bounds(step.final_prob)
        assert low - 0.002 <= final["prob"] <= high + 0.002


def test_llama_cpps_order_and_biases_are_read(opened):
    body = body_of("llama-completion.json")
    biases = [{"bias": None, "token": 7042}, {"bias": 1.5, "token": 3}]
    body["generation_settings"] |= {"samplers": ["temperature", "top_k"], "logit_bias": biases}
    sampler = opened(body).sampler
    assert [stage.name for stage in sampler.stages] == ["logit_bias", "temperature", "top_k"]
    assert sampler.settings["logit_bias"] == {3: 1.5, 7042: -math.inf}
    body["generation_settings"]["grammar"] = 'root ::= "a"'
    assert not opened(body).sampler_known


def test_without_settings_nothing_is_claimed_about_the_sampler():
    trace = wb.load_trace(RESPONSES / "ollama-generate.json")
    assert trace.to_frame().final_prob.isna().all()
    assert "settings unknown" in trace._repr_html_()
    assert bounds(trace.replay(wb.Sampler()).diverges_at) == (0, math.inf)
    assert trace.replay(wb.Sampler(temperature=0)).diverges_at == 0
    with pytest.raises(wb.WorkbenchError, match="Give the settings"):
        wb.compare_engines(trace)
    comparison = wb.compare_engines(trace, top_k=2, temperature=2, min_p=0.3)
    assert comparison.distance("transformers", "llama.cpp") > 0


@pytest.mark.parametrize("name", ["llama-emoji.json", "llama-emoji.sse"])
def test_tokens_that_llama_cpp_skips_have_an_unknown_probability(name):
    trace = wb.load_trace(RESPONSES / name)
    assert trace.vocabulary.decode(trace.tokens) == trace.text == "🦊😀"
    assert [isinstance(step.raw_prob, wb.Unknown) for step in trace] == [True, False] * 2
    assert "nan" not in trace._repr_html_()
    assert len(trace.plot().axes) == 3


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("llama-no-logprobs.json", '"n_probs": 20'),
        ("ollama-no-logprobs.json", '"logprobs": true and "top_logprobs"'),
        ("mlx-lm-chat.sse", "no logprobs"),
        ("llama-post-sampling.json", 'without "post_sampling_probs"'),
        ("llama-post-sampling.sse", 'without "post_sampling_probs"'),
        ("mlx-lm-completion.json", "does not say which tokens it drew"),
    ],
)
def test_a_response_without_the_models_logprobs_says_what_to_ask_for(name, remedy):
    with pytest.raises(wb.WorkbenchError, match=remedy):
        wb.load_trace(RESPONSES / name)


def test_openais_sentinel_and_empty_alternatives(opened):
    rare, sure, open_ = opened(
        chat([entry("x", 0, ("a", 0.5), ("b", 0.2)), entry("y", 0.9), entry("z", 0.1)])
    )
    assert bounds(rare.raw_prob) == pytest.approx((0, 0.2))
    assert bounds(rare.rank)[0] == 3
    assert (sure.raw_prob, sure.rank) == (pytest.approx(0.9), 1)
    assert isinstance(open_.rank, wb.Unknown)


def test_the_completions_format_lists_the_drawn_token_at_any_rank(opened):
    half, quarter, rare = map(math.log, (0.5, 0.25, 0.001))
    logprobs = {
        "tokens": ["Hi", "bytes: \\xe2\\x80", "bytes:\\x94"],
        "token_logprobs": [None, rare, quarter],
        "top_logprobs": [
            None,
            {"a": half, "b": quarter, "bytes: \\xe2\\x80": rare},
            {"a": half, "bytes:\\x94": quarter},
        ],
    }
    trace = opened({"choices": [{"text": "Hi —", "logprobs": logprobs, "finish_reason": "length"}]})
    assert trace.vocabulary.decode(trace.tokens) == "Hi —"
    assert isinstance(trace[0].raw_prob, wb.Unknown)
    assert (bounds(trace[1].rank)[0], isinstance(trace[1].rank, wb.Unknown)) == (3, True)
    assert trace[2].rank == 2


def test_choices_thinking_and_tool_calls(opened):
    assert opened(chat([entry("a", 0.5)], [entry("b", 0.5)]), choice=1).text == "b"
    with pytest.raises(wb.WorkbenchError, match="choice 2"):
        opened(chat([entry("a", 0.5)]), choice=2)
    entries = [entry(text, 0.5) for text in ("<think>", "hm", "</think>", "ok")]
    calls = [{"function": {"name": "add", "arguments": '{"a": 1}'}}]
    trace = opened(chat(entries, content="ok", reasoning_content="hm", tool_calls=calls))
    assert (trace.thinking, trace.answer, trace.text) == ("hm", "ok", "<think>hm</think>ok")
    assert (trace[1].segment, trace[3].segment) == ("thinking", "text")
    assert trace.tool_calls == [{"name": "add", "arguments": {"a": 1}}]


def test_a_stream_opens_however_it_was_saved(opened, tmp_path):
    events = (RESPONSES / "llama-openai-completion.sse").read_text()
    chunks = [json.loads(line[6:]) for line in events.split("\n") if line.startswith("data: {")]
    for text in (
        "\ufeff" + events.replace("\n", "\r\n"),
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + events,
        json.dumps(chunks, indent=2),
        "\n\n".join(map(json.dumps, chunks)),
    ):
        assert [step.text for step in opened(text, "saved.txt")] == SEINE
    (tmp_path / "saved.gz").write_bytes(gzip.compress(events.encode()))
    assert len(wb.load_trace(tmp_path / "saved.gz")) == 5


def test_a_stream_that_breaks_off_keeps_its_tokens_and_says_so(opened):
    lines = (RESPONSES / "ollama-generate.jsonl").read_text().splitlines()
    for last, error in [(lines[2][:40], "cut short"), ('{"error": "no memory"}', "no memory")]:
        trace = opened("\n".join([*lines[:2], last]))
        assert (trace.text, trace.finish_reason) == (" Le Grand", "error")
        assert error in trace.error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"error": {"message": "Bad key"}}, "Bad key"),
        ({"messages": [], "temperature": 1}, "wb.load_preset"),
        ({"choices": [{"logprobs": {"content": [{"token": "a"}]}}]}, "not laid out"),
        ({"choices": [{"logprobs": {"content": [{"token": "a", "logprob": "x"}]}}]}, "not laid"),
        ([1, 2], "not laid out"),
        (chat([entry("a", 0.9, ("a", 0.9), ("b", 0.9))]), "add up to 1.8"),
        ([chat([entry("a", 0.5)])] * 2, "several responses"),
        ('{"choices": [', "not valid JSON"),
    ],
)
def test_what_is_no_response_is_refused_by_name(opened, content, message):
    with pytest.raises(wb.WorkbenchError, match=f"response.json.*{message}"):
        opened(content)


def test_text_that_has_no_logprobs_is_shown_and_labelled(opened):
    assert "do not spell" not in opened(chat([entry("a", 0.5)]))._repr_html_()
    page = opened(chat([entry("a", 0.5)], content="a zebra"))._repr_html_()
    assert "do not spell" in page
    assert "zebra" in page
