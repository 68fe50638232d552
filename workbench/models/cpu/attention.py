"""Scaled dot-product attention, a block of keys at a time, with a running softmax.

Keys and values come in two parts, the cache as it stands and the new positions, so that the
cache can be read where it lies before anything is written to it.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from workbench.models.cpu.native import (
    Operand,
    floats,
    kernel,
    numbers,
    octets,
    operand,
    routine,
    row_at,
    stack_floats,
)
from workbench.models.cpu.simd import COLUMNS, LANES, ROWS, dot_tile, exp, mix_tile

QUERIES = 96  # In one task. Heads that share keys go together: query = position * group + member.
MAX_HEAD_SIZE = 512
NO_MASK, CAUSAL, BOOLEAN, ADDITIVE = range(4)

_KEYS = 128
_MANY = 32  # Queries that repay transposing the keys.
_STRIP = COLUMNS * LANES
_STRIP_FLOATS = _STRIP * MAX_HEAD_SIZE
_HIDDEN = np.float32(-np.inf)
_LOWEST = np.finfo(np.float32).min
_SCORES, _VECTORS = QUERIES * _KEYS, QUERIES * MAX_HEAD_SIZE


@cache
def attention() -> Any:
    """Numbers: scale, kind of mask, query heads per key head.

    Operands: out and queries [B, H, L, D]; old keys, old values, new keys and new values
    [B, key heads, positions, D]; the mask, which broadcasts to [B, H, L, all keys]; sinks [H].
    A query that may see no key, as in padding, gives zeros.
    """

    def attend(arguments: int, task: int) -> None:
        given = numbers(arguments)
        scale, kind, group = np.float32(given[0]), int(given[1]), int(given[2])
        out, queries = operand(arguments, 0), operand(arguments, 1)
        mask, sinks = operand(arguments, 6), operand(arguments, 7).address
        _, heads, length, size = queries.shape
        width, tiles = out.shape[3], -(-length * group // QUERIES)
        pair, tile = divmod(task, tiles)
        batch, key_head = divmod(pair, heads // group)
        first = (tiles - 1 - tile) * QUERIES  # The last see most keys, so they start first.
        count = min(QUERIES, length * group - first)
        earlier = operand(arguments, 2).shape[2] + operand(arguments, 4).shape[2] - length

        scaled, mixed = stack_floats(_VECTORS), stack_floats(_VECTORS)
        scores, peaks, totals = (
            stack_floats(_SCORES),
            floats(stack_floats(QUERIES)),
            floats(stack_floats(QUERIES)),
        )
        for q in range(count):
            position, head = (first + q) // group, key_head * group + (first + q) % group
            query = floats(row_at(queries, batch, head, position))
            _scale(floats(scaled + 4 * q * size), query, scale, size)
            peaks[q] = floats(sinks)[head] if sinks else _LOWEST
            totals[q] = 1 if sinks else 0
        for i in range(count * width):
            floats(mixed)[i] = 0

        base = 0  # The index, among all keys, of this part's first.
        for part in (2, 4):
            keys, values = operand(arguments, part), operand(arguments, part + 1)
            end = keys.shape[2]
            if kind == CAUSAL:
                end = min(end, earlier + (first + count - 1) // group + 1 - base)
            for start in range(0, end, _KEYS):
                span = min(_KEYS, end - start)
                key_rows = row_at(keys, batch, key_head, start), keys.strides[2]
                value_rows = row_at(values, batch, key_head, start), values.strides[2]
                if count < _MANY:
                    _score_few(scores, scaled, count, size, key_rows, value_rows, span)
                else:
                    _score_many(scores, scaled, count, size, key_rows, span)
                for q in range(count):
                    position, head = (first + q) // group, key_head * group + (first + q) % group
                    row = floats(scores + 4 * q * _KEYS)
                    if kind == CAUSAL:
                        for j in range(max(earlier + position + 1 - base - start, 0), span):
                            row[j] = _HIDDEN
                    elif kind != NO_MASK:
                        _apply_mask(row, span, kind, mask, (batch, head, position, base + start))
                    peak = _largest(row, span, peaks[q])
                    if peak != peaks[q]:
                        fade, so_far = exp(peaks[q] - peak), floats(mixed + 4 * q * width)
                        _scale(so_far, so_far, fade, width)
                        peaks[q], totals[q] = peak, totals[q] * fade
                    totals[q] += _exponentiate(row, span, peak)
                _mix(mixed, scores, count, width, value_rows, span)
            base += keys.shape[2]

        for q in range(count):
            position, head = (first + q) // group, key_head * group + (first + q) % group
            share = np.float32(1 / totals[q] if totals[q] != 0 else 0)
            result = floats(row_at(out, batch, head, position))
            _scale(result, floats(mixed + 4 * q * width), share, width)

    return kernel(attend)


@routine
def _score_few(
    scores: int, queries: int, count: int, size: int, keys: Any, values: Any, span: int
) -> None:
    """Also prefetches the values, which are read next."""
    pace = COLUMNS * values[1] * LANES // size
    for j in range(0, span, COLUMNS):
        block, columns = (keys[0] + j * keys[1], keys[1], 0, 0, 0, 0), min(COLUMNS, span - j)
        ahead = values[0] + j * values[1], pace
        for q in range(0, count, ROWS):
            target = scores + 4 * (q * _KEYS + j), 4 * _KEYS
            inputs = queries + 4 * q * size, 4 * size
            dot_tile(
                "float32", target, inputs, min(ROWS, count - q), block, columns, 0, size, ahead
            )


@routine
def _score_many(scores: int, queries: int, count: int, size: int, keys: Any, span: int) -> None:
    """With the keys transposed, a score stays in one lane, and no lanes need adding up."""
    strip = stack_floats(_STRIP_FLOATS)
    for i in range(count * _KEYS):
        floats(scores)[i] = 0
    for left in range(0, span, _STRIP):
        for j in range(_STRIP):
            key, column = floats(keys[0] + min(left + j, span - 1) * keys[1]), floats(strip + 4 * j)
            for i in range(size):
                column[i * _STRIP] = key[i]
        for q in range(0, count, ROWS):
            target = scores + 4 * (q * _KEYS + left), 4 * _KEYS
            inputs = queries + 4 * q * size, 4 * size
            mix_tile(COLUMNS, target, inputs, min(ROWS, count - q), (strip, 4 * _STRIP), size)


@routine
def _mix(mixed: int, shares: int, count: int, width: int, values: Any, span: int) -> None:
    done = 0
    while done < width:
        wide = width - done >= COLUMNS * LANES
        block = values[0] + 4 * done, values[1]
        for q in range(0, count, ROWS):
            target = mixed + 4 * (q * width + done), 4 * width
            inputs, rows = (shares + 4 * q * _KEYS, 4 * _KEYS), min(ROWS, count - q)
            if wide:
                mix_tile(COLUMNS, target, inputs, rows, block, span)
            else:
                mix_tile(1, target, inputs, rows, block, span)
        done += COLUMNS * LANES if wide else LANES


@routine
def _apply_mask(row: Any, span: int, kind: int, mask: Operand, at: Any) -> None:
    address = row_at(mask, at[0], at[1], at[2])
    if kind == BOOLEAN:
        visible = octets(address + at[3])
        for j in range(span):
            row[j] = row[j] if visible[j] else _HIDDEN
    else:
        added = floats(address + 4 * at[3])
        for j in range(span):
            row[j] += added[j]


@routine
def _scale(out: Any, x: Any, factor: Any, size: int) -> None:
    for i in range(size):
        out[i] = x[i] * factor


@partial(routine, fastmath={"nnan", "nsz"})
def _largest(row: Any, span: int, peak: Any) -> Any:
    for j in range(span):
        peak = row[j] if row[j] > peak else peak
    return peak


@partial(routine, fastmath={"reassoc", "nsz"})
def _exponentiate(row: Any, span: int, peak: Any) -> Any:
    total = np.float32(0)
    for j in range(span):
        share = exp(row[j] - peak)
        row[j] = share
        total += share
    return total
