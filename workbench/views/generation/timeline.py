"""A batch: each row waiting, prefilling and decoding, and what it wrote."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from workbench.generation.api import Traces
from workbench.generation.timeline import Timeline, Track
from workbench.views import theme
from workbench.views.rows import short_labels, shown_rows, spread
from workbench.views.theme import BLUE, GREEN, GREY, ORANGE, RED, Html, tag

_EXCERPT = 240
_CSS = theme.stylesheet("views/generation/timeline.css")
_COLOURS = {"waiting": theme.tint(GREY, 0.3), "prefilling": ORANGE, "decoding": BLUE}
_ENDING_COLOURS = {"error": RED, "eos": GREEN, "stop": GREEN, "grammar": GREEN}


def timeline_html(timeline: Timeline) -> Html:
    """A bar for each row, under the batch's width.

    It is a table with inline styles, which is all that an untrusted notebook keeps.
    """
    tracks = timeline.tracks
    shown = shown_rows(len(tracks), *_troubled(tracks))
    labels = short_labels([track.label for track in tracks], 44)
    widest = max((width.rows for width in timeline.widths), default=0)
    axis = theme.join([_widths(timeline, widest), _ticks(timeline.seconds or 1.0)])
    headers = ["row", "prompt", axis, "tokens", "ended"]
    rows = (_row(timeline, row, labels[row]) for row in shown)
    sharing = {
        "distinct texts": theme.tint(GREEN, 0.9),
        "rows that share one": theme.tint(GREEN, 0.3),
    }
    return theme.card(
        "Timeline",
        theme.table(headers, rows, "rllrl", "wb-timeline"),
        theme.legend(_COLOURS | sharing),
        _omitted(len(shown), len(timeline.tracks)),
        facts=[*_facts(timeline), f"up to {widest:,} decoding together"],
        css=_CSS,
    )


def batch_html(traces: Traces) -> Html:
    """What each row wrote, and why it ended."""
    timeline = traces.timeline
    unfinished = [row for row, trace in enumerate(traces) if trace.cut_short]
    failed, stopped = _troubled(timeline.tracks)
    shown = shown_rows(len(traces), failed, unfinished, stopped)
    labels = short_labels([track.label for track in timeline.tracks], 100)

    def cells(row: int) -> list[object]:
        trace = traces[row]
        error = theme.note(trace.error, kind="error") if trace.error else None
        prompt = theme.muted(theme.prose(labels[row]))
        written = theme.join([theme.prose(theme.cut(trace.text, _EXCERPT)), error])
        unfinished = theme.badge("cut short", ORANGE) if trace.cut_short else None
        ending = theme.join([_ending(trace.finish_reason), unfinished], " ")
        return [row, prompt, written, len(trace), ending]

    return theme.card(
        "Batch",
        theme.table(
            ["row", "prompt", "text", "tokens", "ended"], map(cells, shown), cls="wb-batch"
        ),
        _omitted(len(shown), len(traces)),
        facts=_facts(timeline),
        css=_CSS,
    )


def _troubled(tracks: Sequence[Track]) -> tuple[list[int], list[int]]:
    """The rows that failed, and those cut short in another way than most rows were."""
    reasons = [track.finish_reason for track in tracks]
    usual = {*_ENDING_COLOURS, *(reason for reason, _ in Counter(reasons).most_common(1))}
    failed = [row for row, reason in enumerate(reasons) if reason == "error"]
    return failed, [row for row, reason in enumerate(reasons) if reason not in usual]


def _omitted(shown: int, count: int) -> Html | None:
    said = f"Showing {shown} rows of {count:,}: any that failed or were cut short, then a spread."
    return theme.note(said) if shown < count else None


def _facts(timeline: Timeline) -> list[str]:
    tokens = sum(track.tokens for track in timeline.tracks)
    counts = [f"{len(timeline.tracks):,} rows", f"{tokens:,} tokens"]
    return [*counts, f"{theme.number(timeline.seconds)} s"]


def _ending(reason: str | None) -> Html:
    return theme.badge(
        (reason or "running").replace("_", " "), _ENDING_COLOURS.get(reason or "", GREY)
    )


def _row(timeline: Timeline, row: int, label: str) -> list[object]:
    track, total = timeline.tracks[row], timeline.seconds or 1.0
    bars = (
        _block(
            start / total,
            (end - start) / total,
            f"height:100%;background-color:{_COLOURS[phase]}",
            title=f"{phase} for {1e3 * (end - start):,.0f} ms",
        )
        for phase, start, end in timeline.spans(track)
    )
    return [
        theme.muted(row),
        tag("bdi", label, cls="wb-label", title=theme.readable(track.label[-600:])),
        _strip(10, bars),
        theme.muted(f"{track.tokens:,}" if track.finish_reason else ""),
        _ending(track.finish_reason),
    ]


def _ticks(total: float) -> Html:
    unit = 10.0 ** math.floor(math.log10(total / 4))
    gap = next(unit * k for k in (1, 2, 5, 10) if unit * k >= total / 4)
    times = (gap * k for k in range(int(0.92 * total / gap) + 1))
    style = f"padding-left:3px;border-left:1px solid {GREY};text-align:left;white-space:nowrap"
    return _strip(18, (_block(time / total, 0.08, style, f"{time:g} s") for time in times))


def _widths(timeline: Timeline, widest: int) -> Html:
    widths = [timeline.widths[index] for index in spread(range(len(timeline.widths)))]
    ends = [width.start for width in widths[1:]] + [timeline.seconds]
    bars = (
        _block(
            width.start / timeline.seconds,
            (end - width.start) / timeline.seconds,
            f"height:{count / widest:.0%};background-color:{theme.tint(GREEN, opacity)}",
            title=f"{width.rows} rows on {width.lanes} distinct texts",
        )
        for width, end in zip(widths, ends, strict=False)
        for count, opacity in ((width.rows, 0.3), (width.lanes, 0.9))
    )
    return _strip(32, bars)


def _strip(height: int, blocks: Iterable[Html]) -> Html:
    style = f"position:relative;width:480px;height:{height}px"
    return tag("div", *blocks, cls="wb-strip", style=style)


def _block(left: float, width: float, style: str, text: str = "", title: str | None = None) -> Html:
    place = f"position:absolute;bottom:0;left:{left:.2%};width:{width:.2%}"
    return tag("span", text, style=f"{place};{style}", title=title)
