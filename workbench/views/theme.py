"""The one visual language: HTML parts and colours. `figures.py` has matplotlib's side.

Every part takes plain values, which it escapes, or `Html`, which it passes through. So the only
way to emit markup is `tag` or an explicit `Html(...)`, and forgetting shows tags, never runs them::

    card(
        "Cache",
        stats({"tokens": 412, "held": size(9_400_000)}),
        table(["layer", "last token", "used"], [[0, token(" sky"), bar(0.4)]]),
        legend({"hit": BLUE, "evicted": ORANGE}),
        warning("Layer 3 has wrapped."),
        facts=["SmolLM2", badge("exact", BLUE)],
    )

Text takes the page's colour and fills are translucent, so a view needs no script to suit a light
or a dark page. Give meaning in words or shape as well as colour. `theme.css` lists the variables
and layout classes for your own markup; pass further rules as `card(css=...)`. All the sheets in a
notebook apply to all its outputs, so a class belongs to one sheet. Widgets start in `widgets/`.
"""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from numbers import Integral, Real
from typing import Literal

from workbench.sampling.partial.unknown import Unknown, bounds

# After Okabe and Ito's colour-blind-safe set, at a lightness that holds on white and on black.
BLUE, ORANGE, GREEN, PURPLE = "#2f86d6", "#e69500", "#00a37a", "#c873a5"
RED, SKY, YELLOW, GREY = "#d9561a", "#56b4e9", "#c9b800", "#8a8f98"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED, SKY, YELLOW, GREY)

# MathJax 3 and 2 leave `$x$` alone under these classes.
ROOT_CLASSES = "wb mathjax_ignore tex2jax_ignore"
_WHITESPACE = {" ": "·", "\n": "↵", "\t": "⇥", "\r": "␍"}


class Html(str):
    """Markup that is safe as it stands. Joining or formatting it gives plain text again."""

    def _repr_html_(self) -> str:
        return str(self)


def asset(name: str) -> str:
    """The text of a CSS or JavaScript file of the package."""
    return files("workbench").joinpath(name).read_text(encoding="utf-8")


def stylesheet(name: str) -> str:
    """A CSS file of the package without comments and indents, since each output carries a copy."""
    return re.sub(r"/\*.*?\*/|\n\s*", "", asset(name), flags=re.DOTALL)


CSS = stylesheet("views/theme.css")


def escape(value: object) -> Html:
    """`value` as markup that shows it literally, in content or in a quoted attribute."""
    if isinstance(value, Html):
        return value
    return Html(html.escape(str(value)).encode(errors="backslashreplace").decode())


def join(parts: Iterable[object], separator: object = "") -> Html:
    """The parts in a row, escaped. None is left out."""
    return Html(escape(separator).join(escape(part) for part in parts if part is not None))


def tag(name: str, *children: object, cls: str | None = None, **attributes: object) -> Html:
    """An element, HTML or SVG. `data_id=3` gives `data-id="3"`; None is left out."""
    written = f' class="{html.escape(cls)}"' if cls is not None else ""
    for key, value in attributes.items():
        if value is not None:
            written += f' {key.replace("_", "-")}="{escape(str(value))}"'
    content = "".join([escape(child) for child in children if child is not None])
    return Html(f"<{name}{written}>{content}</{name}>")


def printable(text: str, keep: str = "") -> str:
    """`text` with control, invisible and direction characters as escapes, except `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def visible(text: str) -> str:
    """Plain text in which every character shows: `" a\\n"` becomes `"·a↵"`."""
    return printable(text.translate(str.maketrans(_WHITESPACE)))


def one_line(text: str) -> str:
    """Plain text with its line breaks shown, and its spaces left alone."""
    return printable(text.replace("\n", "↵"))


def readable(text: str) -> str:
    """Plain text that keeps its line breaks, tabs and joiners."""
    return printable(text, keep="\n\t\u200c\u200d")


def cut(text: str, width: int) -> str:
    """`text` in at most `width` characters."""
    return text if len(text) <= width else f"{text[: width - 1]}…"


def token(label: str, colour: str | None = None, title: str | None = None) -> Html:
    """One token, or a few, as a chip with its whitespace visible."""
    style = colour and f"background-color:{tint(colour, 0.3)}"
    return tag("bdi", visible(label), cls="wb-token", style=style, title=title)


def prose(text: str) -> Html:
    """A passage from a user or a model, with its line breaks and its own direction."""
    return tag("div", readable(text), cls="wb-prose", dir="auto")


def muted(*children: object) -> Html:
    """Secondary text."""
    return tag("span", *children, cls="wb-muted")


def heading(text: object) -> Html:
    """The title of a section within a card."""
    return tag("div", text, cls="wb-heading")


def section(title: object, *body: object, cls: str | None = None) -> Html:
    """A block under its heading."""
    return tag("div", heading(title), *body, cls=cls)


def badge(text: object, colour: str = GREY, title: str | None = None) -> Html:
    """A short status word on a tint."""
    style = f"background-color:{tint(colour, 0.22)}"
    return tag("span", text, cls="wb-badge", style=style, title=title)


def note(*children: object, kind: Literal["info", "warning", "error"] = "info") -> Html:
    """A sentence that the reader must not miss."""
    return tag("div", *children, cls=f"wb-note wb-{kind}")


def warning(*children: object) -> Html:
    """A `note` of something that may mislead."""
    return note(*children, kind="warning")


def bar(share: float, label: object = None, colour: str = BLUE) -> Html:
    """A horizontal bar filled to `share`, followed by a label or else by that percentage."""
    style = f"width:{_unit(share):.1%};background-color:{colour}"
    track = tag("span", tag("span", style=style), cls="wb-track")
    return tag("span", track, tag("span", label or percent(share)), cls="wb-bar")


def meter(share: float, label: object = None, colour: str = BLUE) -> Html:
    """A `bar` with its label on it, for a narrow column."""
    style = f"--share:{_unit(share):.1%};--tone:{tint(colour, 0.5)}"
    return tag("span", label or percent(share), cls="wb-meter", style=style)


def stack(parts: Iterable[tuple[float, str]]) -> Html:
    """A bar of consecutive parts, each a share of the width and a colour."""
    styles = (
        f"width:{share:.2%};min-width:1px;background-color:{c}" for share, c in parts if share
    )
    return tag("div", *(tag("div", style=s) for s in styles), style="display:flex;height:12px")


def cell(label: object, background: str, title: str | None = None) -> Html:
    """A figure on a `heat`, for a table."""
    return tag("span", label, cls="wb-cell", style=f"background-color:{background}", title=title)


def stats(figures: Mapping[str, object]) -> Html:
    """Headline figures, each above its name."""
    tiles = (
        tag("div", tag("b", _shown(value)), " ", muted(name)) for name, value in figures.items()
    )
    return tag("div", *tiles, cls="wb-stats")


def table(
    headers: Sequence[object], rows: Iterable[Sequence[object]], align: str = "", cls: str = ""
) -> Html:
    """A table that scrolls when large.

    Numbers are formatted and their columns set right. `align` gives the side of each
    column instead, as in `"lrr"`, for figures that are text already.
    """
    body = [list(row) for row in rows]
    sides = align or [
        "r" if any(isinstance(row[i], Real) for row in body) else "l" for i in range(len(headers))
    ]
    classes = ["wb-right" if side == "r" else None for side in sides]

    def line(name: str, values: Sequence[object]) -> Html:
        pairs = zip(values, classes, strict=True)
        return tag("tr", *(tag(name, _shown(value), cls=side) for value, side in pairs))

    top = tag("thead", line("th", headers))
    whole = tag("table", top, tag("tbody", *(line("td", row) for row in body)), cls="wb-table")
    return tag("div", whole, cls=f"wb-scroll {cls}".strip())


def legend(entries: Mapping[str, str], *more: object) -> Html:
    """A swatch for each name, then any further keys such as a `ramp`."""
    keys = (tag("span", _swatch(colour), " ", name) for name, colour in entries.items())
    return tag("div", join([*keys, *more], " "), cls="wb-legend")


def ramp(low: object, high: object, colour: str = ORANGE) -> Html:
    """The key to `heat`, between the labels of its two ends."""
    steps = (_swatch(heat(step / 5, colour)) for step in range(6))
    return tag("span", low, " ", tag("span", *steps, cls="wb-ramp"), " ", high)


def row(*children: object) -> Html:
    """Small parts in a line, which wraps."""
    return tag("div", *children, cls="wb-row")


def columns(*children: object) -> Html:
    """Blocks side by side, which wrap on a narrow page."""
    return tag("div", *(tag("div", child) for child in children), cls="wb-columns")


def details(summary: object, *children: object) -> Html:
    """A section that is folded until clicked."""
    return tag("details", tag("summary", summary), *children)


def head(title: object, facts: Iterable[object] = ()) -> Html:
    """The first line of a view or a widget."""
    shown = (muted(fact) for fact in facts if fact is not None)
    return tag("div", join([tag("b", title), *shown], " "), cls="wb-head")


def card(title: object, *body: object, facts: Iterable[object] = (), css: str = "") -> Html:
    """A whole view with its styles: what `_repr_html_` returns. `facts` follow the title."""
    style = tag("style", Html(CSS + css))
    return tag("div", style, head(title, facts), *body, cls=f"{ROOT_CLASSES} wb-card", dir="ltr")


def page(title: str, *cards: str) -> str:
    """A standalone HTML document of finished cards, following the system's light or dark mode."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(title)}</title></head>'
        f'<body style="max-width:68rem;margin:2rem auto;padding:0 1rem">{"".join(cards)}</body>'
        "</html>"
    )


def tint(colour: str, opacity: float) -> str:
    """A `#rrggbb` colour made translucent, in a form that Jupyter's sanitizer keeps."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.2f})"


def heat(share: float, colour: str = ORANGE) -> str:
    """A background for a value from 0 to 1, on which the page's text stays legible."""
    return tint(colour, 0.62 * _unit(share))


def number(value: float) -> str:
    """A count with separators, or a measure to three significant digits. NaN is a dash."""
    if isinstance(value, Unknown):
        return value.worded(number)
    if math.isnan(value):
        return "–"
    if isinstance(value, Integral) or 999.5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}".replace("inf", "∞")


def percent(share: float) -> str:
    """A probability that reads 0% or 100% only when it is."""
    if isinstance(share, Unknown):
        return share.worded(percent)
    if math.isnan(share):
        return "–"
    if share == 0 or abs(share - 1) < 1e-9:
        return f"{share:.0%}"
    if 0.9995 <= share < 1:
        return ">99.9%"
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}"


def size(nbytes: float) -> str:
    """Bytes in decimal units."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{number(nbytes / scale)} {unit}"
    return f"{nbytes:.0f} B"


def _shown(value: object) -> object:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return number(value) if is_number else value  # type: ignore[arg-type]


def _swatch(colour: str) -> Html:
    return tag("span", "\u2003", cls="wb-swatch", style=f"background-color:{colour}")


def _unit(share: float) -> float:
    share = bounds(share)[0]
    return 0.0 if math.isnan(share) else min(max(share, 0.0), 1.0)
