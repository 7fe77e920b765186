"""Lookups, joins, scans and searches of 16-bit floats, against the same on their values in float64."""

import numpy as np
import pytest

from autodiff import dtypes, kernels
from autodiff.kernels.lookups import Lookup


@pytest.fixture(params=[dtypes.bfloat16, pytest.param(dtypes.float16, marks=pytest.mark.large)], ids=str)
def dtype(request):
    return request.param


def assert_same(got, want):
    np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))


def test_moves_change_no_value(draw, dtype, rng):
    x, y, index = draw(5, 37), draw(5, 37), rng.integers(5, size=(9, 37))
    for got, want in [
        (kernels.take(x, index[:, 0], Lookup("op", 0)), x[index[:, 0]]),
        (kernels.take(x, index, Lookup("op", 0, slices=False)), np.take_along_axis(x, index, 0)),
        (kernels.join(x, y, dim=-1), np.concatenate([x, y], -1)),
        (kernels.flip(x, dims=(-1,)), x[:, ::-1]),
        (kernels.pad(x, dtype.type(0), widths=((1, 2),)), np.pad(x.astype(np.float64), ((0, 0), (1, 2)))),
    ]:
        assert got.dtype == dtype
        assert_same(got, want)


@pytest.mark.parametrize("width", [1, 37])
def test_sums_are_rounded_once(guarded, dtype, width):
    """One at a time, neither format counts past 2048."""
    ones, index, how = guarded(np.ones((4096, width), dtype)), np.ones(4096, np.int64), Lookup("op", 0)
    total = kernels.added_at(None, ones, index, (2, width), how)
    assert_same(total[:, -1], np.array([0, 4096]))
    kernels.add_at(total, ones, index, how)
    assert_same(kernels.added_at(total, ones, index, (2, width), how)[:, -1], np.array([0, 12288]))
    assert_same(kernels.recurrence(None, ones.T, reverse=False)[-1], np.arange(1, 4097).astype(dtype))


def test_searches_count_places_exactly(draw):
    x = draw(3001, 3, order=(0, 1))
    x[2999, 0] = 9
    wide = x.astype(np.float64)
    assert_same(kernels.position_of_extreme(x, axis=-2, largest=True)[0], wide.argmax(0))
    assert_same(kernels.best_positions(x.T, count=4, largest=True), np.argsort(-wide.T, stable=True)[:, :4])
