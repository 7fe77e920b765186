"""The products with sparse matrices, against dense ones."""

import numpy as np
import pytest
import scipy.sparse.linalg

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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_conjugate_gradients_stop_once_the_residual_is_small(dtype):
    matrix = scipy.sparse.diags_array([-1, 4, -1], offsets=[-1, 0, 1], shape=(53, 53), format="csr", dtype=dtype)
    b = np.random.default_rng(0).standard_normal(53).astype(dtype)
    vectors, given = np.stack([0 * b, b, 0 * b]), np.array([1, b @ b, 1e-6], float)
    (x, r, _), squares = kernels.conjugate_gradients(
        vectors, given, matrix.data, matrix.indptr, matrix.indices, count=20
    )
    np.testing.assert_allclose(x, scipy.sparse.linalg.cg(matrix, b, rtol=0, atol=1e-3)[0], atol=1e-6)
    assert squares[-1].sum() == pytest.approx(r @ r, rel=1e-4) and 1e-8 < r @ r < 1e-6
