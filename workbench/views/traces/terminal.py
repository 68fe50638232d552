"""A trace for a terminal."""

from workbench.sampling.partial.unknown import bounds
from workbench.traces.step import Step
from workbench.traces.trace import Trace
from workbench.views import text
from workbench.views.theme import number, percent, printable, visible
from workbench.views.traces.trace import facts_of, leaders

MAX_ROWS = 12
_SHADES = (230, 229, 222, 215, 208)  # Pale yellow to orange, of the 256 terminal colours.
_HEADER = f"{'step':>5}  {'token':<16}{'model':>7}{'final':>8}{'left':>8}  rivals"


def trace_text(trace: Trace, colour: bool = False) -> str:
    """The most surprising steps with their rivals; with `colour`, after the text in colour."""
    lines = []
    if colour and len(trace):
        lines.append("".join(_shaded(piece, step.surprise) for step, piece in text.pieces(trace)))
        scale = "".join(_shaded(f" {nats} ", nats) for nats in range(text.FULL_SURPRISE + 1))
        lines += [f"surprise in nats: {scale}", ""]
    steps = sorted(trace, key=lambda step: -bounds(step.surprise)[0])[:MAX_ROWS]
    if len(steps) < len(trace):
        lines.append(f"The {len(steps)} most surprising steps (✕ names what removed a rival):")
    if steps:
        lines += [_HEADER, *map(_row, sorted(steps, key=lambda step: step.index)), ""]
    lines.append(printable(" · ".join(facts_of(trace))))
    ignored = trace.sampler.ignored.items()
    lines += [printable(f"{name} is ignored: {reason}") for name, reason in ignored]
    return "\n".join(lines)


def _row(step: Step) -> str:
    rivals = [
        f"{visible(other.text)} {percent(other.raw_prob)}"
        + (f" ✕{other.removed_by}" if other.removed_by else "")
        for other in (leaders(step, 3) if step.recorded else ())
        if other.id != step.token
    ]
    figures = (
        f"{percent(step.raw_prob):>7} {percent(step.final_prob):>7} {number(step.survivors):>7}"
    )
    return f"{step.index:>5}  {visible(step.text):<16}{figures}  {printable('  '.join(rivals))}"


def _shaded(piece: str, surprise: float) -> str:
    """A model's text never reaches the terminal as control codes."""
    level = round(min(bounds(surprise)[0] / text.FULL_SURPRISE, 1) * len(_SHADES))
    shown = printable(piece, keep="\n\t")
    if not level:
        return shown.replace("\n", "↵\n")
    on, off = f"\x1b[38;5;16;48;5;{_SHADES[level - 1]}m", "\x1b[0m"
    return on + shown.replace("\n", f"↵{off}\n{on}") + off
