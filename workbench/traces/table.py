"""A trace's steps as columns."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import one_of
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
        return np.fromiter((getattr(step, name) for step in steps), _COLUMNS[name], len(steps))
    stages = _stage_columns(steps) if all(step.recorded for step in steps) else {}
    return stages[one_of("column", name, [*_COLUMNS, *stages])]


def frame(steps: Sequence[Step]) -> "pd.DataFrame":
    """A row per step. Without logits, the columns that need them are left out."""
    import pandas as pd

    recorded = all(step.recorded for step in steps)
    stages = _stage_columns(steps) if recorded else {}  # First: a funnel brings the rest with it.
    names = [name for name in _COLUMNS if recorded or name not in _NEED_LOGITS]
    columns: dict[str, Any] = {"step": np.arange(len(steps))}
    columns |= {name: column(steps, name) for name in names}
    return pd.DataFrame(columns | stages)


def _stage_columns(steps: Sequence[Step]) -> dict[str, np.ndarray]:
    """Survivors and mass removed by stage; NaN where a branch's other sampler lacks the stage."""
    columns: dict[str, np.ndarray] = {}
    for index, step in enumerate(steps):
        seen: Counter[str] = Counter()
        for level in step.funnel:
            seen[level.name] += 1
            stage = level.name if seen[level.name] == 1 else f"{level.name}_{seen[level.name]}"
            for field in ("survivors", "mass_removed"):
                if (name := f"{stage}_{field}") not in columns:
                    columns[name] = np.full(len(steps), np.nan)
                columns[name][index] = getattr(level, field)
    return columns
