"""Copying and pickling of tensors. Pickles name `_restore` in this module, so it must not move."""

import numpy as np

from autodiff import devices, kernels
from autodiff.coercion import canonical
from autodiff.core import Tensor, mode, wrap
from autodiff.ops.declare import method
from autodiff.ops.tensors.ways_out import package_call, replacement_of
from autodiff.overrides.subclasses import retyped


def _restore(cls: type, values: np.ndarray, requires_grad: bool, device: str = "cpu") -> Tensor:
    tensor = wrap(devices.placed(values if device == "meta" else canonical(np.array(values)), device))
    return retyped(tensor.requires_grad_(requires_grad), cls)


@method
def __reduce__(tensor: Tensor) -> tuple:
    if (not tensor.is_leaf and mode.grad) or tensor._trace is not None:
        if (call := package_call()) is not None:
            raise TypeError(f"{call} copies a tensor, which would drop its gradient: {replacement_of(call)}")
        raise RuntimeError("copying or pickling a tensor with a history would drop it: use clone() or detach()")
    values = tensor._values("copying")
    values = values if tensor.is_meta else kernels.to_host(values)
    arguments = type(tensor), values, tensor.requires_grad and tensor.is_leaf, str(tensor.device)
    return _restore, arguments, dict(vars(tensor))
