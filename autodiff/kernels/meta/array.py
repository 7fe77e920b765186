"""Arrays without values, with as much of NumPy's interface as ops use.

Elementwise functions, reductions and views take no memory. For any other function, NumPy is run on zeros, and only the
shape and the dtype of its result are kept.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from autodiff.kernels.arrays import DeviceArray, is_one_number
from autodiff.kernels.buffers import dense_strides, extent, repeated_zero
from autodiff.kernels.quiet import quietly

_VIEWS = {
    np.atleast_1d, np.broadcast_to, np.diagonal, np.expand_dims, np.flip, np.moveaxis, np.squeeze, np.swapaxes,
    np.transpose, np.lib.stride_tricks.sliding_window_view,
}  # fmt: skip
# The shapes of their results depend on values.
_NEEDING_VALUES = {np.argwhere, np.bincount, np.count_nonzero, np.flatnonzero, np.nonzero, np.unique, np.array_equal}
_BASIC = (int, np.integer, slice, type(None), type(...))


def no_values(*args: Any, **options: Any) -> Any:
    """Raise, for a use of a meta array that needs its values."""
    raise NotImplementedError(
        "a tensor on the meta device has no values to read or copy: give a module memory with to_empty(device=...) "
        "or load_state_dict(..., assign=True), or make the tensor on another device"
    )


class MetaArray(DeviceArray, NDArrayOperatorsMixin):
    """An array that would lie `address` bytes into its memory, if it had any. A view has its owner as `base`."""

    device = "meta"

    def __init__(self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes, dense = self.size * self.itemsize, dense_strides(self.shape, None, self.itemsize)
        self.strides = dense if strides is None else tuple(strides)
        axes = zip(self.shape, self.strides, dense, strict=True)
        self.c_contiguous = not self.size or all(length == 1 or step == wanted for length, step, wanted in axes)
        self.address, self.writeable = 0, True
        self.base: MetaArray | None = None

    # The array serves as its own flags.
    flags = property(lambda self: self)
    carray = property(lambda self: self.c_contiguous and self.writeable)

    def at(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> "MetaArray":
        """The view that starts `offset` bytes from this array's first element."""
        view = MetaArray(shape, dtype, strides)
        view.address, view.writeable = self.address + offset, self.writeable
        view.base = self if self.base is None else self.base
        return view

    def _viewed(self, make: Callable[[np.ndarray], np.ndarray]) -> "MetaArray":
        """The view that `make` takes of a NumPy array like this one, on memory that is never touched."""
        unit, (low, high) = self.itemsize, extent(self.shape, self.strides, self.itemsize)
        memory = np.empty((high - low) // unit + 1, np.uint8)
        model = np.ndarray(self.shape, np.uint8, memory, -low // unit, [step // unit for step in self.strides])
        made = make(model)
        offset = (made.ctypes.data - model.ctypes.data) * unit if made.size else 0
        view = self.at(offset, made.shape, tuple(step * unit for step in made.strides), self.dtype)
        view.writeable &= made.flags.writeable
        return view

    def reshape(self, *shape: Any, copy: bool | None = None) -> "MetaArray":
        try:
            return self._viewed(lambda model: model.reshape(*shape, copy=False))
        except ValueError:
            if copy is False or self.c_contiguous:
                raise
        return self.copy().reshape(*shape)

    def ravel(self) -> "MetaArray":
        return self.reshape(self.size)

    def astype(self, dtype: Any, copy: bool = True) -> "MetaArray":
        return MetaArray(self.shape, dtype)

    def copy(self) -> "MetaArray":
        return MetaArray(self.shape, self.dtype)

    def same_layout_copy(self) -> "MetaArray":
        return MetaArray(self.shape, self.dtype, self.strides)

    def __getitem__(self, key: Any) -> "MetaArray":
        items = key if type(key) is tuple else (key,)
        if all(isinstance(item, _BASIC) for item in items):
            return self._viewed(operator.itemgetter(items if ... in items else (*items, ...)))
        if any(type(item) is MetaArray and item.dtype == bool for item in items):
            no_values()
        places = tuple(np.zeros(item.shape, item.dtype) if type(item) is MetaArray else item for item in items)
        return MetaArray(repeated_zero(self.shape, np.dtype(bool))[places].shape, self.dtype)

    def fill(self, *values: Any) -> None:
        """Nothing is stored."""

    __setitem__ = fill

    def lies_within(self, low: int, stop: int) -> bool:
        return True

    def call_scipy(self, module: str, name: str, *args: Any) -> Any:
        import scipy

        return on_zeros(name, getattr(getattr(scipy, module), name), *args)

    def __len__(self) -> int:
        return len(repeated_zero(self.shape, self.dtype))

    def __iter__(self) -> Iterator["MetaArray"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"MetaArray(shape={self.shape}, dtype={self.dtype})"

    def __array_function__(self, function: Callable, types: Any, args: tuple, options: dict) -> Any:
        if function in _VIEWS:
            return args[0]._viewed(lambda model: function(model, *args[1:], **options))
        if function in (np.may_share_memory, np.shares_memory):
            return False
        if function in _NEEDING_VALUES:
            no_values()
        return on_zeros(function.__name__, function, *args, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method == "at" or "out" in options:
            return options.get("out", [None])[0]
        if method == "__call__" and ufunc.signature is None and ufunc.nout == 1:
            return broadcast(ufunc.__name__, functools.partial(ufunc, **options), args)
        check_one_device(ufunc.__name__, args)
        return on_zeros(ufunc.__name__, getattr(ufunc, method), *args, **options)

    to_host = item = tolist = tobytes = nonzero = __array__ = __dlpack__ = no_values
    __bool__ = __int__ = __float__ = __complex__ = __index__ = no_values


def _define_view(name: str) -> None:
    setattr(MetaArray, name, lambda self, *args: self._viewed(operator.methodcaller(name, *args)))


def _define_on_zeros(name: str) -> None:
    setattr(MetaArray, name, lambda *args, **options: on_zeros(name, getattr(np.ndarray, name), *args, **options))


for _name in ("diagonal", "squeeze", "swapaxes", "transpose"):
    _define_view(_name)
_ON_ZEROS = "all any argmax argmin argsort clip conj cumprod cumsum max mean min prod repeat sum take view"
for _name in _ON_ZEROS.split():
    _define_on_zeros(_name)
MetaArray.T, MetaArray.mT = property(lambda x: x.transpose()), property(lambda x: x.swapaxes(-1, -2))
MetaArray.real = MetaArray.imag = property(lambda x: x.astype(np.zeros((), x.dtype).real.dtype))


def check_one_device(name: str, values: Sequence[Any]) -> None:
    """Raise for an array on another device, other than a single number."""
    for value in values:
        if isinstance(value, np.ndarray | DeviceArray) and value.device != "meta" and not is_one_number(value):
            raise RuntimeError(
                f"{name}: expected all tensors on one device, but one of shape {value.shape} is on {value.device} and "
                "another on meta, which has no values"
            )


def broadcast(name: str, function: Callable, values: Sequence[Any]) -> MetaArray:
    """The result of an elementwise function, whose dtype shows on single numbers."""
    check_one_device(name, values)
    samples = [np.ones(1, value.dtype) if hasattr(value, "dtype") else value for value in values]
    shape = np.broadcast_shapes(*(getattr(value, "shape", ()) for value in values))
    return MetaArray(shape, quietly(function, *samples).dtype)


def _each(change: Callable, value: Any) -> Any:
    return type(value)(_each(change, item) for item in value) if type(value) in (list, tuple) else change(value)


def on_zeros(name: str, function: Callable, /, *args: Any, **options: Any) -> Any:
    """`function` of zeros in main memory, with the arrays that it gives made meta arrays."""

    def going(value: Any) -> Any:
        return np.zeros(value.shape, value.dtype) if type(value) is MetaArray else value

    def returning(value: Any) -> Any:
        return MetaArray(value.shape, value.dtype) if isinstance(value, np.ndarray | np.generic) else value

    try:
        result = quietly(function, *_each(going, args), **{key: _each(going, value) for key, value in options.items()})
    except np.linalg.LinAlgError:
        raise NotImplementedError(f"{name} has no form for the meta device") from None
    return _each(returning, tuple(result) if isinstance(result, tuple) else result)
