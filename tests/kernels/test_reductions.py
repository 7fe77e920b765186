import math
from unittest import mock

import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import Formula, tuning
from autodiff.kernels.portable import reductions as portable
from autodiff.kernels.reference import reductions as reference

SIZES = [1, 1, 2, 3, 5, 16, 17, 48, 130, 1100, 4099]


def cases(rng, count):
    while count:
        shape = rng.choice(SIZES, rng.integers(1, 6)).tolist()
        if math.prod(shape) < 200_000:
            count -= 1
            yield shape, tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)


def test_sums_over_random_axes(draw, close, rng):
    for shape, axes in cases(rng, 300):
        x = draw(*shape)
        close(kernels.reduce_sum(x, axes=axes), reference.reduce_sum(x.astype(np.float64), axes))


@pytest.mark.parametrize("name", ["reduce_max", "reduce_min"])
def test_extremes_over_random_axes_keep_nan(draw, rng, name):
    for shape, axes in cases(rng, 150):
        x = draw(*shape)
        x += rng.choice([-10, 10])
        x[tuple(rng.integers(shape))] = rng.choice([np.nan, np.inf, -np.inf, 0])
        got, want = getattr(kernels, name)(x, axes=axes), getattr(reference, name)(x, axes)
        np.testing.assert_array_equal(got, want, strict=True)


def test_sliced_broadcast_and_empty_inputs(draw, close):
    for x in draw(40, 60)[::-2, ::3], np.broadcast_to(draw(20, 1), (20, 37)), draw(0, 5):
        for axes in (0,), (1,), (0, 1):
            close(kernels.reduce_sum(x, axes=axes), x.sum(axes, np.float64, keepdims=True))


@pytest.mark.parametrize("kind", [np.float32, np.complex64])
def test_single_precision_accumulates_in_double(kind):
    x = np.array([[2**24] * 2, [1] * 2, [1] * 2, [1] * 2, [1] * 2], kind)
    np.testing.assert_array_equal(kernels.reduce_sum(x, axes=(0,)), np.full((1, 2), 16777220, kind), strict=True)


def test_other_dtypes_and_overflow_raise_no_warning():
    assert kernels.reduce_sum(np.ones(300, bool), axes=(0,)).tolist() == [300]
    assert kernels.reduce_max(np.array([3, 9, 4], np.int8), axes=(0,)).tolist() == [9]
    assert kernels.reduce_sum(np.full(2, 6e4, np.float16), axes=(0,)).tolist() == [np.inf]
    assert kernels.reduce_sum(np.float32(2), axes=()) == 2


@pytest.mark.parametrize("largest", [True, False])
def test_the_first_extreme_or_nan_is_found(draw, rng, largest):
    for shape in [shape for shape, _ in cases(rng, 60)] + [(2, 40, 2100)] * 3:
        x, axis = draw(*shape), -1 - int(rng.integers(len(shape)))
        x[...] = np.where(rng.random(shape) < 0.003, rng.choice([np.nan, np.inf, -np.inf], shape), x.round())
        want = (np.argmax if largest else np.argmin)(x, axis, keepdims=True)
        np.testing.assert_array_equal(kernels.position_of_extreme(x, axis=axis, largest=largest), want, strict=True)


def test_the_sum_of_a_formula_of_broadcast_operands(draw, close, rng, monkeypatch):
    monkeypatch.setattr(tuning, "SUMMED_ELEMENTS", 1)
    # The lanes past the end of a row divide 0 by 0.
    quotient, unfused = Formula(lambda x, y: x / y, 2), mock.Mock(wraps=kernels.evaluate)
    monkeypatch.setattr(portable, "evaluate", unfused)
    for shape, axes in [*cases(rng, 120), ((70, 3, 37), (0,)), ((3, 70, 5), (2,)), ((1000,), (0,))]:
        order = rng.permutation(len(shape)).tolist()
        x, y = draw(*shape, order=order), draw(*np.where(rng.random(len(shape)) < 0.3, 1, shape).tolist(), order=order)
        x[...], y[...] = abs(x), 1 + abs(y)
        close(kernels.sum_of(quotient, x, y, axes=axes), (x / y).sum(axes, np.float64, keepdims=True))
    assert unfused.call_count < 60
