"""The text so far, as stages see it and as the noise hashes it."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.candidates import as_numbers
from workbench.sampling.kernels import kernels
from workbench.sampling.vocabulary import Vocabulary

_UNWRITTEN = -1
_CLAIM = threading.Lock()


def _token_ids(what: str, tokens: Any) -> np.ndarray:
    array = as_numbers(what, tokens)
    if len(array) and array.dtype.kind not in "iu":
        raise WorkbenchError(f"{what} must hold whole-number token ids, not {array[0].item()!r}.")
    return array.astype(np.int64)


@dataclass(slots=True, eq=False, repr=False)
class History:
    """The whole prompt and the accepted tokens. Never changed: `append` gives a new history.

    A history and its continuations share one buffer, in which each slot is written once.
    """

    _buffer: np.ndarray
    _length: int
    _largest: int
    prompt_length: int
    digest: int  # A hash of all the tokens, wherever the prompt ends.
    vocabulary: Vocabulary | None

    @staticmethod
    def of(
        prompt: Any = (), generated: Any = (), vocabulary: Vocabulary | None = None
    ) -> "History":
        """The history after `prompt` and `generated`, both token ids."""
        tokens = _token_ids("prompt", prompt)
        prompt_length = len(tokens)
        if type(generated) is not tuple or generated:
            tokens = np.concatenate([tokens, _token_ids("generated", generated)])
        digest, least, largest = kernels().digest(0, tokens)
        if least < 0:
            raise WorkbenchError(f"The history holds {least}, but token ids count from 0.")
        return History(tokens, len(tokens), largest, prompt_length, digest, vocabulary)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<History of {self.prompt_length:,} + {len(self.generated):,} tokens>"

    @property
    def tokens(self) -> np.ndarray:
        """Prompt and generated tokens together."""
        view = self._buffer[: self._length]
        view.setflags(write=False)
        return view

    @property
    def prompt(self) -> np.ndarray:
        """The prompt's tokens."""
        return self.tokens[: self.prompt_length]

    @property
    def generated(self) -> np.ndarray:
        """The tokens accepted since the prompt."""
        return self.tokens[self.prompt_length :]

    def window(self, size: int, vocab_size: int) -> np.ndarray:
        """The last `size` tokens (all for −1), checked to be fit to index a row of logits."""
        if self._largest >= vocab_size:
            raise WorkbenchError(
                f"The history holds token {self._largest}, outside the vocabulary of "
                f"{vocab_size:,} logits. Use ids and logits from the same model."
            )
        return self.tokens[max(self._length - size, 0) if size >= 0 else 0 :]

    def append(self, token: int) -> "History":
        """This history and one more token, in constant time unless it forks."""
        buffer, end = self._buffer, self._length
        with _CLAIM:
            if end == len(buffer) or buffer[end] not in (_UNWRITTEN, token):
                buffer = np.concatenate([buffer[:end], np.full(end // 2 + 64, _UNWRITTEN)])
            buffer[end] = token
        digest, _, _ = kernels().digest(self.digest, buffer[end : end + 1])
        largest = max(self._largest, token)
        return History(buffer, end + 1, largest, self.prompt_length, digest, self.vocabulary)
