"""Products of 16-bit floats, against float64 on the same rounded operands: a result may be rounded only once."""

import numpy as np
import pytest

from autodiff import kernels
from autodiff.dtypes import bfloat16, float16, float32, float_info
from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.reference import attention, matmul, recurrent
from autodiff.ops.neural.epilogues import kernel_activation
from tests.kernels.test_recurrent import both_ways, layer

SIZES = [0, 1, 2, 3, 7, 8, 13, 16, 31, 34, 64, 80, 127, 200]


# float16 takes the way that bfloat16 does on other CPUs, which `test_targets.py` covers.
@pytest.fixture(params=[bfloat16, pytest.param(float16, marks=pytest.mark.large)], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def draw_wide(guarded, rng):
    return lambda *shape: guarded(rng.standard_normal(shape).astype(float32), rng.permutation(len(shape)))


def exact(*arrays):
    return [x if x is None else x.astype(np.float64) for x in arrays]


def check(got, want, dtype):
    """Within half a unit in the last place, beside the error of sums in float32."""
    assert got.shape == want.shape and got.dtype == dtype
    rtol, atol = float(float_info(dtype).eps) / 2, 1e-5 * np.abs(want).max(initial=0.01)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=rtol, atol=atol)


def test_random_shapes_and_layouts(draw, dtype, rng):
    for _ in range(150):
        m, n, k = rng.choice(SIZES, 3).tolist()
        stack_a, stack_b = [((), ()), ((2,), ()), ((3, 1), (2,))][rng.integers(3)]
        a, b = draw(*stack_a, m, k), draw(*stack_b, k, n)
        check(kernels.matmul(a, b), np.matmul(*exact(a, b)), dtype)
        check(kernels.unrounded_matmul(a, b), np.matmul(*exact(a, b)), float32)


@pytest.mark.parametrize(("m", "n", "k"), [(101, 403, 1701), (3, 900, 100), (9, 20, 4099), (400, 64, 700)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_sums_over_several_blocks_stay_unrounded(draw, dtype, m, n, k, order):
    a, b = draw(m, k, order=order), draw(k, n, order=order)
    check(kernels.matmul(a, b), np.matmul(*exact(a, b)), dtype)


@pytest.mark.parametrize("rows", [2, 40])
def test_an_odd_depth_meets_nothing_beyond_it(draw, dtype, rows):
    a, b = draw(rows, 100, order=(0, 1)), draw(100, 70)
    a[:, 99:], b[99:] = np.nan, np.nan
    for right in (b[:99], b.T.copy().T[:99], b.copy()[:99]):
        check(kernels.matmul(a[:, :99], right), np.matmul(*exact(a[:, :99], right)), dtype)


def test_reversed_sliced_and_broadcast_operands(draw, dtype):
    for a in (draw(40, 60)[::-2, ::3], draw(21, 41, order=(0, 1))[::-1, 1:21], draw(20, 60).T[::60, ::-1]):
        for b in (np.broadcast_to(draw(20, 1), (20, 37)), draw(20, 9)[:, 4:5], draw(40, 50)[::2, ::-1]):
            check(kernels.matmul(a, b), np.matmul(*exact(a, b)), dtype)


@pytest.mark.parametrize("wide", [False, True], ids=["16-bit parameters", "float32 parameters"])
def test_linear_and_its_gradients(draw, draw_wide, dtype, rng, wide):
    for _ in range(60):
        m, n, k = rng.choice(SIZES, 3).tolist()
        x, g, (weight, bias) = draw(m, k), draw(m, n), ((draw_wide if wide else draw)(*s) for s in ((n, k), (n,)))
        rounded = weight.astype(dtype)
        check(kernels.linear(x, weight, bias), matmul.linear(*exact(x, rounded, bias)), dtype)
        wanted = matmul.linear_backward(*exact(g, x, rounded), needs=(True,) * 3)
        found = kernels.linear_backward(g, x, weight, needs=(True,) * 3)
        for got, want, operand in zip(found, wanted, (x, weight, bias), strict=True):
            check(got, want, operand.dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 90), (70, 3, 90), (200, 450, 64), (30, 70, 1700), (9, 20, 0)])
def test_an_epilogue_rounds_once(draw, dtype, m, n, k):
    x, weight, skip = (draw(*shape, order=(0, 1)) for shape in ((m, k), (n, k), (m, n)))
    for bias in (draw(n), None):
        got = kernels.fused_linear(x, weight, bias, skip, activation=kernel_activation("relu"))
        check(got, np.maximum(matmul.linear(*exact(x, weight, bias)) + exact(skip)[0], 0), dtype)


@pytest.mark.parametrize(("m", "k"), [(50, 66), (26, 1802)])
def test_a_packed_weight_gives_the_same_bits(draw, draw_wide, dtype, m, k):
    x = draw(m, k)
    for weight in (draw(192, k), draw_wide(192, k)):
        panels = kernels.in_panels(weight, precision=dtype)
        assert kernels.linear(x, panels, None).tobytes() == kernels.linear(x, weight, None).tobytes()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("stack", "queries", "keys", "features", "outputs"),
    [((2, 3), 1, 71, 64, 20), ((2, 3), 17, 9, 6, 8), ((4,), 70, 131, 16, 66), ((), 135, 67, 34, 4), ((3,), 9, 9, 5, 7)],
)
def test_attention_and_its_gradients(
    draw, dtype, rng, monkeypatch, causal, masked, stack, queries, keys, features, outputs
):
    """Weights and their gradients are rounded on their way into a product, so errors follow the largest result."""
    monkeypatch.setattr(tuning, "FETCHED_HEADS_BYTES", 1000)
    shapes = (queries, outputs), (queries, features), (keys, features), (keys, outputs)
    g, q, k, v = (draw(*stack, *shape) for shape in shapes)
    mask, options = draw(queries, keys) if masked else None, {"scale": -0.3, "causal": causal}
    if masked:
        mask[rng.random(mask.shape) < 0.3], mask[:, 3] = -np.inf, -np.inf
    operands = exact(q, k, v, mask)
    wanted = attention.attention(*operands, **options), *attention.attention_backward(*exact(g), *operands, **options)
    for poisoned in range(1 + masked):
        if poisoned:
            k[..., 3, :] = v[..., 3, :] = np.nan
        found = kernels.attention(q, k, v, mask, **options), *kernels.attention_backward(g, q, k, v, mask, **options)
        for got, want in zip(found, wanted, strict=True):
            assert got.dtype == dtype
            np.testing.assert_allclose(
                *exact(got), want, rtol=0, atol=float(float_info(dtype).eps) * np.abs(want).max()
            )


@pytest.mark.parametrize(
    ("kind", "leading", "size", "wide"),
    [("lstm", (5, 6), 201, False), ("lstm", (4, 2), 131, False), ("lstm", (7,), 70, False), ("gru", (9, 7), 33, True)],
)
def test_recurrent_layers(draw, draw_wide, dtype, rng, monkeypatch, kind, leading, size, wide):
    """Each step rounds the state on its way into the product, so errors follow the largest result."""
    monkeypatch.setattr(blocking, "WEIGHT_BYTES_PER_SAMPLE", 30_000)
    inputs, incoming = layer(draw_wide, kind, leading, 9, size)
    inputs = [x if x is None or (wide and i > 2) else x.astype(dtype) for i, x in enumerate(inputs)]
    incoming = [x if x is None else x.astype(dtype) for x in incoming]
    options = rng.integers(1, leading[0] + 1, leading[1]) if len(leading) == 2 else None, kind, wide
    wanted = both_ways(recurrent, exact(*inputs), exact(*incoming), *options)
    found = both_ways(kernels, inputs, incoming, *options)
    for got, want, model in zip(found, wanted, [*incoming, *inputs], strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert got.dtype == model.dtype
            bound = 2 * float(float_info(dtype).eps) * np.abs(want).max()
            np.testing.assert_allclose(*exact(got), want, rtol=0, atol=bound)
