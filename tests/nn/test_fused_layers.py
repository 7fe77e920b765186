import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.kernels import tuning


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(tuning, "FUSED_ELEMENTS", 1)
    monkeypatch.setattr(tuning, "FUSED_PRODUCT_ELEMENTS", 0)


def one_by_one(layers, x):
    for layer in layers:
        x = layer(x).clone()
    return x


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.Tanh])
@pytest.mark.parametrize("training", [True, False])
def test_a_sequence_gives_what_its_layers_give_one_by_one(activation, training):
    values, found = np.random.default_rng(0).normal(size=(2, 4, 3, 5, 5)), []
    for run in (lambda model, x: model(x), one_by_one):
        model = nn.Sequential(nn.BatchNorm2d(3), activation(), nn.BatchNorm2d(3)).double().train(training)
        nn.init.constant_(model[0].weight, 5)
        x = ad.tensor(values[0], requires_grad=True)
        (y := run(model, x)).backward(ad.tensor(values[1]))
        with ad.no_grad():
            found.append([y, run(model, x), x.grad, *(p.grad for p in model.parameters()), *model.buffers()])
    for got, want in zip(*found, strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-12, atol=1e-12)


def unit(conv=None, **options):
    conv = conv or nn.Conv2d(3, 4, 3, padding=1)
    layers = nn.Sequential(conv, nn.BatchNorm2d(4, **options), nn.ReLU())
    for values in (*layers[1].parameters(), *layers[1].buffers()):
        if values.ndim:
            nn.init.uniform_(values, 0.5, 2)
    return layers


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("skip", [lambda: None, lambda: ad.randn(2, 4, 5, 5), lambda: ad.randn(5), lambda: 2.0])
@pytest.mark.parametrize(
    "make",
    [
        unit,
        lambda: unit(affine=False),
        lambda: unit(track_running_stats=False),
        lambda: unit(dtype=ad.float64),
        lambda: unit(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")),
    ],
)
def test_a_convolution_with_its_norm_skip_and_activation(make, skip, training):
    (conv, norm, relu), x, skip = make().train(training), ad.randn(2, 3, 5, 5), skip()
    with ad.no_grad():
        layers = conv, norm, lambda y: y if skip is None else y + skip, relu
        want, got = one_by_one(layers, x), relu(layers[2](norm(conv(x))))
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-5)


@ad.no_grad()
def test_a_folded_norm_follows_its_state_and_checks_its_input():
    model, x = unit().eval(), ad.randn(2, 3, 5, 5)
    compiled = ad.compile(model, fullgraph=True)
    for _ in range(3):
        want = one_by_one(model, x).numpy()
        np.testing.assert_allclose(model(x).numpy(), want, atol=1e-5)
        np.testing.assert_allclose(compiled(x).numpy(), want, atol=1e-5)
        model[1].running_mean -= 1
        model[0].weight *= 2
    with pytest.raises(ValueError, match="BatchNorm2d: expected 4 axes"):
        model(x[0])
    model[1] = nn.BatchNorm2d(5).eval()
    with pytest.raises(ValueError, match="5 channels"):
        model(x)


@ad.no_grad()
def test_a_folded_norm_keeps_the_digits_of_values_far_from_zero():
    model = nn.Sequential(nn.Conv1d(1, 1, 1, bias=False), nn.BatchNorm1d(1, eps=0)).eval()
    for values, value in (model[0].weight, 1), (model[1].running_mean, 30001), (model[1].running_var, 2 / 3):
        values.fill_(value)
    y = model(ad.tensor([[[30000.0, 30001.0, 30002.0]]]))
    np.testing.assert_allclose(y.numpy().ravel(), [-(1.5**0.5), 0, 1.5**0.5], atol=1e-6)


@ad.no_grad()
def test_a_hook_sees_a_convolution_before_its_norm():
    model, x, seen = unit().eval(), ad.randn(2, 3, 5, 5), []
    want = model[0](x).tolist()
    model[0].register_forward_hook(lambda module, args, y: seen.append(y.tolist()))
    model(x)
    assert seen == [want]


@pytest.mark.parametrize("watched", [0, 1])
def test_hooks_see_what_passes_between_a_norm_and_its_rectifier(watched):
    model, seen = nn.Sequential(nn.BatchNorm1d(1), nn.ReLU()), []
    model[watched].register_forward_hook(lambda module, args, y: seen.append((args[0] if watched else y).min().item()))
    model(ad.tensor([[0.0], [2.0]]))
    assert seen == [pytest.approx(-1, abs=1e-4)]


def test_a_relu_before_a_pool_still_writes_in_place():
    x = ad.tensor([[[-1.0, 2.0]]])
    nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool1d(2))(x)
    assert x.tolist() == [[[0, 2]]]


def test_a_compiled_sequence_notices_a_new_hook():
    model, x = nn.Sequential(nn.BatchNorm1d(1), nn.ReLU()).requires_grad_(False), ad.tensor([[0.0], [2.0]])
    compiled = ad.compile(model)
    assert compiled(x)[0].item() == compiled(x)[0].item() == 0
    model[0].register_forward_hook(lambda module, args, y: -y)
    assert compiled(x)[0].item() == pytest.approx(1, abs=1e-4)
