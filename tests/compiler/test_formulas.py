"""Elementwise ops join the product, normalisation or sum beside them, unless something else needs their values."""

import pytest

import autodiff as ad
import nn.functional as F
from tests.compiler.replays import assert_close, whole


def check(function, *shapes):
    """The names of the ops that a function compiles to, once it has agreed with itself on new values."""
    compiled = whole(function)
    for seed in range(2):
        ad.manual_seed(seed)
        inputs = [ad.randn(shape) / 2 for shape in shapes]
        assert_close(compiled(*[x.clone() for x in inputs]), function(*inputs), 2e-5)
    calls = (line.partition(" = ")[2] for line in compiled.explain(ops=True).splitlines())
    return [call.partition("(")[0] for call in calls if "(" in call and not call.startswith(("result", "cast"))]


def gelu(y):
    return 0.5 * y * (1 + ad.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))


LAYER = (64, 8), (64, 8), (64, 64)


@pytest.mark.parametrize("activation", [gelu, lambda y: ad.where(y > 0, y, -1.5).relu() * 2, F.leaky_relu])
def test_a_product_applies_any_function_of_its_result(activation):
    assert check(lambda x, w, skip: activation(F.linear(x, w) + skip), *LAYER) == ["fused_linear"]


@pytest.mark.large
def test_a_convolution_and_a_norm_do_too():
    def normed(x, moments):
        return gelu(F.batch_norm(x, moments, ad.ones(16)))

    assert check(lambda x, w, m: normed(F.conv2d(x, w), m), (2, 3, 18, 18), (16, 3, 3, 3), (16,)) == ["fused_conv"]
    assert check(normed, (2, 16, 16, 16), (16,)) == ["fused_norm"]


def written_between(x, w, other):
    twice = (y := F.linear(x, w)) * 2
    y[0] += 1
    return twice * y


APART = {
    "result used": lambda x, w, other: ((y := F.linear(x, w)) * 2 * y, y),
    "middle used": lambda x, w, other: ((z := F.linear(x, w) * 2) * z, z),
    "view used": lambda x, w, other: ((y := F.linear(x, w)) * 2, y[0].clone()),
    "varying number": lambda x, w, other: F.linear(x, w) * other[0, 0],
    "truth values": lambda x, w, other: (F.linear(x, w) * 2 > 100).float(),
    "written": written_between,
}


@pytest.mark.parametrize("name", APART)
def test_a_product_is_left_alone(name):
    assert "fused_linear" not in check(APART[name], *LAYER)


def test_a_formula_that_no_kernel_takes_is_its_ops_again():
    assert check(lambda a, b: (a @ b) * 2 * 3, (2, 64, 8), (2, 8, 64)) == ["matmul", "mul", "mul"]


ROWS = (128, 256), (128, 256), (256,)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, row: (x * x).mean(-1, keepdim=True),
        lambda x, y, row: ((d := x - y) * d * row).sum(0),
        pytest.param(lambda x, y, row: ad.where(x > y, x, 0.5).mean(), marks=pytest.mark.large),
    ],
)
def test_a_sum_computes_its_terms(function):
    assert check(function, *ROWS) == ["fused_sum"]


def test_a_sum_takes_only_the_ops_that_it_alone_needs():
    assert check(lambda x, y, row: (((d := x - y) * d).sum(1), d), *ROWS)[:2] == ["sub", "fused_sum"]


def overwritten(x, y, row):
    terms = x * y
    x += 1
    return terms.sum(0)


@pytest.mark.parametrize("function", [overwritten, lambda x, y, row: ((terms := x * y).sum(0), terms)])
def test_a_sum_is_left_alone(function):
    assert "fused_sum" not in check(function, *ROWS)


def test_a_long_rule_is_one_op():
    def function(x):
        return ad.autograd.grad(F.gelu(x := x.detach().requires_grad_()), x, x.detach())[0]

    assert check(function, (5, 3)) == ["gelu", "gelu backward"]


def test_a_sum_of_short_rows_is_left_alone():
    assert "fused_sum" not in check(lambda x: (x * x).sum(1), (16384, 2))


def test_a_number_that_the_forward_pass_has_written_is_no_constant():
    def function(x, w):
        scale = ad.tensor([1.0])
        scale[0] += w[0, 0]
        return (x * scale) @ w

    compiled, x = whole(function), ad.randn(64, 64, requires_grad=True)
    for w in (ad.randn(64, 8), ad.randn(64, 8)):
        assert_close(*(ad.autograd.grad(f(x, w).sum(), x) for f in (compiled, function)), 2e-5)
