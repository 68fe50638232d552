"""Where each head looked when the model predicted one step."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from workbench.caching.kinds import kind_of, nearest_kind
from workbench.caching.lossy.policy import PolicyLike
from workbench.display import Shown, show
from workbench.errors import WorkbenchError, whole_number
from workbench.experiments.inside.revisit import Revisit, revisit
from workbench.models.model import Model
from workbench.models.tapped_pass import AttentionCall
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Shown):
    """The attention of the last of `tokens` to each of them. Layers and heads count from 0."""

    trace: Trace
    step: int
    tokens: list[int]  # The prompt, and the steps before this one.
    layers: list[int]  # The model's layer behind each entry of `weights`.
    layer_count: int  # Of the model, with those that have no attention.
    weights: np.ndarray  # [attention layers, query heads, positions]. NaN if a layer lacks a head.
    visible: np.ndarray  # Like `weights`: False outside a window, and for an evicted token.
    learned_sink: np.ndarray  # [attention layers, query heads]: the share that went to no token.
    warning: str | None
    selection: tuple[int | None, int | None] = (None, None)  # The layer and head on show.

    @property
    def sink(self) -> np.ndarray:
        """Each head's share on the first token and on any learned sink."""
        return self.weights[:, :, 0] + self.learned_sink

    @property
    def labels(self) -> list[str]:
        """The text, token by token."""
        return [self.trace.label(token) for token in self.tokens]

    def heads(self, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """A mask [attention layers, query heads] of one layer, one head, both or neither."""
        chosen = ~np.isnan(self.learned_sink)
        if layer is not None:
            layer = whole_number("layer", layer, 0, self.layer_count - 1)
            if layer not in self.layers:
                raise WorkbenchError(f"Layer {layer} has no attention. These do: {self.layers}.")
            chosen &= np.equal(self.layers, layer)[:, None]
        if head is not None:
            head = whole_number("head", head, 0, int(chosen.sum(axis=1).max(initial=1)) - 1)
            chosen &= np.arange(chosen.shape[1]) == head
        return chosen

    def mean(self, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """The weight of each position, averaged over all layers and heads or over those named."""
        if not self.layers:
            raise WorkbenchError("This model has no attention: all its layers are recurrent.")
        return self.weights[self.heads(layer, head)].mean(axis=0)

    def only(self, layer: int | None = None, head: int | None = None) -> "Attention":
        """The same result, showing this layer or head on the text."""
        self.heads(layer, head)
        return replace(self, selection=(layer, head))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each position: its mean weight, and the layer and head that gave it most."""
        import pandas as pd

        columns = {"position": range(len(self.tokens)), "token": self.labels}
        mean, chosen = self.mean(*self.selection), self.heads(*self.selection)
        layers, heads = np.argwhere(chosen)[self.weights[chosen].argmax(axis=0)].T
        peaks = {"peak": self.weights[chosen].max(axis=0), "layer": np.take(self.layers, layers)}
        return pd.DataFrame(columns | {"weight": mean} | peaks | {"head": heads})

    def plot(self) -> "Figure":
        """Each layer's mean weight by position, beside the sink's share."""
        return show(self, "plot")

    def __repr__(self) -> str:
        shape = "{} layers of {} heads over {:,} positions".format(*self.weights.shape)
        return f"<Attention at step {self.step}: {shape if self.layers else 'the model has none'}>"


def attention(
    model: Model, trace: Trace, step: int, *, cache_policy: PolicyLike | None = None
) -> Attention:
    """The attention weights of the position that predicts `step`, under the run's cache policy."""
    run = revisit(model, trace, step, cache_policy, attention=True)
    calls = run.tapped.attention
    shape = len(calls), max((call.queries.shape[1] for call in calls), default=0), len(run.tokens)
    weights, visible = np.full(shape, np.nan, np.float32), np.zeros(shape, bool)
    learned = np.full(shape[:2], np.nan, np.float32)
    for index, call in enumerate(calls):
        by_slot, mask = call.weights()[0, :, 0], call.visible()[0, :, 0]
        seen = mask if mask.dtype == bool else by_slot > 0
        positions = _positions(run, call, seen)
        heads = np.nonzero(seen)[0]
        weights[index, : len(by_slot)] = 0
        weights[index, heads, positions[seen]] = by_slot[seen]
        visible[index, heads, positions[seen]] = True
        rest = np.maximum(1 - by_slot.sum(axis=1), 0)
        learned[index, : len(by_slot)] = 0 if call.sinks is None else rest
    layers, count = [call.layer for call in calls], len(model.module.layers)
    return Attention(
        trace, run.step, run.tokens, layers, count, weights, visible, learned, run.warning
    )


def _positions(run: Revisit, call: AttentionCall, seen: np.ndarray) -> np.ndarray:
    """The position in each slot that the call read: [query heads, slots]."""
    (heads, slots), layer = seen.shape, run.after[call.cache]
    held = kind_of(layer).attended(run.before[call.cache], layer, slots)
    if held is None and nearest_kind(layer).by_position:  # A user's subclass of a plain cache.
        held = np.arange(len(run.tokens))[None]
    if held is not None and held.shape[1] >= slots and (held[:, slots:] < 0).all():
        positions = held[:, :slots].repeat(heads // len(held), axis=0)
        if (positions[seen] >= 0).all() and positions.max() == len(run.tokens) - 1:
            return positions
    raise WorkbenchError(
        f"The attention of layer {call.layer} cannot be shown on the text: which tokens it read "
        f"from its {type(layer).__name__} is unknown."
    )
