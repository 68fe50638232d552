"""A step's leading tokens and the mass of the rest."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, whole_number
from workbench.sampling.candidates import Candidates, as_numbers
from workbench.sampling.partial.candidates import log_sum
from workbench.sampling.partial.unknown import between

# Servers round their logprobs, some to bfloat16, so the listed mass may pass 1 by this much.
_MOST_MASS = 1.15
_ROUNDING = 1e-6
_LEAST_VOCABULARY = 1000


@dataclass(frozen=True, eq=False)
class Evidence:
    """Some tokens of a row of logits, and what is known of all the others together."""

    ids: np.ndarray  # Ascending.
    logits: np.ndarray  # float64. From a server, logprobs: the logits less an unknown constant.
    ceiling: float  # No other token's logit is higher.
    log_rest: float  # ln Σ exp(logit) over the others.
    log_total: float  # The same over the whole row.
    vocab_size: int | None = None  # None from a server.
    others: int | None = None  # How many other tokens have a finite logit. None from a server.

    @staticmethod
    def of_logits(logits: Any, top: int, also: Iterable[int] = ()) -> "Evidence":
        """The `top` likeliest tokens of a whole row, and those in `also`."""
        row = Candidates.of(logits)
        ids = np.union1d(row.best(whole_number("top", top, 1)).ids, np.fromiter(also, np.int64))
        at = row.positions(ids)
        others = np.delete(row.scores, at[at >= 0])
        rest = float(others.max(initial=-np.inf)), log_sum(others), sum(row.normalizer)
        return Evidence(ids, row.logits_of(ids), *rest, row.vocab_size, len(others))

    @staticmethod
    def of_logprobs(
        leaders: Mapping[int, float], also: Mapping[int, float] | None = None
    ) -> "Evidence":
        """From the likeliest tokens' logprobs by id, and those of any others that are known."""
        listed = {**(also or {}), **leaders}
        ids = np.array(sorted(whole_number("A token id", token) for token in listed), np.int64)
        logprobs = np.array([listed[token] for token in ids.tolist()], np.float64)
        mass = float(np.exp(logprobs.clip(max=1)).sum())
        if not mass <= _MOST_MASS:
            raise WorkbenchError(
                f"The listed probabilities add up to {mass:.3g}, so these are not one step's "
                "logprobs. Give natural logarithms of probabilities, not logits."
            )
        rest = max(1 - mass, 1e-12)  # Rounding can hide the rest, but there always is one.
        ceiling = min(leaders.values(), default=0.0)
        if mass <= 1 + _ROUNDING:
            ceiling = min(ceiling, math.log(rest + _ROUNDING))
        return Evidence(ids, logprobs.clip(max=0), ceiling, math.log(rest), 0.0)

    def cut(self, top: int, also: Iterable[int] = ()) -> "Evidence":
        """This evidence with only its `top` likeliest tokens, and those in `also`."""
        kept = np.isin(self.ids, list(also))
        kept[np.argsort(-self.logits, kind="stable")[:top]] = True
        dropped = self.logits[~kept & (self.logits > -np.inf)]
        return replace(
            self,
            ids=self.ids[kept],
            logits=self.logits[kept],
            ceiling=float(dropped.max(initial=self.ceiling)),
            log_rest=float(np.logaddexp(self.log_rest, log_sum(dropped))),
            others=None if self.others is None else self.others + len(dropped),
        )

    @property
    def logprobs(self) -> np.ndarray:
        """The log-probabilities of `ids` under the model."""
        return self.logits - self.log_total

    @property
    def rounding(self) -> float:
        """ln of the weight that the rest may be off by. A server's is 1 less a rounded sum."""
        return math.log(_ROUNDING) if self.vocab_size is None else -math.inf

    @property
    def unseen(self) -> float:
        """The probability of all tokens that are not listed."""
        return math.exp(self.log_rest - self.log_total)

    def surprise(self, token: int) -> float:
        """−ln p of any token."""
        if len(at := np.flatnonzero(self.ids == token)):
            return abs(float(self.logprobs[at[0]]))
        rest = float(np.logaddexp(self.log_rest, self.rounding))
        return between(max(self.log_total - min(self.ceiling, rest), 0), math.inf)

    def __repr__(self) -> str:
        return f"<Evidence of {len(self.ids):,} tokens, with {self.unseen:.3g} of the mass unseen>"


def kept_row(logits: Any) -> Evidence | np.ndarray:
    """A user's row, to explain later: a copy, or evidence if it is top logprobs padded with −inf.

    Such a row is as wide as a vocabulary, and its few finite values hold a part of the mass.
    """
    if isinstance(logits, Evidence):
        return logits
    row = as_numbers("logits", logits)
    ids = np.flatnonzero(row != -np.inf)
    if len(row) >= _LEAST_VOCABULARY and 0 < len(ids) <= len(row) / 10:
        logprobs, others = row[ids].astype(np.float64), len(row) - len(ids)
        probs = np.exp(logprobs.clip(max=1))
        if _ROUNDING < 1 - probs.sum() < min(0.99, others * probs.min()):
            listed = dict(zip(ids.tolist(), logprobs.tolist(), strict=True))
            return replace(Evidence.of_logprobs(listed), vocab_size=len(row), others=others)
    return row.copy()
