import math

import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.reference import softmax as reference

REDUCTIONS = ["mean", "sum", "none"]


def wide(*arrays):
    return [array.astype(np.float64) if array is not None and array.dtype.kind == "f" else array for array in arrays]


def loss_and_gradient(module, g, *given, ignore_index=-100, smoothing=0.0, reduction="mean"):
    options = {"ignore_index": ignore_index, "smoothing": smoothing, "reduction": reduction}
    loss, *residuals = module.cross_entropy(*given, **options)
    return loss, module.cross_entropy_backward(g, *given, *residuals, **options)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_along_any_axis(draw, close, rng, log):
    for _ in range(100):
        shape = rng.choice([0, 1, 2, 3, 4, 10, 16, 17, 40], rng.integers(1, 4)).tolist()
        options = {"axis": int(rng.integers(len(shape))), "log": log}
        x, g = draw(*shape), draw(*shape)
        x += rng.choice([0, 200, -200])
        y = kernels.softmax(x, **options)
        close(y, reference.softmax(*wide(x), **options))
        close(kernels.softmax_backward(g, y, **options), reference.softmax_backward(*wide(g, y), **options))


@pytest.mark.usefixtures("other_caches")
@pytest.mark.parametrize("axis", [0, 1])
def test_the_blocks_of_other_caches(draw, close, axis):
    x = draw(41, 1003, order=(0, 1))
    close(kernels.softmax(x, axis=axis, log=False), reference.softmax(*wide(x), axis=axis, log=False))


@pytest.mark.parametrize("copies", [1, 20])
def test_softmax_of_infinities_and_nan(dtype, copies):
    x = np.tile(np.array([[-np.inf] * 3, [-np.inf, 2, 2], [-np.inf, np.nan, -np.inf]], dtype), (copies, 1))
    y = kernels.softmax(x, axis=1, log=False)
    np.testing.assert_array_equal(y[-3:], [[0, 0, 0], [0, 0.5, 0.5], [np.nan] * 3])
    logs = kernels.softmax(x, axis=1, log=True)
    np.testing.assert_allclose(np.exp(logs), y, rtol=1e-6)
    for result, log in (y, False), (logs, True):
        assert np.isfinite(kernels.softmax_backward(np.ones_like(x), result, axis=1, log=log)[:2]).all()


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_cross_entropy(draw, guarded, close, rng, reduction):
    for _ in range(60):
        n, classes = rng.choice([0, 1, 3, 37]), rng.choice([2, 4, 10, 16, 80, 301])
        spatial = [(), (), (3,), (5, 7), (2, 8, 2)][rng.integers(5)]
        labels = guarded(rng.integers(classes, size=(n, *spatial)), rng.permutation(1 + len(spatial)))
        options = {"ignore_index": rng.choice([-100, 1]), "smoothing": rng.choice([0, 0.2]), "reduction": reduction}
        labels[rng.random(labels.shape) < 0.2] = options["ignore_index"]
        weight = abs(draw(classes)) if rng.random() < 0.5 else None
        given = draw(*labels.shape * (reduction == "none")), draw(n, classes, *spatial), labels, weight
        wanted = loss_and_gradient(reference, *wide(*given), **options)
        for got, want in zip(loss_and_gradient(kernels, *given, **options), wanted, strict=True):
            close(got, want)


def test_ignored_labels_count_for_nothing(dtype):
    loss, dx = loss_and_gradient(kernels, dtype.type(1), np.full((2, 3), np.nan, dtype), np.full(2, -100), None)
    assert loss == 0 and not dx.any()


def test_masked_and_huge_logits(dtype):
    logits = np.array([[-np.inf, 1e30, 1e30]], dtype)
    loss, dx = loss_and_gradient(kernels, dtype.type(1), logits, np.array([2]), None)
    np.testing.assert_allclose([loss, *dx[0]], [math.log(2), 0, 0.5, -0.5], rtol=1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_reference_agrees_with_pytorch(torch, rng, reduction):
    logits, labels, weight = rng.standard_normal((6, 4, 3)), rng.integers(4, size=(6, 3)), rng.random(4)
    g, x = rng.standard_normal(labels.shape * (reduction == "none")), torch.tensor(logits, requires_grad=True)
    options = {"ignore_index": 2, "reduction": reduction}
    known = torch.tensor(labels), torch.tensor(weight)
    want = torch.nn.functional.cross_entropy(x, *known, label_smoothing=0.3, **options)
    want.backward(torch.tensor(g))
    loss, dx = loss_and_gradient(reference, g, logits, labels, weight, smoothing=0.3, **options)
    np.testing.assert_allclose(loss, want.detach().numpy())
    np.testing.assert_allclose(dx, x.grad.numpy())
