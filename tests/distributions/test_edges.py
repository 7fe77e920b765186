"""Draws, extreme parameters and checks of the commonest families."""

import math

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.distributions import (
    Bernoulli,
    Categorical,
    Independent,
    MultivariateNormal,
    Normal,
    Uniform,
    kl_divergence,
    register_kl,
)

COVARIANCE = [[2.0, -0.8], [-0.8, 1.0]]
MAKERS = {
    "Normal": lambda: Normal([0.0, 3.0], [[1.0], [0.5]]),
    "Uniform": lambda: Uniform([-1.0, 2.0], 3),
    "MultivariateNormal": lambda: MultivariateNormal([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]], COVARIANCE),
    "Bernoulli": lambda: Bernoulli([0.1, 0.7]),
    "Categorical": lambda: Categorical([[1.0, 0.0, 3.0], [5.0, 4.0, 1.0]]),
    "Independent": lambda: Independent(Normal(ad.zeros(2, 3), 2), 1),
}


@pytest.mark.large
@pytest.mark.parametrize("name", MAKERS)
def test_draws_have_the_stated_shapes_moments_and_entropy(name):
    ad.manual_seed(0)
    p = MAKERS[name]()
    for shape in ((), (0,), (4, 1)):
        assert p.sample(shape).shape == shape + p.batch_shape + p.event_shape
        assert p.log_prob(p.sample(shape)).shape == shape + p.batch_shape
    draws = p.sample((40_000,))
    assert_allclose(-p.log_prob(draws).mean(0), p.entropy(), atol=0.03)
    assert draws.dtype == (ad.int64 if name == "Categorical" else ad.float32)
    if name != "Categorical":
        assert_allclose(draws.mean(0), p.mean, atol=0.04)
        assert_allclose(draws.std(0), p.stddev, atol=0.04)


def test_only_rsample_carries_gradients():
    loc, scale = ad.tensor(1.0, requires_grad=True), ad.tensor(2.0, requires_grad=True)
    p = Normal(loc, scale)
    draw = p.rsample()
    draw.backward()
    assert_allclose([loc.grad, scale.grad], [1, (draw.item() - 1) / 2], atol=1e-6)
    assert not p.sample().requires_grad and not Bernoulli(logits=loc).sample().requires_grad
    assert ad.jvp(lambda loc: Normal(loc, 1).sample(), [ad.tensor(1.0)], [ad.tensor(1.0)])[1] == 0
    with pytest.raises(NotImplementedError, match="Bernoulli has no rsample"):
        Bernoulli(0.5).rsample()


def test_uniform_draws_never_round_up_to_the_bound():
    p = Uniform(2.0**23, 2.0**23 + 2)
    assert p.log_prob(p.sample((100,))).isfinite().all()


def test_far_tails_keep_their_precision():
    p = Normal(ad.tensor(0.0, ad.float64), 1)
    assert_allclose([p.cdf(-30), p.icdf(1e-100)], [scipy.stats.norm.cdf(-30), scipy.stats.norm.ppf(1e-100)])
    assert_allclose(Bernoulli(logits=[200.0, -200.0]).log_prob(0), [-200, 0])
    assert_allclose(Bernoulli(1e-20).log_prob([1, 0]), [math.log(1e-20), -1e-20], rtol=1e-6)
    assert_allclose(Categorical(logits=[1e8, 1e8]).probs, [0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "given", "values"),
    [
        (Categorical, "logits", [0.0, -math.inf, 1.0]),
        (Categorical, "probs", [0.3, 0.0, 0.7]),
        (Bernoulli, "logits", [-math.inf, -200.0, 0.0]),
        (Bernoulli, "probs", [0.0, 0.5]),
    ],
)
def test_impossible_outcomes_bring_no_nan(kind, given, values):
    parameter = ad.tensor(values, requires_grad=True)
    p = kind(**{given: parameter})
    total = (p.entropy() + p.log_prob(0) + kl_divergence(p, p)).sum()
    total.backward()
    assert total.isfinite() and parameter.grad.isfinite().all()


def test_divergence_is_infinite_only_outside_the_support():
    pairs = [
        (Bernoulli(0.5), Bernoulli(0.0)),
        (Categorical([1, 1]), Categorical([1, 0])),
        (Uniform(0, 2), Uniform(0, 1)),
    ]
    for wide, narrow in pairs:
        assert kl_divergence(wide, narrow) == math.inf
        assert_allclose(kl_divergence(narrow, wide), math.log(2), rtol=1e-6)
    assert_allclose(kl_divergence(Bernoulli(0.5), Bernoulli(logits=-400.0)), 200 - math.log(2), rtol=1e-6)


def test_a_new_divergence_can_be_registered():
    class Shifted(Normal):
        pass

    with pytest.raises(NotImplementedError, match="register_kl"):
        kl_divergence(Shifted(0, 1), Bernoulli(0.5))
    register_kl(Shifted, Bernoulli)(lambda p, q: ad.full(p.batch_shape, math.inf))
    assert kl_divergence(Shifted(0, 1), Bernoulli(0.5)) == math.inf
    assert kl_divergence(Shifted(2, 1), Normal(0, 1)) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal(0, [1, -2]), "Normal: scale must be positive, got -2"),
        (lambda: ad.vmap(lambda scale: Normal(0, scale).entropy())(ad.tensor([1.0, 0.0])), "scale must be positive"),
        (lambda: Normal(math.nan, 1), "loc"),
        (lambda: Normal([0, 0], 1).log_prob([1, 2, 3]), "broadcast"),
        (lambda: Uniform(1, 1), "low must be below"),
        (lambda: Uniform(0, 1).log_prob(2), r"lie in \[the lower bound, the upper bound\], got 2"),
        (lambda: Bernoulli(1.5), "probs must lie"),
        (lambda: Bernoulli(0.5, 0.0), "exactly one"),
        (lambda: Bernoulli(0.5).log_prob(0.3), "0 or 1"),
        (lambda: Categorical([0, 0]), "sum above 0"),
        (lambda: Categorical(logits=[-math.inf, -math.inf]), "finite"),
        (lambda: Categorical([1, 1]).log_prob(-1), "from 0 to 1, got -1"),
        (lambda: MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: MultivariateNormal([0, 0], [[2, 1], [0, 2]]), "symmetric"),
        (lambda: MultivariateNormal([0, 0], scale_tril=COVARIANCE), "lower triangular"),
        (lambda: MultivariateNormal([0, 0], np.eye(2)).log_prob([1]), "event shape"),
        (lambda: Independent(Normal(0, 1), 1), "cannot take 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_attributes_in_older_pickles():
    p = Bernoulli.__new__(Bernoulli)
    p.__setstate__({"_given": ad.zeros(2), "_from_logits": True, "batch_shape": (2,), "event_shape": ()})
    assert p.expand((3, 2)).probs.tolist() == [[0.5, 0.5]] * 3


def test_checks_can_be_switched_off():
    assert Uniform(0, 1, validate_args=False).log_prob(2) == -math.inf
