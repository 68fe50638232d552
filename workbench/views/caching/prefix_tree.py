"""A prefix cache's tree, drawn with its text, and its log."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench.caching.prefix.table import PrefixTable
from workbench.views import theme
from workbench.views.caching.layers import CSS
from workbench.views.caching.reports import is_hit, lookup_badge
from workbench.views.theme import Html, tag

_NODES, _EVENTS, _DEPTH = 300, 30, 16
_EVENT_COLOURS = {"evict": theme.RED, "refuse": theme.RED}


def prefix_html(tree: PrefixTable) -> Html:
    return theme.card("Prefix cache", *prefix_parts(tree), css=CSS)


def prefix_parts(tree: PrefixTable) -> list[Html]:
    """The totals, the tree and the log."""
    used, kinds = tree["nbytes"].sum(), tree.log["kind"].value_counts()
    found = tree.log[tree.log["kind"] == "hit"]
    hits = sum(map(is_hit, found["tokens"], found["prompt_length"]))
    counts = hits, len(found) - hits, kinds.get("miss", 0), kinds.get("evict", 0)
    budget = f"{theme.size(used)} of {theme.size(tree.max_bytes)}"
    figures = {
        "budget used": budget,
        "tokens stored": int((tree["stop"] - tree["start"]).sum()),
        "checkpoints": int(tree["checkpoint"].sum()),
        "hits / partial / misses / evictions in the log": " / ".join(map(str, counts)),
    }
    parts = [theme.stats(figures), _tree(tree) if len(tree) else theme.muted("Nothing is stored.")]
    if len(tree.log):
        parts.append(_log(tree.log))
    return parts


def _tree(tree: PrefixTable) -> Html:
    nodes = list(tree.itertuples())
    most, several = max(tree["hits"].max(), 1), len({(n.model, n.policy) for n in nodes}) > 1
    rows = []
    for node, guides in zip(nodes[:_NODES], _guides(nodes), strict=False):
        tone = (theme.BLUE, 0.1 + 0.4 * node.hits / most) if node.hits else (theme.GREY, 0.14)
        style, whole = f"background-color:{theme.tint(*tone)}", theme.readable(node.text[:600])
        edge = tag("bdi", _shortened(node.text), cls="wb-edge", style=style, title=whole)
        owner = node.model if pd.isna(node.policy) else f"{node.model}, {node.policy}"
        label = theme.badge(owner) if several and pd.isna(node.parent) else None
        lines = (tag("span", cls=f"wb-guide wb-{guide}") for guide in guides[-_DEPTH:])
        saved = theme.badge(f"◆ {theme.size(node.checkpoint_bytes)}", theme.PURPLE)
        drawn = tag("div", *lines, edge, label, cls="wb-node")
        span = "–".join(f"{end:,}" for end in sorted({node.start, node.stop - 1}))
        rows.append(
            [drawn, span, saved if node.checkpoint else "", theme.size(node.nbytes), node.hits]
        )
    table = theme.table(["text", "positions", "checkpoint", "size", "hits"], rows, "lrlrr")
    more = f"{len(nodes) - _NODES:,} more nodes are in the table's rows."
    return tag("div", table, theme.muted(more) if len(nodes) > _NODES else None, cls="wb-tree")


def _guides(nodes: list[Any]) -> Iterator[list[str]]:
    """For each node, the lines to its left. An only child stays in its parent's column."""
    parents = [None if pd.isna(node.parent) else node.parent for node in nodes]
    children: dict[int | None, list[int]] = {}
    for node, parent in zip(nodes, parents, strict=True):
        children.setdefault(parent, []).append(node.id)
    below: dict[int | None, list[str]] = {None: []}
    for node, parent in zip(nodes, parents, strict=True):
        is_fork, is_last = len(children[parent]) > 1, children[parent][-1] == node.id
        below[node.id] = below[parent] + ["blank" if is_last else "through"] * is_fork
        yield below[parent] + ["last" if is_last else "fork"] * is_fork


def _shortened(text: str) -> str:
    return theme.one_line(text if len(text) <= 104 else f"{text[:56]} … {text[-46:]}")


def _subject(event: Any) -> Html:
    then = theme.muted("then ") if event.kind == "hit" else None  # What the hit did not cover.
    return theme.join([then, theme.token(event.text[:32])] if event.text else [])


def _outcome(event: Any) -> tuple[Html, str]:
    if event.kind in ("hit", "miss"):
        share = f"{event.tokens:,} of {event.prompt_length:,}"
        return lookup_badge(event.tokens, event.prompt_length), share
    return theme.badge(event.kind, _EVENT_COLOURS.get(event.kind, theme.GREY)), f"{event.tokens:,}"


def _log(log: pd.DataFrame) -> Html:
    rows = [
        [
            event.request,
            *_outcome(event),
            theme.size(event.nbytes) if event.nbytes else "",
            _subject(event),
            theme.muted(event.detail),
        ]
        for event in log[::-1][:_EVENTS].itertuples()
    ]
    title = "Log, newest first" + (f" ({_EVENTS} of {len(log):,})" if len(log) > _EVENTS else "")
    table = theme.table(["time", "event", "tokens", "size", "text", "why"], rows, "rlrrll")
    return theme.section(title, table, cls="wb-log")
