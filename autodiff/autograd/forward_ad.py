"""Forward mode with dual tensors, each of which carries its tangent. It is `jvp` as a block."""

from typing import NamedTuple

from autodiff import dtypes
from autodiff.core import Tensor, mode
from autodiff.errors import InputError
from autodiff.transforms.forward import Forward

__all__ = ["UnpackedDualTensor", "dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    """A tensor's value, and its tangent or None."""

    primal: Tensor
    tangent: Tensor | None


class dual_level(Forward):
    """The block in which dual tensors live. Keep what `unpack_dual` gives, since they are of no use after it."""


def _innermost_level() -> dual_level | None:
    return next((handler for handler in reversed(mode.handlers) if isinstance(handler, dual_level)), None)


def make_dual(tensor: Tensor, tangent: Tensor, *, level: dual_level | None = None) -> Tensor:
    """A copy of `tensor` that carries `tangent`, of the same shape, through every op."""
    if (level := level or _innermost_level()) is None:
        raise RuntimeError("make_dual: dual tensors exist only inside `with dual_level():`")
    if tangent.shape != tensor.shape or tensor.dtype not in dtypes.INEXACT:
        raise InputError(f"make_dual: a tangent {tangent.shape} does not fit {tensor.dtype} of shape {tensor.shape}")
    return level.lift(level.unwrap([tensor])[0][0].clone(), tangent.to(tensor, copy=True))


def unpack_dual(tensor: Tensor, *, level: dual_level | None = None) -> UnpackedDualTensor:
    """The value of a tensor, and its tangent, which is None if it depends on no dual tensor."""
    if (level := level or _innermost_level()) is None:
        return UnpackedDualTensor(tensor, None)
    (primal,), (tangent,) = level.unwrap([tensor])
    return UnpackedDualTensor(primal, tangent)
