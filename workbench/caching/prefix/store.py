"""Radix trees under one byte budget: what goes in, what is evicted, and the log of both.

Every leaf can be resumed from, and only leaves are evicted. Room is made before it is used.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.caching.arrays import bytes_in, evaluated
from workbench.caching.checkpoints import Checkpoint, thinned
from workbench.caching.kinds import kind_of
from workbench.caching.layer import Layer
from workbench.caching.prefix.eviction import Eviction
from workbench.caching.prefix.radix import EXCERPT, RadixNode, TokenIds, descend

LOG_LENGTH = 1000

TreeKey = tuple[Hashable, str | None, Hashable]  # The model, the cache policy, the cache's layout.


@dataclass(frozen=True)
class LogEntry:
    """A line of the log. `kind` is "hit", "miss", "store", "evict" or "refuse"."""

    request: int  # The cache's clock, which counts lookups and stores.
    kind: str
    tokens: int  # Reused, added, dropped or left out.
    nbytes: int  # Added, freed or left out.
    text: str  # How the tokens in question begin; for a lookup, those still to be processed.
    detail: str = ""
    prompt_length: int = 0  # Of a lookup.


class PrefixStore:
    """A tree for each `TreeKey`. The caller holds a lock."""

    def __init__(self, max_bytes: int, priority: Eviction) -> None:
        self.max_bytes = max_bytes
        self.priority = priority
        self.roots: dict[TreeKey, RadixNode] = {}
        self.log: deque[LogEntry] = deque(maxlen=LOG_LENGTH)
        self.clock = 0
        self._serial = itertools.count()
        self.reindex()

    def walk(self) -> Iterator[RadixNode]:
        for root in self.roots.values():
            yield from root.walk()

    def reindex(self) -> None:
        """Derive the byte count and the eviction heap from the trees."""
        nodes = list(self.walk())
        self.nbytes = sum(node.nbytes for node in nodes)
        # Entries are never removed. One is stale unless it has its node's `heap_serial`.
        self._heap: list[tuple[Any, int, RadixNode]] = []
        self._heap_limit = 4 * len(nodes) + 64
        for node in nodes:
            self._enqueue(node)

    def note(
        self, kind: str, node: RadixNode, tokens: TokenIds, nbytes: int, detail: str = ""
    ) -> None:
        text = node.owner.text(tokens[:EXCERPT])
        self.log.append(LogEntry(self.clock, kind, len(tokens), nbytes, text, detail))

    def path_to(self, root: RadixNode, tokens: TokenIds) -> list[RadixNode]:
        """The nodes from `root` that `tokens` match, split so that the last is matched whole."""
        path, matched = descend(root, tokens)
        if matched < path[-1].stop:
            path[-1], lower = path[-1].split(matched)
            self._enqueue(lower)
        return path

    def touch(self, path: Sequence[RadixNode], hits: int = 0) -> None:
        for node in path:
            node.last_used = self.clock
            node.hits += hits
        self._enqueue(path[-1])
        if len(self._heap) > self._heap_limit:
            self.reindex()

    def insert(
        self,
        root: RadixNode,
        tokens: TokenIds,
        layers: Sequence[Layer],
        offered: Sequence[Checkpoint],
    ) -> None:
        """Add what is new of `tokens`, taking spans from the live `layers`."""
        path = self.path_to(root, tokens)
        matched = path[-1].stop
        per_token = bytes_in([kind_of(layer).span(layer, 0, 1) for layer in layers])
        length, kept = self._plan(path, tokens, per_token, offered)
        for node in path:
            if node.checkpoint and node.stop not in kept:
                self._set_checkpoint(node, None)
        held = {node.stop for node in path if node.checkpoint}
        new = [kept[position] for position in sorted(kept.keys() - held)]
        # Splitting replaces nodes, so split at every checkpoint and then find the path again.
        inner = [c for c in new if c.position <= matched]
        homes = [self.path_to(root, tokens[: c.position])[-1] for c in inner]
        path = self.path_to(root, tokens[:matched])
        added = (length - matched) * per_token + sum(checkpoint.nbytes for checkpoint in new)
        self.evict_down_to(self.max_bytes - added, spare=path[-1])
        for node, checkpoint in zip(homes, inner, strict=True):
            self._set_checkpoint(node, checkpoint)
        stops = sorted(stop for stop in {length, *kept} if stop > matched)
        path += self._grow(path[-1], tokens, layers, {stop: kept.get(stop) for stop in stops})
        self.touch(path)
        if added:
            detail = f"With checkpoints at {[c.position for c in new]}." if new else ""
            self.note("store", root, tokens[matched:length], added, detail)
        if rest := tokens[length:]:
            path[-1].remember_loss(rest, "too_large")
            size = len(rest) * per_token + sum(c.nbytes for c in offered[-1:])
            detail = f"The entry is larger than the budget of {self.max_bytes:,} bytes."
            self.note("refuse", root, rest, size, detail)

    def evict_down_to(self, target: int, spare: RadixNode | None = None) -> None:
        """Drop leaves by priority. `spare` stays, and with it all that lies above it."""
        while self.nbytes > target:
            _, serial, node = heapq.heappop(self._heap)
            if node.heap_serial == serial and node.is_leaf and node is not spare:
                self._evict(node, spare)

    def _plan(
        self, path: list[RadixNode], tokens: TokenIds, per_token: int, offered: Sequence[Checkpoint]
    ) -> tuple[int, dict[int, Checkpoint]]:
        """How many of the tokens to hold, and which checkpoints along them, by position."""
        matched, length = path[-1].stop, len(tokens)
        held = {node.stop: node.checkpoint for node in path if node.checkpoint}
        every = {checkpoint.position: checkpoint for checkpoint in offered} | held
        # Other entries branch off at these positions, and need the checkpoints there.
        forks = {node.stop for node in path if len(node.children) > (node is not path[-1])}
        # A checkpoint that can be trimmed to any length makes the earlier ones redundant.
        whole = max((at for at, checkpoint in every.items() if checkpoint.reaches(0)), default=0)
        wanted = {at: every[at] for at in sorted(every) if at >= whole or at in forks}
        if length * per_token + sum(c.nbytes for c in wanted.values()) <= self.max_bytes:
            return length, wanted

        room = self.max_bytes - self.nbytes + sum(node.nbytes for node in path)
        if path[0].owner.by_position:
            return room // per_token, {}
        fixed = {at: held[at] for at in forks & held.keys()}
        room -= sum(checkpoint.nbytes for checkpoint in fixed.values())
        loose = [every[at] for at in sorted(every.keys() - fixed.keys())]
        while loose and loose[-1].position >= matched:
            left = room - loose[-1].position * per_token
            if loose[-1].nbytes <= left:
                chosen = thinned(loose, left, len(loose))
                return loose[-1].position, fixed | {c.position: c for c in chosen}
            loose.pop()
        return matched, held

    def _grow(
        self,
        parent: RadixNode,
        tokens: TokenIds,
        layers: Sequence[Layer],
        stops: dict[int, Checkpoint | None],
    ) -> list[RadixNode]:
        """Hang a chain of new nodes under `parent`, attached last in case of an interrupt."""
        chain, start, now = [], parent.stop, self.clock
        for stop, checkpoint in stops.items():
            spans = evaluated([kind_of(layer).span(layer, start, stop) for layer in layers])
            chain.append(RadixNode(parent.owner, start, tokens[start:stop], spans, checkpoint, now))
            start = stop
        for above, below in reversed(list(itertools.pairwise([parent, *chain]))):
            above.attach(below)
        self.nbytes += sum(node.nbytes for node in chain)
        self._heap_limit += 4 * len(chain)
        return chain

    def _set_checkpoint(self, node: RadixNode, checkpoint: Checkpoint | None) -> None:
        before = node.nbytes
        node.checkpoint = checkpoint
        self.nbytes += node.nbytes - before

    def _enqueue(self, node: RadixNode) -> None:
        if node.is_leaf:
            node.heap_serial = next(self._serial)
            heapq.heappush(self._heap, (self.priority(node.usage()), node.heap_serial, node))

    def _evict(self, leaf: RadixNode, spare: RadixNode | None) -> None:
        chain = leaf.dependents(spare)
        parent = chain[0].parent
        assert parent is not None
        tokens = tuple(token for node in chain for token in node.tokens)
        freed = sum(node.nbytes for node in chain)
        del parent.children[tokens[0]]
        self.nbytes -= freed
        parent.remember_loss(tokens, "evicted")
        self.note("evict", leaf, tokens, freed, f"Last used at time {leaf.last_used:,}.")
        for node in chain:
            node.release()
        self._enqueue(parent)
