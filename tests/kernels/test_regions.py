import numpy as np
import pytest

import autodiff as ad
from autodiff import kernels
from autodiff.ops.neural import regions, suppression
from tests.table.regions import boxes


@pytest.mark.parametrize("channels", [1, 5, 37])
def test_bins_match_their_form_in_tensor_ops(channels, dtype, guarded, rng):
    rows, columns = 6 * rng.integers(-1, 4, (5, 2, 3)), rng.integers(-1, 6, (5, 3, 2))
    floats = [rng.standard_normal(shape).astype(dtype) for shape in [(24, channels), rows.shape, columns.shape]]
    g, places = rng.standard_normal((5, 2, 3, channels)).astype(dtype), (ad.tensor(rows), ad.tensor(columns))
    value, pullback = ad.vjp(lambda *xs: regions.sum_bins.composite(*xs, *places), *map(ad.tensor, floats))
    arrays = [guarded(x) for x in (*floats, rows, columns)]
    found = kernels.sum_bins(*arrays), *kernels.sum_bins_backward(guarded(g), *arrays)
    for ours, theirs in zip(found, (value, *pullback(ad.tensor(g))), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-4, atol=1e-4)
    wanted = regions.best_in_bins.composite(ad.tensor(floats[0]), *places)
    np.testing.assert_array_equal(kernels.best_in_bins(arrays[0], *arrays[3:]), wanted.numpy())


@pytest.mark.parametrize("limit", [3, 20])
def test_nms_matches_its_form_in_tensor_ops(limit, dtype, guarded, rng):
    arrays = boxes(4, 20)(rng).astype(dtype), rng.integers(2, size=(4, 20)), np.array([20, 0, 7, 20])
    arrays[0][3, :3] = [[np.nan] * 4, [-np.inf, -np.inf, np.inf, np.inf], [1, 1, 1, 1]]
    wanted = suppression.nms.composite(*map(ad.tensor, arrays), threshold=0.2, limit=limit)
    np.testing.assert_array_equal(kernels.nms(*map(guarded, arrays), threshold=0.2, limit=limit), wanted.numpy())
