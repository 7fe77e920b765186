"""Tools for all of a model's parameters at once: clipping their gradients, penalties, and flattening."""

import inspect
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator

import autodiff as ad
from autodiff.conventions import pytorch
from autodiff.core import Tensor, mode
from autodiff.dtypes import FALLBACK, LAYER_FLOATS
from autodiff.ops.declare import in_fallback
from autodiff.ops.index.writes import assign
from autodiff.ops.neural.clipping import scale_each, sum_of_squares
from autodiff.ops.reduce.statistics import vector_norm

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm", "l1_penalty",
    "l2_penalty", "parameters_to_vector", "vector_to_parameters",
]  # fmt: skip

Tensors = Tensor | Iterable[Tensor]


def _total(terms: list[Tensor]) -> Tensor:
    return ad.stack(terms).sum() if terms else ad.zeros(())


def _suit_kernels(tensors: list[Tensor]) -> bool:
    """Whether there are tensors, and all have one float dtype that kernels take."""
    kinds = {tensor.dtype for tensor in tensors}
    return len(kinds) == 1 and kinds.pop() in LAYER_FLOATS


def _listed(tensors: Tensors, name: str) -> list[Tensor]:
    """The tensors as a list. An iterator that something else has used up raises, since it would leave all out."""
    had_ended = inspect.isgenerator(tensors) and inspect.getgeneratorstate(tensors) == inspect.GEN_CLOSED
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for item in listed:
        if not isinstance(item, Tensor):
            raise TypeError(f"{name}: expected tensors, such as model.parameters(); got {type(item).__name__}")
    if not listed and isinstance(tensors, Iterator):
        problem = f"{name}: the iterator of parameters is empty; was it used up before? A list can be used again"
        # These three do not show whether they had ended, and are how parameters are commonly picked and joined.
        if not pytorch.lenient_optimizers and (had_ended or isinstance(tensors, filter | map | itertools.chain)):
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=3)
    return listed


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [gradient for parameter in dict.fromkeys(parameters) if (gradient := parameter.grad) is not None]


def _check_limit(limit: float | Tensor, name: str) -> None:
    if not isinstance(limit, Tensor) and not limit >= 0 and not pytorch.lenient_optimizers:
        raise ValueError(f"{name}: the limit must be 0 or more, got {limit}")


def get_total_norm(
    tensors: Tensors, norm_type: float | str = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    """The norm of the tensors' norms: for `norm_type` above 0, that of all their elements as one vector.

    The result has no axes and no history, and is float32 for 16-bit tensors. `foreach` has no effect.
    """
    order, listed = float(norm_type), _listed(tensors, "get_total_norm")
    with ad.no_grad():
        if order == 2 and _suit_kernels(listed):
            total = sum_of_squares(*listed).sqrt().to(FALLBACK[listed[0].dtype])
        else:
            norms = [vector_norm(in_fallback(x), order) for x in listed if x.numel()]
            total = vector_norm(ad.stack(norms), order) if norms else ad.zeros(())
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"the total norm of order {order} is non-finite ({total.item()}), so it cannot be clipped")
    return total


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float | Tensor, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Multiply each gradient in place by min(1, max_norm / (total_norm + 1e-6))."""
    _check_limit(max_norm, "clip_grads_with_norm_")
    _clip(_gradients(_listed(parameters, "clip_grads_with_norm_")), max_norm, total_norm)


def _clip(gradients: list[Tensor], max_norm: float | Tensor, total_norm: Tensor) -> None:
    gradients = list(dict.fromkeys(gradients))
    with ad.no_grad():
        factor = ad.minimum(max_norm / (total_norm + 1e-6), 1.0)
        if not (factor.ndim or mode.handlers) and factor.is_cpu and factor.item() == 1:
            return
        if _suit_kernels(gradients) and not factor.ndim:
            factor = factor.to(FALLBACK[gradients[0].dtype])
            for gradient, scaled in zip(gradients, scale_each(factor, *gradients), strict=True):
                assign(gradient, scaled, "clipping")
        else:
            for gradient in gradients:
                gradient.mul_(factor)


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their total norm is at most `max_norm`, and return the norm they had."""
    _check_limit(max_norm, "clip_grad_norm_")
    gradients = _gradients(_listed(parameters, "clip_grad_norm_"))
    total = get_total_norm(gradients, norm_type, error_if_nonfinite)
    _clip(gradients, max_norm, total)
    return total


clip_grad_norm = clip_grad_norm_
"""The older name of `clip_grad_norm_`."""


def clip_grad_value_(parameters: Tensors, clip_value: float | Tensor, foreach: bool | None = None) -> None:
    """Clamp each element of each gradient in place to [-clip_value, clip_value]."""
    _check_limit(clip_value, "clip_grad_value_")
    with ad.no_grad():
        for gradient in _gradients(_listed(parameters, "clip_grad_value_")):
            gradient.clamp_(-clip_value, clip_value)


def l1_penalty(parameters: Tensors, weight: float | Tensor = 1.0) -> Tensor:
    """weight·Σ|θ|, a term for the loss that adds weight·sign θ to each gradient."""
    return weight * _total([abs(in_fallback(x)).sum() for x in dict.fromkeys(_listed(parameters, "l1_penalty"))])


def l2_penalty(parameters: Tensors, weight: float | Tensor = 1.0) -> Tensor:
    """½·weight·Σ|θ|², a term for the loss that adds weight·θ to each gradient, as SGD's `weight_decay` does."""
    distinct = map(in_fallback, dict.fromkeys(_listed(parameters, "l2_penalty")))
    return weight / 2 * _total([(ad.view_as_real(x) if x.is_complex() else x).square().sum() for x in distinct])


def parameters_to_vector(parameters: Tensors) -> Tensor:
    """The elements of all parameters as one new vector, through which gradients flow."""
    return ad.cat([parameter.reshape(-1) for parameter in _listed(parameters, "parameters_to_vector")])


def vector_to_parameters(vec: Tensor, parameters: Tensors) -> None:
    """Copy consecutive pieces of a vector into the parameters, which keep their dtypes."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vector_to_parameters: expected a tensor, got {type(vec).__name__}")
    listed = _listed(parameters, "vector_to_parameters")
    sizes = [parameter.numel() for parameter in listed]
    if vec.shape != (sum(sizes),):
        raise ValueError(f"vector_to_parameters: expected a vector of shape {(sum(sizes),)}, got {vec.shape}")
    with ad.no_grad():
        for parameter, piece in zip(listed, vec.split(sizes), strict=True):
            parameter.copy_(piece.reshape(parameter.shape))
