"""The Kullback-Leibler divergence, in closed form for pairs of distributions."""

import math
from collections.abc import Callable
from typing import Any

from autodiff.core import Tensor
from autodiff.distributions.base import Distribution, Independent, sum_last
from autodiff.distributions.continuous import MultivariateNormal, Normal, Uniform
from autodiff.distributions.discrete import Bernoulli, Categorical, weighted
from autodiff.ops.pointwise.conditional import where

_FORMULAS: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Callable], Callable]:
    """A decorator that makes a function (p, q) the `kl_divergence` of these two classes and their subclasses."""

    def register(formula: Callable) -> Callable:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p ‖ q), the mean of log p - log q under p, in the broadcast batch shape."""
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the event shapes {p.event_shape} and {q.event_shape} differ")
    for type_p in type(p).__mro__:
        for type_q in type(q).__mro__:
            if (type_p, type_q) in _FORMULAS:
                return _FORMULAS[type_p, type_q](p, q)
    raise NotImplementedError(f"kl_divergence: no formula for {p} and {q}; add one with register_kl")


@register_kl(Normal, Normal)
@register_kl(Uniform, Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    spread = (p.stddev / q.scale).square() + ((p.mean - q.loc) / q.scale).square()
    return q.entropy() - p.entropy() + 0.5 * (spread - 1)


@register_kl(Uniform, Uniform)
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return where((q.low <= p.low) & (p.high <= q.high), q.entropy() - p.entropy(), math.inf)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    spread = q._whitened_size(p._factor) + q._whitened_size((p.loc - q.loc).unsqueeze(-1))
    return q._log_volume() - p._log_volume() + 0.5 * (spread - p.event_shape[0])


def _terms(p: Tensor, log_p: Tensor, q: Tensor, log_q: Tensor, q_is_exact: bool) -> Tensor:
    """p log(p / q). The logarithm of a q of 0 is finite unless it is `exact`, as when it comes from logits."""
    terms = weighted(p, log_p - log_q)
    return terms if q_is_exact else where((q == 0) & (p > 0), math.inf, terms)


@register_kl(Bernoulli, Bernoulli)
def _bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    zero, one = (_terms(p._mass(i), p._log_mass(i), q._mass(i), q._log_mass(i), q._from_logits) for i in (0, 1))
    return zero + one


@register_kl(Categorical, Categorical)
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    if p.logits.shape[-1] != q.logits.shape[-1]:
        raise ValueError(f"kl_divergence: {p.logits.shape[-1]} classes against {q.logits.shape[-1]}")
    return _terms(p.probs, p.logits, q.probs, q.logits, q._from_logits).sum(-1)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)
