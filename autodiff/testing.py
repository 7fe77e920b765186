"""Comparing tensors in tests, as `torch.testing` does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor, as_operand
from autodiff.kernels import widened

# (rtol, atol) by the dtype of one real number.
_TOLERANCES = {"bfloat16": (1.6e-2, 1e-5), "float16": (1e-3, 1e-5), "float32": (1.3e-6, 1e-5), "float64": (1e-7, 1e-7)}
_PROPERTIES: dict[str, Callable] = {"layout": lambda x: x.layout, "strides": lambda x: x.stride(), "classes": type}


def _tolerances(*arrays: np.ndarray) -> tuple[float, float]:
    return max(_TOLERANCES[x.real.dtype.name] if x.dtype in dtypes.INEXACT else (0, 0) for x in arrays)


def _difference(
    actual: Any, expected: Any, limits: tuple | None, equal_nan: bool, check_dtype: bool, alike: list[str]
) -> str | None:
    """What keeps two values from being close, or None."""
    if actual is None or expected is None:
        return None if actual is expected else "only one of the values is None"
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        for name in alike:
            if (found := _PROPERTIES[name](actual)) != (wanted := _PROPERTIES[name](expected)):
                return f"the tensors differ in their {name}: {found} and {wanted}"
        actual, expected = actual.to_dense(), expected.to_dense()
    typed = all(isinstance(x, Tensor | np.ndarray) for x in (actual, expected))
    a, b = (x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x) for x in (actual, expected))
    if a.dtype not in dtypes.NUMERIC or b.dtype not in dtypes.NUMERIC:
        raise TypeError(f"assert_close cannot compare a {type(actual).__name__} with a {type(expected).__name__}")
    if a.shape != b.shape:
        return f"the shapes differ: {a.shape} and {b.shape}"
    if check_dtype and typed and a.dtype != b.dtype:
        return f"the dtypes differ: {a.dtype} and {b.dtype}"
    rtol, atol = limits or _tolerances(a, b)
    a, b = widened(a), widened(b)
    apart = ~np.isclose(a, b, rtol, atol, equal_nan)
    if not (rtol or atol) and a.dtype in dtypes.INTEGER:  # isclose rounds large integers
        apart = a != b
    if not apart.any():
        return None
    first = tuple(np.argwhere(apart)[0].tolist())
    return (
        f"{apart.sum()} of {apart.size} elements are not close (rtol={rtol}, atol={atol}); "
        f"at {first}, got {a[first]} and expected {b[first]}"
    )


def _tree_difference(actual: Any, expected: Any, *options: Any) -> str | None:
    keys: Any
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        keys = actual.keys()
        if keys != expected.keys():
            return f"the keys differ: {list(keys)} and {list(expected)}"
    elif all(isinstance(x, Sequence) and not isinstance(x, str) for x in (actual, expected)):
        keys = range(len(actual))
        if len(actual) != len(expected):
            return f"the lengths differ: {len(actual)} and {len(expected)}"
    else:
        return _difference(actual, expected, *options)
    for key in keys:
        if problem := _tree_difference(actual[key], expected[key], *options):
            return f"item {key!r}: {problem}"
    return None


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    check_device: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    allow_subclasses: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless shapes and dtypes agree, and |actual - expected| <= atol + rtol |expected|.

    Takes tensors, arrays and numbers, and sequences and mappings of them. The default tolerances follow the dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    checks = {"layout": check_layout, "strides": check_stride, "classes": not allow_subclasses}
    alike = [name for name, is_checked in checks.items() if is_checked]
    limits = None if rtol is None else (rtol, atol)
    if problem := _tree_difference(actual, expected, limits, equal_nan, check_dtype, alike):
        raise AssertionError(msg(problem) if callable(msg) else msg or problem)


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    """The older form of `assert_close`. It ignores dtypes, takes NaNs as equal, and has wider tolerances."""
    actual, expected = as_operand(actual), as_operand(expected)
    if rtol is None and atol is None:
        older = {dtypes.float16: (1e-3, 1e-3), dtypes.float32: (1e-4, 1e-5), dtypes.float64: (1e-5, 1e-8)}
        rtol, atol = max(older.get(x._array.dtype, (0.0, 0.0)) for x in (actual, expected))
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False, msg=msg or None)
