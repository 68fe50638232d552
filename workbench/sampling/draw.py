"""One step of sampling: the only code that runs a chain."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import whole_number
from workbench.sampling.explanation import Explanation
from workbench.sampling.kernels import kernels
from workbench.sampling.partial.candidates import PartialCandidates, count_of
from workbench.sampling.stage import Candidates, History, Stage

_TOSSES = {
    True: "ran on this toss",
    False: "sat out this toss",
    None: "the server's toss is unknown",
}


class State(NamedTuple):
    """All that a sampler knows between steps. It is a value: to roll back, keep the older one."""

    history: History
    memories: tuple[Any, ...]  # One for each stage; None for a stage that has no state.


def signed_seed(seed: Any) -> int:
    """A valid seed as the 64 bits that the noise hashes."""
    if type(seed) is int and 0 <= seed < 2**63:
        return seed
    seed = whole_number("seed", seed, 0, 2**64 - 1)
    return seed - 2**64 if seed >= 2**63 else seed


class Draw:
    """A chain run on one row of logits. All but the token is worked out when asked for.

    `path` holds the candidates before the first stage and after each one. It refers to the
    caller's logits without copying them, so keep a trace, not draws, for long.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        raw: Candidates,
        state: State,
        seed: int | None,
        ignored: Mapping[str, str],
    ) -> None:
        self.stages, self.state, self._ignored = stages, state, ignored
        self.path = path = [raw]
        # Whether each stage that is left to chance ran. None where the toss was a server's.
        self.coins: dict[int, bool | None] = {}
        digest = state.history.digest
        for index, stage in enumerate(stages):
            if stage.chance:
                chance = stage.arguments[stage.chance]
                if seed is None and 0 < chance < 1:
                    self.coins[index] = None
                    path.append(self._either(index, path[-1]))
                    continue
                self.coins[index] = kernels().coin(seed or 0, digest, len(self.coins)) < chance
                if not self.coins[index]:
                    path.append(path[-1])
                    continue
            path.append(self._run(index, path[-1]))
        if seed is not None:
            self.token: int = path[-1].draw(seed, digest)

    def under(self, stages: Sequence[Stage], state: State) -> "Draw":
        """Another chain on the same logits, for its distribution."""
        return Draw(stages, self.path[0], state, 0, {})

    @property
    def settled(self) -> bool:
        """Whether the final distribution is known in full."""
        return True

    @property
    def survivors(self) -> tuple[int, ...]:
        """How many tokens were left after each stage."""
        return tuple(map(count_of, self.path[1:]))

    @property
    def ids(self) -> np.ndarray:
        """The tokens that could be drawn under any seed, ascending."""
        return self._final.ids

    @property
    def probs(self) -> np.ndarray:
        """Their probabilities. As `Sampler.probs` does, this averages over XTC's coin."""
        return self._final.probs

    def prob(self, token: int) -> float:
        """One token's entry in `probs`, or 0."""
        return float(self._final.probs_of(token))

    def draws(self, token: int) -> bool | None:
        """Whether this seed draws `token`; None if partial evidence does not settle that."""
        return self.token == token

    def possible(self, token: int) -> bool | None:
        """Whether some seed draws `token`; None if partial evidence does not settle that."""
        return bool(self._final.positions(token) >= 0)

    def distribution(self) -> np.ndarray:
        """`probs` over the whole vocabulary."""
        return self._final.spread(self.probs, 0.0)

    def explain(self) -> Explanation:
        """The account of this very run, with XTC's coin as it fell."""
        notes = [self._note(index) for index in range(len(self.stages))]
        return Explanation(self.token, self.stages, self.path, notes, self.state.history.vocabulary)

    def accept(self, token: int | None = None) -> State:
        """The state after the drawn token, or after another that is forced in its place."""
        if token is None:
            token = self.token
        else:
            token = whole_number("token", token, 0, self.path[0].vocab_size - 1)
        memories = tuple(
            self._remember(index, token) if stage.accept else None
            for index, stage in enumerate(self.stages)
        )
        return State(self.state.history.append(token), memories)

    def _run(self, index: int, before: Candidates) -> Candidates:
        return self.stages[index].run(before, self.state.history, self.state.memories[index])

    def _either(self, index: int, before: Candidates) -> Any:
        """What is left after a stage that may or may not have run."""
        same = self._run(index, before) is before
        return before if same else PartialCandidates.of(before).doubting()

    def _remember(self, index: int, token: int) -> Any:
        stage, memory = self.stages[index], self.state.memories[index]
        assert stage.accept is not None
        return stage.accept(memory, token, *self.path[index : index + 2], **stage.arguments)

    def _note(self, index: int) -> str:
        stage, memory = self.stages[index], self.state.memories[index]
        if skipped := [name for name in stage.settings if name in self._ignored]:
            return f"{', '.join(skipped)} ignored: {self._ignored[skipped[0]]}"
        if index in self.coins:
            return _TOSSES[self.coins[index]]
        if stage.name == "dry" and self.state.history.vocabulary is None:
            return "no vocabulary, so no token counts as a text breaker"
        return f"state {memory:.4g}" if isinstance(memory, float) else ""

    @cached_property
    def _outcomes(self) -> list[tuple[float, Candidates]]:
        """The final candidates for each way that the coins can fall, with its probability."""
        outcomes: list[tuple[float, Candidates | None]] = [(1.0, None)]  # None is `path` itself.
        for index, stage in enumerate(self.stages):
            chance = stage.arguments[stage.chance] if stage.chance else 1.0
            outcomes = [
                (weight * odds, self._after(index, candidates, runs))
                for weight, candidates in outcomes
                for runs, odds in ((True, chance), (False, 1 - chance))
                if odds
            ]
        return [(weight, final or self.path[-1]) for weight, final in outcomes]

    @cached_property
    def _final(self) -> Candidates:
        if not self.coins or len(self._outcomes) == 1:
            return self.path[-1]
        mixture = np.full(self.path[0].vocab_size, -np.inf)
        for weight, final in self._outcomes:
            mixture[final.ids] = np.logaddexp(mixture[final.ids], final.logprobs + np.log(weight))
        return Candidates.of(mixture)

    def _after(self, index: int, candidates: Candidates | None, runs: bool) -> Candidates | None:
        if candidates is None and runs == self.coins.get(index, True):
            return None
        before = candidates or self.path[index]
        return self._run(index, before) if runs else before
