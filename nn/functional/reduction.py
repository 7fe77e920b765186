"""What the losses share: checks of their operands, and the reduction of a loss per element to one number."""

import warnings

from autodiff import Tensor, broadcast_tensors, dtypes, where
from autodiff.conventions import pytorch
from autodiff.core import Operand, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.ops.elementwise import check_broadcast, promoted

from ..objective.terms import marked, needs_marks


def check_reduction(name: str, reduction: str) -> None:
    """Raise unless `reduction` is one that every loss has."""
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """`reduction`, unless one of PyTorch's two older switches is given. It also had an older name for the mean."""
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    if isinstance(size_average, str) and not pytorch.lenient_losses:
        raise TypeError(f"a loss got {size_average!r} in the place of size_average: write reduction={size_average!r}")
    reduction = (
        "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"
    )
    warnings.warn(f"size_average and reduce are deprecated: pass reduction={reduction!r}", stacklevel=3)
    return reduction


def paired(name: str, input: Tensor, target: Tensor) -> list[Tensor]:
    """Both as floats of one dtype. Their shapes must be equal: broadcasting (N, 1) with (N,) gives a wrong loss."""
    pair = [input, target]
    both_tensors = isinstance(input, Tensor) and isinstance(target, Tensor)
    if not (both_tensors and input._array.dtype is target._array.dtype and input._array.dtype in dtypes.KERNEL_FLOATS):
        pair = promoted(pair, to_float=True)
        if pair[0].dtype in dtypes.COMPLEX:
            raise DtypeError(f"{name}: expected real numbers, got {pair[0].dtype}; pass view_as_real of each")
    if pair[0]._array.shape != pair[1]._array.shape:
        problem = f"{name}: the input has shape {pair[0].shape}, but the target has shape {pair[1].shape}"
        if not pytorch.lenient_losses or name.startswith("binary_cross_entropy"):
            raise InputError(f"{problem}; reshape or expand one of them")
        if name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"):
            warnings.warn(f"{problem}. Broadcasting them is likely to give a wrong loss", stacklevel=3)
        return list(broadcast_tensors(*pair))
    return pair


def fitting(name: str, weight: Operand, losses: Tensor, what: str = "a weight") -> Tensor:
    """A weight in the dtype of `losses`, which it must broadcast to."""
    weight = as_operand(weight)
    if check_broadcast(name, weight.shape, losses.shape) != losses.shape and not pytorch.lenient_losses:
        raise InputError(f"{name}: {what} of shape {weight.shape} does not fit the shape {losses.shape}")
    return weight.to(losses.dtype)


def mean_over(losses: Tensor, count: Tensor | int) -> Tensor:
    """The sum of `losses` over the number or the weight of those that count; 0 if none does.

    Ranks and batches pool such a mean by its `count`.
    """
    total = losses.sum()
    if isinstance(count, Tensor):
        mean = where(count == 0, 0, total / where(count == 0, 1, count))
    else:
        mean = total / max(count, 1)
    return marked("loss", mean, "mean", count, losses) if needs_marks() else mean


def reduced(name: str, losses: Tensor, reduction: str, weight: Operand | None = None) -> Tensor:
    """The mean or the sum of losses · weight, or with "none" each of them."""
    check_reduction(name, reduction)
    if weight is not None:
        losses = losses * fitting(name, weight, losses)
    loss = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
    return marked(name, loss, reduction, losses.numel(), losses) if needs_marks() else loss
