import math

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F

SIZES = {1: (9,), 2: (7, 8), 3: (5, 6, 7)}


@pytest.mark.parametrize("rank", SIZES)
@pytest.mark.parametrize(
    "kind, args, options",
    [
        ("Conv", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ("Conv", (4, 4, 3), {"padding": "same", "dilation": 2, "groups": 4, "bias": False}),
        *(("Conv", (4, 2, 3), {"padding": 2, "padding_mode": mode}) for mode in ("reflect", "replicate", "circular")),
        ("ConvTranspose", (4, 6, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
        ("MaxPool", (3, 2, 1), {"return_indices": True}),
        ("AvgPool", (2,), {"ceil_mode": True}),
        ("AdaptiveAvgPool", (3,), {}),
        ("AdaptiveMaxPool", (1,), {}),
    ],
)
def test_layers_match_pytorch(kind, args, options, rank, like_pytorch):
    like_pytorch(lambda nn: getattr(nn, f"{kind}{rank}d")(*args, **options), (2, 4, *SIZES[rank]))


def test_transposed_output_size(like_pytorch):
    like_pytorch(lambda nn: nn.ConvTranspose2d(2, 1, 3, 2, 1), (1, 2, 3, 3), output_size=(1, 1, 6, 5))
    with pytest.raises(ValueError, match="cannot give"):
        nn.ConvTranspose2d(2, 1, 3, 2, 1)(ad.ones(1, 2, 3, 3), output_size=(7, 7))


def test_same_padding_at_any_stride():
    assert F.conv1d([[1.0, 2, 3]], [[[1.0, 10]]], padding="same").tolist() == [[21, 32, 3]]
    for size, kernel, stride in np.ndindex(5, 4, 3):
        x, settings = ad.ones(1, size + 1), (1, 1, kernel + 1, stride + 1, "same")
        assert nn.Conv1d(*settings)(x).shape == (1, math.ceil((size + 1) / (stride + 1)))
        assert nn.ConvTranspose1d(*settings)(x).shape == (1, (size + 1) * (stride + 1))


@pytest.mark.parametrize("layer", [nn.Conv1d, nn.ConvTranspose1d])
def test_causal_padding_sees_no_later_input(layer):
    x = ad.ones(1, 1, 9, requires_grad=True)
    layer(1, 1, 3, padding="causal", dilation=2)(x)[0, 0, 5].backward()
    assert np.flatnonzero(x.grad.numpy()).tolist() == [1, 3, 5]


def test_one_setting_keeps_nan_inside_its_windows(monkeypatch):
    x = ad.ones(4, 32, 16, 16)
    x[0, 0, 5, 5] = math.nan
    monkeypatch.setattr(ad.backends.cpu, "winograd", False)
    assert np.isnan(nn.Conv2d(32, 32, 3, padding=1)(x).numpy()[:, 0]).sum() == 9


def test_changed_weights_take_effect():
    layer, x = nn.Conv2d(32, 32, 3, bias=False), ad.randn(2, 32, 12, 12)
    before = layer(x).numpy()
    layer.weight.data *= 2
    np.testing.assert_array_equal(layer(x).numpy(), 2 * before)


@pytest.mark.parametrize(
    "values, largest, gradient",
    [([-math.inf, -math.inf, 3, 4], [-math.inf, 4], [1, 0, 0, 1]), ([6, 6, 1, 6], [6, 6], [1, 0, 0, 1])],
)
def test_max_pool_ties(values, largest, gradient):
    x = ad.tensor([values], ad.float32, requires_grad=True)
    y = F.max_pool1d(x, 2)
    y.sum().backward()
    assert y.tolist() == [largest] and x.grad.tolist() == [gradient]


def test_nan_passes_through_in_every_position():
    x = ad.tensor(np.where(np.eye(4), np.nan, 1).reshape(4, 1, 2, 2))
    assert np.isnan(F.max_pool2d(x.relu().clamp(-1, 2), 2).numpy()).all()


def test_layout_is_not_observable():
    y = nn.Conv2d(2, 3, 1)(ad.ones(2, 2, 2, 2))
    row, flat = y[1], y.view(2, -1)
    flat[1, 5] = 7.0
    assert y.is_contiguous() and y[1, 1, 0, 1] == 7 and row[1, 0, 1] == 7


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: nn.Conv2d(3, 4, 3)(ad.ones(1, 2, 5, 5)), r"takes 3 channels.*\(1, 2, 5, 5\)"),
        (lambda: nn.Conv2d(3, 4, 3)(ad.ones(3, 5)), r"\(N, C, H, W\)"),
        (lambda: nn.Conv2d(3, 4, 7)(ad.ones(1, 3, 5, 5)), "too small"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "must divide"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride"),
        (lambda: F.conv1d(ad.ones(1, 4), ad.ones(2, 1, 1), ad.ones(3)), "bias"),
        (lambda: F.max_pool2d(ad.ones(1, 2, 2), 3), "larger than"),
    ],
)
def test_bad_shapes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
