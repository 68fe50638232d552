"""Lossy caches beside the exact one: the table, and the evicted tokens."""

from typing import Any

from workbench.experiments.fidelity import FLOOR, Fidelity
from workbench.views import theme
from workbench.views.shading import CSS, shaded_text
from workbench.views.theme import Html, tag

_HEADERS = ["policy", "cache", "mean KL", "99% KL", "top token flips", "moved after sampler"]


def fidelity_html(fidelity: Fidelity) -> Html:
    rows = list(fidelity.to_frame().itertuples())
    notes: dict[str, list[str]] = {}
    for row in filter(lambda row: row.note, rows):
        notes.setdefault(row.note, []).append(row.policy)
    evicting = [row for row in rows if row.evicted]
    shades = theme.ramp("kept", "evicted from every head")
    return theme.card(
        "Cache fidelity",
        theme.table([*_HEADERS, "perplexity"], map(_row, rows), "llrrrrr"),
        *(theme.warning(tag("b", ", ".join(names)), ": ", text) for text, names in notes.items()),
        *(_evictions(fidelity, row) for row in evicting),
        theme.legend({}, shades) if evicting else None,
        theme.muted(
            "KL is from the exact cache, in nats. The floor is the exact cache read token by token "
            f"instead of in chunks. Sampler: {fidelity.sampler!r}."
        ),
        facts=[fidelity.model_name, f"{len(fidelity.labels):,} tokens"],
        css=CSS,
    )


def _row(row: Any) -> list[object]:
    colour = theme.GREY if row.policy == FLOOR else theme.BLUE
    return [
        theme.muted(FLOOR) if row.policy == FLOOR else tag("span", row.policy, cls="wb-mono"),
        theme.bar(row.bytes_share, theme.size(row.bytes), colour),
        f"{row.kl_mean:.2g}",
        f"{row.kl_p99:.2g}",
        theme.percent(row.flips),
        theme.percent(row.sampler_change),
        row.perplexity,
    ]


def _evictions(fidelity: Fidelity, row: Any) -> Html:
    shares = fidelity.evictions(row.policy)["evicted"].to_numpy()

    def describe(position: int) -> tuple[str, None]:
        return f"position {position}: evicted from {shares[position]:.0%} of heads", None

    title = f"{row.policy} evicted {theme.number(row.evicted)} tokens from each head"
    return theme.section(title, shaded_text(fidelity.labels, shares, describe))
