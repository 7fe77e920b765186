"""`scipy.stats`, with derivatives. A name that has none here is SciPy's own, and refuses a tracked tensor."""

import math

import scipy.stats

from autodiff import marks
from autodiff.laws import bounded, counts, reals
from autodiff.laws import multivariate as _laws
from autodiff.laws.base import Mirrored
from autodiff.laws.truncated import TruncatedNormal
from autodiff.ops.tensors.creation import tensor as _tensor
from autodiff.scipy.calls import rest_of
from autodiff.scipy.stats.multivariate import Dirichlet, Multinomial, MultivariateNormal, MultivariateT, Wishart
from autodiff.scipy.stats.multivariate import entropy as entropy
from autodiff.scipy.stats.univariate import Continuous, Discrete, all_positive

# A frozen distribution's parameters are attributes, which `compile` must see being read.
marks.library(__file__, trusted=False)

norm = Continuous("norm", "", reals.Normal)
cauchy = Continuous("cauchy", "", reals.Cauchy)
gumbel_l = Continuous("gumbel_l", "", lambda: Mirrored(reals.Gumbel()))
gumbel_r = Continuous("gumbel_r", "", reals.Gumbel)
laplace = Continuous("laplace", "", reals.Laplace)
logistic = Continuous("logistic", "", reals.Logistic)
# An infinite df stands for the Gaussian.
t = Continuous("t", "df", lambda df: reals.Student(df.clamp(max=1e30)))
vonmises = Continuous("vonmises", "kappa", reals.VonMises, lambda kappa: kappa >= 0)

beta = Continuous("beta", "a b", bounded.Beta)
chi2 = Continuous("chi2", "df", lambda df: bounded.Gamma(df / 2), unit=2)
expon = Continuous("expon", "", bounded.Exponential)
f = Continuous("f", "dfn dfd", bounded.Fisher)
gamma = Continuous("gamma", "a", bounded.Gamma)
genpareto = Continuous("genpareto", "c", bounded.GeneralizedPareto, lambda c: abs(c) < math.inf)
halfcauchy = Continuous("halfcauchy", "", bounded.HalfCauchy)
halfnorm = Continuous("halfnorm", "", bounded.HalfNormal)
invgamma = Continuous("invgamma", "a", bounded.InverseGamma)
lognorm = Continuous("lognorm", "s", bounded.LogNormal)
pareto = Continuous("pareto", "b", bounded.Pareto)
rayleigh = Continuous("rayleigh", "", lambda: bounded.Weibull(_tensor(2.0)), unit=math.sqrt(2))
truncnorm = Continuous("truncnorm", "a b", TruncatedNormal, lambda a, b: a < b)
uniform = Continuous("uniform", "", bounded.Uniform)
weibull_min = Continuous("weibull_min", "c", bounded.Weibull)

bernoulli = Discrete("bernoulli", "p", lambda p: counts.Bernoulli(counts.Trial(p)), lambda p: (p >= 0) & (p <= 1))
betabinom = Discrete(
    "betabinom", "n a b", counts.BetaBinomial, lambda n, a, b: (n >= 0) & (n % 1 == 0) & all_positive(a, b)
)
binom = Discrete(
    "binom",
    "n p",
    lambda n, p: counts.Binomial(n, counts.Trial(p)),
    lambda n, p: (n >= 0) & (n % 1 == 0) & (p >= 0) & (p <= 1),
)
geom = Discrete("geom", "p", lambda p: counts.Geometric(counts.Trial(p)), lambda p: (p > 0) & (p <= 1), origin=1)
nbinom = Discrete(
    "nbinom", "n p", lambda n, p: counts.NegativeBinomial(n, counts.Trial(p)), lambda n, p: (n > 0) & (p > 0) & (p <= 1)
)
poisson = Discrete("poisson", "mu", counts.Poisson, lambda mu: mu >= 0)

dirichlet = Dirichlet("dirichlet", "alpha seed")
invwishart = Wishart("invwishart", _laws.inverse_wishart_log_density)
multinomial = Multinomial("multinomial", "n p seed")
multivariate_normal = MultivariateNormal("multivariate_normal", "mean cov allow_singular seed")
multivariate_t = MultivariateT("multivariate_t", "loc shape df allow_singular seed")
wishart = Wishart("wishart", _laws.wishart_log_density)

__getattr__ = rest_of(scipy.stats)
