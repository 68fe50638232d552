"""The distance between two softmaxes, in one loop over the vocabulary. Importing it compiles."""

from functools import partial

import numpy as np
from numba import njit, types

from workbench.sampling.kernels.compiling import build

_ROW = types.Array(types.float32, 1, "C")
_SERIES_BELOW = 0.125  # Nats. There the series and the plain form both err by about 1e-5 of a term.
_RUN = 256  # Terms summed in float32 before they join a float64 total.


@partial(build, partial(njit, [(_ROW,) * 4], nogil=True, fastmath={"reassoc", "contract"}))
def divergence(
    a: np.ndarray, b: np.ndarray, exp_a: np.ndarray, exp_b: np.ndarray
) -> tuple[float, float, float, float]:
    """KL(p ‖ q), the total variation, and the log of each sum, for logits whose largest is 0.

    KL is summed as p·d - p + q, with d = log(p / q). No term is negative and small ones come from
    a series, so float32 keeps its relative precision however close p and q are.
    """
    real = np.float32
    total_a = total_b = 0.0
    for i in range(len(a)):
        total_a += exp_a[i]
        total_b += exp_b[i]
    to_p, to_q, shift = real(1 / total_a), real(1 / total_b), real(np.log(total_b / total_a))
    kl = moved = 0.0
    for start in range(0, len(a), _RUN):
        kl_run = moved_run = real(0)
        for i in range(np.uint64(start), np.uint64(min(start + _RUN, len(a)))):
            p, q, d = exp_a[i] * to_p, exp_b[i] * to_q, a[i] - b[i] + shift
            series = real(1 / 2) - d * (real(1 / 6) - d * (real(1 / 24) - d * real(1 / 120)))
            term = p * d * d * series if abs(d) < real(_SERIES_BELOW) else p * d - p + q
            kl_run += term if p > 0 else q
            moved_run += abs(p - q)
        kl += float(kl_run)
        moved += float(moved_run)
    return kl, moved / 2, np.log(total_a), np.log(total_b)
