"""Two models on the same texts: how far their predictions differ, and in which layer it begins."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.caching.context import Context
from workbench.caching.stepping import Feed, TokenCache, extend_together
from workbench.display import Shown, show
from workbench.errors import WorkbenchError
from workbench.experiments import teacher_forcing
from workbench.experiments.analysis.statistics import UNBOUNDED, estimate, pseudo_values
from workbench.experiments.arguments import several_texts
from workbench.generation.request import token_difference
from workbench.models.model import Model, check_model
from workbench.models.tapped_pass import as_numpy
from workbench.models.taps import hidden_shape, tap
from workbench.models.text.prompts import PromptLike
from workbench.progress import progress_bar
from workbench.sampling.sampler import Sampler
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison(Shown):
    """The second model against the first.

    steps: a row for each prediction, of the `token` at `position` in `text`. `kl` is
    KL(first ‖ second) in nats, and `flip` says that the top token changed. `surprise` is the
    second model's, and `reference_surprise` the first's.
    layers: a row for each layer. `error` is |second - first| / |first| of its hidden state,
    averaged over tokens, and `growth` is what the layer adds to it.
    """

    names: tuple[str, str]
    sampler: Sampler
    steps: pd.DataFrame
    layers: pd.DataFrame
    openings: list[str]  # Each text's first token, which nothing predicts.
    tolerance: float  # The largest error that rounding explains.
    no_layers: str | None  # Why `layers` is empty.

    @property
    def begins_at(self) -> int | None:
        """The first layer whose error is more than rounding, if there is one."""
        errors = self.layers["error"].to_numpy()
        # Models that agree to the bit in one layer round alike, so any later error is real.
        exact = len(errors) and errors[0] == 0
        beyond = np.flatnonzero(~(errors <= (0 if exact else self.tolerance)))
        return int(beyond[0]) if len(beyond) else None

    @property
    def worst_layer(self) -> int | None:
        """The layer that adds the most error, if any has more than rounding."""
        return None if self.begins_at is None else int(self.layers["growth"].argmax())

    @property
    def verdict(self) -> str:
        """Where the models part, in a sentence."""
        if self.no_layers:
            return f"Layers are not compared. {self.no_layers}"
        if (layer := self.begins_at) is not None:
            worst = self.worst_layer
            rest = "" if worst == layer else f", and layer {worst} adds the most"
            place = f"layer {layer}" if layer else "layer 0 or the embeddings"
            return f"The difference begins in {place}{rest}."
        exact = not self.layers["error"].any()
        if self.steps["kl"].mean() > (0 if exact else self.tolerance):
            return "The layers agree, so the difference is in the final norm or the head."
        if exact:
            return "The models agree exactly."
        return f"The models agree within rounding, which allows {100 * self.tolerance:.2g}% error."

    @cached_property
    def texts(self) -> pd.DataFrame:
        """A row for each text, with the columns of `to_frame`."""
        return pd.DataFrame(
            {"text": text} | _figures(steps) for text, steps in self.steps.groupby("text")
        )

    def to_frame(self) -> pd.DataFrame:
        """One row of figures over all predictions, in the columns of `cache_fidelity`."""
        return pd.DataFrame([{"model": self.names[1]} | _figures(self.steps)])

    def summary(self, confidence: float = 0.95) -> pd.DataFrame:
        """Each figure with its interval over texts. One text gives no interval."""
        steps = self.steps.eval("excess = surprise - reference_surprise", engine="python")
        sums, counts = steps.groupby("text").sum(numeric_only=True), steps.groupby("text").size()
        rows = {}
        for name, (column, bounds) in _MEANS.items():
            parts = np.column_stack([sums[column], counts]).astype(float)
            with np.errstate(invalid="ignore", over="ignore"):  # KL and surprise may be infinite.
                values = pseudo_values(parts, lambda part: part[..., 0] / part[..., 1])
                found = estimate(values, confidence, UNBOUNDED)
                ends = np.clip([steps[column].mean(), found.low, found.high], *bounds)
                rows[name] = [*(np.exp(ends) if "perplexity" in name else ends), found.rough]
        frame = pd.DataFrame.from_dict(rows, "index", columns=["value", "low", "high", "rough"])
        return frame.rename_axis("measure")

    def plot(self) -> "Figure":
        """The error by layer, and how KL is spread over the predictions."""
        return show(self, "plot")

    def __repr__(self) -> str:
        return show(self, "text")


_MEANS = {
    "kl_mean": ("kl", (0, np.inf)),
    "flips": ("flip", (0, 1)),
    "sampler_change": ("sampler_change", (0, 1)),
    "reference_perplexity": ("reference_surprise", (0, np.inf)),
    "perplexity": ("surprise", (0, np.inf)),
    "perplexity_ratio": ("excess", UNBOUNDED),
}


def compare_models(
    first: Model,
    second: Model,
    texts: PromptLike | Trace | Iterable[PromptLike | Trace],
    sampler: Sampler | None = None,
    *,
    chat: bool | None = None,
) -> ModelComparison:
    """Read `texts` with both models, and compare every prediction and every hidden state.

    A text is a string, which is plain unless `chat=True`, messages, token ids or a trace. Without
    a `sampler`, the first model's own defaults are used.
    """
    _check_pair(first, second)
    sampler = teacher_forcing.sampler_or_default(first, sampler)
    listed = several_texts("texts", texts)
    ids = [teacher_forcing.tokens_of(first, text, chat) for text in listed]
    for tokens in ids:
        second.encode(tokens)  # Its position limit may be lower.
    no_layers = _why_no_layers(first, second)
    errors = np.zeros(0 if no_layers else hidden_shape(first)[0])
    size, total = teacher_forcing.block_size(first), sum(len(tokens) - 1 for tokens in ids)
    found: list[list[np.ndarray]] = [[] for _ in ids]
    with progress_bar(total=total, desc="Comparing", unit="token", delay=2, leave=False) as bar:
        for group in _groups(ids, size):
            meters = [teacher_forcing.Meter(first, listed[n], ids[n], sampler) for n in group]
            sides = [[Context(m, checkpoint_bytes=0) for _ in group] for m in (first, second)]
            for start in range(0, len(ids[group[0]]) - 1, size):
                blocks = [ids[number][:-1][start : start + size] for number in group]
                ours, theirs = (_read(side, blocks, hidden=not no_layers) for side in sides)
                errors += list(map(_summed_error, ours.hidden, theirs.hidden))
                for row, (number, meter) in enumerate(zip(group, meters, strict=True)):
                    found[number].extend(meter.measure(ours.logits[row], [theirs.logits[row]]))
                del ours, theirs  # Before the next block's logits are made.
                bar.update(sum(map(len, blocks)))
    label = first.vocabulary.label if first.vocabulary else "<{}>".format
    steps = teacher_forcing.steps_frame(
        np.concatenate([block for text in found for block in text]),
        np.concatenate([np.arange(1, len(tokens)) for tokens in ids]),
        [label(token) for tokens in ids for token in tokens[1:]],
    )
    steps.insert(0, "text", np.repeat(range(len(ids)), [len(tokens) - 1 for tokens in ids]))
    by_layer = errors / total
    layers = {"layer": range(len(by_layer)), "error": by_layer}
    return ModelComparison(
        names=(first.name, second.name),
        sampler=sampler,
        steps=steps,
        layers=pd.DataFrame(layers | {"growth": np.diff(by_layer, prepend=0)}),
        openings=[label(tokens[0]) for tokens in ids],
        tolerance=_tolerance(first, second),
        no_layers=no_layers,
    )


class _Outputs(NamedTuple):
    logits: list[np.ndarray]  # By text: [tokens, vocabulary].
    hidden: list[np.ndarray]  # By layer: [the tokens of all texts, width].


def _groups(texts: list[list[int]], size: int) -> Iterator[list[int]]:
    """The texts' numbers, longest first. Those that fit in `size` positions share their passes."""
    waiting = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
    while waiting:
        rows = max(size // len(texts[waiting[0]]), 1)
        yield waiting[:rows]
        del waiting[:rows]


def _read(contexts: list[Context], blocks: list[list[int]], hidden: bool) -> _Outputs:
    states: dict[TokenCache, list[list[np.ndarray]]] = {context: [] for context in contexts}

    def keep_states(feeds: list[Feed]) -> None:
        layers = list(map(as_numpy, tapped.pop().hidden))
        for row, feed in enumerate(feeds):
            states[feed.context].append([layer[row, -feed.keep :] for layer in layers])

    with tap(contexts[0].model, hidden=hidden) as tapped:
        logits = extend_together(contexts, blocks, every=True, on_pass=keep_states)
    by_layer = zip(*(part for each in states.values() for part in each), strict=True)
    return _Outputs(logits, list(map(np.concatenate, by_layer)))


def _summed_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The relative error of hidden states [tokens, width], summed over the tokens."""
    gap, size = (np.einsum("td,td->t", x, x) for x in (theirs - ours, ours))
    return np.sqrt(gap / np.maximum(size, np.finfo(np.float32).tiny)).sum()


def _why_no_layers(*models: Model) -> str | None:
    try:
        shapes = [hidden_shape(model) for model in models]
    except WorkbenchError as error:
        return str(error)
    sizes = ("{} layers of width {}".format(*shape) for shape in shapes)
    return None if shapes[0] == shapes[1] else "One model has {} and the other {}.".format(*sizes)


def _tolerance(first: Model, second: Model) -> float:
    """The error that rounding explains: none where stock MLX runs one class in one precision."""
    ours, theirs = ((type(m.module), m.precision, m.kernels) for m in (first, second))
    if ours == theirs and not first.kernels:  # The kernels' sums depend on how weights are stored.
        return 0
    return max(first.rounding.tolerance, second.rounding.tolerance)


def _figures(steps: pd.DataFrame) -> dict[str, Any]:
    reference = {"reference_perplexity": np.exp(steps["reference_surprise"].mean())}
    return {"predictions": len(steps)} | teacher_forcing.summary_of(steps) | reference


def _check_pair(first: Model, second: Model) -> None:
    check_model(first)
    check_model(second)
    if first.vocab_size != second.vocab_size:  # Logits are compared id by id, padding included.
        difference: str | None = f"they have {first.vocab_size:,} and {second.vocab_size:,} tokens"
    elif not (difference := token_difference(first, second)):
        return
    raise WorkbenchError(
        f"{first.name} and {second.name} predict different vocabularies: {difference}. Compare "
        "their texts with wb.sweep([first, second], prompts) instead."
    )
