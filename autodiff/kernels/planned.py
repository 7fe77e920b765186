"""Arrays that show their layout and hide their values, on which a function's work can be noted as launches.

An op's function runs unchanged on `Planned` arrays. Views and kernels work; anything that would read a value in
Python raises `NeedsValues`, so a function that gets through did nothing but what was noted.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff.kernels.arrays import DeviceArray
from autodiff.kernels.buffers import owner
from autodiff.kernels.formula import ADD_IN_PLACE
from autodiff.kernels.registry import REGISTRY
from autodiff.kernels.strided import describe


class NeedsValues(TypeError):
    """The work is beyond the native kernels."""


class _Drafting(threading.local):
    # The draft that notes this thread's launches, while a function runs on planned arrays.
    draft: Any = None


drafting = _Drafting()
_VIEWS = {np.broadcast_to, np.expand_dims, np.moveaxis, np.squeeze, np.swapaxes, np.transpose}
_QUESTIONS = {np.may_share_memory, np.ndim, np.shape, np.size}


def _address(array: Any) -> int:
    return array.address if isinstance(array, DeviceArray) else array.__array_interface__["data"][0]


class Planned:
    """A real array that lies `offset` bytes into a draft's block of memory number `block`."""

    __array_ufunc__ = None

    def __init__(self, array: np.ndarray, block: int, offset: int = 0) -> None:
        self.array, self.block, self.offset = array, block, offset
        self.shape, self.strides, self.dtype, self.flags = array.shape, array.strides, array.dtype, array.flags
        self.ndim, self.size, self.itemsize = array.ndim, array.size, array.itemsize
        self.device, self.buffer = array.device, describe(block, array, offset)

    def viewed(self, view: Any) -> "Planned":
        """A NumPy view of this array, as a planned one."""
        if type(view) is not type(self.array) or owner(view) is not owner(self.array):
            raise NeedsValues("not a view")
        return Planned(view, self.block, self.offset + _address(view) - _address(self.array) if view.size else 0)

    def reshape(self, *shape: Any, copy: bool | None = None) -> "Planned":
        return self.viewed(self.array.reshape(*shape, copy=copy))

    def transpose(self, *order: Any) -> "Planned":
        return self.viewed(self.array.transpose(*order))

    def swapaxes(self, first: int, second: int) -> "Planned":
        return self.viewed(self.array.swapaxes(first, second))

    def squeeze(self, axes: Any = None) -> "Planned":
        return self.viewed(self.array.squeeze(axes))

    def __getitem__(self, key: Any) -> "Planned":
        return self.viewed(self.array[key])

    def __setitem__(self, key: Any, values: Any) -> None:
        target: Any = self[key]
        # `x[key] += y` assigns the view to itself afterwards.
        if type(values) is not Planned or values._place() != target._place():
            source: Any = values if type(values) is Planned else np.asarray(values, self.dtype)
            REGISTRY["copy_into"].call(target, source, overlap=np.may_share_memory(target, source))

    def _place(self) -> tuple:
        return self.block, self.offset, self.shape, self.strides

    def __iadd__(self, values: Any) -> "Planned":
        REGISTRY["update"].call(np.empty(0), self, values, formula=ADD_IN_PLACE)
        return self

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_function__(self, function: Callable, types: Any, args: tuple, kwargs: dict) -> Any:
        if function not in _VIEWS and function not in _QUESTIONS:
            raise NeedsValues(function.__name__)
        result = function(*(arg.array if type(arg) is Planned else arg for arg in args), **kwargs)
        return self.viewed(result) if function in _VIEWS else result

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NeedsValues("a value was read")

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = _refuse


def in_python(name: str, function: Callable, *arrays: Any) -> Any:
    """`function(*arrays)`, for the part of an op that needs values, such as a check, so that the rest need not."""
    draft = drafting.draft
    return function(*arrays) if draft is None else draft.add_call(name, function, arrays)
