"""Linear algebra where the table does not go: singular matrices, repeated values, bad input, matrix classes."""

import math

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff import linalg
from autodiff.kernels import tuning
from autodiff.linalg import LinAlgError


def gradient(f, a):
    x = ad.tensor(a, requires_grad=True)
    f(x).backward()
    return x.grad.numpy()


def rotated(spectrum, rng):
    q = np.linalg.qr(rng.standard_normal((len(spectrum),) * 2)).Q
    return q * spectrum @ q.T


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["eigvalsh", "eigvals", "svdvals", "eigh", "eig", "svd"])
def test_the_sum_of_repeated_values_has_the_identity_as_gradient(name, dtype, rng):
    def total(a):
        result = getattr(linalg, name)(a)
        return (result[name == "svd"] if isinstance(result, tuple) else result).sum().real

    for a in (np.diag([2.0, 2, 5]), rotated([2, 2, 5], rng)):
        assert_allclose(gradient(total, a.astype(dtype)), np.eye(3), atol=1e-5)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_repeated_values_have_a_tangent(name, rng):
    a, direction = ad.tensor(rotated([2, 2, 5], rng)), ad.tensor(rotated([1, -3, 4], rng))
    assert_allclose(ad.jvp(lambda a: getattr(linalg, name)(a).sum(), [a], [direction])[1], 2)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: (v := linalg.eigh(a + a.T).eigenvectors[:, 2:]) @ v.T,
        lambda a: (v := linalg.eigh(a + a.T).eigenvectors[:, :2]) @ v.T,
        lambda a: (u := linalg.svd(a).U[:, 1:]) @ u.T,
        lambda a: (parts := linalg.svd(a)).U @ parts.Vh,
        linalg.pinv,
    ],
    ids=["a simple eigenvector", "an eigenspace", "a singular space", "the polar factor", "pinv"],
)
def test_what_is_unique_has_a_gradient_beside_repeated_values(f, rng):
    a, weights, direction = rotated([2, 2, 5], rng), *rng.standard_normal((2, 3, 3))

    def loss(x):
        return (f(ad.as_tensor(x)) * weights).sum()

    slope = (loss(a + 1e-6 * direction) - loss(a - 1e-6 * direction)) / 2e-6
    assert_allclose((gradient(loss, a) * direction).sum(), slope, atol=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "f",
    [
        lambda a: linalg.eigh(a).eigenvectors[:, 0],
        lambda a: linalg.svd(a).U[:, 2],
        lambda a: linalg.eig(a).eigenvectors.real,
        # These have derivatives, but no rule for the factors alone can find them.
        lambda a: (e := linalg.eigh(a)).eigenvectors * e.eigenvalues.exp() @ e.eigenvectors.T,
        lambda a: (e := linalg.eigh(a)).eigenvectors * (e.eigenvalues / 2).log() @ e.eigenvectors.T,
        lambda a: (parts := linalg.svd(a)).U * parts.S @ parts.Vh,
    ],
)
def test_vectors_of_repeated_values_raise_in_both_modes(f, dtype, rng):
    a, weights = rotated([2, 2, 5], rng).astype(dtype), rng.standard_normal((3, 3)).astype(dtype)
    with pytest.raises(LinAlgError, match="repeated"):
        gradient(lambda x: (f(x) * weights).sum(), a)
    with pytest.raises(LinAlgError, match="repeated"):
        ad.jvp(f, [ad.tensor(a)], [ad.tensor(weights)])


def test_other_arbitrary_vectors_raise(rng):
    tall, rank_one = rng.standard_normal((4, 2)), np.outer([1.0, 2, 3], [1, 2])
    with pytest.raises(LinAlgError, match="phase"):
        gradient(lambda a: linalg.eigh(a).eigenvectors.real.sum(), np.array([[1, 2j], [-2j, 3]]))
    for factor in (lambda a: linalg.svd(a).U, lambda a: linalg.qr(a, "complete").Q):
        with pytest.raises(LinAlgError, match="complete the basis"):
            gradient(lambda a, factor=factor: factor(a)[:, 3].sum(), tall)
    for f in (lambda u, s, vh: u[:, 1].sum(), lambda u, s, vh: (u * s @ vh)[0, 0]):
        with pytest.raises(LinAlgError, match="zero singular value"):
            gradient(lambda a, f=f: f(*linalg.svd(a, full_matrices=False)), rank_one)


def test_the_null_vector_of_a_singular_matrix_is_differentiable(rng):
    a = ad.tensor(rotated([0, 2, 5], rng))
    assert ad.gradcheck(lambda a: linalg.svd(a).Vh[-1] ** 2, [a], order=2)


@pytest.mark.parametrize("diagonal", [[0, 0, 0], [0, 0, 3], [0, 2, 3], [1e-9, 2, 3], [1, 2, 3]])
def test_det_has_every_derivative_at_any_rank(diagonal, rng):
    def expanded(a):
        return sum(a[0, i] * (a[1, i - 2] * a[2, i - 1] - a[1, i - 1] * a[2, i - 2]) for i in range(3))

    for a in (np.diag(diagonal).astype(float), rotated(diagonal, rng) @ rotated([1, 1, -1], rng)):
        ours, theirs = linalg.det, expanded
        for _ in range(3):
            ours, theirs = ad.jacobian(ours), ad.jacobian(theirs)
            assert_allclose(ours(ad.tensor(a)), theirs(ad.tensor(a)), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_large_matrices_agree_with_numpy_and_stay_unchanged(dtype, rng):
    n = tuning.LAPACK_ROWS + 1
    real, imaginary = rng.standard_normal((2, 2, n, n)) / n
    a = (real + np.eye(n) + (1j * imaginary if np.dtype(dtype).kind == "c" else 0)).astype(dtype)
    definite = np.tril(a @ a.conj().mT)
    for name, arrays in {"solve": (a, a[0, :, :3]), "inv": (a.mT,), "cholesky": (definite,)}.items():
        inputs = [ad.from_numpy(x.copy("K")) for x in arrays]
        got, want = getattr(linalg, name)(*inputs), getattr(np.linalg, name)(*arrays)
        assert_allclose(got.numpy(), want, atol=100 * np.finfo(dtype).eps, strict=True)
        assert all(map(np.array_equal, inputs, arrays))


def test_logarithms_of_determinants():
    batch = np.array([np.diag(d) for d in ([1e300, 1e300], [-1.0, 1], [0.0, 1])])
    assert_allclose(ad.logdet(batch), [600 * math.log(10), math.nan, -math.inf])
    assert linalg.slogdet(batch).sign.tolist() == [1, -1, 0]
    assert linalg.cond(batch, 1).tolist() == linalg.cond(batch).tolist() == [1, 1, math.inf]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_matrix_exp_is_accurate_at_every_scale(dtype, tolerance, rng):
    batch = [scale * rng.standard_normal((2, 2)) for scale in (0, 1e-8, 0.4, 3, 15)]
    batch = np.array([*batch, [[1, 1e8], [0, -1]], [[-30, 0], [0, -40]], [[-1e20, 0], [0, -1e20]]], dtype)
    values, vectors = np.linalg.eig(batch.astype(float))
    exact = (vectors * np.exp(values)[:, None] @ np.linalg.inv(vectors)).real
    for got, want in zip(linalg.matrix_exp(batch), exact, strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance * abs(want).max())
    assert linalg.matrix_exp([[math.nan, 0], [0, math.inf]]).diagonal().isnan().all()


def test_matrix_exp_keeps_its_accuracy_for_huge_gradients(rng):
    a, g = rng.standard_normal((2, 4, 4))
    want = scipy.linalg.expm_frechet(a.T, g, compute_expm=False)
    assert_allclose(gradient(lambda x: (x.matrix_exp() * g).sum() * 1e30, a) / 1e30, want, rtol=1e-11)


@pytest.mark.parametrize(
    "f",
    [
        linalg.inv,
        linalg.cholesky,
        linalg.lu_factor,
        lambda a: linalg.solve(a, [1.0, 2]),
        lambda a: linalg.solve_triangular(a, a, upper=True),
        lambda a: linalg.matrix_power(a, -2),
    ],
)
@pytest.mark.parametrize("rows", [1, 100], ids=["one by one", "batched"])
def test_a_singular_matrix_is_named(f, rows, monkeypatch):
    monkeypatch.setattr(tuning, "LAPACK_ROWS", rows)
    with pytest.raises(LinAlgError, match=r"matrix \[1\] of the batch is (singular|not positive definite)"):
        f(np.array([np.eye(2), np.diag([1, 0])]))


@pytest.mark.parametrize("name", ["eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals", "pinv", "cholesky"])
def test_nan_is_refused(name):
    with pytest.raises(LinAlgError, match=r"NaN|not positive definite"):
        getattr(linalg, name)([[1, 0], [math.nan, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(ad.ones(2, 3)), r"inv: .*\(2, 3\)"),
        (lambda: linalg.qr(ad.ones(2)), r"qr: .*\(2,\)"),
        (lambda: linalg.qr(ad.eye(2), "thin"), "qr: mode"),
        (lambda: linalg.solve(ad.eye(2), ad.ones(3, 1)), r"solve: .*\(3, 1\)"),
        (lambda: linalg.solve(ad.ones(2, 2, 2), ad.ones(3, 2, 1)), "solve: .*broadcast"),
        (lambda: linalg.lu_solve(ad.eye(2), [0, 1], ad.eye(2)), "lu_solve: pivots"),
        (lambda: linalg.eigh(ad.eye(2), "X"), "eigh: UPLO"),
        (lambda: linalg.matrix_norm(ad.eye(2), 3), "matrix_norm: ord"),
        (lambda: linalg.norm(ad.ones(2, 2, 2), 2), "norm: ord"),
        (lambda: linalg.multi_dot([ad.eye(2), ad.eye(3)]), "multi_dot"),
        (lambda: ad.fft.fft(ad.ones(2), norm="unit"), "fft: norm"),
        (lambda: ad.fft.irfft(ad.ones(1)), "irfft: .*one point"),
        (lambda: ad.fft.fftn(ad.ones(2, 2), dim=(0, -2)), "fftn: .*distinct"),
    ],
)
def test_bad_arguments_name_the_op(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "name",
    ["inv", "det", "slogdet", "cholesky", "qr", "lu", "eig", "eigh", "svd", "pinv", "matrix_exp", "matrix_rank"],
)
def test_matrices_without_rows(name, torch):
    a = ad.zeros(2, 0, 0, requires_grad=True)
    ours, theirs = getattr(linalg, name)(a), getattr(torch.linalg, name)(torch.zeros(2, 0, 0))
    for got, want in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
        assert got.shape == want.shape and got.tolist() == want.tolist()
        if got.requires_grad:
            assert ad.autograd.grad(got.sum().real, a, retain_graph=True)[0].shape == a.shape


@pytest.mark.parametrize("driver", [None, "gels", "gelsy", "gelsd", "gelss"])
@pytest.mark.parametrize("shapes", [((2, 4, 3), (2, 4, 2)), ((4, 2), (4,)), ((2, 4), (2, 1))])
def test_lstsq_gives_the_results_of_each_driver(driver, shapes, rng, torch):
    a, b = map(rng.standard_normal, shapes)
    want = torch.linalg.lstsq(torch.tensor(a), torch.tensor(b), driver=driver)
    for name, got in linalg.lstsq(a, b, driver=driver)._asdict().items():
        assert_allclose(got.numpy(), getattr(want, name).numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize("order", ["fro", "nuc", 1, 2, math.inf])
def test_the_norm_of_a_zero_matrix_has_gradient_zero(order):
    assert not gradient(lambda a: linalg.matrix_norm(a, order), np.zeros((2, 3))).any()


def test_rank_tolerances():
    a = np.diag([1, 1e-3, 1e-10, 0])
    ranks = [linalg.matrix_rank(a, **given).item() for given in ({}, {"rtol": 1e-5}, {"atol": 0.1, "hermitian": True})]
    assert ranks == [3, 2, 1] and linalg.matrix_rank(a.astype(np.float32)).item() == 2
    assert linalg.matrix_rank(np.stack([a, a]), atol=ad.tensor([0.0, 0.1])).tolist() == [3, 1]


def test_the_older_svd_gives_v(rng):
    a = rng.standard_normal((3, 2)) + 1j * rng.standard_normal((3, 2))
    parts = ad.tensor(a).svd()
    assert_allclose(parts.U * parts.S @ parts.V.conj().mT, a)


CLASSES = {
    "symmetric": ([[1, 2j], [2j, 3]], [[0, 1e-20], [0, 0]]),
    "hermitian": ([[1, 2j], [-2j, 3]], [[1, 2j], [2j, 3]]),
    "orthogonal": ([[0.6, -0.8], [0.8, 0.6]], [[1j, 0], [0, 1]]),
    "unitary": ([[1j, 0], [0, 1]], [[0, 2], [0.5, 0]]),
    "normal": ([[1, -2], [2, 1]], [[1e-200, 1e-200], [0, 1e-200]]),
    "positive_definite": ([[1e20, 1], [1, 1e-10]], [[0.1, 0.3], [0.3, 0.9]]),
    "idempotent": ([[1, 5], [0, 0]], [[1e-20, 0], [0, 0]]),
    "nilpotent": ([[2, -4], [1, -2]], [[1e-20, 0], [0, 0]]),
}


@pytest.mark.parametrize("name", CLASSES)
def test_matrix_classes(name):
    test, (member, other) = getattr(linalg, f"is_{name}"), CLASSES[name]
    assert test(np.array([member, other, np.full((2, 2), math.nan)])).tolist() == [True, False, False]
    assert not test(np.eye(3, 2))


def test_nilpotent_matrices_are_told_from_contractions(rng):
    q = np.linalg.qr(rng.standard_normal((20, 20))).Q
    shift = q @ np.eye(20, k=1) @ q.T
    assert linalg.is_nilpotent(shift) and not linalg.is_nilpotent(shift + 0.01 * np.eye(20))
    assert not linalg.is_nilpotent(np.roll(np.eye(20), 1, 0) / 2)


def _logarithm(a, name):
    if name == "svd":
        u, values, vh = linalg.svd(a, full_matrices=False)
        return u * values.log() @ vh
    values, vectors = getattr(linalg, name)(a)
    return (vectors * values.log() @ linalg.inv(vectors)).real


@pytest.mark.parametrize("name", ["eigh", "eig", "svd"])
@pytest.mark.parametrize("loss", [lambda y: y[0, 1], lambda y: y.sum()])
def test_a_function_that_is_zero_at_a_repeated_value_raises(name, loss):
    a = np.diag([1.0, 1, 5])
    assert_allclose(_logarithm(ad.tensor(a, requires_grad=True), name).detach(), np.diag(np.log([1, 1, 5])), atol=1e-12)
    with pytest.raises(LinAlgError, match="repeated"):
        gradient(lambda a: loss(_logarithm(a, name)), a)
    with pytest.raises(LinAlgError, match="repeated"):
        ad.vmap(ad.grad(lambda a: loss(_logarithm(a, name))))(a[None])


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)])
@pytest.mark.parametrize("dtype", [float, complex])
def test_zero_singular_values_never_hide_a_term(shape, dtype):
    def rebuilt(a):
        u, values, vh = linalg.svd(a, full_matrices=False)
        return (u * values @ vh).real

    a = np.zeros(shape, dtype)
    a[0, 0] = 2
    assert_allclose(rebuilt(ad.tensor(a, requires_grad=True)).detach(), a.real, atol=1e-12)
    with pytest.raises(LinAlgError, match="not unique"):
        gradient(lambda a: rebuilt(a)[-1, -2] + rebuilt(a)[-2, -1], a)


@pytest.mark.parametrize("name", ["eigvalsh", "eigvals", "svdvals"])
@pytest.mark.parametrize("shift", [0, 1])
def test_second_derivatives_of_repeated_values_raise(name, shift):
    def product(a):
        direction = np.array([[0.0, 1], [1, 0]])
        return ad.hvp(lambda a: ((getattr(linalg, name)(a) - shift) ** 2).sum().real, a, direction)

    for call, a in (product, np.eye(2)), (ad.vmap(product), np.eye(2)[None]):
        with pytest.raises(LinAlgError, match="repeated"):
            call(a)
