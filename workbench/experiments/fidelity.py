"""What a lossy cache costs in accuracy, measured on the user's own text by teacher forcing."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.caching.context import Context
from workbench.caching.inspection.tables import CacheTable, inspect_cache
from workbench.caching.lossy.policy import CachePolicy, PolicyLike, as_policy
from workbench.display import Shown, show
from workbench.errors import one_of
from workbench.experiments.arguments import several
from workbench.experiments.teacher_forcing import (
    Meter,
    block_size,
    sampler_or_default,
    steps_frame,
    summary_of,
    tokens_of,
)
from workbench.models.model import Model
from workbench.models.text.prompts import PromptLike
from workbench.progress import progress_bar
from workbench.sampling.sampler import Sampler
from workbench.traces.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FLOOR = "rounding floor"


@dataclass(frozen=True, eq=False, repr=False)
class Fidelity(Shown):
    """Each policy against the exact cache. The first row is the rounding floor.

    The floor is the exact cache fed one token at a time, against itself fed in chunks.
    """

    model_name: str
    sampler: Sampler
    caches: dict[str, CacheTable]  # Each run's cache at the end of the text.
    _steps: dict[str, np.ndarray] = field(repr=False)  # [positions, measures]
    _policies: dict[str, CachePolicy] = field(repr=False)
    _prompt_length: int

    @property
    def labels(self) -> list[str]:
        """The text, token by token."""
        return list(self.caches[FLOOR].text.labels)

    def to_frame(self) -> pd.DataFrame:
        """A row for each policy.

        bytes, bytes_share: in use at the end of the text, and as a share of the exact cache's.
        kl_mean, kl_p99: KL(exact ‖ lossy) in nats. flips: the share of changed top tokens.
        sampler_change: the mean probability moved after the sampler (total variation).
        perplexity: of the text. evicted: tokens gone from each head of the `layers` it applies to.
        """
        return pd.DataFrame([self._summary(name) for name in self.caches])

    def steps(self, policy: PolicyLike) -> pd.DataFrame:
        """A row for each token, measuring the prediction that follows it."""
        return steps_frame(self._steps[self._name(policy)], range(len(self.labels)), self.labels)

    def evictions(self, policy: PolicyLike) -> pd.DataFrame:
        """A row for each token, with the share of the policy's heads that have dropped it."""
        cache, labels = self.caches[self._name(policy)], self.labels
        kept = [
            np.bincount(survey.positions.ravel(), minlength=len(labels)) / len(survey.positions)
            for survey, kind in zip(cache.surveys, cache["kind"], strict=True)
            if kind == "lossy" and survey.positions.size
        ]
        evicted = 1 - np.mean(kept, axis=0) if kept else 0.0
        return pd.DataFrame({"position": range(len(labels)), "token": labels, "evicted": evicted})

    def only(self, policies: PolicyLike | Iterable[PolicyLike]) -> "Fidelity":
        """The same measurements for the floor and some of the policies."""
        names = [FLOOR, *map(self._name, several("policies", policies))]
        return replace(self, caches={name: self.caches[name] for name in names})

    def plot(self) -> "Figure":
        """Memory against fidelity, and the KL at each position."""
        return show(self, "plot")

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)

    def _name(self, policy: Any) -> str:
        if isinstance(policy, str) and policy in self.caches:
            return policy
        ruled = (name for name, known in self._policies.items() if known.keep is policy)
        return one_of("policy", next(ruled, None) or as_policy(policy).name, self.caches)

    def _summary(self, name: str) -> dict[str, Any]:
        cache, policy = self.caches[name], self._policies.get(name)
        lossy = cache[cache["kind"] == "lossy"]
        evicted = float((lossy["offset"] - lossy["tokens"]).mean()) if policy else 0.0
        notes = []
        if policy and policy.evicts and not evicted:
            subject = "Eviction" if policy.quantizes else "This policy"
            notes.append(
                f"{subject} never came into play: all {len(self.labels):,} tokens were kept."
            )
        if getattr(policy, "after_prompt", False) and evicted:
            after = self.steps(name)["kl"][self._prompt_length :]
            rest = f"After them, mean KL is {after.mean():.2g}." if len(after) else "None follow."
            notes.append(f"The means include {self._prompt_length:,} tokens before it acts. {rest}")
        if policy and len(lossy) < len(cache):
            notes.append(f"Applies only to the full-attention layers: {', '.join(lossy['layer'])}.")
        return {
            "policy": name,
            "bytes": cache["used_bytes"].sum(),
            "bytes_share": cache["used_bytes"].sum() / self.caches[FLOOR]["used_bytes"].sum(),
            **summary_of(self.steps(name)),
            "evicted": evicted,
            "came_into_play": bool(policy and (policy.quantizes or evicted)),
            "layers": list(lossy["layer"]),
            "note": " ".join(notes),
        }


def cache_fidelity(
    model: Model,
    text: PromptLike | Trace,
    policies: PolicyLike | Iterable[PolicyLike] = ("q8", "fp8", "q4"),
    sampler: Sampler | None = None,
    *,
    chat: bool | None = None,
    prompt_length: int | None = None,
) -> Fidelity:
    """Read `text` under each policy and compare every prediction with the exact cache's.

    A string is plain text unless `chat=True`; messages, token ids and traces work too. Without
    a `sampler`, the model's own defaults are used. A policy that acts after the prompt does so at
    `prompt_length`: by default after a trace's prompt, or half of any other text.
    """
    given = (as_policy(each, own_layers=False) for each in several("policies", policies))
    named = {policy.name: policy for policy in given}
    exact = Context(model, checkpoint_bytes=0)
    runs = {FLOOR: exact.fork()}
    tokens, sampler = tokens_of(model, text, chat), sampler_or_default(model, sampler)
    if prompt_length is None:
        prompt_length = len(text.prompt_tokens) if isinstance(text, Trace) else len(tokens) // 2
    for name, policy in named.items():
        runs[name] = Context(model, policy=policy, checkpoint_bytes=0, prompt_length=prompt_length)

    def one_by_one(block: list[int]) -> np.ndarray:
        return np.array([runs[FLOOR].extend([token]) for token in block])

    readers = [one_by_one, *(runs[name].extend_all for name in named)]
    meter, size, blocks = Meter(model, text, tokens, sampler), block_size(model), []
    with progress_bar(
        total=len(tokens), desc="Cache fidelity", unit="token", delay=2, leave=False
    ) as bar:
        for start in range(0, len(tokens), size):
            block = tokens[start : start + size]
            blocks.append(meter.measure(exact.extend_all(block), (read(block) for read in readers)))
            bar.update(len(block))
    steps = dict(zip(runs, np.concatenate(blocks, axis=1), strict=True))
    caches = {name: inspect_cache(context) for name, context in runs.items()}
    return Fidelity(model.name, sampler, caches, steps, named, prompt_length)
