"""Dropout of elements and of whole channels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from autodiff import Tensor, dtypes
from autodiff.conventions import pytorch
from autodiff.core import as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.ops.declare import accumulating
from autodiff.ops.neural import dropout as ops
from autodiff.ops.neural.activation import SELU_ALPHA, SELU_SCALE
from autodiff.random import draw, in_order_of
from autodiff.random.twister import coin_flips

from .activation import applied

__all__ = ["alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout"]

# The value that SELU tends to, and that alpha dropout puts in place of a dropped one.
_SATURATED = -SELU_ALPHA * SELU_SCALE


def _new_key(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.bit_generator.random_raw(shape).astype(np.int32)


def _dropout(x: Tensor, p: float, mask_axes: int | None) -> Tensor:
    """With `mask_axes`, the mask varies along so many leading axes only."""
    if p == 1:
        return x * 0
    if mask_axes is None or mask_axes >= x.ndim:
        if pytorch.mersenne_twister and x.is_cpu:
            stays = in_order_of(x, partial(draw, partial(coin_flips, p=1 - p), device="cpu"))
            return ops.keep(x, stays, p=p)
        return ops.drop(x, draw(_new_key, (2,)), p=p)
    return x * _dropout(x.new_ones(x.shape[:mask_axes] + (1,) * (x.ndim - mask_axes)), p, None)


@accumulating
def _alpha_dropout(x: Tensor, p: float, mask_axes: int | None) -> Tensor:
    if p == 1:
        return x * 0
    gain = ((1 - p) * (1 + p * _SATURATED**2)) ** -0.5
    return (_dropout(x - _SATURATED, p, mask_axes) + _SATURATED) * (gain * (1 - p))


def check_probability(p: float, name: str) -> None:
    """Raise unless p lies in [0, 1]."""
    if not 0 <= p <= 1:
        raise InputError(f"{name}: p must be a probability, got {p}")


def _in_training(
    name: str, dropping: Callable, input: Tensor, p: float, training: bool, inplace: bool, mask_axes: int | None = None
) -> Tensor:
    check_probability(p, name)
    x = as_operand(input)
    if not training or p == 0:
        return x
    if x.dtype not in dtypes.INEXACT:
        raise DtypeError(f"{name}: expected floats, got {x.dtype}")
    return applied(dropping, x, inplace, float(p), mask_axes)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability `p`, and divide the others by 1 - p."""
    return _in_training("dropout", _dropout, input, p, training, inplace)


def _channel_axes(input: Tensor, rank: int) -> int:
    """How many axes come before the `rank` spatial ones."""
    if input.ndim - rank not in (1, 2):
        raise InputError(f"dropout{rank}d: expected (N, C) or (C,) and then {rank} more axes, got shape {input.shape}")
    return input.ndim - rank


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, L) or (C, L)."""
    return _in_training("dropout1d", _dropout, input, p, training, inplace, _channel_axes(input, 1))


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, H, W). As in PyTorch, fewer axes are read as (N, C, L) or (N, C)."""
    return _in_training("dropout2d", _dropout, input, p, training, inplace, 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    return _in_training("dropout3d", _dropout, input, p, training, inplace, _channel_axes(input, 3))


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for SELU networks: it keeps a mean of 0 and a variance of 1."""
    return _in_training("alpha_dropout", _alpha_dropout, input, p, training, inplace)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of (N, C, *)."""
    return _in_training("feature_alpha_dropout", _alpha_dropout, input, p, training, inplace, 2)
