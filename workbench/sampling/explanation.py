"""Why this token: what each stage did, read from the arrays that ran."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.display import Shown
from workbench.errors import WorkbenchError, one_of, whole_number
from workbench.sampling.partial.candidates import PartialCandidates, count_of, keeps_all, rank_of
from workbench.sampling.partial.unknown import between, bounds
from workbench.sampling.stage import Candidates, Stage
from workbench.sampling.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pandas as pd

LEADING = 5


class Token(NamedTuple):
    """A token at one point of the chain."""

    id: int
    text: str
    prob: float
    logit: float


class Move(NamedTuple):
    """What one stage did to one token. A removed token ends at logit −inf and probability 0."""

    stage: str
    logit_before: float
    logit_after: float
    prob_before: float
    prob_after: float


def _label(vocabulary: Vocabulary | None, token: int) -> str:
    return vocabulary.label(token) if vocabulary and token < len(vocabulary) else f"#{token}"


def _leading(candidates: Candidates, vocabulary: Vocabulary | None) -> list[Token]:
    ids = candidates.ranked(LEADING)
    rows = ids.tolist(), candidates.probs_of(ids).tolist(), candidates.logits_of(ids).tolist()
    return [Token(i, _label(vocabulary, i), p, z) for i, p, z in zip(*rows, strict=True)]


@dataclass(frozen=True)
class Fate:
    """One token's way through the chain. `removed_by` is "logits" if it came in at −inf.

    Where partial evidence leaves several stages in question, it is "top_p or min_p" and the like.
    """

    token: int
    text: str
    raw_prob: float
    raw_rank: int | None
    final_prob: float
    removed_by: str | None
    moves: tuple[Move, ...]  # Up to the stage that removed it.

    def __str__(self) -> str:
        if self.raw_rank is None:
            return f"{self.text!r} came in with a logit of -inf."
        parts = [f"{self.text!r} started at rank {self.raw_rank:,} with p = {self.raw_prob:.3g}"]
        parts += [
            f"{move.stage} moved its logit by {move.logit_after - move.logit_before:+.3g}"
            f" (p = {move.prob_after:.3g})"
            for move in self.moves
            if np.isfinite(move.logit_after) and move.logit_after != move.logit_before
        ]
        end = f"{self.removed_by} removed it" if self.removed_by else None
        if not end and bounds(self.final_prob) == (0, 1):
            end = "what became of it is unknown"
        return "; ".join([*parts, end or f"it ended with p = {self.final_prob:.3g}"]) + "."


@dataclass(frozen=True, eq=False)
class StageReport:
    """What one stage did. Probabilities are over the candidates at that point; entropy in nats."""

    stage: Stage
    before: Candidates
    after: Candidates
    note: str  # Why the stage did less than its settings suggest, or its state; often empty.
    vocabulary: Vocabulary | None

    @property
    def name(self) -> str:
        return self.stage.name

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.stage.given)

    @property
    def survivors(self) -> int:
        return count_of(self.after)

    @property
    def removed(self) -> int:
        if keeps_all(self.before, self.after):
            return 0
        fewest, most = bounds(count_of(self.before))
        least_left, most_left = bounds(self.survivors)
        return between(max(fewest - most_left, 0), most - least_left)

    @cached_property
    def mass_removed(self) -> float:
        """The probability, on entering the stage, of the tokens that it removed."""
        if keeps_all(self.before, self.after):
            return 0.0
        if not isinstance(self.before, Candidates) or not isinstance(self.after, Candidates):
            return PartialCandidates.of(self.before).mass_removed(self.after)
        return self.before.mass_outside(self.after.ids)

    @property
    def entropy_before(self) -> float:
        return self.before.entropy

    @property
    def entropy_after(self) -> float:
        return self.after.entropy

    @property
    def leading_before(self) -> list[Token]:
        return _leading(self.before, self.vocabulary)

    @property
    def leading_after(self) -> list[Token]:
        return _leading(self.after, self.vocabulary)


class Explanation(Shown):
    """A step's account: `stages` in order (also by index or name), and any token's `fate`."""

    def __init__(
        self,
        token: int,
        stages: Sequence[Stage],
        path: Sequence[Candidates],
        notes: Sequence[str],
        vocabulary: Vocabulary | None,
    ) -> None:
        self.token = token  # None if partial evidence does not settle the draw.
        self.raw, self.final, self.vocabulary = path[0], path[-1], vocabulary
        self.stages = tuple(
            StageReport(stage, before, after, note, vocabulary)
            for stage, (before, after), note in zip(stages, pairwise(path), notes, strict=True)
        )

    def __len__(self) -> int:
        return len(self.stages)

    def __iter__(self) -> Iterator[StageReport]:
        return iter(self.stages)

    def __getitem__(self, key: int | str) -> StageReport:
        if isinstance(key, str):
            names = [report.name for report in self.stages]
            key = names.index(one_of("stage", key, names))
        return self.stages[key]

    @property
    def logits(self) -> np.ndarray:
        """The logits after the last stage, over the whole vocabulary; −inf where removed."""
        return np.asarray(self.final.logits_of(np.arange(self.raw.vocab_size)), float)

    @property
    def probs(self) -> np.ndarray:
        """The distribution that the token was drawn from, over the whole vocabulary."""
        return np.asarray(self.final.probs_of(np.arange(self.raw.vocab_size)), float)

    @property
    def caveat(self) -> str | None:
        """What to keep in mind if the row is not whole."""
        raw = self.raw
        if isinstance(raw, PartialCandidates):
            return "Only the leading tokens are known. What they do not settle is given as bounds."
        if raw.masked and (mass := np.exp(sum(raw.normalizer))) < 0.999:
            return (
                f"Tokens at -inf ({raw.masked:,}) count as impossible. If the others are a "
                f"server's logprobs, they hold only {mass:.1%} of the mass and were scaled up: "
                "pass them as wb.Evidence.of_logprobs, or use wb.load_trace."
            )
        return None

    def label(self, token: int | None) -> str:
        """A token's text, or its id where there is no vocabulary."""
        return "unknown" if token is None else _label(self.vocabulary, token)

    def fates(self, count: int = 10) -> list[Fate]:
        """The fates of the leaders before and after the chain and of the drawn token, by rank."""
        ids = {*self.raw.ranked(count).tolist(), *self.final.ranked(count).tolist(), self.token}
        fates = self.fates_of(sorted(ids - {None}))
        return sorted(fates, key=lambda fate: bounds(fate.raw_rank or 0))

    def fate(self, token: int | str) -> Fate:
        """Which stage removed a token, given by id or exact text, or how far each moved it."""
        if isinstance(token, str):
            token = self._find(token)
        return self.fates_of([whole_number("token", token, 0, self.raw.vocab_size - 1)])[0]

    def fates_of(self, ids: list[int]) -> list[Fate]:
        """The fates of several tokens, for about the cost of one."""
        path = [self.raw, *(report.after for report in self.stages)]
        logits = zip(*(candidates.logits_of(ids).tolist() for candidates in path), strict=True)
        probs = zip(*(candidates.probs_of(ids).tolist() for candidates in path), strict=True)
        fates = []
        for token, z, p in zip(ids, logits, probs, strict=True):
            moves = tuple(
                Move(report.name, z[i], z[i + 1], p[i], p[i + 1])
                for i, report in enumerate(self.stages)
                if z[i] != -np.inf
            )
            removed_by = None if z[-1] != -np.inf else moves[-1].stage if moves else "logits"
            if removed_by and moves and np.isnan(z[len(moves) - 1]):  # It may have gone earlier.
                removed_by = " or ".join(
                    report.name
                    for report, logit in zip(self.stages, z[1 : len(moves) + 1], strict=False)
                    if not np.isfinite(logit) and not keeps_all(report.before, report.after)
                )
            rank = rank_of(self.raw, token) if z[0] != -np.inf else None
            fates.append(Fate(token, self.label(token), p[0], rank, p[-1], removed_by, moves))
        return fates

    def to_frame(self) -> "pd.DataFrame":
        """A row per stage."""
        import pandas as pd

        columns = ["settings", "survivors", "removed", "mass_removed", "entropy_before"]
        columns += ["entropy_after", "leading_before", "leading_after", "note"]
        rows = [[report.name, *(getattr(report, c) for c in columns)] for report in self.stages]
        return pd.DataFrame(rows, columns=["stage", *columns])

    def __repr__(self) -> str:
        rows = [("stage", "survivors", "mass removed", "entropy", "")]
        rows.append(("logits", f"{count_of(self.raw):,}", "", f"{self.raw.entropy:.3f}", ""))
        rows += [
            (r.name, f"{r.survivors:,}", f"{r.mass_removed:.4f}", f"{r.entropy_after:.3f}", r.note)
            for r in self.stages
        ]
        lines = ["{:<16}{:>10} {:>13} {:>8} {}".format(*row).rstrip() for row in rows]
        lines.append(
            "the draw is unknown" if self.token is None else f"drew {self.label(self.token)!r}"
        )
        return "\n".join([*lines, *filter(None, [self.caveat])])

    def _find(self, text: str) -> int:
        if self.vocabulary is None:
            raise WorkbenchError(f"Finding {text!r} needs vocabulary=. Or give the token's id.")
        found = self.vocabulary.find(text)
        if found and self.vocabulary.label(found[0]) == text:
            return found[0]
        close = ", ".join(repr(self.label(token)) for token in found[:5])
        hint = f"These contain it: {close}." if close else "Try its first few characters."
        raise WorkbenchError(f"No single token is {text!r}. {hint}")
