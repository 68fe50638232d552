"""The one step: a forward pass for some contexts, each with its own number of new tokens.

All that changes in a context is in one immutable `ContextState`, replaced by a single assignment,
so an interrupt finds either the old state or the new. A cache that is ahead of the tokens or torn
is brought back by the rewind rule when next used. One that is behind catches up in the next pass.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.caching.arrays import evaluated
from workbench.caching.batch import Batch, Seat, seating
from workbench.caching.budgets import MIB, budget
from workbench.caching.checkpoints import Checkpoint, go_back, thinned
from workbench.caching.kinds import kind_of, layers_of, nested_like
from workbench.caching.layer import Cache, Extent, Layer, shallow
from workbench.caching.lossy import scored
from workbench.caching.lossy.policy import CachePolicy, reading_of
from workbench.caching.trials import Batching, batching, reads_stepwise
from workbench.errors import WorkbenchError
from workbench.models.cpu.in_place import AsWritten
from workbench.models.model import Model
from workbench.models.taps import attention_sites, tap
from workbench.progress import progress_bar

CHUNK = 256  # Tokens of one context in one forward pass.
SPACING = 64  # Tokens between automatic checkpoints, before thinning.
MAX_UNPINNED = 16


class ContextState(NamedTuple):
    cache: Cache | Seat
    cached: int  # Tokens that the cache holds.
    length: int  # Tokens that the context holds.
    checkpoints: tuple[Checkpoint, ...] = ()
    logits: np.ndarray | None = None  # Those that follow the cached tokens. Read-only.
    torn: bool = False  # A pass has begun on layers that have no backup.
    prompt: int | None = None  # The prompt's length, if a rule acts after it and it is known.


class TokenCache:
    """The state, checkpoints and recovery beneath a `Context`."""

    def __init__(
        self,
        model: Model,
        policy: CachePolicy | None,
        checkpoint_bytes: int | None,
        prompt_length: int | None = None,
    ) -> None:
        self.model, self.checkpoint_bytes = model, checkpoint_bytes
        self._tokens: list[int] = []  # Entries past the state's length are staged, or leftovers.
        self.budget_share = 1.0  # Its share of the default checkpoint budget, in a batch.
        self.extent = Extent()  # How far a batch that it joins is expected to grow.
        self._edition: object = None  # The module's version when the first token was read.
        self._start_under(policy, prompt_length)

    def _start_under(self, policy: CachePolicy | None, prompt_length: int | None) -> None:
        self.policy = policy
        self._empty = self._make_cache()  # Never run: the pattern of its layers, in a batch.
        # Called once, with the context as it is before a rule acts on the prompt: see `fork_under`.
        self.on_prompt: Callable[[Any], object] | None = None
        self._pins: frozenset[int] = frozenset()  # Positions ahead that want a checkpoint.
        self._after_step = bool(policy and policy.after_step)
        # How many of the prompt's last queries a rule is given, if one acts after the prompt.
        self.observed = (policy and policy.observe) or 0
        self._has_own_rule = bool(policy and policy.keep)
        self._drop_cache(0, prompt_length if self.observed else None)
        if self._after_step or self.observed:
            attention_sites(self.model)  # Refuses a model whose attention cannot be read.
        layers = layers_of(self._empty)
        self.needs_checkpoints = any(kind_of(layer).forgets(layer) for layer in layers)
        self._reads_stepwise = reads_stepwise(self.model, reading_of(policy))
        # A user's rule may leave each layer another number of tokens, which no chunk's mask fits.
        self.stepwise = self._reads_stepwise or self._has_own_rule
        # A ring's rotation changes how attention rounds, and a lossy cache would amplify that.
        rotates = any(kind_of(layer).rotates for layer in layers)
        self._keeps_seat = bool(policy and rotates and self._batching())

    def _drop_cache(self, length: int, prompt: int | None = None) -> None:
        """Keep only the first `length` tokens, for the next pass to read again."""
        self._state = ContextState(self._make_cache(), 0, length, prompt=prompt)
        self._tried = 0  # Where a checkpoint was last taken, even if it was too large to keep.

    def __len__(self) -> int:
        return self._state.length

    @property
    def policy_name(self) -> str | None:
        """The lossy policy's identity, or None for an exact cache."""
        return None if self.policy is None else self.policy.name

    @property
    def outdated(self) -> bool:
        """Whether the module has been changed since it read the first token."""
        return self._edition is not self.model.once(object, "edition")

    @property
    def prompt_length(self) -> int | None:
        """After how many tokens a policy such as SnapKV acts. None under others, or until known."""
        return self._state.prompt

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """Ascending, each with its `position`, `nbytes` and whether it is `pinned`."""
        return tuple(c for c in self._state.checkpoints if c.position <= len(self))

    @property
    def tokens(self) -> list[int]:
        """A copy of the token ids."""
        return self._tokens[: len(self)]

    @property
    def cache(self) -> Cache:
        """The live mlx-lm cache list, good until the context next changes."""
        self._catch_up()
        if type(cache := self._own_cache()) is AsWritten:  # The caller may do anything with it.
            self._state = self._state._replace(cache=list(cache))
        return self._own_cache()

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

    def fork(self) -> Self:
        """An independent context. It shares this one's memory until either of them writes."""
        self._go_back(len(self))
        cache = self._state.cache
        if not (isinstance(cache, Seat) and cache.batch.width > 1):
            layers = layers_of(own := self._own_cache())
            cache = nested_like(own, [kind_of(layer).clone(layer) for layer in layers])
        return shallow(self, _tokens=self.tokens, _state=self._state._replace(cache=cache))

    def fork_under(self, policy: CachePolicy | None, prompt_length: int | None = None) -> Self:
        """A fork of a context that has evicted nothing, under a policy with the same `reading`.

        It must have observed the queries that `policy` would have. At the prompt's end, that acts.
        """
        has_evicted = len(self) >= (self.prompt_length or inf)
        if has_evicted or reading_of(policy) != reading_of(self.policy):
            raise WorkbenchError(f"{self!r} cannot go on under {policy!r}. Start a new context.")
        fork = self.fork()
        layers, state = layers_of(fork._own_cache()), fork._state
        fork._start_under(policy, prompt_length)
        empty = fork._own_cache()
        cache = nested_like(empty, map(scored.recast, layers, layers_of(empty)))
        state = state._replace(cache=cache, checkpoints=(), prompt=fork.prompt_length)
        fork._advance_to(state)
        return fork

    def stage(self, ids: Iterable[int], pins: Iterable[int] = (), ends_prompt: bool = True) -> int:
        """Put `ids` after the end, where passes will find them, and return where they stop.

        A checkpoint will be pinned on reaching each of `pins`.
        """
        new, limit = self.model.check_tokens(ids), self.model.max_positions
        if limit is not None and len(self) + len(new) > limit:
            raise WorkbenchError(
                f"{len(new):,} tokens after {len(self):,} would pass the limit of {limit} "
                f"positions of {self.model.name}. Rewind, or add fewer."
            )
        self._go_back(len(self))
        if not len(self):
            self._edition = self.model.once(object, "edition")
        if new and ends_prompt and self.observed and self.prompt_length is None:
            prompt = len(self) + len(new)
            self._go_back(max(prompt - self.observed, 0))
            self._state = self._state._replace(prompt=prompt)
        self._tokens[len(self) :] = new
        if self.needs_checkpoints:
            self._pins |= {pin for pin in pins if pin >= (self.prompt_length or 0)}
        return len(self._tokens)

    def feeds(self, end: int, keep: int = 1) -> Iterator["Feed"]:
        """The passes that lead to `end` and give the last `keep` logits.

        They stop at chunks, at pins, around the observed end of a prompt, and shortly before `end`.
        """
        start, prompt = self._state.cached, self.prompt_length
        stops = {end, *range(start, end, 1 if self._reads_stepwise else CHUNK), *self._pins}
        if prompt is not None:
            stops |= {prompt - self.observed, prompt}
            stops.update(range(prompt, end) if self.stepwise else ())
        elif self.needs_checkpoints and (end - start - 1) % CHUNK > SPACING + SPACING // 2:
            stops.add(end - SPACING // 2)
        ahead = sorted(stop for stop in stops if start < stop <= end)
        for stop in _with_progress(ahead, start) if end - start > CHUNK else ahead:
            yield Feed(self, stop, max(0, stop - max(start, end - keep)))
            start = stop

    def leave_batch(self) -> None:
        """Take a cache of its own, so that a context which waits holds on to no other row."""
        state = self._state
        if isinstance(state.cache, Seat):
            cache = nested_like(self._empty, evaluated(self._layers()))
            self._state = state._replace(cache=cache)

    def _batching(self) -> Batching:
        return batching(self.model, self.policy_name, self._make_cache)

    def _observes(self) -> bool:
        """Whether the attention of the next pass is recorded."""
        prompt, start = self.prompt_length, self._state.cached
        return self._after_step or bool(prompt and prompt - self.observed <= start < prompt)

    def _pass_key(self) -> Hashable:
        """Equal for contexts whose layers can be merged. No pass reads SnapKV's budget."""
        if self.observed and not self._has_own_rule:
            return self.model, reading_of(self.policy), self._observes()
        return self.model, self.policy_name

    def _advance_to(self, state: ContextState) -> None:
        """Take on `state`. If it has just read the prompt, the policy's rule acts first."""
        if state.cached != state.prompt:
            self._state = state
            return
        on_prompt, self.on_prompt = self.on_prompt, None
        reading = shallow(self, _state=state._replace(prompt=None))
        reading.leave_batch()
        if on_prompt:
            on_prompt(reading)
        cache = reading.fork()._own_cache()
        scored.evict(layers_of(cache))
        self._state = state._replace(cache=cache)
        self._checkpoint(pin=True)  # For its logits, which trimming cannot bring back.

    def _shorten(self, length: int) -> None:
        """Drop tokens. A prompt that loses its end is open again, and the next tokens end it."""
        state = self._state
        kept = tuple(c for c in state.checkpoints if c.position <= length)
        if length < (state.prompt or 0) <= state.length:
            self._drop_cache(length)
        else:
            self._state = state._replace(length=length, checkpoints=kept)

    def _own_cache(self) -> Any:
        self.leave_batch()
        return self._state.cache

    def _layers(self) -> list[Layer]:
        cache = self._state.cache
        if isinstance(cache, Seat):
            return cache.layers(self._state.cached, self._empty)
        return layers_of(cache)

    def _make_cache(self) -> Cache:
        cache = self.policy.make_cache(self.model) if self.policy else self.model.make_cache()
        for kind in dict.fromkeys(map(kind_of, layers := layers_of(cache))):
            kind.fit([layer for layer in layers if kind_of(layer) is kind], self.model)
        return cache

    def _replay(self, tokens: list[int]) -> None:
        """Read another context's tokens into this empty one. An open prompt stays open."""
        self._state = self._state._replace(length=self.stage(tokens, ends_prompt=False))
        self._catch_up()

    def _catch_up(self) -> None:
        self._go_back(len(self))
        if self._state.cached < len(self):
            for feed in self.feeds(len(self)):
                step([feed])

    def _go_back(self, target: int) -> bool:
        """Leave a sound cache of at most `target` tokens. False if it took more than trimming."""
        state = self._state
        if state.cached <= target and not state.torn:
            return True
        kept, cache, cached, trimmed = self.checkpoints, state.cache, target, True
        if not (target and isinstance(cache, Seat) and cache.can_trim(target)):
            cache, cached, trimmed = go_back(
                self._own_cache(), min(target, state.cached), kept, self._make_cache, state.torn
            )
        logits = next((c.logits for c in kept if c.position == cached), None)
        self._tried = min(self._tried, cached)
        self._state = ContextState(cache, cached, state.length, kept, logits, prompt=state.prompt)
        return trimmed

    def _checkpoint(self, pin: bool) -> None:
        state = self._state
        if not (self.needs_checkpoints and self.checkpoint_bytes != 0 and state.cached):
            return
        if self.observed and state.cached < (state.prompt or inf):
            return  # It would keep alive the memory that the rule is about to free.
        self._tried = state.cached
        by_position = {checkpoint.position: checkpoint for checkpoint in state.checkpoints}
        here = by_position.get(state.cached) or Checkpoint.of(
            self._layers(), state.cached, pin, state.logits
        )
        by_position[state.cached] = replace(here, pinned=True) if pin else here
        kept = self._thinned([by_position[position] for position in sorted(by_position)])
        evaluated([c.layers for c in kept if c.position == state.cached])
        self._state = state._replace(checkpoints=kept)

    def _thinned(self, checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint, ...]:
        room = self.checkpoint_bytes
        if room is None:  # Room for two, since even a short rewind may drop the newest.
            largest = max((checkpoint.nbytes for checkpoint in checkpoints), default=0)
            room = max(int(budget(self.model, 512 * MIB, 1 / 8) * self.budget_share), 2 * largest)
        return thinned(checkpoints, room, MAX_UNPINNED)


class Feed(NamedTuple):
    """A context's share of a pass: its staged tokens up to `stop`, and how many logits it wants."""

    context: TokenCache
    stop: int
    keep: int

    @property
    def tokens(self) -> list[int]:
        return self.context._tokens[self.context._state.cached : self.stop]


def passes(feeds: Sequence[Feed]) -> list[list[Feed]]:
    """The feeds, in groups that one pass can serve, each in the order of its rows."""
    if len(feeds) == 1:  # A lone row needs no trial of whether the model batches.
        return [list(feeds)]
    groups: dict[Hashable, list[Feed]] = {}
    levels: dict[Hashable, Batching] = {}
    for feed in feeds:
        context = feed.context
        key: tuple[object, ...] = (context._pass_key(),)
        if key not in levels:
            levels[key] = context._batching()
        if levels[key] is None:
            key = (context,)
        elif levels[key] == "equal":
            key += len(feed.tokens), context._state.cached == 0
        groups.setdefault(key, []).append(feed)
    return [
        [group[i] for i in seating([feed.context._state.cache for feed in group])]
        for group in groups.values()
    ]


def step(feeds: Sequence[Feed]) -> list[np.ndarray]:
    """One pass for one of the groups from `passes`. Gives each feed's logits [keep, vocabulary]."""
    first = feeds[0].context
    for context, _, _ in feeds:
        start, kept = context._state.cached, context._state.checkpoints
        due = start - max(context._tried, kept[-1].position if kept else 0) >= SPACING
        if start in context._pins or (due and len(feeds) == 1):
            context._checkpoint(pin=start in context._pins)
    states, tokens = [feed.context._state for feed in feeds], [feed.tokens for feed in feeds]
    padding = [max(map(len, tokens)) - len(row) for row in tokens]
    caches: list[Any]
    if feeds[1:] or first._keeps_seat:
        sources, lengths = [s.cache for s in states], [s.cached for s in states]
        extent = max((feed.context.extent for feed in feeds), key=lambda each: each.tokens)
        batch = Batch(sources, lengths, padding, first._empty, extent)
        cache, caches = batch.cache, batch.seats()
    else:
        cache = _backed_up(first)
        caches = [AsWritten(cache)]
    ids = [row[:1] * pad + row for row, pad in zip(tokens, padding, strict=True)]
    try:
        watched: Any = tap(first.model, attention=True) if first._observes() else nullcontext([])
        with first.model.lock, watched as tapped:
            logits = first.model.forward(ids, cache, max(feed.keep for feed in feeds))
            first.model.tokens_processed -= sum(padding)
        if tapped:
            scored.observe(layers_of(cache), tapped.pop().attention)
        if first._after_step:
            scored.evict(layers_of(cache))
        if first._state.torn:  # An unknown class may hold arrays that its `state` leaves out.
            evaluated(cache)
    except BaseException:
        for feed in feeds:
            _evaluate_after_fault(feed.context)
        raise
    wanted = [rows[len(rows) - feed.keep :] for rows, feed in zip(logits, feeds, strict=True)]
    for (context, stop, keep), state, own, rows in zip(feeds, states, caches, wanted, strict=True):
        last = read_only(rows[-1]) if keep else None
        length, kept = max(stop, state.length), state.checkpoints
        context._advance_to(ContextState(own, stop, length, kept, last, prompt=state.prompt))
        if context._pins:
            if stop in context._pins:
                context._checkpoint(pin=True)
            context._pins = frozenset(pin for pin in context._pins if pin > stop)
    return wanted


def extend_together(
    contexts: Sequence[TokenCache],
    tokens: Sequence[Iterable[int]],
    every: bool = False,
    on_pass: Callable[[list[Feed]], object] | None = None,
) -> list[np.ndarray]:
    """Append to each context its tokens, all or none, in as few passes as they can share.

    Gives each one's logits [1, vocabulary] after its last new token, or after `every` one.
    `on_pass` is called after each pass, with the feeds in the order of its rows.
    """
    lengths = [len(context) for context in contexts]
    prompts = [context.prompt_length for context in contexts]
    ends = [context.stage(ids) for context, ids in zip(contexts, tokens, strict=True)]
    plans = [
        context.feeds(end, end - length if every else 1)
        for context, length, end in zip(contexts, lengths, ends, strict=True)
    ]
    logits = {c: [np.empty((0, c.model.vocab_size), np.float32)] for c in contexts}
    try:
        while feeds := [feed for plan in plans if (feed := next(plan, None))]:
            for group in passes(feeds):
                for feed, rows in zip(group, step(group), strict=True):
                    logits[feed.context].append(rows)
                if on_pass:
                    on_pass(group)
    except BaseException:
        for context, length, prompt in zip(contexts, lengths, prompts, strict=True):
            if prompt == context.prompt_length:
                context._state = context._state._replace(length=length)
            else:
                context._drop_cache(length)
        raise
    # What one pass gave needs no copy.
    return [parts[1] if len(parts) == 2 else np.concatenate(parts) for parts in logits.values()]


def read_only(logits: np.ndarray) -> np.ndarray:
    """A float32 copy that cannot be changed."""
    own = np.array(logits, np.float32)
    own.flags.writeable = False
    return own


def _backed_up(context: TokenCache) -> Cache:
    """The context's own cache, for a pass to change. Its state keeps what a fault would leave."""
    cache = context._own_cache()
    layers = layers_of(cache)
    backups = [kind_of(layer).backup(layer) for layer in layers]
    spared = [layer if b is None else b for layer, b in zip(layers, backups, strict=True)]
    torn = any(backup is None for backup in backups)
    context._state = context._state._replace(cache=nested_like(cache, spared), torn=torn)
    return cache


def _evaluate_after_fault(context: TokenCache) -> None:
    """Finish the torn pass's writes to unused slots, which only this thread can evaluate."""
    try:
        evaluated(context._state.cache)
    except Exception:  # The fault lies in the graph itself, so these buffers are lost.
        context._drop_cache(len(context), context.prompt_length)


def _with_progress(stops: list[int], start: int) -> Iterator[int]:
    with progress_bar(total=stops[-1] - start, desc="Prefill", unit="token", delay=1) as bar:
        for stop in stops:
            yield stop
            bar.update(stop - start)
            start = stop
