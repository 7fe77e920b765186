"""Moving values between the channels and the pixels of images."""

import math

import numpy as np

from autodiff.kernels.stencils import Shuffle


def shuffle(x: np.ndarray, *, moves: Shuffle) -> np.ndarray:
    """(N, C, *spatial) as (N, *moves.after)."""
    runs = np.moveaxis(x, 1, -1).reshape(-1, math.prod(moves.block) or 1)[:, moves.places()]
    return np.moveaxis(runs.reshape(len(x), *moves.after[1:], moves.after[0]), -1, 1)
