"""What crosses into and out of a transformed function: floats and arrays become tensors, and come back as NumPy's."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.coercion import to_array
from autodiff.core import Tensor, wrap
from autodiff.ops.elementwise import check_arithmetic
from autodiff.ops.tensors.numpy_tensor import NumpyTensor
from autodiff.trees.parameters import leaves, map_leaves, paired


def as_argument(tensor: Tensor, given: Any) -> Tensor:
    """A transform's own fresh `tensor`, as the function receives it in place of what the caller has `given`."""
    if isinstance(given, NumpyTensor) or not isinstance(given, Tensor):
        tensor.__class__ = NumpyTensor
    return tensor


def is_numeric(value: Any) -> bool:
    """Whether `value` is a tensor, an array or a number."""
    return isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | dtypes.bfloat16.type | int | float | complex)


def is_differentiable(value: Any) -> bool:
    """Whether `value` is a float or complex tensor, array or number."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.dtype in dtypes.INEXACT
    return isinstance(value, float | complex)


def to_tensor(value: Any) -> Tensor:
    """A tensor itself, or a copy of an array or a number. Python's floats are taken as float64."""
    if isinstance(value, Tensor):
        return value
    check_arithmetic(value)
    return wrap(to_array(np.asarray(value)))


def like_inputs(result: Any, inputs: Any) -> Any:
    """`result` with NumPy values for tensors if `inputs` held no tensor, unless that would drop a gradient."""
    if any(isinstance(x, Tensor) for x in leaves(inputs)):
        return result
    if any(isinstance(y, Tensor) and (y.requires_grad or y._trace is not None) for y in leaves(result)):
        return result
    return map_leaves(
        lambda y: np.array(y._values("a NumPy result"), order="C")[()] if isinstance(y, Tensor) else y, result
    )


def matching(given: Any, tree: Any, caller: str, role: str) -> list[Tensor | None]:
    """The leaves of `given`, a tangent or a gradient, in the shapes and dtypes of `tree`'s; None where it has none."""
    found: list[Tensor | None] = []
    for value, model in zip(paired(given, tree, f"{caller}: the {role}"), leaves(tree), strict=True):
        if value is None or not is_differentiable(model):
            found.append(None)
            continue
        value, model = to_tensor(value), to_tensor(model)
        if value.shape != model.shape or not dtypes.can_cast(value.dtype, model.dtype):
            raise ValueError(
                f"{caller}: got a {role} of {value.dtype} and shape {value.shape} "
                f"for a value of {model.dtype} and shape {model.shape}"
            )
        found.append(value.to(model.dtype))
    return found


def split_aux(result: Any, has_aux: bool, caller: str) -> tuple[Any, Any]:
    """A function's result as (value, aux), with tensors for the numbers and arrays in the value."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{caller}: with has_aux=True the function must return a pair (value, aux)")
    value, aux = result if has_aux else (result, None)
    # Another library's array may hold a tensor, and `to_tensor` refuses it.
    return map_leaves(lambda y: to_tensor(y) if is_numeric(y) or hasattr(y, "__array_ufunc__") else y, value), aux
