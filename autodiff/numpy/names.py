"""The members of `autodiff.numpy`. NumPy looks for tensors among a function's arguments, but not inside lists."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from autodiff import devices, dtypes
from autodiff.core import Tensor
from autodiff.numpy.calls import call_form, call_function
from autodiff.numpy.forms import FUNCTIONS, Unsupported, operand, tensors_in
from autodiff.numpy.shapes import assembled
from autodiff.ops.tensors.numpy_tensor import NumpyTensor, marked
from autodiff.transforms.boundary import to_tensor

# NumPy hands these over only for `like=`, if at all.
_CONVERTERS = {np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.full}
_FACTORIES = {np.arange, np.empty, np.eye, np.fft.fftfreq, np.fft.rfftfreq, np.linspace, np.ones, np.zeros}
# For these, a list holds several arrays, or NumPy does not look at the argument that gives the values.
_OVERLOOKED = {
    np.full_like, np.pad,
    np.block, np.column_stack, np.concatenate, np.dstack, np.hstack, np.linalg.multi_dot, np.select, np.stack, np.vstack
}  # fmt: skip


def _holds_floats(value: Any) -> bool:
    """Whether `value` is a list with float tensors. Lists of integers, such as shapes, have no gradient to lose."""
    return isinstance(value, list | tuple) and any(x.dtype in dtypes.INEXACT for x in tensors_in(value))


def _as_array(value: Any) -> Any:
    return call_function(np.asarray, next(tensors_in(value)), (value,), {}) if _holds_floats(value) else value


def _with_arrays_for_lists(function: Callable, args: tuple, kwargs: dict) -> Any:
    return function(*map(_as_array, args), **{name: _as_array(value) for name, value in kwargs.items()})


def _handed_over(function: Callable, args: tuple, kwargs: dict) -> Any:
    shapes = int(function is np.full)
    tensor = next(tensors_in((*args[shapes:], *kwargs.values())), None)
    if tensor is None or "like" in kwargs:
        return function(*args, **kwargs)
    return call_function(function, tensor, args, kwargs)


def _with_array_methods(x: Any) -> Any:
    """A plain tensor as a NumpyTensor on its memory, since the caller has asked for an array."""
    return marked(x[...], ()) if isinstance(x, Tensor) and not isinstance(x, NumpyTensor) else x


def _made(function: Callable, args: tuple, kwargs: dict) -> Any:
    """A new array. The Array API asks for one beside a tensor by naming its device, and then gets a tensor."""
    device = kwargs.pop("device") if isinstance(kwargs.get("device"), devices.device) else None
    result = (_handed_over if function in _CONVERTERS else _with_arrays_for_lists)(function, args, kwargs)
    if device is not None and isinstance(result, np.ndarray | Tensor):
        result = to_tensor(result).to(device)
    return _with_array_methods(result)


@functools.cache
def _wrapped(function: Callable) -> Callable:
    is_made = function in _CONVERTERS or function in _FACTORIES
    run = _made if is_made else _handed_over if function in _OVERLOOKED else _with_arrays_for_lists

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return run(function, args, kwargs)

    call.__module__ = f"autodiff.{function.__module__}"  # where a pickle finds it
    return call


class _Concatenator:
    """`np.r_` or `np.c_`, for items that may be tracked."""

    def __init__(self, original: Any, name: str) -> None:
        self._original, self._name, self.__doc__ = original, name, original.__doc__

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if next(tensors_in(items), None) is None:
            return self._original[key]
        return call_form(lambda *values: self._original[values], f"numpy.{self._name}", self._join, items, {})

    def _join(self, *items: Any) -> Tensor:
        directives = items[:1] if isinstance(items[0], str) else ()
        if directives in (("r",), ("c",)):
            raise Unsupported("making an np.matrix")
        given = [np.r_[item] if isinstance(item, slice) else item for item in items[len(directives) :]]
        parts = [*map(operand, given)]
        # Python's numbers do not widen the arrays beside them.
        kinds = [x if type(x) in (int, float, complex) else part.dtype for x, part in zip(given, parts, strict=True)]
        dtype = np.result_type(*kinds)
        return assembled(lambda places: self._original[(*directives, *places)], [part.to(dtype) for part in parts])


def member(module: ModuleType, name: str) -> Any:
    """What `autodiff.numpy` has in place of a member of `numpy`, or of one of its submodules."""
    value = getattr(module, name)
    if name in ("r_", "c_"):
        return _Concatenator(value, name)
    return _wrapped(value) if callable(value) and (value in FUNCTIONS or value in _FACTORIES) else value
