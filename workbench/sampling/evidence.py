"""A step's leading tokens and the mass of the rest, and a sampler's draw from them."""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError, whole_number
from workbench.sampling.candidates import Candidates, as_numbers
from workbench.sampling.partial import MOST_TOKENS, log_sum
from workbench.sampling.unknown import between
from workbench.sampling.vocabulary import Vocabulary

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


class Listed(NamedTuple):
    """A token as a server reports it."""

    piece: bytes
    logprob: float | None
    id: int | None = None


class Served(NamedTuple):
    """A server's step: the token that it drew, and the likeliest ones, which may leave it out."""

    token: Listed
    leaders: tuple[Listed, ...] = ()


class _Pieces(Sequence[bytes]):
    """Bytes by id, empty for an id not seen."""

    def __init__(self) -> None:
        self.seen: dict[int, bytes] = {}
        self.size = 0

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, token: Any) -> Any:
        return self.seen.get(token, b"")

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(self.size))


class SeenVocabulary(Vocabulary):
    """The tokens that a server has shown so far, under its ids or else numbered as they come."""

    # Where a server gives ids, text that it reports without one is numbered from here.
    FIRST_SPARE = 2**19
    _lock = threading.Lock()

    def __init__(self) -> None:
        super().__init__(())
        self.pieces: Any = _Pieces()
        self.has_ids = False
        self._numbered: dict[tuple[bytes, int], int] = {}

    def add(self, piece: bytes, token: int | None = None, copy: int = 0) -> int:
        """The id of a piece. `copy` tells apart tokens that a server spells alike."""
        with self._lock:
            if token is None:
                following = self.FIRST_SPARE * self.has_ids + len(self._numbered)
                token = self._numbered.setdefault((piece, copy), following)
            else:
                token, self.has_ids = whole_number("A token id", token, 0, MOST_TOKENS), True
            if piece or token not in self.pieces.seen:
                self.pieces.seen[token] = piece
            self.pieces.size = max(self.pieces.size, token + 1)
            return token

    def read(self, served: Served) -> tuple[int, Evidence]:
        """The id of a step's token and its evidence, with all its pieces added."""
        own, token = served.token, None
        leaders: dict[int, float] = {}
        copies: dict[bytes, int] = {}
        for piece, logprob, number in served.leaders:
            copies[piece] = copies.get(piece, -1) + 1
            number = self.add(piece, number, copies[piece])
            if logprob is not None:
                leaders[number] = logprob
            same = number == own.id if own.id is not None else piece == own.piece
            if same and (token is None or logprob == own.logprob):
                token = number
        if token in leaders and own.id is None and own.logprob is not None:
            # A token spelt like a listed one but far less likely is another token.
            token = token if leaders[token] - own.logprob < 0.1 else None
        if token is None:
            piece = self.pieces[own.id] or own.piece
            token = self.add(piece, own.id, copies.get(own.piece, -1) + 1)
        also = {} if own.logprob is None else {token: own.logprob}
        return token, Evidence.of_logprobs(leaders, also)

    def ids_of(self, text: str) -> list[int]:
        wanted = text.encode(errors="surrogatepass")
        return [token for token, piece in list(self.pieces.seen.items()) if piece == wanted]

    def label(self, token: int) -> str:
        unspelt = f"#{token}" if self.has_ids else "<no text>"
        return self.pieces[token].decode(errors="backslashreplace") or unspelt

    def to_json(self) -> dict[str, Any]:
        """A description in plain JSON values, which `from_json` reads."""
        with self._lock:
            pieces = [[token, piece.hex()] for token, piece in self.pieces.seen.items()]
            numbered = [[token, copy] for (_, copy), token in self._numbered.items()]
        return {"has_ids": self.has_ids, "pieces": pieces, "numbered": numbered}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "SeenVocabulary":
        """The inverse of `to_json`."""
        vocabulary = cls()
        for token, piece in saved["pieces"]:
            vocabulary.add(bytes.fromhex(piece), token)
        vocabulary.has_ids = saved["has_ids"]
        vocabulary._numbered = {(vocabulary.pieces[t], copy): t for t, copy in saved["numbered"]}
        return vocabulary

    @property
    def _key(self) -> tuple[object, ...]:
        return self.has_ids, self.pieces.seen

    @cached_property
    def _hash(self) -> int:
        return 0  # The pieces change.
