"""PyTorch's rarer ways to say what other ops do, and questions whose answers never vary here."""

import math
from collections.abc import Callable
from typing import Any, Unpack

from autodiff import dtypes
from autodiff.core import Operand, Tensor, as_operand
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.declare import Scalar, Sizes, export, in_place, method, op, sizes, store, with_method
from autodiff.ops.index import gathering, replacing, scattering  # noqa: F401 (they attach methods)
from autodiff.ops.pointwise import logic, rounding, special_functions  # noqa: F401
from autodiff.ops.product import products  # noqa: F401
from autodiff.ops.shape import diagonals, joining, rearranging, stride_tricks  # noqa: F401
from autodiff.ops.tensors.creation import Options, arange, takes_out
from autodiff.trees import map_leaves

# In-place methods that are also functions, and view ops that have a `_copy` form.
_IN_PLACE = """
    abs acos acosh addmv arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh ceil clamp clamp_max
    clamp_min clip conj_physical cos cosh deg2rad detach erf erfc exp exp2 expm1 fill fix floor frac gcd i0 index_put
    lcm ldexp log log10 log1p log2 logit nan_to_num neg negative rad2deg reciprocal round rsqrt sigmoid sin sinc
    sinh sqrt square tan tanh trunc xlogy zero
"""
_VIEWS = """
    as_strided detach diagonal expand permute select split split_with_sizes squeeze t transpose unbind unfold
    unsqueeze view
"""
__all__: list[str] = []


def _publish(name: str, function: Callable) -> None:
    globals()[name] = function
    __all__.append(name)


def _copying(view: str) -> Callable:
    def copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = map_leaves(lambda x: x.clone(), getattr(input, view)(*args, **kwargs))
        return result if out is None else store(out, result, copy.__name__)

    copy.__name__, copy.__doc__ = f"{view}_copy", f"`{view}` with memory of its own."
    return copy


in_place(Tensor.conj_physical, "conj_physical_")
in_place(Tensor.float_power, "float_power_")
for _name in _IN_PLACE.split():
    _publish(f"{_name}_", getattr(Tensor, f"{_name}_"))
for _name in _VIEWS.split():
    _publish(f"{_name}_copy", _copying(_name))
for _name in ("chunk", "split", "split_with_sizes"):
    _publish(f"unsafe_{_name}", method(getattr(Tensor, _name), f"unsafe_{_name}"))


@op
def narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`narrow` with memory of its own."""
    return input.narrow(dim, start, length).clone()


@export
@takes_out
def range(
    start: Scalar = 0, end: Scalar | None = None, step: Scalar = 1, *, dtype: DType = None, **options: Unpack[Options]
) -> Tensor:
    """An older `arange`, which includes `end` and gives floats."""
    if end is None:
        raise TypeError("range: give both start and end, or use arange")
    first, last, gap = (as_operand(n).item() if isinstance(n, Tensor) else n for n in (start, end, step))
    if not gap or (last - first) * gap < 0:  # type: ignore[operator]
        raise InputError(f"range: steps of {gap} do not lead from {first} to {last}")
    count = math.floor((last - first) / gap) + 1  # type: ignore[arg-type]
    return arange(first, first + (count - 0.5) * gap, gap, dtype=dtypes.as_dtype(dtype), **options)


@method
def sum_to_size(tensor: Tensor, *lengths: Sizes, size: Sizes | None = None) -> Tensor:
    """The reverse of `expand`: the sums over the axes along which a tensor of the given shape would be repeated."""
    shape = sizes(lengths if size is None else (size,), "sum_to_size")
    padded = (1,) * (tensor.ndim - len(shape)) + shape
    if len(shape) > tensor.ndim or any(want not in (1, have) for want, have in zip(padded, tensor.shape, strict=True)):
        raise InputError(f"sum_to_size: shape {shape} does not expand to {tensor.shape}")
    dims = [i for i, want in enumerate(padded) if want != tensor.shape[i]]
    return (tensor.sum(dims) if dims else tensor).reshape(shape)


@op
def is_nonzero(input: Tensor) -> bool:
    """Whether the one element of a tensor differs from 0."""
    return bool(input)


@op
def is_same_size(input: Tensor, other: Operand) -> bool:
    """Whether two tensors have one shape."""
    return input.shape == as_operand(other).shape


@op
def is_neg(input: Tensor) -> bool:
    """False: `neg` computes its result at once."""
    return False


@with_method
def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself: `neg` computes its result at once."""
    return input


@op
def is_inference(input: Tensor) -> bool:
    """False: what is made under `inference_mode` is an ordinary tensor."""
    return False


@method
def to_dense(tensor: Tensor, dtype: DType = None, *, masked_grad: bool | None = None) -> Tensor:
    """The tensor itself, which is dense; or a copy in `dtype`."""
    return tensor.to(dtype)


@method
def dense_dim(tensor: Tensor) -> int:
    """The number of dense axes, which is all of them."""
    return tensor.ndim


@method
def sparse_dim(tensor: Tensor) -> int:
    """The number of sparse axes, which is 0."""
    return 0


@export
def typename(obj: Any, /) -> str:
    """The name of a tensor's type, such as "torch.FloatTensor"; or the full name of a class, or of an object's."""
    if isinstance(obj, Tensor):
        return obj.type()
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}".removeprefix("builtins.")


@method
def resize(tensor: Tensor, *lengths: Sizes) -> Tensor:
    """An older `reshape`."""
    return tensor.reshape(*lengths)


@method
def resize_as(tensor: Tensor, other: Tensor) -> Tensor:
    """An older `reshape_as`."""
    return tensor.reshape(other.shape)


# Python 2's division, which libraries still wrap by name.
@method
def __div__(tensor: Tensor, other: Operand) -> Tensor:
    return tensor / other


@method
def __rdiv__(tensor: Tensor, other: Operand) -> Tensor:
    return tensor.__rtruediv__(other)


@method
def __idiv__(tensor: Tensor, other: Operand) -> Tensor:
    return tensor.div_(other)


@method
def __reversed__(tensor: Tensor) -> Tensor:
    return tensor.flip(0) if tensor.ndim else tensor
