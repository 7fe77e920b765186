"""`spsolve` and `cg`. The table of ops checks their derivatives for a sparse tensor's values."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import autodiff as ad
from autodiff.scipy.sparse.linalg import cg, spsolve

A = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(12, 12), format="csr")
B = np.random.default_rng(0).standard_normal(12)


def test_values_are_scipys():
    np.testing.assert_allclose(spsolve(A, B), scipy.sparse.linalg.spsolve(A, B), rtol=1e-13)
    for options in (
        {},
        {"maxiter": 3},
        {"x0": B, "atol": 0.1},
        {"x0": B, "M": scipy.sparse.eye_array(12) / 2, "atol": 0.1},
    ):
        (x, info), (expected, expected_info) = cg(A, B, **options), scipy.sparse.linalg.cg(A, B, **options)
        np.testing.assert_allclose(x, expected, rtol=1e-10)
        assert info == expected_info and type(x) is np.ndarray


@pytest.mark.parametrize("matrix", [A, A.toarray(), lambda x: A @ x], ids=["sparse", "dense", "function"])
def test_cg_for_the_right_hand_side(matrix):
    found = ad.jacobian(lambda b: cg(matrix, b, rtol=1e-12)[0])(B)
    np.testing.assert_allclose(found, np.linalg.inv(A.toarray()), atol=1e-10)


def test_cg_for_what_a_function_closes_over():
    shift = ad.tensor(0.5, dtype=ad.float64, requires_grad=True)
    assert ad.gradcheck(
        lambda s: cg(lambda x: A @ x + s * x, ad.tensor(B), rtol=1e-13)[0], shift, order=2, forward=True
    )


def test_factors_follow_the_values():
    matrix, b = ad.sparse.from_scipy(A), ad.tensor(B)
    solve = ad.compile(lambda b: spsolve(matrix, b), fullgraph=True)
    before = solve(b)
    matrix.mul_(2)
    np.testing.assert_allclose(solve(b), before / 2)


def test_failures_raise():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        spsolve(A * 0, B)
    with pytest.raises(RuntimeError, match="has not converged"):
        ad.grad(lambda b: cg(A, b, maxiter=2)[0].sum())(B)
    with pytest.raises(ValueError, match="expected shapes"):
        spsolve(A, B[1:])
