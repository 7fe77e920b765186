"""Matrix products over the pairs that a mask leaves visible, which are those where it is not -inf."""

import numpy as np


def masked_matmul(a: np.ndarray, b: np.ndarray, mask: np.ndarray, *, hides_results: bool) -> np.ndarray:
    """a @ b, with 0 for the hidden results or else without the hidden elements of a. A visible infinity gives NaN."""
    visible, zero = mask != -np.inf, a.dtype.type(0)
    if hides_results:
        return np.where(visible, np.matmul(a, b), zero)
    is_finite, visible = np.isfinite(b), np.broadcast_to(visible, (*mask.shape[:-1], a.shape[-1]))
    reached = np.matmul(visible.astype(a.dtype), np.logical_not(is_finite).astype(a.dtype)) > 0
    return np.where(reached, a.dtype.type(np.nan), np.matmul(np.where(visible, a, zero), np.where(is_finite, b, zero)))
