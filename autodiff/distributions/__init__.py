"""Probability distributions. A draw has the shape sample_shape + batch_shape + event_shape."""

import sys

from autodiff import marks
from autodiff.distributions import constraint_registry, constraints, transforms, utils
from autodiff.distributions.base import Distribution, ExponentialFamily, Independent
from autodiff.distributions.bounded import Beta, ContinuousBernoulli, Kumaraswamy, Uniform
from autodiff.distributions.compound import LogisticNormal, MixtureSameFamily
from autodiff.distributions.constraint_registry import biject_to, transform_to
from autodiff.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    Multinomial,
    NegativeBinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    Poisson,
)
from autodiff.distributions.divergence import _KL_REGISTRY, kl_divergence, register_kl
from autodiff.distributions.multivariate import (
    Dirichlet,
    LKJCholesky,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Wishart,
    _batch_mv,
    _precision_to_scale_tril,
)
from autodiff.distributions.positives import (
    Chi2,
    Exponential,
    FisherSnedecor,
    Gamma,
    GeneralizedPareto,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LogNormal,
    Pareto,
    Weibull,
)
from autodiff.distributions.reals import Cauchy, Gumbel, Laplace, Normal, StudentT, VonMises
from autodiff.distributions.relaxed import (
    ExpRelaxedCategorical,
    LogitRelaxedBernoulli,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from autodiff.distributions.transformed import TransformedDistribution
from autodiff.distributions.transforms import *
from autodiff.distributions.transforms import identity_transform
from autodiff.laws.multivariate import squared_distance as _batch_mahalanobis

marks.library(__file__, trusted=False)

__all__ = [name for name in dir() if name[0].isupper()]
__all__ += ["biject_to", "identity_transform", "kl_divergence", "register_kl", "transform_to"]

# PyTorch keeps each class in a module of its own.
_INNER_PATHS = """
    bernoulli beta binomial categorical cauchy chi2 continuous_bernoulli dirichlet distribution exp_family exponential
    fishersnedecor gamma generalized_pareto geometric gumbel half_cauchy half_normal independent inverse_gamma kl
    kumaraswamy laplace lkj_cholesky log_normal logistic_normal lowrank_multivariate_normal mixture_same_family
    multinomial multivariate_normal negative_binomial normal one_hot_categorical pareto poisson relaxed_bernoulli
    relaxed_categorical studentT transformed_distribution uniform von_mises weibull wishart
"""
globals().update(dict.fromkeys(_INNER_PATHS.split(), sys.modules[__name__]))
