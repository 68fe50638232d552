"""Whether logprobs change with a warm prompt cache, or beside other requests."""

import math
from concurrent.futures import ThreadPoolExecutor

from workbench.sampling.partial.served import Served
from workbench.servers.chunks import Chunk
from workbench.servers.probing.filters import OPENINGS
from workbench.servers.probing.report import Finding
from workbench.servers.probing.trials import Trials, Undecided, ranked

_STORY = "The old ferry left at dawn with a baker and two goats. Then"
_ENDINGS = (" the baker opened the", " one of the goats ate the")
# Two sound engines differ by about 0.05 on the same weights, and so may two kernels of one engine.
_LEAST_FAULT = 0.2
_MOST_ROUNDING = 0.125  # A step of bfloat16 at a logit of 16. More would hide a fault.


def rounding(trials: Trials) -> Finding:
    """How far one step's logprobs differ between decoding and a fresh prefill."""
    prompt = _unseen(trials) + _ENDINGS[0]
    decoded = _greedy(trials, prompt, 6, cold=True).tokens
    if len(decoded) < 2:
        raise Undecided("the model stopped after one token")
    trials.ask(OPENINGS[1])  # Displaces the prompt from a cache that holds only the last.
    longer = prompt + b"".join(step.token.piece for step in decoded[:-1]).decode(errors="replace")
    shift = _shift(decoded[-1], _greedy(trials, longer, 1, cold=True).tokens[0])
    logprobs = [logprob for _, logprob in ranked(decoded[0])]
    steps = [2.0**-k for k in range(3, 9) if all(p % 2.0**-k == 0 for p in logprobs)]
    size = min(max([shift, *steps]), _MOST_ROUNDING)
    evidence = f"writing a text and reading it as a prompt differed by {shift:.2g}"
    evidence += f", and logprobs come in steps of {steps[0]:g}" if steps else ""
    return Finding(f"about {size:.2g} nats", evidence, value=size)


def warm(trials: Trials) -> Finding:
    """A new prompt against its repeat, both straight away and after a prompt that begins alike."""
    shifts = []
    for ending, other in (_ENDINGS, _ENDINGS[::-1]):
        story = _unseen(trials)
        cold = _greedy(trials, story + ending, 2, cold=True)
        shifts += _shifts(cold, _greedy(trials, story + ending, 2))
        trials.ask(story + other)
        shifts += _shifts(cold, _greedy(trials, story + ending, 2))
    return _verdict(trials, shifts, "warm and cold")


def concurrent(trials: Trials) -> Finding:
    """Prompts one at a time, against the same at once."""
    prompts = OPENINGS[: min(trials.api.http.concurrency, 4)]
    if len(prompts) < 2:
        raise Undecided("it needs concurrency of 2 or more")
    alone = [_greedy(trials, prompt, 4) for prompt in prompts]
    trials.reserve(len(prompts))
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: _greedy(trials, prompt, 4), prompts))
    shifts = [shift for pair in zip(alone, together, strict=True) for shift in _shifts(*pair)]
    return _verdict(trials, shifts, f"alone and {len(prompts)} at once")


def _verdict(trials: Trials, shifts: list[float], compared: str) -> Finding:
    if not shifts:
        raise Undecided("the model wrote nothing")
    worst, limit = max(shifts), max(4 * (trials.found("rounding") or 0), _LEAST_FAULT)
    evidence = f"{compared}, {len(shifts)} steps differed by at most {worst:.2g} nats"
    evidence += f"; over {limit:.2g} is a fault"
    if worst > limit:  # Chebyshev's bound on rounding that large.
        return Finding("changes logprobs", evidence, (limit / 4 / worst) ** 2, worst, amiss=True)
    answer = "within rounding" if worst else "no change"
    return Finding(answer, evidence, 1 / (len(shifts) + 2), worst)  # Laplace's rule of succession.


def _unseen(trials: Trials) -> str:
    """A prompt that no cache holds, even from its first token."""
    digits = str(trials.nonce + next(trials.seeds))[:-4:-1]
    return f"{digits}. {_STORY}"


def _greedy(trials: Trials, prompt: str, tokens: int, cold: bool = False) -> Chunk:
    return trials.ask(prompt, {"temperature": 0.0}, tokens, top=True, cold=cold)


def _shifts(first: Chunk, second: Chunk) -> list[float]:
    """The shift at each step that has the same tokens before it."""
    shifts = []
    for ours, theirs in zip(first.tokens, second.tokens, strict=False):
        shifts.append(_shift(ours, theirs))
        if ours.token.piece != theirs.token.piece:
            break
    return shifts


def _shift(first: Served, second: Served) -> float:
    """The largest change in the logprob of a token that had 1% or more, or was the likeliest."""
    before, after = ranked(first), dict(ranked(second)[::-1])
    lowest = min(after.values())
    return max(
        abs(logprob - after[text]) if text in after else max(logprob - lowest, 0)
        for text, logprob in dict(before[::-1]).items()
        if logprob >= min(math.log(0.01), before[0][1])
    )
