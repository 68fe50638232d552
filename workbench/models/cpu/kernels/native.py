"""How kernels are compiled, cached on disk and given their arguments.

A kernel is a C function `kernel(arguments, task)` that does one share of an operation.
`arguments` is the address of NUMBERS float64 values followed by the operands, each of which is
OPERAND_WORDS int64 values: an address, four sizes and four strides in bytes.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.sampling.kernels.compiling import build

NUMBERS = 5
OPERAND_WORDS = 9
LITERAL = object()

_OPTIONS = {"error_model": "numpy", "_nrt": False}


def routine(function: Callable[..., Any], fastmath: Any = False) -> Any:
    """Compile `function` for use inside kernels."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, fastmath=fastmath, **wrappers, **_OPTIONS)


def compiled(function: Any, signature: Any, variant: object = "") -> Any:
    """`function` as a C function, from the disk cache if it is there.

    Numba checks only the function's own file for changes, and processes that add different
    variants to one cache index at once can mix them up. A name for each build avoids both.
    """
    function.__qualname__ = f"{function.__name__}_{variant}_{_build(function.__code__.co_filename)}"
    return build(partial(numba.cfunc, signature, **_OPTIONS), function)


def kernel(function: Callable[[int, int], None], variant: object = "") -> Any:
    """`function(arguments, task)` compiled; programs call it by its `.address`."""
    return compiled(function, types.void(types.int64, types.int64), variant)


def address_of(array: np.ndarray) -> int:
    """Where `array` starts in memory."""
    return array.__array_interface__["data"][0]


def cpu_features() -> str:
    """The instruction set extensions that Numba compiles for, as in "+avx2,-avx512f"."""
    chosen = numba.config.CPU_FEATURES
    return binding.get_host_cpu_features().flatten() if chosen is None else chosen


@cache
def _build(source: str) -> str:
    paths = Path(source), Path(__file__), Path(__file__).with_name("simd.py")
    sources = [path.read_bytes() for path in paths]
    return hashlib.sha256(b"".join([*sources, cpu_features().encode()])).hexdigest()[:12]


def emitted(returns: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM IR, callable from kernels.

    A parameter declared as LITERAL must be a constant, and reaches `emit` as a Python value.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True)
            values = [
                kind.literal_value
                if wanted is LITERAL
                else context.cast(builder, value, kind, wanted)
                for (value, kind), wanted in zip(given, parameters, strict=True)
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        def declare(_: Any, *given: Any) -> Any:
            return returns(types.StarArgTuple.from_types(given)), generate

        return intrinsic(prefer_literal=True)(declare)

    return define


def _pointer_to(kind: Any, element: ir.Type) -> Any:
    def cast(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, element.as_pointer())

    return emitted(types.CPointer(kind), types.int64)(cast)


# Each turns an address into something to index, with no bounds.
floats = _pointer_to(types.float32, ir.FloatType())
numbers = _pointer_to(types.float64, ir.DoubleType())
words = _pointer_to(types.int64, ir.IntType(64))
octets = _pointer_to(types.uint8, ir.IntType(8))


@emitted(types.int64, LITERAL)
def stack_floats(builder: Any, count: int) -> Any:
    """The address of `count` floats on the calling kernel's stack."""
    space = cgutils.alloca_once(builder, ir.FloatType(), count)
    space.align = 64
    return builder.ptrtoint(space, ir.IntType(64))


class Operand(NamedTuple):
    """A strided array of four dimensions. One that was left out is all zeros."""

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


@routine
def operand(arguments: int, index: int) -> Operand:
    """A kernel's operand number `index`."""
    w = words(arguments + 8 * (NUMBERS + OPERAND_WORDS * index))
    return Operand(w[0], (w[1], w[2], w[3], w[4]), (w[5], w[6], w[7], w[8]))


@routine
def row_at(array: Operand, i: int, j: int, k: int) -> int:
    """The address of `array[i, j, k]`."""
    return array.address + i * array.strides[0] + j * array.strides[1] + k * array.strides[2]


@routine
def stored_rows(
    data: Operand, scales: Operand, biases: Operand, i: int, j: int, k: int, group_shift: int
) -> tuple[int, ...]:
    """The rows from `data[i, j, k]` on, as the tiles of `simd.py` take them."""
    scale, bias = row_at(scales, i, j, k), row_at(biases, i, j, k)
    return row_at(data, i, j, k), data.strides[2], scale, bias, scales.strides[2], group_shift
