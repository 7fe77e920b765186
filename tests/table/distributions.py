"""Densities, moments, entropies and divergences, as functions of the parameters."""

from tests.table import Case, flags, integers, positive, uniform


def summary(lib, p, value, q):
    return p.log_prob(value), p.entropy(), lib.distributions.kl_divergence(p, q)


def normal(lib, loc, scale, value):
    p, q = lib.distributions.Normal(loc, scale), lib.distributions.Normal(value, 2)
    return *summary(lib, p, value, q), p.cdf(value), p.icdf(value.sigmoid()), p.mean, p.variance, p.stddev


def flat(lib, low, high, value):
    p, q = lib.distributions.Uniform(low, high), lib.distributions.Uniform(2 * low, 3 * high)
    to_normal = lib.distributions.kl_divergence(p, lib.distributions.Normal(value, high))
    return *summary(lib, p, value, q), to_normal, p.cdf(value), p.icdf(value**2), p.mean, p.variance, p.stddev


def independent(lib, loc, scale, value):
    p, q = (lib.distributions.Independent(lib.distributions.Normal(mean, scale), 1) for mean in (loc, value))
    return *summary(lib, p, value, q), p.mean, p.variance


def multivariate(parameter):
    def call(lib, loc, root, value):
        spread = root @ root.mT + lib.eye(2)
        matrix = spread.tril() if parameter == "scale_tril" else spread
        p = lib.distributions.MultivariateNormal(loc, **{parameter: matrix})
        q = lib.distributions.MultivariateNormal(value, 2 * spread @ spread)
        return *summary(lib, p, value, q), p.variance, p.covariance_matrix, p.precision_matrix

    return Case(f"distributions MultivariateNormal from {parameter}", call, [(2, 2), (2, 2), (2, 1, 2)])


def discrete(name, parameter, values, outcomes):
    def call(lib, first, second, value):
        p, q = (getattr(lib.distributions, name)(**{parameter: x}) for x in (first, second))
        return *summary(lib, p, value.to(first.dtype), q), p.probs, p.logits

    return Case(f"distributions {name} from {parameter}", call, [values, values, outcomes])


CASES = [
    Case("distributions Normal", normal, [(2, 1), positive(2), (2,)]),
    Case("distributions Uniform", flat, [uniform(-2, -1, 2, 1), uniform(1, 2, 2), uniform(-0.9, 0.9, 2)]),
    Case("distributions Independent", independent, [(2, 3), positive(3), (3,)]),
    *map(multivariate, ["covariance_matrix", "precision_matrix", "scale_tril"]),
    discrete("Bernoulli", "probs", uniform(0.1, 0.9, 3), flags(2, 3)),
    discrete("Bernoulli", "logits", (3,), flags(2, 1)),
    discrete("Categorical", "probs", positive(2, 3), integers(3, 4, 2)),
    discrete("Categorical", "logits", (2, 1, 3), integers(3, 4)),
]
