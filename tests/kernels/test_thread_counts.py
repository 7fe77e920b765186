"""However many parts a plan has, and in whatever order they run, the results are right."""

import ctypes

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff import kernels
from autodiff.kernels import buffers, cores, tuning
from autodiff.kernels.cpu.conv import convolution
from autodiff.kernels.cpu.gemm import matmul
from autodiff.kernels.cpu.layers import attention
from autodiff.kernels.cpu.runtime import Buffer, plans
from autodiff.kernels.cpu.runtime.driver import HEADER, shared_driver
from autodiff.kernels.reference import attention as plain_attention
from autodiff.kernels.reference import convolution as plain_convolution
from autodiff.kernels.reference import matmul as plain_matmul
from autodiff.kernels.reference import normalization as plain_normalization
from autodiff.kernels.reference import recurrent as plain_recurrent
from autodiff.kernels.windows import Convolution

ENTRY = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_int64)
REAL_PARTS, REAL_SCRATCH = plans.Plan.parts, plans.Plan.scratch


@pytest.fixture
def dtype():
    return np.dtype(np.float32)


@pytest.fixture(params=[2, 5, 24, 64])
def compare(request, guarded, close, monkeypatch, rng):
    """compare(reference, name, *arrays, **options) runs a kernel twice, with its parts shuffled, and gives the result.

    Any work is divided among all threads, and launches are free, so small operands are shared as large ones would be.
    """

    @ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object)
    def shuffled(board, at, operands):
        while (header := (ctypes.c_int64 * HEADER).from_address(at))[0]:
            for part in rng.permutation(header[1]).tolist():
                ENTRY(header[0])(at + 8 * HEADER, operands, part, header[1])
            at += 8 * header[2]

    def run(reference, name, *arrays, **options):
        got, again = (getattr(kernels, name)(*arrays, **options) for _ in range(2))
        np.testing.assert_equal(got, again)
        want = getattr(reference, name)(*(x if x is None else x.astype(np.float64) for x in arrays), **options)
        for ours, theirs in zip(*(x if isinstance(x, tuple) else [x] for x in (got, want)), strict=True):
            if theirs is not None:
                close(ours, theirs)
        return got

    threads = request.param
    monkeypatch.setattr(shared_driver(), "serial", shuffled)
    monkeypatch.setattr(shared_driver(), "start_workers", lambda threads: None)
    monkeypatch.setattr(plans.Plan, "parts", lambda plan, work, per_part=0, most=threads: max(1, min(threads, most)))
    monkeypatch.setattr(tuning, "BARRIER_COST", 0)
    cores.set_num_threads(threads)
    return run


def square(size, kernel, stride, groups=1):
    return Convolution((size,) * 2, (kernel,) * 2, (stride,) * 2, ((kernel // 2,) * 2,) * 2, (1, 1), groups, True)


def test_products(compare, draw, rng):
    for _ in range(25):
        m, n, k = rng.choice([1, 5, 13, 64, 81, 200, 401], 3).tolist()
        stack_a, stack_b = [((), ()), ((3,), ()), ((2, 1), (3,))][rng.integers(3)]
        compare(plain_matmul, "matmul", draw(*stack_a, m, k), draw(*stack_b, k, n))


@pytest.mark.parametrize(("stack", "m", "n", "k"), [((), 20, 37, 4096), ((), 70, 9, 1031), ((2,), 33, 40, 777)])
def test_deep_products_with_small_results(compare, draw, stack, m, n, k):
    compare(plain_matmul, "matmul", draw(*stack, m, k), draw(k, n))


@pytest.mark.parametrize(("m", "n", "k"), [(1, 300, 200), (700, 70, 410), (900, 33, 20)])
def test_dense_layers(compare, draw, m, n, k):
    x, weight = draw(m, k), draw(n, k)
    compare(plain_matmul, "linear", x, weight, draw(n))
    compare(plain_matmul, "linear_backward", draw(m, n), x, weight, needs=(True,) * 3)


@pytest.mark.parametrize(
    ("geometry", "images", "channels", "filters"),
    [
        (square(7, 3, 1), 1, 150, 200),
        (square(7, 3, 1), 6, 70, 131),
        (square(26, 3, 1), 1, 33, 64),
        (square(30, 3, 1), 3, 17, 40),
        (square(13, 3, 2), 1, 70, 100),
        (square(21, 3, 2, groups=2), 3, 38, 70),
        (square(23, 7, 2), 1, 3, 64),
        (square(14, 1, 2), 2, 131, 81),
        (square(15, 3, 1, groups=90), 1, 90, 90),
    ],
)
def test_convolutions(compare, draw, geometry, images, channels, filters):
    x, g = draw(images, channels, *geometry.input_size), draw(images, filters, *geometry.output_size)
    weight = draw(filters, channels // geometry.groups, *geometry.kernel)
    compare(plain_convolution, "conv", x, weight, draw(filters), geometry=geometry)
    compare(plain_convolution, "conv_input_gradient", g, weight, None, geometry=geometry)
    compare(plain_convolution, "conv_weight_gradient", g, x, geometry=geometry)


@pytest.fixture
def sharing(monkeypatch):
    """Winograd's parts share all that they may."""
    monkeypatch.setattr(tuning, "WINOGRAD_SHARING_COSTS", (0, 0))
    monkeypatch.setattr(tuning, "WINOGRAD_READING_COST", 0)


@pytest.mark.usefixtures("sharing")
@pytest.mark.parametrize(("size", "images", "channels", "filters"), [(7, 12, 150, 85), (38, 2, 35, 147)])
def test_convolutions_that_share_their_transforms(compare, draw, size, images, channels, filters):
    test_convolutions(compare, draw, square(size, 3, 1), images, channels, filters)


@pytest.mark.usefixtures("compare", "sharing")
def test_a_nan_among_shared_inputs_spoils_only_the_sums_that_it_is_in(draw, close):
    x, g, weight, geometry = draw(2, 150, 9, 9), draw(2, 140, 9, 9), draw(140, 150, 3, 3), square(9, 3, 1)
    y = plain_convolution.conv(x.astype(np.float64), weight.astype(np.float64), None, geometry=geometry)
    dw = plain_convolution.conv_weight_gradient(g.astype(np.float64), x.astype(np.float64), geometry=geometry)
    x[1, 77, 8, 8] = np.nan
    for got, want, reached in (
        (kernels.conv(x, weight, None, geometry=geometry), y, np.s_[1, :, 7:, 7:]),
        (kernels.conv_weight_gradient(g, x, geometry=geometry), dw, np.s_[:, 77, 1:, 1:]),
    ):
        assert np.isnan(got[reached]).all()
        got[reached] = want[reached]
        close(got, want)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("stack", "queries", "keys"), [((), 300, 300), ((1, 3), 150, 97), ((2,), 1, 200)])
def test_attention_with_few_heads(compare, draw, rng, causal, stack, queries, keys):
    g, q, k, v = (draw(*stack, *shape) for shape in [(queries, 70), (queries, 20), (keys, 20), (keys, 70)])
    mask = draw(queries, keys)
    mask[rng.random(mask.shape) < 0.3] = -np.inf
    for given in None, mask:
        compare(plain_attention, "attention", q, k, v, given, scale=0.3, causal=causal)
        compare(plain_attention, "attention_backward", g, q, k, v, given, scale=0.3, causal=causal)


@pytest.mark.usefixtures("compare")
def test_a_hidden_nan_reaches_no_split_of_a_head(draw, close):
    (g, q, k, v), mask = (draw(200, 24) for _ in range(4)), np.zeros((1, 200), np.float32)
    mask[0, 50] = -np.inf
    wanted = plain_attention.attention_backward(*np.float64([g, q, k, v]), mask, scale=0.3, causal=True)
    k[50] = v[50] = np.nan
    for got, want in zip(kernels.attention_backward(g, q, k, v, mask, scale=0.3, causal=True), wanted, strict=True):
        close(got, want)


@pytest.mark.parametrize(("kind", "gates"), [("lstm", 4), ("gru", 3)])
@pytest.mark.parametrize("batch", [1, 14])
def test_recurrent_layers(compare, draw, close, kind, gates, batch):
    size, options = 140, {"kind": kind, "reverse": False}
    h0, gh, c0, gc = (draw(batch, size) if i < 2 or kind == "lstm" else None for i in range(4))
    inputs = draw(3, batch, 9), h0, c0, draw(gates * size, 9) / 3, draw(gates * size, size) / 12
    biases, incoming = (draw(gates * size), draw(gates * size)), (draw(3, batch, size), gh, gc)
    compare(plain_recurrent, "recurrent", *inputs, *biases, None, **options, keep=False)

    def gradients(library):
        y, _, _, *residuals = library.recurrent(*inputs, *biases, None, **options, keep=True)
        needs = tuple(x is not None for x in (*inputs, *biases))
        results = library.recurrent_backward(*incoming, *inputs, None, y, *residuals, **options, needs=needs)
        return [x for x in results if x is not None]

    for got, want in zip(gradients(kernels), gradients(plain_recurrent), strict=True):
        close(got, want)


@pytest.mark.parametrize("shape", [(1, 200, 7, 7), (3, 20, 19, 19)])
def test_batch_norm(compare, draw, shape):
    x, g, weight = draw(*shape, order=(0, 2, 3, 1)), draw(*shape), draw(shape[1])
    _, *moments = compare(plain_normalization, "norm", x, weight, draw(shape[1]), groups=None, eps=0.1)
    compare(plain_normalization, "norm_backward", g, x, weight, *moments, eps=0.1, needs=(True,) * 3)


def test_a_compiled_step_keeps_the_launches_that_prepare_shared_operands(monkeypatch, sharing, close):
    monkeypatch.setattr(plans.Plan, "parts", REAL_PARTS)
    monkeypatch.setattr(tuning, "BARRIER_COST", 0)
    ad.manual_seed(0)
    convolutions, dense = nn.Sequential(nn.Conv2d(48, 96, 3, 1, 1), nn.Conv2d(96, 32, 3, 2, 1)), nn.Linear(64, 32)
    parameters = [*convolutions.parameters(), *dense.parameters()]

    def gradients(x):
        rows = dense(convolutions(x).reshape(1, 1, -1, 64)) / 4
        return ad.autograd.grad(nn.functional.scaled_dot_product_attention(rows, rows, rows).square().sum(), parameters)

    images = [ad.randn(4, 48, 24, 24) for _ in range(4)]
    wanted = gradients(images[-1])
    cores.set_num_threads(24)
    *_, last = map(ad.compile(gradients, fullgraph=True), images)
    for got, want in zip(last, wanted, strict=True):
        close(got.numpy(), want.numpy())


def laid_out(*shape):
    order = buffers.channels_last(4) if len(shape) == 4 else None
    return Buffer(1, 0, shape, buffers.dense_strides(shape, order), np.dtype(np.float32))


LARGE_LAYERS = [
    (convolution.conv, [(16, 512, 7, 7), (512, 512, 3, 3), None], {"geometry": square(7, 3, 1)}),
    (convolution.conv, [(64, 64, 56, 56), (64, 64, 3, 3), None], {"geometry": square(56, 3, 1)}),
    (convolution.conv_weight_gradient, [(16, 512, 7, 7)] * 2, {"geometry": square(7, 3, 1)}),
    (convolution.conv_weight_gradient, [(64, 512, 14, 14), (64, 512, 28, 28)], {"geometry": square(28, 3, 2)}),
    (convolution.conv_weight_gradient, [(128, 256, 14, 14)] * 2, {"geometry": square(14, 3, 1)}),
    (matmul.matmul, [(4096, 4096)] * 2, {}),
    (matmul.matmul, [(64, 2048, 2048), (64, 2048, 512)], {}),
    (matmul.matmul, [(256, 1 << 16), (1 << 16, 256)], {}),
    (attention.attention_backward, [(65, 1024, 64)] * 4 + [None], {"scale": 1.0, "causal": True}),
]


@pytest.mark.parametrize(("planner", "shapes", "options"), LARGE_LAYERS)
def test_a_thread_needs_only_a_few_megabytes_of_scratch(monkeypatch, planner, shapes, options):
    monkeypatch.setattr(plans.Plan, "parts", REAL_PARTS)
    monkeypatch.setattr(plans.Plan, "scratch", REAL_SCRATCH)
    cores.set_num_threads(64)
    plan = plans.Plan(len(shapes))
    planner.__wrapped__(plan, *(shape and laid_out(*shape) for shape in shapes), **options)
    assert plan.most_parts > 48
    assert plan.scratch_bytes < 64 * (3 << 20)
