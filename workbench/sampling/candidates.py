"""The tokens that can still be drawn, and the ways in which a stage filters or rescores them."""

import math
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.kernels import kernels

# Cuts are lenient by this relative amount, so that equality on paper survives float64 rounding.
ROUNDING = 1e-12

_DENSE = np.empty(0, np.int64)
_LARGEST = float(np.finfo(np.float64).max)


def _frozen(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


def _token_ids(values: Any) -> np.ndarray:
    ids = np.asarray(values)
    if ids.dtype.kind not in "iu" and ids.size:  # A mask would pass for the tokens 0 and 1.
        raise WorkbenchError(
            f"Token ids are whole numbers, not {ids.dtype}. For a mask, pass candidates.ids[mask]."
        )
    return ids.astype(np.int64, copy=False)


def as_numbers(what: str, values: Any) -> np.ndarray:
    """A list, NumPy array or MLX array as a NumPy array, copied only where it has to be."""
    if type(values).__module__ == "mlx.core" and "bfloat16" in str(values.dtype):
        import mlx.core as mx

        values = values.astype(mx.float32)  # NumPy has no bfloat16.
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"{what} must be a flat sequence of numbers: {error}") from None
    if array.dtype.kind not in "fiub" or array.ndim != 1:
        raise WorkbenchError(
            f"{what} must be a flat sequence of numbers, not {type(values).__name__} of shape "
            f"{array.shape} and type {array.dtype}. Pass one row."
        )
    return array


class Candidates:
    """Token ids in ascending order with their logits, all finite. Never empty, never changed.

    Read `ids`, `logits`, `probs`, `logprobs` and `entropy`; derive others with `keep`, `best`,
    `with_logits` and the like. The model's own row is held as it came, with implicit ids, and a
    temperature is applied lazily, so most steps avoid a second pass over the vocabulary.
    """

    __slots__ = (
        "_ids",
        "_peaks",
        "_probs",
        "_temperature",
        "_top",
        "_total",
        "masked",
        "scores",
        "vocab_size",
    )

    def __init__(
        self,
        scores: np.ndarray,
        ids: np.ndarray,
        peaks: np.ndarray,
        top: float,
        temperature: float,
        vocab_size: int,
        masked: int,
    ) -> None:
        self.scores = scores  # Logits before temperature: the same ranking, and no overflow.
        self.vocab_size = vocab_size
        self.masked = masked  # Entries at −inf that llama.cpp would still count.
        self._ids, self._peaks, self._top, self._temperature = ids, peaks, top, temperature
        self._probs: np.ndarray | None = None
        self._total = 0.0  # Of the weights, once it is known.

    @staticmethod
    def of(logits: Any) -> "Candidates":
        """Every token of a row of logits, except those at −inf."""
        if type(logits) is Candidates:
            return logits
        row = as_numbers("logits", logits)
        if not len(row):
            raise WorkbenchError("logits is empty. Pass one value for each token.")
        row = np.ascontiguousarray(row, np.float32 if row.dtype == np.float32 else np.float64)
        return _checked(_frozen(row), _DENSE, 1.0, len(row), 0)

    @staticmethod
    def among(ids: np.ndarray, logits: np.ndarray, vocab_size: int) -> "Candidates":
        """The tokens with these ascending int64 ids and float64 logits, except those at −inf."""
        return _checked(logits, ids, 1.0, vocab_size, 0)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"<{len(self):,} of {self.vocab_size:,} candidates>"

    @property
    def ids(self) -> np.ndarray:
        """The token ids, ascending. Every other array is in this order."""
        return _frozen(self._ids if len(self._ids) else np.arange(len(self)))

    @property
    def logits(self) -> np.ndarray:
        """The current logits, in float64."""
        return _frozen(self._scaled(self.scores))

    @property
    def probs(self) -> np.ndarray:
        """The softmax over these candidates."""
        if self._probs is None:
            weights = kernels().weights(self.scores, self._top, self._temperature)
            weights /= self._total_weight()
            self._probs = _frozen(weights)
        return self._probs

    @property
    def logprobs(self) -> np.ndarray:
        """The logarithm of `probs`, finite even where a probability underflows."""
        with np.errstate(over="ignore"):
            gaps = np.subtract(self.scores, self._top, dtype=np.float64)
            gaps /= self._temperature
        gaps -= math.log(self._total_weight())
        return np.maximum(gaps, -_LARGEST, out=gaps)

    @property
    def entropy(self) -> float:
        """The entropy of `probs`, in nats."""
        return kernels().entropy(self.scores, self._top, self._temperature)

    @property
    def normalizer(self) -> tuple[float, float]:
        """Two terms whose sum is ln Σ exp(logits), apart so that large logits lose no digits."""
        return self._top / self._temperature, math.log(self._total_weight())

    def positions(self, ids: Any) -> np.ndarray:
        """Where each of `ids` is among the candidates, or −1."""
        ids = _token_ids(ids)
        return kernels().locate(self._ids, len(self.scores), ids.ravel()).reshape(ids.shape)

    def logits_of(self, ids: Any) -> np.ndarray:
        """The logits of the given tokens; −inf for one that is gone."""
        ids = _token_ids(ids)
        scores = kernels().look_up(self.scores, self._ids, ids.ravel()).reshape(ids.shape)
        if self._temperature == 1:
            return scores
        return np.where(scores > -np.inf, self._scaled(scores), -np.inf)

    def probs_of(self, ids: Any) -> np.ndarray:
        """The probabilities of the given tokens; 0 for one that is gone."""
        ids = _token_ids(ids)
        scores = kernels().look_up(self.scores, self._ids, ids.ravel())
        weights = kernels().weights(scores, self._top, self._temperature)
        return (weights / self._total_weight()).reshape(ids.shape)

    def divergence(self, raw: "Candidates") -> float:
        """KL(self ‖ raw) in nats, where `raw` has all of these tokens and no temperature."""
        same = len(raw.scores) == len(self.scores)
        others = raw.scores if same else kernels().look_up(raw.scores, raw._ids, self._ids)
        total = self._total_weight()
        ratio = kernels().weighted_log_ratio(
            self.scores, self._top, self._temperature, others, raw._top
        )
        return max(ratio / total + math.log(raw._total_weight() / total), 0.0)

    def mass_outside(self, ids: np.ndarray) -> float:
        """The probability of all candidates but these, which must be distinct and present."""
        inside = kernels().look_up(self.scores, self._ids, ids)
        share = kernels().total_weight(inside, self._top, self._temperature) / self._total_weight()
        if share < 1 - 1e-6:
            return 1 - share
        return float(np.delete(self.probs, self.positions(ids)).sum())  # 1 − share would cancel.

    def ranked(self, count: int) -> np.ndarray:
        """The ids of the `count` likeliest tokens, in that order."""
        leaders = self.best(count)
        return leaders.ids[np.argsort(-leaders.scores, kind="stable")]

    def spread(self, values: np.ndarray, fill: float) -> np.ndarray:
        """One value per candidate, laid out over the whole vocabulary."""
        row = np.full(self.vocab_size, fill)
        row[self._ids if len(self._ids) else slice(None)] = values
        return row

    def with_logits(self, logits: Any, ids: Any = None) -> "Candidates":
        """New logits for every candidate, or for `ids` only. −inf removes a token for good."""
        if ids is None:
            scores = self._one_each(logits).astype(np.float64)
        else:
            before = self if self._temperature == 1 else self.with_logits(self.logits)
            at = before.positions(ids).ravel()
            try:
                changes = np.full(len(at), logits, np.float64)
            except ValueError:
                raise WorkbenchError(
                    f"with_logits got {logits!r:.60} for {len(at):,} ids. Give one logit for "
                    "each, or one for all."
                ) from None
            scores, peaks, top = kernels().patched(before.scores, before._peaks, at, changes)
            if math.isfinite(top):
                return Candidates(scores, self._ids, peaks, top, 1.0, self.vocab_size, self.masked)
        return _checked(scores, self._ids, 1.0, self.vocab_size, self.masked)

    def with_temperature(self, temperature: float) -> "Candidates":
        """Logits divided by `temperature`; at 0, the likeliest token alone."""
        if temperature == 0:
            return self.best(1)
        if not temperature > 0:
            raise WorkbenchError(f"A temperature must be 0 or more, not {temperature}.")
        combined = min(max(self._temperature * temperature, 1e-300), 1e300)
        return Candidates(
            self.scores, self._ids, self._peaks, self._top, combined, self.vocab_size, self.masked
        )

    def keep(self, mask: Any) -> "Candidates":
        """The candidates for which `mask` is true."""
        if (mask := self._one_each(mask)).dtype != bool:
            raise WorkbenchError(
                f"A mask holds True and False, not {mask.dtype}. To keep tokens by id, use "
                "np.isin(candidates.ids, ids)."
            )
        at = np.flatnonzero(mask)
        ids = self._ids[at] if len(self._ids) else at
        scores = self.scores[at].astype(np.float64, copy=False)
        return _checked(scores, ids, self._temperature, self.vocab_size, self.masked)

    def scoring(self, floor: float, ties: int | None = None) -> "Candidates":
        """Candidates whose score is at least `floor`; of those equal to it, the first `ties`."""
        if math.isnan(floor):
            raise WorkbenchError("The cut is NaN, so no token can pass it.")
        floor, ties = min(floor, self._top), len(self.scores) if ties is None else ties
        return self._narrowed(*kernels().select(self.scores, self._ids, self._peaks, floor, ties))

    def best(self, count: int, ties: bool = False) -> "Candidates":
        """The `count` likeliest (at least one). A tie goes to the lower id, or `ties` keeps all."""
        if count >= len(self.scores):
            return self.counting(min(self.masked, count - len(self.scores)))
        if count <= 1:
            return self.scoring(self._top, None if ties else 1)
        return self._narrowed(*kernels().best(self.scores, self._ids, self._peaks, count, ties))

    def within(self, ratio: float, min_keep: int = 0) -> "Candidates":
        """Tokens at least `ratio` times as likely as the likeliest, and `min_keep` at least."""
        if ratio <= 0:
            return self
        kept = self.scoring(self._top + (math.log(ratio) - ROUNDING) * self._temperature)
        return kept if len(kept.scores) >= min_keep else self.best(min_keep)

    def above(self, prob: float, min_keep: int = 0) -> "Candidates":
        """Tokens with at least this probability, and always the likeliest."""
        return self.within(prob * self._total_weight(), min_keep)

    def nucleus(self, mass: float, min_keep: int = 0, ties: bool = False) -> "Candidates":
        """The fewest likeliest tokens whose probabilities reach `mass`."""
        if math.isnan(mass):
            raise WorkbenchError("The mass to keep is NaN. Give a probability.")
        share = mass * (1 - ROUNDING)
        if len(self.scores) <= 512:
            kept = self._heaviest(share * self._total_weight(), ties)
        else:
            least, most = kernels().total_weight_bounds(
                self.scores, self._peaks, self._top, self._temperature
            )
            head = self._head(mass, least, most)
            # Quick bounds on the total settle the cut, unless it falls differently between them.
            kept = head._heaviest(share * least, ties) if len(head) <= 1024 else head
            if kept is head or kept._total_weight() < share * most:
                kept = head._heaviest(share * self._total_weight(), ties)
        return kept if len(kept.scores) >= min_keep else self.best(min_keep, ties)

    def counting(self, masked: int) -> "Candidates":
        """The same candidates beside another number of masked entries."""
        if masked == self.masked:
            return self
        same = self.with_temperature(1.0)
        same.masked = masked
        return same

    def draw(self, seed: int, digest: int) -> int:
        """The token with the largest log-probability plus noise, for a seed and a history."""
        return kernels().gumbel_argmax(
            self.scores, self._ids, self._peaks, self._top, self._temperature, seed, digest
        )

    def _head(self, mass: float, least_total: float, most_total: float) -> "Candidates":
        """A few of the likeliest candidates, sure to hold `mass`, to search for the cut in."""
        spare = (1 - mass) * least_total
        if least_total < 32:  # On a peaked row, a fixed guess is seldom too high.
            head = self.within(spare / 256)
            if head._total_weight() >= mass * most_total:
                return head
        head = self.scoring(
            kernels().guess_floor(self.scores, self._top, self._temperature, 0.7 * spare)
        )
        if head._total_weight() >= mass * most_total:
            return head
        # All the tokens under this floor together weigh less than what the cut leaves out.
        return self.within(spare / len(self.scores))

    def _heaviest(self, weight: float, ties: bool) -> "Candidates":
        kept = kernels().heaviest(
            self.scores, self._ids, self._peaks, self._top, self._temperature, weight, ties
        )
        return self._narrowed(*kept)

    def _narrowed(self, scores: np.ndarray, ids: np.ndarray, peaks: np.ndarray) -> "Candidates":
        """A subset that still has the likeliest token."""
        return Candidates(scores, ids, peaks, self._top, self._temperature, self.vocab_size, 0)

    def _total_weight(self) -> float:
        if not self._total:
            self._total = kernels().total_weight(self.scores, self._top, self._temperature)
        return self._total

    def _scaled(self, scores: np.ndarray) -> np.ndarray:
        logits = scores.astype(np.float64)
        if self._temperature == 1:
            return logits
        with np.errstate(over="ignore"):
            if math.isinf(self._top / self._temperature):
                logits -= self._top  # Past float64's range, only the differences can be kept.
            logits /= self._temperature
        return np.maximum(logits, -_LARGEST)

    def _one_each(self, values: Any) -> np.ndarray:
        array = as_numbers("The result", values)
        if len(array) != len(self):
            raise WorkbenchError(
                f"The result has shape {array.shape}, for {len(self):,} candidates. "
                "Give one value for each of candidates.ids."
            )
        return array


def _checked(
    scores: np.ndarray, ids: np.ndarray, temperature: float, vocab_size: int, masked: int
) -> Candidates:
    """Candidates from scores of any origin: −inf is dropped, NaN and +inf are refused."""
    peaks, top = kernels().scan(scores)
    if math.isfinite(top):
        return Candidates(scores, ids, peaks, top, temperature, vocab_size, masked)
    if len(broken := np.flatnonzero(~(scores < np.inf))):
        token = ids[broken[0]] if len(ids) else broken[0]
        value = "NaN" if np.isnan(scores[broken[0]]) else "+inf"
        raise WorkbenchError(
            f"The logit of token {token} is {value}, so there is no distribution. "
            "Logits must be finite, or -inf to rule a token out."
        )
    alive = np.flatnonzero(scores > -np.inf)
    if not len(alive):
        raise WorkbenchError(
            "No token is left: every one is removed or at -inf. Leave at least one possible."
        )
    masked += len(scores) - len(alive)
    return _checked(
        scores[alive], ids[alive] if len(ids) else alive, temperature, vocab_size, masked
    )
