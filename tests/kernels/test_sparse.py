"""The products with sparse matrices, against dense ones."""

import numpy as np
import pytest

from autodiff import kernels


@pytest.mark.parametrize(("entries", "width"), [(0, 3), (90, 0), *((90, width) for width in (1, 7, 16, 37, 64, 131))])
def test_products(draw, close, entries, width):
    rng = np.random.default_rng(width)
    rows, columns = (rng.integers(count, size=entries, dtype=np.int32) for count in (23, 11))
    values, x, g = draw(entries), draw(11, width), draw(29, width)
    dense = np.zeros((29, 11))
    np.add.at(dense, (rows, columns), values)
    starts, order, moved = kernels.group_by(rows, columns, count=29)
    np.testing.assert_array_equal(order, np.argsort(rows, kind="stable"))
    close(kernels.sparse_product(values, x, starts, moved, order), dense @ x)
    close(kernels.sparse_product(values[order], x, starts, moved, None), dense @ x)
    close(kernels.sampled_product(g, x, rows, columns), (g.astype(np.float64) @ x.T)[rows, columns])
