"""Copies, and casts to another dtype or device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import devices, dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, mode, primitive, wrap
from autodiff.devices import Device, MemoryFormat
from autodiff.dtypes import DType
from autodiff.errors import DtypeError
from autodiff.ops.casting import in_dtype, is_castable
from autodiff.ops.declare import method, op

_DTYPES = dtypes.StandIn, np.dtype


@primitive(x=lambda g: g, structure="linear", batching="broadcast", on_arrays=True, carries_mask=True)
def cast(x: np.ndarray, *, dtype: np.dtype) -> np.ndarray:
    """A copy in `dtype`. From complex to real, the real part."""
    if x.dtype is dtype:
        return kernels.copy(x)
    to_real = x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL and dtype not in dtypes.BOOLEAN
    return kernels.copy(x.real if to_real else x, dtype)


@primitive(
    x=lambda g, source, target: transfer(g, source=target, target=source),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def transfer(x: Any, *, source: devices.device, target: devices.device) -> np.ndarray:
    """A copy on another device."""
    if target is devices.META:
        return devices.placed(x, target)
    if kernels.is_on_gpu(x):
        return kernels.copy(x) if x.device == target.type else devices.placed(x.to_host(), target)
    return kernels.copy(x) if target is devices.CPU else devices.placed(np.asarray(x), target)


@op
def clone(input: Tensor, *, memory_format: MemoryFormat = None) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return cast.call(input, dtype=dtypes.as_dtype(input._array.dtype))


@method
def to(
    tensor: Tensor,
    *args: DType | Device | Tensor,
    dtype: DType = None,
    device: Device = None,
    copy: bool = False,
    non_blocking: bool = False,
    memory_format: MemoryFormat = None,
) -> Tensor:
    """The tensor with a dtype and on a device, given as such or by another tensor; itself if nothing changes."""
    if len(args) == 1 and isinstance(args[0], _DTYPES) and device is None and not copy:  # as in many layers
        dtype = dtypes.as_dtype(args[0])
        return tensor if dtype is tensor._array.dtype else cast.call(tensor, dtype=dtype)
    named, target = devices.parse_to(args, dtype, device)
    dtype = dtypes.as_dtype(tensor._array.dtype if named is None else named)
    if target is not None and target is not tensor.device:
        if tensor._array.dtype == dtypes.bfloat16 != dtype:  # which the GPU cannot hold on the way
            tensor = cast(tensor, dtype=dtype)
        tensor, copy = transfer(tensor, source=tensor.device, target=target), False
    return tensor if dtype == tensor._array.dtype and not copy else cast(tensor, dtype=dtype)


def _define_cast(name: str, dtype: np.dtype) -> None:
    def convert(tensor: Tensor, memory_format: MemoryFormat = None) -> Tensor:
        wanted = dtypes.as_dtype(dtype)
        return tensor if tensor._array.dtype == wanted else cast.call(tensor, dtype=wanted)

    convert.__name__, convert.__doc__ = name, f"The tensor as {dtype}."
    method(convert)


for _name in ("bool", "short", "int", "long", "bfloat16", "half", "float", "double", "cfloat", "cdouble"):
    _define_cast(_name, getattr(dtypes, _name))
_define_cast("byte", dtypes.uint8)
_define_cast("char", dtypes.int8)


@method
def type_as(tensor: Tensor, other: Tensor) -> Tensor:
    """The tensor in the dtype and on the device of `other`."""
    if isinstance(other, Tensor) and other.device is tensor.device:
        return to(tensor, other._array.dtype)
    return to(tensor, other)


@method
def cpu(tensor: Tensor, memory_format: MemoryFormat = None) -> Tensor:
    """The tensor in main memory."""
    return to(tensor, devices.CPU)


@method
def cuda(
    tensor: Tensor, device: Device = None, non_blocking: bool = False, memory_format: MemoryFormat = None
) -> Tensor:
    """The tensor on the GPU."""
    return to(tensor, "cuda" if device is None else device)


@method
def pin_memory(tensor: Tensor) -> Tensor:
    """The tensor itself: transfers need no special memory."""
    return tensor


def constant_on_device_of(values: np.ndarray, model: Tensor) -> Tensor:
    """Constants, to be read only, as a tensor on the device of `model`."""
    return wrap(kernels.on_device_of(values, model._innermost()._array))


def as_inexact(value: Operand) -> Tensor:
    """`value` as a float or complex tensor: integers and bools take the default dtype."""
    x = value if isinstance(value, Tensor) else as_operand(value)
    return x if x._array.dtype in dtypes.INEXACT else to(x, dtypes.get_default_dtype())


def operands_like(model: Tensor, *values: Any) -> list[Any]:
    """Each of `values` as a tensor in the dtype of `model`, as a layer casts its input. None stays None."""
    dtype, tensors = model._array.dtype, []
    for value in values:
        if value is not None and not (isinstance(value, Tensor) and value._array.dtype is dtype):
            value = as_operand(value)
            if not dtypes.can_cast(value.dtype, dtype):
                raise DtypeError(f"cannot mix a {value.dtype} tensor into a layer that computes in {dtype}")
            value = to(value, dtype)
        tensors.append(value)
    return tensors


def layer_operands(inputs: Sequence[Any], weight: Tensor, *others: Any) -> list[Any]:
    """The inputs of a product, its weight and its other parameters, all in the weight's dtype.

    Autocast lowers the inputs instead. Parameters stay in float32, since the kernels round them as they pack them.
    """
    if (lower := mode.autocast) is None or not is_castable(weight):
        return operands_like(weight, *inputs, weight, *others)
    weight = weight if weight._array.dtype is dtypes.float32 else in_dtype(weight, lower)
    inputs = [in_dtype(x if is_castable(x) else operands_like(weight, x)[0], lower) for x in inputs]
    return [*inputs, *operands_like(weight, weight, *others)]
