"""The answer to a question that partial evidence does not settle."""

import math
from collections.abc import Callable
from typing import Any


class Unknown(float):
    """A number known only to lie from `low` to `high`. It is NaN, so no sum or mean can hide it."""

    low: float
    high: float

    def __new__(cls, low: float = -math.inf, high: float = math.inf) -> "Unknown":
        self = super().__new__(cls, math.nan)
        self.low, self.high = float(low), float(high)
        return self

    def __getnewargs__(self) -> Any:
        return self.low, self.high

    def worded(self, spell: Callable[[float], str]) -> str:
        """The bounds as text, less those that every probability or count obeys."""
        if (self.low, self.high) in ((0, 1), (1, math.inf)):
            return "unknown"
        low, high = self.low not in (0, -math.inf), self.high < math.inf
        if low and high:
            ends = spell(self.low), spell(self.high)
            return f"≈{ends[0]}" if ends[0] == ends[1] else "–".join(ends)
        return f"≥{spell(self.low)}" if low else f"≤{spell(self.high)}" if high else "unknown"

    def __format__(self, spec: str) -> str:
        return self.worded(lambda end: format(int(end) if spec == "," else end, spec or ".3g"))

    def __repr__(self) -> str:
        bounded = math.isfinite(self.low) or math.isfinite(self.high)
        return f"unknown ({self.low:.4g} to {self.high:.4g})" if bounded else "unknown"


def between(low: float, high: float) -> Any:
    """The number, if its bounds differ only by rounding; otherwise `Unknown`."""
    return low if math.isclose(low, high, rel_tol=1e-9) else Unknown(low, high)


def bounds(value: float) -> tuple[float, float]:
    """The least and the most that a number, known or not, can be."""
    return (value.low, value.high) if isinstance(value, Unknown) else (value, value)
