"""Normalisation over the batch, over groups of channels, and over features."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, kernels
from autodiff.core.modes import computed, mode
from autodiff.core.op import OPS, Primitive, primitive
from autodiff.core.storage import writable
from autodiff.core.tensor import as_operand
from autodiff.kernels.activations import IDENTITY, Activation
from autodiff.kernels.formula import Formula
from autodiff.kernels.general import FLOATS
from autodiff.ops.declare import Dims
from autodiff.ops.elementwise import elementwise
from autodiff.ops.shape.views import along
from autodiff.ops.tensors.conversion import operands_like

from .activation import hardswish, relu, relu6, silu
from .spatial import along_channels, is_like

__all__ = [
    "batch_norm", "batch_renorm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "normalize",
    "rms_norm",
]  # fmt: skip


def _standardized(x: Tensor, dims: Any, eps: float, centred: bool = True) -> tuple[Tensor, Any, Tensor]:
    """x with mean 0 and variance 1 over `dims`, and the two moments that it had, with those axes kept."""
    mean = x.mean(dims, True) if centred else 0
    deviation = x - mean
    variance = deviation.square().mean(dims, True)
    return deviation * (variance + eps).rsqrt(), mean, variance


def _affine(unit: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias


def _channel_affine(unit: Tensor, *parameters: Tensor | None) -> Tensor:
    return _affine(unit, *(None if values is None else along_channels(values, unit) for values in parameters))


_ACTIVATIONS = {function.__name__: function for function in (relu, relu6, silu, hardswish)}


@functools.cache
def in_kernels(activation: str | None) -> Activation:
    """An activation, from its op's own declaration, for a kernel to apply."""
    if activation is None:
        return IDENTITY
    op: Any = OPS[activation]
    return Activation(op.formula, Formula(lambda g, x: op.rule(0)(g, (x, op.function(x), None), {}), 2))


def _finished(y: Tensor, skip: Tensor | None, activation: str | None) -> Tensor:
    y = y if skip is None else y + skip
    return y if activation is None else _ACTIVATIONS[activation](y)


def _batch_composite(x: Tensor, weight: Any, bias: Any, skip: Any, *, eps: float, activation: str | None) -> tuple:
    unit, mean, variance = _standardized(x, (0, *range(2, x.ndim)), eps)
    return _finished(_channel_affine(unit, weight, bias), skip, activation), mean.flatten(), variance.flatten()


def _batch_gradients(
    g: tuple, x: Any, weight: Any, skip: Any, residuals: tuple, eps: float, activation: str | None, needs: tuple
) -> tuple:
    given = residuals if skip is None else (*residuals, skip)
    found = kernels.batch_norm_backward(
        g[0], x, weight, *given, eps=eps, activation=in_kernels(activation), needs=needs
    )
    return (*found, None) if skip is None else found


# The moments are outputs for running statistics, which detach them, and residuals so that the tape need not keep y.
@primitive(composite=_batch_composite, first_order=_batch_gradients, outputs=3)
def _batch_norm(x: np.ndarray, weight: Any, bias: Any, skip: Any, *, eps: float, activation: str | None) -> tuple:
    """A `skip` comes only with an activation."""
    y, *residuals = kernels.batch_norm(x, weight, bias, skip, eps=eps, activation=in_kernels(activation))
    return y, *residuals[:2], *residuals


def _group_composite(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float) -> tuple:
    unit, mean, variance = _standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), -1, eps)
    return _channel_affine(unit.reshape(x.shape), weight, bias), mean[..., 0], variance[..., 0]


@primitive(
    composite=_group_composite,
    first_order=lambda g, x, weight, residuals, eps, needs: kernels.group_norm_backward(
        g[0], x, weight, *residuals, eps=eps, needs=needs
    ),
    outputs=3,
)
def _group_norm(x: np.ndarray, weight: Any, bias: Any, *, groups: int, eps: float) -> tuple:
    y, *moments = kernels.group_norm(x, weight, bias, groups=groups, eps=eps)
    return y, *moments, *moments


def _layer_composite(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float, rms: bool) -> tuple:
    return (_affine(_standardized(x, -1, eps, centred=not rms)[0], weight, bias),)


@primitive(
    composite=_layer_composite,
    first_order=lambda g, x, weight, residuals, eps, rms, needs: kernels.layer_norm_backward(
        g[0], x, weight, *residuals, eps=eps, rms=rms, needs=needs
    ),
    outputs=1,
)
def _layer_norm(x: np.ndarray, weight: Any, bias: Any, *, eps: float, rms: bool) -> tuple:
    return kernels.layer_norm(x, weight, bias, eps=eps, rms=rms)


def fixed_composite(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, skip: Any, *, eps: float, activation: str | None
) -> Tensor:
    """Batch norm by given moments, in plain ops."""
    y = _channel_affine(x - along_channels(mean, x), _affine((variance + eps).rsqrt(), weight, None), bias)
    return _finished(y, skip, activation)


def _fixed_gradients(g: Any, x: Any, weight: Any, mean: Any, variance: Any, eps: float, needs: tuple) -> tuple:
    dx = (
        kernels.batch_norm_eval(g, weight, None, kernels.zeros(mean.shape, mean.dtype, like=mean), variance, eps=eps)
        if needs[0]
        else None
    )
    if not any(needs[1:]):
        return dx, None, None, None, None, None
    _, dweight, dbias = kernels.batch_norm_backward(g, x, weight, mean, variance, eps=eps, needs=(False, True, True))
    if not any(needs[3:]):
        return dx, dweight, dbias, None, None, None
    gain, spread = 1 if weight is None else weight, variance + eps
    return dx, dweight, dbias, -dbias * gain / np.sqrt(spread), -dweight * gain / (2 * spread), None


@primitive(composite=fixed_composite, first_order=_fixed_gradients)
def _fixed_norm(
    x: np.ndarray, weight: Any, bias: Any, mean: Any, variance: Any, skip: Any, *, eps: float, activation: str | None
) -> Any:
    """Its gradient knows of no `skip` or `activation`, so those are for when nothing is recorded."""
    return kernels.batch_norm_eval(x, weight, bias, mean, variance, skip, eps=eps, activation=in_kernels(activation))


def _fused(op: Primitive, x: Tensor, *others: Tensor | None, **options: Any) -> Any:
    """Run a normalisation. Float16 goes through float32, in which its squares do not overflow."""
    if x._array.dtype in FLOATS:
        return op(x, *others, **options)
    result = op(x.float(), *(None if other is None else other.float() for other in others), **options)
    return (result[0].to(x.dtype), *result[1:]) if isinstance(result, tuple) else result.to(x.dtype)


def _operands(name: str, input: Any, weight: Any, bias: Any, eps: float) -> list[Any]:
    """The three as tensors in the weight's dtype, or in the input's if there is no weight."""
    model = as_operand(input if weight is None else weight)
    if model._array.dtype.kind != "f":
        raise TypeError(f"{name}: expected floats, got {model.dtype}")
    if not eps >= 0:
        raise ValueError(f"{name}: eps cannot be negative, got {eps}")
    return operands_like(model, input, weight, bias)


def _check_channels(name: str, x: Tensor, *per_channel: Tensor | None) -> None:
    channels = x.shape[1:2]
    if not channels:
        raise ValueError(f"{name}: expected an input of shape (N, C, *), got {x.shape}")
    for values in per_channel:
        if values is not None and values.shape != channels:
            raise ValueError(
                f"{name}: an input of shape {x.shape} has {channels[0]} channels, "
                f"but a parameter or statistic has shape {values.shape}"
            )


def _tracks(name: str, running_mean: Tensor | None, running_var: Tensor | None, required: bool) -> bool:
    """Whether there are running statistics."""
    if (running_mean is None or running_var is None) and (required or running_mean is not running_var):
        raise ValueError(f"{name}: expected both running_mean and running_var, or in training neither")
    return running_mean is not None


def _values_per_channel(name: str, x: Tensor) -> int:
    count = x.shape[0] * math.prod(x.shape[2:])
    if count == 1:
        raise ValueError(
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


def _track(name: str, running: Sequence[Any], moments: Sequence[Tensor], momentum: float, count: int) -> None:
    """Move the running mean and variance towards the mean and the biased variance of `count` values."""
    if mode.levels:
        moments = [moment.detach() for moment in moments]
        if any(x._trace is not None for x in (*moments, *running)):
            raise RuntimeError(
                f"{name} cannot update its running statistics under vmap, or while a transform traces them: "
                "call eval(), pass track_running_stats=False, or use GroupNorm"
            )
    if running[0].dtype.kind != "f" or running[1].dtype.kind != "f":
        raise TypeError(f"{name}: running statistics must be floats, got {running[0].dtype} and {running[1].dtype}")
    row = writable(running[0], name), writable(running[1], name), moments[0]._array, moments[1]._array
    numbers = 1 - momentum, momentum, momentum * count / (count - 1)
    computed("running statistics", lambda *row: kernels.update(_BLEND, [row], numbers), *row)


def count_batch(counter: Tensor) -> None:
    """Add 1 to a layer's `num_batches_tracked`."""
    computed("count", lambda count: kernels.add_into(count, count.dtype.type(1)), writable(counter, "batch_norm"))


def _by_running_statistics(
    x: Tensor,
    weight: Any,
    bias: Any,
    running: Sequence[Any],
    eps: float,
    skip: Any = None,
    activation: str | None = None,
) -> Tensor:
    statistics = operands_like(x, *running)
    if not mode.grad:
        return _fused(_fixed_norm, x, weight, bias, *statistics, skip, eps=eps, activation=activation)
    # A training step may update them before this one's backward.
    statistics = [values.clone() for values in statistics]
    return _finished(
        _fused(_fixed_norm, x, weight, bias, *statistics, None, eps=eps, activation=None), skip, activation
    )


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
    The same pass can add a `skip` to the result, and then apply "relu", "relu6", "silu" or "hardswish".
    """
    name, running = "batch_norm", (running_mean, running_var)
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"{name}: activation must be one of {list(_ACTIVATIONS)}, got {activation!r}")
    x, weight, bias = _operands(name, input, weight, bias, eps)
    _check_channels(name, x, weight, bias, *running)
    if skip is not None and not (activation and is_like(skip, x.shape, x.dtype)):
        return _finished(batch_norm(x, *running, weight, bias, training, momentum, eps), skip, activation)
    tracks = _tracks(name, *running, required=not training)
    if not training:
        return _by_running_statistics(x, weight, bias, running, eps, skip, activation)
    count = _values_per_channel(name, x)
    y, *moments = _fused(_batch_norm, x, weight, bias, skip, eps=eps, activation=activation)
    if tracks and count:
        _track(name, running, moments, momentum, count)
    return y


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
        raise ValueError(f"{name}: expected r_max ≥ 1 and d_max ≥ 0, got {r_max} and {d_max}")
    if not training or not (count := _values_per_channel(name, x)):
        return _by_running_statistics(x, weight, bias, running, eps)
    unit, *moments = _fused(_batch_norm, x, None, None, None, eps=eps, activation=None)
    mean, variance, old_mean, old_variance = (values.detach() for values in (*moments, *running))
    spread = (old_variance + eps).sqrt()
    r = ((variance + eps).sqrt() / spread).clamp(1 / r_max, r_max).to(x.dtype)
    d = ((mean - old_mean) / spread).clamp(-d_max, d_max).to(x.dtype)
    _track(name, running, moments, momentum, count)
    return _channel_affine(unit, _affine(r, weight, None), _affine(d, weight, bias))


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels in each sample of (N, C, *), and apply a weight and a bias of (C,)."""
    x, weight, bias = _operands("group_norm", input, weight, bias, eps)
    _check_channels("group_norm", x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: the channels of shape {x.shape} do not divide into {num_groups} groups")
    return _fused(_group_norm, x, weight, bias, groups=operator.index(num_groups), eps=eps)[0]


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
        raise ValueError(f"{name}: expected more than one position per channel, got shape {x.shape}")
    y, *moments = _fused(_group_norm, x, weight, bias, groups=x.shape[1] or 1, eps=eps)
    if tracks and x.numel():
        _track(name, running, [moment.detach().mean(0) for moment in moments], momentum, count)
    return y


def _over_features(name: str, input: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Tensor:
    x, weight, bias = _operands(name, input, weight, bias, eps)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, tuple | list) else (normalized_shape,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: an input of shape {x.shape} does not end in the normalized_shape {shape}")
    for values in (weight, bias):
        if values is not None and values.shape != shape:
            raise ValueError(f"{name}: expected parameters of shape {shape}, got {values.shape}")
    if len(shape) == 1:
        return _fused(_layer_norm, x, weight, bias, eps=eps, rms=name == "rms_norm")[0]
    rows, *parameters = (None if values is None else values.flatten(-len(shape)) for values in (x, weight, bias))
    return _over_features(name, rows, math.prod(shape), parameters[0], parameters[1], eps).reshape(x.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise (..., *normalized_shape) over its last axes, and apply a weight and a bias of that shape."""
    return _over_features("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide (..., *normalized_shape) by the root mean square of its last axes. `eps` defaults to the precision."""
    if eps is None:
        eps = float(np.finfo(np.promote_types((input if weight is None else weight).dtype, np.float32)).eps)
    return _over_features("rms_norm", input, normalized_shape, weight, None, eps)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha · the mean of x² over `size` neighbouring channels) ** beta, for (N, C, *)."""
    x = as_operand(input)
    if x.ndim < 2 or size < 1:
        raise ValueError(f"local_response_norm: expected (N, C, *) and a positive size, got {x.shape} and {size}")
    sums = _window_sums(x.square(), dim=1 - x.ndim, before=size // 2, after=(size - 1) // 2)
    return _damped(x, sums * (alpha / size) + k, beta)


@primitive(
    x=lambda g, dim, before, after: _window_sums(g, dim=dim, before=after, after=before),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def _window_sums(x: np.ndarray, *, dim: int, before: int, after: int) -> np.ndarray:
    """Each element plus its neighbours along `dim`, so many before and after it."""
    sums, length = kernels.copy(x), x.shape[dim]
    for shift in range(1, min(max(before, after) + 1, length)):
        earlier, later = along(dim, slice(-shift)), along(dim, slice(shift, None))
        if shift <= before:
            kernels.add_into(sums[later], x[earlier])
        if shift <= after:
            kernels.add_into(sums[earlier], x[later])
    return sums


def _inverse_power(base: Any, exponent: Any) -> Any:
    return ad.exp(-exponent * ad.log(base))


@elementwise(
    x=lambda g, base, exponent: g * _inverse_power(base, exponent),
    base=lambda g, out, base, exponent: -g * out * exponent / base,
)
def _damped(x: Any, base: Any, exponent: Any) -> Any:
    return x * _inverse_power(base, exponent)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """x divided by its p-norm along `dim`, or by `eps` where that is larger."""
    x = as_operand(input)
    return x / x.norm(p, dim, True).clamp(min=eps)
