"""Making tensors."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from autodiff import dtypes, kernels
from autodiff.coercion import constructed, given_data, is_borrowable, to_array
from autodiff.conventions import pytorch
from autodiff.core import Operand, Tensor, as_operand, mode, storage_of, wrap
from autodiff.core.tensor import borrow
from autodiff.devices import CPU, Device, MemoryFormat, default, for_new_tensor, layout, placed, strided
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.declare import Scalar, Sizes, method, sizes, store
from autodiff.ops.effects import recorder
from autodiff.ops.tensors.detaching import detach
from autodiff.ops.tensors.numpy_tensor import NumpyTensor

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_numpy", "full", "full_like", "linspace", "logspace",
    "ones", "ones_like", "scalar_tensor", "tensor", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords of every factory."""

    device: Device
    requires_grad: bool
    pin_memory: bool
    layout: layout | None


class LikeOptions(Options, total=False):
    """The keywords of a factory that takes its shape from a tensor."""

    dtype: DType
    memory_format: MemoryFormat


def created(
    values: Any,
    device: Device = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    layout: layout | None = None,
) -> Tensor:
    """A new leaf on fresh values: the end of every factory. `pin_memory` changes nothing."""
    if layout is not None and layout is not strided:
        raise NotImplementedError(f"this function makes only dense tensors: for {layout}, see sparse_coo_tensor")
    if device is not None or (device := default.device) is not None:
        values = placed(values, device)
    return wrap(values).requires_grad_() if requires_grad else wrap(values)


def takes_out(factory: Callable) -> Callable[..., Any]:
    """Let a factory take `out=`, a tensor of the result's shape, whose dtype is then the default."""

    @functools.wraps(factory)
    def make(*args: Any, out: Tensor | None = None, **options: Any) -> Tensor:
        if out is None:
            return factory(*args, **options)
        if options.get("dtype") is None:
            options["dtype"] = out.dtype
        wanted = options.pop("requires_grad", False)
        store(out, factory(*args, **with_device_of(out, options)), factory.__name__)
        return out.requires_grad_() if wanted else out

    return make


def new_shape(given: tuple, size: Sizes | None, name: str) -> tuple[int, ...]:
    """A factory's shape, passed one length at a time, as one sequence, or as `size=`."""
    shape = sizes(given if size is None else (size,), name)
    if shape and min(shape) < 0:
        raise InputError(f"{name}: lengths cannot be negative, got {shape}")
    return shape


def tensor(
    data: Operand, dtype: DType = None, device: Device = None, requires_grad: bool = False, pin_memory: bool = False
) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor. Python floats become float32; arrays keep their dtype."""
    data, dtype = given_data(data, dtype)
    if isinstance(data, Tensor) and (
        not data.is_cpu or (recorder() and not data.requires_grad and data.dtype not in dtypes.COMPLEX)
    ):
        if data.requires_grad and mode.grad:
            data._untracked_values("tensor()")
        device = default.device if device is None else device
        return detach(data).to(device, dtype, copy=True).requires_grad_(requires_grad)  # an op, which a replay repeats
    return created(to_array(data, dtype), device, requires_grad)


def _unmarked(data: Any) -> Any:
    """An array that a transform or `compile` has made a tensor, without the NumPy meanings of its methods."""
    return data[...] if isinstance(data, NumpyTensor) else data


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory: a write to either shows in both."""
    if isinstance(array, NumpyTensor):
        return _unmarked(array)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected an array, got {type(array).__name__}")
    if not is_borrowable(array):
        raise TypeError(f"from_numpy: needs aligned numbers in native byte order, got {array.dtype}; use ad.tensor")
    shared = borrow(array)
    storage_of(shared).has_twin = True
    return shared


def from_constructor(data: tuple, dtype: np.dtype, device: Device) -> Tensor:
    """What `FloatTensor(*data)` and its kin give."""
    if pytorch.constructors_share and len(data) == 1:
        if isinstance(data[0], Tensor):
            return data[0].to(device, dtype)[...]
        if isinstance(data[0], np.ndarray) and data[0].dtype == dtype and data[0].flags.behaved:
            return as_tensor(data[0], device=device)
    values = constructed(data, dtype)
    return wrap(values if device is None else placed(values, device))


def as_tensor(data: Operand, dtype: DType = None, device: Device = None) -> Tensor:
    """`data` as a tensor, copied only if it is no tensor or array, or has another dtype or device."""
    if type(data) is Tensor and dtype is device is default.device is None:
        return data
    if isinstance(data, np.ndarray) and is_borrowable(data):  # unlike an operand, a subclass such as a memmap too
        return borrow(data).to(device, dtype)
    if isinstance(data, Tensor | np.ndarray):
        return as_operand(_unmarked(data)).to(default.device if device is None else device, dtype)
    return tensor(data, dtype, device)


def _is_for_elsewhere(options: Options) -> bool:
    """Whether the new tensor is to lie outside main memory."""
    return (device := options.get("device")) is not CPU and for_new_tensor(device) is not CPU


def with_device_of(model: Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
    """A factory's options, with the device of `model` unless they name one."""
    is_needed = options.get("device") is None and (default.device is not None or not model.is_cpu)
    return {**options, "device": model.device} if is_needed else {**options}


@takes_out
def full(size: Sequence[int], fill_value: Scalar, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of shape `size`, filled with one number, whose type gives the default dtype."""
    value = to_array(fill_value.item() if isinstance(fill_value, np.generic) else fill_value, dtype)
    if value.ndim:
        raise InputError(f"full: expected one number to fill with, got shape {value.shape}")
    if (options or default.device) and _is_for_elsewhere(options):
        return created(np.broadcast_to(value, new_shape((), size, "full")), **options)
    return created(kernels.full(new_shape((), size, "full"), value), **options)


@takes_out
def zeros(*lengths: Sizes, size: Sizes | None = None, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """Zeros of the given shape. Like every factory, it takes `dtype`, `device` and `requires_grad`."""
    if (options or default.device) and _is_for_elsewhere(options):
        return created(kernels.repeated_zero(new_shape(lengths, size, "zeros"), dtypes.as_dtype(dtype)), **options)
    return created(kernels.zeros(new_shape(lengths, size, "zeros"), dtypes.as_dtype(dtype)), **options)


@takes_out
def ones(*lengths: Sizes, size: Sizes | None = None, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """Ones of the given shape."""
    return full(new_shape(lengths, size, "ones"), 1, dtype=dtypes.as_dtype(dtype), **options)


def empty(
    *lengths: Sizes,
    size: Sizes | None = None,
    dtype: DType = None,
    out: Tensor | None = None,
    memory_format: MemoryFormat = None,
    **options: Unpack[Options],
) -> Tensor:
    """A tensor of the given shape, to be filled. It starts as zeros, so that no result depends on old memory."""
    return zeros(*lengths, size=size, dtype=dtype, out=out, **options)


def full_like(
    input: Operand,
    fill_value: Scalar,
    *,
    dtype: DType = None,
    memory_format: MemoryFormat = None,
    **options: Unpack[Options],
) -> Tensor:
    """One number, in the shape and dtype of `input`."""
    input = as_operand(input)
    dtype = input._array.dtype if dtype is None else dtype
    return full(input._array.shape, fill_value, dtype=dtype, **with_device_of(input, options))


def zeros_like(input: Operand, **options: Unpack[LikeOptions]) -> Tensor:
    """Zeros in the shape and dtype of `input`."""
    if not options and isinstance(input, Tensor) and type(array := input._array) is np.ndarray:
        return wrap(kernels.zeros(array.shape, dtypes.as_dtype(array.dtype)))
    return full_like(input, 0, **options)


def ones_like(input: Operand, **options: Unpack[LikeOptions]) -> Tensor:
    """Ones in the shape and dtype of `input`."""
    return full_like(input, 1, **options)


def empty_like(input: Operand, **options: Unpack[LikeOptions]) -> Tensor:
    """`empty` in the shape and dtype of `input`."""
    return zeros_like(input, **options)


def _plain_number(value: Scalar) -> Any:
    if type(value) in (int, float):
        return value
    return np.asarray(value.cpu() if isinstance(value, Tensor) else value).item()


@takes_out
def arange(
    start: Scalar = 0, end: Scalar | None = None, step: Scalar = 1, *, dtype: DType = None, **options: Unpack[Options]
) -> Tensor:
    """start, start + step, ... up to but without `end`; one argument is `end`. Whole numbers give int64."""
    start, end, step = (_plain_number(n) for n in ((0, start, step) if end is None else (start, end, step)))
    if not step or not math.isfinite(end - start) or (end - start) * step < 0:
        raise InputError(f"arange: steps of {step} do not lead from {start} to {end}")
    whole = isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
    values = (
        np.arange(start, end, step) if whole else start + step * np.arange(math.ceil((end - start) / step), dtype=float)
    )
    dtype = dtypes.int64 if whole and dtype is None else dtypes.as_dtype(dtype)
    return created(values if values.dtype is dtype else kernels.quietly(values.astype, dtype), **options)


@takes_out
def eye(n: int, m: int | None = None, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """The (n, m) matrix with ones on its diagonal; m defaults to n."""
    return created(np.eye(*new_shape((n, n if m is None else m), None, "eye"), dtype=dtypes.as_dtype(dtype)), **options)


def _evenly_spaced(start: Scalar, end: Scalar, steps: int, name: str) -> np.ndarray:
    ends = [kernels.to_host(x._untracked_values(name)) if isinstance(x, Tensor) else x for x in (start, end)]
    if any(map(np.ndim, ends)):
        raise InputError(f"{name}: start and end must be single numbers")
    first, last = (np.asarray(item).item() for item in ends)
    return np.linspace(first, last, new_shape((steps,), None, name)[0])


def _in_default_dtype(values: np.ndarray, dtype: DType) -> np.ndarray:
    return to_array(values, dtypes.default_for(values.dtype) if dtype is None else dtype)


@takes_out
def linspace(start: Scalar, end: Scalar, steps: int, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    return created(_in_default_dtype(_evenly_spaced(start, end, steps, "linspace"), dtype), **options)


@takes_out
def logspace(
    start: Scalar, end: Scalar, steps: int, base: float = 10.0, *, dtype: DType = None, **options: Unpack[Options]
) -> Tensor:
    """`base` to the power of each number of `linspace`."""
    return created(_in_default_dtype(base ** _evenly_spaced(start, end, steps, "logspace"), dtype), **options)


def scalar_tensor(value: Scalar, *, dtype: DType = None, **options: Unpack[Options]) -> Tensor:
    """One number as a tensor without axes, in the default dtype."""
    return full((), value, dtype=dtypes.as_dtype(dtype), **options)


def _define_new(factory: Callable) -> None:
    def new(model: Tensor, *args: Any, dtype: DType = None, **options: Any) -> Tensor:
        return factory(*args, dtype=model._array.dtype if dtype is None else dtype, **with_device_of(model, options))

    own, passed = inspect.signature(new), inspect.signature(factory)
    vars(new)["__signature__"] = passed.replace(parameters=[own.parameters["model"], *passed.parameters.values()])
    new.__name__ = f"new_{factory.__name__}"
    new.__doc__ = f"`{factory.__name__}`, by default in this tensor's dtype and on its device."
    method(new)


for _factory in (tensor, full, zeros, ones, empty):
    _define_new(_factory)
