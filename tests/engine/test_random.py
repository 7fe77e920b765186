"""Random draws: their bits, their state and their distributions."""

import numpy as np
import pytest
from scipy import stats

import autodiff as ad

COUNT = 4000


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


def test_each_draw_is_its_own_philox_stream():
    ad.manual_seed(7)
    for number, length in enumerate([5, 1000, 3]):
        stream = np.random.Generator(np.random.Philox(key=7, counter=[0, 0, number, 0]))
        assert np.array_equal(ad.rand(length).numpy(), stream.random(length, np.float32))


DRAWS = [
    lambda **g: ad.randn(9, dtype=ad.complex64, **g),
    lambda **g: ad.randperm(20, **g),
    lambda **g: ad.randint_like(ad.ones(20), 9, **g),
    lambda **g: ad.normal(ad.ones(9), 2.0, **g),
    lambda **g: ad.bernoulli(ad.full((40,), 0.5), **g),
    lambda **g: ad.multinomial(ad.ones(20), 10, **g),
    lambda **g: ad.multinomial(ad.ones(2, 20), 10, True, **g),
    lambda **g: ad.poisson(ad.full((20,), 9.0), **g),
    lambda **g: ad.empty(9).exponential_(**g),
    lambda **g: ad.empty(9, dtype=ad.int64).random_(**g),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_seeds_and_states_repeat_the_draws(draw):
    first, state, second = draw(), ad.get_rng_state(), draw()
    assert not first.equal(second)
    ad.set_rng_state(state)
    assert draw(generator=ad.Generator().manual_seed(0)).equal(first)
    assert draw().equal(second)
    ad.manual_seed(0)
    assert draw().equal(first)


def test_seed_returns_the_seed_that_it_picks():
    picked, first = ad.seed(), ad.rand(4)
    assert ad.rand(4, generator=ad.Generator().manual_seed(picked)).equal(first)


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: x.uniform_(-1, 3), stats.uniform(-1, 4)),
        (lambda x: x.normal_(1, 2), stats.norm(1, 2)),
        (lambda x: ad.normal(1, 2, x.shape), stats.norm(1, 2)),
        (lambda x: ad.normal(x + 1, x + 2), stats.norm(1, 2)),
        (lambda x: ad.randn_like(x.cfloat()).imag, stats.norm(0, 0.5**0.5)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    ],
)
def test_continuous_distributions(draw, law):
    values = draw(ad.zeros(COUNT))
    assert values.dtype == ad.float32 and stats.kstest(values.numpy(), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "probabilities"),
    [
        (lambda x: ad.bernoulli(x + 0.2), [0.8, 0.2]),
        (lambda x: x.bool().bernoulli_(0.9), [0.1, 0.9]),
        (lambda x: x.random_(1, 3), [0, 0.5, 0.5]),
        (lambda x: x.random_(to=2), [0.5, 0.5]),
        (lambda x: x.bool().random_(), [0.5, 0.5]),
        (lambda x: x.geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
        (lambda x: ad.poisson(x + 1).clamp(max=2), [1 / np.e, 1 / np.e, 1 - 2 / np.e]),
        (lambda x: ad.multinomial(ad.tensor([0.0, 1, 0, 3, 0]), COUNT, True), [0, 0.25, 0, 0.75, 0]),
        (lambda x: ad.multinomial(x[:, None] + ad.tensor([1, 0, 3]), 1)[:, 0], [0.25, 0, 0.75]),
        (lambda x: ad.multinomial(x[:, None] + ad.tensor([1, 0, 1, 2]), 2)[:, 1], [1 / 3, 0, 1 / 3, 1 / 3]),
    ],
)
def test_discrete_distributions(draw, probabilities):
    counts = draw(ad.zeros(COUNT)).long().bincount(minlength=len(probabilities)).numpy()
    expected = COUNT * np.array(probabilities)
    assert np.all(abs(counts - expected) <= 4 * np.sqrt(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ad.bernoulli(ad.tensor([0.5, 1.5])), "bernoulli.*1.5"),
        (lambda: ad.multinomial(ad.tensor([1.0, ad.nan]), 1), "multinomial.*nan"),
        (lambda: ad.multinomial(ad.tensor([1.0, 0]), 2), "at least 2"),
        (lambda: ad.multinomial(ad.zeros(3), 2, True), "at least 1"),
        (lambda: ad.normal(0, ad.tensor([-1.0])), "normal.*-1"),
        (lambda: ad.poisson(ad.tensor([-2.0])), "poisson.*-2"),
        (lambda: ad.randint(300, (2,), dtype=ad.uint8), "uint8 cannot hold"),
        (lambda: ad.randperm(200, dtype=ad.int8), "int8 cannot hold"),
    ],
)
def test_bad_arguments_raise_before_any_draw(call, message):
    state = ad.get_rng_state()
    with pytest.raises(ValueError, match=message):
        call()
    assert ad.get_rng_state().equal(state)


@pytest.mark.parametrize("seed", [0, 7, 2**63 + 5])
def test_each_draw_has_its_own_range_of_philox_counters(seed):
    generator = ad.Generator().manual_seed(seed)
    for number in range(3):
        expected = np.random.Philox(key=seed, counter=number << 128).random_raw(5)
        assert generator.next_stream().bit_generator.random_raw(5).tolist() == expected.tolist()
