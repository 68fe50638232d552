"""The numbers that describe one step, all read from one draw, in float64 and in nats."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.sampling.compiled import kernels
from workbench.sampling.constraint import Constraint
from workbench.sampling.draw import Draw
from workbench.sampling.grammar import GrammarState

ALTERNATIVES = 5


class Alternative(NamedTuple):
    """A token that was in the running, and the stage that removed it, if one did."""

    id: int
    text: str
    raw_prob: float
    final_prob: float
    removed_by: str | None


class Level(NamedTuple):
    """One stage of the funnel: the tokens it left, the probability it cut, the entropy after it."""

    name: str
    survivors: int
    mass_removed: float
    entropy: float


class Costs(NamedTuple):
    """What every trace keeps: −ln p of the token under the model, and KL(final ‖ raw)."""

    surprise: float
    distortion: float


class Summary(NamedTuple):
    """What a step shows without running its sampler again."""

    costs: Costs
    rank: int
    entropy: float
    forced_by: str | None
    alternatives: tuple[Alternative, ...]
    funnel: tuple[Level, ...]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Summary":
        """A summary from the nested lists that JSON makes of it."""
        costs, rank, entropy, forced_by, alternatives, funnel = values
        others = tuple(Alternative(*fields) for fields in alternatives)
        levels = tuple(Level(*fields) for fields in funnel)
        return cls(Costs(*costs), rank, entropy, forced_by, others, levels)


def costs_of(draw: Draw, token: int) -> Costs:
    """The surprise of `token`, and how far the sampler moved the distribution."""
    raw = draw.path[0]
    top = float(raw.scores.max())
    log_total = math.log(kernels().total_weight(raw.scores, top, 1.0))
    surprise = top - float(raw.logits_of(token)) + log_total
    if draw.path[-1] is raw and not draw.coins:
        return Costs(surprise, 0.0)
    log_ratio = np.log(np.maximum(draw.probs, 1e-300)) - (raw.logits_of(draw.ids) - top)
    return Costs(surprise, max(float(np.einsum("i,i", draw.probs, log_ratio)) + log_total, 0.0))


def summarize(draw: Draw, token: int) -> Summary:
    """The summary of a step at which `token` was written."""
    explanation, raw = draw.explain(), draw.path[0]
    leaders = {*raw.ranked(ALTERNATIVES).tolist(), *draw.path[-1].ranked(ALTERNATIVES).tolist()}
    ids = np.array(sorted({*leaders, token, draw.token}))
    ids = ids[np.argsort(-raw.logits_of(ids), kind="stable")]
    # A removed token never returns, so the number of places that hold it names its remover.
    removers = ["logits", *(stage.name for stage in draw.stages), None]
    lasted = sum((candidates.positions(ids) >= 0).astype(int) for candidates in draw.path)
    alternatives = tuple(
        Alternative(id_, explanation.label(id_), prob, draw.prob(id_), removers[places])
        for id_, prob, places in zip(
            ids.tolist(), raw.probs_of(ids).tolist(), np.ravel(lasted).tolist(), strict=True
        )
    )
    funnel = tuple(Level(r.name, r.survivors, r.mass_removed, r.entropy_after) for r in explanation)
    rank = 1 + int(np.count_nonzero(raw.scores > raw.scores.dtype.type(raw.logits_of(token))))
    forced_by = _forced_by(draw, token)
    return Summary(costs_of(draw, token), rank, raw.entropy, forced_by, alternatives, funnel)


def _forced_by(draw: Draw, token: int) -> str | None:
    for index, stage in enumerate(draw.stages):
        if isinstance(stage, Constraint):
            before, after = draw.path[index : index + 2]
            alone = len(after) == 1 < len(before) and after.ids[0] == token
            memory = draw.state.memories[index]
            if alone or (isinstance(memory, GrammarState) and memory.dictates(token)):
                return stage.name
    return None
