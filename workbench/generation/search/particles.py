"""Sequential Monte Carlo over texts (Lew et al. 2023; Loula et al. 2025)."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.errors import whole_number
from workbench.generation.search.hypothesis import Hypothesis
from workbench.generation.search.reselection import MAX_HYPOTHESES, Search, search
from workbench.models.model import Model
from workbench.models.text.prompts import PromptLike
from workbench.sampling.sampler import Sampler
from workbench.sampling.setting import Setting


class Particles(Search):
    """Weighted traces. `scores` are the logarithms of the weights before they are normalised.

    `resampled` lists the steps before which the particles were drawn anew by weight.
    """

    def __init__(self, found: Search, count: int, power: float, resampled: list[int]) -> None:
        super().__init__(found, found.scores, found.steps)
        self.particles, self.power, self.resampled = count, power, resampled

    @property
    def weights(self) -> np.ndarray:
        """One for each trace. They sum to 1."""
        return normalized(self.scores)

    @property
    def ess(self) -> np.ndarray:
        """The effective sample size after each step: 1 / Σ weight²."""
        return np.array([_ess([node.score for node in nodes]) for nodes in self.steps])

    @property
    def log_evidence(self) -> float:
        """An estimate of ln Σ p(text)^power over the texts allowed."""
        return _log_mean(self.scores, self.particles)

    @property
    def texts(self) -> list[str]:
        """Each trace's text, or its ids if the model has no tokenizer."""
        return [trace.text if trace.vocabulary else str(trace.tokens) for trace in self]

    def distribution(self) -> dict[str, float]:
        """The total weight of each text, heaviest first."""
        totals: dict[str, float] = defaultdict(float)
        for text, weight in zip(self.texts, self.weights.tolist(), strict=True):
            totals[text] += weight
        return dict(sorted(totals.items(), key=lambda item: -item[1]))


def smc(
    model: Model,
    prompt: PromptLike,
    sampler: Sampler | None = None,
    *,
    particles: int = 16,
    power: float = 1.0,
    resample_below: float = 0.5,
    **options: Any,
) -> Particles:
    """Weighted draws from p(text)^`power`, among the texts that a grammar or a ban allows.

    `sampler` only proposes tokens, and the weights undo its bias; a token that it removes is ruled
    out. By default it is a temperature of 1 / `power`. Unfinished particles are resampled
    when their effective sample size is below this share of them. `options` are `generate`'s.
    """
    rule = _ParticleRule(
        whole_number("particles", particles, 1, MAX_HYPOTHESES),
        Setting(1.0, 0, 1000, excluded=(0,), name="power").check(power),
        Setting(0.5, 0, 1, name="resample_below").check(resample_below),
    )
    sampler = Sampler(temperature=1 / rule.power) if sampler is None else sampler
    found = search(model, prompt, rule, sampler, **options)
    return Particles(found, rule.count if found.steps else 1, rule.power, rule.resampled)


def normalized(log_weights: Any) -> np.ndarray:
    """Weights that sum to 1."""
    weights = np.exp(np.subtract(log_weights, np.max(log_weights)))
    return weights / weights.sum()


@dataclass
class _ParticleRule:
    count: int
    power: float
    resample_below: float
    resampled: list[int] = field(default_factory=list)

    def __call__(self, particles: list[Hypothesis]) -> list[Hypothesis]:
        step = max(map(len, particles))
        if step == 0:
            particles = [particles[0].copy() for _ in range(self.count)]
        # Only the unfinished are resampled. An ended particle's weight includes its EOS token's
        # probability, so it would lose unfairly to the others.
        ended, live = [p for p in particles if p.done], [p for p in particles if not p.done]
        room = self.count - len(ended)
        if _ess([each.score for each in live]) < self.resample_below * room - 1e-9:
            particles = _resample(live, room) + ended
            self.resampled.append(step)
        return [each if each.done else self._advance(each) for each in particles]

    def _advance(self, particle: Hypothesis) -> Hypothesis:
        draw, child = particle.draw, particle.extend()
        target, proposal = self.power * particle.logprob(draw.token), draw.prob(draw.token)
        child.score = particle.score + target - math.log(proposal)
        return child


def _resample(particles: list[Hypothesis], count: int) -> list[Hypothesis]:
    """Systematic resampling. The copies share the total weight equally."""
    scores = [each.score for each in particles]
    points = (particles[0].random.random() + np.arange(count)) / count
    places = np.cumsum(normalized(scores))[:-1].searchsorted(points, side="right")
    copies, mean = [particles[place].copy() for place in places], _log_mean(scores, count)
    for each in copies:
        each.score = mean
    return copies


def _ess(log_weights: Any) -> float:
    return float(1 / np.square(normalized(log_weights)).sum())


def _log_mean(log_weights: Any, count: int) -> float:
    """Over `count` particles, of which those that are missing weigh nothing."""
    return float(np.logaddexp.reduce(log_weights)) - math.log(count)
