"""The HTML of the tuner's panels."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.sampling.explanation import Explanation
from workbench.traces.replay import Replay, ReplayStep
from workbench.traces.summary import Alternative
from workbench.traces.trace import Trace
from workbench.views import text, theme
from workbench.views.sampling.sampler import differences, setting_notes, settings_line
from workbench.views.theme import Html, muted, tag
from workbench.views.traces import step as step_view
from workbench.views.traces.replay import change
from workbench.widgets.controls import PRIMARY, button
from workbench.widgets.tuner.branches import Branch, Pinned, comparable, depth_first, parting

_FOUND = 6  # Matches of a search that are shown.
_PREVIEW = 12  # Tokens of a branch that its row shows.


def candidates(
    now: ReplayStep,
    own: Explanation,
    pinned: Explanation | None,
    found: Sequence[int] | None,
    live: bool,
) -> Html:
    """The leading tokens, or those that a search `found`, under setting B and any pinned A."""
    if found is None:
        wanted = [now.old_token] if pinned is None else [now.old_token, pinned.token]
        fates = step_view.contenders(own, *wanted)
    elif found:  # The likeliest matches, and the closest in spelling.
        logits = own.raw.logits_of(found).astype(float)  # NaN, for an unlisted token, sorts last.
        likeliest = [found[place] for place in np.argsort(-logits, kind="stable")[:_FOUND]]
        fates = [own.fate(token) for token in dict.fromkeys([*likeliest, found[0]])]
    else:
        return muted("No token contains that. Try its first few characters.")
    ends = {"final": [step_view.as_alternative(fate) for fate in fates]}
    if pinned is not None:
        ends = {
            "A": [step_view.as_alternative(pinned.fate(f.token)) for f in fates],
            "B": ends["final"],
        }

    def chip(token: Alternative) -> Html:
        label = theme.token(token.text)
        help = f"Branch: write token {token.id} here and go on"
        call = ("branch", token.id, now.index)
        return button(label, help, call, "wb-plain wb-chip") if live else label

    badges = step_view.roles(now.old_token, now.token)
    if pinned is not None and pinned.token != now.token:
        draws = {pinned.token: ("A draws", theme.PURPLE), now.token: ("B draws", theme.BLUE)}
        badges |= {token: theme.badge(*said) for token, said in draws.items() if token is not None}
    table = step_view.candidates(ends, badges, chip, "click to branch" if live else "token")
    return table if found is None else theme.join([table, theme.note(str(fates[0]))])


def account(candidates: Html, funnel: Html) -> Html:
    """Two cells of the grid that the branches share."""
    return theme.join([tag("div", candidates, cls="wb-candidates"), funnel])


def step_title(trace: Trace, index: int, diverges_at: int | None) -> Html:
    """The selected step, with whatever the reader must know to read it rightly."""
    step = trace[index]
    remarks = [muted(f"{step.surprise:.2f} nats of surprise")]
    if step.evidence:
        remarks.append(muted(f"· {theme.percent(step.evidence.unseen)} of the mass unseen"))
    if diverges_at is not None and index > diverges_at:
        why = "This setting might not have written the text that leads here"
        remarks.append(theme.badge("conditional on the old text", theme.ORANGE, why))
    elif step.origin != "sampled":
        remarks.append(theme.badge(step.origin, theme.PURPLE))
    return theme.join(
        [tag("b", f"Step {index:,}"), theme.token(step.text, theme.BLUE), *remarks], " "
    )


def changed(replay: Replay, at: int, live: bool) -> Html:
    """The verdict when the text would change, or may, with what to do about it."""
    help = "Keep the text before that step, and write the rest with this setting"
    again = button("Regenerate from there", help, ("regenerate",), PRIMARY)
    remedy = again if live else muted("Writing on needs a model.")
    return theme.join([change(replay, at, _step_link), remedy], " ")


def steady(sentence: str, resumable: bool) -> Html:
    """The verdict when nothing would change."""
    resume = button("Go on", "Finish what Stop cut short", ("resume",)) if resumable else None
    return theme.join([muted(sentence), resume], " ")


def sides(a: Pinned, b: Pinned) -> tuple[Html, Html]:
    """The titles of a comparison: how each setting differs, and where their texts part."""
    remark = None
    if not comparable(a.trace, b.trace):
        remark = theme.badge("another prompt or seed", theme.ORANGE)
    elif (at := parting(a.trace, b.trace)) is not None:
        remark = _step_link(at, "parts at ")

    def title(badge: Html, own: Pinned, other: Pinned, last: Html | None) -> Html:
        words = differences(own.sampler, other.sampler)
        line = tag("span", words, cls="wb-muted wb-cut", title=settings_line(own.sampler))
        return theme.join([badge, line, last], " ")

    first, second = theme.badge("A", theme.PURPLE), theme.badge("B", theme.BLUE)
    return title(first, a, b, None), title(second, b, a, remark)


def tree(branches: Sequence[Branch], current: Trace) -> Html:
    """How the current text ended, then a row per branch: how it begins, and where it lies."""
    longest = max([1, *(len(branch.trace) for branch in branches)])
    rows = []
    for number, depth in depth_first(branches):
        trace, parent, start = branches[number]
        extent = (
            f"margin-left:{start / longest:.1%};width:{max(len(trace) - start, 0) / longest:.1%}"
        )
        words = text.excerpt(trace, start, start + _PREVIEW) if start < len(trace) else "…"
        fork = None if parent is None else muted("\u2003" * min(depth - 1, 8), f"└ {start} ")
        label = tag("span", fork, tag("bdi", words), cls="wb-cut")
        lane = tag("span", tag("span", style=extent), cls="wb-track")
        help = f"{settings_line(trace.sampler)}; seed {trace.seed}; {len(trace):,} tokens"
        cls = "wb-plain wb-branch" + " wb-current" * (trace is current)
        rows.append(button(theme.join([label, lane]), help, ("show", number), cls))
    ending = f"{len(current):,} tokens, {text.ending(current)}"
    status = tag("span", ending, cls="wb-status wb-cut", title=ending)
    return theme.join([theme.heading(theme.join(["Branches", status], " ")), *rows])


def export(source: str, dropped: Mapping[str, str]) -> Html:
    """A setting to copy, with what its format cannot say."""
    copy = tag("button", "Copy", cls="wb-button", title="Copy to the clipboard")
    return theme.join([tag("pre", source), copy, *setting_notes(dropped, "left out")])


def _step_link(step: int, prefix: str = "") -> Html:
    return button(f"{prefix}step {step:,}", "Look at that step", ("select", step), "wb-link")
