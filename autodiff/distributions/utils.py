"""Helpers for writing distributions, under PyTorch's names."""

import functools
import math
from collections.abc import Callable
from typing import Any

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.errors import InputError
from autodiff.grad_mode import enable_grad
from autodiff.laws.base import EULER
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.shape.diagonals import tril_indices
from autodiff.random import randn

__all__ = [
    "broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits", "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]  # fmt: skip
euler_constant = EULER


class lazy_property:
    """A property that is computed at its first use, with gradients on, and then stored on the instance."""

    def __init__(self, wrapped: Callable[[Any], Any]) -> None:
        self.wrapped = wrapped
        functools.update_wrapper(self, wrapped)  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with enable_grad():
            value = self.wrapped(instance)
        setattr(instance, self.wrapped.__name__, value)
        return value


class derived(lazy_property):
    """A property that an instance may set. Until then it is computed at each use, and so follows the parameters."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self.wrapped(instance)


def _broadcast(name: str, tensors: list[Tensor]) -> list[Tensor]:
    shapes = {x.shape for x in tensors} - {()} or {()}
    shape = shapes.pop() if len(shapes) == 1 else check_broadcast(name, *(x.shape for x in tensors))
    if on_gpu := [x for x in tensors if x.is_cuda]:
        tensors = [x if x.ndim else x.to(on_gpu[0].device) for x in tensors]
    return [x if x.shape == shape else x.expand(shape) for x in tensors]


def broadcast_parameters(name: str, *values: Any) -> list[Tensor]:
    """Numbers, lists and tensors as float tensors of one shape and dtype. Errors give the `name`."""
    return _broadcast(name, promoted(values, to_float=True))


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors and numbers as tensors of one shape. Tensors keep their dtypes, and numbers take that of the first."""
    like = next((x for x in values if isinstance(x, Tensor)), None)
    if like is None:
        return tuple(broadcast_parameters("broadcast_all", *values))
    # A fraction beside integers is not truncated.
    tensors = [x if isinstance(x, Tensor) else promoted((x, like))[0] for x in values]
    return tuple(_broadcast("broadcast_all", tensors))


def _sum_rightmost(value: Tensor, dim: int) -> Tensor:
    """The sum over the last `dim` axes, which may be none."""
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Any, dtype: Any, device: Any) -> Tensor:
    return randn(shape, dtype=dtype, device=device)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid of log odds if `is_binary`, and otherwise the softmax over the last axis."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities limited to [eps, 1 - eps], for the precision eps of their dtype."""
    eps = float(dtypes.float_info(probs.dtype).eps)
    return probs.clamp(eps, 1 - eps)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The log odds if `is_binary`, and otherwise the logarithms, of `clamp_probs(probs)`."""
    clamped = clamp_probs(probs)
    return clamped.log() - (-clamped).log1p() if is_binary else clamped.log()


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements (..., k) of matrices (..., n, n) on and below diagonal number `diag`, row by row."""
    size = mat.shape[-1]
    if not -size <= diag < size:
        raise InputError(f"tril_matrix_to_vec: a matrix of size {size} has no diagonal {diag}")
    rows, columns = tril_indices(size, size, diag, device=mat.device)
    return mat[..., rows, columns]


def triangle_size(count: int, diag: int) -> int:
    """The size of the matrix that has `count` elements on and below diagonal number `diag`."""
    for size in range(max(math.isqrt(2 * count) - diag - 1, 0), math.isqrt(2 * count) + abs(diag) + 2):
        if sum(min(max(row + diag + 1, 0), size) for row in range(size)) == count and -size <= diag < size:
            return size
    raise InputError(f"no square matrix has {count} elements on and below its diagonal {diag}")


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros above that diagonal."""
    size = triangle_size(vec.shape[-1], diag)
    rows, columns = tril_indices(size, size, diag, device=vec.device)
    flat = vec.new_zeros(*vec.shape[:-1], size * size).index_copy(-1, rows * size + columns, vec)
    return flat.unflatten(-1, (size, size))
