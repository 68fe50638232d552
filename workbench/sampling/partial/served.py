"""Tokens as a server reports them, and the vocabulary that they add up to."""

import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from workbench.errors import whole_number
from workbench.sampling.partial.candidates import MOST_TOKENS
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.vocabulary import Vocabulary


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
