"""Dropout. Backward computes the mask again from its 8-byte key."""

from collections.abc import Sequence

from autodiff import dtypes, kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.kernels import Formula
from autodiff.kernels.reference import dropout as plain
from autodiff.ops.pointwise.conditional import where

_KEEP = Formula(lambda x, stays, scale: x * where(stays, scale, 0), 3)


@primitive(batching="expand")
def dropout_mask(key: Array, *, shape: tuple[int, ...], p: float) -> Array:
    return plain.dropout_mask(key, shape=shape, p=p)


def _drop_samples(batched: Sequence[bool], x: Tensor, key: Tensor, *, p: float) -> Tensor:
    return x * (dropout_mask(key.to(x.device), shape=x.shape[batched[0] :], p=p).to(x.dtype) * (1 / (1 - p)))


@primitive(x=lambda g, key, p: drop(g, key, p=p), structure="linear", on_arrays=True, batching=_drop_samples)
def drop(x: Array, key: Array, *, p: float) -> Array:
    return kernels.dropout(x, key, p=p)


@primitive(x=lambda g, stays, p: keep(g, stays, p=p), structure="linear", on_arrays=True, batching="broadcast")
def keep(x: Array, stays: Array, *, p: float) -> Array:
    """Dropout by a stored mask, for a generator whose draws follow from no key."""
    return kernels.evaluate(_KEEP, x, stays, dtypes.FALLBACK[x.dtype].type(1 / (1 - p)))
