"""What a run leaves at each step."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

from workbench.sampling.draw import Draw
from workbench.sampling.partial.evidence import Evidence
from workbench.sampling.sampler import Sampler
from workbench.sampling.stages.catalogue import built_in
from workbench.traces.storage.logit_storage import StoredLogits
from workbench.traces.summary import Level, Odds, Summary, funnel_of, odds_of, summary_of


class Mixed(NamedTuple):
    """A token's probability under the "model", under each other context, and in the "mix"."""

    id: int
    text: str
    probs: dict[str, float]


class TakenBack(NamedTuple):
    """Tokens that were written from `step` on, and withdrawn because they spelled `phrase`."""

    step: int
    tokens: list[int]
    text: str
    phrase: str


@dataclass(slots=True)
class Record:
    """One step as it happened. Branches share it. It has `logits`, `evidence`, or neither."""

    token: int
    origin: str
    seconds: float
    sampler: Sampler
    seed: int
    drawn: int  # What the sampler drew, which a forced or given token replaced.
    survivors: int | None
    logits: StoredLogits | None = None
    evidence: Evidence | None = None
    sampler_known: bool = True  # False if a server did not say how it sampled.
    checksum: int | None = None  # Of what users' stages returned.
    mixed: tuple[Mixed, ...] = ()
    taken_back: tuple[TakenBack, ...] = ()
    # Worked out when first needed.
    surprise: float | None = None
    odds: Odds | None = None
    summary: Summary | None = None
    funnel: tuple[Level, ...] | None = None

    @property
    def served(self) -> bool:
        """Whether a server made the draw, with noise of its own."""
        return self.evidence is not None and self.evidence.vocab_size is None

    def describe(self, draw: Draw) -> None:
        """Fill in from the step's draw all that is missing."""
        self.odds = self.odds or odds_of(draw, self.token)
        self.summary = self.summary or summary_of(draw, self.token)
        if self.funnel is None:
            self.funnel = funnel_of(draw)


def checksum_of(draw: Draw) -> int | None:
    """A checksum of all that users' own stages returned; None if there are none."""
    crc = None
    for stage, after in zip(draw.stages, draw.path[1:], strict=True):
        if not built_in(stage):
            crc = zlib.crc32(after.logits.data, zlib.crc32(after.ids.data, crc or 0))
    return crc
