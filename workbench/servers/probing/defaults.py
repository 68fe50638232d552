"""Whether one seed gives one text and, if so, what the server applies unasked.

With a fixed seed, leaving a setting out writes the same text as stating its default.
"""

import math

from workbench.servers.chunks import Chunk
from workbench.servers.probing.filters import OPENINGS
from workbench.servers.probing.penalties import LOOPS
from workbench.servers.probing.report import Finding, yes_if
from workbench.servers.probing.trials import Trials, Undecided, ranked

_USUAL = {
    "temperature": (0.0, 0.6, 0.7, 0.8),
    "top_k": (20, 40, 50, 64),
    "top_p": (0.8, 0.9, 0.95),
    "min_p": (0.05, 0.1),
    "repeat_penalty": (1.05, 1.1),
    "presence_penalty": (1.5,),
}
_TOKENS, _LONG = 6, 32
_NONE_SEEN = "none seen"
_ROUNDS = 3  # Seeds to try, while several values write the same text.


def one_seed_one_text(trials: Trials) -> Finding:
    """Whether a seed repeats its text, at a temperature where chance would not."""
    if not trials.found("draws vary"):
        raise Undecided("it needs draws that vary")
    prompt, seed = OPENINGS[0], next(trials.seeds)
    trials.ask(prompt)  # So that every run finds the prompt cache as warm.
    first = trials.ask(prompt, tokens=_TOKENS, seed=seed, top=True)
    texts = {first.text, *(trials.ask(prompt, tokens=_TOKENS, seed=seed).text for _ in range(2))}
    if len(texts) > 1:
        return yes_if(False, f"one seed wrote {' and '.join(map(repr, sorted(texts)))}", amiss=True)
    return yes_if(True, f"one seed wrote {first.text!r} three times", _coincidence(first) ** 2)


def find_defaults(trials: Trials) -> None:
    """A default can escape a few seeds, so look once more if the longer check shows one."""
    names = [name for name in _USUAL if trials.found(name) and name in trials.off]
    found: list[str] = []
    for _ in range(2):
        for name in [name for name in names if name not in found]:
            trials.find("defaults", key := f"default {name}", _default_of, name)
            if trials.findings[key].answer == _NONE_SEEN:
                del trials.findings[key]  # The longer check speaks for it.
            else:
                found.append(name)
        trials.find("defaults", "other defaults", _no_other, found)
        if trials.findings["other defaults"].answer != "some":
            break


def _default_of(trials: Trials, name: str) -> Finding:
    """Which of the usual values, and the one that the server states, do as leaving `name` out."""
    _need_seed(trials)
    stated = trials.api.defaults().settings.get(name)
    off = trials.off[name]
    values = sorted({*_USUAL[name], off, *([] if stated is None else [stated])})
    prompt = LOOPS[0] if name.endswith("penalty") else OPENINGS[0]
    # Heat makes the tail matter, which is all that a filter changes.
    base = {"temperature": 2.0} if name in ("top_k", "top_p", "min_p") else {}
    trials.ask(prompt)
    tried, tokens, doubt = len(values), 0, 1.0
    for _ in range(_ROUNDS):
        seed = next(trials.seeds)
        unsaid = trials.ask(prompt, base, _TOKENS, seed=seed, top=True, unsaid=[name])

        def alike(value: float, seed: int = seed, text: str = unsaid.text) -> bool:
            return trials.ask(prompt, base | {name: value}, _TOKENS, seed=seed).text == text

        if off in values and alike(off):
            continue  # A mild default often leaves a few tokens as they were.
        tokens, doubt = tokens + len(unsaid.tokens), doubt * _coincidence(unsaid)
        if len(values := [value for value in values if value != off and alike(value)]) < 2:
            break
    if off in values:
        return Finding(_NONE_SEEN, "")
    if not values:
        return Finding("on", f"left out, it acts like none of {tried} usual values, nor off", 0.0)
    answer = " or ".join(f"{value:g}" for value in values)
    evidence = f"of {tried} values, no other wrote the same {tokens} tokens as leaving it out"
    if values != [stated]:
        answer, evidence = f"about {answer}", f"{evidence}; one close to it could too"
    return Finding(answer, evidence, doubt, values[0] if len(values) == 1 else None)


def _no_other(trials: Trials, found: list[str]) -> Finding:
    """Whether turning off the defaults that were found is as good as turning off everything."""
    _need_seed(trials)
    prompt, seed = OPENINGS[0], next(trials.seeds)
    trials.ask(prompt)
    explicit = trials.ask(prompt, tokens=_LONG, seed=seed, top=True)
    others = [name for name in trials.off if name not in found]
    if trials.ask(prompt, tokens=_LONG, seed=seed, unsaid=others).text != explicit.text:
        return Finding("some", "leaving out all the other settings changed the text of a seed", 0.0)
    tokens = len(explicit.tokens)
    evidence = f"leaving out all the other settings changed none of {tokens} tokens"
    return Finding(_NONE_SEEN, evidence, 0.95**tokens)  # For a default that moves 5% of the mass.


def _need_seed(trials: Trials) -> None:
    if not trials.found("one seed, one text"):
        raise Undecided("it needs a seed to repeat its text")


def _coincidence(run: Chunk) -> float:
    """At most the chance that an independent run at temperature 1 writes the same text."""
    return math.exp(sum(min(ranked(step)[0][1], 0) for step in run.tokens if step.leaders))
