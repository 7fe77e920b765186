"""Parameters and buffers, at the path of `torch.nn.parameter`."""

from autodiff import kernels
from autodiff.core import Tensor, wrap
from autodiff.kernels.buffers import channels_last
from autodiff.parameter import Buffer as Buffer
from autodiff.parameter import Parameter as Parameter


def arranged(values: Tensor) -> Tensor:
    """Fresh values for a parameter. On the GPU, those of a convolution lie channels-last, as cuDNN reads them."""
    if not values.is_cuda or values.ndim < 4:
        return values
    return wrap(kernels.copy(values._array, order=channels_last(values.ndim)))
