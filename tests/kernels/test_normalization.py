import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.reference import normalization as reference
from autodiff.ops.neural.epilogues import kernel_activation

ALL = (True, True, True)
SPATIAL = [(5,), (7, 7), (16, 12), (3, 4, 5), (131,)]


def wide(*arrays):
    return [None if array is None else array.astype(np.float64) for array in arrays]


@pytest.fixture
def compare(draw, close, rng):
    """Check a normalisation and its gradients, with random parameters and needs."""

    def check(name, x, features, forward_only=None, **options):
        weight, bias = (draw(features) if rng.random() < 0.8 else None for _ in range(2))
        forward = {**options, **(forward_only or {}), "eps": 1e-3}
        results = getattr(kernels, name)(x, weight, bias, **forward)
        # A fourth result, the offset, depends on how the mean was rounded.
        for got, want in zip(results[:3], getattr(reference, name)(*wide(x, weight, bias), **forward), strict=False):
            close(got, want)
        needs, name = tuple((rng.random(3) < 0.8).tolist()), f"{name}_backward"
        given = draw(*x.shape), x, weight, *results[1:]
        wanted = getattr(reference, name)(*wide(*given), eps=1e-3, needs=needs, **options)
        for got, want in zip(getattr(kernels, name)(*given, eps=1e-3, needs=needs, **options), wanted, strict=True):
            assert (got is None) == (want is None)
            if want is not None:
                close(got, want)

    return check


def test_batch_norm(draw, compare, close, rng):
    for _ in range(60):
        channels = rng.choice([1, 3, 6, 16, 24, 70])
        x = draw(rng.choice([0, 5, 8, 33]), channels, *[(), *SPATIAL][rng.integers(6)])
        compare("norm", x, channels, {"groups": None})
        given = x, draw(channels), draw(channels), draw(channels), abs(draw(channels))
        close(kernels.normalize(*given, eps=0.1), reference.normalize(*wide(*given), eps=0.1))


def test_the_way_back_sees_the_same_side_of_a_kink(draw, close, rng):
    relu6 = kernel_activation("relu6")
    for _ in range(30):
        channels = rng.choice([1, 3, 16, 70])
        x = draw(5, channels, *SPATIAL[rng.integers(5)]) + 1000
        g, weight, bias = draw(*x.shape), 4 * draw(channels), draw(channels)
        options = {"groups": [None, 1, int(channels)][rng.integers(3)], "eps": 0.1}
        plain, *residuals = kernels.norm(x, weight, bias, **options)
        mean, variance, offset = kernels.norm_moments(x, weight, bias, **options)
        y = kernels.normalize(x, weight, offset, mean, variance, eps=0.1, activation=relu6)
        np.testing.assert_array_equal(y, plain.clip(0, 6))
        wanted = kernels.norm_backward(g * ((y > 0) & (y < 6)), x, weight, *residuals, eps=0.1, needs=ALL)
        found = kernels.norm_backward(g, x, weight, *residuals, eps=0.1, needs=ALL, activation=relu6)
        for got, want in zip(found, wanted, strict=True):
            close(got, want)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32)])
def test_a_skip_and_a_smooth_activation(draw, close, rng):
    options = {"eps": 0.1, "activation": kernel_activation("silu")}
    for _ in range(30):
        channels = rng.choice([1, 3, 16, 70])
        x = draw(rng.choice([0, 5, 8]), channels, *SPATIAL[rng.integers(5)])
        g, weight, bias, skips = draw(*x.shape), draw(channels), draw(channels), [draw(*x.shape)] * rng.integers(2)
        mean, variance, offset = kernels.norm_moments(x, weight, bias, groups=[None, 1][rng.integers(2)], eps=0.1)
        given = x, weight, offset, mean, variance, *skips
        close(kernels.normalize(*given, **options), reference.normalize(*wide(*given), **options))
        given = g, x, weight, mean, variance, offset
        wanted = reference.norm_backward(*wide(*given), needs=ALL, **options)
        for got, want in zip(kernels.norm_backward(*given, needs=ALL, **options), wanted, strict=True):
            close(got, want)


def test_group_norm(draw, compare, rng):
    for _ in range(60):
        groups, size = rng.choice([1, 2, 3, 8], 2).tolist()
        x = draw(rng.choice([0, 1, 2, 25]), groups * size, *SPATIAL[rng.integers(5)])
        compare("norm", x, groups * size, {"groups": groups})


@pytest.mark.parametrize("rms", [False, True])
def test_layer_norm(draw, compare, rng, rms):
    for _ in range(40):
        x = draw(*[(), (0,), *SPATIAL][rng.integers(7)], rng.choice([0, 5, 16, 33, 200]))
        compare("layer_norm", x, x.shape[-1], rms=rms)


def test_values_far_from_zero(dtype):
    x = np.array([30000, 30001, 30002], dtype)
    for y, _, variance, *_ in (
        kernels.norm(x[:, None], None, None, groups=None, eps=0),
        kernels.norm(x[None, None], None, None, groups=1, eps=0),
        kernels.layer_norm(x, None, None, eps=0, rms=False),
    ):
        np.testing.assert_allclose(variance, 2 / 3, rtol=1e-6)
        np.testing.assert_allclose(y.ravel(), [-(1.5**0.5), 0, 1.5**0.5], atol=1e-6)


def test_an_outlier_comes_first(draw, dtype):
    x = draw(200_000, 2, order=(1, 0))
    x[0] = 1e6
    variance = kernels.norm(x, None, None, groups=None, eps=0)[2]
    np.testing.assert_allclose(variance, x.var(0, np.float64), rtol=100 * np.finfo(dtype).eps)


def test_bias_gradients_accumulate_in_double():
    g = np.array([[2**24], [1], [1], [1], [1]], np.float32)
    moments = np.ones(1, np.float32), np.ones(1, np.float32)
    assert kernels.norm_backward(g, g, None, *moments, None, eps=0, needs=ALL)[2].tolist() == [16777220]


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "layer_norm", "rms_norm"])
def test_references_agree_with_pytorch(torch, rng, name):
    arrays = x, weight, _ = [rng.standard_normal(shape) for shape in ((3, 6, 6), 6, 6)]
    g, tensors = rng.standard_normal(x.shape), [torch.tensor(array, requires_grad=True) for array in arrays]
    function, (t, w, b) = getattr(torch.nn.functional, name), tensors
    want, options = {
        "batch_norm": lambda: (function(t, None, None, w, b, True, eps=0.1), {"groups": None}),
        "group_norm": lambda: (function(t, 2, w, b, 0.1), {"groups": 2}),
        "layer_norm": lambda: (function(t, (6,), w, b, 0.1), {"rms": False}),
        "rms_norm": lambda: (function(t, (6,), w, 0.1) + b, {"rms": True}),
    }[name]()
    name = "norm" if "groups" in options else "layer_norm"
    y, *moments = getattr(reference, name)(*arrays, eps=0.1, **options)
    options.pop("groups", None)
    gradients = getattr(reference, f"{name}_backward")(g, x, weight, *moments, eps=0.1, needs=ALL, **options)
    wanted = want.detach(), *torch.autograd.grad(want, tensors, torch.from_numpy(g))
    for ours, theirs in zip((y, *gradients), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-12)
