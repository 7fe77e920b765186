"""CuPy's arrays and functions: NumPy's and SciPy's on the device's memory, but for the ways in which CuPy differs."""

import functools
import operator
from types import SimpleNamespace

import numpy as np

from tests.cuda.imitation.device import Stream, alloc, array_at, current_stream

_ABSENT = {
    "block",
    "geomspace",
    "insert",
    "matvec",
    "nanquantile",
    "spacing",
    "unstack",
    "vecdot",
    "vecmat",
    "iv",
    "ive",
}
# DLPack's number for the null stream.
_LEGACY = 1


class ndarray:
    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = tuple(shape), np.dtype(dtype), memptr, tuple(strides)

    def values(self):
        return array_at(self.data.ptr, self.shape, self.dtype, self.strides)

    def get(self):
        current_stream().synchronize()
        return self.values().copy()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, **options):
        """The consumer's stream waits for the current one, whatever else has work queued on this memory."""
        if stream != -1:
            Stream.by_pointer[0 if stream in (None, _LEGACY) else stream].work.append(current_stream().synchronize)
        return SimpleNamespace(array=self)


def from_dlpack(producer):
    array = producer.__dlpack__(stream=current_stream().ptr or _LEGACY, max_version=(1, 0), copy=None).array
    return ndarray(array.shape, array.dtype, array.data, array.strides)


def lifted(function):
    """A function of NumPy's arrays as one of CuPy's. It gives no scalars, and warns of nothing."""

    def run(*args, **options):
        given = []

        def going(value):
            if isinstance(value, list | tuple):
                return type(value)(map(going, value))
            if isinstance(value, np.ndarray):
                raise TypeError("Unsupported type <class 'numpy.ndarray'>")
            if not isinstance(value, ndarray):
                return value
            given.append(value)
            return value.values()

        def returning(value):
            if isinstance(value, list | tuple):
                return tuple(map(returning, value))
            if not isinstance(value, np.ndarray | np.generic):
                return value
            for source in given:
                if np.may_share_memory(value, source.values()):
                    data = source.data + (value.ctypes.data - source.data.ptr)
                    return ndarray(value.shape, value.dtype, data, value.strides)
            value = np.array(value, order="C")
            result = ndarray(value.shape, value.dtype, alloc(value.nbytes), value.strides)
            result.values()[...] = value
            return result

        current_stream().synchronize()
        with np.errstate(all="ignore"):
            return returning(function(*going(args), **{key: going(value) for key, value in options.items()}))

    return run


for _name in "all any argmax argmin clip conj cumprod cumsum max min nonzero prod sum view".split():  # noqa: SIM905
    setattr(ndarray, _name, lifted(getattr(np.ndarray, _name)))
ndarray.__getitem__, ndarray.__setitem__ = lifted(operator.getitem), lifted(operator.setitem)


# From cupy/_core/include/cupy/carray.cuh and the ufuncs that use it.
def _floor_divide(x, y):
    return np.floor(x / y) if np.result_type(x, y).kind == "f" else x // y


def _remainder(x, y):
    return x - _floor_divide(x, y) * y


def _fmod(x, y):
    dtype = np.result_type(x, y)
    return np.fmod(x, y) if dtype.kind == "f" else np.fmod(np.float64(x), np.float64(y)).astype(dtype)


def _polygamma(n, x):
    """No ufunc in CuPy: it broadcasts its arguments, which must be arrays."""
    from scipy import special

    return special.polygamma(n.reshape(n.shape), x)


_DIFFERENT = {
    "argsort": functools.partial(np.argsort, kind="stable"),
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "polygamma": _polygamma,
    "remainder": _remainder,
}


@functools.cache
def function_of(module, name):
    """CuPy's form of a function of NumPy or SciPy."""
    if name in _ABSENT or name.startswith("_"):
        raise AttributeError(name)
    return lifted(_DIFFERENT.get(name) or getattr(module, name))
