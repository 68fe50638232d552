"""The matrix product x @ weights.T, reading the weights where and as they are stored."""

from functools import cache
from typing import Any

from workbench.models.cpu.kernels.native import (
    floats,
    kernel,
    numbers,
    operand,
    row_at,
    stack_floats,
    stored_rows,
)
from workbench.models.cpu.kernels.simd import (
    COLUMNS,
    LANES,
    ROWS,
    SMALLEST_GROUP,
    Format,
    dot_tile,
    prefetch,
    unpack_tile,
)
from workbench.models.cpu.kernels.threads import THREADS

_BLOCK_FLOATS = 80 * 1024  # Of x in one task, to stay in the second cache.
_TASK_WEIGHTS = 256 * 1024  # Enough that claiming a task and starting its reads cost little.


def task_shape(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """The rows and columns of the product that each task computes."""
    height = _share(rows, -(-rows // max(_BLOCK_FLOATS // depth, 6 * ROWS)), ROWS)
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
    # Tall tiles convert 16-bit floats for free. Other weights are converted once, into a panel,
    # if there are more than `direct_rows`.
    direct = stored == "float32" or (isinstance(stored, str) and LANES == 16)
    direct_rows = 2 * ROWS if isinstance(stored, str) or (stored, LANES) == (4, 16) else ROWS
    # Weights are taken `wide` rows by at most `deep` at a time, so that a tile's rows of x stay
    # in the first cache, and the panel with them.
    wide, deep = (4 * COLUMNS, 1536) if direct else (2 * COLUMNS, 576)
    panel_floats = wide * deep

    def multiply(arguments: int, task: int) -> None:
        given = numbers(arguments)
        height, width, shift = int(given[0]), int(given[1]), int(given[2])
        out, x, weights = operand(arguments, 0), operand(arguments, 1), operand(arguments, 2)
        scales, biases = operand(arguments, 3), operand(arguments, 4)
        experts = operand(arguments, 5).address
        depth, stride, panel = x.shape[3], weights.strides[2], stack_floats(panel_floats)
        chunk = -(-depth // (-(-depth // deep) * SMALLEST_GROUP)) * SMALLEST_GROUP
        block, strip = divmod(task, -(-out.shape[3] // width))
        top, block_end = block * height, min((block + 1) * height, out.shape[2])
        left, right = strip * width, min((strip + 1) * width, out.shape[3])

        while top < block_end:
            bottom, expert = block_end, 0
            if experts:  # Take the run of rows that go to one expert.
                bottom, expert = top + 1, int(floats(experts)[top])
                while bottom < block_end and floats(experts)[bottom] == expert:
                    bottom += 1
            unpacks = not direct and bottom - top > direct_rows
            tiles = -(-(bottom - top) // ROWS)
            low, taller = divmod(bottom - top, tiles)  # Even heights, since low tiles are slow.
            # Later weights are fetched evenly over the arithmetic on these, which hides the wait.
            pace = -(-COLUMNS * stride // (tiles * (depth // LANES)))
            for column in range(left, right, wide):
                columns = min(wide, right - column)
                source = stored_rows(weights, scales, biases, 0, expert, column, shift)
                ahead = source[0] + wide * stride
                for groups in source[2:4]:  # Scales and biases, if any.
                    prefetch(groups + wide * source[4], wide * source[4])
                for start in range(0, depth, chunk):
                    stop = min(start + chunk, depth)
                    floated = panel - 4 * start, 4 * chunk, 0, 0, 0, 0
                    if unpacks:
                        unpack_tile(stored, floated[:2], source, columns, start, stop)
                    for tile in range(tiles):
                        row, rows = top + tile * low + min(tile, taller), low + (tile < taller)
                        to = row_at(out, 0, 0, row) + 4 * column, out.strides[2]
                        xs, fetch = (row_at(x, 0, 0, row), x.strides[2]), (ahead, pace)
                        if unpacks:
                            dot_tile("float32", to, xs, rows, floated, columns, start, stop, fetch)
                        else:
                            dot_tile(stored, to, xs, rows, source, columns, start, stop, fetch)
                        ahead += pace * ((stop - start) // LANES) * (wide // COLUMNS)
            top = bottom

    return kernel(multiply, stored)


@cache
def embed(stored: Format) -> Any:
    """Rows of the weights, as floats. A task is one row.

    Numbers: log2 of the quantization group. Operands: out [M, K], indices [M], then as `matmul`.
    """

    def look_up(arguments: int, task: int) -> None:
        out, weights = operand(arguments, 0), operand(arguments, 2)
        scales, biases = operand(arguments, 3), operand(arguments, 4)
        index, rows = int(floats(operand(arguments, 1).address)[task]), weights.shape[2]
        index = min(max(index + rows if index < 0 else index, 0), rows - 1)
        source = stored_rows(weights, scales, biases, 0, 0, index, int(numbers(arguments)[0]))
        unpack_tile(stored, (row_at(out, 0, 0, task), 0), source, 1, 0, out.shape[3])

    return kernel(look_up, stored)
