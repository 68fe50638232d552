"""The innermost loops, written as generic LLVM vectors, which compile for any processor.

Python loops here unroll into registers; only `_loop` is a loop at run time. Addresses and
strides are in bytes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import factorial, log
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from workbench.models.cpu.native import LITERAL, cpu_features, emitted

# A tile's ROWS x COLUMNS sums, with its inputs, fill the vector registers.
LANES, ROWS = (16, 6) if "+avx512f" in cpu_features() else (8, 3)
COLUMNS = 4

# How a weight is stored: a float type's name, or the bits of an affine-quantized one.
Format = str | int

_FLOAT, _I8, _I16, _I32, _I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
_VECTOR = ir.VectorType(_FLOAT, LANES)
_INTEGERS = ir.VectorType(_I32, LANES)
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
    readers = _weight_readers(b, stored, weights, columns)

    def emit(height: int) -> None:
        sums = [[_variable(b, _VECTOR(None)) for _ in readers] for _ in range(height)]
        with _loop(b, start, stop, LANES) as k:
            _prefetch(b, ahead, b.udiv(b.sub(k, start), _I64(LANES)), stored)
            inputs = [_load(b, _at(b, _row(b, x, i), k, 4), _VECTOR) for i in range(height)]
            for j, read in enumerate(readers):
                weight = read(k)
                for value, row in zip(inputs, sums, strict=True):
                    b.store(_fma(b, value, weight, b.load(row[j])), row[j])
        for i, row in enumerate(sums):
            totals = _add_lanes(b, *map(b.load, row))
            _write_totals(b, _row(b, out, i), totals, columns, start)

    _for_each_height(b, rows, emit)


@emitted(types.void, LITERAL, _STRIDED, _WEIGHTS, _INT, _INT, _INT)
def unpack_tile(b: Any, stored: Format, *arguments: Any) -> None:
    """Set out[j, start:stop] to that part of weights[j], as floats."""
    out, weights, columns, start, stop = arguments
    readers = _weight_readers(b, stored, weights, columns)
    with _loop(b, start, stop, LANES) as k:
        for j, read in enumerate(readers):
            _store(b, _at(b, _row(b, out, j), k, 4), read(k))


@emitted(types.void, LITERAL, _STRIDED, _STRIDED, _INT, _STRIDED, _INT)
def mix_tile(b: Any, vectors: int, *arguments: Any) -> None:
    """Add each shares[i, j] * values[j] to out[i], over the rows' first `vectors` vectors."""
    out, shares, rows, values, count = arguments

    def parts(address: Any) -> list[Any]:
        return [_at(b, address, _I64(v), 4 * LANES) for v in range(vectors)]

    def emit(height: int) -> None:
        places = [parts(_row(b, out, i)) for i in range(height)]
        sums = [[_variable(b, _load(b, place, _VECTOR)) for place in row] for row in places]
        with _loop(b, _I64(0), count, 1) as j:
            column = [_load(b, _at(b, _row(b, shares, i), j, 4), _FLOAT) for i in range(height)]
            spread = [_splat(b, share) for share in column]
            for v, place in enumerate(parts(_row(b, values, j))):
                value = _load(b, place, _VECTOR)
                for share, row in zip(spread, sums, strict=True):
                    b.store(_fma(b, share, value, b.load(row[v])), row[v])
        for row_places, row in zip(places, sums, strict=True):
            for place, total in zip(row_places, row, strict=True):
                _store(b, place, b.load(total))

    _for_each_height(b, rows, emit)


@emitted(types.float32, types.float32)
def exp(b: Any, x: Any) -> Any:
    """e**x to float32 precision, without branches, so that loops around it vectorize.

    It is 0 below -87 and stays at e**88 above 88. NaN gives NaN.
    """
    underflows = b.fcmp_ordered("<", x, _FLOAT(-87.0))
    x = b.select(b.fcmp_ordered(">", x, _FLOAT(88.0)), _FLOAT(88.0), x)
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n, and leaves it in the low bits.
    shifted = _fma(b, x, _FLOAT(1 / log(2)), _FLOAT(1.5 * 2**23))
    whole = b.sub(b.bitcast(shifted, _I32), _FLOAT(1.5 * 2**23).bitcast(_I32))
    n = b.sitofp(whole, _FLOAT)
    coarse = 355 / 512  # Few enough bits of ln 2 that n times it is exact.
    r = _fma(b, n, _FLOAT(coarse - log(2)), _fma(b, n, _FLOAT(-coarse), x))
    series = _FLOAT(1 / factorial(7))
    for power in reversed(range(7)):
        series = _fma(b, series, r, _FLOAT(1 / factorial(power)))
    scale = b.bitcast(b.shl(b.add(whole, _I32(127)), _I32(23)), _FLOAT)
    return b.select(underflows, _FLOAT(0.0), b.fmul(series, scale))


def _weight_readers(b: Any, stored: Format, weights: Any, columns: Any) -> list[Any]:
    """For each of a tile's weight rows, `read(k)`, which gives elements k:k + LANES as floats."""
    address, stride, scales, biases, group_stride, group_shift = cgutils.unpack_tuple(b, weights)

    def reader(j: Any) -> Callable[[Any], Any]:
        j = b.select(b.icmp_signed("<", j, columns), j, _I64(0))  # Never read past the last row.
        row = b.add(address, b.mul(j, stride))

        def read(k: Any) -> Any:
            if isinstance(stored, str):
                return _read_floats(b, stored, row, k)
            group = _at(b, b.mul(j, group_stride), b.lshr(k, group_shift), 4)
            scale, bias = (_splat(b, _load(b, b.add(at, group), _FLOAT)) for at in (scales, biases))
            levels = _read_levels(b, stored, _at(b, row, b.udiv(k, _I64(8)), stored))
            return _fma(b, b.sitofp(levels, _VECTOR), scale, bias)

        return read

    return [reader(_I64(j)) for j in range(COLUMNS)]


def _read_floats(b: Any, stored: str, row: Any, k: Any) -> Any:
    if stored == "float32":
        return _load(b, _at(b, row, k, 4), _VECTOR)
    halves = _load(b, _at(b, row, k, 2), ir.VectorType(_I16, LANES))
    if stored == "float16":
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), _VECTOR)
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


def _write_totals(b: Any, address: Any, totals: Any, columns: Any, start: Any) -> None:
    def write(place: Any, value: Any) -> None:
        with b.if_else(b.icmp_signed("==", start, _I64(0))) as (first, later):
            with first:
                _store(b, place, value)
            with later:
                _store(b, place, b.fadd(value, _load(b, place, value.type)))

    with b.if_else(b.icmp_signed("==", columns, _I64(COLUMNS)), likely=True) as (whole, part):
        with whole:
            write(address, totals)
        with part:
            for j in range(COLUMNS - 1):
                with b.if_then(b.icmp_signed("<", _I64(j), columns)):
                    write(b.add(address, _I64(4 * j)), b.extract_element(totals, _I32(j)))


def _for_each_height(b: Any, rows: Any, emit: Callable[[int], None]) -> None:
    """Emit a version for each number of rows up to ROWS, and run the one that `rows` names."""
    after = b.append_basic_block()
    switch = b.switch(rows, after)
    for height in range(1, ROWS + 1):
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


def _prefetch(b: Any, ahead: Any, count: Any, stored: Format) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    bits = stored if isinstance(stored, int) else int(stored[-2:])
    for line in range(0, COLUMNS * LANES * bits // 8, 64):
        address = b.inttoptr(b.add(_row(b, ahead, count), _I64(line)), _I8.as_pointer())
        b.call(prefetch, [address, _I32(0), _I32(3), _I32(1)])


def _row(b: Any, strided: Any, index: Any) -> Any:
    address, stride = cgutils.unpack_tuple(b, strided)
    return b.add(address, b.mul(_I64(index) if isinstance(index, int) else index, stride))


def _at(b: Any, address: Any, index: Any, size: int) -> Any:
    return b.add(address, b.mul(index, _I64(size)))


def _load(b: Any, address: Any, kind: Any) -> Any:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _store(b: Any, address: Any, value: Any) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _variable(b: Any, value: Any) -> Any:
    return cgutils.alloca_once_value(b, value)


def _shuffle(b: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(left, right, ir.VectorType(_I32, len(lanes))(lanes))


def _splat(b: Any, value: Any) -> Any:
    first = b.insert_element(_VECTOR(None), value, _I32(0))
    return _shuffle(b, first, first, [0] * LANES)


def _fma(b: Any, x: Any, y: Any, z: Any) -> Any:
    name = "llvm.fmuladd.f32" if x.type == _FLOAT else f"llvm.fmuladd.v{LANES}f32"
    kind = ir.FunctionType(x.type, [x.type] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), [x, y, z])
