"""Finding, sizing and copying the arrays inside any object."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

T = TypeVar("T")
_ARRAYS, _SEQUENCES, _SCALARS = (mx.array, np.ndarray), (list, tuple, deque), (int, type(None))


def _walk(value: Any) -> list[Any]:
    found, seen, stack = [], set(), [value]
    while stack:
        item = stack.pop()
        if isinstance(item, _SCALARS) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, _ARRAYS):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            stack += reversed(item)
        elif isinstance(item, dict):
            stack += reversed(item.values())
        elif hasattr(item, "__dict__") and not callable(item):
            stack += reversed(vars(item).values())
    return found


def arrays_in(value: object) -> list[mx.array]:
    """Every MLX array reachable through containers and attributes, once each."""
    return [array for array in _walk(value) if isinstance(array, mx.array)]


def bytes_in(value: object) -> int:
    """The size of every MLX and NumPy array reachable from `value`."""
    return sum(array.nbytes for array in _walk(value))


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
