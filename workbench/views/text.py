"""Tokens as running text: the part that the trace view and the tuner share."""

import codecs
from collections.abc import Iterable, Iterator

from workbench.traces.step import Step
from workbench.traces.trace import Trace
from workbench.views import theme
from workbench.views.theme import Html, tag

CSS = theme.stylesheet("views/text.css")
FULL_SURPRISE = 6  # Nats at which the colour is strongest: a chance of 1 in 400.
PART = "◦"  # Stands for a token that ends no character.
MARKS = {
    "thinking": "thinking",
    "tool_call": "tool call",
    "stop": "stop string",
    "eos": "end token",
    "forced": "forced",
    "drafted": "drafted",
    "impossible": "the sampler could never draw it",
}
ENDINGS = {
    None: "running",
    "eos": "ended by the model",
    "stop": "reached a stop string",
    "grammar": "grammar complete",
    "max_tokens": "cut at max_tokens",
    "context_limit": "reached the model's context limit",
    "scored": "scored text",
}
_BREAK = "<wbr>"
# Real spaces and line breaks stay, so that the text wraps, copies and runs right to left.
_WHITESPACE = str.maketrans({" ": f"{_BREAK}<i> </i>", "\n": "<u>↵</u>\n", "\t": "<u>⇥</u>"})


def spelled(trace: Trace, step: int, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens` if written from `step`. A split character goes to its last token."""
    if trace.vocabulary is None:
        return (f" {trace.label(token)}" for token in tokens)
    raw = trace.vocabulary.pieces
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    for before in trace[max(step - 3, 0) : step]:  # A character is at most four bytes.
        decoder.decode(raw[before.token])
    return (decoder.decode(raw[token]) or PART for token in tokens)


def pieces(trace: Trace, start: int = 0) -> Iterator[tuple[Step, str]]:
    """Each step from `start`, with its text."""
    steps = trace[start:]
    return zip(steps, spelled(trace, start, (step.token for step in steps)), strict=True)


def excerpt(trace: Trace, start: int, stop: int) -> str:
    """The text of some steps in one line, or their ids if there is no tokenizer."""
    tokens = [step.token for step in trace[start:stop]]
    words = trace.vocabulary.decode(tokens) if trace.vocabulary else " ".join(map(str, tokens))
    return theme.one_line(words)


def marks_of(step: Step) -> list[str]:
    """The keys of `MARKS` that hold for a step, whichever sampler is tried on it."""
    dictated = step.recorded and step.forced_by is not None
    holds = {
        "forced": step.origin == "forced" or dictated,
        "drafted": step.origin == "drafted",
    }
    return [mark for mark in MARKS if holds.get(mark, step.segment == mark)]


def span(step: Step, piece: str, *classes: str, tip: str | None = None, style: str = "") -> Html:
    """One token, coloured by surprise."""
    names = " ".join(f"wb-{name}" for name in ("t", *marks_of(step), *classes))
    return shaded(piece, theme.heat(step.surprise / FULL_SURPRISE), names, tip, style)


def shaded(piece: str, colour: str, classes: str, tip: str | None, style: str = "") -> Html:
    """One token on a colour, which is inline so that it outlives Jupyter's sanitizer."""
    markup = theme.escape(theme.printable(piece, keep="\n\t")).translate(_WHITESPACE)
    inner = Html(markup.removeprefix(_BREAK))  # A leading break goes outside the token's box.
    content = inner if tip is None else tag("span", inner, title=tip)
    token = tag("span", content, cls=classes, style=f"background-color:{colour}{style}")
    return Html(_BREAK * markup.startswith(_BREAK) + token)


def passage(spans: Iterable[Html]) -> Html:
    """The box that holds the tokens."""
    return tag("div", *spans, cls="wb-text", style="white-space:pre-wrap")


def key(marks: Iterable[str] = ()) -> Html:
    """The legend of the colours, and of the marks in use."""
    used = set(marks)
    samples = (tag("span", words, cls=f"wb-{m}") for m, words in MARKS.items() if m in used)
    return theme.legend({}, theme.ramp("surprise 0", f"{FULL_SURPRISE}+ nats"), *samples)


def chosen(steps: Iterable[Step]) -> list[int]:
    """The steps whose token came from the user. A sampler cannot change it, only rule it out."""
    return [step.index for step in steps if step.origin in ("forced", "given")]


def ending(trace: Trace) -> str:
    """Why the run ended, in words."""
    words = ENDINGS.get(trace.finish_reason) or str(trace.finish_reason)
    if trace.finish_reason == "stop" and len(trace) and trace[-1].served:
        words = "ended by the model or a stop string"  # Most servers have one word for both.
    return f"{words}, with the grammar unfinished" if trace.cut_short else words


def model_name(trace: Trace) -> str:
    """The name of the model that wrote a trace, without its owner or folder."""
    return str(trace.meta.get("model", "")).rpartition("/")[2]


def prompt_text(trace: Trace) -> str:
    """The prompt as it was typed, or else as the model saw it."""
    if typed := trace.meta.get("prompt"):
        return typed
    tokens = trace.prompt_tokens
    return trace.vocabulary.decode(tokens) if trace.vocabulary else str(tokens)
