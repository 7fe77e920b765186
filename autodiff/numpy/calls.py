"""Running a NumPy call: by its form on tensors, else by NumPy itself where no gradient is lost."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.conventions import pytorch
from autodiff.core import Tensor, mode
from autodiff.numpy import algebra, calculus, creation, shapes, statistics, ufuncs  # noqa: F401
from autodiff.numpy.forms import FUNCTIONS, Unsupported, operand, tensors_in, values_of
from autodiff.numpy.protocols import wrap_result
from autodiff.ops.index.writes import assign
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.tensors.numpy_tensor import NumpyTensor, in_double, marked_like, overwritable
from autodiff.ops.tensors.ways_out import lost_gradient, package_call, replacement_of

# These give integers, flags or text, so they may read any tensor.
_WITHOUT_GRADIENT = {
    np.allclose, np.argpartition, np.argwhere, np.array2string, np.array_equal, np.array_equiv, np.array_repr,
    np.array_str, np.diag_indices_from, np.digitize, np.flatnonzero, np.iscomplex, np.isin, np.isreal, np.lexsort,
    np.linalg.matrix_rank, np.nanargmax, np.nanargmin, np.nonzero, np.tril_indices_from, np.triu_indices_from,
}  # fmt: skip

# These call a method of their first argument, or wrap their result for it, so with PyTorch they give tensors.
_KEEP_THE_TYPE = {
    np.argmax, np.argmin, np.argpartition, np.argsort, np.around, np.clip, np.cumprod, np.cumsum, np.delete, np.imag,
    np.insert, np.moveaxis, np.real, np.repeat, np.reshape, np.round, np.searchsorted, np.squeeze, np.swapaxes, np.take,
    np.transpose,
}  # fmt: skip


def _carries_gradient(x: Tensor) -> bool:
    return (x.requires_grad and mode.grad) or (x._trace is not None and x.dtype in dtypes.INEXACT)


def _on_values(function: Callable, args: tuple, kwargs: dict) -> Any:
    return function(*values_of(args), **{name: values_of(value) for name, value in kwargs.items()})


def _takes(form: Callable, args: tuple, kwargs: dict) -> bool:
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _without_defaults(original: Callable, options: dict) -> dict:
    """The options that change anything. Libraries pass on many at their defaults."""
    try:
        defaults = {name: parameter.default for name, parameter in inspect.signature(original).parameters.items()}
    except ValueError:  # written in C
        defaults = {}

    def is_idle(name: str, value: Any) -> bool:
        return name in defaults and type(value) is type(defaults[name]) and value == defaults[name]

    return {name: value for name, value in options.items() if not is_idle(name, value)}


def _run(original: Callable, form: Callable | None, name: str, args: tuple, kwargs: dict) -> Any:
    """The result of `form`, written to `out=` if that is given. Raises `Unsupported` with what is missing."""
    if form is None:
        raise Unsupported("it")
    options = dict(kwargs)
    out = options.pop("out", None)
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if out is not None and not isinstance(out, Tensor):
        raise Unsupported("writing into an array, as `array += tensor` does (start from np.zeros_like(tensor))")
    try:
        result = in_double(form, args, options)
    except TypeError:
        if _takes(form, args, options):
            raise
        options = _without_defaults(original, options)
        if not _takes(form, args, options):
            raise Unsupported(f"{len(args)} positional arguments with the keywords {list(options)}") from None
        result = in_double(form, args, options)
    return result if out is None else assign(overwritable(out), result.clone(), name)


def _refusal(name: str, missing: Unsupported) -> str:
    reason = f"would drop the gradient of a tensor, as tapegrad does not support {missing}"
    if (outer := package_call()) is not None and not outer.startswith("numpy"):
        return f"{outer} calls {name}, which {reason}: {replacement_of(outer)}"
    is_special = hasattr(sys.modules.get("scipy.special"), name) and not hasattr(np, name)
    return f"{name} {reason}: {replacement_of(f'scipy.special.{name}' if is_special else name)}"


def call_form(
    original: Callable, name: str, form: Callable | None, args: tuple, kwargs: dict, tensor: Any = None
) -> Any:
    """`form` on these arguments; or, if it cannot take them and no gradient is lost, `original` on their values."""
    given = list(tensors_in((tensor, *args, *kwargs.values())))
    if "device" in kwargs and (kwargs["device"] is None or str(kwargs["device"]) == str(given[0].device)):
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    try:
        result = _run(original, form, name, args, kwargs)
    except Unsupported as missing:
        if any(map(_carries_gradient, given)):
            raise TypeError(_refusal(name, missing)) from None
        return _on_values(original, args, kwargs)
    return marked_like(result, given)


def _unlabelled(value: Any) -> Any:
    """An array of pandas or xarray as its plain values, which is how NumPy's functions take it, unlike its ufuncs."""
    if type(value) in (list, tuple):
        return type(value)(map(_unlabelled, value))
    is_converted = hasattr(type(value), "__array_ufunc__") and not hasattr(type(value), "__array_function__")
    return np.asarray(value) if is_converted else value


def call_function(function: Callable, tensor: Tensor, args: tuple, kwargs: dict) -> Any:
    """`function(*args, **kwargs)`, which NumPy has handed to `tensor`, an argument or the value of `like=`."""
    if pytorch.numpy_sees_arrays and not any(
        type(x) is NumpyTensor or _carries_gradient(x) for x in tensors_in((tensor, *args, *kwargs.values()))
    ):
        result = _on_values(function, args, kwargs)
        is_kept = function in _KEEP_THE_TYPE and args and isinstance(args[0], Tensor) and "out" not in kwargs
        return wrap_result(tensor, result) if is_kept else result
    if function in _WITHOUT_GRADIENT:
        return _on_values(function, args, kwargs)
    if function is not np.clip:  # it calls the array's own method
        args, kwargs = _unlabelled(args), {name: _unlabelled(value) for name, value in kwargs.items()}
    return call_form(
        function, f"{function.__module__}.{function.__name__}", FUNCTIONS.get(function), args, kwargs, tensor
    )


def _masked(form: Callable, mask: Any, out: Any, *inputs: Any, **options: Any) -> Tensor:
    if out is None:
        raise Unsupported("where= without out=")
    return where(operand(mask), form(*inputs, **options), out[0])


def _carries_gradient_into_root_finder(x: Any) -> bool:
    """`brentq` and its kin test each value for NaN, and then convert it in C code that overlooks an error."""
    caller = sys._getframe(3)
    is_finder = caller.f_code.co_name == "f_raise" and caller.f_globals["__name__"].startswith("scipy.optimize")
    return is_finder and _carries_gradient(x)


def call_ufunc(ufunc: np.ufunc, how: str, inputs: tuple, kwargs: dict) -> Any:
    """`ufunc(*inputs, **kwargs)`, or its method named `how`."""
    if ufunc is np.isnan and _carries_gradient_into_root_finder(inputs[0]):
        raise TypeError(lost_gradient("isnan", to_array=False))
    form = ufuncs.form_of(ufunc, how)
    if how != "__call__":
        return call_form(getattr(ufunc, how), f"{ufunc.__name__}.{how}", form, inputs, kwargs)
    original: Callable = ufunc
    if form is not None and "where" in kwargs:
        mask = kwargs.pop("where")
        form = functools.partial(_masked, form, mask, kwargs.get("out"))
        original = lambda *values, **options: ufunc(*values, where=values_of(mask), **options)  # noqa: E731
    return call_form(original, ufunc.__name__, form, inputs, kwargs)
