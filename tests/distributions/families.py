"""One batch of each family, built from the same numbers on any library."""

import numpy as np


def spread(r):
    return r @ r.mT + r.new_ones(3).diag()


# `r` is real, `a` and `b` are positive, and `p` lies in (0, 1), each of shape (2, 3). `m` has shape (2, 3, 3).
FAMILIES = {
    "Bernoulli": "Bernoulli(p)",
    "Bernoulli from logits": "Bernoulli(logits=r)",
    "Beta": "Beta(a, b)",
    "Binomial": "Binomial(5, p)",
    "Binomial from logits": "Binomial(5, logits=r)",
    "Categorical": "Categorical(a)",
    "Categorical from logits": "Categorical(logits=r)",
    "Cauchy": "Cauchy(r, a)",
    "Chi2": "Chi2(a)",
    "ContinuousBernoulli": "ContinuousBernoulli(p)",
    "Dirichlet": "Dirichlet(a)",
    "Exponential": "Exponential(a)",
    "FisherSnedecor": "FisherSnedecor(2 * a, 3 * b)",
    "Gamma": "Gamma(a, b)",
    "GeneralizedPareto": "GeneralizedPareto(r, a, p - 0.55)",
    "Geometric": "Geometric(p)",
    "Geometric from logits": "Geometric(logits=r)",
    "Gumbel": "Gumbel(r, a)",
    "HalfCauchy": "HalfCauchy(a)",
    "HalfNormal": "HalfNormal(a)",
    "Independent": "Independent(D.Normal(r, a), 1)",
    "InverseGamma": "InverseGamma(2 * a, b)",
    "Kumaraswamy": "Kumaraswamy(a, b)",
    "LKJCholesky": "LKJCholesky(4, a[0])",
    "Laplace": "Laplace(r, a)",
    "LogNormal": "LogNormal(r, p)",
    "LogisticNormal": "LogisticNormal(r, a)",
    "LowRankMultivariateNormal": "LowRankMultivariateNormal(r, m[..., :2], a[0])",
    "MixtureSameFamily": "MixtureSameFamily(D.Categorical(a), D.Normal(r, b))",
    "Mixture of vectors": "MixtureSameFamily(D.Categorical(a), D.Independent(D.Normal(m, 1), 1))",
    "Multinomial": "Multinomial(6, a)",
    "MultivariateNormal": "MultivariateNormal(r, spread(m[0]))",
    "NegativeBinomial": "NegativeBinomial(3 * a, p)",
    "NegativeBinomial from logits": "NegativeBinomial(3 * a, logits=r)",
    "Normal": "Normal(r, a[0])",
    "OneHotCategorical": "OneHotCategorical(a)",
    "OneHotCategoricalStraightThrough": "OneHotCategoricalStraightThrough(logits=r)",
    "Pareto": "Pareto(a, 2 * b)",
    "Poisson": "Poisson(3 * a)",
    "RelaxedBernoulli": "RelaxedBernoulli(a[0, 0], p)",
    "RelaxedOneHotCategorical": "RelaxedOneHotCategorical(a[0, 0], logits=r)",
    "StudentT": "StudentT(2 * a, r, b)",
    "Transformed": "TransformedDistribution(D.Normal(r[0], 1), [D.AffineTransform(r, -p), D.ExpTransform()])",
    "Uniform": "Uniform(p - 0.1, p + a / 3)",
    "VonMises": "VonMises(r, a)",
    "Weibull": "Weibull(a, b)",
    "Wishart": "Wishart(3 + a[:, 0], spread(m))",
}


def parameters(lib, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    arrays = {"r": rng.normal(size=(2, 3)), "m": rng.normal(size=(2, 3, 3)), "p": rng.uniform(0.15, 0.85, (2, 3))}
    arrays |= {name: rng.uniform(0.5, 3, (2, 3)) for name in "ab"}
    return {name: lib.tensor(x.astype(dtype), requires_grad=True) for name, x in arrays.items()}


BUILDERS = {
    name: eval(compile(f"lambda D, r, m, p, a, b: D.{text}", __file__, "eval")) for name, text in FAMILIES.items()
}


def build(lib, name, given):
    return BUILDERS[name](lib.distributions, **given)
