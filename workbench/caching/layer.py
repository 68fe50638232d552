"""What is asked of one layer's cache: what it holds, and how it is trimmed, batched and saved."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import mlx.core as mx
import numpy as np

from workbench.caching.arrays import arrays_in, bytes_in, compact, with_arrays
from workbench.models.model import Model

Layer = Any
Cache = list[Layer]
_SETTINGS = ("max_size", "keep", "chunk_size", "bits", "group_size")


@dataclass(frozen=True, eq=False)
class Contents:
    """One layer's cache in a form that is the same for every kind."""

    kind: str
    offset: int | None  # Tokens seen; None where the layer does not count them.
    positions: np.ndarray  # [slots]: the token position in each slot, -1 if it is unused.
    keys: mx.array | None  # [heads, slots, dim], dequantized and lazy.
    values: mx.array | None
    state: tuple[mx.array, ...]  # Recurrent state, or whatever an unknown class holds.
    used_bytes: int
    allocated_bytes: int
    dtype: str
    can_trim: bool  # Whether trimming is exact however many tokens are dropped.
    attention: np.ndarray | None = None  # [heads, slots, 2]: newest and summed, if it is kept.


def shallow(layer: Layer, **changes: object) -> Layer:
    """A new layer object around the very same array objects."""
    other = object.__new__(type(layer))
    other.__dict__ = vars(layer) | changes
    return other


def dtype_name(array: mx.array) -> str:
    """As in "float32"."""
    return str(array.dtype).removeprefix("mlx.core.")


class Extent(NamedTuple):
    """How far a batch is expected to grow, and may within its budget."""

    rows: int = 0
    tokens: int = 0


class BatchLayer(Protocol):
    """One layer's cache for several rows, which the model uses as it would its own.

    Each pass runs on a new one, which is a shallow copy if the rows are the same, and must leave
    what its sources hold as it was.
    """

    pads: bool  # Whether rows may take different numbers of tokens in one pass.

    @property
    def state(self) -> Any:
        """Its arrays."""

    @classmethod
    def gathered(cls, sources: Sequence[tuple[Self, list[int]]], host: Any, extent: Extent) -> Self:
        """The listed rows of each source, in that order. A row may be listed twice.

        If one of them is the `host`, its buffers may be reused: a place for which another row is
        listed is vacant. New buffers may have room to grow to `extent`.
        """

    def can_trim(self, row: int, length: int) -> bool:
        """Whether cutting a row back to its first `length` tokens is exact."""

    def prepare(self, lengths: np.ndarray, padding: np.ndarray) -> None:
        """Cut the rows back to `lengths`. In the next pass, each begins with so much `padding`.

        That pass may come in two calls of the module, and the first may be all padding for a row.
        """

    def row(self, row: int, length: int) -> Any:
        """A row's first `length` tokens, for `Kind.unbatched`."""


class Kind:
    """A cache that can only be copied whole. Subclasses know more about theirs."""

    name = "unknown"
    by_position = False  # Whether slot i is token i and no more, so that prefixes share spans.
    rotates = False  # Whether the order of its slots depends on how the tokens were split.
    saves = False  # Whether `dump` is the whole of it. If not, loading replays the tokens.

    def fit(self, layers: Sequence[Layer], model: Model) -> None:
        """Put right the empty layers of this kind that `model` has just made."""

    def settings(self, layer: Layer) -> object:
        """What, beside its class, decides how it stores tokens."""
        return [repr(getattr(layer, name, None)) for name in _SETTINGS]

    def forgets(self, layer: Layer) -> bool:
        """Whether a time may come when it cannot trim, so that it needs checkpoints."""
        return not self.by_position

    def landmarks(self, layer: Layer) -> tuple[int, ...]:
        """Lengths at which it begins to forget, around which an audit should look."""
        return ()

    def capacity(self, layer: Layer) -> float:
        """The most tokens that it holds while decoding. NaN where that cannot be known."""
        return math.inf if self.by_position else math.nan

    def live(self, layer: Layer, positions: np.ndarray) -> np.ndarray:
        """Which of the slots with these `positions` the next token reads."""
        return positions >= 0

    def attended(self, before: Layer, after: Layer, slots: int) -> np.ndarray | None:
        """The positions [heads or 1, `slots` or more] that a one-token pass read, if known."""
        return None

    def can_trim(self, layer: Layer, length: int) -> bool:
        """Whether cutting it back to its first `length` tokens is exact."""
        return False

    def trimmed(self, layer: Layer, length: int) -> Layer:
        """The layer cut back. It may write into `layer`'s arrays, so keep only one of them."""
        raise NotImplementedError

    def clone(self, layer: Layer) -> Layer:
        """An independent layer. MLX shares the buffers until either one writes."""
        return copy.deepcopy(layer)

    def snapshot(self, layer: Layer) -> Layer:
        """An independent layer with no more memory behind it than it needs."""
        return with_arrays(layer, compact)

    def backup(self, layer: Layer) -> Layer | None:
        """A layer that stays good if the next forward pass is torn, where that costs no copy."""
        return None

    def batched(self, layer: Layer) -> BatchLayer | None:
        """The layer as a batch of one row, which may share its arrays. None if it cannot be."""
        return None

    def unbatched(self, row: Any, empty: Layer) -> Layer:
        """A layer like `empty`, from what `BatchLayer.row` gave."""
        return row

    def span(self, layer: Layer, start: int, stop: int) -> Any:
        """A copy of what it holds for these positions, if it is held `by_position`."""
        return None

    def joined(self, empty: Layer, spans: Sequence[Any], length: int) -> Layer:
        """A layer like `empty` that holds the first `length` positions of consecutive spans."""
        return empty

    def dump(self, layer: Layer) -> Any:
        """The layer as nested lists of arrays and JSON scalars."""
        return layer.state

    def load(self, empty: Layer, dumped: Any) -> Layer:
        """The inverse of `dump`, given a layer that the model has just made."""
        empty.state = dumped
        return empty

    def contents(self, layer: Layer) -> Contents:
        state, size = tuple(arrays_in(layer)), bytes_in(layer)
        offset = getattr(layer, "offset", None)
        return Contents(
            kind=self.name,
            offset=offset if isinstance(offset, int) else None,
            positions=np.empty(0, np.int64),
            keys=None,
            values=None,
            state=state,
            used_bytes=size,
            allocated_bytes=size,
            dtype="/".join(dict.fromkeys(map(dtype_name, state))),
            can_trim=False,
        )
