"""SciPy's families of vectors and matrices. As there, a result loses its axes of length 1."""

import math
from collections.abc import Callable
from typing import Any

from autodiff import linalg
from autodiff.core import Operand, Tensor
from autodiff.errors import InputError
from autodiff.laws import multivariate as laws
from autodiff.linalg.common import diagonal_of, epsilon, identity_like
from autodiff.ops.declare import require
from autodiff.ops.elementwise import promoted
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.special_functions import entr
from autodiff.ops.shape.broadcasting import broadcast_tensors
from autodiff.ops.shape.joining import cat
from autodiff.ops.tensors.creation import eye
from autodiff.scipy.calls import like_scipy, taking_lists
from autodiff.scipy.stats.frozen import Family
from autodiff.special.scipy_forms import rel_entr


def _public(function: Callable) -> Any:
    return like_scipy(taking_lists(function))


def _square(name: str, spread: Tensor, size: int | None) -> Tensor:
    """A matrix (n, n), from itself, its diagonal, or one number for all of the diagonal."""
    size = size or (len(spread) if spread.ndim else 1)
    if spread.shape not in ((), (size,), (size, size)):
        raise InputError(f"{name}: expected a matrix ({size}, {size}) or its diagonal, got shape {spread.shape}")
    return spread if spread.ndim == 2 else spread * eye(size, dtype=spread.dtype, device=spread.device)


class _Ellipsoid:
    """A centre and a positive semidefinite matrix, with its `volume` and `rank`, and the `distance` of points x."""

    def __init__(self, name: str, x: Operand | None, centre: Any, spread: Any, allow_singular: bool) -> None:
        spread = getattr(spread, "covariance", 1 if spread is None else spread)  # SciPy's Covariance objects have one
        points, mean, matrix = promoted([0 if x is None else x, 0 if centre is None else centre, spread], to_float=True)
        matrix = _square(name, matrix, None if centre is None else mean.numel())
        size = self.size = len(matrix)
        if mean.ndim > 1:
            raise InputError(f"{name}: the mean must be a vector, got shape {mean.shape}")
        points = points.unsqueeze(-1) if not points.ndim or (points.ndim == 1 and size == 1) else points
        if points.shape[-1] not in (1, size):
            raise InputError(f"{name}: expected points of shape (..., {size}), got {points.shape}")
        self.offset = (points - mean).expand(*points.shape[:-1], size)
        self.rank: Any = size
        self.is_outside: Any = None
        filled = self._filled(matrix) if allow_singular else 0
        self.factor = linalg.cholesky(matrix + filled if allow_singular else matrix)
        self.volume = laws.log_volume(self.factor)
        if allow_singular:
            self.volume = self.volume - (size - self.rank) * self.filling.log() / 2

    def _filled(self, matrix: Tensor) -> Tensor:
        """What makes the matrix definite: a multiple of the projector on the directions in which it has no spread."""
        # SciPy's thresholds.
        cutoff = epsilon(matrix) * (1e6 if epsilon(matrix) < 1e-10 else 1e3)
        projector = matrix @ linalg.pinv(matrix, rtol=cutoff)
        null, largest = identity_like(matrix) - projector, diagonal_of(matrix.detach()).amax()
        self.rank, self.filling = diagonal_of(projector.detach()).sum().round(), where(largest > 0, largest, 1)
        self.is_outside = (self.offset @ null).detach().square().sum(-1).sqrt() > 1e3 * cutoff * largest.sqrt()
        return self.filling * null

    def log_density(self, formula: Callable, *others: Tensor) -> Tensor:
        value = formula(laws.squared_distance(self.factor, self.offset), self.volume, self.rank, *others)
        return (value if self.is_outside is None else where(self.is_outside, -math.inf, value)).squeeze()


class MultivariateNormal(Family):
    """The Gaussian over vectors (..., n). `cov` is a matrix (n, n), its diagonal, or one number."""

    def _logpdf(self, x: Operand, mean: Any, cov: Any, allow_singular: bool) -> Tensor:
        return _Ellipsoid(self.name, x, mean, cov, allow_singular).log_density(laws.normal_log_density)

    @_public
    def logpdf(self, x: Operand, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        """The logarithm (...) of the density."""
        return self._logpdf(x, mean, cov, allow_singular)

    @_public
    def pdf(self, x: Operand, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        """The density (...)."""
        return self._logpdf(x, mean, cov, allow_singular).exp()

    @_public
    def entropy(self, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Any:
        """The expected negative log density."""
        shape = _Ellipsoid(self.name, None, mean, cov, allow_singular)
        return laws.normal_entropy(shape.volume, shape.rank)


class MultivariateT(Family):
    """Student's t over vectors (..., n). `shape` is a matrix (n, n), its diagonal, or one number."""

    def _logpdf(self, x: Operand, loc: Any, shape: Any, df: Any, allow_singular: bool) -> Tensor:
        ellipsoid = _Ellipsoid(self.name, x, loc, shape, allow_singular)
        if isinstance(df, float) and df == math.inf:
            return ellipsoid.log_density(laws.normal_log_density)
        df = promoted([df, ellipsoid.volume])[0]
        require(df > 0, df, f"{self.name}: df must be positive")
        return ellipsoid.log_density(laws.student_log_density, df)

    @_public
    def logpdf(self, x: Operand, loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: bool = False) -> Any:
        """The logarithm (...) of the density."""
        return self._logpdf(x, loc, shape, df, allow_singular)

    @_public
    def pdf(self, x: Operand, loc: Any = None, shape: Any = 1, df: Any = 1, allow_singular: bool = False) -> Any:
        """The density (...)."""
        return self._logpdf(x, loc, shape, df, allow_singular).exp()


def _is_one(total: Tensor) -> Tensor:
    return abs(total.detach() - 1) <= max(1e-8, 8 * epsilon(total))


class Dirichlet(Family):
    """Vectors that sum to 1. As in SciPy, the components of x (n, ...) come first, and the last may be left out."""

    def _checked(self, alpha: Operand, *others: Operand) -> list[Tensor]:
        tensors = promoted([alpha, *others], to_float=True)
        if tensors[0].ndim != 1:
            raise InputError(f"dirichlet: alpha must be a vector, got shape {tensors[0].shape}")
        require(tensors[0] > 0, tensors[0], "dirichlet: alpha must be positive")
        return tensors

    def _logpdf(self, points: Operand, concentration: Operand) -> Tensor:
        alpha, x = self._checked(concentration, points)
        if not x.ndim or len(alpha) - len(x) not in (0, 1):
            raise InputError(f"dirichlet: x must begin with {len(alpha)} components or one fewer, got shape {x.shape}")
        x = x.movedim(0, -1)
        x = x if x.shape[-1] == len(alpha) else cat([x, 1 - x.sum(-1, keepdim=True)], -1)
        require((x >= 0) & (x <= 1), x, "dirichlet: x must lie in [0, 1]")
        require(_is_one(x.sum(-1)), x.sum(-1), "dirichlet: the components of x must sum to 1")
        return laws.dirichlet_log_density(x, alpha).squeeze()

    @_public
    def logpdf(self, x: Operand, alpha: Operand) -> Any:
        """The logarithm (...) of the density."""
        return self._logpdf(x, alpha)

    @_public
    def pdf(self, x: Operand, alpha: Operand) -> Any:
        """The density (...)."""
        return self._logpdf(x, alpha).exp()

    @_public
    def mean(self, alpha: Operand) -> Any:
        """The expected value (n,)."""
        (alpha,) = self._checked(alpha)
        return (alpha / alpha.sum()).squeeze()

    @_public
    def var(self, alpha: Operand) -> Any:
        """The variance (n,) of each component."""
        return laws.dirichlet_variance(*self._checked(alpha)).squeeze()

    @_public
    def entropy(self, alpha: Operand) -> Any:
        """The expected negative log density."""
        return laws.dirichlet_entropy(*self._checked(alpha))


class Multinomial(Family):
    """The counts (..., k) in n draws with probabilities p (..., k). A p that does not sum to 1 gives NaN."""

    def _or_nan(self, n: Tensor, p: Tensor, value: Tensor) -> Tensor:
        return where((n >= 0) & (n % 1 == 0) & (p >= 0).all(-1) & _is_one(p.sum(-1)), value, math.nan)

    def _logpmf(self, *given: Operand) -> Tensor:
        x, n, p = promoted(given, to_float=True)
        if not x.ndim or x.shape[-1:] != p.shape[-1:]:
            raise InputError(f"multinomial: x and p must end in the same length, got shapes {x.shape} and {p.shape}")
        is_possible = ((x >= 0) & (x % 1 == 0)).all(-1, keepdim=True) & (x.sum(-1) == n).unsqueeze(-1)
        value = laws.multinomial_log_mass(where(is_possible, x, 0), p.log())
        return self._or_nan(n, p, where(is_possible[..., 0], value, -math.inf))

    @_public
    def logpmf(self, x: Operand, n: Operand, p: Operand) -> Any:
        """The log probability (...) of the counts."""
        return self._logpmf(x, n, p)

    @_public
    def pmf(self, x: Operand, n: Operand, p: Operand) -> Any:
        """The probability (...) of the counts."""
        return self._logpmf(x, n, p).exp()

    @_public
    def entropy(self, n: Operand, p: Operand) -> Any:
        """The expected negative log probability (...)."""
        n, p = promoted([n, p], to_float=True)
        return self._or_nan(n, p, laws.multinomial_entropy(n, p, p.log()))


class Wishart(Family):
    """Positive definite matrices. As in SciPy, several of them are stacked along the last axis: (n, n, ...)."""

    def __init__(self, name: str, log_density: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__(name, "df scale seed")
        self._log_density = log_density

    def _logpdf(self, *given: Operand) -> Tensor:
        x, df, scale = promoted(given, to_float=True)
        factor = linalg.cholesky(_square(self.name, scale, None))
        size = len(factor)
        require(df > size - 1, df, f"{self.name}: df must exceed {size - 1}")
        if x.ndim < 2:
            x = x.reshape(1, 1, -1) if size == 1 else _square(self.name, x, size)
        if x.shape[:2] != factor.shape:
            raise InputError(f"{self.name}: expected x of shape ({size}, {size}, ...), got {x.shape}")
        return self._log_density(linalg.cholesky(x.movedim((0, 1), (-2, -1))), df, factor).squeeze()

    @_public
    def logpdf(self, x: Operand, df: Operand, scale: Operand) -> Any:
        """The logarithm (...) of the density."""
        return self._logpdf(x, df, scale)

    @_public
    def pdf(self, x: Operand, df: Operand, scale: Operand) -> Any:
        """The density (...)."""
        return self._logpdf(x, df, scale).exp()


@_public
def entropy(pk: Operand, qk: Operand | None = None, base: float | None = None, axis: int | None = 0) -> Any:
    """The entropy of the weights `pk` along `axis`, or their divergence from `qk`. Each is normalised first."""
    if base is not None and base <= 0:
        raise InputError(f"entropy: base must be positive, got {base}")
    weights = broadcast_tensors(*promoted([pk] if qk is None else [pk, qk], to_float=True))
    shares = [x / x.sum(axis, keepdim=True) for x in weights]
    total = (entr(*shares) if qk is None else rel_entr(*shares)).sum(axis)
    return total if base is None else total / math.log(base)
