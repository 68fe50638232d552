"""The prefix cache's radix tree.

A node holds a run of tokens, the keys and values of just those tokens and perhaps a checkpoint at
its end. `children` is the truth about the tree's shape, and each change to it is one assignment.
Parent links and totals follow from it, so they can be rebuilt after an interrupt.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.caching.arrays import bytes_in, evaluated
from workbench.caching.checkpoints import Checkpoint
from workbench.caching.kinds.attention import cut_span
from workbench.caching.overlap import shared_length
from workbench.caching.prefix.eviction import Usage
from workbench.sampling.vocabulary import Vocabulary

TokenIds = tuple[int, ...]

EXCERPT = 24  # Tokens quoted in a report.
_MAX_LOSSES = 64


@dataclass(frozen=True, eq=False)
class Owner:
    """The model and policy that a tree belongs to, with no reference to the model itself."""

    model: str
    policy: str | None
    vocabulary: Vocabulary | None
    by_position: bool  # Every layer is, so any prefix can be served without a checkpoint.

    def text(self, tokens: Sequence[int]) -> str:
        if self.vocabulary is None:
            return " ".join(map(str, tokens))
        return self.vocabulary.decode(tokens)


@dataclass(frozen=True)
class NodeRecord:
    """A run of tokens in the tree, at positions `start` to `stop`."""

    id: int
    parent: int | None
    model: str
    policy: str | None
    start: int
    stop: int
    tokens: tuple[int, ...]
    text: str
    checkpoint: bool  # Whether one is kept at `stop`.
    nbytes: int  # With the checkpoint.
    checkpoint_bytes: int
    hits: int
    last_used: int


@dataclass(eq=False, repr=False)
class RadixNode:
    owner: Owner
    start: int = 0
    tokens: TokenIds = ()
    spans: Sequence[Any] = ()  # For each layer; None for one that is not held by position.
    checkpoint: Checkpoint | None = None
    created: int = 0
    last_used: int = 0
    hits: int = 0
    heap_serial: int = -1  # Of its latest entry in the eviction heap.
    children: dict[int, "RadixNode"] = field(default_factory=dict)  # By first token.
    losses: dict[TokenIds, str] = field(default_factory=dict)  # Reasons, by a lost run's start.

    def __post_init__(self) -> None:
        self.span_bytes = bytes_in(self.spans)
        self._parent: weakref.ref[RadixNode] | None = None

    @property
    def parent(self) -> "RadixNode | None":
        """Held weakly: with no cycles, a dropped tree frees its memory at once."""
        return self._parent() if self._parent else None

    @parent.setter
    def parent(self, node: "RadixNode | None") -> None:
        self._parent = weakref.ref(node) if node else None

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.span_bytes + (self.checkpoint.nbytes if self.checkpoint else 0)

    @property
    def is_leaf(self) -> bool:
        """Whether it is in the tree, with nothing below it. A root never is."""
        attached = self.parent is not None and self.parent.children.get(self.tokens[0]) is self
        return attached and not self.children

    def dependents(self, spare: "RadixNode | None" = None) -> list["RadixNode"]:
        """This leaf and the ancestors that cannot be resumed from without it, top first."""
        chain = [self]
        while not self.owner.by_position:
            above = chain[-1].parent
            if not (above and above.parent) or above is spare:
                break
            if above.checkpoint or len(above.children) > 1:
                break
            chain.append(above)
        return chain[::-1]

    def usage(self) -> Usage:
        """What evicting this leaf would free and lose."""
        chain = self.dependents()
        size, saved = sum(node.nbytes for node in chain), self.stop - chain[0].start
        return Usage(self.last_used, self.created, self.hits, size, saved)

    def attach(self, child: "RadixNode") -> None:
        child.parent = self
        self.children[child.tokens[0]] = child

    def split(self, position: int) -> tuple["RadixNode", "RadixNode"]:
        """Put two nodes that meet at `position` in its place. Each gets buffers of its own."""
        assert self.parent is not None
        cut, size = position - self.start, len(self.tokens)
        head, tail = evaluated(
            [[cut_span(span, *part) for span in self.spans] for part in ((0, cut), (cut, size))]
        )
        upper = replace(
            self, tokens=self.tokens[:cut], spans=head, checkpoint=None, children={}, losses={}
        )
        lower = replace(self, start=position, tokens=self.tokens[cut:], spans=tail)
        upper.attach(lower)
        self.parent.attach(upper)
        for child in lower.children.values():
            child.parent = lower
        self.release()
        return upper, lower

    def release(self) -> None:
        """Free a node that has left the tree. The eviction heap may still refer to it."""
        self.spans, self.checkpoint, self.parent = (), None, None

    def remember_loss(self, tokens: TokenIds, reason: str) -> None:
        """Note that a run which followed this node is gone, to explain a later miss."""
        self.losses[tokens[:EXCERPT]] = reason
        if len(self.losses) > _MAX_LOSSES:
            del self.losses[next(iter(self.losses))]

    def loss_of(self, tokens: TokenIds) -> str | None:
        """Why a run that began like `tokens` is gone, if there was one."""
        shared = ((why, shared_length(run, tokens), run) for run, why in self.losses.items())
        return next((why for why, n, run in shared if n == min(len(run), len(tokens))), None)

    def continuation(self) -> TokenIds:
        """How the newest of the runs that follow it begins."""
        node = self
        tokens: list[int] = []
        while node.children and len(tokens) < EXCERPT:
            node = next(reversed(node.children.values()))
            tokens += node.tokens[:EXCERPT]
        return tuple(tokens[:EXCERPT])

    def walk(self) -> Iterator["RadixNode"]:
        """Everything below it, depth first. Parent links are repaired on the way."""
        stack = [self]
        while stack:
            node = stack.pop()
            for child in reversed(node.children.values()):
                child.parent = node
                stack.append(child)
            if node is not self:
                yield node


def descend(root: RadixNode, tokens: TokenIds) -> tuple[list[RadixNode], int]:
    """The path from `root` that follows `tokens`, and how many it matches.

    The match may end inside the path's last node.
    """
    path, matched = [root], 0
    while matched == path[-1].stop and matched < len(tokens):
        child = path[-1].children.get(tokens[matched])
        if child is None:
            break
        path.append(child)
        matched += shared_length(child.tokens, tokens[matched : child.stop])
    return path, matched
