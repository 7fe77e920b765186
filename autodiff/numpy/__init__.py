"""NumPy, with the few functions that NumPy cannot hand over to a tensor: `import autodiff.numpy as np`.

`array`, `asarray`, `full`, `r_` and `c_` take tracked values, and so does a list that stands for an array. Without a
tensor among its arguments, each call is NumPy's own. This is also the tensors' Array API namespace.

The tables of forms load on first use.
"""

import importlib as _importlib
import typing as _typing

import numpy as _numpy

if _typing.TYPE_CHECKING:
    from numpy import *
else:
    __array_api_version__ = _numpy.__array_api_version__
    __array_namespace_info__ = _numpy.__array_namespace_info__
    __version__ = _numpy.__version__

_MODULES = {name: f"autodiff.numpy.{name}" for name in ("fft", "linalg", "random")}
# SciPy looks here for the special functions of an Array API namespace.
_MODULES["special"] = "autodiff.scipy.special"


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return _numpy.__all__
    if name in _MODULES:
        return _importlib.import_module(_MODULES[name])
    if name.startswith("_") or not hasattr(_numpy, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _importlib.import_module("autodiff.numpy.names").member(_numpy, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_numpy.__all__)
