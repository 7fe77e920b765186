"""Under the alias, a seed gives PyTorch's numbers."""

import copy
import pickle

import numpy as np
import pytest

import autodiff as ad
from autodiff.trees import leaves

DRAWS = {
    "rand": lambda t: [t.rand(()), t.rand(3, 2), t.rand(700), t.rand(5000), t.rand(7, dtype=t.float64), t.rand(0)],
    "rand-wide": lambda t: [t.rand(1), t.rand(3000, dtype=t.float64), t.rand(5, dtype=t.complex64)],
    "randn": lambda t: [t.randn(n) for n in (1, 15, 3, 16, 17, 100, 9001)] + [t.randn(9, dtype=t.complex64)],
    "randn-wide": lambda t: [t.randn(n, dtype=t.float64) for n in (3, 33, 2000)],
    "randint": lambda t: [t.randint(-3, n, (5,)) for n in (10, 2**28 - 4, 2**28 - 3, 2**62)] + [t.randint(9, ())],
    "randperm": lambda t: [t.randperm(n) for n in (0, 1, 2, 10, 3000)],
    "random_": lambda t: [t.empty(3, dtype=t.int64).random_(), t.empty(4).random_(2, 9)],
    "fills": lambda t: [t.empty(20).uniform_(-2, 3), t.empty(20).normal_(1, 2), t.empty(9).exponential_(2)],
    "geometric_": lambda t: t.empty(9).geometric_(0.2),
    "normal": lambda t: [t.normal(t.arange(20.0), 2.0), t.normal(1.0, 2.0, (3,))],
    "bernoulli": lambda t: [t.bernoulli(t.rand(50)), t.empty(50).bernoulli_(0.3), t.bernoulli(t.rand(9).double())],
    "multinomial": lambda t: [t.multinomial(t.rand(4, 9), n, again) for n in (1, 5) for again in (False, True)],
    "dropout": lambda t: [t.rand(1)] + [t.nn.functional.dropout(t.ones(n), 0.3) for n in (7, 40_000)],
    "dropout2d": lambda t: t.nn.functional.dropout2d(t.ones(3, 5, 2, 2), 0.4),
    "alpha_dropout": lambda t: t.nn.functional.alpha_dropout(t.ones(30), 0.4, True),
    "attention": lambda t: t.nn.functional.scaled_dot_product_attention(*t.randn(3, 2, 2, 4, 8), dropout_p=0.3),
    "gumbel_softmax": lambda t: t.nn.functional.gumbel_softmax(t.zeros(3, 5)),
    "trunc_normal_": lambda t: t.nn.init.trunc_normal_(t.empty(5, 9), a=-1),
    "orthogonal_": lambda t: [t.nn.init.orthogonal_(t.empty(shape)) for shape in ((3, 8), (8, 3), (5, 5))],
    "transposed": lambda t: [f(t.ones(2, 3, 4).permute(1, 2, 0)) for f in (t.rand_like, t.nn.Dropout())],
    "bfloat16": lambda t: [x.float() for x in (t.rand(900, dtype=t.bfloat16), t.empty(900).bfloat16().uniform_(0, 2))],
    "encoder": lambda t: t.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)(t.randn(3, 5, 8)),
    "lstm": lambda t: t.nn.Dropout()(t.nn.LSTM(3, 4, 2, batch_first=True, dropout=0.3)(t.randn(2, 5, 3))[0]),
    "lazy": lambda t: t.nn.Sequential(t.nn.LazyConv1d(2, 3), t.nn.LazyLinear(3))(t.randn(1, 2, 6)),
    "own-generator": lambda t: [t.rand(3, generator=t.Generator()), t.rand(3, generator=t.Generator().manual_seed(-1))],
}
LAYERS = {
    "Linear": (5, 4),
    "Bilinear": (3, 4, 2),
    "Conv2d": (3, 4, 3),
    "ConvTranspose1d": (3, 4, 2),
    "Embedding": (9, 4),
    "EmbeddingBag": (9, 4),
    "LSTM": (3, 4, 2),
    "GRUCell": (3, 4),
    "MultiheadAttention": (8, 2),
    "TransformerDecoderLayer": (8, 2, 16),
    "Transformer": (8, 2, 1, 1, 16),
}


def assert_same_draws(torch, draw):
    """Also the draw after it, which shows that both have used as many words."""
    results = []
    for lib in ad, torch:
        lib.manual_seed(2**40 + 7)
        results.append([np.asarray(x.detach()) for x in leaves([draw(lib), lib.rand(2)])])
    for got, want in zip(*results, strict=True):
        if want.dtype.kind == "i":
            np.testing.assert_array_equal(got, want, strict=True)
        else:
            np.testing.assert_allclose(got, want, 0, 30 * np.finfo(want.dtype).eps, strict=True)


@pytest.fixture(autouse=True)
def twister(pytorch_meaning):
    state = ad.get_rng_state()
    yield
    ad.set_rng_state(state)


@pytest.mark.parametrize("name", DRAWS)
def test_draws(torch, name):
    assert_same_draws(torch, DRAWS[name])


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", LAYERS)
def test_initial_weights(torch, name):
    assert_same_draws(torch, lambda lib: list(getattr(lib.nn, name)(*LAYERS[name]).parameters()))


def test_orders_of_data(torch):
    from autodiff.nn.data.loader.plain import DataLoader

    def orders(lib):
        data, own = lib.utils.data, lib.Generator().manual_seed(3)
        loader = DataLoader if lib is ad else data.DataLoader
        sources = [
            loader(range(20), None, shuffle=True),
            loader(range(20), None, shuffle=True, generator=own),
            data.RandomSampler(range(20), True, 50),
            data.RandomSampler(range(20), False, 30, own),
            data.SubsetRandomSampler(range(5, 15)),
            data.WeightedRandomSampler([1, 2, 3, 0, 4], 9),
            data.WeightedRandomSampler([1, 2, 3, 0, 4], 3, False),
            data.DistributedSampler(range(11), 2, 1, seed=4),
            *data.random_split(range(10), [0.7, 0.3]),
        ]
        return [lib.tensor([int(x) for x in source]) for source in sources * 2]

    assert_same_draws(torch, orders)


@pytest.mark.parametrize("used", [0, 3, 624, 1000])
def test_states_go_both_ways(torch, used):
    for first, second in (ad, torch), (torch, ad):
        first.manual_seed(11)
        first.rand(used), first.randn(used % 2)
        second.set_rng_state(second.tensor(first.get_rng_state().numpy()))
        assert second.initial_seed() == 11
        np.testing.assert_allclose(first.randn(3).numpy(), second.randn(3).numpy(), 1e-6)
        assert first.rand(700).tolist() == second.rand(700).tolist()


def test_a_copied_generator_goes_on_alone():
    generator = ad.Generator().manual_seed(1)
    ad.rand(5, generator=generator)
    copies = generator, copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))
    assert len({ad.rand(1, generator=own).item() for own in copies}) == 1


def test_other_draws_follow_from_the_seed():
    draws = [ad.poisson(ad.full((2, 50), 9.0), ad.Generator().manual_seed(seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("how", ["checkpoint", "compile"])
def test_repeated_code_draws_as_plain_code_does(how):
    def noisy(x):
        return (ad.nn.functional.dropout(x.sin(), 0.5) * ad.randn(5000) + ad.randn(1)).square().sum()

    results = []
    for f in noisy, ad.compile(noisy, fullgraph=True) if how == "compile" else lambda x: ad.checkpoint(noisy, x):
        ad.manual_seed(0)
        x = ad.ones(5000, requires_grad=True)
        for _ in range(4):
            f(x).backward()
        results.append(ad.cat([x.grad, ad.rand(2)]))
    ad.testing.assert_close(*results)
