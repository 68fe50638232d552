"""One attention layer's cache under a lossy policy, with the interface that mlx-lm models call.

It holds the encoded keys and values of the kept tokens, which keep their true positions.
"""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from workbench.caching.arrays import bytes_in
from workbench.caching.kinds import KINDS
from workbench.caching.layer import BatchLayer, Contents, Kind, dtype_name, shallow
from workbench.caching.lossy.codecs import Codec, affine
from workbench.caching.lossy.rules import Held, checked
from workbench.caching.slots import SlotCache
from workbench.errors import WorkbenchError


class LossyKVCache(SlotCache):
    """Stands in for mlx-lm's KVCache. Its `parts` are the keys' and then the values'."""

    scores: np.ndarray | None = None  # Attention, where a subclass keeps it.

    def __init__(self, policy: Any, layer: int) -> None:
        super().__init__()
        if not policy.by_rule:  # Under a rule, they only protect tokens from it.
            self.window, self.sinks = policy.window, policy.sinks
        self.policy, self.layer = policy, layer
        self.dims, self.dtype = (0, 0), "float32"

    @property
    def keys(self) -> NoReturn:
        raise WorkbenchError(
            "This model reaches into its cache's arrays, so they cannot be stored under the cache "
            f"policy {self.policy.name!r}. Leave the policy out."
        )

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """For layers that share these keys.

        Refused under eviction, as some take the number of keys for the current position.
        """
        return self.keys if self.policy.evicts else self.decoded()

    def codecs(self) -> tuple[Codec, Codec]:
        """The number formats of the keys and of the values."""
        return Codec(self.policy.keys, self.dims[0]), Codec(self.policy.values, self.dims[1])

    def decoded(self) -> tuple[mx.array, mx.array]:
        """Keys and values as attention sees them."""
        (key_codec, value_codec), dtype = self.codecs(), getattr(mx, self.dtype)
        # Decode the spare slots too: Metal can reuse a freed buffer only if the size repeats.
        keys = key_codec.decode(self.parts[: key_codec.parts], dtype)
        values = value_codec.decode(self.parts[key_codec.parts :], dtype)
        return self.in_use(keys), self.in_use(values)

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if window_size and self.policy.by_rule:
            raise WorkbenchError(
                f"The cache policy {self.policy.name!r} keeps other tokens in each head, which "
                "this model's own window cannot follow. Use a window policy."
            )
        if not self.policy.evicts_in_pass:
            return super().make_mask(count, return_array, window_size)
        # The rule will leave each row's tokens at the right end.
        kept = np.minimum(self.lengths + 1, self.policy.key_norm or 1)[:, None, None, None]
        return (
            None if kept.min() == kept.max() else mx.arange(-int(kept.max()), 0) >= mx.array(-kept)
        )

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        rows, _, count, _ = keys.shape
        if rows != len(self.lengths) or (count > 1 and self.policy.evicts_in_pass):
            raise WorkbenchError(
                f"A {self.policy.name!r} cache cannot take {rows} rows of {count} tokens at once. "
                "Feed it through a wb.Context."
            )
        self.dims, self.dtype = (keys.shape[3], values.shape[3]), dtype_name(keys)
        key_codec, value_codec = self.codecs()
        self.store((*key_codec.encode(keys), *value_codec.encode(values)))
        if self.policy.evicts_in_pass and not (stays := self.stays()).all():
            self.compact(stays, spare=1)
        fetched = self.decoded()
        if self.window:  # Only after fetching: a chunk's first tokens see further back.
            self.drop_waste()
        return fetched

    def quantization(self, key_dim: int, value_dim: int) -> Sequence[tuple[int, int] | None] | None:
        policy = self.policy
        forms = affine(policy.keys, key_dim, policy.values, value_dim)
        return None if policy.evicts_in_pass else forms

    def append(self, new: Sequence[Any]) -> None:
        """Store tokens that the CPU kernels have encoded."""
        if not self.parts:
            pairs = zip(self.codecs(), (new[0], new[self.codecs()[0].parts]), strict=True)
            key_dim, value_dim = (part.shape[3] * 32 // int(c.width or 32) for c, part in pairs)
            self.dims = key_dim, value_dim
        self.store(new)
        if self.window:
            self.drop_waste()

    def store(self, new: Sequence[Any]) -> None:
        """Add encoded tokens. Under a rule, each head has its own list of positions."""
        super().append(new)
        if self.policy.by_rule and self.positions.shape[1] == 1:
            self.positions = self.positions.repeat(new[0].shape[1], axis=1)

    def stays(self) -> np.ndarray:
        """Which slots the rule keeps: booleans shaped like `positions`."""
        policy, positions, frozen = self.policy, self.positions, copy.copy(self)
        newest = self.lengths[:, None, None] - 1
        recent = max(policy.window, policy.evicts_in_pass)  # A token must have a key to attend to.
        protected = (positions < policy.sinks) | (positions > newest - recent)
        if not policy.keep:
            held = Held(self.layer, newest, positions, protected, frozen.decoded, self.scores)
            return policy.rule(held)
        held = Held(
            self.layer,
            newest.item(),
            np.array(positions[0]),
            protected[0],
            lambda: [part[0] for part in frozen.decoded()],
            None if self.scores is None else self.scores[0],
        )
        return checked(policy.keep(held), held)[None]


class Lossy(Kind):
    """How a Context copies, trims, batches and describes a lossy layer."""

    name = "lossy"
    saves = True

    def forgets(self, layer: LossyKVCache) -> bool:
        return layer.policy.evicts

    def capacity(self, layer: LossyKVCache) -> float:
        return layer.policy.capacity

    def live(self, layer: LossyKVCache, positions: np.ndarray) -> np.ndarray:
        return layer.sees(layer.offset, positions)

    def attended(self, before: LossyKVCache, after: LossyKVCache, slots: int) -> np.ndarray:
        if after.size() == slots:
            return after.positions[0]
        # It dropped slots after the pass had read them.
        return np.pad(before.positions[0], [(0, 0), (0, 1)], constant_values=before.lengths[0])

    def can_trim(self, layer: LossyKVCache, length: int) -> bool:
        whole = layer.size() == layer.lengths[0] or length >= layer.lengths[0]
        return bool(whole) or (length > layer.policy.sinks and layer.can_trim(0, length))

    def trimmed(self, layer: LossyKVCache, length: int) -> LossyKVCache:
        size = np.count_nonzero(layer.positions[0, 0] < length)
        lengths = np.minimum(layer.lengths, length)
        return shallow(layer, positions=layer.positions[:, :, :size], lengths=lengths)

    def clone(self, layer: LossyKVCache) -> LossyKVCache:
        return shallow(layer, parts=tuple(map(copy.copy, layer.parts)))

    def snapshot(self, layer: LossyKVCache) -> LossyKVCache:
        tight = shallow(layer)
        tight.compact(layer.sees(layer.offset - 1, layer.positions))
        return tight

    def backup(self, layer: LossyKVCache) -> LossyKVCache:
        return shallow(layer)

    def batched(self, layer: LossyKVCache) -> BatchLayer | None:
        # One mask serves all layers, and a user's rule may leave each another number of tokens.
        return None if layer.policy.keep else layer

    def unbatched(self, row: LossyKVCache, empty: LossyKVCache) -> LossyKVCache:
        return shallow(row, policy=empty.policy)  # Rows with other budgets may share a batch.

    def dump(self, layer: LossyKVCache) -> list[Any]:
        by_head = [layer.positions[..., None]] if layer.policy.by_rule else []
        return [layer.offset, layer.dtype, *layer.dims, *layer.parts, *by_head]

    def load(self, empty: LossyKVCache, dumped: Any) -> LossyKVCache:
        length, dtype, key_dim, value_dim, *parts = dumped
        slots = np.arange(parts[0].shape[2])
        held = np.where(slots < empty.sinks, slots, slots + length - len(slots))
        if empty.policy.by_rule:
            held = np.array(parts.pop())[..., 0]
        SlotCache.__init__(empty, tuple(parts), held, length, empty.window, empty.sinks)
        return shallow(empty, dtype=dtype, dims=(key_dim, value_dim))

    def contents(self, layer: LossyKVCache) -> Contents:
        policy, tight = layer.policy, self.snapshot(layer)
        keys, values = (part[0] for part in tight.decoded()) if tight.size() else [None] * 2
        widths = (policy.keys, policy.values)
        names = (f"{w}-bit" if isinstance(w, int) else w or layer.dtype for w in widths)
        listed = tight.positions.nbytes * policy.by_rule  # Otherwise the offset implies them.
        return Contents(
            kind=self.name,
            offset=int(layer.lengths[0]),
            positions=tight.positions[0 if policy.by_rule and tight.size() else (0, 0)].astype(int),
            keys=keys,
            values=values,
            state=(),
            used_bytes=bytes_in(tight.parts) + listed,
            allocated_bytes=bytes_in(layer.parts) + listed,
            dtype="/".join(dict.fromkeys(names)) if tight.size() else "",
            can_trim=self.can_trim(tight, 0),
        )


KINDS[LossyKVCache] = Lossy()
