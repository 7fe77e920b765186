"""NumPy's functions on arrays on the GPU: by the back end's own kernels where it has them, and else by CuPy.

What CuPy lacks raises. Nothing is computed on the host.
"""

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from autodiff import dtypes
from autodiff.kernels.arrays import is_one_number, mixed_devices, no_gpu_form
from autodiff.kernels.cuda import elementwise, lookups, matmul, runtime
from autodiff.kernels.cuda.array import ALIGNMENT, CudaArray, layout_of
from autodiff.kernels.formula import Formula
from autodiff.kernels.lookups import Lookup, check_indices

_VIEWS = {
    np.atleast_1d, np.broadcast_to, np.diagonal, np.expand_dims, np.flip, np.moveaxis, np.squeeze, np.swapaxes,
    np.transpose, np.lib.stride_tricks.sliding_window_view,
}  # fmt: skip
_OPERATORS: dict[Any, Formula] = {
    ufunc: Formula(getattr(operator, name), ufunc.nin)
    for ufunc, name in {
        np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.negative: "neg", np.less: "lt",
        np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge", np.equal: "eq", np.not_equal: "ne",
        np.bitwise_and: "and_", np.bitwise_or: "or_", np.invert: "invert",
    }.items()
}  # fmt: skip
_DIVISIONS: dict[Any, Formula] = {
    ufunc: Formula(lambda x, y, ufunc=ufunc: x.apply(ufunc.__name__, ufunc, (x, y)), 2)
    for ufunc in (np.floor_divide, np.remainder, np.fmod)
}
_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}


def as_cupy(array: CudaArray) -> Any:
    """CuPy's array on the same memory, through which it may be written."""
    array.owner.bounds = None
    if not array.size:
        return cupy.empty(array.shape, array.dtype)
    return cupy.ndarray(array.shape, array.dtype, array.memory + (array.address - array.memory.ptr), array.strides)


def from_cupy(array: Any) -> CudaArray:
    """An array on the memory of one of CuPy's."""
    address = array.data.ptr
    return CudaArray(layout_of(array.shape, array.strides, array.dtype, address % ALIGNMENT), address, array.data)


def imported(producer: Any) -> CudaArray:
    """An array on the memory that another library offers by DLPack."""
    with cupy.cuda.Stream.null:
        array = from_cupy(cupy.from_dlpack(producer))
    if array.dtype not in dtypes.NUMERIC:
        raise TypeError(f"from_dlpack: a tensor cannot hold {array.dtype} values")
    return array


def exported(array: CudaArray, **options: Any) -> Any:
    """An array as a capsule of DLPack. CuPy makes the consumer wait for the current stream, so that must be ours."""
    with cupy.cuda.Stream.null:
        return as_cupy(array).__dlpack__(**options)


def _through_cupy(name: str, function: Callable, *args: Any, **options: Any) -> Any:
    given: list[CudaArray] = []

    def going(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(going, value))
        if type(value) is np.ndarray:
            if not is_one_number(value):
                raise mixed_devices(name, value)
            value = runtime.constant(value)
        if type(value) is not CudaArray:
            return value
        given.append(value)
        return as_cupy(value)

    def returning(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(returning, value))
        if not isinstance(value, cupy.ndarray):
            return value
        array = from_cupy(value)
        source = next((x for x in given if x.overlaps(array)), None)
        if source is None:
            return array
        return source.at(array.address - source.address, array.shape, array.strides, array.dtype)

    with cupy.cuda.Stream.null:
        return returning(function(*going(args), **{key: going(value) for key, value in options.items()}))


def call_method(name: str, array: CudaArray, *args: Any, **options: Any) -> Any:
    """A method of CuPy's arrays."""
    if "initial" in options:
        raise no_gpu_form(f"{name} with an initial value")
    return _through_cupy(name, getattr(cupy.ndarray, name), array, *args, **options)


def _overlap(first: Any, second: Any, max_work: Any = None) -> bool:
    return type(first) is CudaArray and first.overlaps(second)


_OWN: dict[Callable, Callable] = {
    np.may_share_memory: _overlap,
    np.shares_memory: _overlap,
    np.result_type: lambda *values: np.result_type(*(getattr(value, "dtype", value) for value in values)),
    np.ravel: CudaArray.ravel,
    **{getattr(np, name): operator.attrgetter(name) for name in ("imag", "ndim", "real", "shape", "size")},
}


def call_function(function: Callable, args: tuple, options: dict) -> Any:
    """One of NumPy's functions."""
    name = function.__name__
    if function in _VIEWS:
        array, *others = args
        return array.viewed((name, repr((others, options))), lambda model: function(model, *others, **options))
    if function in _OWN:
        return _OWN[function](*args, **options)
    # CuPy's solvers give NaN where NumPy's raise.
    if function.__module__ != "numpy":
        raise no_gpu_form(name)
    return call_named("cupy", name, *args, **options)


def _reduce(ufunc: np.ufunc, x: CudaArray, axis: Any = 0, dtype: Any = None, **options: Any) -> CudaArray:
    if ufunc not in _REDUCTIONS:
        raise no_gpu_form(f"{ufunc.__name__}.reduce")
    return call_method(_REDUCTIONS[ufunc], x if dtype is None else x.astype(dtype, copy=False), axis, **options)


def _accumulate(ufunc: np.ufunc, x: CudaArray, axis: int = 0, dtype: Any = None) -> CudaArray:
    """Each pass doubles the run that an element has taken in."""
    result = x.astype(x.dtype if dtype is None else dtype)
    if ufunc in (np.add, np.multiply) and result.dtype not in dtypes.BOOLEAN and result.size:
        return call_method(f"cum{_REDUCTIONS[ufunc]}", result, axis, result.dtype)
    runs, reach = result.swapaxes(axis, -1), 1
    while reach < runs.shape[-1]:
        runs[..., reach:] = ufunc(runs[..., :-reach], runs[..., reach:])
        reach *= 2
    return result


def _at(ufunc: np.ufunc, target: CudaArray, key: Any, values: CudaArray) -> None:
    """For integer arrays that index the leading axes."""
    key = _checked_key(target, key)
    rows, whole = _row_numbers(target, key), target if target.c_contiguous else target.copy()
    table = whole.reshape(math.prod(target.shape[: len(key)]), *target.shape[len(key) :])
    lookups.add_at(table, values, rows, Lookup(ufunc.__name__, 0), ufunc.__name__)
    if whole is not target:
        target.fill(whole)


def call_named(module: str, name: str, *args: Any, **options: Any) -> Any:
    """A function of one of CuPy's modules, such as "cupyx.scipy.special"."""
    home = importlib.import_module(module)
    if not hasattr(home, name):
        raise no_gpu_form(name)
    return _through_cupy(name, getattr(home, name), *args, **options)


def _divided(ufunc: np.ufunc, *operands: Any) -> CudaArray:
    """`//`, `%` or `fmod`. CuPy's take floor(x / y) for the quotient of floats, and doubles for `fmod` of integers."""
    dtype = np.result_type(*operands)
    wide = dtypes.FALLBACK[dtype]
    x, y = ((x if hasattr(x, "dtype") else dtype.type(x)).astype(wide, copy=False) for x in operands)
    if dtype in dtypes.FLOATING:
        return elementwise.generated(x, y, formula=_DIVISIONS[ufunc]).astype(dtype, copy=False)
    if ufunc is not np.fmod:
        return call_named("cupy", ufunc.__name__, x, y)
    rest = call_named("cupy", "remainder", x, y)
    return np.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


_METHODS: dict[str, Callable] = {"reduce": _reduce, "accumulate": _accumulate, "at": _at}


def call_ufunc(ufunc: np.ufunc, method: str, args: tuple, options: dict) -> Any:
    """One of NumPy's ufuncs."""
    if method in _METHODS:
        return _METHODS[method](ufunc, *args, **options)
    if method != "__call__":
        raise no_gpu_form(f"{ufunc.__name__}.{method}")
    if ufunc is np.vecdot:
        return (args[0].conj() * args[1]).sum(-1)
    if ufunc is np.matmul and args[0].dtype == args[1].dtype in dtypes.KERNEL_FLOATS and min(x.ndim for x in args) > 1:
        return matmul.matmul(*args)
    if ufunc in _DIVISIONS:
        return _divided(ufunc, *args, **options)
    if ufunc in _OPERATORS and not options:
        dtype = np.result_type(*args)
        operands = [x if hasattr(x, "dtype") else dtype.type(x) for x in args]
        if (result := elementwise.generated(*operands, formula=_OPERATORS[ufunc])) is not None:
            return result
    return call_named("cupy", ufunc.__name__, *args, **options)


def _checked_key(array: CudaArray, key: Any) -> tuple:
    """An index with its arrays on the GPU, or an error: CuPy would wrap what is out of range."""
    items = [np.asarray(item) if isinstance(item, list) else item for item in (key if type(key) is tuple else (key,))]
    items = [runtime.constant(item) if type(item) is np.ndarray else item for item in items]
    is_array = [type(item) is CudaArray for item in items]
    widths = [
        item.ndim if flag and item.dtype == bool else item is not None and item is not ...
        for item, flag in zip(items, is_array, strict=True)
    ]
    axis = 0
    for item, flag, width in zip(items, is_array, widths, strict=True):
        if flag and item.dtype != bool:
            check_indices([item], [array.shape[axis]])
        axis += array.ndim - sum(widths) if item is ... else width
    return tuple(items)


def _row_numbers(array: CudaArray, key: Any) -> Any:
    """Where checked indices of the leading axes point, counted in C order over those axes."""
    rows: Any = 0
    for index, length in zip(key, array.shape, strict=False):
        rows = rows * length + np.where(index < 0, index + length, index)
    return rows


def picked(array: CudaArray, key: Any) -> CudaArray:
    """array[key], for a key that holds arrays."""
    result = _through_cupy("index", operator.getitem, array, _checked_key(array, key))
    return result if result.base is None else result.copy()


def put(array: CudaArray, key: Any, values: Any) -> None:
    """array[key] = values, for a key that holds arrays. Of repeats in a key of integer vectors, the last holds."""
    key = _checked_key(array, key)
    values = values if type(values) is CudaArray else runtime.constant(np.asarray(values, array.dtype))
    vectors = all(type(item) is CudaArray and item.dtype != bool and item.shape == key[0].shape for item in key)
    if vectors and key[0].ndim == 1 and values.ndim > array.ndim - len(key) and len(values) > 1:
        rows = _row_numbers(array, key)
        values = values[lookups.last_turns(rows, length=math.prod(array.shape[: len(key)]))]
    _through_cupy("index", operator.setitem, array, key, values.copy() if values.overlaps(array) else values)
