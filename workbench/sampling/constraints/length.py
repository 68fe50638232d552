"""A stage that keeps a run from ending before it has enough tokens."""

from collections.abc import Iterable, Sequence

import numpy as np

from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.stage import Candidates, History, Stage


def min_tokens(tokens: int, end_ids: Iterable[int]) -> Stage:
    """A stage that removes `end_ids` until `tokens` tokens have been generated."""
    return MIN_TOKENS.variant(tokens=tokens, end_ids=sorted(set(end_ids)))


def _remove_ends(
    c: Candidates, history: History, *, tokens: int, end_ids: Sequence[int]
) -> Candidates:
    if len(history.generated) >= tokens:
        return c
    others = np.isin(c.ids, end_ids, invert=True, kind="sort")
    return c.keep(others) if others.any() else c  # A finished grammar leaves only EOS.


MIN_TOKENS = Constraint(
    "min_tokens", _remove_ends, {}, help="Remove the tokens that would end the run too early."
)
