"""Functions that are made of other ops: their values, dtypes and gradients against PyTorch's, over their options."""

import types

import numpy as np
import pytest

import autodiff as ad

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

WITH_GRADIENTS = """
lib.stft(signal, 8, return_complex=True)
signal[0].stft(8, 3, 5, v, False, normalized=True, onesided=False, return_complex=True)
lib.stft(signal, 7, 2, 5, v, pad_mode="constant", return_complex=False)
lib.stft(signal, 9, 2, 5, v, center=False, return_complex=True, align_to_window=True)
lib.stft(lib.complex(signal, signal.flip(0)), 5, window=v)
lib.istft(spectra, 8, 2)
lib.istft(spectra[0], 9, 2, 5, v.abs() + 1, normalized=True, length=7)
lib.istft(spectra, 5, 2, window=v.abs() + 1, center=False, length=14)
lib.istft(spectra, 5, 2, window=v.abs() + 1)
spectra.istft(5, 3, return_complex=True)
lib.select_scatter(x, v[:4], 1, -2)
x.slice_scatter(x[:2] * 2, start=1, step=2)
lib.diagonal_scatter(x, v[:4], 1)
x.put(lib.tensor([[0, -1]]), v[:2])
x.T.clone().put_(lib.tensor([3, 3]), v[:2], accumulate=True)
lib.fill(x, 2)
lib.combinations(v, 3)
lib.combinations(v, with_replacement=True)
lib.gradient(x)
lib.gradient(x, spacing=0.1, dim=(1, 0), edge_order=2)
lib.gradient(x, spacing=[v.abs().cumsum(0)], dim=-1, edge_order=2)
lib.gradient(x, spacing=[2.0, 0.5])
[lib.segment_reduce(x, how, lengths=lib.tensor([1, 3])) for how in ("sum", "mean", "max", "min", "prod")]
lib.segment_reduce(x, "max", offsets=lib.tensor([[0, 2, 2, 5]] * 4), axis=1, initial=0.5)
lib.pdist(x), lib.pdist(x, 1)
x.sum_to_size(1, 5), x.sum_to_size((5,)), x.sum_to_size(4, 5)
lib.vander(v.detach()), lib.vander(v.detach(), 3, True), lib.linalg.vander(x, N=3), lib.linalg.vander(v)
lib.igamma(v.detach().abs(), x.abs()), x.detach().abs().igammac_(v.detach().abs())
lib.relu_(x.clone()), lib.clamp_(x.clone(), max=0), lib.zero_(x.clone()), x.clone().float_power_(2)
lib.t_copy(x), lib.split_copy(x, 3), x.narrow_copy(1, 1, 2), x.unsafe_chunk(2), reversed(x)
x.clone().swapaxes_(0, 1), x.to_dense(), x.resolve_neg(), x.hardshrink(), x.prelu(v)
lib.chain_matmul(x, x.T, x), lib.linalg.matmul(x, v)
lib.norm_except_dim(x, 2, 1), lib.norm_except_dim(x, 1, -1), lib.nuclear_norm(x), lib.frobenius_norm(x, [0])
lib._weight_norm(x, v[:4, None])
lib.qr(x), lib.lu(square), x.lu(get_infos=True)
lib.lu_solve(x, *lib.lu(square)), lib.lu_unpack(*lib.lu(x))
lib.triangular_solve(x, square, upper=False, transpose=True).solution
lib.linalg.cholesky_ex(square @ square.T, upper=True), lib.linalg.inv_ex(square), lib.linalg.solve_ex(square, x)
lib.linalg.lu_factor_ex(square)
lib.linalg.tensorinv(square.view(2, 2, 4)), lib.linalg.tensorsolve(square.view(2, 4, 2), v[:4], dims=(0, 2))
[lib.ormqr(square[:, :3], v[:3], square, left, flipped) for left in (True, False) for flipped in (True, False)]
lib.orgqr(spectra, spectra[:, 0, :3]), lib.ormqr(spectra, spectra[:, 0], spectra.mT, False, True)
lib._foreach_pow(2, [x, v]), lib._foreach_norm([x, v], 1), lib._foreach_maximum([x, v], 0.1)
lib._foreach_sqrt_([x.abs()]), lib._foreach_zero_([x.detach().clone()]), lib._foreach_max([x, v])
lib.conv1d(x[None], square[..., None], v[:4]), lib.max_pool1d(x, 2), lib.avg_pool1d(x, 2), lib.selu(x)
lib.layer_norm(x, (5,), v, v, 1e-3, False), lib.group_norm(x[None], 2), lib.rms_norm(x, (5,))
lib.batch_norm(x, v, v, None, None, True, 0.1, 1e-5, False)
lib.instance_norm(x.T[None], v, None, None, None, True, 0.1, 1e-5, False)
lib.dropout(x, 0.5, False), lib.dropout(x, 1.0, train=True), lib.feature_dropout(x, 1.0, True)
lib.embedding(x, lib.tensor([3, 1, 3])), lib.embedding(x, lib.tensor([3, 1]), 1)
lib.convolution(x[None], square[..., None], None, [2], [1], [1], True, [1], 1)
lib.conv_tbc(x[:, None], signal[:, :15].reshape(3, 5, 2), v[:2], 1), lib.constant_pad_nd(x, (1, -1), 2)
lib.grid_sampler(x[None, None], square.view(1, 2, 4, 2), 0, 1, False), lib.adaptive_max_pool1d(x, 2)
lib.binary_cross_entropy_with_logits(x, x.sigmoid(), None, v.detach().abs(), 2), lib.kl_div(x, x.abs(), 1)
lib.binary_cross_entropy_with_logits(x, x.sigmoid()), lib.kl_div(x, x.abs())
lib.lstm(x[None], (square[:1, :, None],) * 2, [x, square[:, :1]], False, 1, 0.0, False, False, False)
lib.gru(x[None], x[:2, None, :1], [x[:3], x[:3, :1], v[:3], v[2:]] * 2, True, 1, 0.0, True, True, True)
lib.lstm_cell(x, (square[:, :1], square[:, 1:2]), x, square[:, 2:3]), lib.gru_cell(x, x[:, :1], x[:3], x[:3, :1])
"""
WINDOWS = ["bartlett", "blackman", "cosine", "exponential", "gaussian", "hamming", "hann", "kaiser", "nuttall"]
POLYNOMIALS = [name for name in dir(ad.special) if "polynomial_" in name]
# PyTorch has no gradient for these, or for `as_strided_scatter` a wrong one.
VALUES = """
lib.as_strided_scatter(x, v[:4].view(2, 2), (2, 2), (1, 5), 3)
lib._foreach_add([x, v], [x, v], alpha=2), lib._foreach_mul([x, v], [2, 3]), lib._foreach_div([x, v], v[0])
lib._foreach_addcmul([x, v], [x, v], [x, v], lib.tensor([1.0, 2.0])), lib._foreach_lerp([x], [x * 2], [0.3])
lib._foreach_addcdiv_([x.clone()], [x], [x.exp()], value=-2), lib._foreach_copy_([v.clone()], [x[0]])
[getattr(lib.signal.windows, name)(n, sym=sym) for name in WINDOWS for n in (0, 1, 2, 7) for sym in (True, False)]
lib.signal.windows.exponential(6, center=1, tau=2, sym=False), lib.signal.windows.general_cosine(5, a=[1, 2, 3])
lib.hann_window(6), lib.hann_window(6, False, dtype=lib.float64), lib.hamming_window(5, True, 0.6, 0.3)
lib.blackman_window(5), lib.bartlett_window(4), lib.kaiser_window(6, True, 3.0)
[getattr(lib.special, name)(v, n) for name in POLYNOMIALS for n in (0, 1, 7, lib.tensor([[-1], [3]]))]
[getattr(lib.special, f"{name}{n}")(x.abs()) for name in BESSELS for n in (0, 1)]
lib.special.spherical_bessel_j0(lib.tensor([0, 2, lib.inf])), lib.special.zeta(v.abs() + 1, 2)
(x > 0).conj(), (x > 0).clamp_min(v > 0), x.float(memory_format=lib.preserve_format)
lib.special.entr(lib.tensor(-8)), lib.special.entr(lib.tensor(-8.0)), lib.gradient(v, spacing=None)
lib.nn.functional.max_pool2d((x * 9).long()[None], 3, 1, 1, return_indices=True)
lib.nn.functional.unfold(x[None] > 0, 2)
lib.frexp(lib.tensor([0, 1e-42, -3e38, 8]))
lib.histogram(x, 4), x.histogram(3, range=(-1, 1), weight=x.abs(), density=True), lib.histogram(v * 0, 2)
lib.histogram(x, bins=v.sort().values), lib.histogram(v[:0], 2)
lib.histogramdd(signal.view(-1, 2), [2, 3], density=True), lib.histogramdd(x[:, :2], 2, range=[-1, 1, 0, 2])
lib.histogramdd(signal.view(-1, 2), [v.sort().values] * 2, weight=signal[0])
[lib.segment_reduce(v, how, lengths=lib.tensor([2, 0, 3])) for how in ("sum", "mean", "max", "min", "prod")]
lib.segment_reduce(v, "mean", lengths=lib.tensor([2, 0, 3]), initial=4)
lib.nonzero_static(x > 1, size=7), (x > 0).nonzero_static(size=2, fill_value=9)
lib.unravel_index(lib.tensor([[7], [23]]), (2, 3, 4)), lib.combinations(v, 6), lib.combinations(v, 0)
lib.range(1, 4), lib.range(0, 1, 0.3), lib.range(3, 1, -1, dtype=lib.int64)
x.clone().apply_(lambda a: a * 2), x.clone().map_(v, max)
lib.linalg.cholesky_ex(lib.stack([square @ square.T, lib.diag(v[:4].abs() - v[2].abs())])).info
lib.linalg.solve_ex(lib.stack([square, square.tril(-1)]), v[:4]).info, lib.linalg.lu_factor_ex(square.triu(1))
lib.linalg.ldl_factor(square + square.T), lib.geqrf(spectra)
[lib.linalg.ldl_solve(*lib.linalg.ldl_factor(z, hermitian=h), z, hermitian=h) for z, h in systems(spectra[:, :4])]
lib.svd_lowrank(x, 4)[1], lib.pca_lowrank(x.T, 4)[1]
lib.lobpcg(signal.T @ signal + lib.eye(20), 2, tol=1e-12)[0]
[lib._grouped_mm(a.float(), b.float(), *offs) for a, b, *offs in groups_of(lib, signal.view(-1)[:32].repeat(6))]
"""
BESSELS = "bessel_j", "bessel_y", "modified_bessel_i", "modified_bessel_k", "scaled_modified_bessel_k"


def systems(z):
    return [(z + z.mT, False), (z + z.mH, True)]


def groups_of(lib, values):
    ends, rows, stack = lib.tensor([4, 4, 12], dtype=lib.int32), values[:48].view(12, 4), values[:48].view(3, 4, 4)
    return [(rows, stack, ends), (stack, rows.T, ends), (rows.T, rows, ends), (stack, stack)]


def flattened(result):
    return [x for item in result for x in flattened(item)] if isinstance(result, tuple | list) else [result]


def evaluate(lib, expression, tracked):
    """The results of an expression and, if `tracked`, the gradients of a mix of them."""
    rng = np.random.default_rng(0)
    shapes = {"x": (4, 5), "v": (5,), "square": (4, 4), "signal": (2, 20), "parts": (2, 5, 4, 2)}
    inputs = {name: lib.tensor(rng.standard_normal(shape), requires_grad=tracked) for name, shape in shapes.items()}
    scope = {**globals(), **inputs, "lib": lib, "spectra": lib.view_as_complex(inputs["parts"])}
    results = flattened(eval(expression, scope))
    if tracked:
        sum(((y + 1).abs() ** 2).sum() for y in results if y.requires_grad).backward()
        results += [lib.zeros_like(x) if x.grad is None else x.grad for x in inputs.values()]
    return [y.detach().resolve_conj().numpy() for y in results]


CALLS = [(line, text is WITH_GRADIENTS) for text in (WITH_GRADIENTS, VALUES) for line in text.strip().splitlines()]


@pytest.mark.parametrize(("expression", "tracked"), CALLS)
def test_matches_pytorch(expression, tracked, torch):
    for ours, theirs in zip(evaluate(ad, expression, tracked), evaluate(torch, expression, tracked), strict=True):
        tolerance = 1e-5 if theirs.dtype == np.float32 or "BESSELS" in expression else 1e-9
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, strict=True)


def test_grouped_products_have_the_gradients_of_separate_ones():
    a, b, ends = ad.randn(5, 3).double(), ad.randn(3, 3, 2).double(), ad.tensor([2, 2, 4])
    want = ad.cat([a[:2] @ b[0], a[2:4] @ b[2], ad.zeros(1, 2)])
    ad.testing.assert_close(ad.grouped_mm(a, b, ends), want)
    assert ad.gradcheck(lambda a, b: ad.grouped_mm(a, b, ends), [a, b])
    with pytest.raises(ValueError, match="offs must rise"):
        ad.grouped_mm(a, b, ad.tensor([2, 1, 4]))


def test_a_spectrogram_turns_back_into_its_signal():
    x, window = ad.randn(2, 3, 100), ad.hann_window(16)
    ad.testing.assert_close(ad.istft(ad.stft(x, 16, window=window), 16, window=window, length=100), x)
    with pytest.raises(ValueError, match="windows must overlap"):
        ad.istft(ad.stft(x, 16, 16, window=window), 16, 16, window=window)


def test_a_bad_matrix_spoils_only_its_own_result_and_gradient():
    a = ad.stack([ad.eye(2) * 4, -ad.eye(2), ad.eye(2) * ad.nan]).requires_grad_()
    factors, info = ad.linalg.cholesky_ex(a)
    factors[0].sum().backward()
    assert info.tolist() == [0, 1, 1] and factors[1:].isnan().all() and factors[0].tolist() == [[2, 0], [0, 2]]
    assert a.grad[0].ne(0).all() and a.grad[1:].eq(0).all()
    with pytest.raises(ad.linalg.LinAlgError):
        ad.linalg.cholesky_ex(a, check_errors=True)


def test_low_rank_factors_and_generalised_eigenvectors():
    a = ad.randn(2, 7, 3).double() @ ad.randn(2, 3, 9).double()
    u, s, v = ad.svd_lowrank(a, 4)
    ad.testing.assert_close(u * s[:, None] @ v.mT, a)
    square, weights = a @ a.mT, ad.diag(ad.arange(1.0, 8).double())
    values, vectors = ad.lobpcg(square, 2, weights)
    ad.testing.assert_close(square @ vectors, weights @ vectors * values[:, None])


def test_each_sample_takes_its_own_branch_and_number_of_steps():
    def halved(x):
        steps, rest = ad.while_loop(lambda n, x: x > 1, lambda n, x: (n + 1, x / 2), (ad.tensor(0), x))
        return steps, ad.cond(steps > 0, ad.square, ad.neg, (rest,))

    x = ad.tensor([0.5, 3.0, 8.0])
    assert [y.tolist() for y in ad.vmap(halved)(x)] == [[0, 2, 3], [-0.5, 0.5625, 1]]
    assert ad.vmap(ad.grad(lambda x: halved(x)[1]))(x).tolist() == [-1, 0.375, 0.25]
    assert [y.item() for y in halved(x[1])] == [2, 0.5625]


def test_assertions_raise_what_pytorchs_do():
    ad._check(True, lambda: 1 / 0)
    with pytest.raises(AssertionError, match="too wide"):
        ad._assert(ad.tensor(False), "too wide")
    with pytest.raises(RuntimeError, match="late"):
        ad._check(False, lambda: "late")
    with pytest.raises(ValueError, match="some"):
        ad._check_tensor_all_with(ValueError, ad.tensor([True, False]), lambda: "some")


def test_settings_read_back():
    try:
        ad.set_deterministic_debug_mode("warn")
        ad.set_float32_matmul_precision("medium")
        assert ad.are_deterministic_algorithms_enabled() and ad.is_deterministic_algorithms_warn_only_enabled()
        assert (ad.get_deterministic_debug_mode(), ad.get_float32_matmul_precision()) == (1, "medium")
    finally:
        ad.use_deterministic_algorithms(False)
        ad.set_float32_matmul_precision("highest")
    assert ad.inference_mode()(ad.is_inference_mode_enabled)() and not ad.is_inference_mode_enabled()
    assert [*map(ad.typename, (ad.ones(1), 1, types.SimpleNamespace))] == [
        "torch.FloatTensor",
        "int",
        "types.SimpleNamespace",
    ]


def test_sobol_points(torch):
    ours, theirs = (lib.quasirandom.SobolEngine(5) for lib in (ad, torch))
    for steps in (lambda e: e.draw_base2(2), lambda e: e.fast_forward(3).draw(9), lambda e: e.reset().draw(3)):
        np.testing.assert_array_equal(steps(ours).numpy(), steps(theirs).numpy(), strict=True)
    scrambled = ad.quasirandom.SobolEngine(2, scramble=True).draw(8)
    assert (ad.arange(8) == (scrambled * 8).long().sort(0).values.T).all() and scrambled[0].all()


def test_binomial_draws_have_the_right_moments():
    draws = ad.binomial(ad.full((4000, 1), 10.0), ad.tensor([0, 0.3, 1]))
    assert draws.dtype == ad.float32 and draws.mean(0).tolist() == pytest.approx([0, 3, 10], abs=0.1)
    assert draws.var(0).tolist() == pytest.approx([0, 2.1, 0], abs=0.2)
