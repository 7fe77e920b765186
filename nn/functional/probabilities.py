"""Softmax with a temperature, and its kin."""

from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.core.tensor import as_operand
from autodiff.ops.tensors.conversion import operands_like
from autodiff.random import draw

__all__ = ["gumbel_softmax", "log_softmax", "softmax", "softmin"]


def _tempered(input: Tensor, dtype: Any, temperature: float, name: str) -> Tensor:
    if not temperature > 0:
        raise ValueError(f"{name}: the temperature must be positive, got {temperature}")
    x = as_operand(input) if dtype is None else as_operand(input).to(dtype)
    return x if temperature == 1 else x / temperature


def _class_dim(x: Tensor, dim: int | None, name: str) -> int:
    """`dim`, or the axis that PyTorch guesses without one, where that guess is the last axis or the channels."""
    if dim is None and x.ndim == 3:
        raise ValueError(f"{name}: say which dim of shape {x.shape} holds the classes")
    return min(x.ndim - 1, 1) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None, temperature: float = 1.0) -> Tensor:
    """exp(x / temperature), scaled to sum to 1 along `dim`."""
    x = _tempered(input, dtype, temperature, "softmax")
    return ad.softmax(x, _class_dim(x, dim, "softmax"))


def softmin(input: Tensor, dim: int | None = None, *, dtype: Any = None, temperature: float = 1.0) -> Tensor:
    """`softmax` of -x: the Gibbs distribution of energies x."""
    x = _tempered(input, dtype, temperature, "softmin")
    return ad.softmax(x * -1.0, _class_dim(x, dim, "softmin"))


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None, temperature: float = 1.0) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    x = _tempered(input, dtype, temperature, "log_softmax")
    return ad.log_softmax(x, _class_dim(x, dim, "log_softmax"))


def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A draw from softmax(logits), relaxed at temperature `tau`. `eps` has no effect.

    If `hard`, the value is one-hot, and the gradient is that of the relaxed draw.
    """
    x = as_operand(logits)
    (noise,) = operands_like(x, draw(lambda rng, shape: rng.gumbel(size=shape), x.shape, device=x.device))
    soft = softmax(x + noise, dim, temperature=tau)
    if not hard:
        return soft
    return ad.zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1.0) + (soft - soft.detach())
