"""Each expression runs on arrays and on tensors: the same values and dtypes, and the slopes of finite differences."""

import copy
import re

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import autodiff as ad
from autodiff.numpy import calls, ufuncs
from autodiff.numpy.forms import values_of
from autodiff.ops.tensors.numpy_tensor import NumpyTensor

SHAPES = {"s": (), "u": (3,), "v": (5,), "m": (3, 4), "q": (3, 3), "t": (2, 3, 4)}
CONSTANTS = {"np": np, "la": np.linalg, "sp": scipy.special, "sliding_window_view": sliding_window_view}
CONSTANTS |= {"anp": ad.numpy, "copy": copy}
CONSTANTS |= {"holes": np.where(np.eye(3, 4), np.nan, 0), "knots": np.array([0.2, 0.35, 0.5, 0.55, 0.7])}

EXPRESSIONS = """
np.add.reduce(m); np.multiply.reduce(m, 1, keepdims=True); np.maximum.reduce(t, (0, 2)); np.logaddexp.reduce(v)
np.add.accumulate(m, 1); np.maximum.accumulate(v); np.minimum.accumulate(m); np.logaddexp.accumulate(v)
np.multiply.accumulate(v); np.subtract.outer(v, m); np.logical_or.reduce(m > 0.5); np.add(m, 1, dtype=complex)
np.divide(1, v, out=np.zeros_like(v), where=v > 0.5); np.exp(v, out=np.ones_like(v)); np.add(u, [s, 2 * s, 0.1])
np.arccosh(v + 1); np.matmul(q, m); np.vecdot(m, m); np.ldexp(v, 2); np.cbrt(-v); sp.gamma(v * 7 - 4)
np.ones(5) - v; np.float64(2) ** v; np.arange(5) / v; np.ones((2, 3)) @ m; np.ones(5) > v; np.float64(0.5) < v
np.sum(t); np.sum(t, (0, 2), keepdims=True); np.sum(m, ()); np.sum(s); np.sum(m > 0.5, 0); np.prod(m, 1)
np.mean(t, axis=(-1, 0)); np.mean(m > 0.5); np.std(m); np.var(t, (0, 1), ddof=1); np.std(m, 1, keepdims=True)
np.max(t, 1); np.min(m); np.amax(m, keepdims=True); np.amin(m, -1); np.ptp(m, 0); np.argmax(m); np.argmin(t, 1)
np.all(m > 0.3, 1); np.any(m > 0.9); np.count_nonzero(m > 0.5, 0); np.cumsum(m); np.cumprod(m, 1)
np.median(m); np.median(t, 1, keepdims=True); np.percentile(m, 30); np.quantile(t, [0.1, 0.8], (0, 2), keepdims=True)
np.quantile(v, s); np.quantile(m, 0.4, 1, method="lower"); np.average(m); np.average(m, 0, u, True)
np.average(t, (2, 1), m.T); np.nansum(m + holes, 0); np.nanmean(m + holes); np.nanmax(m + holes, 1)
np.nanmin(m + holes); np.nanstd(m + holes, 1); np.nanvar(m + holes, ddof=1); np.nanmedian(m + holes, 0)
np.nanprod(m + holes); np.nancumsum(m + holes, 1); np.nanquantile(m + holes, 0.3); np.nanpercentile(m + holes, 60, 1)
np.sort(m, 0); np.sort(m, None); np.argsort(m); np.searchsorted(knots, v); np.bincount([0, 2, 2, 1, 0], v)
np.cov(m); np.cov(v, v**2, bias=True); np.cov(m, rowvar=False); np.cov(v); np.corrcoef(m); np.cov(q, aweights=u)
np.reshape(m, (2, -1)); np.reshape(t, (4, 6), order="F"); np.ravel(m, "F"); np.transpose(t); np.transpose(t, (1, -1, 0))
np.swapaxes(t, 0, 2); np.moveaxis(t, 0, -1); np.matrix_transpose(t); np.expand_dims(m, (0, -1)); np.squeeze(m[None])
np.atleast_1d(s); np.atleast_2d(v, s); np.atleast_3d(m); np.broadcast_to(u, (2, 3)); np.broadcast_arrays(u, q, 1.5)
np.flip(t); np.flip(t, 1); np.fliplr(m); np.flipud(m); np.roll(m, 2); np.roll(t, 1, (0, 2)); np.rot90(m, 3)
np.tile(u, 2); np.tile(m, (2, 1, 2)); np.repeat(m, 2); np.repeat(m, [1, 0, 2], axis=0); np.delete(m, [1], 1)
np.insert(v, 2, s); np.insert(m, 1, u, axis=1); np.append(m, s); np.append(m, m, 0); np.block([[q, m], [u, u, s]])
np.concatenate([[0.1], v, [s]]); np.concatenate([m, q], 1); np.stack([u, u**2], -1); np.hstack([s, v, 1])
np.vstack([u, q]); np.dstack([m, m]); np.column_stack([u, m]); np.split(m, 2, 1); np.split(v, [1, 3])
np.array_split(v, 3); np.hsplit(m, 2); np.vsplit(m, [1]); np.dsplit(t, 2); np.take(m, [[0, -1]]); np.take(t, 1, 2)
np.take(v, [7, -9], mode="wrap"); np.take(v, [7, -9], mode="clip"); np.take_along_axis(m, np.argsort(m, 0), 0)
np.pad(m, 1); np.pad(m, ((1, 0), (2, 1)), constant_values=(s, 2)); np.pad(u, 7, "reflect"); np.pad(m, (1, 2), "edge")
np.pad(m, 2, "symmetric"); np.pad(u, (4, 0), "wrap"); sliding_window_view(v, 2); sliding_window_view(m, (2, 3))
np.meshgrid(u, v); np.meshgrid(u, v, [1, 2], indexing="ij", sparse=True); np.apply_along_axis(np.diag, 1, t)
np.apply_along_axis(lambda row: row.std(), 0, m); np.diag(u, 1); np.diag(m); np.diagflat(q); np.diagonal(t, 1)
np.tril(m, 1); np.triu(u); np.shape(m); np.ndim(m); np.size(m, 1); np.iscomplexobj(m); np.isrealobj(m)
np.where(m > 0.5, m, 0.1); np.where(m > 0.5, 0.1, 0.2); np.where(m > 0.5); np.where([1, 0, 2], u, s)
np.select([v < 0.3, v < 0.6], [v, v**2], 0.1); np.clip(m, 0.3, s); np.clip(m, None, 0.5); np.clip(v, min=0.5)
np.nan_to_num(m + holes, nan=2); np.isclose(v, v[0]); np.linspace(s, 2, 5); np.linspace(0, u, 4, False, True)
np.logspace(s, 2, 4); np.zeros_like(m); np.ones_like(m, int); np.full_like(m, s); np.empty_like(m, shape=0)
np.zeros(2, like=u); np.ones(2, like=u); np.eye(2, like=u); np.identity(2, like=u); np.arange(3.0, like=u)
np.empty(0, like=u); np.full(3, s, like=u); np.array([[s, 1], [2, s]], like=u); np.asarray(m, like=m); np.copy(m)
np.astype(m, complex); np.round(m, 1); np.around(m); np.real(m * (1 + 2j)); np.imag(m * 2j); np.imag(m); np.i0(v)
np.angle(v + 1j, deg=True); np.sinc(v); np.isposinf(v); np.isneginf(v); np.nonzero(v > 0.5); np.allclose(v, v)
np.diff(m, 2); np.diff(m, axis=0, prepend=0, append=s); np.trapezoid(m, dx=s); np.trapezoid(m, u, axis=0)
np.trapezoid(m, m**2, axis=0); np.gradient(m); np.gradient(v, s); np.gradient(v, np.cumsum(v), edge_order=2)
np.gradient(t, 0.5, axis=1, edge_order=2); np.gradient(v[:2]); np.interp(m, knots, v); np.interp(s, [0, 1], [2, 5])
np.interp(knots, np.sort(u), u**2, left=s, right=3); np.interp(v, [0.5], [s]); np.polyval(u, m); np.polyval([1, 2], s)
np.convolve(v, u); np.convolve(u[:2], v, "same"); np.convolve(v, u, "valid"); np.convolve(v, v[:4], "same")
np.convolve(t.ravel(), np.tile(v, 7), "same"); np.convolve(np.tile(m.ravel(), 3), t.ravel(), "valid")
np.correlate(v, u * 1j); np.correlate(u[:2], v * 1j, "same"); np.correlate(u, v, "full"); np.vander(u, 4)
np.correlate(v[:4], v[1:], "same"); np.dot(u, u); np.dot(s, m); np.dot(q, t); np.dot(t, m.T); np.dot([1, 2, 3], m)
np.inner(m, t); np.vdot(m * 1j, m); np.outer(m, u); np.kron(u, m); np.tensordot(t, m); np.tensordot(q, t, (0, 1))
np.einsum("ij,kjl->ikl", q, t, optimize=True); np.einsum("ii", q); np.einsum(m, [0, 1], u, [0]); np.trace(t, 1)
np.cross(u, q); np.cross(m, m**2, axis=0); la.cross(u, u**2); la.outer(u, v); la.matmul(q, m); la.tensordot(t, m)
la.solve(q, u); la.solve(q, m); la.solve(np.stack([q, q.T, q @ q]), q**2); la.inv(q); la.pinv(m); la.det(q)
la.slogdet(q); la.cholesky(q + 3 * np.eye(3)); la.cholesky(q + 3 * np.eye(3), upper=True); la.eigvalsh(q, "U")
abs(la.eigh(q).eigenvectors); np.sort(la.eigvals(q + q.T).real); abs(la.eig(q).eigenvalues).max(); abs(la.qr(m).Q)
abs(la.qr(m.T, "r")); la.svd(m, compute_uv=False); abs(la.svd(m, False).Vh); la.svdvals(m); la.cond(q)
la.lstsq(m.T, v[:4]); la.lstsq(m, q); la.norm(t); la.norm(m, 2); la.norm(t, 1, 1, True); la.norm(v, np.inf)
la.matrix_norm(t); la.vector_norm(t, axis=(0, 1), ord=3); la.matrix_power(q, -2); la.multi_dot([u, q, m])
la.trace(t); la.diagonal(t, offset=1); la.matrix_rank(m); np.fft.fft(m, 6, 0); np.fft.ifft(v, norm="ortho")
np.fft.rfft(v); np.fft.irfft(v); np.fft.hfft(v); np.fft.ihfft(v); np.fft.fft2(t); np.fft.ifft2(m); np.fft.rfft2(m)
np.fft.irfft2(m); np.fft.fftn(t); np.fft.ifftn(t, (2, 2), (0, 2)); np.fft.rfftn(t); np.fft.irfftn(t)
np.fft.fftshift(m); np.fft.ifftshift(m, 0); np.fft.fft(v > 0.5)
m.std(); (2 * m).var(0); np.exp(m)[1].std(); m.max(axis=0); m.min(1); m.size; m.T.size; t.T; t.mT; t.transpose()
t.transpose(1, 0, 2); m.transpose((0, 1)); m.astype(complex).real.std(); m.copy(); q.dot(u); m.repeat(2, 0)
m.cumsum(); m.cumprod(0); m.ravel(); m.flatten("F"); m.reshape(2, 6); m.reshape((-1,)); m.argsort(); m.clip(0.4)
m.take([1], 1); m.trace(); m.diagonal(); (m > 0.5).nonzero(); m.round(1); m.squeeze(); t.swapaxes(0, 1); m.conj().std()
t[0, :, [1, 2]]; t[[0, 1], :, 1]; t[1, [0, 2]]; t[:, 1, [0, 3]]; t[0, ..., m[0] > 0.5]; [row.std() for row in m]
(v > 0.5) * 0.1; (v > 0.5).sum() / 3; v.argmax() * 0.1; np.sqrt(v.argsort()); v * [0.1, 0.2, 0.3, 0.4, 0.7]
+v; np.tile(v, 1); la.matrix_power(q, 1); np.round(v.argsort()); np.max(s); np.pad(v, 0); np.cumsum(s)
np.arange(5) / (v.argsort() + 1); (v > 0.5).std(); -v // 0.3; v % 0.3; sum(v); max(v)
np.max(m * (1 - 2j), 0); np.min(0.5 + 1j * v); np.amax(s * 1j); anp.full_like(knots, s)
anp.pad(knots, 1, constant_values=(s, 2)); anp.pad([s, 1], 1)
np.rollaxis(t, 2); np.rollaxis(t, 0, -1); np.resize(u, (2, 4)); np.unstack(m, axis=1); np.partition(v, 2)[2]
np.cumulative_sum(m, axis=1, include_initial=True); np.cumulative_prod(v, include_initial=True); np.can_cast(m, complex)
np.real_if_close(v + 0j); np.real_if_close(v + 1j); np.cross(q, q**2, axisa=0, axisc=0); np.vecdot(m, u, axis=0)
la.vecdot(q * 1j, q, axis=0); la.matrix_transpose(t); la.tensorinv(q, 1); la.tensorsolve(q, u)
np.astype(m, int, copy=False); np.reshape(m, -1, copy=True); np.vstack([u, q], dtype=None, casting="same_kind")
np.zeros_like(m, device=m.device); anp.array([[s, 1], [2, s]]); anp.array(u, complex, ndmin=2); anp.asarray([u, u**2])
anp.asanyarray(m); anp.full(2, s); anp.ascontiguousarray(s); anp.sum([s, s * s]); anp.std([u, u**2], 0)
anp.dot([s, 1, 2], q); anp.append([[s, 1]], u); anp.linalg.det([[s, 1], [2, s]]); anp.linalg.norm((s, 2))
anp.fft.fft([s, 1]); anp.concatenate([[s], [1, s]]); anp.r_[u, 1.5, s, 1:4, [s, 2], 0:1:3j]; anp.r_["0,2", u, u**2]
anp.r_["-1", q, m]; anp.c_[u, q, [1, 2, 3]]; anp.c_[s, 1]; anp.r_[u.astype(complex), 1]; anp.asarray(m).std()
np.asarray(3 * m, int); np.ones(2)[:1][u[:1] > 5]; np.eye(3)[u.argsort()[:1]]; m.T.flat[5]; m.flat[::5]
t.flat[[[1, -2]]]; list(q.T.flat); s.flat[0]; len(m.flat); m.flat.copy().std(); copy.deepcopy(m).std()
"""
CASES = [case for line in EXPRESSIONS.strip().splitlines() for case in line.split("; ")]
_INTEGER = ("bitwise", "gcd", "lcm", "invert", "_shift")
for _prefix, _ufunc in [("np", f) for f in ufuncs.UFUNCS] + [
    ("sp", getattr(scipy.special, name)) for name in ("erf", "expit", "gamma", "gammainc", "betaln", "jn", "xlogy")
]:
    _name = _ufunc.__name__
    _inputs = ["q.argsort()", "u.argsort()"] if any(word in _name for word in _INTEGER) else ["q", "u"]
    _inputs[0] = "u.argsort() + 1" if _name == "jv" else _inputs[0]
    if _name not in ("arccosh", "ldexp", "nextafter"):
        CASES.append(f"{_prefix}.{_name}({', '.join(_inputs[: _ufunc.nin])})")


def parts(result):
    return [part for item in result for part in parts(item)] if isinstance(result, tuple | list) else [result]


def program(expression):
    """The expression as a function of the variables that it names, and values for those."""
    names = [name for name in SHAPES if re.search(rf"(?<![\w.\"]){name}\b", expression)]
    rng = np.random.default_rng(0)
    return eval(f"lambda {', '.join(names)}: {expression}", CONSTANTS), [
        np.array(rng.uniform(0.1, 0.9, SHAPES[name]))[()] for name in names
    ]


def score(result):
    """One real number that depends on every element of a result."""
    weighted = [part * np.cos(1 + np.arange(np.size(part))).reshape(np.shape(part)) for part in parts(result)]
    return sum(np.sum(np.real(part * (1 + 0.5j))) for part in weighted)


@pytest.mark.parametrize("expression", CASES)
def test_value_and_gradient_match_numpy(expression, rng):
    f, inputs = program(expression)
    expected = parts(f(*inputs))

    def checked(inputs):
        found = parts(f(*inputs))
        for mine, theirs in zip(found, expected, strict=True):
            assert type(mine) is not ad.Tensor
            mine = mine.numpy() if isinstance(mine, NumpyTensor) else mine
            assert np.shape(mine) == np.shape(theirs)
            assert np.asarray(mine).dtype == np.asarray(theirs).dtype or np.asarray(theirs).dtype == np.int32
            np.testing.assert_allclose(mine, theirs, rtol=1e-10, atol=1e-12)
        return score(found) + 0 * np.sum(inputs[0])

    gradients = ad.grad(checked)(inputs)
    direction = [rng.standard_normal(np.shape(x)) for x in inputs]
    ahead, behind = (score(f(*(x + h * d for x, d in zip(inputs, direction, strict=True)))) for h in (1e-7, -1e-7))
    slope = pytest.approx((ahead - behind) / 2e-7, rel=1e-5, abs=1e-6)
    assert sum(np.sum(g * d) for g, d in zip(gradients, direction, strict=True)) == slope
    assert ad.jvp(checked, (inputs,), (direction,))[1] == slope


# The shapes of these results, or the way to them, depend on the values.
NOT_BATCHED = re.compile(
    r"\.nonzero|where\(m > 0.5\)|allclose|matrix_rank|lstsq|\.\.\., m|^max|if_close|\* m, int|\[u[.\[]"
)


@pytest.mark.parametrize("expression", [case for case in CASES if not NOT_BATCHED.search(case)])
def test_vmap_matches_a_loop(expression):
    f, inputs = program(expression)
    found = ad.vmap(lambda *xs: score(f(*xs)) + 0 * np.sum(xs[0]))(*(np.stack([x, 1 - x]) for x in inputs))
    np.testing.assert_allclose(found, [score(f(*inputs)), score(f(*(1 - x for x in inputs)))], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("expression", CASES)
def test_a_result_aliases_an_input_only_where_numpy_s_does(expression):
    f, inputs = program(expression)

    def aliasing(results, arrays):
        return [any(np.shares_memory(y, x) for x in arrays if x.ndim) for y in results]

    def check(inputs):
        found = aliasing(values_of(parts(f(*inputs))), values_of(inputs))
        assert all(theirs or not mine for mine, theirs in zip(found, expected, strict=True))
        return np.sum(inputs[0])

    expected = aliasing(parts(f(*inputs)), inputs)
    ad.grad(check)(inputs)


def test_every_function_has_a_case():
    tested_elsewhere = {"copyto", "fill_diagonal", "result_type"}
    names = {function.__name__ for function in calls.FUNCTIONS} - tested_elsewhere
    assert not {name for name in names if f"{name}(" not in EXPRESSIONS}
