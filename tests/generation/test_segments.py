from importlib import import_module
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import examples
from workbench.generation.segments import Segmenter
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.transcript import Event, merged

CALL = '{"name": "add", "arguments": {"a": 1}}'


def markers(parser="json_tools"):
    module = import_module(f"mlx_lm.tool_parsers.{parser}")
    return SimpleNamespace(
        think_start="<think>",
        think_end="</think>",
        tool_start=module.tool_call_start,
        tool_end=module.tool_call_end,
        tool_parser=module.parse_tool_call,
    )


def run(*pieces, parser="json_tools", **options):
    """Stream the pieces as the decode loop does. The piece "<eos>" is the EOS token."""
    pieces = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    eos = [token for token, piece in enumerate(pieces) if piece == b"<eos>"]
    segmenter = Segmenter(Vocabulary(pieces, eos), markers(parser), **options)
    events = []
    for token in range(len(pieces)):
        events += segmenter.push(token)
        if segmenter.stopped:
            break
    events += segmenter.close()
    transcript = segmenter.transcript()
    assert list(transcript.events) == merged(events)
    return transcript


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "<", "</t", "é", "🙂"]
FRAGMENTS += ["a", "b", "ab", "c"]
outputs = st.lists(
    st.sampled_from([text.encode() for text in FRAGMENTS] + [b"\xf0\x9f", b"\xff"]), max_size=14
).map(b"".join)
stops = st.lists(st.sampled_from(["abc", "b", "aab", "🙂a", "k>c", "</think>", "cc"]), max_size=3)


@settings(max_examples=examples(200))
@given(outputs, stops, st.booleans(), st.data())
def test_events_do_not_depend_on_how_the_text_is_cut(output, stop, in_thinking, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    pieces = [output[start:end] for start, end in pairwise([0, *cuts, len(output)])]
    whole = run(output, stop=stop, in_thinking=in_thinking)
    for cut in (pieces, [bytes([byte]) for byte in output]):
        other = run(*cut, stop=stop, in_thinking=in_thinking)
        assert (other.text, other.events) == (whole.text, whole.events)


@settings(max_examples=examples(200))
@given(outputs, stops)
def test_text_ends_where_the_first_complete_stop_string_begins(output, stop):
    expected = text = output.decode(errors="replace")
    for end in range(len(text) + 1):
        if lengths := [len(string) for string in stop if text[:end].endswith(string)]:
            expected = text[: end - max(lengths)]
            break
    assert run(*[bytes([byte]) for byte in output], stop=stop).text == expected


def test_of_overlapping_stop_strings_the_one_complete_first_wins():
    assert run("xabc", stop=["abc", "b"]).text == run(*"xabc", stop=["abc", "b"]).text == "xa"
    assert run("xabc", stop=["c", "abc"]).text == "x"


def test_markers_inside_and_across_tokens_do_not_leak():
    transcript = run("Hi<th", "ink>hm", "m</", "think>So<tool", f"_call>{CALL}</tool_call>", "!")
    assert transcript.events == (
        Event("text", "Hi"),
        Event("thinking", "hmm"),
        Event("text", "So"),
        Event("tool_call", CALL, {"name": "add", "arguments": {"a": 1}}),
        Event("text", "!"),
    )
    assert transcript.segments == ("text", *["thinking"] * 3, "tool_call", "text")


def test_text_is_released_as_soon_as_it_is_certain():
    segmenter = Segmenter(Vocabulary([b"a<t", b"o ", b"EN"]), markers(), stop=["END"])
    released = ["".join(event.text for event in segmenter.push(token)) for token in range(3)]
    assert released == ["a", "<to ", ""]
    assert segmenter.close() == [Event("text", "EN")]


def test_a_prompt_that_opened_the_block_starts_in_thinking():
    transcript = run("<think>a</think>b</think>", in_thinking=True)
    assert transcript.events == (Event("thinking", "a"), Event("text", "b"))


def test_stop_and_eos_tokens_are_labelled_and_left_out_of_the_text():
    stopped = run("one E", "N", "D two", stop=["END"])
    assert (stopped.text, stopped.segments) == ("one ", ("text", "stop", "stop"))
    ended = run("a", "<eos>", "b", "<eos>")
    assert (ended.text, ended.segments) == ("a<eos>b", ("text", "text", "text", "eos"))


@pytest.mark.parametrize(
    ("body", "end", "reason"),
    [
        ('{"name": ', "</tool_call>", "Expecting value"),
        ("[1]", "</tool_call>", "needs a name"),
        ('{"name": "f", "arguments": 3}', "</tool_call>", "needs a name"),
        ("[" * 5000, "</tool_call>", "Malformed"),
        ("", "</tool_call>", "Expecting value"),
        (CALL, "", "ended inside"),
    ],
    ids=["cut", "list", "arguments", "deep", "empty", "unclosed"],
)
def test_a_malformed_call_stays_as_text_with_the_reason(body, end, reason):
    (event,) = run("<tool_call>", body, end).events
    assert (event.kind, event.text, event.call) == ("text", body, None)
    assert reason in event.error


def test_a_format_without_an_end_marker_gives_its_calls_at_the_end():
    transcript = run('[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "<eos>", parser="mistral")
    assert [event.call["name"] for event in transcript.events] == ["f", "g"]


def test_the_parser_gets_the_tools_to_type_its_arguments():
    tools = [{"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
    text = "<tool_call><function=f><parameter=n>3</parameter></function></tool_call>"
    (event,) = run(text, parser="qwen3_coder", tools=tools).events
    assert event.call == {"name": "f", "arguments": {"n": 3}}
