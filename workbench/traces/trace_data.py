"""The data that a trace's steps, replays and file share, and running a sampler over it again."""

import json
import math
import platform
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, Self, TypeVar
from weakref import proxy

import numpy as np

from workbench import __version__
from workbench.caching.prefix.reuse import Reuse
from workbench.errors import WorkbenchError, byte_count, whole_number
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.draw import Draw, State
from workbench.sampling.partial.unknown import Unknown
from workbench.sampling.sampler import Sampler
from workbench.sampling.vocabulary import Vocabulary
from workbench.traces.records import Record, checksum_of
from workbench.traces.storage import logit_storage
from workbench.traces.transcript import Transcript


class TraceData:
    """A run's steps, with what made them and how it ended."""

    def __init__(
        self,
        prompt_tokens: Iterable[int],
        sampler: Sampler,
        seed: int,
        vocabulary: Vocabulary | None = None,
        meta: Mapping[str, Any] | None = None,
        record: bool = True,
        memory_budget: int = logit_storage.MEMORY_BUDGET,
    ) -> None:
        self._prompt = tuple(map(int, prompt_tokens))
        self.records: list[Record] = []
        self.sampler = sampler
        self.seed = whole_number("seed", seed, 0, 2**64 - 1)
        self.vocabulary = vocabulary
        # As JSON from the start, so that what is loaded equals what was saved.
        self.meta = json.loads(json.dumps({"versions": _versions(), **(meta or {})}, default=repr))
        self.record = record
        self.memory_budget = byte_count("memory_budget", memory_budget)
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.transcript: Transcript | None = None
        self.reuse: Reuse | None = None
        self.rounds: list[Any] = []
        # What a branch needs and a file cannot hold: the run's CachePolicy and PrefixCache,
        # and those of its options that are a model or code.
        self.policy: Any = None
        self.prefix_cache: Any = None
        self.unsaved: dict[str, Any] = {}
        self._players: dict[int, Player] = {}

    @property
    def prompt_tokens(self) -> list[int]:
        """The prompt as the model saw it, template included."""
        return list(self._prompt)

    @property
    def tokens(self) -> list[int]:
        """Every generated token, a final EOS or stop string included."""
        return [record.token for record in self.records]

    def label(self, token: int | None) -> str:
        """A token's text, or its id where there is no vocabulary."""
        if token is None:
            return "unknown"
        return self.vocabulary.label(token) if self.vocabulary else f"#{token}"

    def stored_logits(self, index: int) -> np.ndarray:
        """The logits of a step, read-only."""
        record = self.records[index]
        if record.evidence is not None:
            raise WorkbenchError(
                f"Step {index} holds only {len(record.evidence.ids):,} tokens, not a whole row of "
                f"logits. They are in trace[{index}].evidence, with the mass of the rest."
            )
        if record.logits is None:
            raise WorkbenchError(
                f"Step {index} was made with record=False, so its logits were not kept. "
                "Generate again with the same seed and record=True."
            )
        return record.logits.read()

    def unrecorded(self) -> list[int]:
        """The steps that kept neither logits nor leading tokens."""
        return [i for i, each in enumerate(self.records) if not (each.logits or each.evidence)]

    def player(self, sampler: Sampler) -> "Player":
        """The cached player for one of this trace's own samplers."""
        if id(sampler) not in self._players:  # A cycle would keep the logits until a collection.
            self._players[id(sampler)] = Player(proxy(self), sampler)
        return self._players[id(sampler)]

    def fork(self) -> Self:
        """A copy that shares the steps so far, and goes on by itself."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), records=self.records[:], meta={**self.meta})
        other.rounds, other._players = [], {}
        return other

    def __len__(self) -> int:
        return len(self.records)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_players": {}, "prefix_cache": None, "unsaved": {}}  # Not copyable.


TraceT = TypeVar("TraceT", bound=TraceData)


class Player:
    """Runs one sampler at any step of a trace, in the state that the tokens before it lead to."""

    def __init__(self, trace: TraceData, sampler: Sampler) -> None:
        self._trace = trace
        self._sampler = sampler
        # Mirostat's state depends on every earlier row of logits, so all its states are kept. Any
        # other follows from the tokens, and only the latest are kept, for reading in order.
        self._remembers = any(s.init and not isinstance(s, Constraint) for s in sampler.stages)
        self._states: dict[int, State] = {}
        self._warned = False
        self._equals: dict[int, bool] = {}  # By id: comparing samplers costs as much as a draw.

    def state(self, index: int) -> State:
        """The sampler's state before step `index`, which may be one past the last."""
        if (known := self._states.get(index)) is not None:
            return known
        if not self._sampler.runnable:
            raise WorkbenchError(
                f"{self._sampler!r} has someone's own stage, and a saved trace holds no code. "
                "Define the stage again and pass a sampler that uses it."
            )
        trace = self._trace
        if not self._remembers:
            return self._sampler.start(trace.prompt_tokens, trace.tokens[:index], trace.vocabulary)
        if not self._states:
            self._states[0] = self._sampler.start(trace.prompt_tokens, (), trace.vocabulary)
        for earlier in range(len(self._states) - 1, index):
            self.draw(earlier)
        return self._states[index]

    def made(self, record: Record) -> bool:
        """Whether this player's sampler is the one that made `record`."""
        if not record.sampler_known:
            return False
        if (key := id(record.sampler)) not in self._equals:
            self._equals[key] = record.sampler == self._sampler
        return self._equals[key]

    def draw(self, index: int) -> Draw:
        """The sampler's draw at a step. Where it made that step, the draw is checked against it."""
        record = self._trace.records[index]
        state = self.state(index)
        logits = record.evidence or self._trace.stored_logits(index)
        draw = self._sampler.step(logits, state, record.seed)
        if self.made(record):
            if record.served or draw.token is None:
                draw.token = record.drawn
            else:
                self._check(index, record, draw)
        following = draw.accept(record.token)
        if self._remembers:
            self._states[index + 1] = following
        else:
            self._states = {index: state, index + 1: following}
        return draw

    def _check(self, index: int, record: Record, draw: Draw) -> None:
        """Warn or fail if the sampler that made a step does not repeat it.

        Built-in stages are pure, so they differ only on another machine or in another release.
        That is only a warning, so that the trace stays usable, and rounding is ignored.
        """
        if record.checksum is not None and draw.settled and record.checksum != checksum_of(draw):
            raise WorkbenchError(
                f"Step {index} differs from the recorded run, so it cannot be explained. A stage "
                f"of {self._sampler!r} has changed, or depends on something other than its "
                "arguments. Keep a stage's memory in init and accept, then generate again."
            )
        moved = False
        if record.odds is not None and not isinstance(prob := draw.prob(record.token), Unknown):
            moved = not math.isclose(prob, record.odds.final_prob, rel_tol=1e-4, abs_tol=1e-12)
        if (moved or draw.token != record.drawn) and not self._warned:
            self._warned = True
            warnings.warn(
                f"Step {index} differs from the saved trace: this machine or release resolves a "
                "near tie differently. The trace's own numbers are the saved ones; explanations "
                "and replays are computed here.",
                RuntimeWarning,
                stacklevel=3,
            )


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("mlx", "mlx-lm", "numpy", "llguidance")}
    return {"mlx-workbench": __version__, "python": platform.python_version(), **libraries}
