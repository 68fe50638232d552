"""What tells one model from another: its weights, its settings and its logits on a short probe.

The probe sees a change of code, whatever form it takes. The hashes see what a short text cannot:
one edited embedding row or expert, or a setting that only matters at distant positions.
"""

import base64
import os
import platform
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from numbers import Real
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash
from mlx.utils import tree_flatten

from workbench.models.rounding import Rounding, relative_error

# The probe and the sketch are part of the stored formats.
_PROBE_LENGTH = 12
_SKETCH_POSITIONS, _SKETCH_BUCKETS = 4, 8
_BLOCK_BYTES = 2**26
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}


class Fingerprint(NamedTuple):
    """The parts of `Model.fingerprint`, which joins them with dots."""

    weights: str
    settings: str  # Including the precision of the activations.
    logits: str  # A hash of the probe's logits, bit for bit.
    machine: str  # Where those bits are reproducible; empty if that need not be known.
    sketch: str  # Base64 of float32: the rounding floor, then some of the probe's logits.

    def __str__(self) -> str:
        return ".".join(self)

    def numbers(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.sketch), "<f4")


def probe_tokens(vocab_size: int, max_positions: int | None) -> list[int]:
    """Ids spread over the vocabulary, the same on every machine."""
    length = min(_PROBE_LENGTH, max_positions or _PROBE_LENGTH)
    return [(index + 1) * 2654435761 % vocab_size for index in range(length)]


def fingerprint_of(
    weights: str, settings: object, logits: np.ndarray, rounding: Rounding, *, half: bool
) -> str:
    """The fingerprint of a model that gave `logits` [positions, vocabulary] on the probe."""
    # Unlike a sum, a bucket's extremes round no worse than a single logit does.
    last = logits[-_SKETCH_POSITIONS:]
    buckets = np.array_split(last, min(_SKETCH_BUCKETS, last.shape[1]), axis=1)
    extremes = np.ravel([(bucket.min(axis=1), bucket.max(axis=1)) for bucket in buckets])
    sketch = base64.b64encode(np.array([rounding.floor, *extremes], "<f4").tobytes()).decode()
    bits = xxhash.xxh3_64_hexdigest(logits.tobytes())
    return str(Fingerprint(weights, _hash(settings), bits, _machine() if half else "", sketch))


def mismatch(saved: object, ours: str) -> str | None:
    """How the model with fingerprint `ours` differs from the `saved` one, or None if it does not.

    The answer completes "this model ...".
    """
    if saved == ours:
        return None
    try:
        a, b = (Fingerprint(*str(text).split(".")) for text in (saved, ours))
        theirs, mine = a.numbers(), b.numbers()
    except (TypeError, ValueError):
        return "has other weights, settings or precision"
    if a.weights != b.weights:
        return "has other weights"
    if a.settings != b.settings or theirs.shape != mine.shape:
        return "has other settings or precision"
    # Half precision hides much within rounding, so the machine that saved it asks for equal bits.
    exact = a.machine and a.machine == b.machine
    tolerance = Rounding(float(max(theirs[0], mine[0]))).tolerance
    if a.logits == b.logits or (not exact and relative_error(mine[1:], theirs[1:]) <= tolerance):
        return None
    return "gives other logits from the same weights, so a layer or its code differs"


class WeightHasher:
    """Hashes a module's weights on every core, and never reads the same buffer twice."""

    def __init__(self) -> None:
        # Holding each buffer keeps its address from being reused, and MLX from writing to it.
        self._known: dict[object, tuple[np.ndarray, str]] = {}

    def __call__(self, module: nn.Module) -> str:
        weights = _weights(module)
        views = [_bits(weight) for _, weight in weights]
        keys = [(view.ctypes.data, view.shape, view.strides, view.dtype) for view in views]
        new = {key: view for key, view in zip(keys, views, strict=True) if key not in self._known}
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # xxhash releases the GIL.
            digests = pool.map(lambda view: _update(xxhash.xxh3_128(), view), new.values())
            for (key, view), digest in zip(new.items(), digests, strict=True):
                self._known[key] = view, digest.hexdigest()
        self._known = {key: self._known[key] for key in keys}
        described = [f"{name}{weight.shape}{weight.dtype}" for name, weight in weights]
        return _hash((described, [self._known[key][1] for key in keys]))


def layer_settings(module: nn.Module) -> list[str]:
    """The numbers that the library's constructors gave each layer, as they stand now.

    What users' own classes add is left to the probe, since it may be a counter or a record.
    """
    return sorted(
        f"{path}.{name}={float(value):.9g}"
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, Real) and name[0] != "_" and name in _library_names(type(layer))
    )


def version_1_fingerprint(module: nn.Module, arguments: Mapping[str, Any], kernels: bool) -> str:
    """What files hold that were saved before there was a probe: one hash, of weights and config."""
    weights = _weights(module)
    halves = any(weight.dtype in (mx.bfloat16, mx.float16) for _, weight in weights)
    return hash_arrays(repr((arguments, halves and not kernels)), dict(weights))


def hash_arrays(description: str, arrays: Mapping[str, mx.array]) -> str:
    """One hash of a text and of arrays of any size, with their names, shapes and types."""
    digest = xxhash.xxh3_128(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.shape}{array.dtype}".encode())
        _update(digest, _bits(array))
    return digest.hexdigest()


def is_library_class(kind: type) -> bool:
    """Whether MLX, mlx-lm or the workbench defines it."""
    return kind.__module__.startswith(("mlx.", "mlx_lm.", "workbench."))


def _weights(module: nn.Module) -> list[tuple[str, mx.array]]:
    return sorted(dict(tree_flatten(module.parameters())).items())


def _bits(array: mx.array) -> np.ndarray:
    """A view, never flattened in MLX: its dimensions are 32-bit, and NumPy has no bfloat16."""
    return np.atleast_1d(np.asarray(array.view(_UNSIGNED[array.itemsize])))


def _update(digest: xxhash.xxh3_128, view: np.ndarray) -> xxhash.xxh3_128:
    # A transposed array has to be copied, so take it a block at a time.
    for block in np.array_split(view, 1 + view.nbytes // _BLOCK_BYTES) if view.size else ():
        digest.update(np.ascontiguousarray(block).data)
    return digest


def _library_names(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        if is_library_class(base) and "__init__" in vars(base):
            yield from vars(base)["__init__"].__code__.co_names


def _machine() -> str:
    """A hash of what decides how MLX rounds here. It holds no host or user name."""
    x = mx.linspace(-4, 4, 64).astype(mx.bfloat16)
    fused = nn.gelu_approx(x).tolist()  # It rounds differently where MLX cannot compile.
    system = platform.system(), platform.release(), platform.machine()
    described = system, mx.device_info().get("device_name"), mx.default_device(), version("mlx")
    return _hash((described, fused))[:8]


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
