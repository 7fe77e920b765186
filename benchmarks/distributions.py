"""Distributions as training and inference use them: build one, check it, draw or score, and go backward."""

from collections.abc import Callable
from typing import Any

from harness import Side, main

# From the module `distributions`, real numbers x and positive ones a and b, all of one shape.
USES: dict[str, Callable] = {
    "Normal log_prob": lambda D, x, a, b: D.Normal(x, a).log_prob(b),
    "Normal rsample, KL": lambda D, x, a, b: (p := D.Normal(x, a)).rsample() + D.kl_divergence(p, D.Normal(0.0, 1.0)),
    "Gamma log_prob": lambda D, x, a, b: D.Gamma(a, b).log_prob(b),
    "Gamma rsample": lambda D, x, a, b: D.Gamma(a, b).rsample(),
    "Beta rsample, log_prob": lambda D, x, a, b: (p := D.Beta(a, b)).log_prob(p.rsample()),
    "Dirichlet rsample, KL": lambda D, x, a, b: (
        (p := D.Dirichlet(a)).rsample()[:, 0] + D.kl_divergence(p, D.Dirichlet(b))
    ),
    "StudentT log_prob": lambda D, x, a, b: D.StudentT(a, x, b).log_prob(a),
    "HalfCauchy log_prob": lambda D, x, a, b: D.HalfCauchy(a).log_prob(b),
    "LogNormal log_prob": lambda D, x, a, b: D.LogNormal(x, a).log_prob(b),
    "Bernoulli sample, log_prob": lambda D, x, a, b: (p := D.Bernoulli(logits=x)).log_prob(p.sample()),
    "Poisson sample, log_prob": lambda D, x, a, b: (p := D.Poisson(a)).log_prob(p.sample()),
    "Categorical policy": lambda D, x, a, b: (p := D.Categorical(logits=x)).log_prob(p.sample()) + p.entropy(),
    "Squashed Gaussian policy": lambda D, x, a, b: (
        p := D.TransformedDistribution(D.Normal(x, a), D.TanhTransform(cache_size=1))
    ).log_prob(p.rsample()),
    "Mixture log_prob": lambda D, x, a, b: D.MixtureSameFamily(D.Categorical(a), D.Normal(x, b)).log_prob(x[:, 0]),
    "MultivariateNormal log_prob": lambda D, x, a, b: D.MultivariateNormal(x, a[0].diag()).log_prob(b),
}


def _use(use: Callable, rows: int) -> Callable[[Side], Callable]:
    def make(side: Side) -> Callable[[], Any]:
        x, D = side.floats(rows, 8, grad=True), side.lib.distributions
        a, b = ((side.floats(rows, 8).abs() + 0.5).requires_grad_() for _ in range(2))

        def step() -> None:
            x.grad = a.grad = b.grad = None
            use(D, x, a, b).sum().backward()

        return step

    return make


def _special(name: str, dtype: str) -> Callable[[Side], Callable]:
    def make(side: Side) -> Callable[[], Any]:
        x, function = 4 * side.floats(1 << 18, dtype=dtype), getattr(side.lib.special, name)
        x = x if name == "log_ndtr" else x.abs()
        return lambda: function(x)

    return make


JOBS = {f"{name}, {rows} x 8": _use(use, rows) for rows in (16, 16384) for name, use in USES.items()}
JOBS |= {
    f"{name}, {dtype}": _special(name, dtype)
    for name in ("gammaln", "digamma", "log_ndtr")
    for dtype in ("float32", "float64")
}

if __name__ == "__main__":
    main("distributions", 0.2)
