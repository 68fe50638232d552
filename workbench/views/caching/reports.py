"""Cards for a rewind, a prefix-cache lookup and a cache audit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.views import theme
from workbench.views.theme import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Html, badge, card, tag

if TYPE_CHECKING:  # Showing a rewind must not import Hypothesis.
    from workbench.caching.context import Rewind
    from workbench.caching.prefix.reuse import Reuse
    from workbench.testing.audit import Audit


def rewind_html(rewind: Rewind) -> Html:
    """Which tokens were kept, replayed and dropped."""
    spans = {
        "kept": (rewind.length - rewind.replayed, BLUE),
        "replayed": (rewind.replayed, ORANGE),
        "dropped": (rewind.dropped, GREY),
    }
    method = badge(rewind.method, BLUE if rewind.method == "trim" else ORANGE)
    return card("Rewind", _strip(spans), tag("div", str(rewind)), facts=[method])


def reuse_html(reuse: Reuse) -> Html:
    """How a prompt divides into reused and processed tokens, and where it parts from the cache."""
    spans = {
        "reused": (reuse.reused, BLUE),
        "stored, but processed again": (reuse.matched - reuse.reused, PURPLE),
        "new": (reuse.prompt_length - reuse.matched, ORANGE),
    }
    parting = None
    if reuse.reason == "diverged":
        shared = theme.token(reuse.before) if reuse.before else None
        sides = (("cache", reuse.stored, GREY), ("prompt", reuse.new, ORANGE))
        rows = [[side, theme.join([shared, theme.token(text, hue)])] for side, text, hue in sides]
        parting = theme.table(["", f"around token {reuse.matched:,}"], rows)
    outcome = lookup_badge(reuse.reused, reuse.prompt_length)
    facts = [outcome, f"{reuse.reused:,} of {reuse.prompt_length:,} tokens reused"]
    return card("Prefix cache", _strip(spans), tag("div", reuse.why), parting, facts=facts)


def is_hit(reused: int, prompt_length: int) -> bool:
    """Whether a lookup saved at least half the work. Any two chats share a few tokens."""
    return reused > 0 and 2 * reused >= prompt_length


def lookup_badge(reused: int, prompt_length: int) -> Html:
    """A lookup's outcome: hit, partial or miss."""
    if is_hit(reused, prompt_length):
        return badge("hit", BLUE)
    return badge("partial" if reused else "miss", ORANGE)


def audit_html(audit: Audit) -> Html:
    """The verdict, and the shortest sequence that goes wrong."""
    verdict = badge("passed", GREEN) if audit.passed else badge("failed", RED)
    steps = tag("ol", *(tag("li", str(step)) for step in audit.steps))
    summary = theme.note(audit.verdict, kind="info" if audit.passed else "error")
    facts = [verdict, audit.model, f"{audit.sequences:,} sequences tried"]
    return card("Cache audit", None if audit.passed else steps, summary, facts=facts)


def _strip(spans: dict[str, tuple[int, str]]) -> Html:
    """A bar of consecutive runs of tokens, with their counts as its key."""
    shown = {name: span for name, span in spans.items() if span[0]}
    total = sum(count for count, _ in shown.values())
    bar = theme.stack((count / total, colour) for count, colour in shown.values())
    key = theme.legend({f"{count:,} {name}": colour for name, (count, colour) in shown.items()})
    return theme.join([tag("div", bar, style="max-width:40rem"), key])
