"""Powers and exponentials of matrices, and products of several."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from autodiff import kernels
from autodiff.core import Operand, Tensor, as_operand, primitive
from autodiff.errors import InputError
from autodiff.linalg.common import conjugate, identity_like, matrices
from autodiff.linalg.systems import inv
from autodiff.ops.declare import function
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.product.products import _matmul
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import zeros_like


def _four_powers(a: np.ndarray) -> list[np.ndarray]:
    square = _matmul(a, a)
    return [a, square, _matmul(square, a), _matmul(square, square)]


def _exp_series(powers: list[np.ndarray]) -> np.ndarray:
    """The Taylor series for a matrix of norm at most 1, by Horner's scheme in its fourth power."""
    a, total = powers[0], None
    # 1 / 12! and 1 / 20! are below the precision of float32 and float64.
    terms = 12 if np.finfo(a.dtype).bits == 32 else 20
    lower = [kernels.on_device_of(np.eye(a.shape[-1], dtype=a.dtype), a), *powers[:3]]
    for start in range(terms - 4, -1, -4):
        group = sum(power * (1 / math.factorial(k)) for k, power in enumerate(lower, start))
        total = group if total is None else group + _matmul(powers[3], total)
    return np.asarray(total)


def derivative_along(f: Callable, a: Tensor, direction: Tensor) -> Tensor:
    """The derivative at a of a matrix function such as exp: the upper right block of f([[a, direction], [0, a]])."""
    if not a.numel():
        return direction
    # A large direction would add squarings, and their errors.
    size = abs(direction.detach()).amax((-2, -1), keepdim=True)
    size, n = where(size > 0, size, 1), a.shape[-1]
    block = cat([cat([a, direction / size], -1), cat([zeros_like(a), a], -1)], -2)
    return f(block)[..., :n, n:] * size


@primitive(
    a=lambda g, a: derivative_along(_matrix_exp, a.mT, g),
    tangent=lambda tangents, out, a: derivative_along(_matrix_exp, a, tangents[0]),
    batching="expand",
)
def _matrix_exp(a: np.ndarray) -> np.ndarray:
    """exp(a) is exp(a / 2ˢ) squared s times, where s makes the series short."""
    powers = _four_powers(a)
    # Roots of powers bound the series too, and save a matrix that is far from normal from needless squarings.
    first, third, fourth = (np.abs(powers[k - 1]).sum(-2).max(-1, initial=0) ** (1 / k) for k in (1, 3, 4))
    squarings = np.frexp(np.fmin(first, np.maximum(third, fourth)))[1].clip(0)[..., None, None]
    if squarings.any():
        powers = _four_powers(a * np.ldexp(np.ones((), first.dtype), -squarings))
    result = _exp_series(powers)
    for step in range(squarings.max(initial=0)):
        result = np.where(step < squarings, _matmul(result, result), result)
    return result


@function(accumulates=True)
def matrix_exp(A: Operand) -> Tensor:
    """I + A + A²/2! + ... for each matrix (..., n, n)."""
    return _matrix_exp(matrices(A, "matrix_exp", square=True))


@function(accumulates=True)
def matrix_power(A: Operand, n: int) -> Tensor:
    """Each matrix (..., m, m) multiplied by itself n times; for negative n, its inverse."""
    a, n = as_operand(A), operator.index(n)
    checked = matrices(a, "matrix_power", square=True)
    if n == 0:
        return where(False, a, identity_like(a))
    if n == 1:
        return a.clone()
    result = base = inv(checked) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@function
def multi_dot(tensors: Sequence[Operand]) -> Tensor:
    """The product of two or more matrices, in the cheapest order. The first and the last may be vectors."""
    chain = promoted(tensors)
    shapes = [x.shape for x in chain]
    ends_fit = len(chain) > 1 and {chain[0].ndim, chain[-1].ndim} <= {1, 2}
    inner_fit = ends_fit and all(len(shape) == 2 for shape in shapes[1:-1])
    if not inner_fit or any(shapes[i][-1] != shapes[i + 1][0] for i in range(len(chain) - 1)):
        raise InputError(f"multi_dot: expected two or more matrices that can be multiplied, got shapes {shapes}")
    lengths = [(1, *shapes[0])[-2], *(shape[0] for shape in shapes[1:]), (*shapes[-1], 1)[1]]
    # For chain[start:stop]: the fewest multiplications, and the split that gives them.
    best = {(i, i + 1): (0, i) for i in range(len(chain))}
    for width in range(2, len(chain) + 1):
        for start, stop in enumerate(range(width, len(chain) + 1)):
            best[start, stop] = min(
                (best[start, k][0] + best[k, stop][0] + lengths[start] * lengths[k] * lengths[stop], k)
                for k in range(start + 1, stop)
            )

    def product(start: int, stop: int) -> Tensor:
        split = best[start, stop][1]
        return chain[start] if stop == start + 1 else product(start, split) @ product(split, stop)

    return product(0, len(chain))


@function(accumulates=True)
def vecdot(x: Operand, y: Operand, *, dim: int = -1) -> Tensor:
    """The sum of conj(x) * y along `dim`, broadcast."""
    return (conjugate(as_operand(x)) * y).sum(dim)


@function(accumulates=True)
def frobenius_product(A: Operand, B: Operand) -> Tensor:
    """A : B = trace(Aᴴ B), of shape (...), for matrices (..., m, n)."""
    a, b = matrices(A, "frobenius_product"), matrices(B, "frobenius_product")
    if a.shape[-2:] != b.shape[-2:]:
        raise InputError(f"frobenius_product: the matrices differ in shape: {a.shape} and {b.shape}")
    return (conjugate(a) * b).sum((-2, -1))


@function
def cross(input: Tensor, other: Operand, *, dim: int = -1) -> Tensor:
    """The cross product of the 3-vectors along `dim`, broadcast."""
    return input.cross(other, dim)


@function
def diagonal(A: Operand, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonal of each matrix, as the last axis."""
    return as_operand(A).diagonal(offset, dim1, dim2)


@function
def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers 0 to N - 1 of each element of (..., n), along a new last axis. N defaults to n."""
    x = x if x.ndim else x[None]
    count = x.shape[-1] if N is None else operator.index(N)
    if count < 0:
        raise InputError(f"vander: N cannot be negative, got {N}")
    factors = cat([x.new_ones(*x.shape, min(count, 1)), x[..., None].expand(*x.shape, max(count - 1, 0))], -1)
    return factors.cumprod(-1)
