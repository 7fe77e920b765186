"""Tensors that modules treat specially."""

from typing import Any

import autodiff as ad
from autodiff import Tensor, kernels
from autodiff.core.tensor import wrap
from autodiff.kernels.buffers import channels_last


def _writable(data: Any) -> Tensor:
    if not isinstance(data, Tensor):
        return ad.tensor(data)
    return data.detach().clone() if data.ndim and not data._array.flags.writeable else data


def arranged(values: Tensor) -> Tensor:
    """Fresh values for a parameter. On the GPU, those of a convolution lie channels-last, as cuDNN reads them."""
    if values.is_cpu or values.ndim < 4:
        return values
    return wrap(kernels.copy(values._array, order=channels_last(values.ndim)))


class Parameter(Tensor):
    """A leaf that a module trains and saves. It shares the memory of a writable tensor, and copies anything else."""

    def __init__(self, data: Any = None, requires_grad: bool = True) -> None:
        super().__init__()
        if data is not None:
            self.data = _writable(data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """Assigned to a module, it becomes a buffer: saved (if `persistent`) and cast, but not trained."""

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        super().__init__()
        self.data, self.persistent = _writable(data), persistent
