"""Copies, casts and detached aliases, and the ways out to Python and NumPy."""

import math
import sys
from typing import Any

import numpy as np

from autodiff import devices, dtypes, kernels
from autodiff.core import tape
from autodiff.core.modes import mode
from autodiff.core.op import primitive
from autodiff.core.storage import put_in_order, refresh, share, storage_of
from autodiff.core.tensor import Tensor, as_operand, wrap
from autodiff.kernels.cuda.array import DeviceArray
from autodiff.ops.aliasing import detached
from autodiff.ops.declare import attribute, axis, method, op
from autodiff.ops.elementwise import promoted

__all__ = [
    "Size", "clone", "detach", "is_complex", "is_floating_point", "is_signed", "is_tensor", "numel", "result_type",
    "set_printoptions",
]  # fmt: skip


@primitive(x=lambda g: g, structure="linear", batching="broadcast", on_arrays=True, carries_mask=True)
def cast(x: Any, *, dtype: np.dtype) -> np.ndarray:
    """A copy in `dtype`. From complex to real, the real part."""
    to_real = x.dtype in dtypes.COMPLEX and dtype in dtypes.REAL and dtype not in dtypes.BOOLEAN
    return kernels.copy(x.real if to_real else x, dtype)


@primitive(
    x=lambda g, source, target: transfer(g, source=target, target=source),
    structure="linear",
    batching="broadcast",
    on_arrays=True,
)
def transfer(x: Any, *, source: devices.device, target: devices.device) -> Any:
    """A copy on another device."""
    if kernels.is_on_gpu(x):
        return x.to_host() if target is devices.CPU else kernels.copy(x)
    return kernels.copy(x) if target is devices.CPU else devices.placed(np.asarray(x), target)


@op
def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return cast(input, dtype=dtypes.as_dtype(input.dtype))


@method
def to(tensor: Tensor, *args: Any, copy: bool = False, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    """The tensor with a dtype and on a device, given as such or by another tensor; itself if nothing changes."""
    dtype, target = devices.parse_to(args, **kwargs)
    dtype = dtypes.as_dtype(tensor.dtype if dtype is None else dtype)
    if target is not None and target is not tensor.device:
        tensor, copy = transfer(tensor, source=tensor.device, target=target), False
    return tensor if dtype == tensor.dtype and not copy else cast(tensor, dtype=dtype)


def _define_cast(name: str, dtype: np.dtype) -> None:
    def convert(tensor: Tensor) -> Tensor:
        return to(tensor, dtype)

    convert.__name__, convert.__doc__ = name, f"The tensor as {dtype}."
    method(convert)


for _name in ("bool", "short", "int", "long", "half", "float", "double", "cfloat", "cdouble"):
    _define_cast(_name, getattr(dtypes, _name))
_define_cast("byte", dtypes.uint8)
_define_cast("char", dtypes.int8)


@method
def type_as(tensor: Tensor, other: Tensor) -> Tensor:
    """The tensor in the dtype and on the device of `other`."""
    return to(tensor, other)


@method
def cpu(tensor: Tensor) -> Tensor:
    """The tensor in main memory."""
    return to(tensor, devices.CPU)


@method
def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
    """The tensor on the GPU."""
    return to(tensor, "cuda" if device is None else device)


@method
def pin_memory(tensor: Tensor) -> Tensor:
    """The tensor itself: transfers need no special memory."""
    return tensor


@attribute
def is_sparse(tensor: Tensor) -> bool:
    """False: every tensor is dense. Hand-written optimizers ask this of gradients."""
    return False


@attribute
def is_cpu(tensor: Tensor) -> bool:
    """Whether the values are in main memory."""
    return tensor.device.type == "cpu"


@attribute
def is_cuda(tensor: Tensor) -> bool:
    """Whether the values are on a GPU."""
    return tensor.device.type == "cuda"


@attribute
def device(tensor: Tensor) -> devices.device:
    """Where the values are."""
    data = tensor._array if tensor._trace is None else tensor._innermost()._array
    return devices.CUDA if type(data) is DeviceArray else devices.CPU


def constant_beside(values: np.ndarray, model: Tensor) -> Tensor:
    """Constants, to be read only, as a tensor on the device of `model`."""
    return wrap(kernels.beside(values, model._innermost()._array))


@op
def detach(input: Tensor) -> Tensor:
    """An alias of the same memory that has no history and takes no gradient."""
    refresh(input)
    if input._trace is not None:
        return detached(input)
    storage_of(input).has_twin = True
    alias = wrap(input._array)
    share(alias, input, input._recipe)
    return alias


@method
def detach_(tensor: Tensor) -> Tensor:
    """Drop this tensor's history, and return it."""
    refresh(tensor)
    if tensor._trace is not None:
        raise RuntimeError("detach_ cannot run inside a transform: use detach()")
    tensor._node = tensor._base = None
    return tensor


def _set_data(tensor: Tensor, value: Any) -> None:
    value = detach(value)
    refresh(tensor)
    if tensor._trace is not None or value._trace is not None:
        raise RuntimeError("data cannot be assigned inside a transform")
    changes = value.shape != tensor.shape or value.dtype != tensor.dtype or value.device is not tensor.device
    node = tensor._node
    if changes and node is not None and (node.op is not None or value.dtype not in dtypes.INEXACT):
        raise RuntimeError(f"data: a tensor that requires grad cannot become {value.dtype} of shape {value.shape}")
    tensor._array, tensor._base = value._array, None
    share(tensor, value, value._recipe)
    if changes:
        tensor._grad = None
    if changes and node is not None:
        tensor._node = tape.leaf(tensor)
        tensor._node.hooks = node.hooks


Tensor.data = property(detach, _set_data, doc="`detach()`. Assigning to it swaps the values, and keeps the history.")  # type: ignore[assignment]


@method
def numpy(tensor: Tensor, *, force: bool = False) -> np.ndarray:
    """The values, as a read-only array on the same memory. Copy it to write, or to keep it past later writes."""
    if type(values := tensor._values("numpy()")) is DeviceArray:
        if not force:
            raise TypeError("a tensor on the GPU is no NumPy array: move it to main memory with .cpu() first")
        return values.to_host()
    tensor = tensor._innermost()
    put_in_order(tensor)
    array = tensor._array.view()
    array.flags.writeable = False
    return array


@method
def __array__(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    tensor._untracked_values("converting to a NumPy array")
    return np.array(numpy(tensor), dtype, copy=copy)


def _single(values: Any, asker: str) -> Any:
    if values.size != 1:
        raise ValueError(f"{asker} needs a tensor with one element, not one of shape {values.shape}")
    return values.item()


@method
def item(tensor: Tensor) -> Any:
    """The one element, as a Python number."""
    return _single(tensor._values("item()"), "item()")


@method
def tolist(tensor: Tensor) -> Any:
    """The values, as nested lists of Python numbers."""
    return tensor._values("tolist()").tolist()


@method
def __bool__(tensor: Tensor) -> bool:
    return bool(_single(tensor._values("a truth test"), "a truth test"))


@method
def __int__(tensor: Tensor) -> int:
    return int(_single(tensor._values("int()"), "int()"))


@method
def __float__(tensor: Tensor) -> float:
    return float(_single(tensor._untracked_values("converting to a Python float"), "float()"))


@method
def __complex__(tensor: Tensor) -> complex:
    return complex(_single(tensor._untracked_values("converting to a Python complex"), "complex()"))


@method
def __index__(tensor: Tensor) -> int:
    if tensor.dtype not in dtypes.EXACT or tensor._array.size != 1:
        raise TypeError(f"only a tensor of one integer can stand for one, not {tensor.dtype} of shape {tensor.shape}")
    return __int__(tensor)


@method
def __len__(tensor: Tensor) -> int:
    if not tensor.ndim:
        raise TypeError("a tensor of shape () has no length")
    return tensor.shape[0]


@method
def __format__(tensor: Tensor, spec: str) -> str:
    return format(item(tensor), spec) if spec or not tensor.ndim else repr(tensor)


_PROFILES = {
    "default": {"precision": 4, "threshold": 1000, "edgeitems": 3, "max_line_width": 80},
    "short": {"precision": 2, "threshold": 1000, "edgeitems": 2, "max_line_width": 80},
    "full": {"precision": 4, "threshold": sys.maxsize, "edgeitems": 3, "max_line_width": 80},
}
_print_options: dict[str, Any] = dict(_PROFILES["default"])


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Change how tensors print. Beyond `threshold` elements, only `edgeitems` show at each end of an axis.

    `profile` ("default", "short" or "full") sets all of these. `sci_mode` forces exponents on or off.
    """
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: profile is one of {', '.join(_PROFILES)}, not {profile!r}")
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "max_line_width": linewidth}
    _print_options.update(_PROFILES.get(profile or "", {}))
    _print_options.update({name: value for name, value in given.items() if value is not None})
    pattern = f"{{:.{_print_options['precision']}{'e' if sci_mode else 'f'}}}"
    _print_options["formatter"] = None if sci_mode is None else {"float_kind": pattern.format}


@method
def __repr__(tensor: Tensor) -> str:
    refresh(tensor)
    if tensor._trace is not None:
        return f"{type(tensor._trace.level).__name__}({tensor._trace.value!r})"
    values = np.asarray(kernels.to_host(tensor._values("repr")))
    parts = [np.array2string(values, separator=", ", prefix="tensor(", **_print_options)]
    if tensor.is_cuda:
        parts.append(f"device='{tensor.device}'")
    if not tensor._array.size:
        parts.append(f"shape={tensor.shape}")
    if tensor.dtype != dtypes.default_for(tensor.dtype):
        parts.append(f"dtype={tensor.dtype}")
    if tensor._node is not None:
        parts.append("requires_grad=True" if tensor.is_leaf else f"grad_fn={tensor._node}")
    return f"tensor({', '.join(parts)})"


@method
def _repr_html_(tensor: Tensor) -> str:
    from autodiff.inspection.tensors import as_html

    return as_html(tensor)


def _restore(cls: type, values: np.ndarray, requires_grad: bool, device: str = "cpu") -> Tensor:
    tensor = wrap(devices.placed(np.array(values), device))
    tensor.__class__ = cls
    return tensor.requires_grad_(requires_grad)


@method
def __reduce__(tensor: Tensor) -> tuple:
    if (not tensor.is_leaf and mode.grad) or tensor._trace is not None:
        raise RuntimeError("copying or pickling a tensor with a history would drop it: use clone() or detach()")
    own = {name: value for name, value in vars(tensor).items() if name not in _ENGINE_FIELDS}
    values = kernels.to_host(tensor._values("copying"))
    return _restore, (type(tensor), values, tensor.requires_grad and tensor.is_leaf, str(tensor.device)), own


_ENGINE_FIELDS = ("_recipe", "_base", "_version", "_trace")


class _AnyTuple(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, tuple)


class Size(tuple, metaclass=_AnyTuple):
    """What `size()` gives. `shape` is a plain tuple, for speed, and counts as a Size for `isinstance`."""

    def numel(self) -> int:
        """The number of elements of a tensor of this shape."""
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        return Size(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)


@method
def size(tensor: Tensor, dim: int | None = None) -> Any:
    """The shape, or the length of one axis."""
    return Size(tensor.shape) if dim is None else tensor.shape[axis(dim, tensor.ndim, "size")]


@method
def dim(tensor: Tensor) -> int:
    """The number of axes."""
    return tensor.ndim


@op
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input._array.size


method(dim, "ndimension")
method(numel, "nelement")


@method
def element_size(tensor: Tensor) -> int:
    """The bytes that one element takes."""
    return tensor.dtype.itemsize


@attribute
def nbytes(tensor: Tensor) -> int:
    """The bytes that the elements take."""
    return tensor._array.nbytes


def result_type(tensor: Any, other: Any) -> np.dtype:
    """The dtype of `tensor + other`, for tensors and numbers."""
    return promoted([tensor, other])[0].dtype


@op
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a real floating one."""
    return input.dtype in dtypes.FLOATING


@op
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
    return input.dtype in dtypes.COMPLEX


@op
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
    return input.dtype in dtypes.SIGNED_INTEGER | dtypes.INEXACT


def is_tensor(value: Any) -> bool:
    """Whether `value` is a Tensor."""
    return isinstance(value, Tensor)


def as_inexact(value: Any) -> Tensor:
    """`value` as a float or complex tensor: integers and bools take the default dtype."""
    x = as_operand(value)
    return x if x.dtype in dtypes.INEXACT else to(x, dtypes.get_default_dtype())


def operands_like(model: Tensor, *values: Any) -> list[Any]:
    """Each of `values` as a tensor in the dtype of `model`, as a layer casts its input. None stays None."""
    dtype, tensors = model._array.dtype, []
    for value in values:
        if value is not None and not (isinstance(value, Tensor) and value._array.dtype is dtype):
            value = as_operand(value)
            if not dtypes.can_cast(value.dtype, dtype):
                raise TypeError(f"cannot mix a {value.dtype} tensor into a layer that computes in {dtype}")
            value = to(value, dtype)
        tensors.append(value)
    return tensors
