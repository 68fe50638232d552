"""Tokens and the cache that belongs to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from workbench.atomic import PathLike
from workbench.caching.arrays import bytes_in, evaluated
from workbench.caching.checkpoints import Checkpoint
from workbench.caching.context_file import ContextFile, SavedContext, write_context
from workbench.caching.kinds import layers_of
from workbench.caching.layer import Cache
from workbench.caching.lossy.policy import PolicyLike, as_policy
from workbench.caching.stepping import ContextState, TokenCache, extend_together, read_only, step
from workbench.display import Shown
from workbench.errors import WorkbenchError, byte_count, whole_number
from workbench.models.model import Model, check_model

if TYPE_CHECKING:
    import pandas as pd

MAX_DEFERRED = 16  # A longer replay is worth a pass of its own, and the checkpoint that follows.


@dataclass(frozen=True)
class Rewind(Shown):
    """What a rewind did. `method` is "trim", or "replay" from a checkpoint or from the start."""

    dropped: int
    length: int  # Tokens left.
    method: str
    replayed: int  # Tokens that go through the model again.
    deferred: bool = False  # They will do so with the next pass.

    def __str__(self) -> str:
        done = f"Dropped {self.dropped:,} of {self.length + self.dropped:,} tokens"
        if self.method == "trim":
            return f"{done} by trimming; nothing was replayed."
        start = self.length - self.replayed
        origin = f"the checkpoint at {start:,}" if start else "the start"
        when = " with the next pass" if self.deferred else ""
        return f"{done} by going back to {origin} and replaying {self.replayed:,}{when}."


class Context(TokenCache):
    """A sequence of tokens whose logits always equal those of a fresh pass over it.

    `policy` asks for a lossy cache. Layers that cannot trim are checkpointed as the context grows,
    within `checkpoint_bytes`, which by default follows the model and the machine. One thread at a
    time may use a context.

    A policy that acts after the prompt, such as SnapKV, does so after `prompt_length` tokens. By
    default the first `extend` or `prefill` ends the prompt, as does the next after cutting it.
    """

    def __init__(
        self,
        model: Model,
        *,
        policy: PolicyLike | None = None,
        checkpoint_bytes: int | None = None,
        prompt_length: int | None = None,
    ) -> None:
        check_model(model)
        if checkpoint_bytes is not None:
            checkpoint_bytes = byte_count("checkpoint_bytes", checkpoint_bytes)
        if prompt_length is not None:
            prompt_length = whole_number("prompt_length", prompt_length, 1)
        policy = None if policy is None else as_policy(policy)
        super().__init__(model, policy, checkpoint_bytes, prompt_length)

    def __repr__(self) -> str:
        policy = f" under {self.policy_name}" if self.policy else ""
        held = f"{len(self):,} tokens, {len(self.checkpoints)} checkpoints"
        return f"<Context of {self.model.name}{policy}: {held}>"

    @property
    def nbytes(self) -> int:
        """Bytes allocated to the cache and the checkpoints."""
        return bytes_in(self._own_cache()) + sum(c.nbytes for c in self._state.checkpoints)

    def extend(self, ids: Iterable[int]) -> np.ndarray:
        """Append tokens, all or none of them, and return the next token's logits."""
        extend_together([self], [ids])
        return self.logits

    def extend_all(self, ids: Iterable[int]) -> np.ndarray:
        """As `extend`, but return the logits after each new token: [tokens, vocabulary]."""
        return extend_together([self], [ids], every=True)[0]

    def prefill(self, ids: Iterable[int], boundaries: Iterable[int] = ()) -> Iterator[int]:
        """Append a prompt a chunk at a time, yielding the context's length after each.

        Checkpoints are pinned at `boundaries`, which count from the start of the context, and
        just before the end. The iterator may be abandoned: the chunks that ran are kept.
        """
        new = self.model.check_tokens(ids)
        marks = {whole_number("A boundary", count) for count in boundaries}
        self.stage(new, {max(len(self) + len(new) - 1, 1), *marks})
        return self._prefill(len(self), new)

    def _prefill(self, start: int, new: list[int]) -> Iterator[int]:
        self._catch_up()
        done = start
        for feed in self.feeds(start + len(new)):
            if len(self) != done:
                raise WorkbenchError("The context changed during a prefill. Start it again.")
            self._catch_up()
            self._tokens[done:] = new[done - start : feed.stop - start]
            step([feed])
            yield (done := feed.stop)

    def checkpoint(self, *, pin: bool = False) -> None:
        """Make a rewind to this point free. A pinned one lasts longer and is prefix-cached.

        While a short replay is deferred, the checkpoint that it starts from stands in.
        """
        self._go_back(len(self))
        if pin:
            self._catch_up()
        self._checkpoint(pin)

    def rewind(self, n: int, *, defer: bool = False) -> Rewind:
        """Drop the last `n` tokens. With `defer`, a short replay waits to join the next pass."""
        n = whole_number("The number of tokens to rewind", n, 0, len(self))
        length = len(self) - n
        self._shorten(length)
        trimmed = self._go_back(length)
        replayed = length - self._state.cached
        deferred = defer and 0 < replayed <= MAX_DEFERRED
        if replayed and not deferred:
            self._catch_up()
            self._checkpoint(pin=False)  # Another rewind to here is likely.
        return Rewind(
            n, length, "trim" if trimmed and not replayed else "replay", replayed, deferred
        )

    __copy__ = TokenCache.fork

    def __deepcopy__(self, memo: object) -> "Context":
        return self.fork()

    def adopt(
        self,
        cache: Cache,
        new_tokens: Iterable[int],
        logits: np.ndarray | None = None,
        *,
        checkpoints: Iterable[Checkpoint] = (),
        pins: Iterable[int] = (),
    ) -> None:
        """Take over `cache`, which must hold this context's tokens and then `new_tokens`.

        `checkpoints` lie among the new tokens. One will be pinned on reaching each of `pins`.
        """
        end = self.stage(new_tokens, pins, ends_prompt=False)
        if end > len(self):
            kept = self._thinned((*self.checkpoints, *checkpoints))
            known = None if logits is None else read_only(logits)
            evaluated([cache, kept])
            self._state = ContextState(cache, end, end, kept, known, prompt=self.prompt_length)

    def snapshot(self) -> Checkpoint:
        """A pinned checkpoint of the present, which the context itself does not keep."""
        layers, state = layers_of(self.cache), self._state
        for checkpoint in state.checkpoints[-1:]:
            if checkpoint.position == state.cached:
                return replace(checkpoint, pinned=True)
        return evaluated(Checkpoint.of(layers, state.cached, True, state.logits))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `wb.load_context`."""
        if len(self) and self.outdated:
            raise WorkbenchError(
                f"{self.model.name} was changed after this context began, so no model would give "
                "its cache. Read context.tokens into a new wb.Context, and save that."
            )
        saved = SavedContext(self.tokens, self.cache, self._state.logits, self.checkpoints)
        write_context(path, self.model, self.policy_name, saved, self.prompt_length)

    def inspect(self) -> "pd.DataFrame":
        """A row for each layer: kind, offset, tokens held, bytes, dtype, whether it can trim."""
        from workbench.caching.inspection.tables import inspect_cache

        return inspect_cache(self)


def load_context(
    model: Model,
    path: PathLike,
    *,
    policy: PolicyLike | None = None,
    checkpoint_bytes: int | None = None,
) -> Context:
    """Read what `Context.save` wrote from the same weights. A built-in policy need not be given."""
    file = ContextFile(path, model)
    context = Context(
        model,
        policy=file.policy(policy),
        checkpoint_bytes=checkpoint_bytes,
        prompt_length=file.prompt_length,
    )
    saved = file.read(context.policy_name, context._make_cache)
    if saved.cache is None:
        context._replay(saved.tokens)
    else:
        context.adopt(saved.cache, saved.tokens, saved.logits, checkpoints=saved.checkpoints)
    return context
