"""One step of sampling: the only code that runs a chain."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import whole_number
from workbench.sampling.compiled import kernels
from workbench.sampling.explanation import Explanation
from workbench.sampling.stage import Candidates, History, Stage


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
        seed: int,
        ignored: Mapping[str, str],
    ) -> None:
        self.stages, self.state, self._ignored = stages, state, ignored
        history, memories = state
        self.path = path = [raw]
        self.coins: dict[int, bool] = {}  # Whether each stage that is left to chance ran.
        for index, stage in enumerate(stages):
            if stage.chance:
                toss = kernels().coin(seed, history.digest, len(self.coins))
                self.coins[index] = toss < stage.arguments[stage.chance]
                if not self.coins[index]:
                    path.append(path[-1])
                    continue
            path.append(stage.run(path[-1], history, memories[index]))
        self.token: int = path[-1].draw(seed, history.digest)

    @property
    def survivors(self) -> tuple[int, ...]:
        """How many tokens were left after each stage."""
        return tuple(len(candidates) for candidates in self.path[1:])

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

    def distribution(self) -> np.ndarray:
        """`probs` over the whole vocabulary."""
        return self._final.spread(self.probs, 0.0)

    def explain(self) -> Explanation:
        """The account of this very run, with XTC's coin as it fell."""
        return Explanation(self, self._ignored)

    def accept(self, token: int | None = None) -> State:
        """The state after the drawn token, or after another that is forced in its place."""
        if token is None:
            token = self.token
        else:
            token = whole_number("token", token, 0, self.path[0].vocab_size - 1)
        history, memories = self.state
        memories = tuple(
            stage.accept(memories[i], token, self.path[i], self.path[i + 1], **stage.arguments)
            if stage.accept
            else None
            for i, stage in enumerate(self.stages)
        )
        return State(history.append(token), memories)

    @cached_property
    def _final(self) -> Candidates:
        # Each outcome of the coins so far, with its probability; None marks the one that ran.
        outcomes: list[tuple[float, Candidates | None]] = [(1.0, None)]
        for index, stage in enumerate(self.stages):
            chance = stage.arguments[stage.chance] if stage.chance else 1.0
            outcomes = [
                (weight * odds, self._after(index, candidates, runs))
                for weight, candidates in outcomes
                for runs, odds in ((True, chance), (False, 1 - chance))
                if odds
            ]
        if len(outcomes) == 1:
            return self.path[-1]
        mixture = np.full(self.path[0].vocab_size, -np.inf)
        for weight, candidates in outcomes:
            final = candidates or self.path[-1]
            mixture[final.ids] = np.logaddexp(mixture[final.ids], final.logprobs + np.log(weight))
        return Candidates.of(mixture)

    def _after(self, index: int, candidates: Candidates | None, runs: bool) -> Candidates | None:
        if candidates is None and runs == self.coins.get(index, True):
            return None
        before = candidates or self.path[index]
        history, memories = self.state
        return self.stages[index].run(before, history, memories[index]) if runs else before
