"""Tokens and the cache that belongs to them.

All that changes is in one immutable `_State`, replaced by a single assignment, so an interrupt
finds either the old state or the new. A cache that is ahead of the tokens or torn is brought back
by the rewind rule when next used, and one that is behind catches up with the next pass.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.atomic import PathLike
from workbench.caching.arrays import bytes_in, evaluated
from workbench.caching.checkpoints import Checkpoint, go_back, thinned
from workbench.caching.context_file import ContextFile, SavedContext, write_context
from workbench.caching.kinds import Cache, kind_of, layers_of, nested_like
from workbench.caching.lossy import as_policy
from workbench.errors import WorkbenchError, whole_number
from workbench.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

CHUNK = 256  # Tokens in one forward pass.
SPACING = 64  # Tokens between automatic checkpoints, before thinning.
MAX_UNPINNED = 16
MAX_DEFERRED = 16  # A longer replay is worth a pass of its own, and the checkpoint that follows.
CHECKPOINT_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Rewind:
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

    def _repr_html_(self) -> str:
        from workbench.views.cache_reports import rewind_html

        return rewind_html(self)


class _State(NamedTuple):
    cache: Cache
    cached: int  # Tokens that the cache holds.
    length: int  # Tokens that the context holds.
    checkpoints: tuple[Checkpoint, ...] = ()
    logits: np.ndarray | None = None  # Those that follow the cached tokens. Read-only.
    torn: bool = False  # A pass has begun on layers that have no backup.


class Context:
    """A sequence of tokens whose logits always equal those of a fresh pass over it.

    `policy` asks for a lossy cache: a name, or an object with `name` and `make_cache(model)`.
    Layers that cannot trim are checkpointed as the context grows, within `checkpoint_bytes`.
    One thread at a time may use a context.
    """

    def __init__(
        self, model: Model, *, policy: Any = None, checkpoint_bytes: int = CHECKPOINT_BYTES
    ) -> None:
        if not isinstance(model, Model):
            raise WorkbenchError(f"Expected a model, not {model!r:.60}. Use wb.load or wb.Model.")
        self.model = model
        is_ready = policy is None or (hasattr(policy, "make_cache") and hasattr(policy, "name"))
        self.policy = policy if is_ready else as_policy(policy)
        self.checkpoint_bytes = whole_number("checkpoint_bytes", checkpoint_bytes)
        self._tokens: list[int] = []  # Entries past the state's length are leftovers.
        self._pins: frozenset[int] = frozenset()  # Positions ahead that want a checkpoint.
        self._state = _State(self._make_cache(), 0, 0)
        layers = layers_of(self._state.cache)
        self.needs_checkpoints = any(kind_of(layer).forgets(layer) for layer in layers)

    def __len__(self) -> int:
        return self._state.length

    def __repr__(self) -> str:
        policy = f" under {self.policy_name}" if self.policy else ""
        held = f"{len(self):,} tokens, {len(self.checkpoints)} checkpoints"
        return f"<Context of {self.model.name}{policy}: {held}>"

    @property
    def policy_name(self) -> str | None:
        """The lossy policy's identity, or None for an exact cache."""
        return None if self.policy is None else self.policy.name

    @property
    def tokens(self) -> list[int]:
        """A copy of the token ids."""
        return self._tokens[: len(self)]

    @property
    def cache(self) -> Cache:
        """The live mlx-lm cache list, good until the context next changes."""
        self._catch_up()
        return self._state.cache

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """Ascending, each with its `position`, `nbytes` and whether it is `pinned`."""
        return tuple(c for c in self._state.checkpoints if c.position <= len(self))

    @property
    def nbytes(self) -> int:
        """Bytes allocated to the cache and the checkpoints."""
        return bytes_in(self._state.cache) + sum(c.nbytes for c in self._state.checkpoints)

    @property
    def logits(self) -> np.ndarray:
        """The next token's logits. After a trim, this runs the last token again."""
        if not len(self):
            raise WorkbenchError("An empty context predicts nothing. Extend it by a token first.")
        self._catch_up()
        if self._state.logits is None:
            self._go_back(len(self) - 1)
            self._catch_up()
        return np.array(self._state.logits)

    def extend(self, ids: Iterable[int]) -> np.ndarray:
        """Append tokens, all or none of them, and return the next token's logits."""
        self._append(ids, every=False)
        return self.logits

    def extend_all(self, ids: Iterable[int]) -> np.ndarray:
        """As `extend`, but return the logits after each new token: [tokens, vocabulary]."""
        return self._append(ids, every=True)

    def prefill(self, ids: Iterable[int], boundaries: Iterable[int] = ()) -> Iterator[int]:
        """Append a prompt a chunk at a time, yielding the context's length after each.

        Checkpoints are pinned at `boundaries`, which count from the start of the context, and
        just before the end. The iterator may be abandoned: the chunks that ran are kept.
        """
        end = self._stage(ids)
        if self.needs_checkpoints:
            marks = {whole_number("A boundary", count) for count in boundaries}
            self._pins |= {max(end - 1, 1), *marks}
        return self._prefill(len(self), self._tokens[len(self) :])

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
        kept = tuple(c for c in self._state.checkpoints if c.position <= length)
        self._state = self._state._replace(length=length, checkpoints=kept)
        trimmed = self._go_back(length)
        replayed = length - self._state.cached
        deferred = defer and 0 < replayed <= MAX_DEFERRED
        if replayed and not deferred:
            self._catch_up()
            self._checkpoint(pin=False)  # Whoever came back here once is likely to again.
        return Rewind(
            n, length, "trim" if trimmed and not replayed else "replay", replayed, deferred
        )

    def fork(self) -> "Context":
        """An independent context. It shares this one's memory until either of them writes."""
        self._go_back(len(self))
        cache = self._state.cache
        clones = [kind_of(layer).clone(layer) for layer in layers_of(cache)]
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), _tokens=self.tokens)
        fork._state = self._state._replace(cache=nested_like(cache, clones))
        return fork

    __copy__ = fork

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
        end = self._stage(new_tokens)
        self._pins |= set(pins) if self.needs_checkpoints else set()
        if end == len(self):
            return
        layers = [kind_of(layer).detached(layer) for layer in layers_of(cache)]
        kept = thinned((*self.checkpoints, *checkpoints), self.checkpoint_bytes, MAX_UNPINNED)
        known = None if logits is None else _read_only(logits)
        self._state = _State(nested_like(cache, evaluated(layers)), end, end, kept, known)

    def snapshot(self) -> Checkpoint:
        """A pinned checkpoint of the present, which the context itself does not keep."""
        layers, state = layers_of(self.cache), self._state
        for checkpoint in state.checkpoints[-1:]:
            if checkpoint.position == state.cached:
                return replace(checkpoint, pinned=True)
        return Checkpoint.of(layers, state.cached, True, state.logits)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `wb.load_context`."""
        saved = SavedContext(self.tokens, self.cache, self._state.logits, self.checkpoints)
        write_context(path, self.model, self.policy_name, saved)

    def inspect(self) -> "pd.DataFrame":
        """A row for each layer: kind, offset, tokens held, bytes, dtype, whether it can trim."""
        from workbench.caching.inspection import inspect_cache

        return inspect_cache(self)

    def _make_cache(self) -> Cache:
        return (
            self.model.make_cache() if self.policy is None else self.policy.make_cache(self.model)
        )

    def _stage(self, ids: Iterable[int]) -> int:
        """Write `ids` past the end, where they do not count yet, and return where they stop."""
        new, limit = self.model.check_tokens(ids), self.model.max_positions
        if limit is not None and len(self) + len(new) > limit:
            raise WorkbenchError(
                f"{len(new):,} tokens after {len(self):,} would pass the limit of {limit} "
                f"positions of {self.model.name}. Rewind, or add fewer."
            )
        self._go_back(len(self))
        self._tokens[len(self) :] = new
        return len(self._tokens)

    def _append(self, ids: Iterable[int], every: bool) -> np.ndarray:
        end = self._stage(ids)
        first_wanted = len(self) if every else end - 1
        rows = [self._step(stop, first_wanted) for stop in self._stops(end)]
        self._state = self._state._replace(length=end)
        return np.concatenate(rows) if rows else np.empty((0, self.model.vocab_size), np.float32)

    def _prefill(self, start: int, new: list[int]) -> Iterator[int]:
        self._catch_up()
        done, end = start, start + len(new)
        for stop in self._stops(end):
            if len(self) != done:
                raise WorkbenchError("The context changed during a prefill. Start it again.")
            self._catch_up()
            self._tokens[done:] = new[done - start : stop - start]
            self._step(stop, end - 1)
            self._state = self._state._replace(length=stop)
            done = stop
            yield done

    def _catch_up(self) -> None:
        self._go_back(len(self))
        if self._state.cached < len(self):
            for stop in self._stops(len(self)):
                self._step(stop, len(self) - 1)

    def _go_back(self, target: int) -> bool:
        """Leave a sound cache of at most `target` tokens. False if it took more than trimming."""
        state = self._state
        if state.cached <= target and not state.torn:
            return True
        kept = self.checkpoints
        cache, cached, trimmed = go_back(
            state.cache, min(target, state.cached), kept, self._make_cache, torn=state.torn
        )
        logits = next((c.logits for c in kept if c.position == cached), None)
        self._state = _State(cache, cached, state.length, kept, logits)
        return trimmed

    def _stops(self, end: int) -> Iterable[int]:
        """Where each pass on the way to `end` stops: at chunks, at pins and shortly before it."""
        start = self._state.cached
        step = 1 if getattr(self.policy, "stepwise", False) else CHUNK
        stops = {end, *range(start, end, step), *self._pins}
        if self.needs_checkpoints and (end - start - 1) % CHUNK > SPACING + SPACING // 2:
            stops.add(end - SPACING // 2)
        ahead = sorted(stop for stop in stops if start < stop <= end)
        return _with_progress(ahead, start) if end - start > CHUNK else ahead

    def _step(self, stop: int, first_wanted: int) -> np.ndarray:
        """One pass with any checkpoint that is due. Gives logits from token `first_wanted` on."""
        start, checkpoints = self._state.cached, self._state.checkpoints
        if (
            start in self._pins
            or start - (checkpoints[-1].position if checkpoints else 0) >= SPACING
        ):
            self._checkpoint(pin=start in self._pins)
        rows = self._forward(stop, keep=max(0, stop - max(start, first_wanted)))
        if stop in self._pins:
            self._checkpoint(pin=True)
        self._pins = frozenset(pin for pin in self._pins if pin > stop)
        return rows

    def _forward(self, stop: int, keep: int) -> np.ndarray:
        state = self._state
        layers = layers_of(state.cache)
        backups = [kind_of(layer).backup(layer) for layer in layers]
        spared = [layer if b is None else b for layer, b in zip(layers, backups, strict=True)]
        torn = any(backup is None for backup in backups)
        self._state = state._replace(cache=nested_like(state.cache, spared), torn=torn)
        try:
            rows = self.model.forward([self._tokens[state.cached : stop]], state.cache, keep)[0]
        except BaseException:
            self._evaluate_after_fault()
            raise
        self._state = state._replace(cached=stop, logits=_read_only(rows[-1]) if keep else None)
        return rows

    def _evaluate_after_fault(self) -> None:
        """Finish the torn pass's writes to unused slots, which only this thread can evaluate."""
        state = self._state
        try:
            evaluated(state.cache)
        except Exception:  # The fault lies in the graph itself, so these buffers are lost.
            self._state = _State(self._make_cache(), 0, state.length)

    def _checkpoint(self, pin: bool) -> None:
        state = self._state
        if not (self.needs_checkpoints and self.checkpoint_bytes and state.cached):
            return
        by_position = {checkpoint.position: checkpoint for checkpoint in state.checkpoints}
        here = by_position.get(state.cached) or Checkpoint.of(
            layers_of(state.cache), state.cached, pin, state.logits
        )
        by_position[state.cached] = replace(here, pinned=True) if pin else here
        ordered = [by_position[position] for position in sorted(by_position)]
        kept = thinned(ordered, self.checkpoint_bytes, MAX_UNPINNED)
        self._state = state._replace(checkpoints=kept)


def load_context(
    model: Model, path: PathLike, *, policy: Any = None, checkpoint_bytes: int = CHECKPOINT_BYTES
) -> Context:
    """Read what `Context.save` wrote from the same weights. A built-in policy need not be given."""
    file = ContextFile(path, model)
    context = Context(model, policy=file.policy(policy), checkpoint_bytes=checkpoint_bytes)
    saved = file.read(context.policy_name, context._make_cache)
    if saved.cache is None:
        context._append(saved.tokens, every=False)
    else:
        context.adopt(saved.cache, saved.tokens, saved.logits, checkpoints=saved.checkpoints)
    return context


def _read_only(logits: np.ndarray) -> np.ndarray:
    own = np.array(logits, np.float32)
    own.flags.writeable = False
    return own


def _with_progress(stops: list[int], start: int) -> Iterator[int]:
    from tqdm.auto import tqdm

    with tqdm(total=stops[-1] - start, desc="Prefill", unit="token", delay=1, leave=False) as bar:
        for stop in stops:
            yield stop
            bar.update(stop - start)
            start = stop
