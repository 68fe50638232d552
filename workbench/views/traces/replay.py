"""A replay, and the words for what it found, which the tuner shares."""

from collections.abc import Callable, Sequence

from workbench.sampling.partial.unknown import Unknown
from workbench.traces.replay import Replay, ReplayStep
from workbench.views import text, theme
from workbench.views.sampling.sampler import settings_line
from workbench.views.theme import Html, tag
from workbench.views.traces.step import account, explanation_html
from workbench.views.traces.trace import seed_fact


def replay_html(replay: Replay) -> Html:
    """The old text, marked where the new sampler would leave it, and that step in full."""
    at, steps = earliest(replay.diverges_at), list(text.pieces(replay.trace))[: len(replay)]
    chosen = text.chosen(step for step, _ in steps)
    barred = [index for index in chosen if replay[index].possible is False]
    marks = dict.fromkeys(barred, ("impossible",)) | {at: ("diverges",)}
    spans = (text.span(step, piece, *marks.get(step.index, ())) for step, piece in steps)
    used = {mark for step, _ in steps for mark in text.marks_of(step)}
    if at is None:
        said = theme.note(unchanged(len(steps), chosen, barred))
    elif replay.undecided:
        said = theme.note(change(replay, replay.diverges_at))
    else:
        later = theme.muted(" Later steps are conditional on the old text.")
        said = theme.warning(change(replay, at), ".", later)
    return theme.card(
        "Replay",
        said,
        tag("div", text.passage(spans), cls="wb-replay"),
        text.key(used | {"impossible"} if barred else used),
        None if at is None else account(replay[at].explanation, replay[at].old_token),
        facts=[settings_line(replay.sampler), seed_fact(replay.trace)],
        css=text.CSS,
    )


def replay_step_html(step: ReplayStep) -> Html:
    """The account that the replayed sampler gives of a step."""
    return explanation_html(step.explanation)


def earliest(at: int | None) -> int | None:
    """The first step that may change, of a `diverges_at` that may be `Unknown`."""
    return int(at.low) if isinstance(at, Unknown) else at


def change(replay: Replay, at: int, name: Callable[[int], object] = "step {:,}".format) -> Html:
    """Where the text first changes, or may if that is `Unknown`. `name` shows a step's number."""
    if not isinstance(at, Unknown):
        step = replay[at]
        old = theme.token(step.old_text)
        new = "another token" if step.token is None else theme.token(step.text, theme.RED)
        return tag("span", "The text would change at ", name(at), ": ", old, " → ", new)
    first = int(at.low)
    why = "the draw was the server's" if replay.trace[first].served else "too few tokens were kept"
    words = ["Whether the text changes at ", name(first), f" is unknown: {why}."]
    if at.high < len(replay):
        words += [" It does by ", name(int(at.high)), "."]
    return tag("span", *words)


def unchanged(length: int, chosen: Sequence[int], barred: Sequence[int]) -> str:
    """What it means that a replay never diverges, given the steps that the user chose."""
    if not chosen:
        return "This setting changes nothing in the text."
    if len(chosen) < length:
        return f"This setting changes nothing after your choice at step {chosen[-1]:,}."
    if barred:
        return f"This setting could never draw {len(barred):,} of these {length:,} tokens."
    return "This setting could draw every one of these tokens."
