"""Each expression gives SciPy's values and dtypes on tensors, and passes `gradcheck` to second order."""

import re

import numpy as np
import pytest
import scipy.linalg
import scipy.signal

import autodiff as ad
from autodiff.ops.tensors.numpy_tensor import NumpyTensor
from autodiff.scipy import linalg, signal
from autodiff.trees import leaves

# p is positive definite in either triangle, n has a negative eigenvalue, and h and ab are bands.
SHAPES = {"a": (3, 3), "p": (3, 3), "n": (3, 3), "m": (3, 2), "k": (2, 2), "u": (3,), "v": (4,), "w": (4, 5)}
SHAPES |= {"ab": (3, 3), "h": (2, 3), "t": (2, 3, 2)}
OFFSETS = {"p": np.diag([3.0, 5, 7]), "n": np.diag([-3.0, 2, 5]), "k": 2 * np.eye(2), "a": np.diag([2.0, 3, 4])[::-1]}
OFFSETS |= {"ab": np.array([[0], [3.0], [0]]), "h": np.array([[0], [3.0]])}

EXPRESSIONS = """
la.cholesky(p); la.cholesky(p, lower=True); np.triu(la.cho_factor(p)[0]); la.cho_solve(la.cho_factor(p), u)
la.cho_solve((p, True), m); la.solve(a, u); la.solve(p, m, assume_a="pos"); la.solve(p, u, True, assume_a="her")
la.solve(p, u, assume_a="sym"); la.solve(a.real, m.real, transposed=True); la.solve_triangular(p, u)
la.solve_triangular(p, m, "T", lower=True); la.solve_triangular(p, u, 2, unit_diagonal=True); la.inv(a); la.det(a)
la.solve_banded((1, 1), ab, u); la.solve_banded((0, 1), h, m); la.solve_banded((2, 0), ab[[1, 0, 2]], u)
la.solve_banded((1, 1), ab[:, :1], u[:1]); la.solveh_banded(h, u); la.solveh_banded(h[::-1], m, lower=True)
la.solve_sylvester(p, k, m); la.solve_continuous_lyapunov(p, a); la.solve_discrete_lyapunov(k / 9, m[:2])
la.lu(a); la.lu(m, permute_l=True); la.lu(a, p_indices=True); la.lu_factor(a); la.lu_solve(la.lu_factor(a), u)
la.lu_solve(la.lu_factor(a), m, 1); la.lu_solve(la.lu_factor(a), u, 2); la.qr(m, mode="economic"); la.qr(m, mode="r")
la.qr(m.T); la.svdvals(m); abs(la.svd(m, False)[0]); la.svd(m, compute_uv=False); la.eigvalsh(p, lower=False)
abs(la.eigh(p)[1]); [*map(abs, la.eigh(n, p, subset_by_index=(0, 1)))]; la.eigh(n, p, eigvals_only=True)
np.sort(la.eigvals(n).real); abs(la.eig(n)[1]).sum(1); la.pinv(m); la.pinv(m, atol=1e-9, return_rank=True); la.pinvh(p)
la.lstsq(m, u); la.lstsq(m, a); la.norm(m); la.norm(m, 1, axis=0); la.expm(a / 3); la.expm_frechet(k, m[:2])
la.sqrtm(p); la.sqrtm(n); la.logm(k); la.logm(n); la.cosm(k); la.sinm(k); la.tanm(k); la.coshm(k); la.sinhm(k)
la.tanhm(k); la.toeplitz(u); la.toeplitz(u, v); la.hankel(u); la.hankel(u, v); la.circulant(u); la.block_diag(k, u, 2)
la.det([[u[0], 1], [u[1], u[2]]]); sg.convolve(u, v); sg.convolve(v, u[:2], "same"); sg.convolve(u, v, "same")
sg.convolve(k, m, "valid"); sg.convolve(t, t[:1], method="fft"); sg.convolve(u[0], v[0]); sg.convolve([1, 2], u)
sg.correlate(v, u); sg.correlate(m, k, "same"); sg.correlate(u, v, "same", "direct"); sg.correlate(u, v, "valid")
sg.fftconvolve(m, k, axes=0); sg.fftconvolve(u[None], m.T, "same", 1); sg.fftconvolve(u[None], k, "valid")
sg.oaconvolve(v, u, "same"); sg.convolve2d(m, k); sg.convolve2d(w, k, "same", "wrap"); sg.convolve2d(k, m, "valid")
sg.convolve2d(k, m, "same", fillvalue=2); sg.correlate2d(w, m, "same", "symm"); sg.correlate2d(m, k, "full", "wrap")
sg.correlate2d(k.real, m.real, "valid")
"""
CASES = [case for line in EXPRESSIONS.strip().splitlines() for case in line.split("; ")]
# The dtypes of these differ from one version of SciPy to another.
VARYING = re.compile("sqrtm|lstsq")


def programs(expression, dtype):
    """The expression with our modules and with SciPy's, and values for the variables that it names."""
    names = [name for name in SHAPES if re.search(rf"(?<![\w.\"]){name}\b", expression)]
    source, rng = f"lambda {', '.join(names)}: {expression}", np.random.default_rng(0)
    ours = eval(source, {"np": np, "la": linalg, "sg": signal})
    theirs = eval(source, {"np": np, "la": scipy.linalg, "sg": scipy.signal})

    def drawn(name):
        real, imaginary = rng.uniform(-0.7, 0.7, (2, *SHAPES[name]))
        if name in ("p", "n"):  # LAPACK's Hermitian routines differ in what they make of an imaginary diagonal
            np.fill_diagonal(imaginary, 0)
        return (OFFSETS.get(name, 0) + (real + 1j * imaginary if dtype is complex else real)).astype(dtype)

    return ours, theirs, [*map(drawn, names)]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("expression", CASES)
def test_values_and_gradients(expression, dtype, rng):
    ours, theirs, inputs = programs(expression, dtype)
    expected = leaves(theirs(*inputs))
    weights = [rng.standard_normal(np.shape(y)) * (1 + 0.5j) for y in expected]

    may_differ = "eig(" in expression or (dtype is complex and VARYING.search(expression))

    def score(results):
        return sum(np.sum(np.real(y * weight)) for y, weight in zip(leaves(results), weights, strict=True))

    def checked(inputs):
        for mine, right in zip(leaves(found := ours(*inputs)), expected, strict=True):
            assert type(mine) is NumpyTensor and mine.shape == np.shape(right)
            assert mine.dtype == np.asarray(right).dtype or may_differ
            np.testing.assert_allclose(mine.numpy(), right, rtol=1e-10, atol=1e-12)
        return score(found)

    gradients = ad.grad(checked)(inputs)
    # Real steps, which keep the diagonals real and n's negative eigenvalue on one side of the branch cut.
    steps = [rng.standard_normal(x.shape) for x in inputs]
    ahead, behind = (score(theirs(*(x + h * d for x, d in zip(inputs, steps, strict=True)))) for h in (1e-6, -1e-6))
    slope = sum(np.sum(g.real * d) for g, d in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("expression", CASES)
def test_second_order_forward_mode_and_vmap(expression, dtype):
    ours, theirs, inputs = programs(expression, dtype)
    assert ad.gradcheck(ours, inputs, order=2, forward=dtype is float)
    if "lstsq" not in expression:  # whose residuals have a shape that depends on the rank
        found = ad.vmap(ours)(*(np.stack([x * 1.1, x]) for x in inputs))
        for mine, right in zip(leaves(found), leaves(theirs(*inputs)), strict=True):
            np.testing.assert_allclose(mine[1], right, rtol=1e-10, atol=1e-12)


def test_every_function_has_a_case():
    ours = [name for module in (linalg, signal) for name, value in vars(module).items() if name[0] != "_"]
    assert not [
        name for name in ours if name in {*scipy.linalg.__all__, *signal.__all__} and f".{name}(" not in EXPRESSIONS
    ]


def test_without_tensors_it_is_scipy():
    assert linalg.hadamard is scipy.linalg.hadamard and signal.butter is scipy.signal.butter
    assert linalg.eig(np.eye(2), 2 * np.eye(2))[0].tolist() == [0.5, 0.5]
    assert signal.convolve([1, 2], [1, 1]).tolist() == signal.convolve(ad.tensor([1, 2]), [1, 1]).tolist() == [1, 3, 2]


def test_plain_tensors_keep_float32_and_take_batches(rng):
    a, b = ad.tensor(rng.uniform(-1, 1, (4, 3, 3)) + 4 * np.eye(3), dtype=ad.float32), ad.ones(3)
    with ad.autocast("cpu"):
        results = (
            linalg.solve(a, b),
            linalg.sqrtm(a),
            linalg.solve_banded((0, 2), a, b),
            linalg.solve_discrete_lyapunov(a, a),
        )
    assert [(type(y), y.dtype) for y in results] == [(ad.Tensor, ad.float32)] * 4
    np.testing.assert_allclose(results[0][2], scipy.linalg.solve(a[2].numpy(), b.numpy()), rtol=1e-5)
    np.testing.assert_allclose(results[1] @ results[1], a, atol=1e-4)


@pytest.mark.parametrize("structure", ["diagonal", "tridiagonal", "lower triangular", "upper triangular"])
def test_an_assumed_structure_says_which_elements_are_read(structure, rng):
    a, offsets = rng.uniform(1, 2, (4, 4)) + 4 * np.eye(4), np.subtract.outer(range(4), range(4))
    is_read = {"d": offsets == 0, "t": abs(offsets) < 2, "l": offsets >= 0, "u": offsets <= 0}[structure[0]]
    x = linalg.solve(ad.tensor(a), np.ones(4), assume_a=structure)
    np.testing.assert_allclose(x, np.linalg.solve(a * is_read, np.ones(4)))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolve_pairs_axes_and_sums_over_others(mode, rng):
    images, filters = rng.standard_normal((3, 2, 5)), rng.standard_normal((2, 2, 4))

    def layer(images, filters):
        return signal.convolve(images, filters, mode, axes=([2], [1]), dot_axes=([1], [0]))

    expected = [
        [sum(scipy.signal.convolve(image[c], filters[c, :, f], mode) for c in range(2)) for f in range(4)]
        for image in images
    ]
    np.testing.assert_allclose(layer(images, filters), expected)
    assert ad.gradcheck(layer, [images, filters])


def test_a_compiled_function_follows_an_outside_array():
    a = 4 * np.eye(2)
    f = ad.compile(lambda x: x * linalg.cholesky(a).std(), fullgraph=True)
    assert f(ad.ones(())) == f(ad.ones(())) == 1
    a *= 4
    assert f(ad.ones(())) == 2


def test_a_compiled_root_refuses_to_turn_complex():
    root = ad.compile(lambda a: linalg.sqrtm(a), fullgraph=True)
    assert root(4 * ad.eye(2)).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(np.linalg.LinAlgError, match="complex dtype"):
        root(-4 * ad.eye(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: linalg.cholesky(-a), np.linalg.LinAlgError, "positive definite"),
        (lambda a: linalg.solve(a, a, assume_a="nice"), ValueError, "no structure"),
        (lambda a: linalg.solve_triangular(a, a, trans=3), ValueError, "trans must be"),
        (lambda a: linalg.solve_banded((1, 0), a, a), ValueError, "do not fit"),
        (lambda a: linalg.solve_banded((1, 1), 0 * a, a), np.linalg.LinAlgError, "singular"),
        (lambda a: linalg.solve_sylvester(a, a, a[:2]), ValueError, "expected q of shape"),
        (lambda a: linalg.sqrtm(a * np.nan), np.linalg.LinAlgError, "NaN"),
        (lambda a: linalg.eigh(a, subset_by_index=(1, 3)), ValueError, "no range"),
        (lambda a: linalg.qr(a, pivoting=True), TypeError, "ad.scipy.linalg.qr would drop.*pivoting=True"),
        (linalg.schur, TypeError, "scipy.linalg.schur would drop.*ad.primitive"),
        (lambda a: signal.convolve(a, a[0]), ValueError, "same number of axes"),
        (lambda a: signal.convolve(a[:2], a[:, :2], "valid"), ValueError, "as long in every axis"),
        (lambda a: signal.convolve(a, a, "middle"), ValueError, "expected the mode"),
        (lambda a: signal.convolve(a, a, axes=([0], [0]), dot_axes=([0], [1])), ValueError, "do not pair up"),
    ],
)
def test_bad_input_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(ad.eye(3, requires_grad=True))
