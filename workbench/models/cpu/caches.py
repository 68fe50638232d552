"""Stand-ins for a layer's cache, and the attention call that reads what it holds."""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import BatchKVCache, KVCache

from workbench.models.cpu.in_place import appended_in_place
from workbench.models.cpu.kernels import attention
from workbench.models.cpu.kernels.simd import LANES, Format
from workbench.models.cpu.ops import contiguous_rows, quantize
from workbench.models.cpu.program import Constant, Recorder, Region, state
from workbench.models.cpu.symbols import (
    Opaque,
    Symbol,
    Untraceable,
    computed,
    constant,
    refuse,
    to_mlx,
)

Quantization = tuple[int, int] | None  # Bits and group size, or None for floats.


class Appending(Protocol):
    """A cache that only appends, so that attention can read it in place and update it afterwards.

    A class says so by defining `quantization` in its own body: a subclass may do anything.
    """

    @property
    def parts(self) -> Sequence[mx.array]:
        """Buffers [rows or more, heads, capacity, any]: the keys', then the values', if any."""

    def size(self) -> int:
        """The slots in use."""

    def quantization(self, key_dim: int, value_dim: int) -> Sequence[Quantization] | None:
        """Of keys and of values, each then three parts as from `mx.quantize`. None opts out."""

    def append(self, new: Sequence[np.ndarray]) -> None:
        """Store a copy of a pass's tokens, which come encoded like `parts`."""


class _Stock(NamedTuple):
    """mlx-lm's appending caches, as `Appending`."""

    cache: Any

    @property
    def parts(self) -> Sequence[mx.array]:
        return () if self.cache.empty() else (self.cache.keys, self.cache.values)

    def size(self) -> int:
        return self.cache.size()

    def quantization(self, key_dim: int, value_dim: int) -> Sequence[Quantization]:
        return None, None

    def append(self, new: Sequence[np.ndarray]) -> None:
        if not (state.in_place and appended_in_place(self.cache, *new)):
            self.cache.update_and_fetch(*map(to_mlx, new))


def _appending(cache: Any) -> Appending:
    return _Stock(cache) if type(cache) in (KVCache, BatchKVCache) else cache


class CachedHeads(Opaque):
    """Keys or values [rows, heads, any length, size]: those in `slot` on, then any that are `new`.

    Both are one array of floats, or three if quantized.
    """

    def __init__(
        self,
        slot: int,
        shape: tuple[int, ...],
        new: Sequence[Region] = (),
        quantization: Quantization = None,
    ) -> None:
        super().__init__(slot, mx.array(0))
        self.form, self.new = (*shape[:2], shape[3]), new
        self.added = shape[2] if new else 0
        self.widths = [part.layout.shape[3] for part in new] or [shape[3]]
        self.slots = range(slot, slot + len(self.widths))
        self.stored: Format = quantization[0] if quantization else "float32"
        self.group_shift = quantization[1].bit_length() - 1 if quantization else 0


class CacheSymbol:
    """Offers `offset` and `make_mask`, until `update_and_fetch` has been called."""

    def __init__(self, recorder: Recorder, slot: int, cache: Any) -> None:
        vars(self).update(_recorder=recorder, _slot=slot, _cache=cache, _pending=[], _done=[])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cache)

    def __getattr__(self, name: str) -> Any:
        getattr(self._cache, name)  # What the cache lacks, this lacks.
        if name not in ("offset", "make_mask", "update_and_fetch") or self._done:
            raise Untraceable
        return getattr(self, f"_{name}")

    def __bool__(self) -> bool:
        sized = hasattr(self._cache, "__len__") or hasattr(self._cache, "__bool__")
        return refuse() if sized else True

    __setattr__ = refuse

    @cached_property
    def _offset(self) -> Opaque | Symbol:
        offset = self._cache.offset
        slot = self._recorder.step(lambda cache: cache.offset, self._slot)
        if type(offset) is not mx.array:
            return Opaque(slot, offset)
        return Symbol(self._recorder, offset.shape, offset.dtype, slot, borrowed=True)

    def _make_mask(self, *args: Any, **kwargs: Any) -> Any:
        if not all(type(value) in (int, bool, type(None)) for value in (*args, *kwargs.values())):
            raise Untraceable

        def make(cache: Any) -> Any:
            return cache.make_mask(*args, **kwargs)

        mask = make(self._cache)
        slot = self._recorder.guard(make, self._slot, _kind_of_mask, _kind_of_mask(mask))
        return Opaque(slot, mask) if type(mask) is mx.array else mask

    def _update_and_fetch(self, keys: Symbol, values: Symbol) -> tuple[CachedHeads, CachedHeads]:
        both = keys, values
        if hasattr(self._cache, "bits") or any(
            type(part) is not Symbol or part.dtype != mx.float32 or part.ndim != 4 for part in both
        ):
            raise Untraceable
        self._done.append(True)
        recorder, dims = self._recorder, (keys.shape[3], values.shape[3])

        def ask(cache: Any) -> Any:
            cache = _appending(cache)
            return cache.quantization(*dims) if "quantization" in vars(type(cache)) else None

        forms = ask(self._cache)
        recorder.guard(ask, self._slot, lambda answer: answer, forms)
        if forms is None:
            slot = recorder.step(_updated, self._slot, keys.in_mlx(), values.in_mlx(), results=2)
            return CachedHeads(slot, keys.shape), CachedHeads(slot + 1, values.shape)
        new = [
            quantize(part, *form) if form else [contiguous_rows(part)]
            for part, form in zip(both, forms, strict=True)
        ]
        for regions in new:  # Packed levels come first, and are integers.
            kinds = [np.float32] if len(regions) == 1 else [np.uint32, np.float32, np.float32]
            self._pending.extend(zip(regions, kinds, strict=True))
        recorder.secure()
        count = len(self._pending)
        slot = recorder.step(partial(_held, keys.shape[0], count), self._slot, results=count)
        return (
            CachedHeads(slot, keys.shape, new[0], forms[0]),
            CachedHeads(slot + len(new[0]), values.shape, new[1], forms[1]),
        )


def finish(recorder: Recorder, caches: list[CacheSymbol]) -> None:
    """Flush the recorder, and record the updates that were put off."""
    waiting = [cache for cache in caches if cache._pending]
    readers = [[region.reader(kind) for region, kind in cache._pending] for cache in waiting]

    def append(arena: np.ndarray, *layers: Any) -> None:
        for layer, parts in zip(layers, readers, strict=True):
            _appending(layer).append([read(arena) for read in parts])
        mx.async_eval([layer.state for layer in layers])  # Awaited at the end of the pass.

    regions = [region for cache in waiting for region, _ in cache._pending]
    if not waiting or not recorder.is_independent_of(regions):
        recorder.flush()
    if waiting:
        recorder.flush(append, *[cache._slot for cache in waiting])


def _kind_of_mask(mask: Any) -> Hashable:
    return str(mask.dtype) if type(mask) is mx.array else mask


def _held(rows: int, count: int, cache: Any) -> list[Any]:
    cache = _appending(cache)
    size = cache.size()
    return [_in_numpy(part)[:rows, :, :size] for part in cache.parts] if size else [None] * count


def _updated(cache: Any, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
    keys, values = cache.update_and_fetch(keys, values)
    mx.eval(keys, values)
    return keys, values


def attend(
    q: Any, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None, **others: Any
) -> Any:
    """`mx.fast.scaled_dot_product_attention`, or NotImplemented."""
    if others or type(q) is not Symbol or q.ndim != 4 or q.dtype != mx.float32 or not q.size:
        return NotImplemented
    recorder = q.recorder
    if type(k) is Symbol and type(v) is Symbol and k.ndim == v.ndim == 4:
        nothing = recorder.step(lambda: None)
        k, v = (CachedHeads(nothing, part.shape, [contiguous_rows(part)]) for part in (k, v))
    if type(k) is not CachedHeads or type(v) is not CachedHeads:
        return NotImplemented
    (rows, heads, length, size), (_, key_heads, width) = q.shape, v.form
    if k.form != (rows, key_heads, size) or v.form[0] != rows or heads % key_heads:
        return NotImplemented
    if size % LANES or width % LANES or max(size, width) > attention.MAX_HEAD_SIZE:
        return NotImplemented
    if k.added != v.added:
        return NotImplemented
    if sinks is not None and (type(sinks) is not mx.array or sinks.shape != (heads,)):
        return NotImplemented

    mask_slot = None
    if type(mask) in (Opaque, Symbol):
        dtype = mask.example.dtype if type(mask) is Opaque else mask.dtype
        kind = attention.BOOLEAN if dtype == mx.bool_ else attention.ADDITIVE
        mask_slot = mask.slot if type(mask) is Opaque else mask.in_mlx()
    elif mask is None or (type(mask) is str and mask == "causal"):
        kind = attention.NO_MASK if mask is None else attention.CAUSAL
    else:
        return NotImplemented
    widths = k.widths + v.widths
    check = partial(_checked, (rows, key_heads), widths)
    held = recorder.step(check, *k.slots, *v.slots, results=len(widths))
    middle = held + len(k.widths)
    parts = range(held, middle), range(middle, held + len(widths)), k.new, v.new
    if mask_slot is not None:
        mask_slot = recorder.step(partial(_spread, q.shape[:3], k.added), mask_slot, held)
    if sinks is not None:
        sinks = Constant(np.ascontiguousarray(constant(sinks.astype(mx.float32))))

    queries, group = contiguous_rows(q), heads // key_heads
    out = recorder.allocate((rows, length, heads, width))  # As the next projection wants it.
    out = out.viewed(out.layout.transpose(0, 2, 1, 3))
    recorder.call(
        attention.attention(k.stored, v.stored),
        rows * key_heads * -(-length * group // attention.QUERIES),
        q.size * 2 * max(length, 256),  # The cache's length is not known until the run.
        (scale, kind, group, k.group_shift, v.group_shift),
        *(out, queries, mask_slot, sinks),
        *[operand for part in parts for operand in (*part, None, None, None)[:3]],
    )
    return computed(recorder, out)


def _checked(leading: tuple[int, int], widths: list[int], *parts: Any) -> Sequence[Any]:
    """Keys and values as the kernel reads them. It has no bounds checks of its own."""
    if parts[0] is None:
        return parts
    found = [part.shape for part in parts]
    expected = [(*leading, found[0][2], width) for width in widths]
    if found != expected:
        raise ValueError(
            f"The cache holds keys and values of shapes {found}, but attention needs {expected}."
        )
    return parts if type(parts[0]) is np.ndarray else [_in_numpy(part) for part in parts]


def _spread(leading: tuple[int, ...], added: int, mask: mx.array, keys: Any) -> np.ndarray:
    count = added + (0 if keys is None else keys.shape[2])
    return _with_contiguous_rows(np.broadcast_to(_in_numpy(mask), (*leading, count)))


def _in_numpy(array: Any) -> np.ndarray:
    """As float32, unless it is a boolean mask or packed levels."""
    # A new handle, so that the buffer outlives an assignment to the cache's own.
    dtype = array.dtype if array.dtype in (mx.bool_, mx.uint32) else mx.float32
    return _with_contiguous_rows(np.asarray(array.astype(dtype)))


def _with_contiguous_rows(array: np.ndarray) -> np.ndarray:
    return array if array.strides[-1:] == (array.itemsize,) else np.ascontiguousarray(array)
