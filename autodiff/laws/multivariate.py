"""Densities and entropies of vectors and matrices. A `factor` is the lower Cholesky factor L of a matrix L Lᵀ."""

from autodiff import linalg
from autodiff.core import Tensor
from autodiff.laws.base import LOG_PI, LOG_TWO, LOG_TWO_PI
from autodiff.laws.counts import Binomial, Trial, weighted
from autodiff.linalg.common import diagonal_of
from autodiff.ops.pointwise.transcendental import xlogy


def log_volume(factor: Tensor) -> Tensor:
    """Half the log determinant (...) of L Lᵀ."""
    return diagonal_of(factor).log().sum(-1)


def whitened_size(factor: Tensor, columns: Tensor) -> Tensor:
    """The sum (...) of the squares of L⁻¹ `columns` (..., n, k)."""
    return linalg.solve_triangular(factor, columns, upper=False).square().sum((-2, -1))


def squared_distance(factor: Tensor, offset: Tensor) -> Tensor:
    """The squared Mahalanobis length (...) of vectors (..., n)."""
    return whitened_size(factor, offset.unsqueeze(-1))


def normal_log_density(distance: Tensor, volume: Tensor, size: Tensor | int) -> Tensor:
    """From the `squared_distance` to the mean, the `log_volume` of the covariance, and the number of dimensions."""
    return -0.5 * (distance + size * LOG_TWO_PI) - volume


def normal_entropy(volume: Tensor, size: Tensor | int) -> Tensor:
    return volume + 0.5 * size * (1 + LOG_TWO_PI)


def student_log_density(distance: Tensor, volume: Tensor, size: Tensor | int, df: Tensor) -> Tensor:
    """As `normal_log_density`, with `df` degrees of freedom."""
    half = (df + size) / 2
    return half.lgamma() - (df / 2).lgamma() - size / 2 * (df.log() + LOG_PI) - volume - half * (distance / df).log1p()


def dirichlet_log_norm(alpha: Tensor) -> Tensor:
    """The logarithm (...) of the multivariate beta function of (..., n)."""
    return alpha.lgamma().sum(-1) - alpha.sum(-1).lgamma()


def dirichlet_log_density(x: Tensor, alpha: Tensor) -> Tensor:
    return xlogy(alpha - 1, x).sum(-1) - dirichlet_log_norm(alpha)


def dirichlet_mean_logs(alpha: Tensor) -> Tensor:
    """The expected logarithms (..., n) of a draw."""
    return alpha.digamma() - alpha.sum(-1, keepdim=True).digamma()


def dirichlet_variance(alpha: Tensor) -> Tensor:
    total = alpha.sum(-1, keepdim=True)
    return alpha * (total - alpha) / (total.square() * (total + 1))


def dirichlet_entropy(alpha: Tensor) -> Tensor:
    return dirichlet_log_norm(alpha) - ((alpha - 1) * dirichlet_mean_logs(alpha)).sum(-1)


def multinomial_log_mass(counts: Tensor, log_p: Tensor) -> Tensor:
    """The log probability (...) of counts (..., n), given their total."""
    return (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1) + weighted(counts, log_p).sum(-1)


def multinomial_entropy(total: Tensor, p: Tensor, log_p: Tensor) -> Tensor:
    """The entropy (...) for totals (...) and probabilities (..., n). Each count by itself is binomial."""
    log_factorials = Binomial(total.unsqueeze(-1), Trial(p)).expected(lambda count, logs: (count + 1).lgamma())
    return log_factorials.sum(-1) - (total + 1).lgamma() - total * weighted(p, log_p).sum(-1)


def wishart_log_norm(df: Tensor, volume: Tensor, size: int) -> Tensor:
    """The logarithm of the normaliser, from the `log_volume` of the scale."""
    return df * (volume + size * LOG_TWO / 2) + (df / 2).mvlgamma(size)


def wishart_log_density(x_factor: Tensor, df: Tensor, factor: Tensor) -> Tensor:
    """From the factors of the value and of the scale."""
    size = factor.shape[-1]
    unnormalized = (df - size - 1) * log_volume(x_factor) - whitened_size(factor, x_factor) / 2
    return unnormalized - wishart_log_norm(df, log_volume(factor), size)


def inverse_wishart_log_density(x_factor: Tensor, df: Tensor, factor: Tensor) -> Tensor:
    """From the factors of the value and of the scale."""
    size = factor.shape[-1]
    unnormalized = -(df + size + 1) * log_volume(x_factor) - whitened_size(x_factor, factor) / 2
    return unnormalized - wishart_log_norm(df, -log_volume(factor), size)


def wishart_entropy(df: Tensor, factor: Tensor) -> Tensor:
    size, volume = factor.shape[-1], log_volume(factor)
    mean_log_determinant = sum(((df - i) / 2).digamma() for i in range(size)) + size * LOG_TWO + 2 * volume
    return wishart_log_norm(df, volume, size) - (df - size - 1) / 2 * mean_log_determinant + df * size / 2
