"""Every family and divergence beside PyTorch's, in values and gradients; and the laws of their draws."""

import itertools
import math
import pickle

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff import distributions as D
from tests.distributions.families import FAMILIES, build, parameters


def each_family(*quick):
    """Run a test on every family. It is a large one for all but those named."""
    marked = [pytest.param(name, marks=[pytest.mark.large] * (name not in quick)) for name in FAMILIES]
    return pytest.mark.parametrize("name", marked)


# PyTorch approximates Bessel's function, and takes the multinomial's total in float32.
ROUGH = {"VonMises": 1e-6, "Multinomial": 1e-6}
# PyTorch's are NaN for some parameters that have a mode. `test_modes` checks ours.
WRONG_IN_PYTORCH = {("Kumaraswamy", "mode"), ("Weibull", "mode")}


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


def assert_agree(results, given, tolerance=1e-9, label=""):
    """Our result and PyTorch's, and the gradients of their finite elements."""
    got, want = (y.detach().numpy() for y in results)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), label
    assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=label)
    if results[1].requires_grad and np.isfinite(want).all():
        gradients = []
        for y, inputs in zip(results, given, strict=True):
            for x in inputs.values():
                x.grad = None
            (y.sin().sum() + sum(0 * x.sum() for x in inputs.values())).backward(retain_graph=True)
            gradients.append(np.concatenate([x.grad.numpy().ravel() for x in inputs.values()]))
        # PyTorch's trigamma has about 9 digits.
        assert_allclose(*gradients, rtol=100 * tolerance, atol=100 * tolerance, err_msg=label)


@pytest.fixture
def in_double(torch):
    """Some of PyTorch's families mix in constants of the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@each_family("Beta", "Binomial from logits", "Categorical", "Dirichlet", "Gamma", "LogNormal", "Poisson")
@pytest.mark.filterwarnings("ignore:Singular sample")
def test_agrees_with_pytorch(name, torch, in_double):
    given = parameters(ad), parameters(torch)
    ours, theirs = build(ad, name, given[0]), build(torch, name, given[1])
    for attribute in ("batch_shape", "event_shape", "has_rsample", "has_enumerate_support"):
        assert getattr(ours, attribute) == getattr(theirs, attribute), attribute
    assert type(ours.support).__name__ == type(theirs.support).__name__
    assert ours.arg_constraints.keys() == theirs.arg_constraints.keys()
    for base in ("ExponentialFamily", "TransformedDistribution"):
        assert isinstance(ours, getattr(D, base)) == isinstance(theirs, getattr(torch.distributions, base))
    draws = ours.sample((4,))
    assert draws.numpy().dtype == theirs.sample().numpy().dtype and not draws.requires_grad
    shares = np.random.default_rng(0).uniform(0.05, 0.95, draws.shape)
    calls = dict.fromkeys(["mean", "mode", "variance", "stddev", *theirs.arg_constraints])
    calls |= {"entropy": [], "enumerate_support": [], "log_prob": [draws.numpy()], "cdf": [draws.numpy()]}
    calls |= {"icdf": [shares]}

    def ask(lib, p, attribute):
        found, arrays = getattr(p, attribute), calls[attribute]
        return found if arrays is None else found(*map(lib.tensor, arrays))

    for attribute in calls:
        try:
            want = ask(torch, theirs, attribute)
        except NotImplementedError:
            continue
        if (name, attribute) not in WRONG_IN_PYTORCH and not (attribute == "cdf" and len(ours.event_shape)):
            # PyTorch has no derivative of the incomplete gamma function in its shape.
            want = want.detach() if attribute == "cdf" and name in ("Gamma", "Chi2", "InverseGamma") else want
            assert_agree((ask(ad, ours, attribute), want), given, ROUGH.get(name, 1e-9), attribute)


@each_family("Categorical", "Chi2", "HalfNormal", "MultivariateNormal", "Mixture of vectors", "Transformed")
def test_expands_pickles_and_keeps_float32(name):
    p = build(ad, name, {key: x.detach() for key, x in parameters(ad, dtype=np.float32).items()})
    wide = pickle.loads(pickle.dumps(p.expand((4, *p.batch_shape))))
    assert type(wide) is type(p) and wide.batch_shape == (4, *p.batch_shape) and type(p).__name__ in repr(wide)
    for shape in ((), (0,), (2, 1)):
        draws = wide.sample(shape)
        assert draws.shape == shape + wide.batch_shape + p.event_shape and p.support.check(draws).all()
        assert wide.log_prob(draws).dtype == ad.float32
        assert_allclose(wide.log_prob(draws), p.log_prob(draws), rtol=1e-5, atol=1e-5)
    assert wide.log_prob(p.sample()).shape == wide.batch_shape
    assert not ad.equal(*wide.sample((20,)).unbind(1)[:2])


@each_family("Gamma", "Poisson")
def test_draws_follow_the_density(name):
    """Under p, the score has mean 0. And a pathwise gradient has the mean of the score-function one."""
    given, count = parameters(ad), 4000
    direction = [x.detach() for x in parameters(ad, 1).values()]

    def along(function):
        def moved(*values):
            return function(build(ad, name, dict(zip(given, values, strict=True))))

        return ad.jvp(moved, [x.detach() for x in given.values()], direction)

    def assert_zero_mean(terms):
        assert (abs(terms.mean(0)) <= 4.5 * terms.std(0) / math.sqrt(count) + 1e-9).all()

    p = build(ad, name, given)
    draws = p.sample((count,))
    if not p.support.is_discrete and not p.event_shape and name != "VonMises":
        assert scipy.stats.kstest(p.cdf(draws).detach().numpy().ravel(), "uniform").pvalue > 1e-3
    if name in ("Uniform", "Pareto", "GeneralizedPareto"):  # their supports move
        return
    score = along(lambda q: q.log_prob(draws))[1]
    assert_zero_mean(score)
    if p.has_rsample and "Straight" not in name:

        def statistic(x):
            return x.atan().square().reshape(*score.shape, -1).sum(-1)

        assert_zero_mean(along(lambda q: statistic(q.rsample((count,))))[1] - statistic(draws) * score)


@pytest.mark.parametrize("name", ["Kumaraswamy", "GeneralizedPareto", "Weibull"])
def test_modes(name):
    p = build(ad, name, parameters(ad))
    others, is_known = p.log_prob(p.sample((200,))).amax(0), ~p.mode.isnan()
    p._validate_args = False
    assert is_known.any() and (p.log_prob(p.mode) >= others)[is_known].all()


@pytest.mark.large
def test_divergences_agree_with_pytorch(torch):
    given = [[parameters(lib, seed) for seed in (0, 1)] for lib in (ad, torch)]
    sides = [
        [{name: build(lib, name, inputs) for name in FAMILIES} for inputs in both]
        for lib, both in zip((ad, torch), given, strict=True)
    ]
    merged = [{**first, **{name.upper(): x for name, x in second.items()}} for first, second in given]
    count = 0
    for first, second in itertools.product(FAMILIES, repeat=2):
        try:
            want = torch.distributions.kl_divergence(sides[1][0][first], sides[1][1][second])
        except NotImplementedError:
            continue
        got, count = D.kl_divergence(sides[0][0][first], sides[0][1][second]), count + 1
        if first != "Wishart":  # see the next test
            assert_agree((got, want), merged, label=f"{first} to {second}")
    assert count > 100


@pytest.mark.large
def test_divergence_of_wisharts():
    """PyTorch's disagrees with the mean of its own log densities."""
    p, q = (build(ad, "Wishart", parameters(ad, seed)) for seed in (0, 1))
    draws = p.sample((4000,))
    gaps = (p.log_prob(draws) - q.log_prob(draws)).detach()
    assert (abs(D.kl_divergence(p, q) - gaps.mean(0)) < 4 * gaps.std(0) / math.sqrt(4000)).all()


@pytest.mark.large
@pytest.mark.parametrize("second", ["Beta", "ContinuousBernoulli", "Uniform", "Pareto"])
def test_divergences_within_a_support(second):
    """The random parameters above make most of these infinite."""
    low, high = ad.tensor([0.2, 0.9], ad.float64)
    q = {"Beta": D.Beta(high, 2), "ContinuousBernoulli": D.ContinuousBernoulli(low), "Uniform": D.Uniform(0 * low, 1)}
    q = q.get(second) or D.Pareto(low, 1.5)
    firsts = [D.Uniform(low, high)] + [D.Pareto(high, 4)] * (second == "Pareto")
    firsts += [D.Beta(high + 2, 3), D.ContinuousBernoulli(high)] * (second in ("Uniform", "ContinuousBernoulli"))
    for p in firsts:
        x = p.icdf((ad.arange(4000, dtype=ad.float64) + 0.5) / 4000)
        assert_allclose(D.kl_divergence(p, q), (p.log_prob(x) - q.log_prob(x)).mean(), rtol=2e-3)


def test_gamma_draws_keep_their_quantiles_to_second_order():
    a = ad.tensor([0.05, 0.7, 3.0, 400.0], ad.float64, requires_grad=True)
    x = D.Gamma(a, 1).rsample()
    (slope,) = ad.autograd.grad(x.sum(), a, create_graph=True)
    (curvature,) = ad.autograd.grad(slope.sum(), a)
    a = a.detach().numpy()
    share, step = scipy.special.gammainc(a, x.detach().numpy()), 1e-4 * a
    below, at, above = (scipy.special.gammaincinv(a + k * step, share) for k in (-1, 0, 1))
    assert_allclose(slope.detach(), (above - below) / (2 * step), rtol=1e-4)
    assert_allclose(curvature, (above - 2 * at + below) / step**2, rtol=1e-3, atol=1e-8)


@pytest.mark.large
def test_tiny_concentrations_do_not_underflow_to_the_centre():
    assert (D.Dirichlet(ad.full((3,), 1e-4)).sample((500,)).amax(-1) > 0.9).float().mean() > 0.99
    draws = D.Beta(1e-4, 3e-4).sample((2000,))
    assert abs(draws.mean() - 0.25) < 0.04 and (abs(draws - 0.5) > 0.4).float().mean() > 0.99


@each_family("Poisson")
def test_replays_under_compile_and_maps_under_vmap(name):
    def step(given):
        p = build(ad, name, given)
        draws = p.rsample() if p.has_rsample else p.sample()
        return draws, p.log_prob(draws)

    def with_gradients(given):
        draws, density = step(given)
        return draws.detach(), *ad.autograd.grad(density.sum(), [*given.values()], materialize_grads=True)

    compiled = ad.compile(with_gradients, fullgraph=True)
    for seed in range(3):
        results = []
        for function in (compiled, with_gradients):
            ad.manual_seed(seed)
            results.append(function(parameters(ad, seed)))
        for got, want in zip(*results, strict=True):
            assert_allclose(got, want, rtol=1e-8, atol=1e-10)
    rows = [parameters(ad, seed) for seed in range(2)]
    draws, densities = ad.vmap(step, randomness="different")(
        {key: ad.stack([row[key] for row in rows]) for key in rows[0]}
    )
    for row, draw, density in zip(rows, draws, densities, strict=True):
        assert_allclose(density.detach(), build(ad, name, row).log_prob(draw).detach())
