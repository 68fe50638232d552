"""Candidates of which only some are known, and what each stage does to them.

The stage's own code runs on the known tokens and on upper bounds for the others. A rule for each
kind of stage then says what is still certain. Once a filter has cut every uncertain token, the
rest of the chain runs on plain `Candidates` and is exact. Weights are exp(logit), held as logs.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.sampling.candidates import Candidates
from workbench.sampling.history import History
from workbench.sampling.partial.unknown import Unknown, between
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import STAGES, built_in

MOST_TOKENS = 2**21  # No vocabulary is larger. It bounds the entropy where the size is not known.
# Stages that move or ban each token by its own logit and the history alone. A higher logit in is
# a higher logit out, so they map upper bounds to upper bounds.
PER_TOKEN = ("logit_bias", "penalties", "dry", "no_repeat_ngram", "grammar", "thinking_budget")
NEVER_CUT = ("penalties", "dry", "log_softmax", "adaptive_p")
# Filters that keep the likeliest tokens, with the setting that must be rescaled, and its power,
# when they are shown only a share of the mass.
_BY_RANK: dict[str, tuple[str, int] | None] = {
    "greedy": None,
    "top_k": None,
    "min_p": None,
    "top_p": ("top_p", -1),
    "epsilon": ("epsilon_cutoff", -1),
    "top_a": ("top_a", 1),
}


def log_sum(logits: np.ndarray) -> float:
    """ln Σ exp(logits); −inf for none."""
    return sum(Candidates.of(logits).normalizer) if len(logits) else -math.inf


@dataclass(frozen=True, eq=False)
class PartialCandidates:
    """Read like `Candidates`, except that what is not settled comes as `Unknown`."""

    upper: Candidates  # Every token that may be left, at the highest logit that it may have.
    known: np.ndarray  # Over `upper`: surely left, and at exactly that logit.
    named: np.ndarray  # The ids that `upper` began with, ascending.
    stand_in: int  # The id of the one entry of `upper` that stands for all tokens not named.
    rest: tuple[float, float]  # Bounds on the log of the total weight of all but the known.
    size: tuple[float, float]  # Bounds on the number of tokens left.
    # What has been done to the uncertain tokens. Equal lists on one row give equal distributions.
    applied: tuple[object, ...] = ()
    cuts: int = 0  # How many stages may have removed a token.
    rounding: float = -math.inf  # The log of the weight that `rest` may be off by.

    @staticmethod
    def of(candidates: "Candidates | PartialCandidates") -> "PartialCandidates":
        """The same tokens in this form."""
        if isinstance(candidates, PartialCandidates):
            return candidates
        count, nothing = len(candidates), (-math.inf, -math.inf)
        known = np.ones(count, bool)
        return PartialCandidates(
            candidates, known, candidates.ids, -1, nothing, (count, count), (object(),)
        )

    @property
    def vocab_size(self) -> int:
        return self.upper.vocab_size

    @property
    def count(self) -> int:
        """How many tokens are left."""
        least, most = self.size
        return between(int(least), most)

    @property
    def entropy(self) -> float:
        """In nats. It is least with the rest on few tokens, and most with it spread evenly."""
        if not self.known.any():
            return Unknown(0, math.log(self.size[1]))
        least, most = (self._logits[self.known] - total for total in self._totals[::-1])
        share, spread = self._rest_share, math.log(min(max(self._others, 1), MOST_TOKENS))
        low = -np.exp(least) @ most + share[0] * max(self._totals[0] - self._ceiling, 0)
        peak = min(max(share[1], 1e-300), 1 / math.e)
        high = -np.exp(most) @ least.clip(-1e300) + peak * -math.log(peak)
        high += max(share[1], 1e-300) * spread
        return between(float(low), min(float(high), math.log(self.size[1])))

    def ranked(self, count: int) -> np.ndarray:
        """The ids of the `count` likeliest known tokens, in that order."""
        order = np.argsort(-self.upper.scores[self.known], kind="stable")
        return self.upper.ids[self.known][order[:count]]

    def logits_of(self, ids: Any) -> np.ndarray:
        """An object array: the tokens' logits, −inf for one that is gone."""
        logits, known = self._look_up(ids)
        most = logits if self.known.any() else np.where(logits > -np.inf, np.inf, logits)
        return _answers(np.where(known, logits, -np.inf), most)

    def probs_of(self, ids: Any) -> np.ndarray:
        """An object array: the tokens' probabilities."""
        return _answers(*self.prob_bounds(ids))

    def prob_bounds(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each token's probability can be."""
        logits, known = self._look_up(ids)
        if not self.known.any():
            return np.zeros(logits.shape), (logits > -np.inf) * 1.0
        least, most = self._totals
        # The most weight that an uncertain token has.
        alone = np.minimum(logits, np.logaddexp(self.rest[1], self.rounding))
        total = np.maximum(np.logaddexp(self._known_weight, alone), least)
        high = np.exp(np.where(known, logits - least, alone - total))
        return np.exp(np.where(known, logits - most, -np.inf)), high

    def rank_of(self, token: int) -> int:
        """One more than the number of tokens with a higher logit."""
        logit, known = self._look_up(token)
        least = 1 + int(np.count_nonzero(self._logits[self.known] > logit))
        if not known:
            return between(least, self.size[1])
        if logit >= self._ceiling - 1e-8:  # A tie, allowing for the margin on the ceiling.
            return least
        return between(least, least + min(self._others, int(_exp(self.rest[1] - logit))))

    def mass_removed(self, after: "Candidates | PartialCandidates") -> float:
        """The probability, here, of the tokens that are gone in `after`."""
        left = PartialCandidates.of(after)
        ids = self.upper.ids[self.known]
        low, (logits, sure) = self.prob_bounds(ids)[0], left._look_up(ids)
        uncertain = left._look_up(self.upper.ids[~self.known])[0]
        kept = self.prob_bounds(ids[logits > -np.inf])[1].sum()
        kept += self._rest_share[1] * (uncertain > -np.inf).any()
        least = max(1 - float(kept), float(low[logits == -np.inf].sum()))
        return between(least, max(1 - float(low[sure].sum()), least))

    def draw(self, seed: int, digest: int) -> int | None:
        """The token that the noise picks, if it wins whatever the uncertain logits are."""
        row = np.full(self.vocab_size + 1, float(self.upper.logits_of(self.stand_in)))
        row[self.named] = self.upper.logits_of(self.named)
        winner = Candidates.of(row[:-1]).draw(seed, digest)
        return winner if self._look_up(winner)[1] else None

    def may_draw(self, token: int, seed: int, digest: int) -> bool:
        """Whether the token, at its highest logit, beats all the known ones under this noise."""
        ids = np.union1d(self.upper.ids[self.known], [token])
        logits, _ = self._look_up(ids)
        if not (logits > -np.inf).any():
            return False
        return Candidates.among(ids, logits, self.vocab_size).draw(seed, digest) == token

    def doubting(self, doubted: Any = True, cuts: bool = True) -> "PartialCandidates":
        """These candidates after those that `doubted` marks may have dropped, or been cut."""
        lost = self.known & doubted
        high = float(np.logaddexp(self.rest[1], log_sum(self._logits[lost])))
        known, applied = self.known & ~lost, (*self.applied, object())
        size = (max(int(known.sum()), 1), self.size[1]) if cuts else self.size
        changes: dict[str, Any] = {"size": size, "applied": applied, "cuts": self.cuts + cuts}
        return replace(self, known=known, rest=(-math.inf, high), **changes)

    def after(
        self, stage: Stage, history: History, memory: Any
    ) -> "Candidates | PartialCandidates":
        """What is left after a stage that is not `is_off`."""
        name, values = stage.name if built_in(stage) else None, stage.arguments
        if name in PER_TOKEN:
            result = self._per_token(stage, history, memory)
        elif name in _BY_RANK:
            result = self._by_rank(stage, history)
        elif name == "temperature" and not values["dynatemp_range"]:
            if not values["temperature"]:
                return self.after(STAGES["greedy"](False), history, None)
            return self._tempered(max(values["temperature"], values.get("least", 0)))
        elif name == "log_softmax" and self._totals[0] == self._totals[1]:
            total, (low, high) = self._totals[0], self.rest
            upper = self.upper.with_logits(self._logits - total)
            return replace(self, upper=upper, rest=(low - total, high - total))
        else:  # It reads the whole distribution, or is a user's.
            return self.doubting(cuts=name not in NEVER_CUT)
        if result.known.all():
            return result.upper
        unchanged = result.upper is self.upper and result.rest == self.rest
        if unchanged and name not in _BY_RANK:
            return self
        shift = self._known_weight if name == "penalties" else None  # log_softmax matters here.
        return replace(result._tightened(), applied=(*self.applied, (name, values, shift)))

    def _per_token(self, stage: Stage, history: History, memory: Any) -> "PartialCandidates":
        upper = stage.run(self.upper, history, memory)
        logits = upper.logits_of(self.upper.ids)
        if not (changed := logits != self._logits).any():
            return self
        moved, left = changed & ~self.known, logits > -np.inf
        low = _log_less(self.rest[0], log_sum(self._logits[moved]))
        high = float(np.logaddexp(self.rest[1], log_sum(logits[moved & left])))
        if stage.name not in ("logit_bias", "penalties"):
            high = self.rest[1]  # The others only ever lower a logit.
        gone = int(np.count_nonzero(~left))
        size = max(self.size[0] - gone, 1), self.size[1] - int(np.count_nonzero(self.known & ~left))
        known, cuts = self.known[left], self.cuts + bool(gone)
        return replace(self, upper=upper, known=known, rest=(low, high), size=size, cuts=cuts)

    def _by_rank(self, stage: Stage, history: History) -> "PartialCandidates":
        """Run the filter on the tokens of known rank and the next one, at the least and the most
        share of the mass that they may hold. If it cuts that next one, it cuts all below."""
        scores = self.upper.scores
        runner_up = int(np.where(self.known, -np.inf, scores).argmax())
        head = self.known & (scores > scores[runner_up])
        if not head.any():
            return self.doubting()
        pool = self.upper.keep(head | (np.arange(len(head)) == runner_up))
        variants = [stage]
        if scaled := _BY_RANK[stage.name]:
            key, power = scaled
            shares = (power * (sum(pool.normalizer) - total) for total in self._totals)
            values = (stage.arguments[key] * _exp(share) for share in shares)
            variants = [stage.variant(**{key: min(value, 1.0)}) for value in values]
        results = sorted((variant.run(pool, history) for variant in variants), key=len)
        narrow, wide = results[0], results[-1]
        known = head & (narrow.positions(self.upper.ids) >= 0)
        doubted = self.doubting(~known)
        if len(wide) < len(pool):
            kept = known[self.upper.positions(wide.ids)]
            return replace(doubted, upper=wide, known=kept, size=(len(narrow), len(wide)))
        if stage.name == "top_k":
            k = max(stage.arguments["top_k"], stage.arguments["min_keep"])
            most = self.size[1] if stage.arguments.get("ties") else min(self.size[1], k)
            return replace(doubted, size=(max(min(self.size[0], k), doubted.size[0]), most))
        return doubted

    def _tempered(self, temperature: float) -> "PartialCandidates":
        if temperature == 1:
            return self
        # Heat magnifies the rest, and so also what rounding has added to it or hidden.
        power, low = 1 / temperature, _log_less(self.rest[0], self.rounding)
        high = float(np.logaddexp(self.rest[1], self.rounding))

        def piled(rest: float) -> float:  # On as few tokens as the ceiling allows.
            return rest + (power - 1) * min(self._ceiling, high)

        def even(rest: float) -> float:
            return power * rest + (1 - power) * math.log(max(self._others, 1))

        least, most = (even, piled) if power > 1 else (piled, even)
        rest = least(low) if low > -math.inf else low, most(high) if high < math.inf else high
        upper, applied = self.upper.with_temperature(temperature), (*self.applied, temperature)
        return replace(
            self, upper=upper, rest=rest, applied=applied, rounding=-math.inf
        )._tightened()

    def _tightened(self) -> "PartialCandidates":
        """The rest weighs no more than its tokens do at their upper bounds."""
        high = min(self.rest[1], self._ceiling + math.log(max(self._others, 1)))
        size = self.size
        if self.upper.positions(self.stand_in) < 0:
            high = min(high, log_sum(self._logits[~self.known]))
            size = size[0], min(size[1], len(self.upper))
        return replace(self, rest=(min(self.rest[0], high), high), size=size)

    def _look_up(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The tokens' upper bounds, and which of them are exact."""
        named = self.named.searchsorted(ids, "right") > self.named.searchsorted(ids)
        at = self.upper.positions(np.where(named, ids, self.stand_in))
        return np.where(at >= 0, self._logits[at], -np.inf), (at >= 0) & self.known[at]

    @cached_property
    def _logits(self) -> np.ndarray:
        return self.upper.logits

    @cached_property
    def _ceiling(self) -> float:
        return float(self._logits[~self.known].max(initial=-np.inf))

    @cached_property
    def _known_weight(self) -> float:
        return log_sum(self._logits[self.known])

    @cached_property
    def _totals(self) -> tuple[float, float]:
        least, most = np.logaddexp(self._known_weight, self.rest).tolist()
        return least, most

    @property
    def _rest_share(self) -> tuple[float, float]:
        if not self.known.any():
            return 1.0, 1.0
        low, high = (math.exp(-np.logaddexp(0, self._known_weight - rest)) for rest in self.rest)
        return low, high

    @property
    def _others(self) -> float:
        """The most tokens that can be left beside the known."""
        return self.size[1] - int(self.known.sum())


def count_of(candidates: Candidates | PartialCandidates) -> int:
    """How many tokens are left."""
    return len(candidates) if isinstance(candidates, Candidates) else candidates.count


def keeps_all(
    before: Candidates | PartialCandidates, after: Candidates | PartialCandidates
) -> bool:
    """Whether a stage surely removed no token."""
    if isinstance(after, PartialCandidates):
        return after.cuts == PartialCandidates.of(before).cuts
    return len(after) == count_of(before)


def rank_of(candidates: Candidates | PartialCandidates, token: int) -> int:
    """One more than the number of tokens with a higher logit. Before any temperature only."""
    if isinstance(candidates, PartialCandidates):
        return candidates.rank_of(token)
    scores = candidates.scores
    return 1 + int(np.count_nonzero(scores > scores.dtype.type(candidates.logits_of(token))))


def _answers(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    answers = list(map(between, low.ravel().tolist(), high.ravel().tolist()))
    return np.array(answers, object).reshape(low.shape)


def _exp(power: float) -> float:
    return math.exp(min(power, 700))


def _log_less(total: float, part: float) -> float:
    """ln(exp(total) − exp(part)), or −inf if nothing is left."""
    return total + math.log(-math.expm1(part - total)) if part < total else -math.inf
