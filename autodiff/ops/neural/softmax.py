"""Softmax and its logarithm."""

from autodiff import dtypes, kernels
from autodiff.core import Array, Tensor, primitive
from autodiff.dtypes import DType
from autodiff.errors import DtypeError
from autodiff.ops.declare import axis, op

_NATIVE = kernels.REGISTRY["softmax"].dtypes


def _gradient(g: Tensor, out: Tensor, dim: int, log: bool) -> Tensor:
    return g - out.exp() * g.sum(dim, True) if log else out * (g - (g * out).sum(dim, True))


def _first_order(g: Array, out: Array, dim: int, log: bool) -> list:
    return [kernels.softmax_backward(g, out, axis=dim + out.ndim, log=log)]


@primitive(x=_gradient, first_order=_first_order, batching="expand")
def _softmax(x: Array, *, dim: int, log: bool) -> Array:
    return kernels.softmax(x, axis=dim + x.ndim, log=log)


def normalized(x: Tensor, dim: int, log: bool) -> Tensor:
    """`log_softmax` if `log`, or else `softmax`."""
    name, ndim = "log_softmax" if log else "softmax", x._array.ndim
    if x._array.dtype not in _NATIVE:
        if x.dtype in dtypes.COMPLEX:
            raise DtypeError(f"{name}: expected real numbers, got {x.dtype}")
        dtype = x.dtype if x.dtype in dtypes.INEXACT else dtypes.get_default_dtype()
        return normalized(x.double(), dim, log).to(dtype)
    position = axis(dim, ndim, name)
    return _softmax(x, dim=position - ndim, log=log) if ndim else _softmax(x[None], dim=-1, log=log)[0]


@op
def softmax(input: Tensor, dim: int, dtype: DType = None) -> Tensor:
    """exp(input), scaled to sum to 1 along `dim`. Where every value is -inf, every weight is 0."""
    return normalized(input if dtype is None else input.to(dtype), dim, log=False)


@op
def log_softmax(input: Tensor, dim: int, dtype: DType = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return normalized(input if dtype is None else input.to(dtype), dim, log=True)


def input_gradient(grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType) -> Tensor:
    """The gradient of the input of `softmax`, from its output. Libraries' own `Function`s call this."""
    return (output * (grad_output - (grad_output * output).sum(dim, True))).to(input_dtype)
