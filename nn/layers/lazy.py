"""Layers that take their number of input features from their first input, or from the state that they load."""

from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.random import fork_rng

from ..functional.spatial import Size
from ..module.hooks import forget_empty_tables
from ..parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from .convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .linear import Linear
from .normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d", "LazyConv3d",
    "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d", "LazyInstanceNorm1d", "LazyInstanceNorm2d",
    "LazyInstanceNorm3d", "LazyLinear",
]  # fmt: skip


def _lazy_members(module: Any) -> dict[str, Any]:
    return {name: member for name, member in {**module._parameters, **module._buffers}.items() if is_lazy(member)}


def _before_loading(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, member in _lazy_members(module).items():
        if (shape := getattr(state.get(prefix + name), "shape", (0,))) != (0,):
            member.materialize(shape)


def _before_first_call(module: Any, args: tuple, kwargs: dict) -> None:
    with ad.no_grad():
        module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"initialize_parameters of {type(module).__name__} left out {[*_lazy_members(module)]}")
    for handle in vars(module).pop("_lazy_handles"):
        handle.remove()
    forget_empty_tables(module)
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become


class LazyModuleMixin:
    """Put it before `Module` among the bases, hold `UninitializedParameter`s, and define `initialize_parameters`.

    After its first call, the module becomes an instance of `cls_to_become`, if that is a class.
    """

    cls_to_become: type | None = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy_handles = (
            self.register_load_state_dict_pre_hook(_before_loading),
            self.register_forward_pre_hook(_before_first_call, with_kwargs=True),
        )

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Given the arguments of the first call, `materialize` the members that a load has not, and fill them."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize_parameters")

    def has_uninitialized_params(self) -> bool:
        """Whether some parameter or buffer still waits for its shape."""
        return bool(_lazy_members(self))


class _Lazy(LazyModuleMixin):
    """An ordinary layer that is built for the smallest input, and then forgets the members that depend on its size."""

    def _start(self: Any, size_name: str, size: int, *args: Any, **kwargs: Any) -> None:
        with fork_rng():  # these weights are thrown away, and so use up no draws
            LazyModuleMixin.__init__(self, size, *args, **kwargs)
        setattr(self, size_name, 0)
        for table, kind in (self._parameters, UninitializedParameter), (self._buffers, UninitializedBuffer):
            for name, member in [*table.items()]:
                if member is not None and member.ndim:
                    table[name] = kind(device=member.device, dtype=member.dtype)

    def _finish(self: Any, **shapes: tuple[int, ...]) -> None:
        if waiting := _lazy_members(self):
            loaded = {
                name: getattr(self, name).clone() for name in shapes.keys() - waiting if getattr(self, name) is not None
            }
            for name, member in waiting.items():
                member.materialize(shapes[name])
            self.reset_parameters()
            for name, values in loaded.items():
                getattr(self, name).copy_(values)

    def reset_parameters(self) -> None:
        """Initialise the members, once they have shapes."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]


class LazyLinear(_Lazy, Linear):
    """A `Linear` that finds `in_features`."""

    cls_to_become = Linear

    def __init__(self, out_features: int, bias: bool = True, device: Device = None, dtype: DType = None) -> None:
        self._start("in_features", 1, out_features, bias, device, dtype)

    def initialize_parameters(self, input: Tensor) -> None:
        self.in_features = input.shape[-1]
        self._finish(weight=(self.out_features, self.in_features), bias=(self.out_features,))


class _LazyConv(_Lazy):
    def initialize_parameters(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        channels = input.shape[-1 - len(self.kernel_size)]
        if channels % self.groups:
            raise ValueError(f"{type(self).__name__}: groups={self.groups} must divide the input's {channels} channels")
        self.in_channels = channels
        first, second = (channels, self.out_channels) if self.transposed else (self.out_channels, channels)
        self._finish(weight=(first, second // self.groups, *self.kernel_size), bias=(self.out_channels,))


class _LazyPlainConv(_LazyConv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        self._start("in_channels", groups, out_channels, *window, groups, bias, padding_mode, device, dtype)


class _LazyTransposedConv(_LazyConv):
    def __init__(
        self,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType = None,
    ) -> None:
        window = kernel_size, stride, padding, output_padding
        self._start("in_channels", groups, out_channels, *window, groups, bias, dilation, padding_mode, device, dtype)


class _LazyNorm(_Lazy):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        self._start("num_features", 1, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def initialize_parameters(self: Any, input: Tensor) -> None:
        self.num_features = input.shape[self._channel_axis(input)]
        self._finish(**dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (self.num_features,)))


class LazyConv1d(_LazyPlainConv, Conv1d):
    """A `Conv1d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = Conv1d


class LazyConv2d(_LazyPlainConv, Conv2d):
    """A `Conv2d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = Conv2d


class LazyConv3d(_LazyPlainConv, Conv3d):
    """A `Conv3d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = Conv3d


class LazyConvTranspose1d(_LazyTransposedConv, ConvTranspose1d):
    """A `ConvTranspose1d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_LazyTransposedConv, ConvTranspose2d):
    """A `ConvTranspose2d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_LazyTransposedConv, ConvTranspose3d):
    """A `ConvTranspose3d` that finds `in_channels`, and takes its other arguments."""

    cls_to_become = ConvTranspose3d


class LazyBatchNorm1d(_LazyNorm, BatchNorm1d):
    """A `BatchNorm1d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = BatchNorm1d


class LazyBatchNorm2d(_LazyNorm, BatchNorm2d):
    """A `BatchNorm2d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = BatchNorm2d


class LazyBatchNorm3d(_LazyNorm, BatchNorm3d):
    """A `BatchNorm3d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = BatchNorm3d


class LazyInstanceNorm1d(_LazyNorm, InstanceNorm1d):
    """An `InstanceNorm1d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = InstanceNorm1d


class LazyInstanceNorm2d(_LazyNorm, InstanceNorm2d):
    """An `InstanceNorm2d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = InstanceNorm2d


class LazyInstanceNorm3d(_LazyNorm, InstanceNorm3d):
    """An `InstanceNorm3d` that finds `num_features`, and takes its other arguments."""

    cls_to_become = InstanceNorm3d
