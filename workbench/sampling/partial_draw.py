"""A sampler's draw from partial evidence: exact where that settles it, and bounded elsewhere."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.candidates import Candidates
from workbench.sampling.constraints.constraint import Constraint
from workbench.sampling.draw import Draw, State
from workbench.sampling.engines.dialects import window_is_off
from workbench.sampling.history import History
from workbench.sampling.partial.candidates import NEVER_CUT, PER_TOKEN, PartialCandidates
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.partial.served import SeenVocabulary
from workbench.sampling.partial.unknown import Unknown, between
from workbench.sampling.stage import Stage
from workbench.sampling.stages.catalogue import built_in, is_off

# Moves the ceiling off the listed logits. Upwards, a tie with an unlisted token stays open.
# Downwards, it takes a server's word for which of two tied tokens ranks first.
_MARGIN = 1e-9


class PartialDraw(Draw):
    """As `Draw`, with `PartialCandidates` in `path` wherever some tokens are uncertain.

    `token` is None if it is not settled. On a server's evidence the noise was the server's own.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        evidence: Evidence,
        state: State,
        seed: int,
        ignored: Mapping[str, str],
    ) -> None:
        self.evidence, self._seed, self._served = evidence, seed, evidence.vocab_size is None
        candidates = _candidates(evidence, stages, state.history)
        super().__init__(stages, candidates, state, None if self._served else seed, ignored)
        if self._served:  # Only a token that has no rival is certain.
            certain = self.settled and len(self.ids) == 1
            self.token = int(self.ids[0]) if certain else None  # type: ignore[assignment]

    def under(self, stages: Sequence[Stage], state: State) -> "PartialDraw":
        return PartialDraw(stages, self.evidence, state, self._seed, {})

    @cached_property
    def settled(self) -> bool:
        return all(isinstance(final, Candidates) for _, final in self._outcomes)

    @property
    def ids(self) -> np.ndarray:
        """The tokens that can surely be drawn, ascending."""
        finals = (PartialCandidates.of(final) for _, final in self._outcomes)
        return np.unique(np.concatenate([final.upper.ids[final.known] for final in finals]))

    def prob_bounds(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each token's probability can be."""
        parts = [
            weight * np.array(PartialCandidates.of(final).prob_bounds(ids))
            for weight, final in self._outcomes
        ]
        low, high = np.sum(parts, axis=0)
        return low, high

    def prob(self, token: int) -> float:
        if self.settled:
            return super().prob(token)
        return between(*map(float, self.prob_bounds(token)))

    def distance(self, other: "PartialDraw") -> float:
        """Bounds on the total variation from another draw on the same evidence."""
        ids = np.union1d(self.ids, other.ids)
        (low, high), (other_low, other_high) = self.prob_bounds(ids), other.prob_bounds(ids)
        ours, theirs = (PartialCandidates.of(draw.path[-1]) for draw in (self, other))
        if not (self.coins or other.coins) and ours.applied == theirs.applied:
            return 0.0
        gaps = np.maximum([low - other_high, other_low - high], 0).sum(axis=1)
        least = float(gaps.max())
        return between(least, max(1 - float(np.minimum(low, other_low).sum()), least))

    def possible(self, token: int) -> bool | None:
        if token in self.ids:
            return True
        finals = (final.logits_of([token])[0] for _, final in self._outcomes)
        return False if all(logit == -math.inf for logit in finals) else None

    def draws(self, token: int) -> bool | None:
        if self.token is not None:
            return self.token == token
        if self._served:
            return False if self.possible(token) is False else None
        final = PartialCandidates.of(self.path[-1])
        return None if final.may_draw(token, self._seed, self.state.history.digest) else False

    def distribution(self) -> np.ndarray:
        """Over the whole vocabulary, with NaN where a probability is not settled."""
        low, high = self.prob_bounds(np.arange(self.path[0].vocab_size))
        return np.where(np.isclose(low, high, rtol=1e-9, atol=0), low, np.nan)

    @cached_property
    def _final(self) -> Candidates:
        if not self.settled:
            raise WorkbenchError("The listed tokens do not settle this step's distribution.")
        return super()._final

    def _run(self, index: int, before: Any) -> Any:
        stage, (history, memories) = self.stages[index], self.state
        if is_off(stage):
            return before
        partial = PartialCandidates.of(before)
        if isinstance(memories[index], Unknown) or not self._has_inputs(stage):
            return partial.doubting(cuts=not built_in(stage) or stage.name not in NEVER_CUT)
        if stage.name == "penalties" and self._lacks_zero(index):
            return _repeat_penalised(partial, stage, history)
        if isinstance(before, Candidates):
            return super()._run(index, before)
        return partial.after(stage, history, memories[index])

    def _remember(self, index: int, token: int) -> Any:
        stage, memory = self.stages[index], self.state.memories[index]
        if is_off(stage):
            return memory
        exact = all(isinstance(part, Candidates) for part in self.path[index : index + 2])
        if isinstance(stage, Constraint) or (exact and not isinstance(memory, Unknown)):
            return super()._remember(index, token)
        return Unknown()

    def _lacks_zero(self, index: int) -> bool:
        """A repeat penalty scales logits, so it depends on the constant that logprobs lack."""
        normalised = any(stage.name == "log_softmax" for stage in self.stages[:index])
        repeat = self.stages[index].arguments.get("repeat_penalty", 1)
        return self._served and not normalised and repeat > 0 and repeat != 1

    def _has_inputs(self, stage: Stage) -> bool:
        """Whether all else that the stage reads is known. A server leaves out much of it."""
        history, values = self.state.history, stage.arguments
        if not self._served:
            return True
        if not built_in(stage) or isinstance(stage, Constraint) or values.get("mirostat") == 1:
            return False
        if not isinstance(vocabulary := history.vocabulary, SeenVocabulary):
            return True  # The caller gave the history.
        if stage.name == "logit_bias":
            return vocabulary.has_ids and all(isinstance(key, int) for key in values["logit_bias"])
        if stage.name not in PER_TOKEN:
            return True
        size = values.get("repeat_last_n", values.get("dry_penalty_last_n", -1))
        if window_is_off(size, values):
            return True
        window = history.tokens[-size:] if size > 0 else history.tokens
        if window.max(initial=0) >= vocabulary.FIRST_SPARE:  # Tokens that the server skipped.
            return False
        if stage.name == "dry" and not all(vocabulary.pieces[token] for token in window.tolist()):
            return False
        no_prompt = values.get("counts") == "generated" and values["repeat_penalty"] == 1
        return bool(history.prompt_length) or no_prompt or 0 < size <= len(history)


def _candidates(evidence: Evidence, stages: Sequence[Stage], history: History) -> Any:
    """The evidence, with an entry at the ceiling for each token that a stage may single out."""
    size, ids = evidence.vocab_size, evidence.ids
    if evidence.log_rest == -math.inf and size is not None:
        row = np.full(size, -np.inf)
        row[ids] = evidence.logits
        return Candidates.of(row)
    running = [stage for stage in stages if not is_off(stage)]
    biased = [key for stage in running for key in stage.arguments.get("logit_bias", ())]
    if size and (biased or any(isinstance(stage, Constraint) for stage in running)):
        named = np.arange(size)
    elif any(stage.name in PER_TOKEN for stage in running):
        by_id = [key for key in biased if isinstance(key, int)]
        named = np.union1d(ids, np.concatenate([history.tokens, np.array(by_id, np.int64)]))
    else:
        named = ids
    # A server's vocabulary is known only to be larger than every id that has come up.
    seen = max(len(history.vocabulary or ()), int(named.max(initial=0)) + 1)
    wanted = [stage.arguments.get("top_k", 0) + 1 for stage in running]
    stand_in = width = size or max([seen, *wanted])
    margin = _MARGIN if size or any(s.arguments.get("ties") for s in running) else -_MARGIN
    entries = named if len(named) == size else np.append(named, stand_in)
    logits, known = np.full(len(entries), evidence.ceiling + margin), np.zeros(len(entries), bool)
    at = entries.searchsorted(ids)
    logits[at], known[at] = evidence.logits, True
    upper, known = Candidates.among(entries, logits, width), known[logits > -np.inf]
    rest = evidence.log_rest, evidence.log_rest
    listed, others = int(known.sum()), evidence.others
    count = (listed + 1, math.inf) if others is None else (listed + others, listed + others)
    return PartialCandidates(upper, known, named, stand_in, rest, count, rounding=evidence.rounding)


def _repeat_penalised(before: PartialCandidates, stage: Stage, history: History) -> Any:
    """Logprobs after a repeat penalty, which moves tokens in its window by unknown amounts."""
    marker = stage.variant(
        repeat_penalty=1, presence_penalty=1, frequency_penalty=0, counts="window"
    )
    seen = marker.run(before.upper, history).logits != before.upper.logits
    if not seen.any():
        return before.upper if before.known.all() else before
    if stage.arguments["repeat_penalty"] < 1:  # It raises them, without limit.
        return before.doubting(cuts=False)
    return before.doubting(seen, cuts=False).after(stage.variant(repeat_penalty=1), history, None)
