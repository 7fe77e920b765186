"""Arrays in GPU memory, with as much of NumPy's interface as ops use. This module does not import CuPy.

Views are worked out on the host, and cached. NumPy's functions and operators run on the GPU, through `numpy_functions`.
Nothing converts such an array to a NumPy one unasked.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.kernels.arrays import DeviceArray, no_gpu_form
from autodiff.kernels.buffers import dense_strides, extent
from autodiff.kernels.registry import load

# Vector loads, cuBLAS and cuDNN want addresses that are multiples of this.
ALIGNMENT = 16
_KEPT_VIEWS = 1024
_BASIC = (int, np.integer, slice, type(None), type(...))


class Layout:
    """A shape, strides in bytes, a dtype, and by how many bytes an address misses `ALIGNMENT`. Plans go by these."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, skew: int) -> None:
        if dtype == dtypes.bfloat16:
            raise TypeError("bfloat16 is not supported on the GPU: use float32 or float16 there, or stay on the CPU")
        self.shape, self.strides, self.dtype, self.skew = shape, strides, dtype, skew
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), dtype.itemsize
        self.nbytes = self.size * dtype.itemsize
        self.low, self.high = extent(shape, strides, dtype.itemsize)
        axes = zip(shape, strides, dense_strides(shape, None, dtype.itemsize), strict=True)
        self.c_contiguous = not self.size or all(size == 1 or step == dense for size, step, dense in axes)
        # By a name for the view: its layout, its offset, and whether it may be written.
        self.views: dict[Any, tuple[Layout, int, bool]] = {}

    def view(self, name: Any, make: Callable[[np.ndarray], np.ndarray]) -> tuple["Layout", int, bool]:
        """Have NumPy take a view of an array like this one, on memory that is never touched."""
        unit = self.itemsize
        memory = np.empty((self.high - self.low) // unit + 1, np.uint8)
        model = np.ndarray(self.shape, np.uint8, memory, -self.low // unit, [step // unit for step in self.strides])
        view = make(model)
        offset = (view.ctypes.data - model.ctypes.data) * unit if view.size else 0
        strides = tuple([step * unit for step in view.strides])
        if len(self.views) >= _KEPT_VIEWS:
            self.views.clear()
        layout = layout_of(view.shape, strides, self.dtype, (self.skew + offset) % ALIGNMENT)
        found = self.views[name] = layout, offset, view.flags.writeable
        return found


layout_of = functools.lru_cache(maxsize=1 << 14)(Layout)


def dense_layout(shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Layout:
    """The layout of a fresh array, with its axes laid out in `order` (default: C order)."""
    return layout_of(tuple(shape), dense_strides(shape, order, dtype.itemsize), dtype, 0)


def _listed(items: tuple) -> Any:
    return items if len(items) != 1 or isinstance(items[0], int | np.integer) else items[0]


class CudaArray(DeviceArray):
    """An array at `address` on the GPU, in CuPy's allocation `memory`. A view has its owner as `base`.

    `bounds` is the least and the greatest value of integers that are as they came from the host: with those, a check
    of labels or indices need not wait for the GPU.
    """

    __slots__ = ("__weakref__", "address", "base", "bounds", "dtype", "layout", "memory", "shape", "writeable")
    device = "cuda"

    def __init__(self, layout: Layout, address: int, memory: Any, base: "CudaArray | None" = None) -> None:
        self.layout, self.shape, self.dtype = layout, layout.shape, layout.dtype
        self.address, self.memory, self.base = address, memory, base
        self.writeable = True
        self.bounds: tuple[int, int] | None = None

    strides = property(lambda self: self.layout.strides)
    ndim = property(lambda self: self.layout.ndim)
    size = property(lambda self: self.layout.size)
    itemsize = property(lambda self: self.layout.itemsize)
    nbytes = property(lambda self: self.layout.nbytes)
    # The array serves as its own flags.
    flags = property(lambda self: self)
    c_contiguous = property(lambda self: self.layout.c_contiguous)
    carray = property(lambda self: self.layout.c_contiguous and self.writeable)

    @property
    def owner(self) -> "CudaArray":
        """The array that stands for this memory."""
        return self if self.base is None else self.base

    def at(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> "CudaArray":
        """The view that starts `offset` bytes from this array's first element."""
        address = self.address + offset
        view = CudaArray(layout_of(shape, strides, dtype, address % ALIGNMENT), address, self.memory, self.owner)
        view.writeable = self.writeable
        return view

    def viewed(self, name: Any, make: Callable[[np.ndarray], np.ndarray]) -> "CudaArray":
        """The view that `make` takes of a NumPy array. `name` is hashable, and stands for `make`."""
        layout, offset, writeable = self.layout.views.get(name) or self.layout.view(name, make)
        view = CudaArray(layout, self.address + offset, self.memory, self if self.base is None else self.base)
        view.writeable = writeable and self.writeable
        return view

    def reshape(self, *shape: Any, copy: bool | None = None) -> "CudaArray":
        lengths = tuple(_listed(shape))
        try:
            return self.viewed(("reshape", lengths), methodcaller("reshape", lengths, copy=False))
        except ValueError:
            if copy is False or self.c_contiguous:
                raise
        return self.copy().reshape(lengths)

    def transpose(self, *order: Any) -> "CudaArray":
        axes = tuple(_listed(order))
        return self.viewed(("transpose", axes), methodcaller("transpose", *axes))

    def swapaxes(self, first: int, second: int) -> "CudaArray":
        return self.viewed(("swapaxes", first, second), methodcaller("swapaxes", first, second))

    def squeeze(self, axis: Any = None) -> "CudaArray":
        return self.viewed(("squeeze", axis), methodcaller("squeeze", axis))

    def diagonal(self, *where: int) -> "CudaArray":
        return self.viewed(("diagonal", where), methodcaller("diagonal", *where))

    def ravel(self) -> "CudaArray":
        return self.reshape(self.size)

    def view(self, dtype: Any = None) -> "CudaArray":
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype.itemsize != self.itemsize:
            return load("cuda.numpy_functions").call_method("view", self, dtype)
        return self.at(0, self.shape, self.strides, dtype)

    T = property(transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def _part(self, number: int) -> "CudaArray":
        return self.at(number * self.itemsize // 2, self.shape, self.strides, np.finfo(self.dtype).dtype)

    real = property(lambda self: self._part(0) if self.dtype in dtypes.COMPLEX else self)
    imag = property(lambda self: self._part(1) if self.dtype in dtypes.COMPLEX else np.zeros_like(self))

    def _basic_view(self, key: Any) -> "CudaArray | None":
        items = key if type(key) is tuple else (key,)
        if not all(isinstance(item, _BASIC) for item in items):
            return None
        return self.viewed(repr(items), itemgetter(items if ... in items else (*items, ...)))

    def __getitem__(self, key: Any) -> "CudaArray":
        view = self._basic_view(key)
        return load("cuda.numpy_functions").picked(self, key) if view is None else view

    def __setitem__(self, key: Any, values: Any) -> None:
        if (view := self._basic_view(key)) is None:
            load("cuda.numpy_functions").put(self, key, values)
        # `x[key] += y` assigns the view to itself afterwards.
        elif type(values) is not CudaArray:
            load("cuda.elementwise").copy_into(view, np.asarray(values, self.dtype))
        elif values.address != view.address or values.layout is not view.layout:
            load("cuda.elementwise").copy_into(view, values, overlap=view.overlaps(values))

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, copy: bool = True) -> "CudaArray":
        return load("cuda.elementwise").copy(self, np.dtype(dtype)) if copy or self.dtype != dtype else self

    def copy(self) -> "CudaArray":
        return load("cuda.elementwise").copy(self, None, range(self.ndim))

    def same_layout_copy(self) -> "CudaArray":
        return load("cuda.program").same_layout_copy(self)

    def to_host(self) -> np.ndarray:
        """A copy in main memory, in C order. It waits for the GPU."""
        return load("cuda.runtime").download(self if self.c_contiguous else self.copy())

    def call_scipy(self, module: str, name: str, *args: Any) -> Any:
        return load("cuda.numpy_functions").call_named(f"cupyx.scipy.{module}", name, *args)

    def __dlpack__(self, **options: Any) -> Any:
        return load("cuda.numpy_functions").exported(self, **options)

    def lies_within(self, low: int, stop: int) -> bool:
        """Whether every one of these integers is in [low, stop)."""
        known = self.owner.bounds
        if not self.size or (known and self.dtype == self.owner.dtype and low <= known[0] and known[1] < stop):
            return True
        least, greatest = load("cuda.reductions").extremes(self).tolist()
        return low <= least and greatest < stop

    def overlaps(self, other: Any) -> bool:
        """Whether the spans of memory of two arrays meet."""
        if type(other) is not CudaArray:
            return False
        ends = [(x.address + x.layout.low, x.address + x.layout.high) for x in (self, other)]
        return max(ends[0][0], ends[1][0]) < min(ends[0][1], ends[1][1])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["CudaArray"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"CudaArray(shape={self.shape}, dtype={self.dtype})"

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise no_gpu_form("this op")

    def __array_function__(self, function: Callable, types: Any, args: tuple, options: dict) -> Any:
        return load("cuda.numpy_functions").call_function(function, args, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return load("cuda.numpy_functions").call_ufunc(ufunc, method, args, options)

    __hash__ = None  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in _CUPY_METHODS:
            raise AttributeError(f"an array on the GPU has no attribute {name!r}")
        return functools.partial(load("cuda.numpy_functions").call_method, name, self)


_CUPY_METHODS = {"all", "any", "argmax", "argmin", "clip", "conj", "cumsum", "max", "min", "nonzero", "prod", "sum"}


def _define_reader(name: str) -> None:
    setattr(CudaArray, name, lambda self: getattr(self.to_host(), name)())


def _define_operator(name: str, ufunc: np.ufunc, reflected: bool) -> None:
    setattr(CudaArray, f"__{name}__", lambda *operands: ufunc(*operands))
    if reflected:
        setattr(CudaArray, f"__r{name}__", lambda self, other: ufunc(other, self))
        setattr(CudaArray, f"__i{name}__", lambda self, other: (self.fill(ufunc(self, other)), self)[1])


for _name in ("item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__complex__", "__index__"):
    _define_reader(_name)
for _name, _ufunc in {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "left_shift", "rshift": "right_shift",
}.items():  # fmt: skip
    _define_operator(_name, getattr(np, _ufunc), True)
for _name, _ufunc in {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "neg": "negative", "abs": "absolute", "invert": "invert",
}.items():  # fmt: skip
    _define_operator(_name, getattr(np, _ufunc), False)
