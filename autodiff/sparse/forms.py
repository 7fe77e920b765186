"""What the library's functions and methods do for sparse tensors: the table `FORMS`. All others raise."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.core import Tensor, as_operand
from autodiff.errors import InputError
from autodiff.ops import overriding
from autodiff.ops.declare import Dims, Scalar, Sizes, axis, sizes
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.product.sparsity import Pattern
from autodiff.ops.shape.joining import cat
from autodiff.sparse import construction, products, reductions
from autodiff.sparse.construction import in_layout, index_array, values_at
from autodiff.sparse.tensor import FORMS, Layout, SparseTensor, lacking, stored

# Functions that take 0 to 0. The linear ones need no coalescing first.
_LINEAR = "neg negative conj conj_physical detach clone"
_ZERO_AT_ZERO = """
    abs absolute asin arcsin asinh arcsinh atan arctan atanh arctanh ceil deg2rad erf erfinv expm1 floor frac isinf
    isnan isneginf isposinf log1p nan_to_num rad2deg relu round sgn sign signbit sin sinh sqrt square tan tanh trunc
"""
_CASTS = "bool byte char short int long half bfloat16 float double cfloat cdouble cpu cuda"
_TRANSPOSED = {Layout.sparse_csr: Layout.sparse_csc, Layout.sparse_csc: Layout.sparse_csr}


def form(*names: str) -> Callable[[Callable], Callable]:
    """Enter a function in `FORMS`."""
    return lambda function: FORMS.update(dict.fromkeys(names, function)) or function


def _merged(x: SparseTensor) -> SparseTensor:
    """x in its own layout, with one entry for each index."""
    return x if x._entries()[0].is_coalesced else in_layout(x.coalesce(), x.layout)


def _on_values(name: str, is_linear: bool, x: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.pop("inplace", False):
        return FORMS[f"{name}_"](x)
    x = x if is_linear else _merged(x)
    return x._with(getattr(x._entries()[1], name)(*args, **kwargs))


def _converted(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A cast or a move. A sparse argument stands for its dtype and its device."""
    args = tuple(other._entries()[1] if isinstance(other, SparseTensor) else other for other in args)
    if not isinstance(x, SparseTensor):
        return getattr(x, name)(*args, **kwargs)
    values = x._entries()[1]
    converted = getattr(values, name)(*args, **kwargs)
    if isinstance(converted, str):  # from `type()`
        return converted.replace("torch.", "torch.sparse.")  # type: ignore[return-value]
    return x if converted is values else x._with(converted)


@form("add")
def _add(input: Any, other: Any, *, alpha: Scalar = 1) -> Tensor:
    """Dense if either term is."""
    if not all(isinstance(x, Tensor | np.ndarray) for x in (input, other)):
        raise lacking("adding anything but a tensor")
    other = other if alpha == 1 else other * alpha
    if not (isinstance(input, SparseTensor) and isinstance(other, SparseTensor)):
        return as_operand(input).to_dense() + as_operand(other).to_dense()
    if input.shape != other.shape or input.sparse_dim() != other.sparse_dim():
        raise InputError(f"add: sparse tensors of shapes {input.shape} and {other.shape} do not broadcast")
    (left, a), (right, b) = input._entries(), other._entries()
    if left is right:
        return input._with(a + b)
    both = SparseTensor(Pattern(np.hstack([left.indices, right.indices]), left.shape), cat([a, b]))
    return in_layout(both.coalesce(), input.layout)


@form("sub", "subtract")
def _sub(input: Any, other: Any, *, alpha: Scalar = 1) -> Tensor:
    return _add(input, other, alpha=-alpha)


def _at_entries(dense: Any, x: SparseTensor, name: str) -> Any:
    """A number itself, or a dense tensor's elements at the entries of x, to whose shape it must broadcast."""
    if not isinstance(dense, Tensor | np.ndarray) or not dense.ndim:
        return dense
    if check_broadcast(name, x.shape, dense.shape) != x.shape:
        raise InputError(f"{name}: shape {dense.shape} does not broadcast to that of the sparse tensor, {x.shape}")
    # Indexing an expanded tensor would give it a gradient of the full shape.
    pattern = x._entries()[0]
    dense = as_operand(dense).reshape(*[1] * (x.ndim - dense.ndim), *dense.shape)
    shape = tuple(dense.shape[: len(pattern.shape)])
    return values_at(dense, Pattern(pattern.indices * (np.array(shape) != 1)[:, None], shape))


@form("mul", "multiply", "rmul")
def _mul(input: Any, other: Any) -> Tensor:
    x, factor = (input, other) if isinstance(input, SparseTensor) else (other, input)
    if not isinstance(factor, SparseTensor):
        return x._with(x._entries()[1] * _at_entries(factor, x, "mul"))
    if x.shape != factor.shape or x.sparse_dim() != factor.sparse_dim():
        raise InputError(f"mul: sparse tensors of shapes {x.shape} and {factor.shape} do not broadcast")
    (left, a), (right, b) = x.coalesce()._entries(), factor.coalesce()._entries()
    found, places = right.find(left)
    shared = Pattern(left.indices[:, found], left.shape, is_coalesced=True)
    return in_layout(SparseTensor(shared, a[x._constant(found)] * b[x._constant(places)]), x.layout)


@form("div", "divide", "true_divide", "truediv")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if isinstance(other, SparseTensor):
        raise lacking("dividing by a tensor")
    x = input if rounding_mode is None else _merged(input)
    return x._with(x._entries()[1].div(_at_entries(other, x, "div"), rounding_mode=rounding_mode))


@form("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) or exponent <= 0:
        raise lacking("pow, unless the exponent is a number above 0,")
    return _on_values("pow", False, input, exponent)


@form("permute")
def _permute(input: SparseTensor, *axes: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    pattern, values = input._entries()
    order = [axis(dim, input.ndim, "permute") for dim in sizes(axes if dims is None else (dims,), "permute")]
    count = len(pattern.shape)
    if sorted(order) != list(range(input.ndim)) or sorted(order[:count]) != list(range(count)):
        raise InputError(f"permute: {order} must order the {count} sparse dimensions, and then the dense ones")
    values = values.permute(0, *(dim - count + 1 for dim in order[count:])).clone()
    if order[:count] == [1, 0]:
        return SparseTensor(pattern.swapped, values, _TRANSPOSED.get(input.layout, input.layout), input._index_dtype)
    if order[:count] == list(range(count)):
        return input._with(values)
    return SparseTensor(Pattern(pattern.indices[order[:count]], tuple(pattern.shape[d] for d in order[:count])), values)


@form("transpose", "swapaxes", "swapdims")
def _transpose(input: SparseTensor, dim0: int, dim1: int) -> Tensor:
    order, (i, j) = list(range(input.ndim)), (axis(dim, input.ndim, "transpose") for dim in (dim0, dim1))
    order[i], order[j] = j, i
    return _permute(input, order)


@form("t")
def _t(input: SparseTensor) -> Tensor:
    if input.ndim > 2:
        raise InputError(f"t: expected at most 2 dimensions, got shape {input.shape}")
    return _transpose(input, 0, -1)


@form("unsqueeze")
def _unsqueeze(input: SparseTensor, dim: int) -> Tensor:
    (pattern, values), dim = input._entries(), axis(dim, input.ndim + 1, "unsqueeze")
    if dim > len(pattern.shape):
        return input._with(values.unsqueeze(dim - len(pattern.shape) + 1).clone())
    shape = (*pattern.shape[:dim], 1, *pattern.shape[dim:])
    return SparseTensor(Pattern(np.insert(pattern.indices, dim, 0, 0), shape, pattern.is_coalesced), values.clone())


@form("index_select")
def _index_select(input: SparseTensor, dim: int, index: Any) -> Tensor:
    wanted, dim = np.atleast_1d(index_array(index, "index_select")), axis(dim, input.ndim, "index_select")
    (pattern, values), length = input._entries(), input.shape[dim]
    if wanted.ndim != 1 or ((wanted < -length) | (wanted >= length)).any():
        raise IndexError(f"index_select: expected a vector of indices within dim {dim}, of size {length}")
    wanted = wanted.astype(np.int64) % max(length, 1)
    if dim >= len(pattern.shape):
        return input._with(values.index_select(dim - len(pattern.shape) + 1, input._constant(wanted)))
    order = np.argsort(wanted, kind="stable")
    entries, places = products.matches(pattern.indices[dim], wanted[order])
    indices = pattern.indices[:, entries]
    indices[dim] = order[places]
    shape = (*pattern.shape[:dim], len(wanted), *pattern.shape[dim + 1 :])
    return SparseTensor(Pattern(indices, shape), values[input._constant(entries)])


@form("select")
def _select(input: SparseTensor, dim: int, index: int) -> Tensor:
    return reductions.sum(_index_select(input, dim, [operator.index(index)]), dim, input.dtype)


@form("getitem")
def _get_item(input: Any, key: Any) -> Tensor:
    key = key if isinstance(key, tuple) else (key,)
    if not isinstance(input, SparseTensor) or not all(type(i) is int or isinstance(i, np.integer) for i in key):
        raise lacking("indexing by anything but integers (see index_select)")
    for index in key:
        input = input.select(0, index)
    return input


@form("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    if not all(isinstance(x, SparseTensor) for x in tensors):
        raise lacking("joining with dense tensors")
    dim = axis(dim, tensors[0].ndim, "cat")
    if len({(x.shape[:dim], x.shape[dim + 1 :], x.ndim, x.sparse_dim()) for x in tensors}) > 1:
        raise InputError(f"cat: shapes {[x.shape for x in tensors]} must agree apart from dim {dim}")
    if dim >= tensors[0].sparse_dim():
        raise lacking("joining along a dense dimension")
    patterns, values = zip(*(x._entries() for x in tensors), strict=True)
    indices, offsets = np.hstack([p.indices for p in patterns]), np.cumsum([0, *(p.shape[dim] for p in patterns)])
    indices[dim] += np.repeat(offsets[:-1], [p.size for p in patterns])
    shape = (*patterns[0].shape[:dim], int(offsets[-1]), *patterns[0].shape[dim + 1 :])
    return SparseTensor(Pattern(indices, shape), cat(values))


@form("stack")
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _cat([x.unsqueeze(dim) for x in tensors], dim)


@form("sum")
def _sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None, axis: Dims = None) -> Tensor:
    return reductions.sum(input, axis if dim is None else dim, dtype, keepdim=keepdim)


@form("norm")
def _norm(input: SparseTensor, p: Any = "fro", dim: Dims = None, **options: Any) -> Tensor:
    if dim is not None or options or not (p == "fro" or (isinstance(p, int | float) and p >= 0)):
        raise lacking("norm, unless it is a p-norm of the whole tensor,")
    return input.coalesce().values().reshape(-1).norm(2 if p == "fro" else p)


@form("zeros_like")
def _zeros_like(input: SparseTensor, **options: Any) -> Tensor:
    pattern, values = input._entries()
    options = {"dtype": input.dtype, "device": input.device} | options
    none = np.zeros((len(pattern.shape), 0), np.int64), values.detach()[:0]
    return in_layout(construction.sparse_coo_tensor(*none, input.shape, **options), input.layout)


@form("equal")
def _equal(input: Tensor, other: Tensor) -> bool:
    if not (isinstance(input, SparseTensor) and isinstance(other, SparseTensor)):
        raise lacking("comparing with a dense tensor")
    if input.shape != other.shape:
        return False
    pairs = (input, other), (other, input)
    return all(a.coalesce().values().equal(stored(b.sparse_mask(a.coalesce()))) for a, b in pairs)


@form("copy_")
def _copy_(tensor: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    if not (isinstance(tensor, SparseTensor) and isinstance(src, SparseTensor)):
        raise lacking("copying to or from a dense tensor")
    return tensor._become(src.to(tensor.dtype), "copy_")


def _change_values(name: str, x: SparseTensor) -> Tensor:
    getattr(x._entries()[1], name)()
    return x


def _new(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, SparseTensor):
        raise lacking(name)
    return getattr(x._entries()[1], name)(*args, **kwargs)


def _in_place(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = FORMS[name](x, *args, **kwargs)
    return x._become(result, f"{name}_") if isinstance(x, SparseTensor) else x._assign(result.to_dense(), f"{name}_")


def _plainly(function: Callable) -> Callable:
    """A method of dense tensors that serves sparse ones too."""
    return lambda *args, **kwargs: overriding.plain_copies[function](*args, **kwargs)


FORMS |= {name: functools.partial(_on_values, name, True) for name in _LINEAR.split()}
FORMS |= {name: functools.partial(_on_values, name, False) for name in _ZERO_AT_ZERO.split()}
FORMS |= {name: functools.partial(_converted, name) for name in [*_CASTS.split(), "to", "type", "type_as"]}
FORMS |= {name: functools.partial(_change_values, name) for name in ("detach_", "retain_grad", "share_memory_")}
FORMS |= {
    f"new_{kind}": functools.partial(_new, f"new_{kind}") for kind in ("zeros", "ones", "full", "empty", "tensor")
}
FORMS |= {name: getattr(products, name) for name in ("matmul", "mm", "mv", "bmm", "addmm", "linear")}
FORMS |= {name: _plainly(getattr(construction, name)) for name in ("to_sparse", "sparse_mask")}
FORMS |= {f"to_sparse_{kind}": _plainly(getattr(construction, f"to_sparse_{kind}")) for kind in ("coo", "csr", "csc")}
FORMS |= {
    "radd": lambda x, other: _add(other, x),
    "rsub": lambda x, other: _sub(other, x),
    "rmatmul": lambda x, other: products.matmul(other, x),
    "to_dense": construction.to_dense,
    "sparse_dim": lambda x: len(x._entries()[0].shape),
    "dense_dim": lambda x: x._entries()[1].ndim - 1,
    "zero_": lambda x: x._become(_zeros_like(x), "zero_"),
}
for _name in ("add", "sub", "mul", "div", "truediv", "pow", "neg", *_ZERO_AT_ZERO.split()):
    FORMS[f"{_name}_"] = FORMS[f"i{_name}"] = functools.partial(_in_place, _name)
