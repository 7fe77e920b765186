import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import tuning
from autodiff.kernels.lookups import Lookup

SHAPES = [(9,), (1, 7), (7, 1), (5, 70), (2, 6, 35), (4, 3, 1, 2)]


@pytest.fixture(autouse=True, params=[1, 10**9], ids=["native", "numpy"])
def threshold(request, monkeypatch):
    monkeypatch.setattr(tuning, "NATIVE_LOOKUP_ELEMENTS", request.param)


def lookups(rng):
    """A shape, a lookup, an index with repeats, and the flat positions that it names."""
    for shape in SHAPES:
        positions = np.arange(np.prod(shape)).reshape(shape)
        for dim, length in enumerate(shape):
            for index_shape in (), (11,), (2, 3):
                index = np.asarray(rng.integers(-length, length, index_shape))
                yield shape, Lookup("op", dim, True, True), index, positions.take(index, dim)
            index = rng.integers(0, length, (*shape[:dim], 5, *shape[dim + 1 :]))
            yield shape, Lookup("op", dim, False), index, np.take_along_axis(positions, index, dim)
            spread = np.broadcast_to(index.max(tuple(range(dim + 1, len(shape))), keepdims=True), index.shape)
            yield shape, Lookup("op", dim, False), spread, np.take_along_axis(positions, spread, dim)


def test_take_and_its_transpose_in_any_layout(draw, guarded, close, rng):
    for shape, how, index, positions in lookups(rng):
        x, values = draw(*shape), guarded(rng.standard_normal(np.shape(positions)).astype(draw(1).dtype))
        np.testing.assert_array_equal(kernels.take(x, index, how), x.ravel()[positions])
        sums = np.bincount(np.ravel(positions), values.ravel(), x.size).reshape(shape)
        close(kernels.added_at(None, values, index, shape, how), sums)
        close(kernels.added_at(x, values, index, shape, how), want := x + sums)
        kernels.add_at(x, values, index, how)
        close(x, want)


@pytest.mark.parametrize(("bad", "negative"), [(-1, False), (-(2**62), True), (2**62, False), (70, True)])
def test_an_index_out_of_range_raises(draw, rng, bad, negative):
    for shape, how, index, positions in lookups(rng):
        x, how, index = draw(*shape), how._replace(negative=negative), np.array(index % shape[how.dim])
        index.flat[-1] = bad
        with pytest.raises(IndexError, match=f"op: {bad} is out of range"):
            kernels.take(x, index, how)
        with pytest.raises(IndexError, match=f"op: {bad} is out of range"):
            kernels.added_at(x, np.ones(np.shape(positions), x.dtype), index, shape, how)


@pytest.mark.parametrize("join", [np.maximum, np.minimum])
def test_each_place_keeps_its_extreme_or_nan(draw, rng, join):
    for shape, how, index, positions in lookups(rng):
        if not how.slices or index.ndim == 1:
            x, values = draw(*shape), draw(*positions.shape)
            x[abs(x) < 0.1], values[abs(values) < 0.1] = np.nan, np.nan
            with np.errstate(invalid="ignore"):
                join.at(want := x.flatten(), positions.ravel(), values.ravel())
            np.testing.assert_array_equal(kernels.extreme_at(x, values, index, how, join is np.maximum).ravel(), want)


def test_the_last_write_holds_and_gets_the_gradient(draw, rng):
    for shape, how, index, positions in lookups(rng):
        if not how.slices:
            x, values = draw(*shape), draw(*index.shape)
            last = {place: turn for turn, place in enumerate(positions.flat)}
            places, turns = list(last), list(last.values())
            written, cleared, claimed = x.flatten(), x.flatten(), np.zeros(values.size)
            written[places], cleared[places], claimed[turns] = values.ravel()[turns], 0, x.ravel()[places]
            found = kernels.written_at(x, values, index, how), *kernels.written_at_backward(x, index, how)
            for got, want in zip(found, (written, cleared, claimed), strict=True):
                np.testing.assert_array_equal(got.ravel(), want)
