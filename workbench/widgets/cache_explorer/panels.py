"""The pictures inside the cache explorer."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.caching.context import Context
from workbench.caching.inspection.tables import inspect_cache
from workbench.caching.prefix.reuse import Reuse
from workbench.models.rounding import largest_gap
from workbench.views import theme
from workbench.views.caching.layers import layers_table, totals
from workbench.views.caching.reports import is_hit
from workbench.views.theme import Html, tag

_TOKENS = 96


def panel(*children: object) -> Html:
    return tag("div", *children, cls="wb-panel")


def outcome_html(call: str, *parts: object) -> Html:
    """What a button did, with the call that does the same."""
    return panel(tag("div", *parts), tag("div", call, cls="wb-mono wb-muted wb-call"))


def context_html(context: Context) -> Html:
    cache, checkpoints = inspect_cache(context), context.checkpoints
    evicted = cache.evicted()
    figures = {
        context.model.name: context.policy_name or "exact cache",
        **totals(cache),
        "in checkpoints": theme.size(sum(checkpoint.nbytes for checkpoint in checkpoints)),
    }
    start, saved = max(len(context) - _TOKENS, 0), {c.position: c for c in checkpoints}

    def mark(position: int) -> Html | None:
        if position not in saved:
            return None
        title = f"A checkpoint after {position:,} tokens: {theme.size(saved[position].nbytes)}"
        return theme.badge(f"◆ {position:,}", theme.PURPLE, title)

    chips = [*map(mark, range(start + 1)), theme.muted(f"{start:,} earlier") if start else None]
    for position in range(start, len(context)):
        chip = theme.token(cache.text.labels[position], title=str(position))
        chips += [tag("s", chip) if position in evicted else chip, mark(position + 1)]
    if not len(context):
        chips = [theme.muted("Empty. Press Extend, or Type it to watch each token arrive.")]
    title = "Tokens, with ◆ checkpoints" if context.needs_checkpoints else "Tokens"
    title += "; no layer holds those struck through" * bool(evicted)
    tokens = theme.section(title, tag("div", *chips, cls="wb-chips"))
    return panel(theme.stats(figures), tokens, layers_table(cache))


def chat_html(messages: Sequence[Mapping[str, str]], reuse: Reuse | None = None) -> Html:
    turns = [
        part
        for message in messages
        for part in (theme.muted(message["role"]), theme.prose(message["content"]))
    ]
    transcript = tag("div", tag("div", *turns, cls="wb-turns"), cls="wb-transcript")
    return panel(transcript, reuse and _reused(reuse))


def loss_note(lossy: np.ndarray, exact: np.ndarray) -> Html:
    """How far a lossy cache's logits are from an exact cache's."""
    gap = f"Against an exact cache, the logits differ by up to {largest_gap(lossy, exact):.2g}."
    top = "stays the same" if lossy.argmax() == exact.argmax() else "changes"
    return theme.warning(tag("b", gap), f" The most likely token {top}.")


def _reused(reuse: Reuse) -> Html:
    count = tag("b", f"Reused {reuse.reused:,} of {reuse.prompt_length:,} prompt tokens. ")
    hit = is_hit(reuse.reused, reuse.prompt_length)
    return theme.note(count, reuse.why, kind="info" if hit else "warning")
