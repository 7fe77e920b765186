import numpy as np
import pytest

import autodiff as ad
import nn


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


def arrays(layer):
    return {key: value.numpy() for key, value in layer.state_dict().items()}


def test_irnn_starts_as_a_running_sum():
    layer, x = nn.IRNN(1, 8).double(), ad.ones(5, 1).double()
    step = np.maximum(arrays(layer)["weight_ih_l0"][:, 0], 0)
    np.testing.assert_allclose(layer(x)[0].detach(), np.arange(1, 6)[:, None] * step)


@pytest.mark.parametrize("margin", [0, 0.1])
def test_orthogonal_rnn_keeps_its_spectrum_in_training(margin):
    layer = nn.OrthogonalRNN(2, 4, bidirectional=True, margin=margin, dtype=ad.float64)
    before = layer.weight_hh_l0_reverse.detach()
    layer(ad.randn(6, 3, 2))[0].sum().backward()
    for parameter in layer.parameters():
        parameter.data.sub_(parameter.grad)
    after = layer.weight_hh_l0_reverse.detach()
    assert not ad.allclose(after, before)
    np.testing.assert_allclose(np.linalg.svd(after.numpy())[1], 1, atol=margin + 1e-12)


def test_jordan_follows_its_formula(rng):
    layer, x, y = nn.JordanRNN(2, 4, 3, output_activation=ad.sin).double(), rng.standard_normal((3, 2)), np.zeros(3)
    w, b, u, v, c = arrays(layer).values()
    for step, got in zip(x, layer(x)[0].detach(), strict=True):
        y = np.sin(v @ np.tanh(w @ step + u @ y + b) + c)
        np.testing.assert_allclose(got, y)


def test_unitary_rnn_follows_its_formula_and_keeps_the_norm(rng):
    layer, x, h = nn.UnitaryRNN(2, 3, dtype=ad.float64), rng.standard_normal((3, 2)), np.zeros(3)
    np.testing.assert_allclose(layer(np.zeros((50, 2)), ad.tensor([3j, 4, 0]))[1].detach().norm(), 5)
    nn.init.constant_(layer.bias, -0.3)
    for step, got in zip(x, layer(x)[0].detach(), strict=True):
        z = layer.weight_hh.detach().numpy() @ h + arrays(layer)["from_input.weight"] @ step
        h = np.maximum(abs(z) - 0.3, 0) * z / abs(z)
        np.testing.assert_allclose(got, np.r_[h.real, h.imag], atol=1e-12)


@pytest.mark.parametrize("rectified", [False, True])
def test_nru_follows_its_formula(rng, rectified):
    layer, x = nn.NRU(2, 3, 8, 2, rectified).double(), rng.standard_normal((4, 2))
    (w, b, to_hidden, to_controls), h, m = arrays(layer).values(), np.zeros(3), np.zeros(8)
    floor = 0 if rectified else -np.inf
    for step in x:
        h = np.maximum((w @ step + b)[:3] + to_hidden @ np.r_[h, m], 0)
        for sign, control in zip((1, -1), np.split((w @ step + b)[3:] + to_controls @ np.r_[h, m], 2), strict=True):
            directions = np.maximum(np.outer(control[2:6], control[6:]).reshape(2, 8), floor)
            for amount, direction in zip(np.maximum(control[:2], floor), directions, strict=True):
                m = m + sign * amount * direction / (np.linalg.norm(direction, 5) or 1)
    np.testing.assert_allclose(ad.cat(layer(x)[1]).detach(), np.r_[h, m], atol=1e-12)


@pytest.mark.parametrize(("name", "sizes"), [("JordanRNN", (3, 2)), ("UnitaryRNN", (2,)), ("NRU", (3, 4, 1))])
def test_gradients_and_lengths(rng, name, sizes):
    layer, values = getattr(nn, name)(2, *sizes, batch_first=True).double(), rng.standard_normal((2, 3, 2))
    assert ad.gradcheck(lambda x: layer(x, lengths=[3, 2])[0], [ad.tensor(values)])
    values[1, 2] = np.nan
    y = layer(values, lengths=[3, 2])[0]
    np.testing.assert_allclose(y[1, :2].detach(), layer(values[1, :2])[0].detach())
    y.sum().backward()
    assert not y[1, 2].any() and all(np.isfinite(parameter.grad.numpy()).all() for parameter in layer.parameters())
