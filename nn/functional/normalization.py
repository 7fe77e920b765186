"""Normalisation over the batch, over groups of channels, and over features."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from autodiff import Tensor, dtypes, kernels
from autodiff.core import ArrayOp, all_writable, as_operand, mode, writable
from autodiff.core.levels import levels
from autodiff.errors import DtypeError, InputError
from autodiff.graph.deferral import measured
from autodiff.kernels import Formula
from autodiff.ops.declare import Dims, accumulating, store
from autodiff.ops.neural import normalization as ops
from autodiff.ops.neural.epilogues import ACTIVATIONS
from autodiff.ops.routes.records import remembered
from autodiff.ops.tensors.conversion import operands_like

__all__ = [
    "batch_norm", "batch_renorm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "normalize",
    "rms_norm",
]  # fmt: skip


_by_batch = functools.partial(measured, ops.batch_norm, activation=None)
_by_groups = functools.partial(measured, ops.group_norm, activation=None)


def _operands(name: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Any]:
    """The three as tensors in the weight's dtype, or in the input's if there is no weight.

    A 16-bit input stays as it is beside float32 parameters.
    """
    model = input if weight is None else weight
    model = model if isinstance(model, Tensor) else as_operand(model)
    if model._array.dtype not in dtypes.FLOATING:
        raise DtypeError(f"{name}: expected floats, got {model.dtype}")
    if not eps >= 0:
        raise InputError(f"{name}: eps cannot be negative, got {eps}")
    if isinstance(input, Tensor) and dtypes.FALLBACK[input._array.dtype] is model._array.dtype:
        return [input, *operands_like(model, weight, bias)]
    return operands_like(model, input, weight, bias)


def _check_channels(name: str, x: Tensor, *per_channel: Tensor | None) -> None:
    channels = x._array.shape[1:2]
    if not channels:
        raise InputError(f"{name}: expected an input of shape (N, C, *), got {x.shape}")
    for values in per_channel:
        if values is not None and (values._array if isinstance(values, Tensor) else values).shape != channels:
            raise InputError(
                f"{name}: an input of shape {x.shape} has {channels[0]} channels, "
                f"but a parameter or statistic has shape {values.shape}"
            )


def _are_ready(x: Any, eps: float, per_channel: Sequence[Any]) -> bool:
    """Whether a kernel can take these operands as they are, which is the usual case, and quicker to check."""
    if not isinstance(x, Tensor) or not isinstance(per_channel[0], Tensor) or not eps >= 0:
        return False
    dtype, channels, own = per_channel[0]._array.dtype, x._array.shape[1:2], x._array.dtype
    for values in per_channel:
        if not isinstance(values, Tensor) or values._array.dtype is not dtype or values._array.shape != channels:
            return False
    return own in dtypes.LAYER_FLOATS and (dtype is own or dtype is dtypes.FALLBACK[own]) and channels != ()


def _tracks(name: str, running_mean: Tensor | None, running_var: Tensor | None, required: bool) -> bool:
    """Whether there are running statistics."""
    if (running_mean is None or running_var is None) and (required or running_mean is not running_var):
        raise InputError(f"{name}: expected both running_mean and running_var, or in training neither")
    return running_mean is not None


def _values_per_channel(name: str, x: Tensor) -> int:
    count = x._array.shape[0] * math.prod(x._array.shape[2:])
    if count == 1:
        raise InputError(
            f"{name}: training needs more than one value per channel, got shape {x.shape}; "
            "if this is a short last batch, pass drop_last=True to the DataLoader"
        )
    return count


_BLEND = Formula(
    lambda old_mean, old_variance, mean, variance, kept, share, unbiased_share: (
        old_mean * kept + mean * share,
        old_variance * kept + variance * unbiased_share,
    ),
    7,
)
_blend = ArrayOp("running statistics", lambda *row, numbers: kernels.update(_BLEND, [row], numbers, natively=True))
_count = ArrayOp("count", lambda count: kernels.add_into(count, count.dtype.type(1)))


def _track(name: str, running: Sequence[Any], moments: Sequence[Tensor], momentum: float, count: int) -> None:
    """Move the running mean and variance towards the mean and the biased variance of `count` values."""
    if mode.handlers and levels():
        moments = [moment.detach() for moment in moments]
        if any(x._trace is not None for x in (*moments, *running)):
            raise RuntimeError(
                f"{name} cannot update its running statistics under vmap, or while a transform traces them: "
                "call eval(), pass track_running_stats=False, or use GroupNorm"
            )
    if running[0]._array.dtype not in dtypes.FLOATING or running[1]._array.dtype not in dtypes.FLOATING:
        raise DtypeError(f"{name}: running statistics must be floats, got {running[0].dtype} and {running[1].dtype}")
    row = *all_writable(running, name), moments[0]._array, moments[1]._array
    numbers = 1 - momentum, momentum, momentum * count / (count - 1)
    _blend(*row, numbers=numbers)


def count_batch(counter: Tensor) -> None:
    """Add 1 to a layer's `num_batches_tracked`."""
    _count(writable(counter, "batch_norm"))


def _by_running_statistics(x: Tensor, weight: Any, bias: Any, running: Sequence[Any], eps: float) -> Tensor:
    statistics = [as_operand(values).to(dtypes.FALLBACK[x._array.dtype]) for values in running]
    if mode.grad:  # a training step may update them before this one's backward
        statistics = [values.clone() for values in statistics]
    return ops.batch_norm_eval.deferred(x._array.shape, x, weight, bias, *statistics, eps=eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    skip: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Normalise each channel of (N, C, *), and apply a weight and a bias of (C,).

    In training it uses the batch's moments, and moves the running ones (C,) towards them; otherwise, the running ones.
    It can go on to add a `skip` to the result, and to apply an activation such as "relu" or "silu".
    """
    name, running = "batch_norm", (running_mean, running_var)
    if activation is not None and activation not in ACTIVATIONS:
        raise InputError(f"{name}: activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
    x, is_ready = input, _are_ready(input, eps, (weight, bias, *running))
    if not is_ready:
        x, weight, bias = _operands(name, input, weight, bias, eps)
        _check_channels(name, x, weight, bias, *running)
        _tracks(name, *running, required=not training)
    if training:
        count = _values_per_channel(name, x)
        y, *moments = _by_batch(x, weight, bias, eps=eps)
        if running_mean is not None and count:
            _track(name, running, moments, momentum, count)
    elif is_ready and not mode.grad:
        y = ops.batch_norm_eval.deferred(x._array.shape, x, weight, bias, *running, eps=eps)
    else:
        y = _by_running_statistics(x, weight, bias, running, eps)
    y = y if skip is None else y + skip
    return y if activation is None else ACTIVATIONS[activation](y)


def batch_renorm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    r_max: float = 3.0,
    d_max: float = 5.0,
) -> Tensor:
    """`batch_norm` that in training corrects its output towards the one of evaluation (Ioffe, 2017).

    The normalised value becomes r · value + d, where r in [1 / r_max, r_max] and d in [-d_max, d_max] are constants.
    """
    name, running = "batch_renorm", (running_mean, running_var)
    x, weight, bias = _operands(name, input, weight, bias, eps)
    _check_channels(name, x, weight, bias, *running)
    _tracks(name, *running, required=True)
    if r_max < 1 or d_max < 0:
        raise InputError(f"{name}: expected r_max ≥ 1 and d_max ≥ 0, got {r_max} and {d_max}")
    if not training or not (count := _values_per_channel(name, x)):
        return _by_running_statistics(x, weight, bias, running, eps)
    unit, *moments = ops.batch_norm(x, None, None, eps=eps, activation=None)
    mean, variance, old_mean, old_variance = (values.detach() for values in (*moments, *running))
    spread = (old_variance + eps).sqrt()
    r = ((variance + eps).sqrt() / spread).clamp(1 / r_max, r_max).to(x.dtype)
    d = ((mean - old_mean) / spread).clamp(-d_max, d_max).to(x.dtype)
    _track(name, running, moments, momentum, count)
    return ops.channel_affine(unit, ops.affine(r, weight, None), ops.affine(d, weight, bias))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels in each sample of (N, C, *), and apply a weight and a bias of (C,)."""
    x, weight, bias = _operands("group_norm", input, weight, bias, eps)
    _check_channels("group_norm", x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise InputError(f"group_norm: the channels of shape {x.shape} do not divide into {num_groups} groups")
    return _by_groups(x, weight, bias, groups=operator.index(num_groups), eps=eps)[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample of (N, C, *) by its own moments, or else by the running ones (C,)."""
    name, running = "instance_norm", (running_mean, running_var)
    x, weight, bias = _operands(name, input, weight, bias, eps)
    _check_channels(name, x, weight, bias, *running)
    tracks = _tracks(name, *running, required=not use_input_stats)
    if not use_input_stats:
        return _by_running_statistics(x, weight, bias, running, eps)
    if (count := math.prod(x.shape[2:])) == 1:
        raise InputError(f"{name}: expected more than one position per channel, got shape {x.shape}")
    y, *moments = _by_groups(x, weight, bias, groups=x.shape[1] or 1, eps=eps)
    if tracks and x.numel():
        _track(name, running, [moment.detach().mean(0) for moment in moments], momentum, count)
    return y


def _over_features(name: str, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    x, weight, bias = _operands(name, input, weight, bias, eps)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, tuple | list) else (normalized_shape,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise InputError(f"{name}: an input of shape {x.shape} does not end in the normalized_shape {shape}")
    for values in (weight, bias):
        if values is not None and values.shape != shape:
            raise InputError(f"{name}: expected parameters of shape {shape}, got {values.shape}")
    if len(shape) == 1:
        return ops.layer_norm(x, weight, bias, eps=eps, rms=name == "rms_norm")[0]
    weight, bias = (None if values is None else values.flatten() for values in (weight, bias))
    return _over_features(name, x.flatten(-len(shape)), math.prod(shape), weight, bias, eps).reshape(x.shape)


@remembered
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise (..., *normalized_shape) over its last axes, and apply a weight and a bias of that shape."""
    return _over_features("layer_norm", input, normalized_shape, weight, bias, eps)


@remembered
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide (..., *normalized_shape) by the root mean square of its last axes. `eps` defaults to the precision."""
    if eps is None:
        eps = dtypes.float_info(dtypes.promote_types((input if weight is None else weight).dtype, dtypes.float32)).eps
    return _over_features("rms_norm", input, normalized_shape, weight, None, eps)


@accumulating
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha · the mean of x² over `size` neighbouring channels) ** beta, for (N, C, *)."""
    x = as_operand(input)
    if x.ndim < 2 or size < 1:
        raise InputError(f"local_response_norm: expected (N, C, *) and a positive size, got {x.shape} and {size}")
    sums = ops.window_sums(x.square(), dim=1 - x.ndim, before=size // 2, after=(size - 1) // 2)
    return ops.divide_by_power(x, sums * (alpha / size) + k, beta)


@accumulating
def _unit_vectors(x: Tensor, p: float, dim: Dims, eps: float) -> Tensor:
    return x / x.norm(p, dim, True).clamp(min=eps)


@remembered
def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None) -> Tensor:
    """x divided by its p-norm along `dim`, or by `eps` where that is larger."""
    unit = _unit_vectors(as_operand(input), p, dim, eps)
    return unit if out is None else store(out, unit, "normalize")
