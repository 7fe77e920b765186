"""Pointers to 16-bit floats, against the casts of NumPy and ml_dtypes."""

import numpy as np
import pytest

from autodiff import dtypes, kernels
from autodiff.kernels.cpu.runtime import kernel, planner

pytestmark = pytest.mark.parametrize("narrow", [dtypes.bfloat16, dtypes.float16], ids=str)


def assert_same_numbers(got, want):
    assert got.dtype == want.dtype
    with np.errstate(invalid="ignore"):
        got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    np.testing.assert_array_equal(got.view(np.int32)[~np.isnan(want)], want.view(np.int32)[~np.isnan(want)])


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def every(narrow):
    return np.arange(1 << 16, dtype=np.uint16).view(narrow)


def around_ties():
    """Each float32 whose low 12 bits are 0, which includes the ties of both formats, and its two neighbours."""
    middles = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.stack([middles - 1, middles, middles + 1], 1).ravel().view(np.float32)


@kernel
def by_scalars(part, parts, x, y, count):
    for i in range(count):
        y[i] = x[i]
    y[0] = 1
    y[0] += 0.5 * x[count - 1]


@planner
def cast_by_scalars(plan, x, *, dtype):
    y = plan.output(x.shape, dtype)
    plan.launch(by_scalars, 1, x, y, x.size)
    return y


def test_every_number_widens_exactly(narrow):
    assert_same_numbers(kernels.copy(every(narrow), dtypes.float32), cast(every(narrow), np.float32))


def test_stores_round_to_even_and_keep_subnormals_and_nan(narrow):
    assert_same_numbers(kernels.copy(around_ties(), narrow), cast(around_ties(), narrow))


def test_scalars_convert_as_vectors_do(narrow):
    for values, dtype in ((every(narrow), dtypes.float32), (around_ties(), narrow)):
        values[-1] = 3
        want = cast(values, dtype)
        want[0] = 2.5
        assert_same_numbers(cast_by_scalars(values, dtype=dtype), want)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (5, 7), (16, 16), (37, 70)])
def test_casts_and_copies_between_layouts(narrow, shape, guarded, rng):
    for source, target in ((narrow, narrow), (narrow, dtypes.float32), (dtypes.float32, narrow)):
        x = guarded(rng.standard_normal(shape).astype(source))
        for view in (x, x.T, x[:, ::2], x[::-1], np.broadcast_to(x[:, :1], shape)):
            assert_same_numbers(kernels.copy(view, target, (0, 1)), view.astype(target))
