"""Which rows of a long table to show, and how to label rows whose texts are nearly the same."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix

from workbench.views import theme

MAX_ROWS = 200
_OPENING = 14  # Characters kept of an opening that rows share.


def spread(rows: Sequence[int], limit: int = MAX_ROWS) -> list[int]:
    """At most `limit` of the rows, evenly spaced."""
    count = min(len(rows), limit)
    return [rows[place * len(rows) // count] for place in range(count)]


def shown_rows(count: int, *troubled: Iterable[int]) -> list[int]:
    """At most `MAX_ROWS` of `count` rows: each kind of `troubled` row first, then the others."""
    shown: set[int] = set()
    for kind in (*troubled, range(count)):
        shown.update(spread([row for row in kind if row not in shown], MAX_ROWS - len(shown)))
    return sorted(shown)


def short_labels(texts: Sequence[str], width: int) -> list[str]:
    """Each text in one short line, skipping what it shares with another to where they differ."""
    lines = [" ".join(text.split()) for text in texts]
    shared = dict.fromkeys(lines, 0)
    for pair in pairwise(sorted(shared)):  # The closest text is a neighbour in sorted order.
        length = len(commonprefix(pair))  # noqa: RUF071
        shared |= {line: max(shared[line], length) for line in pair}

    def label(line: str) -> str:
        if len(line) > width and (at := shared[line]) > 2 * _OPENING:
            start = line.rfind(" ", at - _OPENING, at) + 1 or at - _OPENING // 2
            line = f"{line[:_OPENING].rstrip()} … {line[start:]}"
        return theme.printable(theme.cut(line, width), keep="\u200c\u200d")

    return list(map(label, lines))
