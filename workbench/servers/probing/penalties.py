"""Which penalties work, and what history they see.

Under greedy decoding, a penalty that is larger than a repeated token's lead must change the text.
The raw logprobs say at which step, so one request settles each question.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.sampling.partial.served import Served
from workbench.servers.chunks import Chunk
from workbench.servers.probing.report import Finding, honoured_if, yes_if
from workbench.servers.probing.trials import MARGIN, Trials, Undecided, gap, ranked, spelt

PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")
LOOPS = ("red blue red blue red", "one two one two one two one", "the cat and the dog and")
_TOKENS = 6
_LEAST_LOGIT = 7  # Assumed of a leading token: a repeat penalty divides it, and logprobs hide it.
_FILLERS = (2, 11, 30)  # Either side of the usual windows, 20 and 64.


def honours(trials: Trials, name: str) -> Finding:
    """Whether a heavy penalty changes a greedy text that repeats itself."""
    settings = _heavy(trials, name)
    for prompt in LOOPS:
        plain = trials.unpenalised(prompt, _TOKENS)
        text = trials.ask(prompt, trials.greedy() | settings, _TOKENS).text
        step = _first_difference(plain, text)
        if step is not None and gap(plain.tokens[step]) > MARGIN:
            return honoured_if(True, f"{spelt(settings)} turned {plain.text!r} into {text!r}")
        # Count generated tokens only, so that this holds whatever history it sees.
        if step is None and any(_overturned(plain.tokens, prompt, settings, False)):
            evidence = f"{spelt(settings)} left the repeats in {text!r} as they were"
            return honoured_if(False, evidence)
    raise Undecided("no repeated token had a lead that this penalty must overturn")


def sees_prompt(trials: Trials, name: str) -> Finding:
    """Whether the penalty moves a first token that only the prompt has."""
    trials.need(name)
    for prompt in LOOPS:
        if (moved := _moves(trials, prompt, _heavy(trials, name), _TOKENS)) is not None:
            evidence = f"after {prompt!r}, it {'changed' if moved else 'left'} the first token"
            return yes_if(moved, evidence)
    raise Undecided("no first token had a lead that this penalty must overturn")


def window(trials: Trials) -> Finding:
    """How far back the penalties look, unasked: bounds in tokens."""
    settings, low, high = _on_prompt(trials), 0, math.inf
    for fillers in _FILLERS:
        prompt, distance = _planted(fillers)
        moved = _moves(trials, prompt, settings)
        if moved is False:
            high = distance
            break
        low = distance if moved else low
    if (low, high) == (0, math.inf):
        raise Undecided("the model did not predict the word that was planted")
    bounds = [f"over {low}"] * (low > 0) + [f"under {high}"] * (high < math.inf)
    seen = [f"penalised about {low} tokens back"] * (low > 0)
    seen += [f"left alone about {high} tokens back"] * (high < math.inf)
    evidence = f"a word was {', and '.join(seen)}"
    return Finding(f"{' and '.join(bounds)} tokens", evidence, 0.0, (low, high))


def honours_window(trials: Trials) -> Finding:
    """Whether a short window hides a word that the default one sees."""
    settings, (prompt, distance) = _on_prompt(trials), _planted(_FILLERS[0])
    if not _moves(trials, prompt, settings):
        raise Undecided("the default window did not reach the word that was planted")
    seen = _moves(trials, prompt, settings | {"repeat_last_n": 3})
    evidence = f"repeat_last_n=3 {'still saw' if seen else 'hid'} a word {distance} tokens back"
    return honoured_if(not seen, evidence)


def _heavy(trials: Trials, name: str) -> dict[str, Any]:
    return {name: trials.most(name, 10 if name == "repeat_penalty" else 100)}


def _on_prompt(trials: Trials) -> dict[str, Any]:
    """A heavy penalty that is known to see the prompt."""
    for name in PENALTIES[::-1]:
        if trials.found(f"{name} sees the prompt"):
            return _heavy(trials, name)
    raise Undecided("it needs a penalty that sees the prompt")


def _moves(trials: Trials, prompt: str, settings: dict[str, Any], tokens: int = 1) -> bool | None:
    """Whether the penalty changes the first token; None if it need not, even if it sees it."""
    steps = trials.unpenalised(prompt, tokens).tokens[:1]
    if not any(_overturned(steps, prompt, settings, True)) or gap(steps[0]) <= MARGIN:
        return None
    text = trials.ask(prompt, trials.greedy() | settings).text
    return text.strip() != ranked(steps[0])[0][0].strip()


def _planted(fillers: int) -> tuple[str, int]:
    """A prompt whose next word occurs once before, and about how many tokens back."""
    return f"Take five{' and so on' * fillers}. Count: one two three four", 3 * fillers + 8


def _overturned(
    steps: Sequence[Served], prompt: str, settings: dict[str, Any], with_prompt: bool
) -> Iterator[bool]:
    """For each greedy step, whether the penalty must put an unseen token in the lead.

    Without the tokenizer, a token counts as in the prompt only if it is a whole word of it, and as
    unseen only if its text is nowhere in it.
    """
    name, strength = next(iter(settings.items()))
    seen = Counter(f" {word}" for word in prompt.split()[1:]) if with_prompt else Counter[str]()
    text = prompt
    for step in steps:
        (best, logprob), *others = ranked(step)
        rival = max((p for token, p in others if token.strip() not in text), default=-math.inf)
        count = seen[best]
        drop = {
            "repeat_penalty": _LEAST_LOGIT * (1 - 1 / strength) * (count > 0),
            "presence_penalty": strength * (count > 0),
            "frequency_penalty": strength * count,
            "dry_multiplier": strength * (" ".join(text.split()[-2:]) + best in text),
        }[name]
        yield drop > logprob - rival + MARGIN
        seen[best] += 1
        text += best


def _first_difference(plain: Chunk, text: str) -> int | None:
    """The first step of `plain` that `text` does not follow."""
    if text == plain.text:
        return None
    so_far, written = b"", text.lstrip().encode()
    for index, step in enumerate(plain.tokens):
        so_far += step.token.piece
        if not written.startswith(so_far.lstrip()):
            return index
    return len(plain.tokens) - 1
