"""What a prefix cache would have saved on a log of requests, worked out with no model."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.atomic import PathLike
from workbench.caching.prefix.eviction import EVICTIONS, TICKS_PER_RUN, Eviction, Usage, as_eviction
from workbench.display import Shown, show
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.files.logs import LoggedRequest, RequestLog, load_log

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

POLICY_NAMES = (*EVICTIONS, "belady")


@dataclass(frozen=True)
class Simulation(Shown):
    """One replay of a log. `served[i]` is how much of request i's prompt came from the cache."""

    log: RequestLog = field(repr=False)
    capacity_tokens: int | None
    policy: str
    hit_rate: float
    evictions: int
    peak_tokens: int
    served: list[int] = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """A row for each request."""
        import pandas as pd

        asked = [request.prompt_size for request in self.log.requests]
        return pd.DataFrame({"prompt_tokens": asked, "served": self.served}).rename_axis("request")

    def curve(
        self,
        capacities: Iterable[int] | None = None,
        policies: Iterable[str | Eviction] = POLICY_NAMES,
    ) -> pd.DataFrame:
        """Hit rate on the same log, a row for each capacity and a column for each policy.

        The default capacities run from a hundredth of the log's distinct tokens to all of them.
        """
        import pandas as pd

        if capacities is None:
            everything = _replay(self.log, None, "lru").peak_tokens
            capacities = np.geomspace(everything / 100, everything, 7).round().astype(int).tolist()
        sizes = list(capacities)
        rates = {
            _name(policy): [_replay(self.log, size, policy).hit_rate for size in sizes]
            for policy in ([policies] if isinstance(policies, str) else policies)
        }
        return pd.DataFrame(rates, index=pd.Index(sizes, name="capacity_tokens"))

    def plot(
        self,
        capacities: Iterable[int] | None = None,
        policies: Iterable[str | Eviction] = POLICY_NAMES,
    ) -> Figure:
        """The `curve`, as a matplotlib figure."""
        return show(self, "plot", self.curve(capacities, policies))


def simulate(
    log_path: PathLike,
    capacity_tokens: int | None = None,
    policy: str | Eviction = "lru",
    *,
    encode: Callable[[str], Sequence[int]] | None = None,
    block_size: int | None = None,
) -> Simulation:
    """Replay a request log against a prefix cache of `capacity_tokens` (None: unlimited).

    `policy` is any eviction policy of `PrefixCache`, or "belady", which knows the future.
    Text is measured in words and marks, or with `encode=model.encode_text`. `block_size` is the
    number of tokens behind each of a log's `hash_ids`, where the log does not make it plain.
    """
    return _replay(load_log(log_path, encode, block_size), capacity_tokens, policy)


@dataclass(slots=True)
class _CachedBlock:
    name: int
    parent: _CachedBlock | None
    size: int
    created: int
    last_used: int = 0
    hits: int = 0
    children: int = 0
    next_use: int = 0


class _Blocks:
    """The blocks held. One is useless without its prefix, so only leaves are evicted."""

    def __init__(self, priority: Callable[[_CachedBlock], Any]) -> None:
        self.held: dict[int, _CachedBlock] = {}
        self.used = self.evictions = 0
        self._priority = priority
        self._leaves: list[tuple[Any, int, int]] = []  # (priority, last use, id); may be stale.

    def add(self, name: int, parent: _CachedBlock | None, size: int, now: int) -> _CachedBlock:
        block = self.held[name] = _CachedBlock(name, parent, size, now)
        self.used += size
        if parent is not None:
            parent.children += 1
        return block

    def enqueue(self, block: _CachedBlock | None) -> None:
        if block is not None and not block.children:
            heapq.heappush(self._leaves, (self._priority(block), block.last_used, block.name))

    def evict_down_to(self, room: float, spare: _CachedBlock | None) -> None:
        while self.used > room and self._leaves:
            _, last_used, name = heapq.heappop(self._leaves)
            block = self.held.get(name)
            if block is None or block is spare or block.children or block.last_used != last_used:
                continue
            del self.held[name]
            self.used -= block.size
            self.evictions += 1
            if block.parent is not None:
                block.parent.children -= 1
                self.enqueue(block.parent)


def _replay(log: RequestLog, capacity: int | None, policy: str | Eviction) -> Simulation:
    """As in `PrefixCache`, a request never evicts itself, and one too large evicts nothing.

    Belady's rule is free of both limits, or it would be no bound.
    """
    room = math.inf if capacity is None else whole_number("capacity_tokens", capacity)
    asked = sum(request.prompt_size for request in log.requests)
    if not asked:
        raise WorkbenchError("The log has no prompt tokens, so it has no hit rate.")
    cache = _Blocks(_priority(policy))
    future = _next_uses(log.requests) if policy == "belady" else None
    served, peak = [], 0
    for index, request in enumerate(log.requests):
        now, hit, last = index * TICKS_PER_RUN, 0, None
        may_evict = future or sum(request.sizes) <= room
        for depth, (name, size) in enumerate(zip(request.blocks, request.sizes, strict=True)):
            block = cache.held.get(name)
            if block is None:
                if not may_evict and cache.used + size > room:
                    break
                block = cache.add(name, last, size, now)
            elif depth < request.prompt_blocks:
                hit += min(size, block.size)
                block.hits += 1
            block.last_used, last = now, block
            if future:
                block.next_use = future[index][depth]
        served.append(hit)
        if future:
            cache.enqueue(last)
            cache.evict_down_to(room, spare=None)
        else:
            cache.evict_down_to(room, spare=last)
            cache.enqueue(last)
        peak = max(peak, cache.used)
    hit_rate = sum(served) / asked
    return Simulation(log, capacity, _name(policy), hit_rate, cache.evictions, peak, served)


def _priority(policy: str | Eviction) -> Callable[[_CachedBlock], Any]:
    if not callable(policy) and one_of("policy", policy, POLICY_NAMES) == "belady":
        return lambda block: -block.next_use
    rule = as_eviction(policy)
    return lambda b: rule(Usage(b.last_used, b.created, b.hits, b.size, saved=b.size))


def _next_uses(requests: Sequence[LoggedRequest]) -> list[list[int]]:
    """For each block of each request, the index of the next request whose prompt has it."""
    upcoming: dict[int, int] = {}
    never = len(requests)
    uses = []
    for now, request in reversed(list(enumerate(requests))):
        uses.append([upcoming.get(name, never) for name in request.blocks])
        upcoming.update(dict.fromkeys(request.blocks[: request.prompt_blocks], now))
    return uses[::-1]


def _name(policy: str | Eviction) -> str:
    return getattr(policy, "__name__", str(policy))
