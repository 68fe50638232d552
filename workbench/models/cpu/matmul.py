"""The matrix product x @ weights.T, reading the weights where and as they are stored."""

from functools import cache
from typing import Any

from workbench.models.cpu.native import floats, kernel, numbers, operand, stack_floats
from workbench.models.cpu.simd import COLUMNS, LANES, ROWS, Format, dot_tile, unpack_tile
from workbench.models.cpu.threads import THREADS

_DEPTH = 768  # Floats of a row taken at a time, so that a tile's rows stay in the first cache.
_BLOCK_FLOATS = 56 * 1024  # Of x in one task, to stay in the second cache.
_TASK_WEIGHTS = 256 * 1024  # Enough that claiming a task and starting its reads cost little.

_PANEL = COLUMNS * _DEPTH


def task_shape(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """The rows and columns of the product that each task computes."""
    height = _share(rows, -(-rows // max(_BLOCK_FLOATS // depth, 8 * ROWS)), ROWS)
    rounds = -(-columns * depth // (_TASK_WEIGHTS * THREADS))
    return height, _share(columns, rounds * THREADS, 16)  # Whole cache lines of the output.


def _share(total: int, parts: int, multiple: int) -> int:
    return -(-total // (parts * multiple)) * multiple


@cache
def matmul(stored: Format) -> Any:
    """The kernel for one format of weights.

    Numbers: a task's rows and columns, log2 of the quantization group. Operands: out [M, N],
    x [M, K], weights [E, N, bytes], scales and biases [E, N, groups], and each row's expert [M].
    Every sum is taken in one order, so a row's result does not depend on the other rows.
    """
    # Up to this many rows, converting weights for each tile beats converting them once.
    direct_rows = 2 * ROWS if isinstance(stored, str) else ROWS

    def multiply(arguments: int, task: int) -> None:
        given = numbers(arguments)
        height, width, group_shift = int(given[0]), int(given[1]), int(given[2])
        out, x, weights = operand(arguments, 0), operand(arguments, 1), operand(arguments, 2)
        scales, biases = operand(arguments, 3), operand(arguments, 4)
        experts = operand(arguments, 5).address
        depth, stride, panel = x.shape[3], weights.strides[2], stack_floats(_PANEL)
        chunk = -(-depth // (-(-depth // _DEPTH) * LANES)) * LANES
        block, strip = divmod(task, -(-out.shape[3] // width))
        top, block_end = block * height, min((block + 1) * height, out.shape[2])
        left, right = strip * width, min((strip + 1) * width, out.shape[3])

        while top < block_end:
            bottom, expert = block_end, 0
            if experts:  # Take the run of rows that go to one expert.
                bottom, expert = top + 1, int(floats(experts)[top])
                while bottom < block_end and floats(experts)[bottom] == expert:
                    bottom += 1
            # Later weights are fetched evenly over the arithmetic on these, which hides the wait.
            vectors = -(-(bottom - top) // ROWS) * (depth // LANES)
            pace = -(-COLUMNS * stride // vectors)
            for column in range(left, right, COLUMNS):
                columns = min(COLUMNS, right - column)
                address = weights.address + expert * weights.strides[1] + column * stride
                group = expert * scales.strides[1] + column * scales.strides[2]
                groups = scales.address + group, biases.address + group, scales.strides[2]
                source = (address, stride, *groups, group_shift)
                ahead = address + COLUMNS * stride
                for start in range(0, depth, chunk):
                    stop = min(start + chunk, depth)
                    unpacked = (panel - 4 * start, 4 * chunk, 0, 0, 0, 0)
                    if bottom - top > direct_rows:
                        unpack_tile(stored, unpacked[:2], source, columns, start, stop)
                    for row in range(top, bottom, ROWS):
                        rows = min(ROWS, bottom - row)
                        target = out.address + row * out.strides[2] + 4 * column, out.strides[2]
                        inputs = x.address + row * x.strides[2], x.strides[2]
                        fetch = ahead, pace
                        if bottom - top > direct_rows:
                            dot_tile(
                                "float32",
                                target,
                                inputs,
                                rows,
                                unpacked,
                                columns,
                                start,
                                stop,
                                fetch,
                            )
                        else:
                            dot_tile(
                                stored, target, inputs, rows, source, columns, start, stop, fetch
                            )
                        ahead += pace * ((stop - start) // LANES)
            top = bottom

    return kernel(multiply, stored)
