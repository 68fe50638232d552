"""llguidance's mutable matcher, behind positions that never change.

Copying a matcher costs time in proportion to the text. So a position is only a link to the one
before it, and all positions of a run share one matcher, which rolls to whichever is asked about.
"""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

COMPILED_GRAMMARS = 32
NO_TOKENS = Vocabulary([])  # Enough to match text.
# By default llguidance allows only one tokenization of fixed text. With forcing off, the mask is
# exactly the tokens that continue the grammar, and the model spells text as it learned to.
NO_FORCING = '%llguidance {"no_forcing": true}\n'


class _ByteTokenizer:
    """A vocabulary as llguidance takes it, followed by every single byte and an EOS of our own.

    The extra bytes let any text be matched, and the extra EOS serves models that have none.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._first_byte = len(vocabulary)
        self.tokens = [*vocabulary.pieces, *(bytes([byte]) for byte in range(256)), b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [*vocabulary.special, *vocabulary.eos, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]


@lru_cache(maxsize=4)
def _tokenizer(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_ByteTokenizer(vocabulary)))


@lru_cache(maxsize=COMPILED_GRAMMARS)
def compiled(source: str, vocabulary: Vocabulary) -> "LLMatcher":
    """A matcher at the start of the grammar, to be copied and never advanced."""
    from llguidance import LLMatcher, LLParserLimits

    # Recursive GBNF is parsed by character, which costs some items for every token of a mask.
    limits = LLParserLimits(step_max_items=50_000 + 200 * len(vocabulary))
    matcher = LLMatcher(_tokenizer(vocabulary), source, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise WorkbenchError(_reason(matcher))
    return matcher


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's message, without the dump of its state and of our source."""
    message = matcher.get_error().split("\n<state>")[0]
    if message.startswith("NoExtension"):
        return "no text can match it"
    if "Enable 'coerce_one_of'" in message:  # That option could give invalid text.
        return "the branches of a oneOf may overlap (use anyOf, or give each a different const)"
    if "\nerror: " in message:  # A regex error draws its pattern first, and ends with the cause.
        message = message.split("\nerror: ")[-1]
    return re.sub(r"^at \d+\(\d+\): ", "", message.splitlines()[0])[:500]


@dataclass(slots=True, eq=False, repr=False)
class _Path:
    """The tokens so far, as a linked list. The empty path is the start of the grammar."""

    before: Any = None
    token: int = -1
    length: int = 0


@dataclass(eq=False)
class _Cursor:
    """The shared matcher, and the path that it has consumed."""

    matcher: "LLMatcher"
    vocab_size: int
    path: _Path
    lock: threading.Lock = field(default_factory=threading.Lock)

    def seek(self, target: _Path) -> "LLMatcher":
        """Roll back to where the two paths part, and consume the rest of `target`."""
        here, there, ahead = self.path, target, []
        while here is not there:
            if here.length >= there.length:
                here = here.before
            else:
                ahead.append(there.token)
                there = there.before
        if here is not self.path:
            self.matcher.rollback(self.path.length - here.length)
        if ahead:
            self.matcher.consume_tokens(ahead[::-1])
        self.path = target
        return self.checked()

    def checked(self) -> "LLMatcher":
        if self.matcher.is_error():
            raise WorkbenchError(f"The grammar failed: {_reason(self.matcher)}. Simplify it.")
        return self.matcher


@dataclass(slots=True, eq=False)
class Position:
    """A place in a grammar. It may be kept, and asked about from any thread."""

    _cursor: _Cursor
    _path: _Path

    @classmethod
    def start(cls, source: str, vocabulary: Vocabulary) -> "Position":
        """The beginning of the grammar."""
        cursor = _Cursor(compiled(source, vocabulary).deep_copy(), len(vocabulary), _Path())
        return cls(cursor, cursor.path)

    def after(self, tokens: Sequence[int]) -> "Position | None":
        """The position after `tokens`, or None if the grammar forbids them."""
        with self._cursor.lock:
            matcher = self._cursor.seek(self._path)
            if tokens and matcher.validate_tokens(list(tokens)) < len(tokens):
                self._cursor.checked()
                return None
        path = self._path
        for token in tokens:
            path = _Path(path, token, path.length + 1)
        return Position(self._cursor, path)

    def after_text(self, text: bytes) -> "Position | None":
        """As `after`, for bytes that need not be tokens."""
        return self.after([self._cursor.vocab_size + byte for byte in text])

    def allowed(self) -> np.ndarray:
        """A new mask over the vocabulary: the tokens that continue the grammar, EOS aside."""
        with self._cursor.lock:
            bits = self._cursor.seek(self._path).compute_bitmask()
            self._cursor.checked()
        packed = np.frombuffer(bits, np.uint8)
        return np.unpackbits(packed, count=self._cursor.vocab_size, bitorder="little").view(bool)

    def is_complete(self) -> bool:
        """Whether the text may end here."""
        with self._cursor.lock:
            return self._cursor.seek(self._path).is_accepting()

    def fixed_text(self) -> bytes:
        """The bytes that must come next."""
        with self._cursor.lock:
            return self._cursor.seek(self._path).compute_ff_bytes()
