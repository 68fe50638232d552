"""Which filters work, and in what order.

Each setting is given a value that leaves one token of a wide-open step. If it works, every draw is
the same. If not, a few draws differ, so either way the answer comes quickly.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.sampling.sampler import Sampler
from workbench.servers.probing.report import Finding, honoured_if, yes_if
from workbench.servers.probing.trials import MARGIN, Trials, Undecided, gap, ranked, spelt

DOUBT = 1e-4  # Draw until a wrong answer is this unlikely.
_MOST_DRAWS = 30
OPENINGS = (
    "Yesterday I bought a",
    "My favourite animal is the",
    "She opened the box and found a",
    "He was born in",
    "On Sundays I like to",
    "The best thing about this city is the",
)
# Stages whose order changes the outcome, as (the one that may come first, the other).
PAIRS = (("temperature", "top_p"), ("temperature", "min_p"), ("top_k", "top_p"))


@dataclass(frozen=True)
class Opening:
    """A prompt with many likely next tokens, and one clear favourite."""

    prompt: str
    texts: list[str]
    p: np.ndarray

    @property
    def logits(self) -> np.ndarray:
        """A row with the unlisted mass in as few tokens as it can be."""
        rest = max(1 - self.p.sum(), 0)
        tail = np.full(min(int(rest / self.p[-1]), 100_000), self.p[-1])
        return np.log(np.concatenate([self.p, tail]))

    def share(self, sampler: Sampler) -> float:
        """The largest probability that `sampler` leaves to one token."""
        return float(sampler.probs(self.logits).max())


def find_opening(trials: Trials) -> Opening | None:
    """The most open of a few prompts whose favourite is clear, if any is."""
    found = []
    for prompt in OPENINGS:
        steps = trials.ask(prompt, seed=0, top=True).tokens
        if steps and 1.5 * MARGIN <= gap(steps[0]) < math.inf:
            texts, logprobs = zip(*ranked(steps[0]), strict=True)
            found.append(Opening(prompt, list(texts), np.exp(logprobs)))
    return min(found, key=lambda each: each.p[0] / each.p.sum(), default=None)


def honours(trials: Trials, name: str, opening: Opening | None) -> Finding:
    """Whether a setting that should leave one token does."""
    if opening is None or not trials.found("draws vary"):
        if name == "temperature" and trials.found("draws vary") is False:
            return _honours_temperature_with_one_seed(trials)
        raise Undecided("no prompt gave varied draws with a clear favourite")
    if name == "xtc_probability":
        return _honours_xtc(trials, opening)
    first, lead = opening.p[0], math.log(opening.p[0] / opening.p[1])
    decisive: dict[str, dict[str, Any]] = {
        "temperature": {"temperature": 0.01},
        "top_k": {"top_k": 1},
        "top_p": {"top_p": _rounded(first / 2)},
        "min_p": {"min_p": _rounded(math.exp(-lead / 3))},
        "typical_p": {"typical_p": 1e-6},
        "top_n_sigma": {"top_n_sigma": 0.001},
        "dynatemp_range": {"dynatemp_range": 1.0, "dynatemp_exponent": 100.0},
        "mirostat": {"mirostat": 2, "mirostat_tau": 0.01},
        "logit_bias": {"logit_bias": {100: 100.0}},
    }
    # A third token is asked for, since rounding could swap two that a filter finds nearly equal.
    return honoured_if(*_draw(trials, opening, decisive[name], _share_if_off(trials, opening), 3))


def draws_vary(trials: Trials, opening: Opening | None) -> Finding:
    """The control: with every sampler off, draws from different seeds must differ."""
    if opening is None:
        raise Undecided("no prompt had a clear favourite among several likely tokens")
    same, evidence, doubt = _draw(trials, opening, {"temperature": 1.0}, opening.share(Sampler()))
    return yes_if(not same, evidence, doubt, amiss=same)


def _order_settings(trials: Trials, pair: tuple[str, str], opening: Opening) -> dict[str, Any]:
    """Settings that leave one token in one order of the pair, and several in the other."""
    p, hot = opening.p, trials.most("temperature", 4)
    if pair == ("top_k", "top_p"):
        return {"top_k": 4, "top_p": _rounded(0.8 * p[0] / p[:4].sum())}
    if pair[1] == "top_p":
        return {"temperature": hot, "top_p": _rounded(0.75 * p[0])}
    return {"temperature": hot, "min_p": _rounded(p[1] / p[0] * math.exp(0.7 * MARGIN))}


def comes_first(trials: Trials, pair: tuple[str, str], opening: Opening) -> Finding:
    """Whether the first of the pair runs before the second."""
    trials.need(*pair)
    settings = _order_settings(trials, pair, opening)
    forward, backward = (opening.share(Sampler(order=o, **settings)) for o in (pair, pair[::-1]))
    # The floor allows for a top-k of the server's that cannot be turned off.
    same, evidence, doubt = _draw(trials, opening, settings, max(min(forward, backward), 0.4))
    return yes_if(same == (forward > backward), evidence, doubt)


def _share_if_off(trials: Trials, opening: Opening) -> float:
    """At most how likely one token is, even under a top-k or a low temperature of the server's."""
    cooled = "temperature" in trials.findings and not trials.found("temperature")
    weights = opening.p ** (1 / 0.6 if cooled else 1)
    return float(weights[0] / weights.sum())


def _draw(
    trials: Trials, opening: Opening, settings: dict[str, Any], share: float, enough: int = 2
) -> tuple[bool, str, float]:
    """Whether all draws are one token, where otherwise none would have more than `share`."""
    if share > 0.85:
        raise Undecided("no prompt was open enough to tell")
    needed = min(1 + math.ceil(math.log(DOUBT) / math.log(share)), _MOST_DRAWS)
    seen: set[str] = set()
    for draws in range(1, _MOST_DRAWS + 1):
        seen.add(trials.ask(opening.prompt, settings, seed=next(trials.seeds)).text)
        if len(seen) == enough:
            return False, f"{spelt(settings)} drew {enough} different tokens in {draws} draws", 0.0
        if len(seen) == 1 and draws == needed:
            evidence = f"{spelt(settings)} drew {seen.pop()!r} all {draws} times"
            return True, evidence, share ** (draws - 1)
    raise Undecided(f"{spelt(settings)} drew just two tokens in {_MOST_DRAWS} draws")


def _honours_temperature_with_one_seed(trials: Trials) -> Finding:
    """Draws that never vary are greedy, or else all come from one seed of the server's own."""
    cold, hot = (trials.ask(OPENINGS[0], {"temperature": t}, 8).text for t in (0.0, 2.0))
    if cold != hot:
        return honoured_if(True, f"temperature 0 wrote {cold!r}, and 2 wrote {hot!r}")
    doubt = trials.findings["draws vary"].doubt
    return honoured_if(False, f"temperatures 0 and 2 both wrote {cold!r}", doubt)


def _honours_xtc(trials: Trials, opening: Opening) -> Finding:
    """With a low threshold, XTC removes all the likely tokens."""
    p = opening.p
    settings = {"xtc_probability": 1.0, "xtc_threshold": _rounded(p[-1] * math.exp(-MARGIN))}
    likely = zip(opening.texts, p, strict=True)
    removed = {t.strip(): q for t, q in likely if t.strip() and q > p[-1] * math.exp(MARGIN)}
    if (mass := sum(removed.values())) < 0.15:
        raise Undecided("the likely tokens were too close together")
    hits = 0
    for draws in range(1, _MOST_DRAWS + 1):
        text = trials.ask(opening.prompt, settings, seed=next(trials.seeds)).text
        hits += text.strip() in removed
        if hits == 3:  # One could be a rare token that differs from a likely one only by a space.
            evidence = f"{spelt(settings)} drew 3 tokens that it removes, in {draws} draws"
            return honoured_if(False, evidence)
        doubt = sum(
            math.comb(draws, k) * mass**k * (1 - mass) ** (draws - k) for k in range(hits + 1)
        )
        if doubt < DOUBT:
            break
    evidence = f"{spelt(settings)} drew {hits} of {draws} from the likeliest {mass:.0%}"
    return honoured_if(True, evidence, float(doubt))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
