"""Checkpoints, and the one rule for going back: trim where that is exact, else restore one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from workbench.caching.arrays import bytes_in, evaluated
from workbench.caching.kinds import kind_of, layers_of, nested_like
from workbench.caching.layer import Cache, Layer

# Losing a pinned checkpoint counts as this many times worse than losing another in its place.
_PIN_WEIGHT = 64


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The layers that cannot be trimmed, as they were after `position` tokens. Never changed."""

    position: int
    pinned: bool  # A later prompt is likely to part here, so a prefix cache keeps it.
    nbytes: int
    layers: tuple[Layer | None, ...] = field(repr=False)  # None for a layer held by position.
    logits: np.ndarray | None = field(repr=False)  # The next token's, if they were at hand.

    @classmethod
    def of(
        cls, layers: Sequence[Layer], position: int, pinned: bool, logits: np.ndarray | None
    ) -> "Checkpoint":
        """A checkpoint of live `layers` that hold `position` tokens. No copy is made until
        its `layers` are evaluated, so one that is too large to keep costs nothing."""
        kept = tuple(
            None if kind_of(layer).by_position else kind_of(layer).snapshot(layer)
            for layer in layers
        )
        return cls(position, pinned, bytes_in((kept, logits)), kept, logits)

    def reaches(self, length: int) -> bool:
        """Whether it holds `length` tokens, or can be trimmed to that many."""
        kept = [layer for layer in self.layers if layer is not None]
        return length == self.position or _can_trim(kept, length)

    def restore(self, others: Sequence[Layer], length: int) -> list[Layer]:
        """Live layers for a `length` that it reaches. `others` supply those held by position."""
        layers = []
        for kept, other in zip(self.layers, others, strict=True):
            layer = other if kept is None else kind_of(kept).clone(kept)
            is_long = kept is None or length < self.position
            layers.append(kind_of(layer).trimmed(layer, length) if is_long else layer)
        return layers


def _can_trim(layers: Sequence[Layer], length: int) -> bool:
    return all(kind_of(layer).can_trim(layer, length) for layer in layers)


def starting_point(checkpoints: Sequence[Checkpoint], length: int) -> tuple[int, Checkpoint | None]:
    """The most tokens, up to `length`, that one of the ascending `checkpoints` can restore."""
    earlier = next((c for c in reversed(checkpoints) if c.position <= length), None)
    later = next((c for c in checkpoints if c.position >= length), None)
    if later and later.reaches(length):  # As a window does, until it wraps.
        return length, later
    return (earlier.position, earlier) if earlier else (0, None)


def go_back(
    cache: Cache,
    length: int,
    checkpoints: Sequence[Checkpoint],
    make_cache: Callable[[], Cache],
    torn: bool,
) -> tuple[Cache, int, bool]:
    """A cache to use in place of `cache`, with as many of its first `length` tokens as can be had.

    Also returns how many that is, and whether trimming did it. No token is processed.
    """
    layers = layers_of(cache)
    if length and not torn and _can_trim(layers, length):
        trimmed = [kind_of(layer).trimmed(layer, length) for layer in layers]
        return nested_like(cache, evaluated(trimmed)), length, True
    start, checkpoint = starting_point(checkpoints, length)
    if not (start and checkpoint):
        return make_cache(), 0, length == 0
    return nested_like(cache, evaluated(checkpoint.restore(layers, start))), start, False


def thinned(
    checkpoints: Sequence[Checkpoint], max_bytes: int, max_unpinned: int
) -> tuple[Checkpoint, ...]:
    """Those of the ascending `checkpoints` that are worth their room.

    Drop the checkpoint whose removal leaves the smallest gap, relative to its distance from the
    end. A rewind then replays a number of tokens in proportion to its own length.
    """
    kept = [checkpoint for checkpoint in checkpoints if checkpoint.nbytes <= max_bytes]

    def loss(index: int) -> float:
        if index == len(kept) - 1:
            return np.inf
        following = kept[index + 1].position
        gap = following - (kept[index - 1].position if index else 0)
        age = kept[-1].position - kept[index].position
        return gap / age * (_PIN_WEIGHT if kept[index].pinned else 1)

    while len(unpinned := [i for i, c in enumerate(kept) if not c.pinned]) > max_unpinned:
        del kept[min(unpinned, key=loss)]
    while sum(checkpoint.nbytes for checkpoint in kept) > max_bytes:
        del kept[min(range(len(kept)), key=loss)]
    return tuple(kept)
