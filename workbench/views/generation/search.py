"""A search: the texts that it ended with, and the tree of those that it kept and dropped."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from workbench.generation.search.beams import Beams
from workbench.generation.search.particles import Particles, normalized
from workbench.generation.search.reselection import Search
from workbench.views import text, theme
from workbench.views.rows import MAX_ROWS, spread
from workbench.views.theme import BLUE, GREEN, GREY, ORANGE, Html, number, percent, tag

_STEPS, _RANKS = 128, 24  # The most that the tree of tokens shows.
_LINE, _CHARACTER, _GAP = 24, 7.3, 26  # Pixels.
_DOTS, _LINEAGES = 4000, 128  # Past so many nodes, only so many surviving lines are drawn.
_WIDTH, _LEFT, _ESS, _HEIGHT = 1000, 70, 60, 220
_EXCERPT = 400


def search_html(search: Search) -> Html:
    """The texts with their scores, above a column of tokens for each step."""
    rows = []
    for place, (trace, score) in enumerate(zip(search[:MAX_ROWS], search.scores, strict=False)):
        words = _prose(trace.text or text.excerpt(trace, 0, len(trace)))
        rows.append([place, words, len(trace), text.ending(trace), f"{score:.3f}"])
    cut = len(search.steps) > _STEPS or max(map(len, search.steps), default=0) > _RANKS
    colours = {"the first text": GREEN, "the others": BLUE, "dropped later": GREY}
    return theme.card(
        "Beam search" if isinstance(search, Beams) else "Search",
        theme.table(["", "text", "tokens", "ended", "score"], rows, "rlrlr"),
        theme.section("What each step kept, in order", _tree(search)) if search.steps else None,
        theme.legend(colours, theme.muted("Hover a token for its score.")),
        theme.muted(f"The tree stops at {_STEPS} steps and {_RANKS} texts.") if cut else None,
        facts=_facts(search),
    )


def particles_html(particles: Particles) -> Html:
    """The weight of each text, above the effective sample size and the ancestry."""
    weights, counts = particles.distribution(), Counter(particles.texts)
    rows = [
        [_prose(words), counts[words], theme.meter(weight)]
        for words, weight in list(weights.items())[:MAX_ROWS]
    ]
    figures: dict[str, object] = {"particles": particles.particles, "distinct texts": len(weights)}
    if particles.steps:
        figures["effective sample size"] = particles.ess[-1]
        figures["first-step ancestors"] = len(set(particles.ancestry()[0]))
    figures |= {"resamplings": len(particles.resampled), "ln evidence": particles.log_evidence}
    short = sum(w for t, w in zip(particles, particles.weights, strict=True) if t.cut_short)
    warning = f"{percent(short)} of the weight is on texts that were cut short. Raise max_tokens."
    return theme.card(
        "Particles",
        theme.stats(figures),
        theme.warning(warning) if short else None,
        theme.table(["text", "particles", "weight"], rows, "lrr"),
        _genealogy(particles) if particles.steps else None,
        theme.legend({"has descendants": BLUE, "died out": GREY, "resampled": ORANGE}),
        facts=[*_facts(particles), f"power {particles.power:g}"],
    )


def _facts(search: Search) -> list[str]:
    return [text.model_name(search[0]), f"{len(search.steps):,} steps"]


def _prose(words: str) -> Html:
    return theme.prose(theme.cut(words, _EXCERPT))


def _tree(search: Search) -> Html:
    steps, ancestry = [nodes[:_RANKS] for nodes in search.steps[:_STEPS]], search.ancestry()
    label = search[0].label
    labels = [
        ["∎" if node.token is None else theme.visible(label(node.token))[:16] for node in nodes]
        for nodes in steps
    ]
    widths = [_CHARACTER * max(map(len, column)) + 8 for column in labels]
    lefts = [0, *accumulate(width + _GAP for width in widths)]
    parts = []
    for step, nodes in enumerate(steps):
        x, kept = lefts[step], set(ancestry[step])
        parts.append(tag("text", step, x=f"{x + 4:.0f}", y=11, opacity=0.55, font_size=10))
        for place, node in enumerate(nodes):
            colour = GREEN if place == ancestry[step][0] else BLUE if place in kept else GREY
            y, faint = _LINE * (place + 1), None if place in kept else 0.6
            if step and node.parent < _RANKS:
                x0, y0, bend = x - _GAP, _LINE * (node.parent + 1) + 3, x - _GAP / 2
                curve = f"M{x0:.0f} {y0}C{bend:.0f} {y0} {bend:.0f} {y + 3} {x:.0f} {y + 3}"
                parts.append(tag("path", d=curve, fill="none", stroke=colour, opacity=faint))
            size = {"width": f"{widths[step]:.0f}", "height": 18}
            fill = theme.tint(colour, 0.12 if faint else 0.3)
            box = tag("rect", x=f"{x:.0f}", y=y - 6, rx=4, fill=fill, **size)  # type: ignore[arg-type]
            words = tag("text", labels[step][place], x=f"{x + 4:.0f}", y=y + 7, opacity=faint)
            parts.append(tag("g", tag("title", f"score {node.score:.3f}"), box, words))
    height = _LINE * (max(map(len, steps)) + 1)
    style = "max-width:none;font:12px var(--wb-mono)"
    picture = tag("svg", *parts, width=f"{lefts[-1]:.0f}", height=height, style=style, role="img")
    return tag("div", picture, cls="wb-scroll")


def _genealogy(particles: Particles) -> Html:
    steps, ancestry = particles.steps, particles.ancestry()
    pitch, top = (_WIDTH - _LEFT - 10) / len(steps), _ESS + 30
    whole = sum(map(len, steps)) <= _DOTS

    def point(step: int, place: int) -> tuple[float, float]:
        return _LEFT + pitch * (step + 0.5), top + _HEIGHT * (place + 0.5) / len(steps[step])

    lines: dict[str, list[str]] = {GREY: [], BLUE: []}
    dots, shown = [], spread(range(len(particles)), _LINEAGES)
    largest = min(pitch / 2, 7.0)
    for step, nodes in enumerate(steps):
        kept, weights = set(ancestry[step]), normalized([node.score for node in nodes])
        for place in range(len(nodes)) if whole else set(ancestry[step][shown]):
            colour, (x, y) = BLUE if place in kept else GREY, point(step, place)
            if step:
                lines[colour].append(_through([point(step - 1, nodes[place].parent), (x, y)]))
            if whole:
                radius = f"{max(largest * math.sqrt(weights[place]), 0.6):.1f}"
                dots.append(tag("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=radius, fill=colour))
    sizes = [
        (point(step, 0)[0], 8 + _ESS * (1 - size / particles.particles))
        for step, size in enumerate(particles.ess)
    ]
    rules = f"M{_LEFT} 8H{_WIDTH}M{_LEFT} {_ESS + 8}H{_WIDTH}"  # The top and bottom of the ESS.
    marks = "".join(
        f"M{_LEFT + pitch * step:.1f} 4V{top + _HEIGHT}" for step in particles.resampled
    )
    names = [(_LEFT - 6, 12, number(particles.particles)), (_LEFT - 6, _ESS + 12, "0")]
    names += [(_LEFT - 6, _ESS // 2 + 12, "ESS"), (_LEFT - 6, top + _HEIGHT // 2, "particles")]
    names += [
        (round(point(step, 0)[0]) + 4, top + _HEIGHT + 14, str(step))
        for step in range(0, len(steps), math.ceil(len(steps) / 16))
    ]
    picture = tag(
        "svg",
        tag("path", d=rules, stroke=theme.tint(GREY, 0.3)),
        tag("path", d=marks, stroke=theme.tint(ORANGE, 0.6), stroke_dasharray="3 3"),
        tag("path", d=_through(sizes), fill="none", stroke=GREEN, stroke_width=2),
        tag("path", d="".join(lines[GREY]), stroke=theme.tint(GREY, 0.45)),
        tag("path", d="".join(lines[BLUE]), stroke=theme.tint(BLUE, 0.8)),
        *dots,
        *(tag("text", name, x=x, y=y, text_anchor="end", font_size=12) for x, y, name in names),
        viewBox=f"0 0 {_WIDTH} {top + _HEIGHT + 20}",
        width="100%",
        role="img",
    )
    said = "a dot's area is its weight" if whole else f"{len(shown)} of the surviving lines"
    return theme.section(f"Effective sample size and ancestry by step; {said}", picture)


def _through(points: Sequence[tuple[float, float]]) -> str:
    return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in points)
