"""Kernels on 16-bit floats give what they would in float64, rounded once."""

import numpy as np
import pytest

from autodiff import dtypes, kernels
from autodiff.kernels import Formula, tuning
from autodiff.kernels.portable import widening
from autodiff.kernels.reference import dropout, normalization, pooling, softmax
from autodiff.kernels.stencils import Stretch
from autodiff.kernels.windows import sliding_windows
from autodiff.ops.neural.epilogues import kernel_activation

FLOAT32 = dtypes.float32


@pytest.fixture(params=[dtypes.bfloat16, pytest.param(dtypes.float16, marks=pytest.mark.large)], ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(widening, "widened", None)  # all of this must run natively
    monkeypatch.setattr(tuning, "NATIVE_NARROW_ELEMENTS", 1)
    return request.param


def wide(*arrays):
    return [x if x is None or x.dtype not in dtypes.FLOATING else x.astype(np.float64) for x in arrays]


def assert_rounded(got, want, dtype):
    """Each element is within half a step of `dtype`, besides float32's error on the largest."""
    assert got.dtype == dtype and got.shape == np.shape(want)
    slack = 3e-6 * np.abs(want).max() + dtypes.float_info(dtype).tiny * dtypes.float_info(dtype).eps
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=dtypes.float_info(dtype).eps / 2, atol=slack)


def test_formulas_mix_dtypes_and_round_once(draw, dtype):
    formula = Formula(lambda x, y, z: (x * y + z) * 0.1 - x, 3)
    x, row, number = draw(9, 37, order=(0, 1)), draw(37).astype(FLOAT32) / 3, np.float32(1 / 3)
    want = formula.numpy(*wide(x, row, number))
    assert_rounded(kernels.evaluate(formula, x, row, number), want, dtype)
    assert_rounded(kernels.evaluate_as(FLOAT32, formula, x, row, number), want, FLOAT32)


def test_an_update_keeps_each_dtype(draw, dtype):
    formula = Formula(lambda p, state, g, rate: (p - rate * (state + g), state + g), 4)
    row = draw(70), draw(70).astype(FLOAT32) / 3, draw(70)
    wanted = formula.numpy(*wide(*row), 0.1)
    kernels.update(formula, [row], [0.1])
    assert_rounded(row[0], wanted[0], dtype)
    assert_rounded(row[1], wanted[1], FLOAT32)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_reductions(draw, dtype, axes, monkeypatch):
    monkeypatch.setattr(tuning, "SUMMED_ELEMENTS", 1)
    x = draw(700, 21, order=(0, 1))
    (exact,) = wide(x)
    assert_rounded(kernels.reduce_sum(x, axes=axes), exact.sum(axes, keepdims=True), dtype)
    assert_rounded(kernels.reduce_min(x, axes=axes), exact.min(axes, keepdims=True), dtype)
    assert_rounded(kernels.sum_of(kernels.MULTIPLY, x, x, axes=axes), (exact**2).sum(axes, keepdims=True), FLOAT32)
    np.testing.assert_allclose(kernels.sum_of_squares(x), (exact**2).sum(), rtol=1e-12)


def test_dropout(draw, dtype):
    x, key = draw(5, 37), np.array([3, 4], np.int32)
    assert_rounded(kernels.dropout(x, key, p=0.3), dropout.dropout(*wide(x), key, p=0.3), dtype)


@pytest.mark.parametrize("wide_parameters", [False, True])
@pytest.mark.parametrize(("groups", "order"), [(None, (0, 2, 1)), (2, (0, 2, 1)), (None, (0, 1, 2))])
def test_batch_and_group_norm(draw, dtype, groups, order, wide_parameters):
    x, g, kind = draw(3, 6, 41, order=order), draw(3, 6, 41), FLOAT32 if wide_parameters else dtype
    weight, bias = draw(6).astype(kind), draw(6).astype(kind)
    found = kernels.norm(x, weight, bias, groups=groups, eps=1e-5)
    wanted = normalization.norm(*wide(x, weight, bias), groups=groups, eps=1e-5)
    for got, want, each in zip(found[:3], wanted, (dtype, FLOAT32, FLOAT32), strict=False):
        assert_rounded(got, want, each)
    options = {"eps": 1e-5, "needs": (True,) * 3, "activation": kernel_activation("relu")}
    found = kernels.norm_backward(g, x, weight, *found[1:], **options)
    wanted = normalization.norm_backward(*wide(g, x, weight), *wanted[1:], **options)
    for got, want, each in zip(found, wanted, (dtype, kind, kind), strict=True):
        assert_rounded(got, want, each)


def test_running_statistics_may_have_16_bits(draw, dtype):
    operands = draw(3, 6, 5), draw(6), draw(6), draw(6), np.abs(draw(6))
    assert_rounded(kernels.normalize(*operands, eps=0.1), normalization.normalize(*wide(*operands), eps=0.1), dtype)


@pytest.mark.parametrize("wide_parameters", [False, True])
def test_layer_norm(draw, dtype, wide_parameters):
    x, g, kind = draw(7, 83), draw(7, 83), FLOAT32 if wide_parameters else dtype
    weight, bias, options = draw(83).astype(kind), draw(83).astype(kind), {"eps": 1e-5, "rms": False}
    y, *moments = kernels.layer_norm(x, weight, bias, **options)
    want, *exact = normalization.layer_norm(*wide(x, weight, bias), **options)
    assert_rounded(y, want, dtype)
    found = kernels.layer_norm_backward(g, x, weight, *moments, needs=(True,) * 3, **options)
    wanted = normalization.layer_norm_backward(*wide(g, x, weight), *exact, needs=(True,) * 3, **options)
    for got, want, each in zip(found, wanted, (dtype, kind, kind), strict=True):
        assert_rounded(got, want, each)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(draw, dtype, axis, log):
    x, g, options = draw(300, 53, order=(0, 1)), draw(300, 53), {"axis": axis, "log": log}
    y = kernels.softmax(x, **options)
    assert_rounded(y, softmax.softmax(*wide(x), **options), dtype)
    assert_rounded(kernels.softmax_backward(g, y, **options), softmax.softmax_backward(*wide(g, y), **options), dtype)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_of_confident_predictions(draw, dtype, rng, smoothing):
    logits, labels, weight = draw(9, 37, order=(0, 1)), rng.integers(0, 37, 9), np.abs(draw(37))
    logits[np.arange(9), labels], labels[0], g = 7, -100, np.array(2, FLOAT32)
    options = {"ignore_index": -100, "smoothing": smoothing, "reduction": "mean"}
    loss, *residuals = kernels.cross_entropy(logits, labels, weight, **options)
    want, *exact = softmax.cross_entropy(*wide(logits, labels, weight), **options)
    np.testing.assert_allclose(loss, want, rtol=1e-5)
    want = softmax.cross_entropy_backward(*wide(g, logits, labels, weight), *exact, **options)
    assert_rounded(kernels.cross_entropy_backward(g, logits, labels, weight, *residuals, **options), want, dtype)


@pytest.mark.parametrize("size", [2, 3])
def test_pooling(draw, dtype, size):
    windows = sliding_windows((6, 8), (size, size), (2, 2), (size - 2, size - 2))
    x, g = draw(2, 19, 6, 8), draw(2, 19, 3, 4)
    y, positions = kernels.max_pool(x, windows=windows)
    assert_rounded(y, pooling.max_pool(*wide(x), windows=windows)[0], dtype)
    for name, operands in {"avg_pool": [x], "avg_pool_backward": [g], "max_pool_backward": [g, positions]}.items():
        want = getattr(pooling, name)(*wide(*operands), windows=windows)
        assert_rounded(getattr(kernels, name)(*operands, windows=windows), want, dtype)


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_resampling(draw, dtype, mode):
    x, options = draw(2, 19, 3, 3), {"stencils": (Stretch(3, 7, 3 / 7, mode),) * 2, "transposed": False}
    assert_rounded(kernels.resample(x, **options), kernels.resample(*wide(x), **options), dtype)
