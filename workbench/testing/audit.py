"""A search for the shortest sequence of actions on which a cache stops being invisible."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral, Real
from typing import Any

import mlx.core as mx
import numpy as np

from workbench.caching.context import Context
from workbench.caching.kinds import contents, kind_of, layers_of
from workbench.display import Shown
from workbench.errors import WorkbenchError, whole_number
from workbench.models.model import Model
from workbench.models.rounding import Rounding, largest_gap
from workbench.testing.sequences import CacheOp, CacheOps, cost, random_sequences, shrunk

_FAILURES_SHRUNK = 2  # Shrinking finds a local minimum, so it starts from more than one place.
_LONGEST_CHECKED = 16  # Model.forward may split a longer step in two if asked for logits.


@dataclass(frozen=True)
class Audit(Shown):
    """What an audit found. It is true if it passed, so `assert audit, audit` makes a test."""

    model: str
    steps: CacheOps  # The shortest failing sequence; empty if there is none.
    error: float  # The largest logit error after the last step, or over all if none failed.
    sequences: int
    verdict: str

    @property
    def passed(self) -> bool:
        return not self.steps

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        steps = (f"{number}. {step}" for number, step in enumerate(self.steps, 1))
        head = f"The audit of {self.model} {'passed' if self.passed else 'failed'}."
        return "\n".join([head, *steps, self.verdict])


def audit_cache(
    model: Model,
    *,
    trim: Callable[..., Any] | None = None,
    copy: Callable[[Any], Any] | None = None,
    examples: int = 60,
    max_tokens: int = 2048,
    tolerance: float | None = None,
    seed: int = 0,
) -> Audit:
    """Test your `trim(cache, n)` or `copy(cache)` of an mlx-lm cache list against uncached passes.

    `trim` works in place or returns a new cache list. It may return how many tokens it dropped,
    so 0 declines, and it is given the cache's ids if it has a parameter named `tokens`. With
    neither function, `wb.Context` itself is audited on this model. `examples` sequences of up to
    `max_tokens` are tried. The `tolerance` on logits follows from `model.rounding` by default.
    """
    for name, function in (("trim", trim), ("copy", copy)):
        if function is not None and not callable(function):
            raise WorkbenchError(f"{name} must be a function, not {function!r:.60}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise WorkbenchError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    limit = min(whole_number("max_tokens", max_tokens, 2), model.max_positions or max_tokens)
    auditor = _Auditor(model, trim, copy, limit, tolerance, whole_number("seed", seed))
    actions = ["trim"] * bool(auditor.trim) + ["copy"] * bool(auditor.copy)
    drawn = random_sequences(actions, auditor.landmarks, limit, seed)
    tried = map(auditor.failing_part, islice(drawn, whole_number("examples", examples, 1)))
    failures = islice(filter(None, tried), _FAILURES_SHRUNK)
    shortest = min((shrunk(each, auditor.failing_part) for each in failures), key=cost, default=())
    if shortest:
        failure = auditor.outcomes[shortest]
        return Audit(model.name, shortest, failure.error, auditor.runs, str(failure.fault))
    error = max(outcome.error for outcome in auditor.outcomes.values())
    return Audit(model.name, (), error, auditor.runs, auditor.clean_verdict(error))


@dataclass
class _Outcome:
    steps: list[CacheOp] = field(default_factory=list)
    error: float = 0.0
    fault: str | None = None


@dataclass(eq=False)
class _Auditor:
    """Runs sequences of steps on the user's functions, or on a Context if there are none."""

    model: Model
    trim: Callable[..., Any] | None
    copy: Callable[[Any], Any] | None
    max_tokens: int
    tolerance: float | None
    seed: int

    def __post_init__(self) -> None:
        self.on_context = self.trim is None and self.copy is None
        if self.on_context:
            self.trim, self.copy = Context.rewind, Context.fork
        probe = Context(self.model)
        probe.extend([0])
        layers = layers_of(probe.cache)
        self.landmarks = {size for layer in layers for size in kind_of(layer).landmarks(layer)}
        self.quantized = any(contents(layer).kind == "quantized" for layer in layers)
        # Rounding can tip a number into a quantized cache's next bin.
        floor = Rounding.of(mx.bfloat16).floor if self.quantized else 0
        self.rounding = Rounding(max(self.model.rounding.floor, floor))
        self.outcomes: dict[CacheOps, _Outcome] = {}
        self._fresh_logits = functools.lru_cache(128)(self._fresh_pass)
        self.runs = self.trims = self.declined = 0

    def failing_part(self, steps: CacheOps) -> CacheOps:
        """The steps as they were really done, up to the one that failed. Empty if none did."""
        if steps not in self.outcomes:
            outcome = _Outcome()
            try:
                self._perform(steps, outcome)
            except Exception as error:
                outcome.error, outcome.fault = np.inf, f"The last step raised {error!r}."
            self.outcomes[steps] = self.outcomes[tuple(outcome.steps)] = outcome
            self.runs += 1
        outcome = self.outcomes[steps]
        return tuple(outcome.steps) if outcome.fault else ()

    def clean_verdict(self, error: float) -> str:
        verdict = f"No logit differs from a fresh pass by more than {error:.2g}."
        if self.declined:
            verdict += f" {self.declined:,} of {self.trims:,} trims were declined."
        if beyond := sorted(size for size in self.landmarks if size + 2 >= self.max_tokens):
            verdict += (
                f" The cache changes at {beyond} tokens, which no sequence was long enough for."
            )
        return verdict

    def _perform(self, steps: Sequence[CacheOp], outcome: _Outcome) -> None:
        first = Context(self.model) if self.on_context else self.model.make_cache()
        caches: dict[str, Any] = {"cache": first}
        tokens: dict[str, list[int]] = {"cache": []}
        random_ids = np.random.default_rng(self.seed)
        for action, count, on in steps:
            on = on if on in caches else "cache"
            held = tokens[on]
            count = min(count, len(held) if action == "trim" else self.max_tokens - len(held))
            if action == "copy" and self.copy:
                outcome.steps.append(CacheOp("copy"))
                caches["copy"], tokens["copy"] = self.copy(caches["cache"]), tokens["cache"][:]
                if caches["copy"] is None:
                    raise WorkbenchError("copy returned None. Return the new cache list.")
            elif action == "trim" and count:
                outcome.steps.append(CacheOp(action, count, on))
                caches[on], dropped = self._trim(caches[on], count, held)
                del held[len(held) - dropped :]
            elif count:
                outcome.steps.append(CacheOp(action, count, on))
                new = random_ids.integers(self.model.vocab_size, size=count).tolist()
                held += new
                logits = self._extend(caches[on], new)
                if count <= _LONGEST_CHECKED and not self._agrees(logits, held, outcome):
                    return

    def _extend(self, cache: Any, ids: list[int]) -> np.ndarray:
        if self.on_context:
            return cache.extend(ids)
        return self.model.forward([ids], cache, int(len(ids) <= _LONGEST_CHECKED)).reshape(-1)

    def _trim(self, cache: Any, count: int, tokens: list[int]) -> tuple[Any, int]:
        """The cache after the user's trim, and how many tokens it claims to have dropped."""
        assert self.trim is not None
        wants_tokens = "tokens" in list(inspect.signature(self.trim).parameters)[2:]
        result = self.trim(cache, count, **({"tokens": tokens[:]} if wants_tokens else {}))
        if isinstance(result, list) and not any(isinstance(r, Integral | None) for r in result):
            cache = result
        elif isinstance(result, Integral) and result is not True:
            count = whole_number("The count that trim returns", int(result), 0, len(tokens))
        self.trims += 1
        self.declined += count == 0
        return cache, count

    def _fresh_pass(self, tokens: tuple[int, ...]) -> np.ndarray:
        # Quantizing is meant to change the logits, so there the reference is a fresh cache.
        cache = self.model.make_cache() if self.quantized else None
        return self.model.forward([tokens], cache)[0, 0]

    def _agrees(self, logits: np.ndarray, tokens: list[int], outcome: _Outcome) -> bool:
        expected = self._fresh_logits(tuple(tokens))
        allowed = self.rounding.allowed(expected) if self.tolerance is None else self.tolerance
        error = largest_gap(logits, expected)
        if error <= allowed:
            outcome.error = max(outcome.error, error)
            return True
        outcome.error = error
        outcome.fault = (
            f"The logits then differ from a fresh pass over the same tokens by {error:.2g}, "
            f"where rounding explains {allowed:.2g}."
        )
        if all(step.action == "extend" for step in outcome.steps):
            outcome.fault += (
                " Nothing was trimmed or copied: the fault is in the model or its cache."
            )
        return False
