"""The innermost loops, written as LLVM vectors, which compile for any processor.

Python loops here unroll into registers; only `_loop` is a loop at run time. Addresses and
strides are in bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import factorial, log
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workbench.models.cpu.kernels.native import LITERAL, cpu_features, emitted

# A tile's ROWS x COLUMNS sums, with its inputs, fill the vector registers.
LANES, ROWS, _REGISTERS = (16, 6, 32) if "+avx512f" in cpu_features() else (8, 3, 16)
COLUMNS = 4
NARROW_ROWS = 8  # Of a tile one vector wide: enough sums to hide the latency of each.
SMALLEST_GROUP = 32  # Quantized numbers that share a scale and a bias.

# How a weight is stored: a float type's name, or the bits of an affine-quantized one.
Format = str | int

_FLOAT, _I8, _I16, _I32, _I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
_VECTOR = ir.VectorType(_FLOAT, LANES)
_INTEGERS = ir.VectorType(_I32, LANES)
_ROUNDER = 1.5 * 2**23  # Adding it rounds a float to a whole number, which is left in the low bits.
_TILE = range(COLUMNS)
_INT = types.int64
_STRIDED = types.UniTuple(types.int64, 2)  # Address, stride between rows.
# Address, stride, then for quantized rows: scales, biases, their stride, log2 of the group size.
_WEIGHTS = types.UniTuple(types.int64, 6)


@emitted(types.void, LITERAL, _STRIDED, _STRIDED, _INT, _WEIGHTS, _INT, _INT, _INT, _STRIDED)
def dot_tile(b: Any, stored: Format, *arguments: Any) -> None:
    """Set out[i, j] to the dot product of x[i] and weights[j] over `start:stop`.

    It adds to what is there unless `start` is 0. `ahead` is memory to prefetch meanwhile, and
    the bytes to advance through it for each vector.
    """
    out, x, rows, weights, columns, start, stop, ahead = arguments
    bits, step = stored if isinstance(stored, int) else int(stored[-2:]), _step(stored)
    upcoming, pace = cgutils.unpack_tuple(b, ahead)
    upcoming = _variable(b, upcoming)

    def emit(height: int) -> None:
        with _loop(b, _I64(0), columns, COLUMNS) as left:
            last = b.sub(columns, _I64(1))  # Never read past it.
            chosen = [_call(b, "llvm.smin.i64", _I64, b.add(left, _I64(j)), last) for j in _TILE]
            sums = [[_variable(b, _VECTOR(None)) for _ in _TILE] for _ in range(height)]
            with _loop(b, start, stop, step) as k:
                for line in range(0, COLUMNS * step * bits // 8, 64):
                    _prefetch(b, b.add(b.load(upcoming), _I64(line)))
                b.store(_at(b, b.load(upcoming), pace, step // LANES), upcoming)
                read = [_read(b, stored, weights, j, k) for j in chosen]
                for v, tile in enumerate(zip(*read, strict=True)):
                    places = [_vector_at(b, _at(b, _row(b, x, i), k, 4), v) for i in range(height)]
                    _multiply_add(b, sums, [_load(b, place, _VECTOR) for place in places], tile)
            totals = [_add_lanes(b, *map(b.load, row)) for row in sums]
            places = [_at(b, _row(b, out, i), left, 4) for i in range(height)]
            _write_totals(b, places, totals, b.sub(columns, left), start)

    _for_each_height(b, rows, ROWS, emit)


@emitted(types.void, LITERAL, _STRIDED, _WEIGHTS, _INT, _INT, _INT)
def unpack_tile(b: Any, stored: Format, *arguments: Any) -> None:
    """Set out[j, start:stop] to that part of weights[j], as floats."""
    out, weights, columns, start, stop = arguments
    with _loop(b, _I64(0), columns, 1) as j, _loop(b, start, stop, _step(stored)) as k:
        for v, vector in enumerate(_read(b, stored, weights, j, k)):
            _store(b, _vector_at(b, _at(b, _row(b, out, j), k, 4), v), vector)


@emitted(types.void, LITERAL, _STRIDED, _STRIDED, _INT, _INT, _STRIDED, _INT, _STRIDED, _STRIDED)
def mix_tile(b: Any, vectors: int, *arguments: Any) -> None:
    """Add each shares[i, j] * values[j] to out[i] in the order of j, `vectors` vectors wide.

    `step` is the stride of j in `shares`. Each of `ahead` is memory to prefetch meanwhile, and
    the bytes to advance through it for each j.
    """
    out, shares, step, rows, values, count, *ahead = arguments

    def parts(address: Any) -> list[Any]:
        return [_vector_at(b, address, v) for v in range(vectors)]

    def emit(height: int) -> None:
        places = [parts(_row(b, out, i)) for i in range(height)]
        sums = [[_variable(b, _load(b, place, _VECTOR)) for place in row] for row in places]
        with _loop(b, _I64(0), count, 1) as j:
            for upcoming in ahead:
                _prefetch(b, _row(b, upcoming, j))
            tile = [_load(b, place, _VECTOR) for place in parts(_row(b, values, j))]
            column = [b.add(_row(b, shares, i), b.mul(j, step)) for i in range(height)]
            _multiply_add(b, sums, [_splat(b, _load(b, at, _FLOAT)) for at in column], tile)
        for row_places, row in zip(places, sums, strict=True):
            for place, total in zip(row_places, row, strict=True):
                _store(b, place, b.load(total))

    _for_each_height(b, rows, NARROW_ROWS if vectors == 1 else ROWS, emit)


@emitted(types.void, _STRIDED, _INT, _INT, _INT, _INT)
def softmax_tile(b: Any, scores: Any, count: Any, peaks: Any, totals: Any, fades: Any) -> None:
    """One step of a running softmax in base 2, with a query in each lane.

    Each scores[j] becomes 2**(score - peak) and is added to the total, in the order of j. Peaks
    are whole numbers, so a new peak scales earlier sums by a power of two, its fade. That is
    exact: the result does not depend on where one step ends and the next begins.
    """

    def whole(x: Any) -> Any:
        return _intrinsic(b, "rint", x)

    def two_to(n: Any, fraction: Any) -> Any:
        power = b.fmul(_power_of_two(b, b.fadd(n, _like(n, _ROUNDER))), fraction)
        return b.select(b.fcmp_ordered("<", n, _like(n, -125.0)), _VECTOR(None), power)

    before = _load(b, peaks, _VECTOR)
    largest = _variable(b, before)
    with _loop(b, _I64(0), count, 1) as j:
        score, so_far = _load(b, _row(b, scores, j), _VECTOR), b.load(largest)
        b.store(b.select(b.fcmp_ordered(">", score, so_far), score, so_far), largest)
    peak = whole(b.load(largest))
    fade = two_to(b.fsub(before, peak), _like(peak, 1.0))
    total = _variable(b, b.fmul(_load(b, totals, _VECTOR), fade))
    with _loop(b, _I64(0), count, 1) as j:
        score = _load(b, _row(b, scores, j), _VECTOR)
        n = whole(score)
        share = two_to(b.fsub(n, peak), _series(b, b.fsub(score, n), log(2)))
        _store(b, _row(b, scores, j), share)
        b.store(b.fadd(b.load(total), share), total)
    for address, value in ((peaks, peak), (totals, b.load(total)), (fades, fade)):
        _store(b, address, value)


@emitted(types.void, _INT, _INT)
def prefetch(b: Any, address: Any, size: Any) -> None:
    """Start fetching `size` bytes, which need not exist."""
    with _loop(b, address, b.add(address, size), 64) as line:
        _prefetch(b, line)


@emitted(types.float32, types.float32)
def exp(b: Any, x: Any) -> Any:
    """e**x to float32 precision, without branches, so that loops around it vectorize.

    It is 0 below -87 and stays at e**88 above 88. NaN gives NaN.
    """
    underflows = b.fcmp_ordered("<", x, _FLOAT(-87.0))
    x = b.select(b.fcmp_ordered(">", x, _FLOAT(88.0)), _FLOAT(88.0), x)
    shifted = _fma(b, x, _FLOAT(1 / log(2)), _FLOAT(_ROUNDER))  # x = n ln 2 + r.
    n = b.sitofp(b.sub(b.bitcast(shifted, _I32), _FLOAT(_ROUNDER).bitcast(_I32)), _FLOAT)
    coarse = 355 / 512  # Few enough bits of ln 2 that n times it is exact.
    r = _fma(b, n, _FLOAT(coarse - log(2)), _fma(b, n, _FLOAT(-coarse), x))
    return b.select(underflows, _FLOAT(0.0), b.fmul(_series(b, r, 1), _power_of_two(b, shifted)))


def _multiply_add(b: Any, sums: list[Any], down: Sequence[Any], across: Sequence[Any]) -> None:
    """Add down[i] * across[j] to sums[i][j].

    The inner loop's values stay in registers, while the outer one's pass through one more. If that
    would spill a sum, which halves the speed, the loops change places.
    """
    if (len(down) + 1) * len(across) + 1 > _REGISTERS:
        sums, down, across = [*zip(*sums, strict=True)], across, down
    for row, value in zip(sums, down, strict=True):
        for total, other in zip(row, across, strict=True):
            b.store(_fma(b, value, other, b.load(total)), total)


def _series(b: Any, x: Any, rate: float) -> Any:
    """e**(rate * x), where that is between 0.7 and 1.42."""
    series = _like(x, rate**7 / factorial(7))
    for power in reversed(range(7)):
        series = _fma(b, series, x, _like(x, rate**power / factorial(power)))
    return series


def _power_of_two(b: Any, shifted: Any) -> Any:
    """2**n, from n + _ROUNDER."""
    n = b.bitcast(shifted, _I32 if shifted.type == _FLOAT else _INTEGERS)
    return b.bitcast(b.shl(b.add(n, _like(n, 127)), _like(n, 23)), shifted.type)


def _step(stored: Format) -> int:
    return LANES if isinstance(stored, str) else SMALLEST_GROUP


def _read(b: Any, stored: Format, weights: Any, j: Any, k: Any) -> list[Any]:
    """The `_step(stored)` numbers from weights[j, k] on, as vectors of floats."""
    address, stride, scales, biases, group_stride, group_shift = cgutils.unpack_tuple(b, weights)
    row = b.add(address, b.mul(j, stride))
    if isinstance(stored, str):
        return [_read_floats(b, stored, row, k)]
    group = _at(b, b.mul(j, group_stride), b.lshr(k, group_shift), 4)
    scale, bias = (_splat(b, _load(b, b.add(at, group), _FLOAT)) for at in (scales, biases))
    first = _at(b, row, b.lshr(k, _I64(3)), stored)
    places = [b.add(first, _I64(i * stored // 8)) for i in range(0, SMALLEST_GROUP, LANES)]
    if stored == 4 and "+avx512vbmi" in cpu_features():
        table = _fma(b, _VECTOR([*map(float, range(16))]), scale, bias)
        return [_look_up_nibbles(b, table, place) for place in places]
    levels = [_read_levels(b, stored, place) for place in places]
    return [_fma(b, b.sitofp(each, _VECTOR), scale, bias) for each in levels]


def _look_up_nibbles(b: Any, table: Any, address: Any) -> Any:
    """The entries of `table` that 16 packed nibbles name, in two instructions."""
    octets = ir.VectorType(_I8, 64)
    packed = b.bitcast(_splat(b, _load(b, address, _I64), 8), octets)
    shifts = octets([byte // 4 * 4 for byte in range(64)])
    levels = _call(b, "llvm.x86.avx512.pmultishift.qb.512", octets, shifts, packed)
    return _call(b, "llvm.x86.avx512.permvar.sf.512", _VECTOR, table, b.bitcast(levels, _INTEGERS))


def _read_floats(b: Any, stored: str, row: Any, k: Any) -> Any:
    if stored == "float32":
        return _load(b, _at(b, row, k, 4), _VECTOR)
    halves = _load(b, _at(b, row, k, 2), ir.VectorType(_I16, LANES))
    if stored == "float16":
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), _VECTOR)
    if "+avx512vbmi" in cpu_features():  # Where one permutation does the work of two steps.
        wide = _shuffle(b, halves, halves.type(ir.Undefined), [*range(2 * LANES)])
        upper = [i // 2 if i % 2 else 2 * LANES + i for i in range(2 * LANES)]
        return b.bitcast(_shuffle(b, wide, wide.type(None), upper), _VECTOR)
    return b.bitcast(b.shl(b.zext(halves, _INTEGERS), _INTEGERS([16] * LANES)), _VECTOR)


def _read_levels(b: Any, bits: int, address: Any) -> Any:
    """LANES integers of `bits` bits each, packed from the low end, as MLX stores them."""
    if bits == 8:
        return b.zext(_load(b, address, ir.VectorType(_I8, LANES)), _INTEGERS)
    # Each lane takes a word that holds its bits and lies within the data, then shifts them down.
    size = LANES * bits // 8
    width = min(size, 4)
    per_word = 8 if bits <= 4 else 4
    starts = [min(first * bits // 8, size - width) for first in range(0, LANES, per_word)]
    packed = _INTEGERS(None)
    for index, start in enumerate(starts):
        word = _load(b, b.add(address, _I64(start)), ir.IntType(8 * width))
        packed = b.insert_element(packed, b.zext(word, _I32), _I32(index))
    spread = _shuffle(b, packed, packed, [lane // per_word for lane in range(LANES)])
    shifts = [lane * bits - 8 * starts[lane // per_word] for lane in range(LANES)]
    return b.and_(b.lshr(spread, _INTEGERS(shifts)), _INTEGERS([2**bits - 1] * LANES))


def _add_lanes(b: Any, *four: Any) -> Any:
    """The totals of four vectors. Shuffles are cheapest within groups of four lanes."""

    def fold(left: Any, right: Any, *patterns: list[int]) -> Any:
        groups = range(0, LANES, 4)
        masks = [[group + lane for group in groups for lane in lanes] for lanes in patterns]
        return b.fadd(*(_shuffle(b, left, right, mask) for mask in masks))

    n = LANES
    pairs = [fold(*four[i : i + 2], [0, n, 1, n + 1], [2, n + 2, 3, n + 3]) for i in (0, 2)]
    totals = fold(pairs[0], pairs[1], [0, 1, n, n + 1], [2, 3, n + 2, n + 3])
    while n > 4:
        n //= 2
        totals = b.fadd(*(_shuffle(b, totals, totals, [*range(at, at + n)]) for at in (0, n)))
    return totals


def _write_totals(b: Any, places: list[Any], totals: list[Any], columns: Any, start: Any) -> None:
    def write(values: list[Any], column: int) -> None:
        rows = [(b.add(at, _I64(4 * column)), x) for at, x in zip(places, values, strict=True)]
        with b.if_else(b.icmp_signed("==", start, _I64(0))) as (first, later):
            with first:
                for place, value in rows:
                    _store(b, place, value)
            with later:
                for place, value in rows:
                    _store(b, place, b.fadd(value, _load(b, place, value.type)))

    with b.if_else(b.icmp_signed(">=", columns, _I64(COLUMNS)), likely=True) as (whole, part):
        with whole:
            write(totals, 0)
        with part:
            for j in _TILE[:-1]:
                with b.if_then(b.icmp_signed("<", _I64(j), columns)):
                    write([b.extract_element(row, _I32(j)) for row in totals], j)


def _for_each_height(b: Any, rows: Any, most: int, emit: Callable[[int], None]) -> None:
    """Emit a version for each number of rows up to `most`, and run the one that `rows` names."""
    after = b.append_basic_block()
    switch = b.switch(rows, after)
    for height in range(1, most + 1):
        block = b.append_basic_block()
        switch.add_case(_I64(height), block)
        b.position_at_end(block)
        emit(height)
        b.branch(after)
    b.position_at_end(after)


@contextmanager
def _loop(b: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    with cgutils.for_range_slice(b, start, stop, _I64(step)) as (index, _):
        yield index


def _prefetch(b: Any, address: Any) -> None:
    pointer = b.inttoptr(address, _I8.as_pointer())
    _call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


def _row(b: Any, strided: Any, index: Any) -> Any:
    address, stride = cgutils.unpack_tuple(b, strided)
    return b.add(address, b.mul(_I64(index) if isinstance(index, int) else index, stride))


def _at(b: Any, address: Any, index: Any, size: int) -> Any:
    return b.add(address, b.mul(index, _I64(size)))


def _vector_at(b: Any, address: Any, index: int) -> Any:
    return b.add(address, _I64(4 * LANES * index))


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _store(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _variable(b: Any, value: Any) -> Any:
    return cgutils.alloca_once_value(b, value)


def _shuffle(b: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(lanes))


def _splat(b: Any, value: Any, lanes: int = LANES) -> Any:
    first = b.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return _shuffle(b, first, first, [0] * lanes)


def _like(x: Any, number: float) -> Any:
    """A constant of the type of `x`."""
    return x.type([number] * LANES if isinstance(x.type, ir.VectorType) else number)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    return _intrinsic(b, "fmuladd", x, y, z)


def _intrinsic(b: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    return _call(b, f"llvm.{name}.{'f32' if kind == _FLOAT else f'v{LANES}f32'}", kind, *values)


def _call(b: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)
