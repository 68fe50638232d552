"""Appending to mlx-lm's `KVCache` through NumPy, which is far quicker than MLX's own writes."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache


class AsWritten(list[Any]):
    """A cache list that is just as its last pass left it, and that no user has seen since.

    MLX copies a shared buffer before it writes. So any array that shares these buffers was made
    after that pass, and reads only the slots in use: the next pass may fill the others in place.
    """


def appended_in_place(layer: Any, keys: np.ndarray, values: np.ndarray) -> bool:
    """Add tokens to a layer of such a list. False if it has no room, or is of another class."""
    if type(layer) is not KVCache or layer.empty() or layer.keys.dtype != mx.float32:
        return False
    start, stop = layer.offset, layer.offset + keys.shape[2]
    if stop > layer.keys.shape[2]:
        return False
    np.asarray(layer.keys)[:, :, start:stop] = keys
    np.asarray(layer.values)[:, :, start:stop] = values
    layer.offset = stop
    return True
