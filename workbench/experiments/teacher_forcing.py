"""Reading one given text in several contexts, and measuring each prediction against the first's."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.caching.stepping import CHUNK
from workbench.errors import WorkbenchError
from workbench.models.model import Model
from workbench.models.text.prompts import PromptLike
from workbench.sampling.sampler import Sampler
from workbench.traces.distance import total_variation
from workbench.traces.trace import Trace

MEASURES = ["kl", "flip", "sampler_change", "surprise", "reference_surprise"]
_BLOCK_LOGITS = 2**24  # That one context gives at once, whatever the text's length: 67 MB.


def tokens_of(model: Model, text: PromptLike | Trace, chat: bool | None) -> list[int]:
    """The ids of a text to read. A string is plain unless `chat`; a trace includes its prompt."""
    if isinstance(text, Trace):
        if text.vocabulary and model.vocabulary and text.vocabulary != model.vocabulary:
            raise WorkbenchError(
                f"This trace's tokens are not those of {model.name}. Pass its text instead."
            )
        text = text.prompt_tokens + text.tokens
    tokens = model.encode(text, chat=bool(chat) if isinstance(text, str) else chat).tokens
    if len(tokens) < 2:
        raise WorkbenchError(
            f"The text {text!r:.60} is a single token, which nothing predicts. Give more."
        )
    return tokens


def sampler_or_default(model: Model, sampler: Sampler | None) -> Sampler:
    """`sampler`, or the model's own defaults."""
    if not isinstance(sampler, Sampler | None):
        raise WorkbenchError(f"sampler must be a wb.Sampler, not {sampler!r:.60}.")
    return Sampler.for_model(model) if sampler is None else sampler


def block_size(model: Model) -> int:
    """How many positions' logits to read at once."""
    return min(CHUNK, max(_BLOCK_LOGITS // model.vocab_size, 1))


class Meter:
    """Measures the predictions over one text, given their logits block by block, in order."""

    def __init__(self, model: Model, text: object, tokens: list[int], sampler: Sampler) -> None:
        self._tokens, self._sampler, self._done = tokens, sampler, 0
        self._state = sampler.start(tokens[:1], vocabulary=model.vocabulary)
        # A trace's sampler began after its prompt, which some penalties leave out.
        prompt = text.prompt_tokens if isinstance(text, Trace) else tokens[:1]
        self._starts = {len(prompt): sampler.start(prompt, vocabulary=model.vocabulary)}
        # Such a chain leaves the softmax as it is, whose distance comes with the KL.
        self._idle = sampler.stages in ((), Sampler(temperature=1.0).stages)

    def measure(self, reference: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
        """[others, tokens, `MEASURES`] of the next block. Logits are [tokens, vocabulary]."""
        sampler, first_state = self._sampler, self._state
        positions = range(self._done + 1, self._done + 1 + len(reference))  # Those predicted.
        self._done += len(reference)
        found = []
        for other in others:
            self._state, rows = first_state, np.empty((len(reference), len(MEASURES)))
            for a, b, position, row in zip(reference, other, positions, rows, strict=True):
                token = self._tokens[position] if position < len(self._tokens) else None
                row[:] = _compared(a, b, token)
                if not self._idle:
                    state = self._starts.get(position, self._state)
                    draw = sampler.step(a, state, 0)
                    row[2] = total_variation(draw, sampler.step(b, state, 0))
                    self._state = draw.accept(token)
            found.append(rows)
        return np.array(found)


def steps_frame(measures: np.ndarray, positions: Any, labels: Sequence[str]) -> pd.DataFrame:
    """A row for each prediction."""
    columns = dict(zip(MEASURES, measures.T, strict=True))
    columns["flip"] = columns["flip"] > 0
    return pd.DataFrame({"position": positions, "token": labels} | columns)


def summary_of(steps: pd.DataFrame) -> dict[str, float]:
    """The headline figures of a `steps_frame`."""
    kl = steps["kl"].to_numpy()
    with np.errstate(over="ignore"):
        return {
            "kl_mean": kl.mean(),
            "kl_p99": np.quantile(kl, 0.99) if np.isfinite(kl).all() else kl.max(),
            "flips": steps["flip"].mean(),
            "sampler_change": steps["sampler_change"].to_numpy().mean(),
            "perplexity": np.exp(steps["surprise"].mean()),
        }


def _compared(first: np.ndarray, second: np.ndarray, token: int | None) -> tuple[float, ...]:
    from workbench.experiments.divergence import divergence  # Late, because it loads Numba.

    tops = first.argmax(), second.argmax()  # Or the first NaN.
    if not np.isfinite([first[tops[0]], second[tops[1]]]).all():
        raise WorkbenchError("The logits are NaN or infinite, so nothing can be measured.")
    a, b = first - first[tops[0]], second - second[tops[1]]
    kl, moved, log_a, log_b = divergence(a, b, np.exp(a), np.exp(b))
    surprises = (np.nan, np.nan) if token is None else (log_b - b[token], log_a - a[token])
    return kl, tops[0] != tops[1], moved, *surprises
