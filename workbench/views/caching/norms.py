"""Heat maps over a cache: norms, kept tokens, recurrent state, and the diff of two caches."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.image import imsave

from workbench.caching.inspection.diff import CacheDiff
from workbench.caching.inspection.sources import CacheText
from workbench.caching.inspection.tables import AttentionTable, NormTable, StateTable, Survey
from workbench.views import shading, theme
from workbench.views.caching.layers import CSS
from workbench.views.theme import Html, tag

_LABELS = 72  # Token labels that fit under a map.
_PIXELS = 600  # Past this many positions, a column shows the most extreme of several.
_GROUND = 0.14  # The opacity of the grey that stands for zero.
_UNMARKED = "Grey agrees; blank is not held by both."
_NOT_FINITE = {"NaN or infinite": theme.PURPLE}


def norms_html(norms: NormTable) -> Html:
    surveys = [survey for survey in norms.surveys if (survey.positions >= 0).any()]
    if not surveys:
        return theme.card("Key and value norms", theme.muted("No layer holds a key."))
    length = 1 + max(survey.positions.max() for survey in surveys)
    maps = []
    for title, part in (("Keys", "key_norms"), ("Values", "value_norms")):
        by_layer = {s.label: _relative(s, getattr(s, part), length) for s in surveys}
        column = norms[part[:-1]]
        extent = f"norms from {theme.number(column.min())} to {theme.number(column.max())}"
        maps.append(theme.section(f"{title}: {extent}", _map(by_layer, norms.text)))
    key = theme.legend(
        {"half the head's median or less": theme.BLUE, "twice or more": theme.ORANGE}
        | ({} if np.isfinite(norms[["key_norm", "value_norm"]]).all(axis=None) else _NOT_FINITE),
        "A band for each layer, a row in it for each head. Grey is the median; blank is not held.",
    )
    return theme.card("Key and value norms", *maps, key, css=CSS)


def _relative(survey: Survey, norms: np.ndarray, length: int) -> np.ndarray:
    """[heads, positions]: doublings from each head's median, NaN where nothing is held."""
    shades = np.full((len(norms), length), np.nan)
    heads = np.broadcast_to(survey.positions, norms.shape)
    for row, positions, values in zip(shades, heads, norms, strict=True):
        held = values[positions >= 0] + 1e-30
        median = np.median(held[np.isfinite(held)]) if np.isfinite(held).any() else 1
        row[positions[positions >= 0]] = np.where(np.isnan(held), np.inf, np.log2(held / median))
    return shades


def kept_html(kept: AttentionTable) -> Html:
    if kept.empty:
        return theme.card("Kept tokens", theme.muted("No layer holds a token."))
    labels = kept.text.labels or [f"{at} " for at in range(kept["position"].max() + 1)]
    maps: dict[str, np.ndarray] = {}
    for layer, rows in kept.groupby("layer", sort=False):
        # Ranks, since a sink takes most of the attention and would leave the rest blank.
        ranks = rows.groupby("head")["summed_attention"].rank(pct=True).fillna(0)
        maps[str(layer)] = shades = np.full((rows["head"].max() + 1, len(labels)), np.nan)
        shades[rows["head"], rows["position"]] = np.where(ranks, 0.15 + 0.85 * ranks, 0)
    heads = sum(map(len, maps.values()))
    counts = np.bincount(kept["position"], minlength=len(labels))
    received = kept.groupby("position")["summed_attention"].mean().dropna().to_dict()

    def describe(at: int) -> tuple[str, str | None]:
        got = f", with summed attention {theme.number(received[at])}" if at in received else ""
        title = f"position {at}: kept by {counts[at]} of {heads} heads{got}"
        return title, None if counts[at] else "wb-unseen"

    return theme.card(
        "Kept tokens",
        theme.section("What each head kept, and the attention that it got", _map(maps, kept.text)),
        theme.legend(
            {},
            theme.ramp("the head's least attended", "its most"),
            "A band for each layer, a row in it for each head. Blank is evicted; grey came later.",
        ),
        theme.section("On the text", shading.shaded_text(labels, counts / heads, describe)),
        theme.legend({}, theme.ramp("kept by no head", "by all")),
        facts=[kept.text.policy or "", f"{len(kept) // heads:,} of {len(labels):,} in each head"],
        css=CSS + shading.CSS,
    )


def states_html(states: StateTable) -> Html:
    largest = states.groupby("array")["norm"].max()
    rows = []
    for (layer, array), heads in states.groupby(["layer", "array"], sort=False):
        cells, most = [], largest[array] or 1
        for head, norm in zip(heads["head"], heads["norm"], strict=True):
            label = "NaN" if np.isnan(norm) else theme.number(norm)
            cells.append(theme.cell(label, theme.heat(norm / most, theme.PURPLE), f"head {head}"))
        shape = "×".join(map(str, heads["shape"].iloc[0]))
        rows.append([layer, array, shape, tag("div", *cells, cls="wb-cells")])
    table = theme.table(["layer", "array", "shape", "norm of each head"], rows, "llll", "wb-layers")
    body = table if rows else theme.muted("No layer holds any.")
    return theme.card("Recurrent state", body, css=CSS)


def diff_html(diff: CacheDiff) -> Html:
    facts = [f"tolerance {diff.tolerance:.2g}"]
    return theme.card("Cache diff", *diff_parts(diff), facts=facts, css=CSS)


def diff_parts(diff: CacheDiff) -> list[Html]:
    """The verdict and, if the caches differ, where."""
    if diff.first is None:
        error = f" to rounding. The largest relative error is {diff.largest_error:.2g}."
        if diff.logit_error is not None:
            lossy = f" under {diff.text.policy}, which is lossy too" if diff.text.policy else ""
            gap = f"are within {diff.logit_error:.2g} of" if diff.logit_error else "equal"
            error += f" The next token's logits {gap} those of a fresh pass{lossy}."
        return [theme.note(tag("b", "The caches agree"), error)]
    parts = [theme.note(tag("b", "First difference: "), str(diff.first), ".", kind="error")]
    if diff.tokens_part_at is not None:
        parts.append(theme.note(f"The tokens themselves differ at {diff.tokens_part_at:,}."))
    if length := max(map(len, diff.errors.values()), default=0):
        shades = {
            layer: _severity(errors, diff.tolerance, length)
            for layer, errors in diff.errors.items()
        }
        key = theme.ramp("just past the tolerance", "wholly different, missing or NaN", theme.RED)
        parts += [_map(shades, diff.text, theme.RED), theme.legend({}, key, _UNMARKED)]
    rows = [
        [d.layer, d.head, d.position, d.token and theme.token(d.token), d.reason, d.count]
        for d in diff.differences
    ]
    table = theme.table(["layer", "head", "position", "token", "first fault", "vectors"], rows)
    return [*parts, table if len(rows) <= 6 else theme.details(f"All {len(rows)} parts", table)]


def _severity(errors: np.ndarray, tolerance: float, length: int) -> np.ndarray:
    shades = (errors > tolerance) * (0.25 + 0.75 * np.minimum(errors, 1))
    return np.pad(shades, (0, length - len(errors)), constant_values=np.nan)[None]


def _map(by_layer: Mapping[str, np.ndarray], text: CacheText, colour: str = theme.ORANGE) -> Html:
    """Layers of [heads, positions] values from -1 to 1 as one picture, with its labels."""
    values = np.concatenate(list(by_layer.values()))
    height, length = min(18, max(2, 280 // len(values))), values.shape[1]
    every = -(-11 * len(by_layer) // (height * len(values)))  # A layer's name needs 11 pixels.
    layers = (
        tag("div", None if index % every else name, style=f"height:{len(heads) * height}px")
        for index, (name, heads) in enumerate(by_layer.items())
    )
    step = 1 if length <= _LABELS else -(-2 * length // _LABELS)
    labels = {at: _label(text, at, numbered=step > 1) for at in range(0, length, step)}
    upright = max(map(len, labels.values())) <= (3 if length <= 36 else 1)
    tokens = []
    for at, label in labels.items():
        style = f"flex-grow:{min(step, length - at)}"
        tokens.append(tag("span", tag("bdi", label), title=f"position {at}", style=style))
    alt = f"Heat map of {len(by_layer)} layers by {length} positions"
    return tag(
        "div",
        tag("div", *layers, cls="wb-map-rows"),
        tag("img", src=_png(values, colour), alt=alt, style=f"height:{len(values) * height}px"),
        tag("div", "layer", cls="wb-map-rows"),
        tag(
            "div",
            *tokens,
            cls="wb-map-tokens" + " wb-sparse" * (step > 1) + " wb-upright" * upright,
        ),
        cls="wb-map",
        style=f"max-width:{40 + 26 * length}px",
    )


def _label(text: CacheText, position: int, numbered: bool) -> str:
    token = text[position]
    if token is None:
        return str(position)
    return f"{position} " * numbered + theme.visible(token)


def _png(values: np.ndarray, colour: str) -> str:
    """Translucent, so that it suits any page: `colour` above zero, blue below, blank for NaN."""
    if (length := values.shape[1]) > _PIXELS:
        starts = np.arange(_PIXELS) * length // _PIXELS
        high, low = (extreme.reduceat(values, starts, 1) for extreme in (np.fmax, np.fmin))
        values = np.where(high >= -low, high, low)
    rgb = np.where(values[..., None] < 0, to_rgb(theme.BLUE), to_rgb(colour))
    rgb[np.isinf(values)] = to_rgb(theme.PURPLE)
    strength = np.minimum(np.abs(values), 1)[..., None]
    opacity = strength + _GROUND * (1 - strength)
    rgb = (rgb * strength + np.multiply(to_rgb(theme.GREY), opacity - strength)) / opacity
    image = io.BytesIO()
    imsave(image, np.nan_to_num(np.dstack([rgb, opacity])).clip(0, 1), format="png")
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
