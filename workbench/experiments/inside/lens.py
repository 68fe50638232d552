"""The logit lens: what the model would predict if it stopped after each layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from workbench.caching.lossy.policy import PolicyLike
from workbench.display import Shown, show
from workbench.errors import WorkbenchError, whole_number
from workbench.experiments.inside.revisit import revisit
from workbench.models.model import Model
from workbench.models.tapped_pass import as_numpy
from workbench.models.taps import head
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_RIVALS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Shown):
    """The prediction of one step after each layer, before any sampler. Layers count from 0."""

    trace: Trace
    step: int
    logits: np.ndarray  # [layers, vocabulary]. The last row is the model's own.
    hidden: np.ndarray  # [layers, width], before the final norm.
    warning: str | None

    @property
    def token(self) -> int:
        """The token that was written."""
        return self.trace[self.step].token

    @cached_property
    def rivals(self) -> list[int]:
        """The other tokens that lead after the last layer."""
        leaders = _leaders(self.logits[-1], _RIVALS + 1).tolist()
        return [token for token in leaders if token != self.token][:_RIVALS]

    @property
    def decided_at(self) -> int | None:
        """The layer from which the written token leads to the end. None if another ends ahead."""
        behind = np.flatnonzero(self.ranks() > 1)
        layer = int(behind[-1]) + 1 if len(behind) else 0
        return layer if layer < len(self.logits) else None

    def top(self, count: int = 5) -> np.ndarray:
        """Each layer's leading token ids, best first: [layers, count]."""
        count = whole_number("count", count, 1)
        return np.array([_leaders(row, count) for row in self.logits])

    def probs(self, token: int | str | None = None) -> np.ndarray:
        """A token's probability by layer. It is an id or its text; by default the written one."""
        return np.exp(self.logits[:, self._id(token)] - self._log_totals)

    def ranks(self, token: int | str | None = None) -> np.ndarray:
        """A token's rank by layer, where 1 leads."""
        column = self._id(token)
        return np.array([np.count_nonzero(row > row[column]) + 1 for row in self.logits])

    def to_frame(self) -> "pd.DataFrame":
        """A row for each layer: its leading token, and the written token's rank and probability."""
        import pandas as pd

        leaders = self.logits.argmax(axis=1)
        columns = {
            "layer": range(len(leaders)),
            "leader": [self.trace.label(token) for token in leaders.tolist()],
            "leader_id": leaders,
            "leader_prob": np.exp(self.logits.max(axis=1) - self._log_totals),
        }
        return pd.DataFrame(columns | {"rank": self.ranks(), "prob": self.probs()})

    def plot(self) -> "Figure":
        """The rank and probability of the written token and its rivals, by layer."""
        return show(self, "plot")

    def __repr__(self) -> str:
        layer = self.decided_at
        fate = f"ends at rank {self.ranks()[-1]}" if layer is None else f"leads from layer {layer}"
        written = self.trace[self.step].text
        return f"<Lens of step {self.step}, {len(self.logits)} layers: {written!r} {fate}>"

    @cached_property
    def _log_totals(self) -> np.ndarray:
        tops = self.logits.max(axis=1)
        totals = [np.exp(row - top).sum() for row, top in zip(self.logits, tops, strict=True)]
        return tops + np.log(np.array(totals, float))

    def _id(self, token: int | str | None) -> int:
        if token is None:
            return self.token
        if not isinstance(token, str):
            return whole_number("token", token, 0, self.logits.shape[1] - 1)
        vocabulary = self.trace.vocabulary
        if not (ids := vocabulary.ids_of(token) if vocabulary else []):
            raise WorkbenchError(f"{token!r:.60} is not one token. Give its first token, or an id.")
        return max(ids, key=self.logits[-1].__getitem__)


def lens(model: Model, trace: Trace, step: int, *, cache_policy: PolicyLike | None = None) -> Lens:
    """The model's final norm and head, applied after each layer where it predicts `step`."""
    run = revisit(model, trace, step, cache_policy, hidden=True)
    states = [state[0, 0] for state in run.tapped.hidden]
    logits = head(model, states)
    logits[-1] = run.logits  # `head` takes a batch of rows, which may round differently.
    return Lens(trace, run.step, logits, np.array(list(map(as_numpy, states))), run.warning)


def _leaders(row: np.ndarray, count: int) -> np.ndarray:
    floor = np.partition(row, rank := max(len(row) - count, 0))[rank]
    ids = np.flatnonzero(row >= floor)
    return ids[np.argsort(-row[ids], kind="stable")[:count]]
