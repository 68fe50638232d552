"""A step's logits as a function of several contexts, which all read the generated tokens."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.sampling.candidates import Candidates, as_numbers
from workbench.sampling.setting import Setting
from workbench.traces.records import Mixed

PLAUSIBILITY = 0.1  # α of contrastive decoding (Li et al. 2023).
_LEADERS = 5  # Of each context, in a step's table.


class Source(NamedTuple):
    """A further context. None stands for the run's own model, or its own prompt."""

    model: Model | None
    prompt: Any


@dataclass(frozen=True, eq=False)
class Mix:
    """What `wb.mix` makes of a function."""

    name: str
    function: Callable[..., Any]
    sources: Mapping[str, Source]
    plausibility: float = 0.0

    def __repr__(self) -> str:
        return f"<Mix {self.name} of the model and {', '.join(self.sources)}>"

    def logits(self, rows: Sequence[Candidates], allowed: Callable[[], Candidates]) -> np.ndarray:
        """The mix of the main row and each source's. `allowed` gives the main row's legal part."""
        main, *others = map(log_softmax, rows)
        with np.errstate(invalid="ignore"):
            result = self.function(main, **dict(zip(self.sources, others, strict=True)))
        mixed = as_numbers(f"The result of the mix {self.name!r}", result)
        if len(mixed) != len(main) or mixed.dtype.kind != "f":
            raise WorkbenchError(
                f"The mix {self.name!r} returned {len(mixed):,} values of type {mixed.dtype}. "
                f"Return a logit for each of the {len(main):,} tokens."
            )
        floor = -math.inf
        if self.plausibility:  # Measured from a token that the grammar allows, so one is left.
            floor = allowed().normalizer[0] + math.log(self.plausibility) - sum(rows[0].normalizer)
        possible = main >= floor if self.plausibility else main > floor
        return np.where(possible, mixed.astype(np.float32, copy=False), np.float32(-np.inf))


def mix(
    *unnamed: Any, plausibility: float = 0.0, **sources: Any
) -> Callable[[Callable[..., Any]], Mix]:
    """Make the `mix=` option of `function(main, **sources)`, which returns a row of logits.

    Each source is a prompt for the same model, a model for the same prompt, or (model, prompt).
    The function gets each one's log-probabilities by name. Only tokens that the main model finds
    at least `plausibility` times as likely as its favourite can be drawn.
    """
    if unnamed or not sources or sources.keys() & {"model", "mix"}:
        raise WorkbenchError(
            "Name each further context, by any word but model and mix: @wb.mix(plain='A story')."
        )
    named = {name: _source(given) for name, given in sources.items()}
    share = Setting(0.0, low=0, high=1, name="plausibility").check(plausibility)

    def build(function: Callable[..., Any]) -> Mix:
        name = getattr(function, "__name__", type(function).__name__)
        try:
            inspect.signature(function).bind(None, **named)
        except TypeError as error:
            raise WorkbenchError(
                f"The mix {name!r} must take (main, {', '.join(named)}): {error}."
            ) from None
        return Mix(name, function, named, share)

    return build


def guidance(negative_prompt: Any, scale: float) -> Mix:
    """Classifier-free guidance, as in transformers."""
    return Mix("guidance", partial(_guided, scale), {"negative": Source(None, negative_prompt)})


def contrastive(amateur: Model, contrast: float) -> Mix:
    """Contrastive decoding, in the form of O'Brien and Lewis 2023."""
    sources = {"amateur": Source(amateur, None)}
    return Mix("contrast", partial(_contrasted, contrast), sources, PLAUSIBILITY)


def log_softmax(row: Candidates) -> np.ndarray:
    """The log-probabilities of a model's row over the whole vocabulary, in float32."""
    if len(row) < row.vocab_size:
        return row.spread(row.logprobs, -np.inf).astype(np.float32)
    top, log_total = row.normalizer
    return row.scores - top - log_total


def mixed_table(
    rows: Mapping[str, Candidates], written: int, label: Callable[[int], str]
) -> tuple[Mixed, ...]:
    """The written token and each row's leaders, likeliest first under the model."""
    leaders = (row.ranked(_LEADERS).tolist() for row in rows.values())
    ids = sorted({written}.union(*leaders))
    probs = zip(*(row.probs_of(ids).tolist() for row in rows.values()), strict=True)
    table = (
        Mixed(token, label(token), dict(zip(rows, each, strict=True)))
        for token, each in zip(ids, probs, strict=True)
    )
    return tuple(sorted(table, key=lambda token: -token.probs["model"]))


def _source(given: Any) -> Source:
    if isinstance(given, Model):
        return Source(given, None)
    if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], Model):
        return Source(*given)
    return Source(None, given)


def _guided(scale: float, main: np.ndarray, negative: np.ndarray) -> np.ndarray:
    return scale * (main - negative) + negative


def _contrasted(contrast: float, main: np.ndarray, amateur: np.ndarray) -> np.ndarray:
    return (1 + contrast) * main - contrast * amateur
