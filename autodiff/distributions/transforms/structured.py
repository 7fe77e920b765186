"""Transforms of whole vectors and matrices."""

import math

from autodiff import linalg
from autodiff.core import Tensor
from autodiff.distributions import constraints
from autodiff.distributions.transforms.base import Fixed, Shape, Transform
from autodiff.distributions.transforms.pointwise import log_tanh_slope
from autodiff.distributions.utils import triangle_size, tril_matrix_to_vec, vec_to_tril_matrix
from autodiff.laws.draws import above_zero
from autodiff.linalg.common import diagonal_of, identity_like
from autodiff.ops.casting import uncast
from autodiff.ops.pointwise.transcendental import logaddexp
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import arange
from autodiff.ops.tensors.properties import Size

_MATRICES = constraints.independent(constraints.real, 2)


def _split(transform: Transform, shape: Shape, count: int) -> tuple[Size, Size]:
    """A shape as that of the batch, and that of an event of `count` axes."""
    if len(shape) < count:
        raise ValueError(f"{type(transform).__name__}: expected at least {count} dimensions, got shape {tuple(shape)}")
    return Size(shape[: len(shape) - count]), Size(shape[len(shape) - count :])


def _sums_from_the_end(x: Tensor) -> Tensor:
    return x.flip(-1).cumsum(-1).flip(-1)


class ReshapeTransform(Transform):
    """Gives events of `in_shape` the shape `out_shape`."""

    bijective = True
    domain = constraints.dependent_property(lambda self: constraints.independent(constraints.real, len(self.in_shape)))
    codomain = constraints.dependent_property(
        lambda self: constraints.independent(constraints.real, len(self.out_shape))
    )

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"ReshapeTransform: {self.in_shape} and {self.out_shape} differ in their element counts")

    def _batch(self, shape: Shape, expected: Size) -> Size:
        batch, event = _split(self, shape, len(expected))
        if event != expected:
            raise ValueError(f"ReshapeTransform: expected a shape that ends in {expected}, got {tuple(shape)}")
        return batch

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._batch(x.shape, self.in_shape))

    def forward_shape(self, shape: Shape) -> Shape:
        return self._batch(shape, self.in_shape) + self.out_shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._batch(shape, self.out_shape) + self.in_shape


class SoftmaxTransform(Fixed):
    """Maps vectors (..., n) onto the simplex. It is not one to one, so it suits optimisation but not densities."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Fixed):
    """Maps vectors (..., n) one to one onto the simplex (..., n + 1), and 0 to its centre.

    Each element is the log odds of the share that it breaks off what is left of a stick.
    """

    domain, codomain, bijective = constraints.real_vector, constraints.simplex, True

    def _even_odds(self, x: Tensor) -> Tensor:
        return -arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _log_pieces(self, x: Tensor) -> Tensor:
        odds, zero = x + self._even_odds(x), x.new_zeros(*x.shape[:-1], 1)
        return -cat([logaddexp(-odds, 0), zero], -1) - cat([zero, logaddexp(odds, 0).cumsum(-1)], -1)

    def _call(self, x: Tensor) -> Tensor:
        return above_zero(self._log_pieces(x).exp())

    def _inverse(self, y: Tensor) -> Tensor:
        left = above_zero(_sums_from_the_end(y[..., 1:]))
        return y[..., :-1].log() - left.log() - self._even_odds(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._log_pieces(x).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (length,) = _split(self, shape, 1)
        return Size((*batch, length + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (length,) = _split(self, shape, 1)
        return Size((*batch, length - 1))


class LowerCholeskyTransform(Fixed):
    """Maps any matrices (..., n, n) to lower triangular ones, with exp of their diagonal."""

    domain, codomain = _MATRICES, constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + diagonal_of(x).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + diagonal_of(y).log().diag_embed()


class PositiveDefiniteTransform(Fixed):
    """Maps any matrices (..., n, n) to L Lᵀ, where L is their `LowerCholeskyTransform`."""

    domain, codomain = _MATRICES, constraints.positive_definite

    @uncast
    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(linalg.cholesky(y))


class CorrCholeskyTransform(Fixed):
    """Maps vectors (..., n (n - 1) / 2) one to one onto the Cholesky factors (..., n, n) of correlation matrices.

    The tanh of each element is the signed share that it takes of what is left of its row's length.
    """

    domain, codomain, bijective = constraints.real_vector, constraints.corr_cholesky, True

    def _log_left(self, x: Tensor) -> Tensor:
        """The logarithm (..., n, n) of the length that is left before each element."""
        steps = vec_to_tril_matrix(log_tanh_slope(x), -1)
        return (steps.cumsum(-1) - steps) / 2

    def _call(self, x: Tensor) -> Tensor:
        shares = vec_to_tril_matrix(x.tanh(), -1)
        return (shares + identity_like(shares)) * self._log_left(x).exp()

    def _inverse(self, y: Tensor) -> Tensor:
        after = _sums_from_the_end(y.square()).roll(-1, -1)
        return (tril_matrix_to_vec(y, -1) / tril_matrix_to_vec(after, -1).sqrt()).asinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor, intermediates: object = None) -> Tensor:
        return log_tanh_slope(x).sum(-1) + self._log_left(x).tril(-1).sum((-2, -1))

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (length,) = _split(self, shape, 1)
        return batch + (triangle_size(length, -1),) * 2

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (rows, columns) = _split(self, shape, 2)
        if rows != columns:
            raise ValueError(f"CorrCholeskyTransform: expected square matrices, got shape {tuple(shape)}")
        return Size((*batch, rows * (rows - 1) // 2))
