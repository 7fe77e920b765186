"""Normalisation layers."""

from collections.abc import Callable, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.conventions import pytorch
from autodiff.devices import Device
from autodiff.dtypes import DType

from .. import functional as F
from .. import init
from ..functional.normalization import count_batch
from ..module import Module

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "BatchRenorm1d", "BatchRenorm2d", "BatchRenorm3d", "GroupNorm",
    "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d", "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class _Affine(Module):
    """A normalisation that may end in a learned weight and bias."""

    weight: Any
    bias: Any

    def _create(self, shape: Sequence[int], weight: bool, bias: bool, device: Device, dtype: DType) -> None:
        for name, wanted in ("weight", weight), ("bias", weight and bias):
            self.register_parameter(name, init.new_parameter(*shape, device=device, dtype=dtype) if wanted else None)

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class _Tracking(_Affine):
    """A normalisation of channels that may keep running statistics."""

    # The numbers of axes that an input may have.
    _ndims: tuple[int, ...]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._create([num_features], affine, bias, device, dtype)
        for name in ("running_mean", "running_var"):
            zeros = ad.zeros(num_features, device=device, dtype=dtype) if track_running_stats else None
            self.register_buffer(name, zeros)
        self.register_buffer("num_batches_tracked", ad.tensor(0, device=device) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats and self.running_mean is not None:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0, and forget the batches seen so far."""
        self.reset_running_stats()
        super().reset_parameters()

    def _channel_axis(self, input: Tensor) -> int:
        return 1

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ndims or (
            not pytorch.lenient_layers and input.shape[self._channel_axis(input)] != self.num_features
        ):
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(map(str, self._ndims))} axes and "
                f"{self.num_features} channels, got shape {input.shape}"
            )


class _BatchNorm(_Tracking):
    def forward(self, input: Tensor) -> Tensor:
        return self._run(F.batch_norm, input)

    def _run(self, normalize: Callable, input: Tensor, **options: Any) -> Tensor:
        self._check_input_dim(input)
        training, running_mean = self.training, self.running_mean
        updates = training and self.track_running_stats and running_mean is not None
        running = (running_mean, self.running_var) if updates or not training else (None, None)
        momentum = self.momentum
        if momentum is None:  # a plain average of all batches
            momentum = 1 / (int(self.num_batches_tracked) + 1) if updates else 0.0
        by_batch = training or running_mean is None
        y = normalize(input, *running, self.weight, self.bias, by_batch, momentum, self.eps, **options)
        if updates and (counter := self.num_batches_tracked) is not None:
            count_batch(counter)
        return y


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (N, C) or (N, C, L): by the batch in training, by running statistics otherwise.

    With `momentum=None`, the running statistics are the plain average over all batches.
    """

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for (N, C, H, W)."""

    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for (N, C, D, H, W)."""

    _ndims = (5,)


class _BatchRenorm(_BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        r_max: float = 3.0,
        d_max: float = 5.0,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, True, device, dtype)
        self.r_max, self.d_max = r_max, d_max

    def forward(self, input: Tensor) -> Tensor:
        return self._run(F.batch_renorm, input, r_max=self.r_max, d_max=self.d_max)


class BatchRenorm1d(_BatchRenorm):
    """`BatchNorm1d` for small or correlated batches: training corrects its output towards the one of evaluation.

    `r_max` and `d_max` bound the correction, and may be raised during training. At 1 and 0 it is batch norm.
    """

    _ndims = (2, 3)


class BatchRenorm2d(_BatchRenorm):
    """`BatchRenorm1d` for (N, C, H, W)."""

    _ndims = (4,)


class BatchRenorm3d(_BatchRenorm):
    """`BatchRenorm1d` for (N, C, D, H, W)."""

    _ndims = (5,)


class _InstanceNorm(_Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def _get_no_batch_dim(self) -> int:
        return self._ndims[0]

    def _channel_axis(self, input: Tensor) -> int:
        return 0 if input.ndim == self._get_no_batch_dim() else 1

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        by_input = self.training or not self.track_running_stats
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.instance_norm(input, *state, by_input, self.momentum or 0.0, self.eps)

    def _handle_no_batch_input(self, input: Tensor) -> Tensor:
        return self._apply_instance_norm(input[None])[0]

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        unbatched = input.ndim == self._get_no_batch_dim()
        return self._handle_no_batch_input(input) if unbatched else self._apply_instance_norm(input)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of (N, C, L) or (C, L)."""

    _ndims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of (N, C, H, W) or (C, H, W)."""

    _ndims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of (N, C, D, H, W) or (C, D, H, W)."""

    _ndims = (4, 5)


class GroupNorm(_Affine):
    """Normalises each of `num_groups` groups of channels, in each sample of (N, C, *)."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._create([num_channels], affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _OverFeatures(_Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__()
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine
        self._create(shape, elementwise_affine, bias, device, dtype)
        self.reset_parameters()


class LayerNorm(_OverFeatures):
    """Normalises (..., *normalized_shape) over its last axes."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_OverFeatures):
    """Divides (..., *normalized_shape) by the root mean square of its last axes."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Module):
    """x / (k + alpha · the mean of x² over `size` neighbouring channels) ** beta, for (N, C, *)."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
