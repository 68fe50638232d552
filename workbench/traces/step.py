"""One token of a trace, and why it was chosen."""

from typing import Generic

import numpy as np

from workbench.display import Shown
from workbench.errors import WorkbenchError
from workbench.sampling.draw import Draw
from workbench.sampling.explanation import Explanation
from workbench.sampling.partial.candidates import count_of
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.sampler import Sampler
from workbench.sampling.stage import Candidates, History, stage
from workbench.traces.records import Record
from workbench.traces.summary import (
    Alternative,
    Level,
    Odds,
    Summary,
    odds_of,
    prob_of,
    summary_of,
    surprise_of,
)
from workbench.traces.trace_data import TraceT


@stage(name="unknown settings")
def _unknown_settings(candidates: Candidates, history: History) -> Candidates:
    """Stands for whatever a server did. Like any user's stage, it leaves nothing certain."""
    raise WorkbenchError("The server did not say how it sampled.")


_UNKNOWN_SAMPLER = Sampler.chain(_unknown_settings)


class Step(Shown, Generic[TraceT]):
    """One token. Entropy, surprise and distortion are in nats.

    `origin` is "sampled", "drafted" (sampled, and guessed by a draft), "forced" (the first token
    of a branch) or "given" (scored text). `drawn` is what `sampler` drew in any case.
    `served` says that a server made the draw, and `sampler_known` that its settings are known.
    If a mix or a ban changed the logits, all numbers are of those, and `mixed` has the model's own.
    A number that partial evidence does not settle is a `wb.Unknown`.
    """

    def __init__(self, trace: TraceT, index: int) -> None:
        self.trace = trace
        self.index = index
        self._record: Record = trace.records[index]
        self.token = self._record.token
        self.drawn = self._record.drawn
        self.origin = self._record.origin
        self.sampler = self._record.sampler
        self.seconds = self._record.seconds
        self.served = self._record.served
        self.sampler_known = self._record.sampler_known
        self.mixed = self._record.mixed
        self.taken_back = self._record.taken_back

    @property
    def text(self) -> str:
        """The token's own text; a part of a character shows as escapes."""
        return self.trace.label(self.token)

    @property
    def segment(self) -> str | None:
        """One of "text", "thinking", "tool_call", "stop" and "eos"; None until the run ends."""
        transcript = self.trace.transcript
        return transcript.segments[self.index] if transcript else None

    @property
    def logits(self) -> np.ndarray:
        """The logits that the sampler saw, read-only."""
        return self.trace.stored_logits(self.index)

    @property
    def evidence(self) -> Evidence | None:
        """The leading tokens and the mass of the rest, if the step has no whole row of logits."""
        return self._record.evidence

    @property
    def recorded(self) -> bool:
        """Whether it has logits or `evidence`. Rank, entropy and the funnel need one."""
        return self._record.logits is not None or self.evidence is not None

    @property
    def survivors(self) -> int:
        """How many tokens the last stage left."""
        if self._record.survivors is None:
            self._record.survivors = count_of(self._draw().path[-1])
        return self._record.survivors

    @property
    def explainable(self) -> bool:
        """Whether `explanation` has the logits and the code that it needs."""
        return self.recorded and self.sampler.runnable

    @property
    def explanation(self) -> Explanation:
        """The full account, from running the sampler again and checking it against the record."""
        return self._draw().explain()

    @property
    def surprise(self) -> float:
        """−ln of `raw_prob`."""
        record = self._record
        if record.surprise is None:
            if record.odds:
                record.surprise = record.odds.surprise
            elif record.evidence:
                record.surprise = record.evidence.surprise(self.token)
            else:  # No need to run the sampler.
                record.surprise = surprise_of(Candidates.of(self.logits), self.token)
        return record.surprise

    @property
    def raw_prob(self) -> float:
        """The token's probability under the model, before any stage."""
        return prob_of(self.surprise)

    @property
    def final_prob(self) -> float:
        """The token's probability under the sampler, averaged over XTC's coin."""
        return self._odds.final_prob

    @property
    def distortion(self) -> float:
        """KL(final ‖ raw): how far the sampler moved the distribution."""
        return self._odds.distortion

    @property
    def rank(self) -> int:
        """One more than the number of tokens that the model found likelier."""
        return self._summary.rank

    @property
    def entropy(self) -> float:
        """The entropy of the model's distribution."""
        return self._summary.entropy

    @property
    def final_entropy(self) -> float:
        """The entropy of the distribution that was drawn from."""
        return self._summary.final_entropy

    @property
    def forced_by(self) -> str | None:
        """The grammar or thinking budget that left no choice about this token's text."""
        return self._summary.forced_by

    @property
    def alternatives(self) -> tuple[Alternative, ...]:
        """This token and the leaders before and after the sampler, likeliest first."""
        return self._summary.alternatives

    @property
    def funnel(self) -> tuple[Level, ...]:
        """What each stage did. Unlike `explanation`, it needs no user's code."""
        if self._record.funnel is None:
            self._record.describe(self._draw())
        assert self._record.funnel is not None
        return self._record.funnel

    @property
    def _summary(self) -> Summary:
        record = self._record
        if record.summary is None:
            draw = self._draw()
            record.odds = record.odds or odds_of(draw, self.token)
            record.summary = summary_of(draw, self.token)
            record.survivors = record.survivors or count_of(draw.path[-1])
        return record.summary

    @property
    def _odds(self) -> Odds:
        if self._record.odds is None:
            self._record.odds = odds_of(self._draw(), self.token)
        return self._record.odds

    def _draw(self) -> Draw:
        if self.sampler_known or self.evidence is None:
            return self.trace.player(self.sampler).draw(self.index)
        state = _UNKNOWN_SAMPLER.start(vocabulary=self.trace.vocabulary)
        draw = _UNKNOWN_SAMPLER.step(self.evidence, state, 0)
        draw.token = self.drawn
        return draw

    def __repr__(self) -> str:
        return (
            f"<Step {self.index}: {self.text!r}, p = {self.raw_prob:.3g} raw and "
            f"{self.final_prob:.3g} final, {self.survivors:,} left>"
        )
