"""Parameters and buffers, at the path of `torch.nn.parameter`."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from autodiff import kernels, zeros
from autodiff.core import Tensor, wrap
from autodiff.devices import Device
from autodiff.dtypes import DType
from autodiff.kernels.buffers import channels_last
from autodiff.parameter import Buffer as Buffer
from autodiff.parameter import Parameter as Parameter


def arranged(values: Tensor) -> Tensor:
    """Fresh values for a parameter. On the GPU, those of a convolution lie channels-last, as cuDNN reads them."""
    if not values.is_cuda or values.ndim < 4:
        return values
    return wrap(kernels.copy(values._array, order=channels_last(values.ndim)))


class UninitializedTensorMixin:
    """An empty tensor that a lazy layer holds until it knows the shape."""

    cls_to_become: type
    data: Tensor

    def materialize(self, shape: Sequence[int], device: Device = None, dtype: DType = None) -> None:
        """Take this shape, filled with zeros, and become an ordinary member. Optimizers go on holding it."""
        self.data = arranged(zeros(tuple(shape), dtype=dtype or self.data.dtype, device=device or self.data.device))
        self.__class__ = self.cls_to_become

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this member of a lazy layer has no shape yet: first call the model on a batch")

    # Counting or initialising it would otherwise pass unnoticed, and do nothing.
    numel = nelement = uniform_ = normal_ = copy_ = fill_ = zero_ = _refuse

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape is not known yet."""

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Device = None, dtype: DType = None) -> Self:
        return super().__new__(cls, zeros(0, dtype=dtype, device=device), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A buffer whose shape is not known yet."""

    cls_to_become = Buffer

    def __new__(
        cls, requires_grad: bool = False, device: Device = None, dtype: DType = None, persistent: bool = True
    ) -> Self:
        return (
            super()
            .__new__(cls, zeros(0, dtype=dtype, device=device), persistent=persistent)
            .requires_grad_(requires_grad)
        )


def is_lazy(param: Any) -> bool:
    """Whether a parameter or a buffer still waits for its shape."""
    return isinstance(param, UninitializedTensorMixin)
