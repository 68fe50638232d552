"""Finding, sizing and copying the arrays inside any object."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

T = TypeVar("T")


def _walk(value: Any, seen: set[int]) -> Iterator[mx.array | np.ndarray]:
    if value is None or isinstance(value, int) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, mx.array | np.ndarray):
        yield value
    elif isinstance(value, list | tuple | deque | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item, seen)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _walk(vars(value), seen)


def arrays_in(value: object) -> list[mx.array]:
    """Every MLX array reachable through containers and attributes, once each."""
    return [array for array in _walk(value, set()) if isinstance(array, mx.array)]


def bytes_in(value: object) -> int:
    """The size of every MLX and NumPy array reachable from `value`."""
    return sum(array.nbytes for array in _walk(value, set()))


def evaluated(value: T) -> T:
    """`value`, with no lazy graph left in it, so that another thread may use it."""
    mx.eval(arrays_in(value))
    return value


def with_arrays(value: T, change: Callable[[mx.array], mx.array]) -> T:
    """A deep copy of `value` in which `change` has replaced each MLX array."""
    return copy.deepcopy(value, {id(array): change(array) for array in arrays_in(value)})


def compact(array: mx.array) -> mx.array:
    """A copy in a buffer of its own size.

    A slice keeps its parent alive, and `mx.contiguous` lets it when the excess is small.
    """
    return mx.concatenate([array, array[:0]]) if array.ndim else copy.copy(array)
