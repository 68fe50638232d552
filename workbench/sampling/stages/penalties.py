"""Stages that move or ban particular tokens, most of them for having occurred before."""

import math

import numpy as np

from workbench.errors import WorkbenchError
from workbench.sampling.kernels import kernels
from workbench.sampling.stage import Candidates, History, Setting, stage
from workbench.sampling.token_settings import (
    Bias,
    bias_by_id,
    check_ids,
    parse_bias,
    parse_breakers,
)

DRY_BREAKERS = ("\n", ":", '"', "*")
_LOG_FLOAT32_MAX = 88.7228391


@stage(
    logit_bias=Setting(
        {}, help="Offsets by token id or text; -inf bans.", parse=parse_bias, example={0: -5.0}
    )
)
def logit_bias(c: Candidates, history: History, logit_bias: Bias) -> Candidates:
    """Add an offset to the logits of chosen tokens."""
    if not logit_bias:
        return c
    offsets = bias_by_id(logit_bias, history.vocabulary)
    check_ids("logit_bias", offsets, c.vocab_size)
    ids = np.fromiter(offsets, np.int64)
    return c.with_logits(c.logits_of(ids) + list(offsets.values()), ids)


@stage
def log_softmax(c: Candidates, history: History) -> Candidates:
    """Replace logits by log-probabilities. Only a later repeat penalty can tell."""
    return c.with_logits(c.logprobs)


@stage(
    repeat_penalty=Setting(
        1.0,
        0,
        help="Divides a seen token's logit, or multiplies it if negative; 1 is off.",
        excluded=(0,),
        slider=(0.5, 2),
        example=1.1,
    ),
    presence_penalty=Setting(0.0, help="Subtracted once from a seen token.", slider=(-2, 2)),
    frequency_penalty=Setting(0.0, help="Subtracted for each occurrence.", slider=(-2, 2)),
    repeat_last_n=Setting(
        -1, -1, help="Tokens that the penalties look back over; -1 is all.", slider=(-1, 512)
    ),
)
def penalties(
    c: Candidates,
    history: History,
    repeat_penalty: float,
    presence_penalty: float,
    frequency_penalty: float,
    repeat_last_n: int,
    *,
    window_zero: str = "off",
    window_minus_one: str = "all",
    counts: str = "window",
) -> Candidates:
    """For each token seen c > 0 times in the window: z ← z·r if z < 0, else z/r; then
    z ← z − presence − frequency·c."""
    special = {0: window_zero, -1: window_minus_one}
    sizes = {"off": 0, "all": -1, "all but the first": max(len(history) - 1, 0)}
    size = sizes[special[repeat_last_n]] if repeat_last_n in special else repeat_last_n
    window = history.window(size, c.vocab_size)
    repeat = repeat_penalty if repeat_penalty > 0 else 1.0  # Some engines accept r ≤ 0 as off.
    if not len(window) or (repeat, presence_penalty, frequency_penalty) == (1, 0, 0):
        return c
    if counts == "generated":
        # Tallies are in order of first occurrence. Reversed, the generated ids lead both.
        ids, _ = kernels().tally(np.ascontiguousarray(window[::-1]), c.vocab_size)
        _, own = kernels().tally(np.ascontiguousarray(history.generated[::-1]), c.vocab_size)
        seen = np.pad(own, (0, len(ids) - len(own)))
    else:
        ids, seen = kernels().tally(window, c.vocab_size)
    frequency = frequency_penalty / len(window) if counts == "share" else frequency_penalty
    z = c.logits_of(ids)
    with np.errstate(over="ignore", invalid="ignore"):  # `with_logits` reports what overflows.
        z = np.where(z < 0, z * repeat, z / repeat)
        if presence_penalty or frequency:
            z = z - presence_penalty * (seen > 0) - frequency * seen
    return c.with_logits(z, ids)


@stage(
    no_repeat_ngram_size=Setting(
        0, 0, help="Length of the n-grams that may not recur; 0 is off.", slider=(0, 10), example=3
    )
)
def no_repeat_ngram(c: Candidates, history: History, no_repeat_ngram_size: int) -> Candidates:
    """Ban each token that would complete an n-gram already in the prompt or the output."""
    if not no_repeat_ngram_size:
        return c
    tokens = history.window(-1, c.vocab_size)
    ids, _ = kernels().echoes(tokens, c.vocab_size, no_repeat_ngram_size - 1)
    return c.with_logits(-np.inf, ids) if len(ids) else c


@stage(
    dry_multiplier=Setting(0.0, 0, help="Strength of DRY; 0 is off.", slider=(0, 5), example=0.8),
    dry_base=Setting(1.75, 1, help="Growth of the penalty per repeated token.", slider=(1, 4)),
    dry_allowed_length=Setting(2, 0, help="Shortest repeat that is penalised.", slider=(1, 20)),
    dry_penalty_last_n=Setting(
        -1, -1, help="Tokens that DRY looks back over; -1 is all, 0 is off.", slider=(-1, 2048)
    ),
    dry_sequence_breakers=Setting(
        DRY_BREAKERS, help="Strings or token ids that end a repeat.", parse=parse_breakers
    ),
)
def dry(
    c: Candidates,
    history: History,
    dry_multiplier: float,
    dry_base: float,
    dry_allowed_length: int,
    dry_penalty_last_n: int,
    dry_sequence_breakers: tuple[str | int, ...],
) -> Candidates:
    """A token that would extend a repeat of L ≥ allowed_length tokens loses
    multiplier · base^(L − allowed_length). L counts back no further than the latest breaker."""
    if not dry_multiplier:
        return c
    breakers = _Breakers(dry_sequence_breakers, history)
    window = history.window(dry_penalty_last_n, c.vocab_size)
    ids, lengths = kernels().echoes(window, c.vocab_size, dry_allowed_length)
    if not len(ids):
        return c
    steepest = int(_LOG_FLOAT32_MAX / math.log(dry_base)) if dry_base > 1 else 0
    longest = min(int(lengths.max()), dry_allowed_length + steepest)
    longest = breakers.tokens_since(window, longest)
    if longest < dry_allowed_length:
        return c
    free = np.array([not breakers.includes(token) for token in ids.tolist()])
    penalty = dry_multiplier * dry_base ** (np.minimum(lengths, longest) - dry_allowed_length)
    return c.with_logits(c.logits_of(ids) - penalty * free, ids)


class _Breakers:
    """DRY's sequence breakers. Only the few tokens in question are read, not the vocabulary."""

    def __init__(self, breakers: tuple[str | int, ...], history: History) -> None:
        self.ids = {b for b in breakers if isinstance(b, int)}
        self.texts = [b.encode(errors="replace") for b in breakers if isinstance(b, str)]
        self.pieces = history.vocabulary.pieces if history.vocabulary else ()
        if self.texts and not self.pieces and breakers != DRY_BREAKERS:
            raise WorkbenchError(
                f"The breakers {breakers!r} are text, but these tokens have none. "
                "Pass vocabulary=, or give the breakers as token ids."
            )

    def _piece(self, token: int) -> bytes:
        return self.pieces[token] if token < len(self.pieces) else b""

    def includes(self, token: int) -> bool:
        return token in self.ids or any(text in self._piece(token) for text in self.texts)

    def tokens_since(self, window: np.ndarray, limit: int) -> int:
        """How many tokens follow the latest breaker, which may span tokens; at most `limit`."""
        tail = window[-(limit + max(map(len, self.texts), default=0) + 1) :].tolist()
        pieces = [self._piece(token) for token in tail]
        text = b"".join(pieces)
        end = max((text.rfind(b) + len(b) for b in self.texts if b in text), default=0)
        after = len(text) - end if end else math.inf  # Bytes that follow the breaker.
        for count in range(limit):
            after -= len(pieces[-1 - count])
            if after < 0 or tail[-1 - count] in self.ids:
                return count
        return limit
