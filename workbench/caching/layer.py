"""What is asked of one layer's cache: what it holds, and how it is cut back, copied and saved."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from workbench.caching.arrays import arrays_in, bytes_in, compact, with_arrays

Layer = Any
Cache = list[Layer]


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


def shallow(layer: Layer, **changes: object) -> Layer:
    """A new layer object around the very same array objects."""
    twin = object.__new__(type(layer))
    twin.__dict__ = vars(layer) | changes
    return twin


def dtype_name(array: mx.array) -> str:
    """As in "float32"."""
    return str(array.dtype).removeprefix("mlx.core.")


class Kind:
    """A cache that can only be copied whole. Subclasses know more about theirs."""

    name = "unknown"
    by_position = False  # Whether it is just a row for every token, which prefixes can share.
    saves = False  # Whether `dump` is the whole of it. If not, loading replays the tokens.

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

    def detached(self, layer: Layer) -> Layer:
        """A layer taken out of a batch, made to let go of the other rows."""
        return layer

    def backup(self, layer: Layer) -> Layer | None:
        """A layer that stays good if the next forward pass is torn, where that costs no copy."""
        return None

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


class Recurrent(Kind):
    """Gated delta, Mamba and convolution state, which every token rewrites."""

    name = "recurrent"
    saves = True

    def capacity(self, layer: Layer) -> float:
        return 0

    def clone(self, layer: Layer) -> Layer:
        return shallow(layer, **tree_map(copy.copy, vars(layer)))

    backup = clone

    def detached(self, layer: Layer) -> Layer:
        return self.snapshot(layer)
