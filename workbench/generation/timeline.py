"""What each run of a batch was doing, and when."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from workbench.display import Shown

if TYPE_CHECKING:
    import pandas as pd


class Span(NamedTuple):
    """One phase of one run, in seconds since the batch began."""

    phase: str
    start: float
    end: float


class BatchWidth(NamedTuple):
    """From `start` on, `rows` runs were decoding on `lanes` distinct texts."""

    start: float
    rows: int
    lanes: int


@dataclass
class Track:
    """One run's history: the moments at which it changed phase, and how it ended."""

    label: str
    changes: list[tuple[str, float]] = field(default_factory=list)
    end: float | None = None
    tokens: int = 0
    finish_reason: str | None = None


class Timeline(Shown):
    """A `Track` for each run in order of arrival, and the batch's `widths` as they changed."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.widths: list[BatchWidth] = []
        self.seconds = 0.0
        self._origin = time.perf_counter()

    def _now(self) -> float:
        self.seconds = time.perf_counter() - self._origin
        return self.seconds

    def add(self, label: str) -> Track:
        """Open the track of a run that has just arrived."""
        self.tracks.append(Track(label, [("waiting", self._now())]))
        return self.tracks[-1]

    def enter(self, track: Track, phase: str) -> None:
        """Move a run to `phase`, unless it is there already."""
        if track.changes[-1][0] != phase:
            track.changes.append((phase, self._now()))

    def finish(self, track: Track, reason: str, tokens: int) -> None:
        """Close a run's track."""
        track.end, track.finish_reason, track.tokens = self._now(), reason, tokens

    def note_width(self, rows: int, lanes: int) -> None:
        """Record the width of the decode step that is about to run."""
        now = self._now()
        if not self.widths or self.widths[-1][1:] != (rows, lanes):
            self.widths.append(BatchWidth(now, rows, lanes))

    def spans(self, track: Track) -> list[Span]:
        """A run's phases; the last of an open run ends at the latest step."""
        ends = [start for _, start in track.changes[1:]] + [track.end or self.seconds]
        return [Span(*change, end) for change, end in zip(track.changes, ends, strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """A line for each phase of each run."""
        import pandas as pd

        lines = [
            (row, track.label, *span, track.tokens, track.finish_reason)
            for row, track in enumerate(self.tracks)
            for span in self.spans(track)
        ]
        return pd.DataFrame(
            lines, columns=["row", "prompt", *Span._fields, "tokens", "finish_reason"]
        )

    def __repr__(self) -> str:
        return f"<Timeline of {len(self.tracks):,} rows over {self.seconds:.2f} s>"
