"""What a prefix cache would have saved on a log of requests, worked out with no model."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.atomic import PathLike
from workbench.caching.eviction import POLICIES, Eviction, Usage, as_eviction
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.files.logs import LoggedRequest, RequestLog, load_log

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

POLICY_NAMES = (*POLICIES, "belady")


@dataclass(frozen=True)
class Simulation:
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
            for policy in policies
        }
        return pd.DataFrame(rates, index=pd.Index(sizes, name="capacity_tokens"))

    def plot(
        self,
        capacities: Iterable[int] | None = None,
        policies: Iterable[str | Eviction] = POLICY_NAMES,
    ) -> Figure:
        """The `curve`, as a matplotlib figure."""
        from workbench.views.simulation import plot_curve

        return plot_curve(self.curve(capacities, policies), self.log.unit)

    def _repr_html_(self) -> str:
        from workbench.views.simulation import simulation_html

        return simulation_html(self)


def simulate(
    log_path: PathLike,
    capacity_tokens: int | None = None,
    policy: str | Eviction = "lru",
    *,
    encode: Callable[[str], Sequence[int]] | None = None,
) -> Simulation:
    """Replay a request log against a prefix cache of `capacity_tokens` (None: unlimited).

    `policy` is any eviction policy of `PrefixCache`, or "belady", which knows the future.
    A log of chat messages is measured in words and marks, or with `encode=model.encode_text`.
    """
    return _replay(load_log(log_path, encode), capacity_tokens, policy)


@dataclass(slots=True)
class _Block:
    name: int
    parent: _Block | None
    size: int
    created: int
    last_used: int = 0
    hits: int = 0
    children: int = 0
    next_use: int = 0


def _replay(log: RequestLog, capacity: int | None, policy: str | Eviction) -> Simulation:
    """As in the real cache, a block is useless without its prefix, so only leaves are evicted."""
    room = math.inf if capacity is None else whole_number("capacity_tokens", capacity)
    asked = sum(request.prompt_size for request in log.requests)
    if not asked:
        raise WorkbenchError("The log has no prompt tokens, so it has no hit rate.")
    priority = _priority(policy)
    future = _next_uses(log.requests) if policy == "belady" else None
    held: dict[int, _Block] = {}
    leaves: list[tuple[Any, int, int]] = []  # (priority, last use, block id); may be stale.
    served = []
    used = peak = evictions = 0
    for now, request in enumerate(log.requests):
        hit = 0
        block = None
        for depth, (name, size) in enumerate(zip(request.blocks, request.sizes, strict=True)):
            parent, block = block, held.get(name)
            if block is None:
                block = held[name] = _Block(name, parent, size, now)
                used += size
                if parent is not None:
                    parent.children += 1
            elif depth < request.prompt_blocks:
                hit += min(size, block.size)
                block.hits += 1
            block.last_used = now
            if future is not None:
                block.next_use = future[now][depth]
        served.append(hit)
        if block is not None and not block.children:
            heapq.heappush(leaves, (priority(block), now, block.name))
        while used > room:
            _, last_used, name = heapq.heappop(leaves)
            block = held.get(name)
            if block is None or block.children or block.last_used != last_used:
                continue
            del held[name]
            used -= block.size
            evictions += 1
            if (parent := block.parent) is not None:
                parent.children -= 1
                if not parent.children:
                    heapq.heappush(leaves, (priority(parent), parent.last_used, parent.name))
        peak = max(peak, used)
    return Simulation(log, capacity, _name(policy), sum(served) / asked, evictions, peak, served)


def _priority(policy: str | Eviction) -> Callable[[_Block], Any]:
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
