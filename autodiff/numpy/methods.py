"""The methods, operators and indexing of a NumpyTensor. This loads after every op, as it wraps them all."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, as_operand
from autodiff.numpy.flat import Flat
from autodiff.ops.tensors.numpy_tensor import (
    ARITHMETIC,
    OPERATORS,
    PYTORCH_KEYWORDS,
    NumpyTensor,
    called_by_library,
    in_double,
    marked,
    overwritable,
)


def _override(name: str, meaning: Callable) -> None:
    """Give NumpyTensor the method `name`. PyTorch's keywords, such as `dim`, select PyTorch's meaning."""
    plain = getattr(Tensor, name, meaning)

    def call(*args: Any, **kwargs: Any) -> Any:
        if called_by_library():
            return plain(*args, **kwargs)
        chosen = plain if kwargs and not PYTORCH_KEYWORDS.isdisjoint(kwargs) else meaning
        return marked(in_double(chosen, args, kwargs), args)

    call.__name__, call.__doc__ = name, meaning.__doc__
    setattr(NumpyTensor, name, call)


def _override_attribute(name: str, meaning: Callable) -> None:
    def get(tensor: Tensor) -> Any:
        if called_by_library():
            return getattr(super(NumpyTensor, tensor), name)
        return marked(meaning(tensor), ())

    setattr(NumpyTensor, name, property(get))


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tensor | np.ndarray | np.generic):
        return not item.ndim and item.dtype in dtypes.INTEGER
    return type(item) is int


def _numpy_key(key: Any) -> Any:
    """Beside an index array, NumPy counts an integer as one too, which decides where the indexed axes go."""
    if not isinstance(key, tuple):
        return key
    others = [item for item in key if not _is_integer(item)]
    basic = sum(item is None or item is ... or isinstance(item, slice) for item in others)
    if 0 < basic < len(others):
        return tuple(as_operand(item).reshape(1) if _is_integer(item) else item for item in key)
    return key


def _get_item(tensor: Tensor, key: Any) -> Tensor:
    picked = tensor[_numpy_key(key)]
    if picked.ndim or any(item is ... for item in (key if isinstance(key, tuple) else [key])):
        return picked
    return picked.clone()  # an array's element is a value, which later writes leave alone


def _as_index(tensor: Tensor) -> int:
    # An array tries this first on its index, and would take a mask or a list of one element for a position.
    if not _is_integer(tensor):
        raise TypeError(f"only one integer can stand for an index, not {tensor.dtype} of shape {tensor.shape}")
    return int(tensor)


def _set_item(tensor: Tensor, key: Any, value: Any) -> None:
    overwritable(tensor)[_numpy_key(key)] = value


def _iterate(tensor: Tensor) -> Iterator[Tensor]:
    return (marked(_get_item(tensor, i), ()) for i in range(len(tensor)))


def _rebinding_scalars(update: Callable) -> Callable:
    def apply(tensor: Tensor, other: Any) -> Any:
        if not tensor.ndim:
            return NotImplemented
        # A tensor that shares no memory moves to the new values, and overwrites nothing.
        return update(tensor if tensor._storage is None else overwritable(tensor), other)

    return apply


def _transpose(tensor: Any, *axes: Any) -> Any:
    return np.transpose(tensor, axes[0] if len(axes) == 1 and not _is_integer(axes[0]) else axes or None)


def _reshape(tensor: Any, *shape: Any, order: Any = "C") -> Any:
    return np.reshape(tensor, shape[0] if len(shape) == 1 else shape, order=order)


def _sort(tensor: Any, *args: Any, **kwargs: Any) -> None:
    overwritable(tensor).copy_(np.sort(tensor, *args, **kwargs))


def _fill(tensor: Tensor, value: Any) -> None:
    overwritable(tensor).fill_(value)


_AS_FUNCTIONS = [
    "all", "any", "argmax", "argmin", "argsort", "clip", "conjugate", "copy", "cumprod", "cumsum", "diagonal", "dot",
    "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "searchsorted", "squeeze", "std", "sum",
    "swapaxes", "take", "trace", "var",
]  # fmt: skip

_METHODS: dict[str, Callable] = {
    name: value
    for name, value in vars(Tensor).items()
    if inspect.isfunction(value) and (name[0] != "_" or name.strip("_") in OPERATORS) and name != "backward"
}
_METHODS |= {name: getattr(np, name) for name in _AS_FUNCTIONS}
_METHODS |= {f"__i{name}__": _rebinding_scalars(getattr(Tensor, f"__i{name}__")) for name in ARITHMETIC}
_METHODS |= {
    "__copy__": np.copy,
    "__deepcopy__": lambda tensor, memo: np.copy(tensor),
    "__getitem__": _get_item,
    "__index__": _as_index,
    "__iter__": _iterate,
    "__pos__": np.positive,
    "__setitem__": _set_item,
    "astype": lambda tensor, dtype, *, copy=True: tensor.to(np.dtype(dtype), copy=copy),
    "fill": _fill,
    "flatten": lambda tensor, order="C": np.copy(np.ravel(tensor, order)),
    "reshape": _reshape,
    "sort": _sort,
    "to_device": lambda tensor, device, *, stream=None: tensor.to(device),
    "transpose": _transpose,
}
_ATTRIBUTES: dict[str, Callable] = {
    "T": np.transpose,
    "imag": np.imag,
    "itemsize": lambda tensor: tensor.dtype.itemsize,
    "mT": np.matrix_transpose,
    "real": np.real,
    "size": lambda tensor: tensor.numel(),
}
for _name, _meaning in _METHODS.items():
    _override(_name, _meaning)
for _name, _meaning in _ATTRIBUTES.items():
    _override_attribute(_name, _meaning)
NumpyTensor.flat = property(Flat, lambda tensor, value: Flat(tensor).__setitem__(slice(None), value))  # type: ignore[attr-defined]
