"""Lossy caches beside the exact one: the table, and the evicted tokens."""

from typing import Any

from workbench.experiments.fidelity import FLOOR, Fidelity
from workbench.views import theme
from workbench.views.caching.layers import CSS
from workbench.views.theme import Html, tag

_HEADERS = ["policy", "cache", "mean KL", "99% KL", "top token flips", "moved after sampler"]
_ENDS = 300  # Tokens shown at each end of a long text.


def fidelity_html(fidelity: Fidelity) -> Html:
    rows = list(fidelity.to_frame().itertuples())
    notes: dict[str, list[str]] = {}
    for row in filter(lambda row: row.note, rows):
        notes.setdefault(row.note, []).append(row.policy)
    evicting = [row for row in rows if row.evicted]
    shades = theme.ramp("kept", "evicted from every head")
    return theme.card(
        "Cache fidelity",
        theme.table([*_HEADERS, "perplexity"], map(_row, rows), numeric="llrrrrr"),
        *(
            theme.note(tag("b", ", ".join(names)), ": ", text, kind="warning")
            for text, names in notes.items()
        ),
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
    tokens = [
        tag(
            "bdi",
            theme.one_line(token),
            style=f"background-color:{theme.heat(share)}",
            title=f"position {position}: evicted from {share:.0%} of heads",
        )
        for position, token, share in fidelity.evictions(row.policy).itertuples(index=False)
    ]
    if len(tokens) > 2 * _ENDS + 1:
        tokens[_ENDS:-_ENDS] = [theme.muted(f" … {len(tokens) - 2 * _ENDS:,} more tokens … ")]
    title = f"{row.policy} evicted {theme.number(row.evicted)} tokens from each head"
    return theme.section(title, tag("div", *tokens, cls="wb-evicted"))
