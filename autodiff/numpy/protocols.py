"""The two hooks through which NumPy hands over a call that has a tensor among its arguments."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from autodiff.core import Tensor
from autodiff.ops.declare import method
from autodiff.ops.tensors.creation import from_numpy
from autodiff.ops.tensors.numpy_tensor import NumpyTensor, RuleTensor, in_double, marked

# `array * tensor` arrives as a ufunc, and is the same op as `tensor * array`.
_REFLECTED: dict[np.ufunc, Callable] = {
    np.add: Tensor.__radd__,
    np.subtract: Tensor.__rsub__,
    np.multiply: Tensor.__rmul__,
    np.divide: Tensor.__rtruediv__,
    np.power: Tensor.__rpow__,
    np.matmul: Tensor.__rmatmul__,
}


@functools.cache
def _dispatch() -> ModuleType:
    return importlib.import_module("autodiff.numpy.calls")


@method
def __array_ufunc__(tensor: Tensor, ufunc: np.ufunc, how: str, *inputs: Any, **kwargs: Any) -> Any:
    reflected = _REFLECTED.get(ufunc) if how == "__call__" and not kwargs else None
    if reflected is None or not isinstance(inputs[0], np.ndarray | np.generic):
        return _dispatch().call_ufunc(ufunc, how, inputs, kwargs)
    other = inputs[0].item() if isinstance(inputs[0], np.generic) else inputs[0]
    if type(tensor) is NumpyTensor:
        return marked(in_double(reflected, (tensor, other), kwargs), ())
    result = reflected(tensor, other)
    return marked(result, (), RuleTensor) if type(tensor) is RuleTensor else result


@method
def __array_function__(tensor: Tensor, function: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
    return _dispatch().call_function(function, tensor, args, kwargs)


@method
def __array_namespace__(tensor: Tensor, *, api_version: str | None = None) -> Any:
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # checks the version
    return importlib.import_module("autodiff.numpy")


def wrap_result(tensor: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    """PyTorch's `__array_wrap__`, through which some of NumPy's functions give back what they were given."""
    return from_numpy(np.asarray(array))
