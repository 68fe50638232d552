"""The loops that NumPy would need several passes over the vocabulary for.

Reach them through `kernels()`, so that Numba loads only when something is sampled.
Signatures are explicit: everything compiles once, at first use, and is then cached on disk.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from workbench.sampling.kernels.compiling import build

# Logits are summarised by the maximum ("peak") of each block, so later passes can skip blocks.
BLOCK = 128
_LANES = 64  # Values that one comparison turns into the bits of a word.

Kept = tuple[np.ndarray, np.ndarray, np.ndarray]  # Values, their ids and their peaks.

_F64, _I64 = types.float64, types.int64
_DOUBLES, _IDS = (types.Array(kind, 1, "C", readonly=True) for kind in (_F64, _I64))
_LOGITS = (types.Array(types.float32, 1, "C", readonly=True), _DOUBLES)


def _kernel(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., Any]], Any]:
    return partial(build, partial(njit, list(signatures), nogil=True, error_model="numpy"))


@intrinsic
def _larger(context: Any, a: Any, b: Any) -> Any:
    """max(a, b) for numbers that are not NaN, with the flags that let LLVM vectorise it."""

    def emit(context: Any, builder: Any, signature: Any, pair: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *pair, flags=flags), *pair, flags=flags)

    return a(a, b), emit


@njit(fastmath={"reassoc"})
def _add(total: float, term: float) -> float:
    """total + term, in a sum that may be vectorised."""
    return total + term


@njit(inline="always")
def _block(number: int, length: int) -> range:
    """The positions in a block. Unsigned, they need no check for negative indices."""
    return range(np.uint64(number * BLOCK), np.uint64(min((number + 1) * BLOCK, length)))


def _load(context: Any, builder: Any, signature: Any, arguments: Any, length: int) -> Any:
    """`array[start : start + length]` as one LLVM vector, which LLVM fits to the processor's."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    kind = ir.VectorType(context.get_data_type(signature.args[0].dtype), length)
    pointer = builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())
    return builder.load(pointer, align=4)


@intrinsic
def _whole_block_peak(context: Any, values: Any, start: Any) -> Any:
    """The largest of BLOCK values from `start`, or NaN unless they are all finite."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = _load(context, builder, signature, arguments, BLOCK)
        scalar, vector = block.type.element, f"v{BLOCK}f{values.dtype.bitwidth}"

        def reduce(name: str, flag: str, *operands: Any) -> Any:
            kind = ir.FunctionType(scalar, [operand.type for operand in operands])
            name = f"llvm.vector.reduce.{name}.{vector}"
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            return builder.call(function, operands, fastmath=(flag,))

        zero = reduce("fadd", "reassoc", scalar(-0.0), builder.fsub(block, block))
        finite = builder.fcmp_ordered("==", zero, scalar(0))
        return builder.select(finite, reduce("fmax", "nnan", block), scalar(math.nan))

    return values.dtype(values, _I64), emit


@intrinsic
def _bits_at_least(context: Any, values: Any, start: Any, floor: Any) -> Any:
    """A word whose bit i says that `values[start + i] >= floor`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _load(context, builder, signature, arguments, _LANES)
        doubles = ir.VectorType(ir.DoubleType(), _LANES)
        first = builder.insert_element(doubles(None), arguments[2], ir.IntType(32)(0))
        floors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _LANES)(None))
        lanes = lanes if lanes.type == doubles else builder.fpext(lanes, doubles)
        return builder.bitcast(builder.fcmp_ordered(">=", lanes, floors), ir.IntType(_LANES))

    return types.uint64(values, _I64, _F64), emit


@njit(inline="always")
def _peak(values: np.ndarray, block: int) -> float:
    """A block's largest value: NaN unless all of its values are finite."""
    if (block + 1) * BLOCK <= len(values):
        return _whole_block_peak(values, block * BLOCK)
    peak = values[block * BLOCK]
    for i in _block(block, len(values)):
        if not math.isfinite(values[i]):
            return np.nan
        peak = max(peak, values[i])
    return peak


@_kernel(*[(logits,) for logits in _LOGITS])
def scan(values: np.ndarray) -> tuple[np.ndarray, float]:
    """The peak of each block, and the largest value: NaN unless every value is finite."""
    peaks = np.empty((len(values) + BLOCK - 1) // BLOCK)
    top, finite = -np.inf, True
    for b in range(len(peaks)):
        peaks[b] = peak = _peak(values, b)
        top, finite = max(top, peak), finite & (peak == peak)
    return peaks, top if finite else np.nan


@_kernel(*[(logits, _IDS, _DOUBLES, _F64, _I64) for logits in _LOGITS])
def select(values: np.ndarray, ids: np.ndarray, peaks: np.ndarray, floor: float, ties: int) -> Kept:
    """Values above `floor` and the first `ties` equal to it, with their ids and new peaks.

    Here and below, empty `ids` stand for 0, 1, 2...
    """
    blocks, count = np.empty(len(peaks) + 1, np.int64), 0
    for b in range(len(peaks)):
        blocks[count] = b  # Written before the test, so that there is no branch to mispredict.
        count += peaks[b] >= floor
    found, n = np.empty(count * BLOCK, np.int64), 0
    for b in blocks[:count]:
        for start in range(b * BLOCK, min((b + 1) * BLOCK, len(values)), _LANES):
            if start + _LANES <= len(values):
                bits = _bits_at_least(values, start, floor)
            else:
                bits = np.uint64(0)
                for i in range(start, len(values)):
                    bits |= np.uint64(values[i] >= floor) << np.uint64(i - start)
            while bits:
                found[np.uint64(n)] = start + np.int64(trailing_zeros(bits))
                n, bits = n + 1, bits & (bits - np.uint64(1))
    kept, kept_ids, count = np.empty(n), np.empty(n, np.int64), 0
    for position in found[:n].view(np.uint64):
        kept[np.uint64(count)] = value = values[position]
        kept_ids[np.uint64(count)] = ids[position] if len(ids) else np.int64(position)
        ties -= value == floor
        count += (value != floor) | (ties >= 0)
    return kept[:count], kept_ids[:count], scan(kept[:count])[0]


@njit
def _cut(values: np.ndarray, weights: np.ndarray, goal: float) -> tuple[float, float]:
    """The highest value such that those from it up weigh `goal`, and the weight above it.

    Each round bisects the range in vectorised passes, which beats a sort, and then keeps only the
    values between its bounds. It overwrites both arrays.
    """
    n, above = len(values), 0.0
    while True:
        minus_low, high = -values[0], values[0]
        for i in range(n):
            minus_low, high = _larger(minus_low, -values[i]), _larger(high, values[i])
        low, ceiling, dropped = -minus_low, np.inf, above
        if low == high:
            return low, above
        for _ in range(8):
            middle = low / 2 + high / 2
            middle, held = middle if middle > low else high, 0.0
            for i in range(n):
                held = _add(held, weights[i] * (values[i] >= middle))
            if dropped + held >= goal:
                low = middle
            else:
                high, ceiling, above = middle, middle, dropped + held
        before, n = n, 0
        for i in range(before):
            if (values[i] >= low) & (values[i] < ceiling):
                values[n], weights[n] = values[i], weights[i]
                n += 1


@_kernel(*[(logits, _IDS, _DOUBLES, _I64, types.boolean) for logits in _LOGITS])
def best(values: np.ndarray, ids: np.ndarray, peaks: np.ndarray, count: int, ties: bool) -> Kept:
    """As `select`, the `count` largest values, and with `ties` all that equal the last."""
    # Each block has a value at its peak, so the count-th peak cannot be above the cut.
    floor = _cut(peaks.copy(), np.ones(len(peaks)), count)[0] if count <= len(peaks) else -np.inf
    pool, pool_ids, pool_peaks = select(values, ids, peaks, floor, len(values))
    floor, above = _cut(pool.copy(), np.ones(len(pool)), count)
    return select(pool, pool_ids, pool_peaks, floor, len(pool) if ties else count - int(above))


@_kernel((_IDS, _I64, _IDS))
def locate(ids: np.ndarray, count: int, wanted: np.ndarray) -> np.ndarray:
    """The position of each wanted token among `count` ascending ids, or −1."""
    found = np.empty(len(wanted), np.int64)
    for i, token in enumerate(wanted):
        low, high = (0, count) if len(ids) else (token, token)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if ids[middle] < token else (low, middle)
        found[i] = low if 0 <= low < count and (not len(ids) or ids[low] == token) else -1
    return found


@_kernel(*[(logits, _IDS, _IDS) for logits in _LOGITS])
def look_up(values: np.ndarray, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The value of each wanted token, or −inf."""
    found = np.empty(len(wanted))
    for i, position in enumerate(locate(ids, len(values), wanted)):
        found[i] = values[position] if position >= 0 else -np.inf
    return found


@_kernel(*[(logits, _DOUBLES, _IDS, _DOUBLES) for logits in _LOGITS])
def patched(
    values: np.ndarray, peaks: np.ndarray, positions: np.ndarray, changes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """A float64 copy with new values at the positions that are not −1, and its `scan`."""
    out, peaks = np.empty(len(values)), peaks.copy()
    for i in range(len(values)):
        out[i] = values[i]
    for i, position in enumerate(positions):
        if position >= 0:
            out[position], peaks[position // BLOCK] = changes[i], np.nan
    for b in range(len(peaks)):
        if math.isnan(peaks[b]):
            peaks[b] = _peak(out, b)
    return out, peaks, scan(peaks)[1]


_TAYLOR = tuple(1 / math.factorial(power) for power in range(13))
_ROUND = 1.5 * 2.0**52  # Adding it rounds to an integer, and leaves that in the low bits.


@njit(fastmath={"contract"})
def _exp(x: float) -> float:
    """e**x for x ≤ 0, to about 1e-16·(1 + |x|). Unlike the C library's, it vectorises."""
    alive = x > -746.0
    x = x if alive else 0.0
    shifted = x * (1 / math.log(2)) + _ROUND
    rest = x - (shifted - _ROUND) * math.log(2)
    # Even and odd powers are summed apart: two short chains of multiplications, not one long.
    even, odd, square = _TAYLOR[12], _TAYLOR[11], rest * rest
    for power in range(10, 0, -2):
        even, odd = even * square + _TAYLOR[power], odd * square + _TAYLOR[power - 1]
    series = even * square + odd * rest + 1
    # The power of two is built 2**100 too large, so that subnormal results come out right.
    scale = np.int64((np.float64(shifted).view(np.int64) + 1123) << 52).view(np.float64)
    return series * scale * (2.0**-100 if alive else 0.0)


@_kernel(*[(logits, _F64, _F64) for logits in _LOGITS])
def weights(values: np.ndarray, top: float, temperature: float) -> np.ndarray:
    """Each token's probability relative to the likeliest."""
    out, scale = np.empty(len(values)), 1 / temperature
    for i in range(len(values)):
        out[i] = _exp((values[i] - top) * scale)
    return out


@_kernel(*[(logits, _F64, _F64) for logits in _LOGITS])
def total_weight(values: np.ndarray, top: float, temperature: float) -> float:
    """The sum of `weights`."""
    total, scale = 0.0, 1 / temperature
    for i in range(len(values)):
        total = _add(total, _exp((values[i] - top) * scale))
    return total


@_kernel(*[(logits, _F64, _F64) for logits in _LOGITS])
def entropy(values: np.ndarray, top: float, temperature: float) -> float:
    """ln Σw − Σ w·ln w / Σw, over the `weights` w."""
    total, moment, scale = 0.0, 0.0, 1 / temperature
    for i in range(len(values)):
        log_weight = _larger((values[i] - top) * scale, -1000.0)  # Never 0 times −inf.
        weight = _exp(log_weight)
        total, moment = _add(total, weight), _add(moment, weight * log_weight)
    return math.log(total) - moment / total


@_kernel(*[(own, _F64, _F64, other, _F64) for own in _LOGITS for other in _LOGITS])
def weighted_log_ratio(
    values: np.ndarray, top: float, temperature: float, others: np.ndarray, other_top: float
) -> float:
    """Σ w·ln(w / v), for the `weights` w of `values` and v of `others` at temperature 1."""
    total, scale = 0.0, 1 / temperature
    for i in range(len(values)):
        log_weight = _larger((values[i] - top) * scale, -1000.0)
        total = _add(total, _exp(log_weight) * (log_weight - (others[i] - other_top)))
    return total


# Bounds the relative error of a float32 total: under 8e-6 from adding a block's terms,
# 4e-6 from the series, and 1e-6 from rounding exponents.
_ROUGH = 2e-5
_UNREAD = 1e-3  # Blocks that together weigh less than this are bounded by their peaks, not read.
_EXP2 = tuple(np.float32(math.log(2) ** power / math.factorial(power)) for power in range(6))


@njit(fastmath={"contract"})
def _rough_exp2(x: np.float32) -> np.float32:
    """2**x for x ≤ 0, by the method of `_exp` in float32."""
    x = x if x > np.float32(-100) else np.float32(-100)
    shifted = x + np.float32(1.5 * 2**23)
    rest, series = x - (shifted - np.float32(1.5 * 2**23)), _EXP2[5]
    for power in range(4, -1, -1):
        series = series * rest + _EXP2[power]
    return series * np.int32((np.float32(shifted).view(np.int32) + 127) << 23).view(np.float32)


@_kernel(*[(logits, _DOUBLES, _F64, _F64) for logits in _LOGITS])
def total_weight_bounds(
    values: np.ndarray, peaks: np.ndarray, top: float, temperature: float
) -> tuple[float, float]:
    """Close bounds on `total_weight`, in a fraction of its time."""
    total, unread, scale = 0.0, 0.0, 1 / (temperature * math.log(2))
    for b, peak_weight in enumerate(weights(peaks, top, temperature)):
        if peak_weight * len(values) < _UNREAD:
            unread += peak_weight * BLOCK
            continue
        part = np.float32(0)
        for i in _block(b, len(values)):
            part = _add(part, _rough_exp2(np.float32((values[i] - top) * scale)))
        total += np.float64(part)
    return total * (1 - _ROUGH), total * (1 + _ROUGH) + unread


@_kernel(*[(logits, _IDS, _DOUBLES, _F64, _F64, _F64, types.boolean) for logits in _LOGITS])
def heaviest(
    values: np.ndarray,
    ids: np.ndarray,
    peaks: np.ndarray,
    top: float,
    temperature: float,
    goal: float,
    ties: bool,
) -> Kept:
    """As `select`, the fewest largest values whose `weights` reach `goal`; at least one."""
    floor, above = _cut(values.astype(np.float64), weights(values, top, temperature), goal)
    needed = np.ceil((goal - above) / _exp((floor - top) / temperature))
    count = len(values) if ties or not needed < len(values) else max(int(needed), 1)
    return select(values, ids, peaks, floor, count)


@_kernel(*[(logits, _F64, _F64, _F64) for logits in _LOGITS])
def guess_floor(values: np.ndarray, top: float, temperature: float, tail: float) -> float:
    """A value below which the `weights` add up to about `tail`, judged from 1,000 or so of them."""
    stride = len(values) // 1024 + 1
    sample = values[::stride].astype(np.float64)
    return -_cut(-sample, weights(sample, top, temperature), tail / stride)[0]


# Saved traces rely on the noise: what the next five functions return must never change.
_GROUP = 128


@njit
def _mix(key: np.uint64, word: int) -> np.uint64:
    """Output number `word` of the SplitMix64 generator seeded with `key`."""
    z = key + (np.uint64(word) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit
def _unit(bits: np.uint64) -> float:
    """The top 52 bits as a number strictly between 0 and 1."""
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@_kernel((_I64, _IDS))
def digest(previous: int, tokens: np.ndarray) -> tuple[Any, int, int]:
    """A rolling hash continued from `previous`; also the least of tokens and 0, and the largest."""
    key, least, largest = np.uint64(previous), 0, -1
    for token in tokens:
        key, least, largest = _mix(key, token), min(least, token), max(largest, token)
    return np.int64(key), least, largest


@_kernel((_I64, _I64, _I64))
def coin(seed: int, history: int, index: int) -> float:
    """A uniform number for the index-th toss of a step, apart from the tokens' noise."""
    return _unit(_mix(_mix(_mix(_mix(np.uint64(0), seed), history), 2), index))


@_kernel(*[(logits, _IDS, _DOUBLES, _F64, _F64, _I64, _I64) for logits in _LOGITS])
def gumbel_argmax(
    values: np.ndarray,
    ids: np.ndarray,
    peaks: np.ndarray,
    top: float,
    temperature: float,
    seed: int,
    history: int,
) -> int:
    """The id with the largest log-probability plus Gumbel noise −ln E: the least E / weight.

    The E are independent unit exponentials, built from the top down. Each group of 128 ids draws
    its minimum, which is Exp(128), and which id has it; every other id adds an Exp(1) of its own.
    An exponential −ln(1 − u) is at least u, so one hash can prove that a whole group loses.
    """
    step = _mix(_mix(np.uint64(0), seed), history)
    group_key, token_key = _mix(step, 0), _mix(step, 1)
    record, winner, scale = np.inf, 0, 1 / temperature
    for b, peak_weight in enumerate(weights(peaks, top, temperature)):
        i, end = b * BLOCK, min((b + 1) * BLOCK, len(values))
        group, bits, least = -1, np.uint64(0), 0.0
        while i < end:
            token = ids[i] if len(ids) else i
            i += 1
            bound = 1.001 * record * peak_weight  # An E above this loses, rounding allowed for.
            if token // _GROUP != group:
                bits = _mix(group_key, token // _GROUP)
                if not _unit(bits) < bound * _GROUP:
                    following = (token // _GROUP + 1) * _GROUP
                    while len(ids) and i < end and ids[i] < following:
                        i += 1
                    i = i if len(ids) else following
                    continue
                group, least = token // _GROUP, -math.log1p(-_unit(bits)) / _GROUP
            first = token % _GROUP == np.int64(bits % np.uint64(_GROUP))
            u = 0.0 if first else _unit(_mix(token_key, token))
            if least + u < bound:
                score = (least - math.log1p(-u)) / _exp((values[i - 1] - top) * scale)
                if score < record:
                    record, winner = score, token
    return winner


@_kernel((_IDS, _I64))
def tally(tokens: np.ndarray, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct tokens, and how often each occurs."""
    table, distinct, n = np.zeros(vocab_size, np.int32), np.empty(len(tokens), np.int64), 0
    for token in tokens:
        distinct[n] = token
        n += table[token] == 0
        table[token] += 1
    counts = np.empty(n, np.int64)
    for i in range(n):
        counts[i] = table[distinct[i]]
    return distinct[:n], counts


@_kernel((_IDS, _I64, _I64))
def echoes(tokens: np.ndarray, vocab_size: int, shortest: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens that have followed the text's last L ≥ `shortest` tokens before, with the longest L.

    This is the Z-algorithm run backwards, so a text that loops still takes linear time.
    """
    n = len(tokens)
    match = np.zeros(n + 1, np.int64)  # match[k]: common suffix of the text and text[:-k]
    table, distinct, found = np.zeros(vocab_size, np.int32), np.empty(n, np.int64), 0
    left = right = 0
    for k in range(1, n + 1):
        length = min(right - k, match[k - left]) if k < right else 0
        while k + length < n and tokens[n - 1 - length] == tokens[n - 1 - k - length]:
            length += 1
        match[k] = length
        if k + length > right:
            left, right = k, k + length
        if length >= shortest:
            distinct[found] = follower = tokens[n - k]
            found += table[follower] == 0
            table[follower] = max(table[follower], length + 1)
    lengths = np.empty(found, np.int64)
    for i in range(found):
        lengths[i] = table[distinct[i]] - 1
    return distinct[:found], lengths
