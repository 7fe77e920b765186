"""What the losses share: checks of their operands, and the reduction of a loss per element to one number."""

from autodiff import Tensor, dtypes, where
from autodiff.core import Operand, as_operand
from autodiff.errors import DtypeError, InputError
from autodiff.ops.elementwise import check_broadcast, promoted

from ..objective.terms import marked, needs_marks


def check_reduction(name: str, reduction: str) -> None:
    """Raise unless `reduction` is one that every loss has."""
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"{name}: reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def paired(name: str, input: Tensor, target: Tensor) -> list[Tensor]:
    """Both as floats of one dtype. Their shapes must be equal: broadcasting (N, 1) with (N,) gives a wrong loss."""
    pair = [input, target]
    both_tensors = isinstance(input, Tensor) and isinstance(target, Tensor)
    if not (both_tensors and input._array.dtype is target._array.dtype and input._array.dtype in dtypes.KERNEL_FLOATS):
        pair = promoted(pair, to_float=True)
        if pair[0].dtype in dtypes.COMPLEX:
            raise DtypeError(f"{name}: expected real numbers, got {pair[0].dtype}; pass view_as_real of each")
    if pair[0]._array.shape != pair[1]._array.shape:
        raise InputError(
            f"{name}: the input has shape {pair[0].shape}, but the target has shape {pair[1].shape}; "
            "reshape or expand one of them"
        )
    return pair


def fitting(name: str, weight: Operand, losses: Tensor, what: str = "a weight") -> Tensor:
    """A weight in the dtype of `losses`, which it must broadcast to."""
    weight = as_operand(weight)
    if check_broadcast(name, weight.shape, losses.shape) != losses.shape:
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
