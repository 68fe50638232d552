"""What a cache holds, as DataFrames that draw themselves in a notebook.

Each is a snapshot, and keeps none of the cache's memory alive. Filter or sort one and you have a
plain DataFrame.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import mlx.core as mx
import numpy as np
import pandas as pd

from workbench.caching.inspection.sources import CacheLike, CacheText, InspectedLayer, read
from workbench.display import Shown
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.models.model import Model
from workbench.models.tapped_pass import as_numpy

LayerNames = int | str | Iterable[int | str] | None
R = TypeVar("R", bound="_SurveyTable")


@dataclass(frozen=True, eq=False)
class Survey:
    """What is kept of one layer once its arrays have been measured."""

    label: str
    positions: np.ndarray  # [heads, slots], -1 where unused. One row if all heads agree.
    live: np.ndarray  # Shaped like positions: the slots that the next token reads.
    key_norms: np.ndarray  # [heads, slots]
    value_norms: np.ndarray
    states: list[tuple[tuple[int, ...], np.ndarray]]  # Each array's shape, and its norm by head.
    capacity: float
    attention: np.ndarray | None = None  # [heads, slots, 2]: newest and summed.


class _SurveyTable(Shown, pd.DataFrame):
    _metadata: ClassVar[list[str]] = ["surveys", "text"]
    surveys: list[Survey]
    text: CacheText

    def to_frame(self) -> pd.DataFrame:
        """The same rows, shown as a plain table."""
        return pd.DataFrame(self)


class SlotTable(_SurveyTable):
    """A row for each used slot: layer, head (missing where all agree), slot, position, token."""


class NormTable(_SurveyTable):
    """A row for each layer, head and held position: token, key_norm, value_norm."""


class AttentionTable(_SurveyTable):
    """A row for each layer, head and kept position: token, attention, summed_attention."""


class StateTable(_SurveyTable):
    """A row for each recurrent layer, state array and head: shape, norm."""


class MemoryTable(_SurveyTable):
    """Bytes in use at each context length, for each kind of layer and in total."""


class CacheTable(_SurveyTable):
    """A row for each layer: kind, offset, tokens, used_bytes, allocated_bytes, dtype, can_trim."""

    def slots(self, layers: LayerNames = None) -> SlotTable:
        """Which token sits in which slot, in the order of memory."""
        surveys, rows = self._chosen(layers), []
        for survey in surveys:
            head, slot = np.nonzero(survey.positions >= 0)
            heads = pd.array(head if len(survey.positions) > 1 else [None] * len(head), "Int64")
            rows.append({"head": heads, "slot": slot, "position": survey.positions[head, slot]})
        return self._by_position(SlotTable, surveys, rows)

    def evicted(self) -> set[int]:
        """The positions that no head of any attention layer holds any more."""
        held = [survey.positions.ravel() for survey in self.surveys if survey.positions.size]
        seen = int(self["offset"].fillna(0).max()) if held else 0
        return set(range(seen)).difference(*(np.unique(each).tolist() for each in held))

    def norms(self, layers: LayerNames = None) -> NormTable:
        """The length of every cached key and value, oldest token first. Shown as heat maps."""
        surveys, rows = self._chosen(layers), []
        for survey in surveys:
            positions = np.broadcast_to(survey.positions, survey.key_norms.shape)
            head, slot = np.nonzero(positions >= 0)
            order = np.lexsort((positions[head, slot], head))
            cells = head[order], slot[order]
            norms = {"key_norm": survey.key_norms[cells], "value_norm": survey.value_norms[cells]}
            rows.append({"head": cells[0], "position": positions[cells], **norms})
        return self._by_position(NormTable, surveys, rows)

    def attention(self, layers: LayerNames = None) -> AttentionTable:
        """What each head kept under a policy that evicts by attention, and the attention it got.

        That is the last observed query's, and the sum over all. NaN where none was observed.
        """
        surveys, rows = [], []
        for survey in self._chosen(layers):
            if survey.attention is not None:
                positions = np.broadcast_to(survey.positions, survey.attention.shape[:2])
                cells = np.nonzero(positions >= 0)
                newest, summed = survey.attention[cells].T
                scores = {"attention": newest, "summed_attention": summed}
                rows.append({"head": cells[0], "position": positions[cells], **scores})
                surveys.append(survey)
        if not surveys:
            raise WorkbenchError(
                "These layers record no attention. Use a cache policy such as 'snapkv128' or "
                "'h2o128', or wb.attention for one step of any run."
            )
        return self._by_position(AttentionTable, surveys, rows)

    def state_norms(self) -> StateTable:
        """The length of each head's recurrent state, and of any array in an unknown class."""
        rows = [
            (survey.label, index, shape, head, float(norm))
            for survey in self.surveys
            for index, (shape, norms) in enumerate(survey.states)
            for head, norm in enumerate(norms)
        ]
        return StateTable(rows, columns=["layer", "array", "shape", "head", "norm"])

    def memory(self, lengths: Iterable[int] | None = None) -> MemoryTable:
        """The bytes that these layers use when decoding reaches each length, with no model call.

        NaN where growth cannot be known: an unknown class, or a keep rule of your own.
        """
        if not self["used_bytes"].any():
            raise WorkbenchError("An empty cache has no size per token yet. Extend it first.")
        lengths = [4**power for power in range(2, 9)] if lengths is None else lengths
        tokens = np.array([whole_number("A context length", length, 1) for length in lengths])
        kinds: dict[str, np.ndarray] = {}
        for survey, row in zip(self.surveys, self.itertuples(), strict=True):
            if row.used_bytes:
                held = 1 if survey.capacity == 0 else np.minimum(tokens, survey.capacity)
                unit = row.used_bytes / max(np.count_nonzero(survey.positions[0] >= 0), 1)
                kinds[row.kind] = kinds.get(row.kind, np.zeros(len(tokens))) + unit * held
        return MemoryTable(kinds | {"total": sum(kinds.values())}, pd.Index(tokens, name="tokens"))

    def _chosen(self, layers: LayerNames) -> list[Survey]:
        if layers is None:
            return self.surveys
        names = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
        # "3" also names the parts of a mixed layer, "3.0" and "3.1".
        known: dict[str, list[Survey]] = {}
        for survey in self.surveys:
            for name in {survey.label, survey.label.partition(".")[0]}:
                known.setdefault(name, []).append(survey)
        chosen = [survey for name in names for survey in known[one_of("layer", str(name), known)]]
        if not chosen:
            raise WorkbenchError("No layer was chosen. Name some, or pass None for all.")
        return list(dict.fromkeys(chosen))

    def _by_position(self, table: type[R], surveys: list[Survey], rows: list[dict]) -> R:
        parts = [pd.DataFrame({"layer": s.label, **r}) for s, r in zip(surveys, rows, strict=True)]
        frame = table(pd.concat(parts, ignore_index=True))
        labels = np.array([*self.text.labels, None], object)
        after = list(frame).index("position") + 1
        frame.insert(after, "token", labels[np.minimum(frame["position"], len(labels) - 1)])
        frame.surveys, frame.text = surveys, self.text
        return frame


def inspect_cache(
    source: CacheLike, *, tokens: Sequence[int] | None = None, model: Model | None = None
) -> CacheTable:
    """The layers of a Context or of a bare mlx-lm cache list.

    The table leads on to `.slots()`, `.norms()`, `.attention()`, `.state_norms()` and `.memory()`.
    A bare list does not know its text: pass `tokens`, and `model` to spell them.
    """
    layers, text = read(source, tokens, model)
    rows = pd.DataFrame(map(_summary, layers))
    table = CacheTable(rows.astype({"offset": "Int64", "tokens": "Int64"}))
    table.surveys, table.text = list(map(_survey, layers)), text
    return table


def _summary(layer: InspectedLayer) -> dict[str, object]:
    held = layer.contents
    has_slots = held.keys is not None or held.offset == 0
    return {
        "layer": layer.label,
        "kind": held.kind,
        "offset": held.offset,
        "tokens": (np.atleast_2d(held.positions)[0] >= 0).sum() if has_slots else None,
        "used_bytes": held.used_bytes,
        "allocated_bytes": held.allocated_bytes,
        "dtype": held.dtype,
        "can_trim": bool(held.can_trim),
    }


def _survey(layer: InspectedLayer) -> Survey:
    held = layer.contents
    positions = np.atleast_2d(held.positions)
    if (positions == positions[0]).all():
        positions = positions[:1]
    states = [(shape, _lengths(heads)) for shape, heads in layer.states()]
    norms = _norms(held.keys), _norms(held.values)
    live = np.atleast_2d(layer.live)[: len(positions)]
    return Survey(layer.label, positions, live, *norms, states, layer.capacity, held.attention)


def _norms(vectors: mx.array | None) -> np.ndarray:
    return np.empty((1, 0), np.float32) if vectors is None else _lengths(as_numpy(vectors))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...d,...d->...", vectors, vectors))
