"""A trace's steps as columns."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import one_of
from workbench.sampling.partial.unknown import Unknown, bounds
from workbench.traces.step import Step

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS: dict[str, type] = {
    "token": int,
    "text": object,
    "raw_prob": float,
    "final_prob": float,
    "rank": int,
    "entropy": float,
    "surprise": float,
    "survivors": int,
    "final_entropy": float,
    "distortion": float,
    "seconds": float,
    "origin": object,
    "segment": object,
    "forced_by": object,
    "alternatives": object,
}
_NEED_LOGITS = ("rank", "entropy", "final_entropy", "forced_by", "alternatives")


def column(steps: Sequence[Step], name: str) -> np.ndarray:
    """One column of `frame`."""
    if name in _COLUMNS:
        return with_bounds(name, [getattr(step, name) for step in steps], _COLUMNS[name])[name]
    columns = _all_columns(steps)
    return columns[one_of("column", name, {**_COLUMNS, **columns})]


def frame(steps: Sequence[Step]) -> "pd.DataFrame":
    """A row per step. Without logits, the columns that need them are left out."""
    import pandas as pd

    return pd.DataFrame({"step": np.arange(len(steps))} | _all_columns(steps))


def _all_columns(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    recorded = all(step.recorded for step in steps)
    stages = _stage_columns(steps) if recorded else {}  # First: one draw then fills in everything.
    columns: dict[str, np.ndarray] = {}
    for name, kind in _COLUMNS.items():
        if recorded or name not in _NEED_LOGITS:
            columns |= with_bounds(name, [getattr(step, name) for step in steps], kind)
    if any(step.evidence for step in steps):
        columns["unseen"] = np.array([s.evidence.unseen if s.evidence else 0.0 for s in steps])
    return columns | stages


def with_bounds(name: str, values: list[Any], kind: type) -> dict[str, np.ndarray]:
    """The values. If any is unknown it is NaN, and `name_low` and `name_high` bound them all."""
    if not any(isinstance(value, Unknown) for value in values):
        return {name: np.fromiter(values, kind, len(values))}
    low, high = np.array(list(map(bounds, values)), float).T
    return {name: np.array(values, float), f"{name}_low": low, f"{name}_high": high}


def _stage_columns(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """Survivors and mass removed by stage; NaN if unknown, or if a step lacks the stage."""
    columns: dict[str, np.ndarray] = {}
    for index, step in enumerate(steps):
        seen: Counter[str] = Counter()
        for level in step.funnel if step.sampler_known else ():
            seen[level.name] += 1
            stage = level.name if seen[level.name] == 1 else f"{level.name}_{seen[level.name]}"
            for field in ("survivors", "mass_removed"):
                if (name := f"{stage}_{field}") not in columns:
                    columns[name] = np.full(len(steps), np.nan)
                columns[name][index] = getattr(level, field)
    return columns
