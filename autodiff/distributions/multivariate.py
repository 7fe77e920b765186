"""Distributions over vectors and matrices."""

import math
from typing import Any

from autodiff import linalg
from autodiff.core import Operand, Tensor
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution, ExponentialFamily, Shape
from autodiff.distributions.constraints import lower_cholesky, positive, positive_definite, real_vector
from autodiff.distributions.utils import broadcast_parameters, derived
from autodiff.laws import draws
from autodiff.laws import multivariate as laws
from autodiff.laws.base import LOG_PI
from autodiff.laws.bounded import Beta
from autodiff.linalg.common import diagonal_of, identity_like
from autodiff.linalg.tensor_methods import cholesky_inverse
from autodiff.ops.casting import uncast
from autodiff.ops.effects import recorder
from autodiff.ops.elementwise import check_broadcast, promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import arange

_POSITIVE_VECTOR = constraints.independent(positive, 1)
_SPREADS = {"covariance_matrix": positive_definite, "precision_matrix": positive_definite, "scale_tril": lower_cholesky}


class Dirichlet(ExponentialFamily):
    """Vectors (..., n) that sum to 1, with a density in proportion to the product of x ** (concentration - 1)."""

    arg_constraints = {"concentration": _POSITIVE_VECTOR}
    support, has_rsample = constraints.simplex, True
    _batched = ("concentration",)

    def __init__(self, concentration: Operand, validate_args: bool | None = None) -> None:
        (self.concentration,) = broadcast_parameters("Dirichlet", concentration)
        if not self.concentration.ndim:
            raise ValueError("Dirichlet: expected a concentration of shape (..., n), got a single number")
        super().__init__(self.concentration.shape[:-1], self.concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        """Where every concentration is below 1, each corner is a mode, and this is the first."""
        excess = (self.concentration - 1).clamp(min=0)
        first = identity_like(excess.new_empty(1, excess.shape[-1]))[0]
        return where((self.concentration < 1).all(-1, keepdim=True), first, excess / excess.sum(-1, keepdim=True))

    @property
    def variance(self) -> Tensor:
        return laws.dirichlet_variance(self.concentration)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        logs = draws.log_gammas(self._extended_shape(sample_shape), self.concentration)
        return draws.inside_unit_interval(logs.softmax(-1).to(self.concentration.dtype))

    def log_prob(self, value: Operand) -> Tensor:
        return laws.dirichlet_log_density(self._as_value(value, self.concentration), self.concentration)

    def entropy(self) -> Tensor:
        return laws.dirichlet_entropy(self.concentration)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return (self.concentration,)

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        return laws.dirichlet_log_norm(*natural_params)


def _batch_mv(matrices: Tensor, vectors: Tensor) -> Tensor:
    """The products (..., m) of matrices (..., m, n) and vectors (..., n)."""
    return (vectors.unsqueeze(-2) @ matrices.mT).squeeze(-2)


def _precision_to_scale_tril(precision: Tensor) -> Tensor:
    # Reversing rows and columns gives U with precision = U Uᵀ, and U⁻ᵀ is the factor of the covariance.
    upper = linalg.cholesky(precision.flip((-2, -1))).flip((-2, -1))
    return linalg.solve_triangular(upper.mT, identity_like(upper), upper=False)


class _Factored(Distribution):
    """A distribution with a positive definite matrix, given as that, as its inverse, or as its Cholesky factor."""

    # Not broadcast, so that a matrix that the batch shares is solved with once.
    _unbroadcasted_scale_tril: Tensor
    _shared: tuple[str, ...] = ("_unbroadcasted_scale_tril",)

    def _one_of(self, *matrices: Operand | None) -> tuple[str, Any]:
        given = [(name, matrix) for name, matrix in zip(_SPREADS, matrices, strict=True) if matrix is not None]
        if len(given) != 1:
            raise ValueError(f"{type(self).__name__}: give exactly one of {', '.join(_SPREADS)}")
        return given[0]

    def _factor_of(self, name: str, matrix: Tensor) -> Tensor:
        if name == "scale_tril":
            if self._validate_args:
                self._check(name, matrix, lower_cholesky)
            return matrix.tril()
        # The factorisation is the test of definiteness.
        if self._validate_args:
            self._require(linalg.is_symmetric(matrix), matrix, f"{name} must be finite and symmetric")
        try:
            return linalg.cholesky(matrix) if name == "covariance_matrix" else _precision_to_scale_tril(matrix)
        except linalg.LinAlgError as error:
            raise NotPositiveDefinite(f"{type(self).__name__}: {name} must be positive definite ({error})") from None

    def _for_each(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, *matrix.shape[-2:])

    @derived
    def scale_tril(self) -> Tensor:
        """Lower triangular L (..., n, n) with covariance_matrix = L Lᵀ."""
        return self._for_each(self._unbroadcasted_scale_tril)

    @derived
    @uncast
    def covariance_matrix(self) -> Tensor:
        """The matrices (..., n, n)."""
        return self._for_each(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @derived
    def precision_matrix(self) -> Tensor:
        """The inverse (..., n, n) of `covariance_matrix`."""
        return self._for_each(cholesky_inverse(self._unbroadcasted_scale_tril))


class NotPositiveDefinite(linalg.LinAlgError, ValueError):
    """PyTorch raises one or the other of these, as its checks are on or off."""


class Gaussian(_Factored):
    """What the two multivariate normals share."""

    support, has_rsample = real_vector, True
    loc: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    def _whitened_size(self, columns: Tensor) -> Tensor:
        """The trace of Cᵀ Σ⁻¹ C, for columns C (..., n, k)."""
        return laws.whitened_size(self._unbroadcasted_scale_tril, columns)

    def _log_volume(self) -> Tensor:
        return laws.log_volume(self._unbroadcasted_scale_tril)

    def _precision_diagonal(self) -> Tensor:
        return diagonal_of(self.precision_matrix)

    def _spread_under(self, other: "Gaussian") -> Tensor:
        """The trace of this covariance times the other's precision."""
        return other._whitened_size(self._unbroadcasted_scale_tril)

    def log_prob(self, value: Operand) -> Tensor:
        distance = self._whitened_size((self._as_value(value, self.loc) - self.loc).unsqueeze(-1))
        return laws.normal_log_density(distance, self._log_volume(), self.event_shape[0])

    def entropy(self) -> Tensor:
        return laws.normal_entropy(self._log_volume(), self.event_shape[0]).expand(self.batch_shape)


class MultivariateNormal(Gaussian):
    """The Gaussian over vectors with mean `loc` (..., n).

    One of three matrices (..., n, n) gives its spread: the covariance, its inverse, or its lower Cholesky factor.
    """

    arg_constraints = {"loc": real_vector, **_SPREADS}
    _batched = ("loc",)

    def __init__(
        self,
        loc: Operand,
        covariance_matrix: Operand | None = None,
        precision_matrix: Operand | None = None,
        scale_tril: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = self._one_of(covariance_matrix, precision_matrix, scale_tril)
        loc, matrix = promoted((loc, given), to_float=True)
        if not loc.ndim or matrix.ndim < 2 or matrix.shape[-2] != matrix.shape[-1]:
            raise ValueError(f"MultivariateNormal: expected (..., n) and (..., n, n), got {loc.shape}, {matrix.shape}")
        shape = check_broadcast("MultivariateNormal", loc.shape, matrix.shape[:-1])
        if shape[-1] != matrix.shape[-1]:
            raise ValueError(f"MultivariateNormal: expected (..., n) and (..., n, n), got {loc.shape}, {matrix.shape}")
        self.loc = loc.expand(shape)
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self._unbroadcasted_scale_tril = self._factor_of(name, matrix)
        setattr(self, name, self._for_each(matrix))

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape)

    @uncast
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = draws.normals(self._extended_shape(sample_shape), self.loc)
        return self.loc + _batch_mv(self._unbroadcasted_scale_tril, noise)


class LowRankMultivariateNormal(Gaussian):
    """The Gaussian with mean `loc` (..., n) and covariance W Wᵀ + D, from `cov_factor` (..., n, k) and `cov_diag`.

    Its densities, draws and entropy take time in proportion to n k², and build no matrix (n, n).
    """

    arg_constraints = {
        "loc": real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": _POSITIVE_VECTOR,
    }
    _batched = ("loc", "cov_factor", "cov_diag")
    _shared = ("_unbroadcasted_cov_factor", "_unbroadcasted_cov_diag", "_capacitance_tril")

    @uncast
    def __init__(self, loc: Operand, cov_factor: Operand, cov_diag: Operand, validate_args: bool | None = None) -> None:
        loc, factor, diagonal = promoted((loc, cov_factor, cov_diag), to_float=True)
        if not loc.ndim or factor.shape[-2:-1] != loc.shape[-1:] or diagonal.shape[-1:] != loc.shape[-1:]:
            shapes = f"{loc.shape}, {factor.shape} and {diagonal.shape}"
            raise ValueError(f"LowRankMultivariateNormal: expected (..., n), (..., n, k) and (..., n), got {shapes}")
        shape = check_broadcast("LowRankMultivariateNormal", loc.shape, factor.shape[:-1], diagonal.shape)
        self.loc, self.cov_factor, self.cov_diag = loc.expand(shape), factor.expand(*shape, -1), diagonal.expand(shape)
        self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag = factor, diagonal
        super().__init__(shape[:-1], shape[-1:], validate_args)
        # By Woodbury's identity, the factor of I + Wᵀ D⁻¹ W (..., k, k) stands in for that of the covariance.
        inner = self._scaled_factor().mT @ factor
        self._capacitance_tril = linalg.cholesky(inner + identity_like(inner))

    def _scaled_factor(self) -> Tensor:
        return self._unbroadcasted_cov_factor / self._unbroadcasted_cov_diag.unsqueeze(-1)

    def _correction(self) -> Tensor:
        """C (..., k, n), where the precision is D⁻¹ - Cᵀ C."""
        return linalg.solve_triangular(self._capacitance_tril, self._scaled_factor().mT, upper=False)

    @derived
    @uncast
    def _unbroadcasted_scale_tril(self) -> Tensor:
        # With the diagonal scaled to 1, the matrix to factor has no eigenvalue below 1.
        root = self._unbroadcasted_cov_diag.sqrt().unsqueeze(-1)
        factor = self._unbroadcasted_cov_factor / root
        outer = factor @ factor.mT
        return root * linalg.cholesky(outer + identity_like(outer))

    @derived
    @uncast
    def covariance_matrix(self) -> Tensor:
        """The covariances (..., n, n)."""
        factor = self._unbroadcasted_cov_factor
        return self._for_each(factor @ factor.mT + self._unbroadcasted_cov_diag.diag_embed())

    @property
    def variance(self) -> Tensor:
        return (self._unbroadcasted_cov_factor.square().sum(-1) + self._unbroadcasted_cov_diag).expand(self.loc.shape)

    @uncast
    def _whitened_size(self, columns: Tensor) -> Tensor:
        plain = (columns.square() / self._unbroadcasted_cov_diag.unsqueeze(-1)).sum((-2, -1))
        return plain - (columns.mT @ self._correction().mT).square().sum((-2, -1))

    def _log_volume(self) -> Tensor:
        return laws.log_volume(self._capacitance_tril) + self._unbroadcasted_cov_diag.log().sum(-1) / 2

    def _precision_diagonal(self) -> Tensor:
        return 1 / self._unbroadcasted_cov_diag - self._correction().square().sum(-2)

    def _spread_under(self, other: Gaussian) -> Tensor:
        on_diagonal = (self._unbroadcasted_cov_diag * other._precision_diagonal()).sum(-1)
        return other._whitened_size(self._unbroadcasted_cov_factor) + on_diagonal

    @uncast
    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape, factor = self._extended_shape(sample_shape), self._unbroadcasted_cov_factor
        shared = _batch_mv(factor, draws.normals((*shape[:-1], factor.shape[-1]), self.loc))
        return self.loc + shared + self._unbroadcasted_cov_diag.sqrt() * draws.normals(shape, self.loc)


class Wishart(_Factored, ExponentialFamily):
    """The sum (..., n, n) of the outer products of `df` Gaussian vectors of mean 0. `df` must exceed n - 1.

    One of three matrices (..., n, n) gives their spread: the covariance, its inverse, or its lower Cholesky factor.
    """

    support, has_rsample = positive_definite, True
    _batched = ("df",)
    _mean_carrier_measure = 0
    arg_constraints = derived(lambda self: {"df": constraints.greater_than(self.event_shape[-1] - 1), **_SPREADS})

    def __init__(
        self,
        df: Operand,
        covariance_matrix: Operand | None = None,
        precision_matrix: Operand | None = None,
        scale_tril: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, given = self._one_of(covariance_matrix, precision_matrix, scale_tril)
        df, matrix = promoted((df, given), to_float=True)
        if matrix.ndim < 2 or matrix.shape[-2] != matrix.shape[-1]:
            raise ValueError(f"Wishart: expected {name} of shape (..., n, n), got {matrix.shape}")
        self.df = df.to(matrix.device).expand(check_broadcast("Wishart", df.shape, matrix.shape[:-2]))
        super().__init__(self.df.shape, matrix.shape[-2:], validate_args)
        self._unbroadcasted_scale_tril = self._factor_of(name, matrix)
        setattr(self, name, self._for_each(matrix))

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self.event_shape[-1] - 1
        return where(excess > 0, excess, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        matrix = self.covariance_matrix
        diagonal = diagonal_of(matrix)
        return self.df[..., None, None] * (matrix.square() + diagonal.unsqueeze(-1) * diagonal.unsqueeze(-2))

    def _draw(self, shape: tuple[int, ...]) -> Tensor:
        """Bartlett's factor has normal draws below its diagonal, and roots of chi-squared ones on it."""
        halves = (self.df.unsqueeze(-1) - arange(shape[-1], device=self.df.device)) / 2
        roots = (2 * draws.gammas(shape[:-1], halves)).sqrt()
        factor = self._unbroadcasted_scale_tril @ (roots.diag_embed() + draws.normals(shape, self.df).tril(-1))
        return factor @ factor.mT

    @uncast
    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """Differentiable draws. Those that round to a singular matrix are drawn again, up to so many times.

        That happens where `df` is close to n - 1. By default there are 10 more tries, or none if it is traced.
        """
        shape = self._extended_shape(sample_shape)
        matrices = self._draw(shape)
        can_look = recorder() is None and matrices._trace is None and not matrices.is_meta
        for _ in range(10 * can_look if max_try_correction is None else max_try_correction):
            is_sound = positive_definite.check(matrices)
            if can_look and is_sound.all():
                break
            matrices = where(is_sound[..., None, None], matrices, self._draw(shape))
        return matrices

    def log_prob(self, value: Operand) -> Tensor:
        factor = linalg.cholesky(self._as_value(value, self.df))
        return laws.wishart_log_density(factor, self.df, self._unbroadcasted_scale_tril)

    def entropy(self) -> Tensor:
        return laws.wishart_entropy(self.df, self._unbroadcasted_scale_tril)

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        return -self.precision_matrix / 2, (self.df - self.event_shape[-1] - 1) / 2

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        (matrix, power), size = natural_params, self.event_shape[-1]
        return laws.wishart_log_norm(2 * power + size + 1, -linalg.slogdet(-2 * matrix)[1] / 2, size)


class LKJCholesky(Distribution):
    """Cholesky factors (..., dim, dim) of correlation matrices R, whose density goes as det(R) ** (concentration - 1).

    Rows are independent. Left of the diagonal, each has a uniform direction and a squared length from a beta law.
    """

    arg_constraints = {"concentration": positive}
    support = constraints.corr_cholesky
    _batched, _shared = ("concentration",), ("dim",)

    def __init__(self, dim: int, concentration: Operand = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky: dim must be at least 2, got {dim}")
        self.dim, (self.concentration,) = dim, broadcast_parameters("LKJCholesky", concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _squared_lengths(self) -> Beta:
        """The law (..., dim - 1) for each row but the first."""
        rows = arange(1, self.dim, dtype=self.concentration.dtype, device=self.concentration.device)
        return Beta(rows / 2, self.concentration.unsqueeze(-1) + (self.dim - 1 - rows) / 2)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        batch, like = (*sample_shape, *self.batch_shape), self.concentration
        logits = self._squared_lengths().draw_logits((*batch, self.dim - 1)).detach().to(like.dtype)
        directions = draws.normals((*batch, self.dim - 1, self.dim), like).tril()
        lengths = logits.sigmoid().unsqueeze(-1) / draws.above_zero(directions.square().sum(-1, keepdim=True))
        diagonal = cat([like.new_ones(*batch, 1), draws.above_zero((-logits).sigmoid()).sqrt()], -1)
        return cat([like.new_zeros(*batch, 1, self.dim), directions * lengths.sqrt()], -2) + diagonal.diag_embed()

    def log_prob(self, value: Operand) -> Tensor:
        law, diagonal = self._squared_lengths(), diagonal_of(self._as_value(value, self.concentration))[..., 1:]
        log_norms = law.a * LOG_PI + law.b.lgamma() - (law.a + law.b).lgamma()
        return (2 * (law.b - 1) * diagonal.log() - log_norms).sum(-1)
