"""Attention that is spelled out becomes the fused kernel, unless something needs what lies between its products."""

import math

import pytest

import autodiff as ad
from autodiff.kernels import tuning
from tests.compiler.replays import assert_close, whole

SEEN = ad.ones(8, 9, dtype=ad.bool).tril()


def inputs(seed, key_heads=2):
    ad.manual_seed(seed)
    shapes = (2, 2, 8, 4), (2, key_heads, 9, 4), (2, key_heads, 9, 5), (2, 1, 8, 9)
    return [ad.randn(shape).requires_grad_(i < 3) for i, shape in enumerate(shapes)]


def ops_of(compiled):
    return [line.partition(" = ")[2].partition("(")[0] for line in compiled.explain(ops=True).splitlines()]


def stepped(function):
    def step(q, k, v, bias):
        y = function(q, k, v, bias)
        return y.detach(), ad.autograd.grad((y * y).sum(), [q, k, v], allow_unused=True)

    return step


def check(function, **options):
    """The ops that a function compiles to, once it has agreed with itself on new values."""
    compiled = whole(function)
    for seed in range(2):
        assert_close(compiled(*inputs(seed, **options)), function(*inputs(seed, **options)), 2e-5)
    return ops_of(compiled)


def hidden_rows(q, k, v, bias):
    return (q @ k.mT).masked_fill(~SEEN | (bias[..., :1] > 0), -math.inf).softmax(-1) @ v


FUSED = {
    "plain": lambda q, k, v, bias: (q @ k.mT).softmax(-1) @ v,
    "divided": lambda q, k, v, bias: (q @ k.transpose(-2, -1) / math.sqrt(4)).softmax(3) @ v,
    "scaled first": lambda q, k, v, bias: (0.7 * ((q * 0.5) @ k.mT)).softmax(-1) @ v,
    "bias": lambda q, k, v, bias: (bias + q @ k.mT * 0.5).softmax(-1) @ v,
    "filled": lambda q, k, v, bias: (q @ k.mT).masked_fill(~SEEN, -math.inf).softmax(-1) @ v,
    "both": lambda q, k, v, bias: ad.where(SEEN, q @ k.mT + bias, -math.inf).softmax(-1) @ v,
    "rows that see nothing": hidden_rows,
    "heads merged": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(2, 8, 10),
    "viewed flat": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) @ v).view(-1),
    "one tensor": lambda q, k, v, bias: (q @ q.mT).softmax(-1) @ q,
    "frozen keys": lambda q, k, v, bias: (q @ k.detach().mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_both_ways(name):
    ops = check(stepped(FUSED[name]))
    assert {"attention", "attention backward"} <= set(ops) and not {"matmul", "softmax"} & set(ops)


def test_keys_that_the_heads_share():
    assert "matmul" not in check(stepped(FUSED["bias"]), key_heads=1)


def test_a_prediction_and_a_later_backward_pass():
    with ad.no_grad():
        assert "softmax" not in check(FUSED["both"])
    compiled = whole(FUSED["both"])
    for seed in range(2):
        assert_close(stepped(compiled)(*inputs(seed)), stepped(FUSED["both"])(*inputs(seed)), 2e-5)
    assert "softmax" not in ops_of(compiled)


def written(which):
    def function(q, k, v, bias):
        q, bias = q.detach().clone(), bias.clone()
        weights = (scores := q @ k.detach().mT + bias).softmax(-1)
        {"q": q, "bias": bias, "weights": weights, "scores": scores}[which].mul_(2)
        return (scores.softmax(-1) if which == "scores" else weights) @ v

    return function


def with_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return ad.cat([weights @ v, weights], -1)


KEPT = {
    "other axis": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "logarithms": lambda q, k, v, bias: (q @ k.mT).log_softmax(-1) @ v,
    "no softmax": lambda q, k, v, bias: (q @ k.mT * 0.125) @ v,
    "scaled mask": lambda q, k, v, bias: ((q @ k.mT + bias) * 0.5).softmax(-1) @ v,
    "scaled weights": lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * 2) @ v,
    "varying scale": lambda q, k, v, bias: (q @ k.mT * bias[0, 0, 0, 0].abs()).softmax(-1) @ v,
    "reciprocal": lambda q, k, v, bias: (2 / (q.exp() @ k.exp().mT)).softmax(-1) @ v,
    "finite fill": lambda q, k, v, bias: (q @ k.mT).masked_fill(~SEEN, -2.0).softmax(-1) @ v,
    "learned bias": lambda q, k, v, bias: (q @ k.mT + q[..., :1] * bias).softmax(-1) @ v,
    "doubled": lambda q, k, v, bias: ((s := q @ k.mT) + s).softmax(-1) @ v,
    "weights on the right": lambda q, k, v, bias: q.mT @ (q @ k.mT).softmax(-1),
    "detached weights": lambda q, k, v, bias: (q @ k.mT).softmax(-1).detach() @ v,
    "weights used": with_weights,
    **{f"written {which}": written(which) for which in ("q", "bias", "weights", "scores")},
}


@pytest.mark.parametrize("name", KEPT)
def test_it_is_left_as_it_is(name):
    assert not {"attention", "attention backward"} & set(check(stepped(KEPT[name])))


@pytest.mark.parametrize("how", ["asked for", "hooked", "second order"])
def test_the_gradient_of_the_weights_is_not_skipped(how):
    def function(q, k, v, bias):
        weights = (q @ k.mT).softmax(-1)
        loss = (weights @ v).square().sum()
        if how == "hooked":
            weights.register_hook(lambda g: 3 * g)
        if how == "second order":
            loss = ad.autograd.grad(loss, k, create_graph=True)[0].mean()
        return ad.autograd.grad(loss, [q, weights] if how == "asked for" else [q])

    assert "softmax" in check(function)


def test_a_mask_that_changes_before_the_backward_pass():
    def function(q, k, v, bias):
        y = (q @ k.mT + (bias := bias.clone())).softmax(-1) @ v
        bias.zero_()
        return y

    assert "attention backward" not in check(stepped(function))


def test_wide_heads_are_left(monkeypatch):
    monkeypatch.setattr(tuning, "FUSED_HEAD_FEATURES", 4)
    assert "attention" not in check(stepped(FUSED["plain"]))


def test_it_is_fused_inside_a_checkpoint():
    assert "softmax" not in check(stepped(lambda *inputs: ad.checkpoint(FUSED["bias"], *inputs)))
