"""Reductions, scans, sorting and products."""

import string
from typing import Any

from autodiff import dtypes
from autodiff.onnx.forms.table import form
from autodiff.onnx.graph import BOOL, FLOAT64, INT64, NoForm, Value, where
from autodiff.onnx.sizes import is_size, same

Dims = tuple[int, ...]


def _as_numbers(x: Value) -> Value:
    """Bools and short integers, which runtimes lack most reductions for, as int64."""
    return x if x.is_float else x.to(INT64)


@form("sum")
def _sum(x: Value, *, dims: Dims, keepdim: bool) -> Value:
    return _as_numbers(x).reduce("Sum", dims, keepdim)


@form("mean")
def _mean(x: Value, *, dims: Dims, keepdim: bool) -> Value:
    if x.ndim == 4 and x.dtype.itemsize < 8 and dims == (-2, -1):  # runtimes keep a convolution's layout through this
        means = x.op("GlobalAveragePool")
        return means if keepdim else means.op("Flatten", shape=x.shape[:2])
    return x.reduce("Mean", dims, keepdim)


@form("prod")
def _prod(x: Value, *, dim: int, keepdim: bool) -> Value:
    return _as_numbers(x).reduce("Prod", [dim], keepdim)


@form("length")
def _length(x: Value, *, dims: Dims, keepdim: bool) -> Value:
    return x.reduce("L2", dims, keepdim) if dims else abs(x)


@form("extreme")
def _extreme(x: Value, *, dims: Dims, keepdim: bool, largest: bool) -> Value:
    return _as_numbers(x).reduce("Max" if largest else "Min", dims, keepdim)


@form("position_of_extreme")
def _position_of_extreme(x: Value, *, dim: int, keepdim: bool, largest: bool) -> Value:
    return _as_numbers(x).op("ArgMax" if largest else "ArgMin", axis=dim % x.ndim, keepdims=int(keepdim))


@form("sorted_positions")
def _sorted_positions(x: Value, *, dim: int, descending: bool, count: Any = None) -> Value:
    shape = list(x.shape)
    shape[dim] = shape[dim] if count is None else count
    if same(shape[dim], 0):  # which TopK refuses
        return x.graph.constant(0, INT64).expand(*shape)
    return _as_numbers(x).op("TopK", [shape[dim]], axis=dim, largest=int(descending), outputs=2, shape=shape)[1]


@form("insertion_points")
def _insertion_points(rows: Value, values: Value, *, right: bool) -> Value:
    """A binary search, which settles one bit of each position at a time."""
    length, found = rows.shape[-1], rows.graph.constant(0, INT64).expand(*values.shape)
    for bit in reversed(range(31 if is_size(length) else length.bit_length())):
        further = found + 2**bit
        is_inside = further <= length
        before = rows.op("GatherElements", where(is_inside, further - 1, 0), axis=-1)
        found = where(is_inside & before.compare("le" if right else "lt", values), further, found)
    return found


@form("cumsum")
def _cumsum(x: Value, *, dim: int, reverse: bool) -> Value:
    return _as_numbers(x).op("CumSum", x.graph.constant(dim, INT64), reverse=int(reverse))


@form("cumprod")
def _cumprod(x: Value, *, reverse: bool) -> Value:
    # Magnitudes multiply as their logarithms add, which float64 does to more digits than float32 has.
    sizes = _cumsum(abs(x).to(FLOAT64).op("Log"), dim=-1, reverse=reverse).op("Exp")
    flips = _cumsum(x < 0, dim=-1, reverse=reverse).op("Mod", 2).to(BOOL)
    return where(flips, -sizes, sizes) if x.is_float else where(flips, -sizes, sizes).op("Round")


@form("softmax")
def softmax(x: Value, *, dim: int, log: bool = False) -> Value:
    """Softmax along one axis."""
    kind = "LogSoftmax" if log else "Softmax"
    # Earlier opsets normalise over all the axes from that one on.
    return x.op(kind, axis=dim) if x.graph.opset >= 13 else x.moved(dim, -1).op(kind, axis=-1).moved(-1, dim)


@form("matmul", "times_vector", "inner")
def _matmul(a: Value, b: Value) -> Value:
    return a.op("MatMul", b)


@form("unrounded_matmul")
def _unrounded_matmul(a: Value, b: Value) -> Value:
    return _matmul(a.to(dtypes.float32), b.to(dtypes.float32))


@form("contraction")
def _contraction(a: Value, b: Value, *, how: Any) -> Value:
    if max(how.left + how.right) >= len(string.ascii_lowercase):
        raise NoForm("for so many axes")
    left, right, result = ("".join(string.ascii_lowercase[label] for label in labels) for labels in how)
    lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
    return a.op("Einsum", b, equation=f"{left},{right}->{result}", shape=[lengths[label] for label in result])


@form("squared_distances")
def _squared_distances(a: Value, b: Value) -> Value:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).reduce("SumSquare", [-1])
