import numpy as np
import pytest
from scipy import stats

import autodiff as ad
import nn

RANDOM = [
    ("uniform_", {"a": -1, "b": 3}),
    ("normal_", {"mean": 1, "std": 2}),
    ("trunc_normal_", {"std": 2}),
    ("trunc_normal_", {"a": 1, "b": 4}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {}),
    ("kaiming_uniform_", {"a": 0.3}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 2}),
]


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


def same_distribution(ours, theirs):
    return stats.ks_2samp(ours.numpy().ravel(), theirs.detach().numpy().ravel()).pvalue > 1e-3


@pytest.mark.parametrize("name, options", RANDOM)
def test_draws_follow_pytorchs_distribution(name, options, torch):
    torch.manual_seed(0)
    assert same_distribution(*(getattr(lib.nn.init, name)(lib.empty(60, 40, 3), **options) for lib in (ad, torch)))


@pytest.mark.parametrize("name, args", [("Linear", (50, 200)), ("Bilinear", (9, 4, 200)), ("Embedding", (50, 90))])
def test_layers_start_as_pytorchs_do(name, args, torch):
    torch.manual_seed(0)
    ours, theirs = (getattr(lib.nn, name)(*args).parameters() for lib in (ad, torch))
    assert all(same_distribution(*pair) for pair in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(
    "name, shape, args", [("eye_", (2, 3), ()), ("dirac_", (6, 2, 3, 4), (2,)), ("constant_", (2,), (3,))]
)
def test_fixed_values_are_pytorchs(name, shape, args, torch):
    ours, theirs = (getattr(lib.nn.init, name)(lib.ones(shape), *args).tolist() for lib in (ad, torch))
    assert ours == theirs


def test_structured_draws():
    wide, unitary = (
        nn.init.orthogonal_(ad.empty(3, 5)).numpy(),
        nn.init.unitary_(ad.empty(4, 4, dtype=ad.cdouble)).numpy(),
    )
    np.testing.assert_allclose(wide @ wide.T, np.eye(3), atol=1e-6)
    np.testing.assert_allclose(unitary @ unitary.conj().T, np.eye(4), atol=1e-12)
    assert ((nn.init.sparse_(ad.empty(10, 4), 0.25).numpy() == 0).sum(0) == 3).all()
    for fill in (nn.init.lecun_normal_, nn.init.lecun_uniform_):
        assert fill(ad.empty(400, 50)).numpy().var() == pytest.approx(1 / 50, rel=0.05)
