"""Where two caches differ by more than rounding, compared by token position and not by slot."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from numbers import Real

import mlx.core as mx
import numpy as np
import pandas as pd

from workbench.caching.inspection.sources import CacheLike, CacheText, InspectedLayer, read
from workbench.caching.overlap import parts_at
from workbench.caching.stepping import TokenCache
from workbench.display import Shown
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.models.rounding import Rounding, largest_gap
from workbench.models.tapped_pass import as_numpy

# A key or value has no large common part, as logits do, so the same noise is a larger share of it.
_VECTOR_NOISE = 3


@dataclass(frozen=True)
class Difference:
    """The first place in one part of one layer where two caches disagree."""

    layer: str
    part: str  # "keys", "values", "state 0"..., or "tokens" when they hold different positions.
    head: int | None
    position: int | None
    token: str | None
    reason: str
    count: int = 1  # Vectors of this part that disagree.
    error: float = math.nan  # At this place, relative to the vector's largest number.

    def __str__(self) -> str:
        place = {"layer": self.layer, "head": self.head, "position": self.position}
        where = ", ".join(f"{name} {value}" for name, value in place.items() if value is not None)
        return f"{where}{'' if self.token is None else f' ({self.token!r})'}: {self.reason}"


@dataclass(frozen=True, eq=False, repr=False)
class CacheDiff(Shown):
    """Every disagreement, by layer and then by position. It is true if there are any."""

    differences: list[Difference]
    tolerance: float
    errors: dict[str, np.ndarray]  # By layer: the worst error at each position, NaN if not held.
    state_errors: dict[str, float]
    text: CacheText
    tokens_part_at: int | None  # Where two contexts' own tokens differ, which explains the rest.
    logit_error: float | None  # The largest gap between a Context's logits and a fresh pass's.

    @property
    def first(self) -> Difference | None:
        """The lowest layer's earliest difference: later layers only inherit a fault."""
        return self.differences[0] if self.differences else None

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def largest_error(self) -> float:
        """The worst relative error anywhere, within the tolerance or not."""
        errors = np.concatenate([*self.errors.values(), [0, *self.state_errors.values()]])
        return float(np.nanmax(errors))

    def __bool__(self) -> bool:
        return not self.same

    def to_frame(self) -> pd.DataFrame:
        """A row for each part of a layer that differs."""
        columns = [field.name for field in fields(Difference)]
        frame = pd.DataFrame(map(asdict, self.differences), columns=columns)
        return frame.astype({"head": "Int64", "position": "Int64"})

    def __repr__(self) -> str:
        if self.same:
            return f"The caches agree: largest error {self.largest_error:.1e}."
        return f"The caches first differ at {self.first}."


def diff_caches(
    a: CacheLike,
    b: CacheLike | None = None,
    *,
    tolerance: float | None = None,
    tokens: Sequence[int] | None = None,
    model: Model | None = None,
) -> CacheDiff:
    """Compare two Contexts or bare cache lists. Without `b`, compare with a fresh pass.

    An error is the largest gap between two vectors over their largest number. The default
    `tolerance` follows from the model's rounding and the caches' formats. NaN never agrees.
    A bare list needs `tokens` and `model` for labels, and for a fresh pass.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise WorkbenchError(f"tolerance must be a finite number from 0 up, not {tolerance!r}.")
    ours, text = read(a, tokens, model)
    logit_error = None
    if b is None:
        b = _fresh(a, text, model)
        if isinstance(a, TokenCache) and len(a):  # On a fork, since asking for logits can replay.
            logit_error = largest_gap(a.fork().logits, b.logits)
    theirs, other_text = read(b, tokens, model)
    if [layer.label for layer in ours] != [layer.label for layer in theirs]:
        raise WorkbenchError(
            f"The caches have different layers ({len(ours)} and {len(theirs)}). "
            "Compare caches of one architecture."
        )
    parting = parts_at(text.tokens, other_text.tokens)
    if tolerance is None:
        models = [source.model for source in (a, b) if isinstance(source, TokenCache)]
        tolerance = _tolerance(ours + theirs, [*models, model] if model else models)
    text = max(text, other_text, key=lambda known: len(known.tokens))
    diff = CacheDiff([], tolerance, {}, {}, text, parting, logit_error)
    for left, right in zip(ours, theirs, strict=True):
        found = [*_in_attention(left, right, diff), *_in_state(left, right, diff)]
        diff.differences.extend(sorted(found, key=lambda d: (d.position or 0, d.head or 0)))
    return diff


def _fresh(source: CacheLike, text: CacheText, model: Model | None) -> TokenCache:
    if isinstance(source, TokenCache):
        fresh = TokenCache(source.model, source.policy, 0, source.prompt_length)
    elif model is not None and text.tokens:
        fresh = TokenCache(model, None, checkpoint_bytes=0)
    else:
        raise WorkbenchError("Give a second cache, or tokens= and model= for a fresh pass.")
    if text.tokens:
        fresh._replay(list(text.tokens))
    return fresh


def _tolerance(inspected: Sequence[InspectedLayer], models: Sequence[Model]) -> float:
    """What the models' rounding explains, or else the coarsest format that a layer is kept in."""
    held = [each.contents for each in inspected]
    arrays = [array for c in held for array in (c.keys, *c.state) if array is not None]
    dtypes = {mx.float32, *(a.dtype for a in arrays if mx.issubdtype(a.dtype, mx.floating))}
    # Rounding can tip a number into the next bin, so allow two bins. Later layers amplify that
    # as they do bfloat16's rounding.
    bins = [width for c in held for name in c.dtype.split("/") if (width := _bin_width(name))]
    roundings = [*map(Rounding.of, dtypes | ({mx.bfloat16} if bins else set()))]
    roundings += [model.rounding for model in models]
    return max(_VECTOR_NOISE * max(r.tolerance for r in roundings), 2 * max(bins, default=0))


def _bin_width(storage: str) -> float:
    """A quantized format's step, as a share of the largest number; 0 for any other."""
    if storage.endswith("-bit"):
        return 2 / (2 ** int(storage.removesuffix("-bit")) - 1)
    return 2**-3 if storage == "fp8" else 0


def _errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[vectors] from two [vectors, numbers]; infinite where either is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(a - b).max(axis=1, initial=0)
        scale = np.maximum(np.abs(a), np.abs(b)).max(axis=1, initial=1e-30)
        finite = np.isfinite(gap)
        # A vector that nearly cancelled carries the rounding of the ordinary ones.
        typical = np.median(scale[finite]) if finite.any() else 1
        return np.where(finite, gap / np.maximum(scale, typical), np.inf)


def _reason(part: str, error: float) -> str:
    if math.isinf(error):
        return f"NaN or infinity in {part}"
    return f"relative error {error:.2g} in {part}"


def _cells(layer: InspectedLayer, heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each used slot of each head: position * heads + head, its flat index, if it is live."""
    shape = (heads, layer.contents.positions.shape[-1])
    positions = np.broadcast_to(layer.contents.positions, shape).astype(np.int64)
    used = np.flatnonzero(positions >= 0)
    names = positions * heads + np.arange(heads)[:, None]
    return names.flat[used], used, np.broadcast_to(layer.live, shape).flat[used]


def _in_attention(a: InspectedLayer, b: InspectedLayer, diff: CacheDiff) -> Iterator[Difference]:
    def at(cell: int, part: str, reason: str, count: int, error: float = math.nan) -> Difference:
        position, head = divmod(int(cell), heads)
        return Difference(a.label, part, head, position, diff.text[position], reason, count, error)

    x, y = a.contents, b.contents
    if x.offset is not None and y.offset is not None and x.offset != y.offset:
        end, reason = min(x.offset, y.offset), f"offsets are {x.offset} and {y.offset}"
        yield Difference(a.label, "tokens", None, end, diff.text[end], reason)
    if x.keys is None or y.keys is None or x.values is None or y.values is None:
        if x.offset == y.offset and a.live.any() != b.live.any():
            yield Difference(a.label, "tokens", None, None, None, "only one cache holds keys")
        return
    shapes = [(c.shape[0], c.shape[2]) for c in (x.keys, x.values, y.keys, y.values)]
    if shapes[:2] != shapes[2:]:
        reason = f"heads by width are {shapes[:2]} and {shapes[2:]}"
        yield Difference(a.label, "keys", None, None, None, reason)
        return
    heads = x.keys.shape[0]
    (cells_a, slots_a, live_a), (cells_b, slots_b, live_b) = _cells(a, heads), _cells(b, heads)
    shared, in_a, in_b = np.intersect1d(cells_a, cells_b, return_indices=True)
    worst = np.full(max(x.positions.max(initial=0), y.positions.max(initial=0)) + 1, np.nan)
    for part, left, right in (("keys", x.keys, y.keys), ("values", x.values, y.values)):
        errors = _errors(
            as_numpy(left.flatten(0, 1))[slots_a[in_a]],
            as_numpy(right.flatten(0, 1))[slots_b[in_b]],
        )
        np.fmax.at(worst, shared // heads, errors)
        if len(wrong := np.flatnonzero(errors > diff.tolerance)):
            error = float(errors[wrong[0]])
            yield at(shared[wrong[0]], part, _reason(part, error), len(wrong), error)
    # A ring may hold spare old tokens. Only one that the next token reads can be missing.
    for side, needed in (("first", cells_b[live_b]), ("second", cells_a[live_a])):
        missing = np.setdiff1d(needed, shared)
        worst[missing // heads] = np.inf
        if x.offset == y.offset and len(missing):
            yield at(missing[0], "tokens", f"missing from the {side} cache", len(missing))
    diff.errors[a.label] = worst


def _in_state(a: InspectedLayer, b: InspectedLayer, diff: CacheDiff) -> Iterator[Difference]:
    shapes = [[state.shape for state in layer.contents.state] for layer in (a, b)]
    if shapes[0] != shapes[1]:
        reason = f"state shapes are {shapes[0]} and {shapes[1]}"
        yield Difference(a.label, "state", None, None, None, reason)
        return
    for index, ((shape, x), (_, y)) in enumerate(zip(a.states(), b.states(), strict=True)):
        errors, part = _errors(x, y), f"state {index}"
        diff.state_errors[a.label] = float(errors.max(initial=diff.state_errors.get(a.label, 0)))
        if len(wrong := np.flatnonzero(errors > diff.tolerance)):
            head, error = int(wrong[0]) if len(shape) == 4 else None, float(errors[wrong[0]])
            yield Difference(
                a.label, part, head, None, None, _reason(part, error), len(wrong), error
            )
