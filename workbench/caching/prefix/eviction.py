"""What a full prefix cache drops first. The real cache and the simulator share these rules."""

import math
from collections.abc import Callable
from typing import NamedTuple

from workbench.errors import one_of


class Usage(NamedTuple):
    """What an eviction order may know of an entry. Times count lookups and stores, not seconds."""

    last_used: int
    created: int
    hits: int
    size: int  # Bytes that dropping the entry would free.
    saved: int  # Tokens that a hit on it does not have to process.


# The lowest priority is evicted first. It depends on the record alone, so it can sit in a heap.
Eviction = Callable[[Usage], float | tuple[float, ...]]

TICKS_PER_RUN = 3  # A run looks its prompt up, stores it, and stores it again with the reply.
HALF_LIFE = 1000 * TICKS_PER_RUN


def lru(entry: Usage) -> float:
    """Least recently used first."""
    return entry.last_used


def lfu(entry: Usage) -> tuple[float, ...]:
    """Fewest hits first, then least recently used."""
    return entry.hits, entry.last_used


def fifo(entry: Usage) -> float:
    """Oldest first, however much it is used."""
    return entry.created


def cost(entry: Usage) -> float:
    """Least compute saved per byte first. Worth halves for each 1,000 runs without use."""
    worth = (1 + entry.hits) * max(entry.saved, 1) / max(entry.size, 1)
    return math.log2(worth) + entry.last_used / HALF_LIFE


EVICTIONS: dict[str, Eviction] = {"lru": lru, "lfu": lfu, "fifo": fifo, "cost": cost}


def as_eviction(policy: str | Eviction) -> Eviction:
    """The policy of that name, or the user's own function."""
    return policy if callable(policy) else EVICTIONS[one_of("eviction policy", policy, EVICTIONS)]
