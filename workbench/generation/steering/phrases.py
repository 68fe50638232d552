"""Finding banned phrases in generated text, wherever its tokens begin and end."""

import codecs
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.sampling.vocabulary import Vocabulary


class Scan(NamedTuple):
    """The end of a text, as far as it may yet become a phrase."""

    steps: int = 0  # Tokens read.
    tail: str = ""  # The longest ending with which a phrase begins.
    origins: tuple[int, ...] = ()  # The step at which each of its characters, and `partial`, began.
    partial: bytes = b""  # An unfinished character.
    found: tuple[int, str] | None = None  # A phrase that the last token completed, and its step.

    @property
    def open_from(self) -> int:
        """The first step at which a phrase may have begun."""
        return self.origins[0] if self.origins else self.steps


class Phrases:
    """Phrases to find, letter for letter."""

    def __init__(self, phrases: Sequence[str], vocabulary: Vocabulary | None) -> None:
        if vocabulary is None:
            raise WorkbenchError("ban needs text, and this model has no tokenizer. Give it one.")
        self.vocabulary = vocabulary
        self._whole = frozenset(phrases)
        self._starts = {phrase[:n] for phrase in phrases for n in range(len(phrase) + 1)}

    @cached_property
    def spelled_by(self) -> frozenset[int]:
        """The tokens that hold a whole phrase."""
        encoded = (re.escape(phrase.encode(errors="surrogatepass")) for phrase in self._whole)
        holds, pieces = re.compile(b"|".join(encoded)).search, self.vocabulary.pieces
        return frozenset(t for t, piece in enumerate(pieces) if holds(piece)) - {
            *self.vocabulary.eos
        }

    def after(self, scan: Scan, token: int, last: bool = False) -> Scan:
        """The scan after `token`. If it is the `last`, an unfinished character stays so."""
        is_eos = token in self.vocabulary.eos
        data = scan.partial + (b"" if is_eos else self.vocabulary.pieces[token])
        fresh, used = codecs.utf_8_decode(data, "replace", last or is_eos)
        text, partial = scan.tail + fresh, data[used:]
        size = len(text) + bool(partial)
        origins = (*scan.origins, *[scan.steps] * (size - len(scan.origins)))
        found, kept = None, len(text)
        for start in reversed(range(len(text))):  # So the earliest start is the one that stays.
            end = max(start, len(scan.tail)) + 1
            while end <= len(text) and text[start:end] in self._starts:
                if text[start:end] in self._whole:
                    found = origins[start], text[start:end]
                end += 1
            if text[start:] in self._starts and not is_eos:
                kept = start
        return Scan(scan.steps + 1, text[kept:], origins[kept:], partial, found)


phrases_of = lru_cache(maxsize=4)(Phrases)  # The runs of a sweep share one long list.
