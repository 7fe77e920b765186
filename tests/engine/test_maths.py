"""Mathematical ops where the table does not reach: ties, zeros, infinities, NaN and bad arguments."""

import itertools
import math
from decimal import Decimal

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels import tuning

INF, NAN = math.inf, math.nan
AWKWARD = [-INF, -3.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.5, INF, NAN]


def gradient(f, values):
    x = ad.tensor(values, dtype=ad.float64, requires_grad=True)
    f(x).sum().backward()
    return x.grad.tolist()


def assert_like_pytorch(call, torch):
    ours, theirs = (result if isinstance(result, tuple) else [result] for result in (call(ad), call(torch)))
    for got, want in zip(ours, theirs, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-5, atol=1e-6)


def test_logsumexp_of_minus_infinity():
    rows = [[-INF, -INF, -INF], [-INF, 2, 2]]
    assert ad.tensor(rows).logsumexp(1).tolist() == pytest.approx([-INF, 2 + math.log(2)])
    assert gradient(lambda x: x.logsumexp(1), rows) == [[0, 0, 0], [0, 0.5, 0.5]]
    assert gradient(lambda x: x.logcumsumexp(1), rows) == [[0, 0, 0], pytest.approx([0, 1.5, 0.5])]


@pytest.mark.parametrize("p", [2, 1, 0.5, 3, INF])
def test_norm_of_a_zero_vector_has_gradient_zero(p):
    assert gradient(lambda x: x.norm(p), [0, 0]) == gradient(lambda x: x.norm(p) ** 2, [0, 0]) == [0, 0]


def test_other_cones_have_gradient_zero_at_their_tips():
    for f in (ad.std, lambda x: ad.hypot(*x), lambda x: ad.complex(*x).abs(), lambda x: ad.complex(*x).angle()):
        assert gradient(f, [0, 0]) == [0, 0]


def test_ties():
    assert gradient(ad.amax, [6, 1, 6]) == gradient(ad.max, [6, 1, 6]) == [0.5, 0, 0.5]
    assert gradient(ad.median, [6, 1, 6]) == [0.5, 0, 0.5]
    assert gradient(lambda x: x.max(0).values, [6, 1, 6]) == [1, 0, 0]
    assert gradient(lambda x: ad.maximum(x, x), [6]) == [1]


@pytest.mark.parametrize("f", [ad.prod, lambda x: x.cumprod(0), ad.sinc])
def test_third_derivatives_at_zeros(f):
    assert ad.gradcheck(f, [ad.tensor([0, 2, 0, 3, 0], dtype=ad.float64)], order=3)


@pytest.mark.parametrize("width", [1, tuning.NATIVE_ELEMENTS])
def test_float32_sums_accumulate_in_float64(width):
    columns = ad.tensor([2.0**24, 1, 1, 1, 1])[:, None].expand(5, width).clone()
    bias = ad.zeros(width, requires_grad=True)
    (columns + bias).backward(columns)
    for total in (columns.sum(0), columns.cumsum(0)[-1], bias.grad):
        assert (total == 16777220).all()


def test_variance_far_from_zero():
    assert ad.tensor([30000.0, 30001, 30002]).var(correction=0).item() == pytest.approx(2 / 3)


def test_log_ndtr_has_a_slope_in_both_tails():
    assert gradient(ad.special.log_ndtr, [-1e9, 50]) == pytest.approx([1e9, 0])


UNARY = """floor ceil trunc round frac rsqrt log2 asin acosh atanh erfc erfinv logit lgamma digamma angle isfinite isinf
signbit nan_to_num sinc"""
BINARY = """atan2 hypot logaddexp xlogy copysign fmax fmin remainder fmod floor_divide isclose logical_xor nextafter"""


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_awkward_values(name, torch):
    assert_like_pytorch(lambda lib: getattr(lib, name)(lib.tensor(AWKWARD)), torch)


@pytest.mark.parametrize("name", BINARY.split())
def test_functions_of_awkward_pairs(name, torch):
    pairs = list(itertools.product(AWKWARD, repeat=2))
    assert_like_pytorch(lambda lib: getattr(lib, name)(*lib.tensor(pairs).T), torch)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: x.sort(stable=True),
        lambda lib, x: x.sort(dim=0, descending=True, stable=True),
        lambda lib, x: (x.topk(4).values, x.topk(4, largest=False).values, x.kthvalue(7).values),
        lambda lib, x: (*x.max(0), *x.min(1), *x.cummax(1), *x.cummin(0)),
        lambda lib, x: (x.median(0).values, x.median(), x.nanmedian(0).values, x.nanmedian(), x[:0].sum()),
        lambda lib, x: (x.clamp(-9, 9).quantile(0.3, 0), x.clamp(-9, 9).nanquantile(0.3, 0), x.clamp(-9, 9).norm(0, 1)),
        lambda lib, x: (lib.searchsorted(x.nan_to_num().sort().values, x), lib.isin(x, x[0, :4])),
        lambda lib, x: (x.histc(4, -4, 2.5), x.nan_to_num(0, 0, 0).histc(3), x.unique()),
    ],
)
def test_order_with_ties_and_nan(call, dtype, rng, torch):
    values = rng.choice(AWKWARD, (6, 9)).astype(dtype)
    assert_like_pytorch(lambda lib: call(lib, lib.tensor(values)), torch)


def test_in_place_forms_and_aliases_match_pytorch(torch):
    def call(lib):
        x, n = lib.tensor([0.3, -1.7, 2.2]).double(), lib.tensor([7, -9, 12])
        x.lerp_(x * x, 0.2).addcmul_(x, x, value=0.1).clip_(-2, 2).arctan_().cumsum_(0).absolute_().polygamma_(1)
        x %= 0.7
        n //= 2
        n <<= 1
        return x, n.div_(3, rounding_mode="trunc").greater_(0)

    assert_like_pytorch(call, torch)


def test_keywords_of_elementwise_ops(torch):
    def call(lib):
        x, flags = lib.tensor([0.5, 2]), lib.zeros(2, dtype=lib.bool)
        lib.sigmoid(lib.sqrt(input=x), out=x)
        lib.pow(lib.maximum(x, other=1 - x), 3, out=x)
        return x, lib.gt(x, other=0.4, out=flags), flags

    assert_like_pytorch(call, torch)


def test_parts_of_complex_numbers_are_assigned_and_never_written_in_vain():
    z = ad.tensor([1 + 2j, 3j])
    z.real, z.imag = z.imag, 5
    assert z.tolist() == [2 + 5j, 3 + 5j]
    for part in (z.real, z.imag, ad.view_as_real(z)):
        with pytest.raises(RuntimeError, match="read-only"):
            part.mul_(2)
        with pytest.raises(RuntimeError, match="read-only"):
            part[0] = 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.long() // 0, ZeroDivisionError, "floor_divide"),
        (lambda x: x.long() % ad.tensor([1, 0, 1]), ZeroDivisionError, "remainder"),
        (lambda x: x.div(2, rounding_mode="up"), ValueError, "div.*'up'"),
        (lambda x: x[:0].max(), ValueError, "max.*no elements"),
        (lambda x: x.cfloat().max(), TypeError, "max.*no order"),
        (lambda x: x.cfloat() < 1, TypeError, "lt.*complex"),
        (lambda x: x.cfloat().clamp(0), TypeError, "clamp.*complex"),
        (lambda x: x.topk(4), ValueError, "topk.*got 4"),
        (lambda x: x.cumsum(1), IndexError, "cumsum: dim 1"),
        (lambda x: x.quantile(1.5), ValueError, "quantile.*1.5"),
        (lambda x: (-x).long().bincount(), ValueError, "bincount"),
        (lambda x: x.imag, TypeError, "imag.*float32"),
        (lambda x: ad.linspace(x.requires_grad_().sum(), 9, 3), TypeError, "linspace would drop the gradient"),
    ],
)
def test_bad_arguments_name_the_op(call, error, message):
    with pytest.raises(error, match=message):
        call(ad.ones(3))


def test_complex_leaves_get_pytorchs_gradients(torch):
    def call(lib):
        z = lib.tensor([[1 + 2j, -0.5j], [0.3, 2 - 1j]], requires_grad=True)
        ((z @ z.conj()).abs() + (z**2 / (z + 3)).imag).sum().backward()
        z.exp().backward(lib.full((2, 2), 1 - 2j))
        return z.grad

    assert_like_pytorch(call, torch)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sigmoid_of_few_values_is_accurate_in_both_tails(dtype):
    x = np.array([-np.inf, -500, -95, -20, -1e-6, 0, 3, 17, 39, 95, 500, np.inf, np.nan], dtype)
    expected = np.array([1 / (1 + Decimal(-float(value)).exp()) for value in x[:-1]], np.float64).astype(dtype)
    for found in ad.tensor(x).sigmoid().numpy(), np.array([ad.tensor(value).sigmoid().item() for value in x]):
        np.testing.assert_allclose(found, [*expected, np.nan], rtol=4 * np.finfo(dtype).eps)
