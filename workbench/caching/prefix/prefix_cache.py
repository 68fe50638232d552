"""Caches of earlier prompts, shared across runs under a byte budget."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.caching.checkpoints import Checkpoint, starting_point
from workbench.caching.context import Context
from workbench.caching.kinds import kind_of, layers_of, layout_of, nested_like
from workbench.caching.lossy.policy import reading_of
from workbench.caching.prefix.eviction import Eviction, as_eviction
from workbench.caching.prefix.radix import EXCERPT, NodeRecord, Owner, RadixNode, TokenIds, descend
from workbench.caching.prefix.reuse import Reuse
from workbench.caching.prefix.store import LogEntry, PrefixStore, TreeKey
from workbench.errors import WorkbenchError, byte_count
from workbench.models.model import Model, check_model

if TYPE_CHECKING:
    import pandas as pd

_QUOTED = 40  # Characters on each side of the place where prompts part.


class PrefixCache:
    """A radix tree of the contexts stored in it, which never holds more than `max_bytes`.

    Shared attention state is kept once. Layers that cannot trim are kept as checkpoints. Any
    number of models, cache policies and threads may use one cache; none is served another's
    state. `eviction` is "lru", "lfu", "fifo", "cost", or a function from a `Usage` to a priority.
    """

    def __init__(self, max_bytes: int = 2**30, eviction: str | Eviction = "lru") -> None:
        self._store = PrefixStore(byte_count("max_bytes", max_bytes), as_eviction(eviction))
        self._lock = threading.RLock()
        self._interrupted = False

    def __repr__(self) -> str:
        return f"<PrefixCache holding {self.nbytes:,} of {self.max_bytes:,} bytes>"

    @property
    def nbytes(self) -> int:
        """Bytes in all its arrays. None of them keeps a larger buffer alive."""
        with self._locked() as store:
            return store.nbytes

    @property
    def max_bytes(self) -> int:
        """The budget. Lowering it evicts at once."""
        return self._store.max_bytes

    @max_bytes.setter
    def max_bytes(self, value: int) -> None:
        budget = byte_count("max_bytes", value)
        with self._locked() as store:
            store.evict_down_to(budget)
            store.max_bytes = budget

    @property
    def log(self) -> list[LogEntry]:
        """The latest hits, misses, stores and evictions, oldest first."""
        with self._locked() as store:
            return list(store.log)

    def resume(
        self,
        model: Model,
        tokens: Iterable[int],
        policy: Any = None,
        *,
        prompt_length: int | None = None,
    ) -> tuple[Context, Reuse]:
        """A new context that holds as much of `tokens` as is stored, and an account of the lookup.

        Give the context the rest. It holds every token only if it knows their logits too.
        A policy that acts after the prompt does so at `prompt_length`, by default after all of
        `tokens`. What it kept is served only to that prompt. Others start from a cache stored
        before any eviction.
        """
        check_model(model)
        prompt = tuple(model.check_tokens(tokens))
        length = len(prompt) or None if prompt_length is None else prompt_length
        context = Context(model, policy=policy, prompt_length=length)
        if length and context.prompt_length and not self._holds(context, prompt[:length]):
            reader = Context(model, policy=reading_of(context.policy))
            observed = min(context.observed, length)
            reuse = self._resume(reader, prompt, length - observed)
            if reuse.reused == length - observed:
                reuse = replace(reuse, observed=observed)
            return reader.fork_under(context.policy, length), reuse
        return context, self._resume(context, prompt, len(prompt))

    def _holds(self, context: Context, prompt: TokenIds) -> bool:
        with self._locked() as store:
            root = store.roots.get(_key_of(context))
            return root is not None and descend(root, prompt)[1] == context.prompt_length

    def _resume(self, context: Context, prompt: TokenIds, most: int) -> Reuse:
        """Give the empty `context` up to `most` tokens of `prompt`."""
        key = _key_of(context)
        with self._locked() as store:
            store.clock += 1
            path = store.path_to(store.roots.get(key) or RadixNode(_owner_of(context)), prompt)
            reused, checkpoint, beyond = _best_start(path, len(prompt), most)
            reuse = _explain(
                path[-1], prompt, reused, None if key in store.roots else _no_tree(store, key)
            )
            text = path[0].owner.text(prompt[reused : reused + EXCERPT])
            kind = "hit" if reused else "miss"
            store.log.append(LogEntry(store.clock, kind, reused, 0, text, reuse.why, len(prompt)))
            if reused:
                store.touch(path + beyond, hits=1)
            # Arrays are never changed in place, so they can be read after the lock is let go.
            spans = [node.spans for node in path[1:] if node.start < reused]
            passed = [node.checkpoint for node in path if node.checkpoint and node.stop <= reused]
        cache, logits = context.cache, None
        if reused:
            pairs = zip(layers_of(cache), zip(*spans, strict=True), strict=True)
            layers = [kind_of(empty).joined(empty, its, reused) for empty, its in pairs]
            if checkpoint:
                layers = checkpoint.restore(layers, reused)
                logits = checkpoint.logits if checkpoint.position == reused else None
            cache = nested_like(cache, layers)
        branch_points = [reuse.matched] if reuse.matched < len(prompt) else []
        context.adopt(cache, prompt[:reused], logits, checkpoints=passed, pins=branch_points)
        return reuse

    def store(self, context: Context, *, spacing: int = 1024) -> None:
        """Keep a copy of what `context` holds, evicting other entries to make room.

        Of its checkpoints, the pinned ones are kept, and others where `spacing` tokens have none.
        An entry larger than the budget evicts nothing: as much is kept as the free space allows.
        """
        if not isinstance(context, Context):
            raise WorkbenchError(f"store takes a wb.Context, not {context!r:.60}.")
        if not len(context) or context.outdated:  # No model would compute that state again.
            return
        if len(context) < (context.prompt_length or math.inf):  # Its prompt has not ended yet.
            reading = reading_of(context.policy)
            context = context if reading is context.policy else context.fork_under(reading)
        layers, owner = layers_of(context.cache), _owner_of(context)
        key = _key_of(context)
        offered = [] if owner.by_position else _worth_keeping(context, spacing)
        with self._locked() as store:
            store.clock += 1
            root = store.roots.setdefault(key, RadixNode(owner))
            store.insert(root, tuple(context.tokens), layers, offered)

    def clear(self) -> None:
        """Drop everything, the log included."""
        with self._locked() as store:
            self._store = PrefixStore(store.max_bytes, store.priority)

    def nodes(self) -> list[NodeRecord]:
        """The tree, depth first."""
        with self._locked() as store:
            ids = {node: index for index, node in enumerate(store.walk())}
            return [
                NodeRecord(
                    id=index,
                    parent=ids.get(node.parent) if node.parent else None,
                    model=node.owner.model,
                    policy=node.owner.policy,
                    start=node.start,
                    stop=node.stop,
                    tokens=node.tokens,
                    text=node.owner.text(node.tokens),
                    checkpoint=node.checkpoint is not None,
                    nbytes=node.nbytes,
                    checkpoint_bytes=node.nbytes - node.span_bytes,
                    hits=node.hits,
                    last_used=node.last_used,
                )
                for node, index in ids.items()
            ]

    def inspect(self) -> "pd.DataFrame":
        """A row for each node: its text, checkpoint, size and hits."""
        from workbench.caching.prefix.table import prefix_table  # Loads pandas.

        return prefix_table(self.nodes(), self.log, self.max_bytes)

    @contextmanager
    def _locked(self) -> Iterator[PrefixStore]:
        """The store, for this thread alone, reindexed if an interrupt cut its last use short."""
        with self._lock:
            if self._interrupted:
                self._store.reindex()
            self._interrupted = True
            yield self._store
            self._interrupted = False


def _key_of(context: Context) -> TreeKey:
    layout = layout_of(context.cache), context.prompt_length
    return context.model.fingerprint, context.policy_name, layout


def _owner_of(context: Context) -> Owner:
    by_position = all(kind_of(layer).by_position for layer in layers_of(context.cache))
    return Owner(context.model.name, context.policy_name, context.model.vocabulary, by_position)


def _worth_keeping(context: Context, spacing: int) -> list[Checkpoint]:
    """The context's pinned checkpoints, enough others to break up long runs, and its end."""
    kept, last = [], 0
    for checkpoint in context.checkpoints:
        at = checkpoint.position
        if at < len(context) and (checkpoint.pinned or at - last >= spacing):
            kept.append(checkpoint)
            last = at
    return [*kept, context.snapshot()]


def _best_start(
    path: list[RadixNode], length: int, most: int
) -> tuple[int, Checkpoint | None, list[RadixNode]]:
    """How many tokens, up to `most`, `path` can serve, from which checkpoint, and the way to it."""
    end = path[-1]
    if end.stop == length == most and end.checkpoint and end.checkpoint.logits is not None:
        return length, end.checkpoint, []
    target = min(end.stop, length - 1, most)
    if target <= 0 or end.owner.by_position:
        return max(target, 0), None, []
    below = [end]
    while not below[-1].checkpoint and below[-1].children:
        below.append(next(iter(below[-1].children.values())))
    start, checkpoint = starting_point([n.checkpoint for n in path + below if n.checkpoint], target)
    return start, checkpoint, below[1:] if checkpoint is below[-1].checkpoint else []


def _no_tree(store: PrefixStore, key: TreeKey) -> str:
    held = [other for other, root in store.roots.items() if root.children]
    if any(model == key[0] and policy != key[1] for model, policy, _ in held):
        return "other_policy"
    return "other_model" if held else "empty"


def _explain(end: RadixNode, prompt: TokenIds, reused: int, reason: str | None) -> Reuse:
    """The account of a lookup that matched up to the end of `end`."""
    matched, text = end.stop, end.owner.text
    rest = prompt[matched : matched + EXCERPT]
    if reason is None:
        stored = "diverged" if end.children else "extends" if matched else "empty"
        reason = (end.loss_of(rest) or stored) if rest else "exact"
    if reason != "diverged":
        return Reuse(reused, len(prompt), matched, reason)
    before = prompt[max(0, matched - EXCERPT) : matched]
    parting = text(before)[-_QUOTED:], text(end.continuation())[:_QUOTED], text(rest)[:_QUOTED]
    return Reuse(reused, len(prompt), matched, reason, *parting)
