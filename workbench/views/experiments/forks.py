"""A trace coloured by how far each token shifted its outcome."""

from workbench.experiments.forks import Fork, Forks, Way
from workbench.views import text, theme
from workbench.views.sampling.sampler import settings_line
from workbench.views.theme import BLUE, ORANGE, Html, percent, tag

_LISTED, _OUTCOMES = 6, 3


def forks_html(forks: Forks) -> Html:
    """The text, above the steps with the largest shifts and where their rivals led."""
    by_step, decisive = {fork.step: fork for fork in forks.steps}, forks.decisive
    spans = (_span(piece, by_step.get(step.index)) for step, piece in text.pieces(forks.trace))
    others = sorted(
        (f for f in forks.steps if f.shift and f not in decisive), key=lambda f: -abs(f.shift)
    )
    rows = [row for fork in [*decisive, *others][:_LISTED] for row in _rows(forks, fork)]
    headers = ["step", "shift (95% interval)", "token", "probability", "same outcome", "outcomes"]
    keys = theme.ramp("towards this outcome 0", "100 points", BLUE), theme.ramp("away 0", "100")
    return theme.card(
        "Forks",
        tag("div", theme.muted("This run's outcome: "), _outcome(forks.outcome)),
        text.passage(spans),
        theme.legend({}, *keys, tag("span", "interval leaves out 0", style=_underline(BLUE))),
        None if decisive else theme.note("No single token's shift is clear of its interval."),
        theme.table(headers, rows, "rllrrl") if rows else None,
        theme.muted("Each interval stands alone: in a long text, a few leave out 0 by chance."),
        facts=[f"{forks.rollouts:,} rollouts", settings_line(forks.sampler)],
        css=text.CSS,
    )


def _span(piece: str, fork: Fork | None) -> Html:
    if fork is None:
        return text.shaded(piece, "transparent", "wb-t wb-muted", "not looked at")
    colour = BLUE if fork.shift > 0 else ORANGE
    clear = f";{_underline(colour)}" if fork.low > 0 or fork.high < 0 else ""
    tip = f"step {fork.step}: {_shift(fork)}"
    return text.shaded(piece, theme.heat(abs(fork.shift), colour), "wb-t", tip, clear)


def _rows(forks: Forks, fork: Fork) -> list[list[object]]:
    def cells(way: Way) -> list[object]:
        own, share = way is fork.ways[0], way.share(forks.outcome)[0]
        name = theme.muted("all others")
        if way.token is not None:
            name = theme.token(forks.trace.label(way.token), BLUE if own else None)
        common = way.outcomes.most_common(_OUTCOMES)
        counts = [theme.join([_outcome(each), f"\xa0×{n}"]) for each, n in common]
        return [
            *([fork.step, _shift(fork)] if own else ["", ""]),
            name,
            percent(way.prob),
            theme.meter(share),
            theme.join([*counts, "…" if len(way.outcomes) > _OUTCOMES else None], " "),
        ]

    return list(map(cells, fork.ways))


def _shift(fork: Fork) -> str:
    shift, low, high = (round(100 * value) for value in (fork.shift, fork.low, fork.high))
    return f"{shift:+} points ({low:+} to {high:+})".replace("-", "−")


def _outcome(outcome: object) -> Html:
    return theme.token(theme.cut(str(outcome), 24))


def _underline(colour: str) -> str:
    return f"border-bottom:2px solid {colour}"
