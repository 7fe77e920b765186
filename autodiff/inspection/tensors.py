"""A tensor at a glance."""

from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.core import Tensor
from autodiff.inspection.text import NO_MATHS, escaped, printable, short
from autodiff.kernels import to_host

_MOST_VALUES_SHOWN = 200


def faults(values: Any) -> str:
    """How many NaNs and infinities an array holds, such as "2 NaN, 1 inf"; empty if it has none."""
    if values.dtype not in dtypes.INEXACT or np.isfinite(values).all():
        return ""
    counts = {"NaN": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def statistics(values: Any) -> dict[str, float]:
    """The min, max, mean and std of the finite values (of their magnitudes, if complex); empty if there are none."""
    values = np.abs(values) if values.dtype in dtypes.COMPLEX else np.asarray(values)
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return {}
    low, high = float(finite.min()), float(finite.max())
    scale = max(-low, high) or 1.0  # so that squares neither overflow nor vanish
    finite /= scale
    return {"min": low, "max": high, "mean": float(finite.mean()) * scale, "std": float(finite.std()) * scale}


def spread(values: Any) -> str:
    """An array's one value, or its statistics."""
    if values.size == 1:
        return short(values.item())
    found = ", ".join(f"{name} {short(value)}" for name, value in statistics(values).items())
    return f"magnitudes: {found}" if found and values.dtype in dtypes.COMPLEX else found


def _heading(tensor: Tensor) -> str:
    history = f"from {tensor.grad_fn.name()}" if tensor.grad_fn else "requires grad" if tensor.requires_grad else ""
    parts = [getattr(tensor, "label", ""), type(tensor).__name__, tensor.shape, tensor.dtype, history]
    return " ".join(filter(None, map(printable, parts)))


def _facts(tensor: Tensor) -> list[tuple[str, str]]:
    """The spread and the faults of a tensor, and of its gradient if it has one."""
    named = {"": tensor, "grad: ": tensor.grad}
    shown = {name: to_host(x._values("describe")) for name, x in named.items() if x is not None}
    return [(name + spread(values), faults(values)) for name, values in shown.items()]


def describe(tensor: Tensor) -> str:
    """A tensor's shape, dtype and statistics and any NaN or infinity, and those of its gradient, as text."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"describe: expected a tensor, got {type(tensor).__name__}")
    lines = [f"{facts} [{found}]" if found else facts for facts, found in _facts(tensor)]
    return "\n".join([_heading(tensor), *filter(None, lines)])


def as_html(tensor: Tensor) -> str:
    """`describe`, with the values: all of a small tensor's, and the corners of a large one's first matrix."""
    values, corner = np.asarray(to_host(tensor._values("repr"))), ""
    if values.size > _MOST_VALUES_SHOWN and values.ndim > 2:
        corner, values = f"[{'0, ' * (values.ndim - 2)}:, :] =\n", values[(0,) * (values.ndim - 2)]
    text = corner + np.array2string(values, precision=4, threshold=_MOST_VALUES_SHOWN, edgeitems=3, separator=", ")
    lines = [f"<b>{escaped(_heading(tensor))}</b>"]
    lines += [f'{escaped(facts)} <b style="color:#d62728">{found}</b>' for facts, found in _facts(tensor)]
    listing = f"<pre style='font-family:monospace'>{text}</pre>" if tensor._array.size > 1 else ""
    return f"<div {NO_MATHS}>{'<br>'.join(lines)}{listing}</div>"
