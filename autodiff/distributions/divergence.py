"""The Kullback-Leibler divergence, in closed form for pairs of distributions.

Most pairs share one formula for each second family q: the mean of -log q under p needs only a few moments of p.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

from autodiff.core import Tensor
from autodiff.distributions.base import Distribution, ExponentialFamily, Independent
from autodiff.distributions.bounded import Beta, ContinuousBernoulli, Uniform
from autodiff.distributions.discrete import Bernoulli, Binomial, Categorical, Geometric, OneHotCategorical, Poisson
from autodiff.distributions.multivariate import Dirichlet, Gaussian
from autodiff.distributions.positives import Exponential, Gamma, HalfCauchy, HalfNormal, Pareto
from autodiff.distributions.reals import Cauchy, Gumbel, Laplace, Normal
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.utils import _sum_rightmost
from autodiff.laws.base import EULER, LOG_TWO, log_one_minus_exp
from autodiff.laws.counts import weighted
from autodiff.laws.multivariate import dirichlet_log_norm, dirichlet_mean_logs
from autodiff.ops.elementwise import check_broadcast
from autodiff.ops.pointwise.conditional import where
from autodiff.ops.pointwise.incomplete import log_beta
from autodiff.ops.pointwise.transcendental import xlogy

Formula = Callable[[Any, Any], Tensor]
_KL_REGISTRY: dict[tuple[type, type], Formula] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Callable], Callable]:
    """A decorator that makes a function (p, q) the `kl_divergence` of these two classes and their subclasses."""
    if not (isinstance(type_p, type) and isinstance(type_q, type)):
        raise TypeError(f"register_kl: expected two classes, got {type_p!r} and {type_q!r}")

    def register(formula: Callable) -> Callable:
        _KL_REGISTRY[type_p, type_q] = formula
        return formula

    return register


def _unknown(p: Distribution, q: Distribution, why: str = "") -> NotImplementedError:
    pair = f"{type(p).__name__} and {type(q).__name__}"
    return NotImplementedError(f"kl_divergence: no formula for {pair}{why}; add one with register_kl")


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p ‖ q), the mean of log p - log q under p, in the broadcast batch shape."""
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if (formula := _KL_REGISTRY.get(pair)) is not None:
            if formula.__module__ == __name__ and p.event_shape != q.event_shape:
                raise ValueError(f"kl_divergence: the event shapes {p.event_shape} and {q.event_shape} differ")
            return formula(p, q)
    raise _unknown(p, q)


def _register_all(kinds: list[type], type_q: type) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _KL_REGISTRY.update({(type_p, type_q): formula for type_p in kinds})
        return formula

    return register


def _ends(p: Any) -> tuple[Any, Any]:
    return getattr(p.support, "lower_bound", -math.inf), getattr(p.support, "upper_bound", math.inf)


def _from_cross_entropy(p: Distribution, q: Distribution, cross_entropy: Tensor) -> Tensor:
    """The divergence, which is infinite where p reaches outside the support of q."""
    (low, high), (least, most) = _ends(p), _ends(q)
    outside, divergence = (low < least) | (high > most), cross_entropy - p.entropy()
    return divergence if outside is False else where(outside, math.inf, divergence)


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (xlogy(high, high) - xlogy(low, low)) / (high - low) - 1


def _mean_log(p: Any) -> Tensor:
    """The mean of log x."""
    if isinstance(p, Beta):
        return p.concentration1.digamma() - (p.concentration1 + p.concentration0).digamma()
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    if isinstance(p, Pareto):
        return p.scale.log() + 1 / p.alpha
    return (p.concentration.digamma() if isinstance(p, Gamma) else -EULER) - p.rate.log()


def _log_mean_decay(p: Any, rate: Tensor) -> Tensor:
    """The logarithm of the mean of exp(-rate · x)."""
    if isinstance(p, Normal):
        return (p.scale * rate).square() / 2 - p.loc * rate
    if isinstance(p, Gumbel):
        return (1 + p.scale * rate).lgamma() - p.loc * rate
    if isinstance(p, Uniform):
        width = (p.high - p.low) * rate
        return log_one_minus_exp(-width) - width.log() - p.low * rate
    return -(rate / p.rate).log1p() * (p.concentration if isinstance(p, Gamma) else 1)


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return 0.5 * (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) - ratio.log()


@_register_all([Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Pareto, Uniform], Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    spread = (p.variance + (p.mean - q.loc).square()) / q.variance
    return q.entropy() - p.entropy() + 0.5 * (spread - 1)


@_register_all([Beta, ContinuousBernoulli, Exponential, Gamma, Pareto, Uniform], Exponential)
def _to_exponential(p: Distribution, q: Exponential) -> Tensor:
    return _from_cross_entropy(p, q, q.rate * p.mean - q.rate.log())


@_register_all([Beta, Exponential, Gamma, Pareto, Uniform], Gamma)
def _to_gamma(p: Distribution, q: Gamma) -> Tensor:
    a = q.concentration
    return _from_cross_entropy(p, q, a.lgamma() - a * q.rate.log() - (a - 1) * _mean_log(p) + q.rate * p.mean)


@register_kl(Uniform, Beta)
def _uniform_to_beta(p: Uniform, q: Beta) -> Tensor:
    a, b = q.concentration1, q.concentration0
    mean = (a - 1) * _mean_log(p) + (b - 1) * _mean_log_between(1 - p.high, 1 - p.low)
    return _from_cross_entropy(p, q, log_beta(a, b) - mean)


@_register_all([Beta, ContinuousBernoulli, Uniform], ContinuousBernoulli)
def _to_continuous_bernoulli(p: Distribution, q: ContinuousBernoulli) -> Tensor:
    return _from_cross_entropy(p, q, q._log_normalizer(q.logits) - q.logits * p.mean)


@_register_all([Beta, ContinuousBernoulli, Uniform], Uniform)
def _to_uniform(p: Distribution, q: Uniform) -> Tensor:
    return _from_cross_entropy(p, q, q.entropy())


@_register_all([Pareto, Uniform], Pareto)
def _to_pareto(p: Distribution, q: Pareto) -> Tensor:
    return _from_cross_entropy(p, q, (q.alpha + 1) * _mean_log(p) - q.alpha * q.scale.log() - q.alpha.log())


@_register_all([Exponential, Gamma, Gumbel, Normal, Uniform], Gumbel)
def _to_gumbel(p: Distribution, q: Gumbel) -> Tensor:
    decay = (_log_mean_decay(p, 1 / q.scale) + q.loc / q.scale).exp()
    return q.scale.log() + (p.mean - q.loc) / q.scale + decay - p.entropy()


@_register_all([Laplace, Normal], Laplace)
def _to_laplace(p: Laplace | Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale
    if isinstance(p, Laplace):
        # Not by `abs`, whose slope of 0 at 0 would lose the curvature there.
        size = where(z < 0, -z, z)
        distance = size + (-size).exp()
    else:
        distance = math.sqrt(2 / math.pi) * (-z.square() / 2).exp() + z * (z / math.sqrt(2)).erf()
    return LOG_TWO + q.scale.log() + distance * p.scale / q.scale - p.entropy()


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)).log1p()


def _infinite(p: Any, q: Any) -> Tensor:
    return p._like.new_full(check_broadcast("kl_divergence", p.batch_shape, q.batch_shape), math.inf)


# The first family always reaches outside the support of the second.
for _p, _q in [
    *itertools.product([Gumbel, Laplace, Normal], [Exponential, Gamma]),
    *itertools.product([Exponential, Gamma, Gumbel, Laplace, Normal, Pareto], [Beta, ContinuousBernoulli, Uniform]),
    *itertools.product([Beta, ContinuousBernoulli, Exponential, Gamma, Gumbel, Laplace, Normal], [Pareto]),
    *itertools.product([Poisson], [Bernoulli, Binomial]),
]:
    _KL_REGISTRY[_p, _q] = _infinite


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return dirichlet_log_norm(b) - dirichlet_log_norm(a) + ((a - b) * dirichlet_mean_logs(a)).sum(-1)


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


@register_kl(Gaussian, Gaussian)
def _gaussians(p: Gaussian, q: Gaussian) -> Tensor:
    spread = p._spread_under(q) + q._whitened_size((p.loc - q.loc).unsqueeze(-1))
    return q._log_volume() - p._log_volume() + 0.5 * (spread - p.event_shape[0])


def _terms(p: Tensor, log_p: Tensor, q: Tensor, log_q: Tensor, q_is_exact: bool) -> Tensor:
    """p log(p / q). The logarithm of a q of 0 is finite unless it is `exact`, as when it comes from logits."""
    terms = weighted(p, log_p - log_q)
    return terms if q_is_exact else where((q == 0) & (p > 0), math.inf, terms)


@register_kl(Bernoulli, Bernoulli)
def _trials(p: Any, q: Any) -> Tensor:
    first, second = p._trial, q._trial
    (log_p, log_not_p), (log_q, log_not_q) = first.logs(), second.logs()
    success = _terms(first.p, log_p, second.p, log_q, q._is_logits)
    return success + _terms(first.q, log_not_p, second.q, log_not_q, q._is_logits)


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    if (p.total_count < q.total_count).any():
        raise _unknown(p, q, " where the second has more trials")
    return where(p.total_count > q.total_count, math.inf, p.total_count * _trials(p, q))


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return _trials(p, q) / p.probs


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return xlogy(p.rate, p.rate) - xlogy(p.rate, q.rate) - (p.rate - q.rate)


@register_kl(Bernoulli, Poisson)
def _bernoulli_to_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - xlogy(p.probs, q.rate) - p.entropy()


@register_kl(Categorical, Categorical)
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    if p._num_events != q._num_events:
        raise ValueError(f"kl_divergence: {p._num_events} classes against {q._num_events}")
    return _terms(p.probs, p.logits, q._param, q.logits, q._is_logits).sum(-1)


@register_kl(OneHotCategorical, OneHotCategorical)
def _one_hots(p: OneHotCategorical, q: OneHotCategorical) -> Tensor:
    return _categoricals(p._categorical, q._categorical)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _unknown(p, q, " that reinterpret different axes")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(HalfCauchy, HalfCauchy)
@register_kl(HalfNormal, HalfNormal)
def _of_bases(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or not all(transform.bijective for transform in p.transforms):
        raise _unknown(p, q, " unless they have the same bijective transforms")
    return _of_bases(p, q)


@register_kl(ExponentialFamily, ExponentialFamily)
def _of_one_family(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise _unknown(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent_at(q._natural_params)
