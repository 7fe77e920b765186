"""Distributions over real numbers and vectors."""

import math

from autodiff import linalg
from autodiff.core import Operand, Tensor
from autodiff.distributions.base import Distribution, Shape, broadcast_parameters
from autodiff.linalg.common import diagonal_of, identity_like
from autodiff.linalg.predicates import is_symmetric
from autodiff.linalg.tensor_methods import cholesky_inverse
from autodiff.ops.casting import uncast
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.special_functions import ndtr, ndtri
from autodiff.ops.tensors.creation import full_like
from autodiff.random import rand, randn

_LOG_TWO_PI = math.log(2 * math.pi)


class Normal(Distribution):
    """The Gaussian with mean `loc` and standard deviation `scale`, broadcast to the batch shape."""

    has_rsample = True

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_parameters("Normal", loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require(self.loc == self.loc, self.loc, "loc must be a number")
        self._require(self.scale > 0, self.scale, "scale must be positive")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + self.scale * noise

    def _standardized(self, value: Operand) -> Tensor:
        return (self._as_value(value, self.loc) - self.loc) / self.scale

    def log_prob(self, value: Operand) -> Tensor:
        return -0.5 * (self._standardized(value).square() + _LOG_TWO_PI) - self.scale.log()

    def cdf(self, value: Operand) -> Tensor:
        return ndtr(self._standardized(value))

    def icdf(self, value: Operand) -> Tensor:
        return self.loc + self.scale * ndtri(self._as_value(value, self.loc))

    def entropy(self) -> Tensor:
        return 0.5 * (1 + _LOG_TWO_PI) + self.scale.log()


class Uniform(Distribution):
    """Equal density on [low, high), with the bounds broadcast to the batch shape."""

    has_rsample = True

    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_parameters("Uniform", low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._require(self.low < self.high, self._width, "high - low must be positive")

    @property
    def _width(self) -> Tensor:
        return self.high - self.low

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return self._width.square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        draws = self.icdf(rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device))
        # Rounding can reach `high`, which has no density.
        return where(draws < self.high, draws, self.low)

    def _within_bounds(self, value: Operand) -> Tensor:
        value = self._as_value(value, self.low)
        self._require((self.low <= value) & (value <= self.high), value, "values must lie between low and high")
        return value

    def log_prob(self, value: Operand) -> Tensor:
        value = self._within_bounds(value)
        return where((self.low <= value) & (value < self.high), -self._width.log(), -math.inf)

    def cdf(self, value: Operand) -> Tensor:
        return ((self._within_bounds(value) - self.low) / self._width).clamp(0, 1)

    def icdf(self, value: Operand) -> Tensor:
        return self.low + self._width * self._as_value(value, self.low)

    def entropy(self) -> Tensor:
        return self._width.log()


class MultivariateNormal(Distribution):
    """The Gaussian over vectors with mean `loc` (..., n).

    One of three matrices (..., n, n) gives its spread: the covariance, its inverse, or its lower Cholesky factor.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Operand,
        covariance_matrix: Operand | None = None,
        precision_matrix: Operand | None = None,
        scale_tril: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [matrix for matrix in (covariance_matrix, precision_matrix, scale_tril) if matrix is not None]
        if len(given) != 1:
            raise ValueError("MultivariateNormal: give exactly one of covariance_matrix, precision_matrix, scale_tril")
        loc, matrix = promoted((loc, given[0]), to_float=True)
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(f"MultivariateNormal: expected (..., n) and (..., n, n), got {loc.shape}, {matrix.shape}")
        batch_shape = check_broadcast("MultivariateNormal", loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch_shape, loc.shape[-1:], validate_args)
        self._require(loc == loc, loc, "loc must hold numbers")
        self.loc = loc.expand(self._extended_shape())
        # Not broadcast, so that a matrix that the batch shares is solved with once.
        self._factor = self._checked(matrix) if scale_tril is not None else self._root(matrix, precision_matrix is None)

    def _checked(self, factor: Tensor) -> Tensor:
        self._require(factor == factor.tril(), factor, "scale_tril must be lower triangular")
        self._require(diagonal_of(factor) > 0, diagonal_of(factor), "the diagonal of scale_tril must be positive")
        return factor.tril()

    def _root(self, matrix: Tensor, is_covariance: bool) -> Tensor:
        name = "covariance_matrix" if is_covariance else "precision_matrix"
        if self._validate_args:
            self._require(is_symmetric(matrix), matrix, f"{name} must be finite and symmetric")
        try:
            if is_covariance:
                return linalg.cholesky(matrix)
            # Reversing rows and columns gives U with precision = U Uᵀ, and U⁻ᵀ is the factor of the covariance.
            upper = linalg.cholesky(matrix.flip((-2, -1))).flip((-2, -1))
        except linalg.LinAlgError as error:
            raise ValueError(f"MultivariateNormal: {name} must be positive definite ({error})") from None
        return linalg.solve_triangular(upper.mT, identity_like(upper), upper=False)

    def _for_each(self, matrix: Tensor) -> Tensor:
        return matrix.expand(self.batch_shape + self.event_shape * 2)

    @property
    def scale_tril(self) -> Tensor:
        """Lower triangular L (..., n, n) with covariance L Lᵀ."""
        return self._for_each(self._factor)

    @property
    @uncast
    def covariance_matrix(self) -> Tensor:
        """The covariances (..., n, n)."""
        return self._for_each(self._factor @ self._factor.mT)

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse (..., n, n) of the covariance matrix."""
        return self._for_each(cholesky_inverse(self._factor))

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self._factor.square().sum(-1).expand(self.loc.shape)

    @uncast
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + (noise.unsqueeze(-2) @ self._factor.mT).squeeze(-2)

    def _whitened_size(self, columns: Tensor) -> Tensor:
        """The sum of the squares of L⁻¹ `columns`."""
        return linalg.solve_triangular(self._factor, columns, upper=False).square().sum((-2, -1))

    def _log_volume(self) -> Tensor:
        return diagonal_of(self._factor).log().sum(-1)

    def log_prob(self, value: Operand) -> Tensor:
        distance = self._whitened_size((self._as_value(value, self.loc) - self.loc).unsqueeze(-1))
        return -0.5 * (distance + self.event_shape[0] * _LOG_TWO_PI) - self._log_volume()

    def entropy(self) -> Tensor:
        return (0.5 * self.event_shape[0] * (1 + _LOG_TWO_PI) + self._log_volume()).expand(self.batch_shape)
