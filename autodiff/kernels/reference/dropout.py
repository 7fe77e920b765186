"""Dropout. Whether an element stays is a hash of a key and its position in C order, so the key is the whole mask."""

import math
from typing import Any

import numpy as np

from autodiff.kernels.arrays import as_array


def _fold(bits: Any, shift: int) -> Any:
    # The mask makes a signed shift an unsigned one.
    return bits ^ ((bits >> shift) & ((1 << (32 - shift)) - 1))


def _mix(bits: Any) -> Any:
    """A bijection of 32 bits in which each affects all, with the multipliers of Wellons's lowbias32."""
    return _fold(_fold(_fold(bits, 16) * 0x7FEB352D, 15) * (0x846CA68B - 2**32), 16)


def survives(position: Any, first_key: Any, second_key: Any, cut: Any) -> Any:
    """Whether each position stays. All are int32, as arrays or as lanes; positions wrap around at 2³²."""
    return _mix(_mix(position ^ first_key) + second_key) >= cut


def cut_for(p: float) -> int:
    """The int32 that has a share `p` of all others below it."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def dropout_mask(key: np.ndarray, *, shape: tuple[int, ...], p: float) -> np.ndarray:
    """Which elements of `shape` stay, as (..., *shape), for int32 keys of (..., 2)."""
    positions = np.arange(math.prod(shape), like=key).astype(np.int32)
    return survives(positions, key[..., :1], key[..., 1:], cut_for(p)).reshape(key.shape[:-1] + shape)


def dropout(x: np.ndarray, key: np.ndarray, *, p: float) -> np.ndarray:
    """x times 0 with probability p < 1, and else times 1 / (1 - p). The key is int32 of (2,)."""
    positions = np.arange(x.size, like=as_array(x)).astype(np.int32)
    return x * (survives(positions, key[0], key[1], cut_for(p)).reshape(x.shape) * x.dtype.type(1 / (1 - p)))
