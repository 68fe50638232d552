"""A run's text, marked with the guesses that were accepted and those that were not."""

import math
from collections.abc import Iterator, Sequence

from workbench.generation.drafts.report import SpeculationReport
from workbench.views import theme
from workbench.views.text import spelled
from workbench.views.theme import BLUE, GREY, RED, Html, number, percent, tag

_CSS = theme.stylesheet("views/generation/speculation.css")
# Inline, which is all that an untrusted notebook keeps.
_STYLES = {
    "own": f"background-color:{theme.tint(GREY, 0.2)}",
    "accepted": f"background-color:{theme.tint(BLUE, 0.36)}",
    "rejected": f"background-color:{theme.tint(RED, 0.3)}",
    "dropped": "opacity:0.5",
    "round": f"display:inline-block;margin:2px;border:1px solid {theme.tint(GREY, 0.45)}",
}


def speculation_html(report: SpeculationReport) -> Html:
    """Headline figures, then the text with a box around each pass of the target."""
    meta = report.trace.meta
    draft = "n-gram lookup" if meta["draft"] == "lookup" else meta["draft"]
    key = theme.legend(
        {"accepted guess": theme.tint(BLUE, 0.45), "the target's own token": theme.tint(GREY, 0.3)},
        tag("span", _token("rejected", "rejected"), " guess"),
        tag("span", _token("dropped", "dropped"), " after a rejection"),
        tag("span", "each box is one pass of the target"),
    )
    return theme.card(
        "Speculation",
        speculation_stats(report),
        tag("div", *_rounds(report), cls="wb-rounds wb-scroll"),
        key,
        facts=[f"{draft} for {meta['model']}", f"{report.drafted:,} tokens drafted"],
        css=_CSS,
    )


def speculation_stats(report: SpeculationReport) -> Html:
    """Acceptance beside its bound, tokens per round, and the measured change in speed."""
    speed = "–" if math.isnan(report.speedup) else f"{report.speedup:.2f}×"
    verdict = "slow-down" if report.speedup < 1 else "speed-up"
    times = (report.seconds_per_token, report.plain_seconds_per_token)
    return theme.stats(
        {
            f"accepted, of {report.judged:,} judged": percent(report.acceptance),
            "bound Σ min(p, q)": percent(report.bound),
            "tokens per round": report.tokens_per_round,
            f"measured {verdict}": speed,
            "ms a token, against plain steps": " / ".join(number(1e3 * time) for time in times),
        }
    )


def _rounds(report: SpeculationReport) -> Iterator[Html]:
    tokens, vocabulary = report.trace.tokens, report.trace.vocabulary

    def labels(step: int, following: Sequence[int]) -> Iterator[str]:
        return map(theme.visible, spelled(report.trace, step, following))

    def own(start: int, stop: int) -> list[Html]:
        return [_token("own", label) for label in labels(start, tokens[start:stop])]

    yield from own(0, report.rounds[0]["step"] if report.rounds else len(tokens))
    for record in report.rounds:
        step, accepted, bounds = record["step"], record["accepted"], record["bounds"]
        parts = []
        for index, label in enumerate(labels(step, record["drafted"])):
            if index >= len(bounds):
                parts.append(_token("dropped", label))
                continue
            fate = "accepted" if index < accepted else "rejected"
            title = f"step {step + index}: {fate}, bound {percent(bounds[index])}"
            parts.append(_token(fate, label, title))
        parts += own(step + accepted, step + record["tokens"])
        took = f"{1e3 * record['seconds']:.1f} ms"
        yield tag("span", *parts, cls="wb-round", style=_STYLES["round"], title=took)
        if vocabulary and b"\n" in vocabulary.pieces[tokens[step + record["tokens"] - 1]]:
            yield Html("<br>")


def _token(fate: str, label: str, title: str | None = None) -> Html:
    name = "s" if fate in ("rejected", "dropped") else "span"
    return tag(name, tag("bdi", label), cls=f"wb-{fate}", style=_STYLES[fate], title=title)
