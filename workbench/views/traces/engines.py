"""The comparison of engines."""

from workbench.sampling.engines.dialects import ENGINES
from workbench.sampling.partial.candidates import count_of
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.stage import keywords
from workbench.traces.engine_comparison import EngineComparison
from workbench.views import theme
from workbench.views.theme import Html, muted, percent, section, tag

_TOKENS = 10


def engines_html(comparison: EngineComparison) -> Html:
    """Each engine's distance and its cause, the distributions, and the refusals."""
    count = len(comparison.by_step)
    where = "" if comparison.trace is None else f" at step {comparison.step}"
    widest = ", where they differ most" if count > 1 and comparison.bounds[0].any() else ""
    mean = f", averaged over {count:,} steps" if count > 1 else ""
    read = [engine for engine in comparison.samplers if ENGINES[engine].evidence == "read"]
    caveat = comparison.explain(comparison.reference).caveat
    return theme.card(
        "Engines",
        section(f"Probability that moves from {comparison.reference}{mean}", _causes(comparison)),
        *(theme.warning(tag("b", "Refused. "), why) for why in comparison.refused.values()),
        caveat and theme.note(caveat),
        section(f"Distributions{where}{widest}", _distributions(comparison)),
        theme.details("Distance between every two engines", _matrix(comparison)),
        muted(
            "Distance is total variation. A dash marks a removed token.",
            f" Checked by reading only: {', '.join(read)}." if read else None,
        ),
        facts=[keywords(comparison.settings) or "no settings"],
    )


def _cell(share: float, colour: str) -> Html:
    return theme.cell(percent(share) if share else "–", theme.heat(share, colour))


def _causes(comparison: EngineComparison) -> Html:
    traced, rows = comparison.trace is not None, []
    for engine, sampler in comparison.samplers.items():
        lines = [
            tag("div", tag("b", cause.stage), " ", cause.difference)
            for cause in comparison.causes(engine)
        ]
        lines += [tag("div", muted(why)) for why in sorted({*sampler.ignored.values()})]
        distance = comparison.distance(engine)
        same = "the reference" if engine == comparison.reference else "no difference"
        cause = theme.join(lines) or muted("unknown" if isinstance(distance, Unknown) else same)
        where = [_where(comparison.diverges_at(engine))] if traced else []
        rows.append([engine, theme.bar(distance, colour=theme.ORANGE), cause, *where])
    title = "cause" + ", where it is furthest" * (len(comparison.steps) > 1)
    return theme.table(["engine", "distance", title, *["trace would change at"] * traced], rows)


def _where(step: int | None) -> object:
    if isinstance(step, Unknown):
        return muted(f"unknown from step {step.low:,.0f}")
    return muted("nowhere") if step is None else f"step {step}"


def _distributions(comparison: EngineComparison) -> Html:
    explanation = comparison.explain(comparison.reference)
    draws = comparison.draws.values()
    leaders = {token for draw in draws for token in draw.path[-1].ranked(_TOKENS // 2).tolist()}
    tokens = sorted(
        leaders | {*explanation.raw.ranked(_TOKENS).tolist()},
        key=lambda token: -explanation.raw.logits_of(token).item(),
    )
    rows: list[list[object]] = [
        [
            theme.token(explanation.label(token)),
            _cell(explanation.raw.probs_of(token).item(), theme.GREY),
            *(_cell(draw.prob(token), theme.BLUE) for draw in draws),
        ]
        for token in tokens
    ]
    left = (len(draw.ids) if draw.settled else count_of(draw.path[-1]) for draw in draws)
    rows.append([muted("tokens left"), count_of(explanation.raw), *left])
    return theme.table(["token", "model", *comparison.draws], rows, "l" + "r" * (len(draws) + 1))


def _matrix(comparison: EngineComparison) -> Html:
    engines = list(comparison.samplers)
    rows = [[a, *(percent(comparison.distance(a, b)) for b in engines)] for a in engines]
    return theme.table(["", *engines], rows, "l" + "r" * len(engines))
