"""The numbers that describe one step, all read from one draw, in float64 and in nats."""

import math
from typing import NamedTuple

import numpy as np

from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.constraints.grammar import GrammarState
from workbench.sampling.draw import Draw
from workbench.sampling.partial.candidates import count_of, rank_of
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.partial_draw import PartialDraw
from workbench.sampling.stage import Candidates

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


class Odds(NamedTuple):
    """What a trace has even without logits: the token's probability under the sampler, its −ln p
    under the model, and KL(final ‖ raw)."""

    final_prob: float
    surprise: float
    distortion: float


class Summary(NamedTuple):
    """What a step shows without running its sampler again."""

    rank: int
    entropy: float
    final_entropy: float
    forced_by: str | None
    alternatives: tuple[Alternative, ...]


def surprise_of(raw: Candidates, token: int) -> float:
    """−ln p of a token under the model, in one pass over the row."""
    top, log_total = raw.normalizer
    return abs(float(raw.logits_of(token)) - top - log_total)


def odds_of(draw: Draw, token: int) -> Odds:
    """The odds of a step at which `token` was written."""
    if isinstance(draw, PartialDraw):
        return Odds(draw.prob(token), draw.evidence.surprise(token), _partial_distortion(draw))
    raw, final = draw.path[0], draw.path[-1]
    surprise = surprise_of(raw, token)
    if draw.coins:
        final = Candidates.among(draw.ids, np.log(draw.probs.clip(1e-300)), raw.vocab_size)
    elif final is raw:
        return Odds(math.exp(-surprise), surprise, 0.0)
    return Odds(draw.prob(token), surprise, final.divergence(raw))


def _partial_distortion(draw: PartialDraw) -> float:
    if not draw.coins and draw.path[-1] is draw.path[0]:
        return 0.0
    if not draw.settled:
        return Unknown(0, math.inf)
    raw = draw.evidence.logprobs[draw.evidence.ids.searchsorted(draw.ids)]
    return max(float(draw.probs @ (np.log(draw.probs.clip(1e-300)) - raw)), 0.0)


def summary_of(draw: Draw, token: int) -> Summary:
    """The summary of a step at which `token` was written."""
    raw, final, explanation = draw.path[0], draw.path[-1], draw.explain()
    leaders = {*raw.ranked(ALTERNATIVES).tolist(), *final.ranked(ALTERNATIVES).tolist()}
    ids = np.array(sorted({*leaders, token, draw.token} - {None}))
    ids = ids[np.argsort(-raw.logits_of(ids).astype(float), kind="stable")]
    if isinstance(draw, PartialDraw):
        probs = [prob_of(draw.evidence.surprise(other)) for other in ids.tolist()]
        removers = [fate.removed_by for fate in explanation.fates_of(ids.tolist())]
    else:
        top, log_total = raw.normalizer
        probs = list(map(math.exp, raw.logits_of(ids) - top - log_total))
        # A removed token never returns, so the number of stages that it outlasts names its remover.
        names = ["logits", *(stage.name for stage in draw.stages), None]
        lasted = np.sum([candidates.positions(ids) >= 0 for candidates in draw.path], axis=0)
        removers = [names[count] for count in lasted]
    alternatives = tuple(
        Alternative(other, explanation.label(other), prob, draw.prob(other), remover)
        for other, prob, remover in zip(ids.tolist(), probs, removers, strict=True)
    )
    forced_by = _forced_by(draw, token)
    return Summary(rank_of(raw, token), raw.entropy, final.entropy, forced_by, alternatives)


def prob_of(surprise: float) -> float:
    """The probability that a surprise stands for."""
    if isinstance(surprise, Unknown):
        return Unknown(math.exp(-surprise.high), math.exp(-surprise.low))
    return math.exp(-surprise)


def funnel_of(draw: Draw) -> tuple[Level, ...]:
    """What each stage did."""
    return tuple(
        Level(r.name, r.survivors, r.mass_removed, r.entropy_after) for r in draw.explain()
    )


def _forced_by(draw: Draw, token: int) -> str | None:
    for index, stage in enumerate(draw.stages):
        if isinstance(stage, Constraint):
            before, after = draw.path[index : index + 2]
            alone = count_of(after) == 1 != count_of(before) and after.ranked(1)[0] == token
            memory = draw.state.memories[index]
            if alone or (isinstance(memory, GrammarState) and memory.dictates(token)):
                return stage.name
    return None
