"""The numbers that describe one step, all read from one draw, in float64 and in nats."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.sampling.candidates import Candidates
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
    final_entropy: float
    forced_by: str | None
    alternatives: tuple[Alternative, ...]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Summary":
        """A summary from the nested lists that JSON makes of it."""
        costs, rank, entropy, final_entropy, forced_by, alternatives = values
        others = tuple(Alternative(*fields) for fields in alternatives)
        return cls(Costs(*costs), rank, entropy, final_entropy, forced_by, others)


def costs_of(draw: Draw, token: int) -> Costs:
    """The surprise of `token`, and how far the sampler moved the distribution."""
    return _costs(draw, token, _raw_logprobs(draw.path[0]))


def summarize(draw: Draw, token: int) -> Summary:
    """The summary of a step at which `token` was written."""
    raw, final = draw.path[0], draw.path[-1]
    logprobs, label = _raw_logprobs(raw), draw.explain().label
    leaders = {*raw.ranked(ALTERNATIVES).tolist(), *final.ranked(ALTERNATIVES).tolist()}
    ids = np.array(sorted({*leaders, token, draw.token}))
    ids = ids[np.argsort(-raw.logits_of(ids), kind="stable")]
    # A removed token never returns, so the number of places that hold it names its remover.
    removers = ["logits", *(stage.name for stage in draw.stages), None]
    lasted = np.sum([candidates.positions(ids) >= 0 for candidates in draw.path], axis=0)
    alternatives = tuple(
        Alternative(other, label(other), math.exp(logprob), draw.prob(other), removers[places])
        for other, logprob, places in zip(ids.tolist(), logprobs(ids), lasted, strict=True)
    )
    rank = 1 + int(np.count_nonzero(raw.scores > raw.scores.dtype.type(raw.logits_of(token))))
    costs, forced_by = _costs(draw, token, logprobs), _forced_by(draw, token)
    return Summary(costs, rank, raw.entropy, final.entropy, forced_by, alternatives)


def funnel_of(draw: Draw) -> tuple[Level, ...]:
    """What each stage did. It costs a pass over the row for each, so it is no part of a summary."""
    return tuple(
        Level(r.name, r.survivors, r.mass_removed, r.entropy_after) for r in draw.explain()
    )


def _raw_logprobs(raw: Candidates) -> Callable[[Any], np.ndarray]:
    """The log-probabilities of any tokens, for one pass over the row and no copy of it."""
    top = float(raw.scores.max())
    log_total = math.log(kernels().total_weight(raw.scores, top, 1.0))
    return lambda ids: raw.logits_of(ids) - top - log_total


def _costs(draw: Draw, token: int, raw_logprobs: Callable[[Any], np.ndarray]) -> Costs:
    surprise = abs(float(raw_logprobs(token)))
    if draw.path[-1] is draw.path[0] and not draw.coins:
        return Costs(surprise, 0.0)
    log_ratio = np.log(np.maximum(draw.probs, 1e-300)) - raw_logprobs(draw.ids)
    return Costs(surprise, max(float(np.einsum("i,i", draw.probs, log_ratio)), 0.0))


def _forced_by(draw: Draw, token: int) -> str | None:
    for index, stage in enumerate(draw.stages):
        if isinstance(stage, Constraint):
            before, after = draw.path[index : index + 2]
            alone = len(after) == 1 < len(before) and after.ids[0] == token
            memory = draw.state.memories[index]
            if alone or (isinstance(memory, GrammarState) and memory.dictates(token)):
                return stage.name
    return None
