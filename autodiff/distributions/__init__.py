"""Probability distributions. A draw has the shape sample_shape + batch_shape + event_shape."""

import sys

from autodiff import marks
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution, Independent
from autodiff.distributions.continuous import MultivariateNormal, Normal, Uniform
from autodiff.distributions.discrete import Bernoulli, Categorical
from autodiff.distributions.divergence import kl_divergence, register_kl

marks.library(__file__, trusted=False)

# PyTorch keeps each class in a module of its own.
bernoulli = categorical = distribution = independent = sys.modules[__name__]
kl = multivariate_normal = normal = uniform = sys.modules[__name__]
