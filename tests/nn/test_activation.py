import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F

OVERWRITING = ["ReLU", "ReLU6", "SELU", "SiLU", "Mish", "Hardswish", "Hardtanh", "LeakyReLU", "ELU", "CELU"]
ELEMENTWISE = [*OVERWRITING, "Sigmoid", "Tanh", "LogSigmoid", "Softsign", "GELU", "Softplus", "Softshrink"]
LAYERS = [
    *((name, ()) for name in [*ELEMENTWISE, "Tanhshrink", "Hardshrink", "Softmax2d", "GLU"]),
    *[("GELU", ("tanh",)), ("Threshold", (0.1, 5.0)), ("PReLU", (3,)), ("Softmax", (0,)), ("LogSoftmax", (1,))],
]


@pytest.mark.parametrize(("name", "args"), LAYERS)
def test_matches_pytorch(like_pytorch, name, args):
    like_pytorch(lambda lib: getattr(lib, name)(*args), (2, 3, 4))


def value_and_slope(lib, layer, values):
    x = lib.tensor(values, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize("length", [67, 4099])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_huge_and_tiny_inputs(torch, name, length):
    values = np.resize(np.float32([-500, -95, 95, 500, 1e-6, -1e-6]), length)
    got = value_and_slope(ad, getattr(nn, name)(), values)
    want = value_and_slope(torch, getattr(torch.nn, name)(), values.astype(np.float64))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)


def test_tanhshrink_does_not_cancel():
    np.testing.assert_allclose(F.tanhshrink(ad.tensor([1e-6])).numpy(), 1e-18 / 3, rtol=1e-5)


@pytest.mark.parametrize("name", [*ELEMENTWISE, "Hardsigmoid", "Hardshrink"])
def test_nan_stays_nan(name):
    assert getattr(nn, name)()(ad.tensor([np.nan])).isnan().all()


@pytest.mark.parametrize("name", OVERWRITING)
def test_inplace_writes_through_a_view(name):
    x = ad.linspace(-7, 7, 8).requires_grad_()
    y, want = x * 1, getattr(nn, name)()(x[:4])
    getattr(nn, name)(inplace=True)(y[:4])
    assert ad.equal(y[:4], want)
    assert ad.allclose(ad.autograd.grad(y[:4].sum(), x)[0], ad.autograd.grad(want.sum(), x)[0])


def test_hard_gumbel_softmax_draws_from_the_softmax():
    ad.manual_seed(0)
    p = ad.tensor([0.1, 0.3, 0.6], requires_grad=True)
    draws = F.gumbel_softmax(p.log().expand(4000, 3), hard=True)
    assert draws.unique().tolist() == [0, 1] and draws.requires_grad
    assert ad.allclose(draws.mean(0), p, atol=0.03)


def test_learned_activations_follow_their_formulas():
    x = ad.linspace(-2, 2, 6).reshape(2, 3)
    assert ad.allclose(nn.Swish(3)(x), F.silu(x))
    assert ad.allclose(nn.ActivationEnsemble([nn.ReLU(inplace=True), ad.tanh])(x), (x.relu() + x.tanh()) / 2)
    maxout = nn.Maxout(3, 5, pieces=4)
    assert sum(p.numel() for p in maxout.parameters()) == (3 + 1) * 5 * 4
    assert ad.equal(maxout(x), maxout.linear(x).reshape(2, 5, 4).amax(2))
