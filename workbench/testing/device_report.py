"""`workbench check`: the promises and the speed of one model on this machine, fit to publish.

The report has no model name, path, host name or error message, since any of them may be private.
"""

import os
import platform
import statistics
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from time import perf_counter

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step

from workbench.caching.budgets import machine_bytes, weight_bytes
from workbench.generation.api import stream
from workbench.models.model import Model
from workbench.models.rounding import Rounding
from workbench.sampling.sampler import Sampler
from workbench.testing.promises import BrokenPromiseError, Promises

# Every size follows from the measured speed, so that a slow model takes about a minute too.
_PHASE_SECONDS = 3
_LONGEST_PROMPT, _LONGEST_TEXT, _LONGEST_CACHE = 512, 32, 2200
_PACKAGES = ("mlx-workbench", "mlx", "mlx-lm", "numba")

Decoder = Callable[[Model, list[int], int], Iterator[object]]


def check(model: Model, say: Callable[[str], object]) -> bool:
    """Give `say` the report a line at a time. True if nothing failed."""
    passed = True

    def section(name: str, find: Callable[[], str], prefix: str = "") -> None:
        nonlocal passed
        try:
            found = prefix + find()
        except Exception as error:
            found, passed = f"FAILED: {_public(error)}", False
        say(f"{name:<29}{found}")

    section("Software", _software)
    section("Device", _device)
    section("Model", lambda: _model(model))
    say(f"{'Rounding':<29}{_rounding(model)}")  # A model that cannot run at all says why here.
    if model.fallbacks:
        say(f"{'Left to stock MLX':<29}{len(model.fallbacks)} layers; see model.fallbacks")
    prefill, decode = _rates(_workbench, model, _room(model, 16), 4)
    steps = _phase_tokens(model, decode, 4, _LONGEST_TEXT)
    length = _phase_tokens(model, prefill, 16, _LONGEST_CACHE)
    say("")
    for name, promise in Promises(model, steps, length).by_name().items():
        section(name, promise, "ok: ")
    say("")
    section("Tokens a second", lambda: _speeds(model).replace("\n", "\n" + " " * 29))
    section("Peak memory in MLX", lambda: f"{mx.get_peak_memory() / 1e6:,.0f} MB")
    return passed


def _public(error: Exception) -> str:
    if isinstance(error, BrokenPromiseError):
        return str(error)
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    return f"{type(error).__name__} at {Path(last.filename).relative_to(package)}:{last.lineno}"


def _software() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return f"{packages}, Python {platform.python_version()}"


def _device() -> str:
    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.system()
    name = mx.device_info().get("device_name", platform.machine())
    memory = machine_bytes() / 2**30
    kind = mx.default_device().type.name.upper()
    return f"{kind} of {name}, {os.cpu_count()} cores, {memory:.0f} GiB, {system}"


def _model(model: Model) -> str:
    weights = dict(tree_flatten(model.module.parameters())).values()
    dtypes = ", ".join(sorted({str(weight.dtype).removeprefix("mlx.core.") for weight in weights}))
    size = weight_bytes(model) / 1e6
    path = "CPU kernels" if model.kernels else "stock MLX"
    return f"{model.model_type}, {size:,.1f} MB of {dtypes}, on {path}"


def _rounding(model: Model) -> str:
    reduced = Rounding.of(mx.float32).floor > 2**-14
    return (
        f"floor {model.rounding.floor:.1e} of the largest logit; float32 products at "
        f"{'reduced' if reduced else 'full'} precision"
    )


def _speeds(model: Model) -> str:
    """Both read the same prompt and decode greedily. The slower one sets the sizes."""
    prefill, decode = _rates(_mlx_lm, model, _room(model, 8), 2)
    length = _phase_tokens(model, prefill, 8, _LONGEST_PROMPT)
    steps = _phase_tokens(model, decode, 4, _LONGEST_TEXT)
    ours, theirs = (_rates(each, model, length, steps) for each in (_workbench, _mlx_lm))
    return "\n".join(
        f"{name}: {a:,.1f}, and {b:,.1f} in mlx_lm ({a / b:.2f}x)"
        for name, a, b in zip((f"prefill of {length}", "decode"), ours, theirs, strict=True)
    )


def _rates(decoder: Decoder, model: Model, length: int, steps: int) -> tuple[float, float]:
    """Tokens a second of prefill and of decode: the better of two runs, as the first compiles."""
    rates = []
    for seed in range(2):
        prompt = np.random.default_rng(seed).integers(model.vocab_size, size=length).tolist()
        times = [perf_counter(), *(perf_counter() for _ in decoder(model, prompt, steps + 1))]
        first, *later = (end - start for start, end in pairwise(times))
        rates.append((length / first, 1 / statistics.median(later)))
    prefills, decodes = zip(*rates, strict=True)
    return max(prefills), max(decodes)


def _workbench(model: Model, prompt: list[int], count: int) -> Iterator[object]:
    endless = Sampler(temperature=0, logit_bias=dict.fromkeys(model.eos_ids, -np.inf))
    return stream(model, prompt, endless, max_tokens=count, seed=0)


def _mlx_lm(model: Model, prompt: list[int], count: int) -> Iterator[object]:
    yield from generate_step(mx.array(prompt), model.module, max_tokens=count)
    mx.synchronize()  # It runs a token ahead, which would be charged to the next timing.


def _phase_tokens(model: Model, rate: float, least: int, most: int) -> int:
    """How many tokens fill a phase at this rate, within the bounds."""
    return _room(model, min(max(int(rate * _PHASE_SECONDS), least), most))


def _room(model: Model, count: int) -> int:
    """`count`, or less if a prompt and a text that long might not fit the model's positions."""
    return min(count, (model.max_positions or 4 * count) // 2 - 1)
