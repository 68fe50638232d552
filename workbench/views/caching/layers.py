"""A cache's layers, the slots in them, and how its memory grows."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import pandas as pd

from workbench.caching.inspection.sources import CacheText
from workbench.caching.inspection.tables import CacheTable, MemoryTable, SlotTable, Survey
from workbench.views import theme
from workbench.views.theme import Html, tag

CSS = theme.stylesheet("views/caching/layers.css")
_COLOURS = {
    "plain": theme.BLUE,
    "window": theme.GREEN,
    "chunked": theme.SKY,
    "recurrent": theme.PURPLE,
    "quantized": theme.YELLOW,
    "lossy": theme.ORANGE,
}
_CELLS = 20  # With more slots in use than this, consecutive tokens are drawn as one run.
_RUNS = 96
_KEY = (
    "Slots are in memory order, each with its position. Colour deepens towards the newest. "
    "A dead slot, struck through, is one that the next token does not read."
)


def cache_html(cache: CacheTable) -> Html:
    trimming = f"{cache['can_trim'].sum()} of {len(cache)}"
    offsets = sorted(set(cache["offset"].dropna()) - {0})
    torn = f"The layers disagree on how many tokens they have seen: {', '.join(map(str, offsets))}."
    return theme.card(
        "Cache",
        theme.stats(totals(cache) | {"layers that can trim": trimming}),
        theme.warning(torn) if len(offsets) > 1 else None,
        layers_table(cache),
        css=CSS,
    )


def totals(cache: CacheTable) -> dict[str, object]:
    """The headline figures."""
    return {
        "tokens": len(cache.text.tokens) or int(cache["offset"].fillna(0).max()),
        **({"evicted": len(cache.evicted())} if cache.text.policy else {}),
        "used": theme.size(cache["used_bytes"].sum()),
        "allocated": theme.size(cache["allocated_bytes"].sum()),
    }


def layers_table(cache: CacheTable) -> Html:
    """A row for each group of layers that are alike in every figure and slot."""
    if list(cache["layer"]) != [survey.label for survey in cache.surveys]:  # Edited in place.
        return theme.table(list(cache), cache.astype(str).to_numpy().tolist())
    facts = ["kind", "offset", "tokens", "used_bytes", "allocated_bytes", "dtype", "can_trim"]
    rows = list(cache[facts].itertuples(index=False))
    keys = [
        (str(row), s.positions[0].tobytes()) for row, s in zip(rows, cache.surveys, strict=True)
    ]
    body = [
        _layer_row(rows[group[0]], [cache.surveys[index] for index in group], cache.text)
        for group in _groups(keys)
    ]
    headers = ["layers", "kind", "offset", "held", "dead", "used", "allocated", "dtype", "can trim"]
    table = theme.table([*headers, "slots"], body, "llrrrrrlll")
    key = theme.legend({}, "Bytes are for each layer.", _KEY)
    return tag("div", table, key, cls="wb-layers")


def _layer_row(row: Any, surveys: Sequence[Survey], text: CacheText) -> list[object]:
    survey, colour = surveys[0], _COLOURS.get(row.kind, theme.GREY)
    if survey.states:
        shapes = ", ".join("×".join(map(str, shape[1:] or shape)) for shape, _ in survey.states)
        slots = theme.muted(f"no slots: state of {shapes}")
    else:
        slots = _strip(survey, 0, text, colour)
    if len(survey.positions) > 1:
        slots = theme.join([slots, theme.muted(f"head 0 of {len(survey.positions)}")])
    return [
        _layer_names([survey.label for survey in surveys]),
        theme.badge(row.kind, colour),
        *("–" if count is pd.NA else int(count) for count in (row.offset, row.tokens)),
        int(np.sum((survey.positions[0] >= 0) & ~survey.live[0])) or "",
        theme.size(row.used_bytes),
        theme.size(row.allocated_bytes),
        row.dtype,
        "yes" if row.can_trim else "no",
        slots,
    ]


def slots_html(slots: SlotTable) -> Html:
    surveys = [survey for survey in slots.surveys if survey.positions.size]
    body = []
    for group in _groups([s.positions.tobytes() + s.live.tobytes() for s in surveys]):
        names, heads = _layer_names([surveys[i].label for i in group]), surveys[group[0]].positions
        for head in range(len(heads)):
            strip = _strip(surveys[group[0]], head, slots.text, theme.BLUE, cells=2 * _CELLS)
            body.append([names, head if len(heads) > 1 else "all", strip])
    table = theme.table(["layers", "head", "slots"], body, "lll", "wb-layers")
    parts = [table, theme.legend({}, _KEY)] if body else [theme.muted("No layer holds a token.")]
    return theme.card("Cache slots", *parts, css=CSS)


def memory_html(memory: MemoryTable) -> Html:
    kinds = [kind for kind in memory if kind != "total"]
    colours = {k: _COLOURS.get(k, c) for k, c in zip(kinds, cycle([theme.GREY, theme.RED]))}
    largest, columns = memory["total"].max(), list(memory) if len(kinds) > 1 else ["total"]

    def row(tokens: int, sizes: pd.Series) -> list[object]:
        parts = (
            [] if np.isnan(sizes["total"]) else [(sizes[k] / largest, colours[k]) for k in kinds]
        )
        shown = ["unknown" if np.isnan(size) else theme.size(size) for size in sizes[columns]]
        return [tokens, *shown, theme.stack(parts)]

    rows = [row(tokens, sizes) for tokens, sizes in memory.iterrows()]
    return theme.card(
        "Memory against context length",
        theme.table(["tokens", *columns, ""], rows, "r" * len(columns) + "rl", "wb-layers"),
        theme.legend(colours, "Bytes in use while decoding, without spare slots or checkpoints."),
        css=CSS,
    )


def _groups(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _layer_names(labels: Sequence[str]) -> Html:
    short = ", ".join(labels)
    if len(labels) > 4:
        short = f"{labels[0]}, {labels[1]} … {labels[-1]} ({len(labels)})"
    return tag("span", short, title=", ".join(labels))


def _strip(survey: Survey, head: int, text: CacheText, colour: str, cells: int = _CELLS) -> Html:
    """The slots of one head: a cell for each token if they are few, else for each run."""
    positions, live = survey.positions[head], survey.live[head]
    used = positions >= 0
    if not used.any():
        return theme.muted("empty")
    apart = (used[1:] != used[:-1]) | (
        used[1:] & ((np.diff(positions) != 1) | (live[1:] != live[:-1]) | (used.sum() <= cells))
    )
    edges = [0, *(np.flatnonzero(apart) + 1), len(positions)]
    oldest, newest = positions[used].min(), positions.max()

    def run(start: int, stop: int) -> Html:
        first, last = int(positions[start]), int(positions[stop - 1])
        where = f"slot {start}" if stop - start == 1 else f"slots {start}–{stop - 1}"
        if first < 0:
            return tag("span", stop - start, tag("small", "unused"), cls="wb-unused", title=where)
        span = str(first) if first == last else f"{first}–{last}"
        words = theme.visible(_excerpt(text, first, last))
        shade = theme.tint(colour, 0.14 + 0.4 * (last - oldest + 1) / (newest - oldest + 1))
        shade = shade if live[start] else theme.tint(theme.GREY, 0.12)
        width = "0 1 52px" if used.sum() <= cells else f"{stop - start} 1 28px"
        return tag(
            "span",
            tag("bdi" if live[start] else "s", words or " "),
            tag("small", span),
            cls="wb-dead-slot" if not live[start] else "wb-newest" if first == newest else None,
            style=f"flex:{width};background-color:{shade}",
            title=f"{where}: position {span}{'' if live[start] else ', dead'} {words}",
        )

    runs = list(pairwise(edges))
    more = theme.muted(f"{len(runs) - _RUNS} more") if len(runs) > _RUNS else None
    return tag("div", *(run(*edge) for edge in runs[:_RUNS]), more, cls="wb-slots")


def _excerpt(text: CacheText, first: int, last: int) -> str:
    labels = text.labels
    if last - first < 12:
        return "".join(labels[first : last + 1])
    ends = "".join(labels[first : first + 6]), "".join(labels[last - 5 : last + 1])
    return "…".join(filter(None, ends))
