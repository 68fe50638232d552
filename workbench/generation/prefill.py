"""Runs that wait on one prompt, and the reading of that prompt a chunk at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain

from workbench.caching.context import Context
from workbench.caching.lossy.policy import CachePolicy, reading_of
from workbench.caching.overlap import shared_length
from workbench.caching.prefix.prefix_cache import PrefixCache
from workbench.caching.prefix.reuse import Reuse
from workbench.caching.stepping import CHUNK, Feed
from workbench.generation.run import Run
from workbench.models.model import Model

PASS_TOKENS = 2 * CHUNK  # In one pass, over all its rows.
_WORTH_SHARING = 8  # Fewer tokens are read sooner than they are looked up.
_FREE_PADDING = 8  # Tokens that a pass may waste, beyond an eighth of its own.


def start_of(run: Run) -> Hashable:
    """What runs must have in common to share a prefill."""
    policy = run.request.policy
    written = len(run.trace) if run.others or reading_of(policy) is not policy else 0
    return tuple(run.tokens), policy, run.others, written


class Prefill:
    """`runs` wait here, first for `context` to hold their tokens and then for room to decode."""

    def __init__(self, run: Run) -> None:
        self.runs = deque([run])
        self.tokens, self.policy = run.tokens, run.request.policy
        self.prompt, self.key = run.prompt.tokens, start_of(run)
        self.context: Context | None = None
        self.others: list[Context] = []  # Those of the runs' mix.
        self.feed: Feed | None = None  # The next chunk.
        self.reuse: Reuse | None = None
        self.seconds = 0.0
        self.phase = "waiting"
        self.is_shared = False  # Whether other prompts wait to start from this one.
        # Receives the context as it is before a rule such as SnapKV acts on the prompt. Prefills
        # that differ only in that rule share this list, so that the prompt is read once.
        self._unevicted: list[Context] = []
        self._leader: Prefill | None = None
        self._feeds: Iterator[Feed] = iter(())

    @property
    def ready(self) -> bool:
        return self.context is not None and self.feed is None

    @property
    def held_back(self) -> bool:
        """Whether the start of this prompt is being read for another."""
        return bool(self._leader and self._leader.runs and self._leader.feed)

    def begin(
        self, model: Model, cache: PrefixCache | None, later: Sequence[Prefill], reusable: bool
    ) -> None:
        """Start from what `cache` has. `later` prompts that go on as this one does wait for it.

        A `reusable` prompt is checkpointed wherever an edit or a branch is likely to start.
        """
        length = len(self.prompt)
        unevicted, self._unevicted = self._unevicted, []
        if unevicted:
            context = unevicted[0].fork_under(self.policy, length)
            self.reuse = Reuse(length, len(self.tokens), length, "exact")
        else:
            context, self.reuse = _resumed(model, self.tokens, length, self.policy, cache)
        held, pins = len(context), set()
        start = self.tokens[: held + _WORTH_SHARING]
        for other in later:
            if other.context is not None or other._unevicted:
                continue
            if held < length and self._observes_as(other):
                other._leader, other._unevicted = self, self._unevicted
            elif len(start) == held + _WORTH_SHARING and other._starts_with(start, self.policy):
                other._leader, self.is_shared = self, True
                pins.add(shared_length(self.tokens, other._reusable))
        if held < (context.prompt_length or 0):
            context.on_prompt = self._unevicted.append
        if reusable and context.needs_checkpoints:
            pins |= {max(len(self.tokens) - 1, 1), *self.runs[0].prompt.boundaries_from(held)}
        feeds = [context.feeds(context.stage(self.tokens[held:], pins))]
        for its_model, prompt in self.runs[0].others:
            tokens = [*prompt, *self.runs[0].trace.tokens]
            policy = self.policy if its_model is model else None
            extra, _ = _resumed(its_model, tokens, len(prompt), policy, cache)
            pins = {max(len(tokens) - 1, 1)} if reusable else set()
            feeds.append(extra.feeds(extra.stage(tokens[len(extra) :], pins)))
            self.others.append(extra)
        self._feeds = chain(*feeds)
        self.context, self.feed, self._leader = context, next(self._feeds, None), None

    def advance(self, seconds: float) -> None:
        """Go on to the next chunk, now that `feed` has been read."""
        self.feed = next(self._feeds, None)
        self.seconds += seconds

    def take_contexts(self) -> list[Context]:
        """What later prompts may start from. This lets go of what a rule has evicted."""
        assert self.context is not None
        unevicted, self._unevicted = self._unevicted, []
        return [*self.others, *unevicted, self.context]

    @property
    def _observed(self) -> int | None:
        return self.policy.observe if self.policy else None

    @property
    def _reusable(self) -> list[int]:
        """The tokens that another's cache can spare it from reading."""
        return self.prompt[: -self._observed] if self._observed else self.tokens[:-1]

    def _starts_with(self, start: list[int], policy: CachePolicy | None) -> bool:
        return self.tokens[: len(start)] == start and reading_of(self.policy) == reading_of(policy)

    def _observes_as(self, other: Prefill) -> bool:
        """Whether the two differ only in the rule that acts after their prompt."""
        alike = self._observed and self._observed == other._observed and self.prompt == other.prompt
        return bool(alike) and reading_of(self.policy) == reading_of(other.policy)


def _resumed(
    model: Model,
    tokens: list[int],
    prompt: int,
    policy: CachePolicy | None,
    cache: PrefixCache | None,
) -> tuple[Context, Reuse | None]:
    if cache is None:
        return Context(model, policy=policy, prompt_length=prompt), None
    return cache.resume(model, tokens, policy, prompt_length=prompt)


def read_together(prefills: Sequence[Prefill]) -> list[Prefill]:
    """The first prefill, and those whose next chunks join its pass with little padding."""
    sizes = {prefill: len(prefill.feed.tokens) for prefill in prefills if prefill.feed}
    group: list[Prefill] = []
    tokens = longest = 0
    for prefill in sorted(sizes, key=lambda prefill: abs(sizes[prefill] - sizes[prefills[0]])):
        padded = (len(group) + 1) * max(longest, size := sizes[prefill])
        if group and padded > min(PASS_TOKENS, (tokens + size) * 9 / 8 + _FREE_PADDING):
            break
        group.append(prefill)
        tokens, longest = tokens + size, max(longest, size)
    return group
