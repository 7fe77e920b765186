"""NumPy, with the few functions that NumPy cannot hand over to a tensor: `import autodiff.numpy as np`.

`array`, `asarray`, `full`, `r_` and `c_` take tracked values, and so does a list that stands for an array. Without a
tensor among its arguments, each call is NumPy's own. This is also the tensors' Array API namespace.

The tables of forms load on first use.
"""

import functools as _functools
import importlib as _importlib
import types as _types
import typing as _typing

import numpy as _numpy

if _typing.TYPE_CHECKING:
    from numpy import *
else:
    __array_api_version__ = _numpy.__array_api_version__
    __array_namespace_info__ = _numpy.__array_namespace_info__
    __version__ = _numpy.__version__


@_functools.cache
def _special() -> _types.SimpleNamespace:
    """Where SciPy looks for an Array API namespace's special functions. One of its own here would call itself."""
    module = _importlib.import_module("autodiff.scipy.special")
    return _types.SimpleNamespace(**{name: getattr(module, name) for name in module.__all__})


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return _numpy.__all__
    if name == "special":
        return _special()
    if name in ("fft", "linalg", "random"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name.startswith("_") or not hasattr(_numpy, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _importlib.import_module("autodiff.numpy.names").member(_numpy, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_numpy.__all__)
