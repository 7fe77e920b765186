"""Ops that read 16-bit floats beside float32 without a cast give what the cast would."""

import operator

import numpy as np
import pytest

import autodiff as ad
import nn.functional as F


def results(function, arrays, create_graph=False):
    inputs = [ad.tensor(array, requires_grad=True) for array in arrays]
    y = function(*inputs)
    seed = ad.linspace(-1, 2, y.numel()).reshape(y.shape)
    return [x.detach().numpy() for x in (y, *ad.autograd.grad(y, inputs, seed, create_graph=create_graph))]


def assert_alike(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=ad.finfo(got.dtype).eps, atol=1e-5)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("shapes", [[(3, 5), (5,)], [(50,), (6, 50)], [(4, 50), (4, 50)]])
@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul])
def test_arithmetic(op, shapes, create_graph, rng):
    arrays = rng.standard_normal(shapes[0], np.float32), rng.standard_normal(shapes[1]).astype(ad.bfloat16)
    assert_alike(results(op, arrays, create_graph), results(lambda x, y: op(x, y.float()), arrays))
    assert_alike(results(op, arrays[::-1], create_graph), results(lambda y, x: op(y.float(), x), arrays[::-1]))


@pytest.mark.parametrize("create_graph", [False, True])
def test_cross_entropy_under_autocast(create_graph, rng):
    logits, labels, weight = rng.standard_normal((6, 9)).astype(ad.bfloat16), ad.arange(6), ad.linspace(0.1, 1, 9)

    def lowered(x):
        with ad.autocast("cpu"):
            return F.cross_entropy(x, labels, weight, reduction="none")

    wanted = results(lambda x: F.cross_entropy(x.float(), labels, weight, reduction="none"), [logits])
    assert_alike(results(lowered, [logits], create_graph), wanted)
    assert F.cross_entropy(ad.tensor(logits), labels, weight).dtype == ad.bfloat16


def test_compiled_loops_round_where_separate_ones_would(rng):
    def function(x, y):
        return ((x * y + x).float() * 3).bfloat16() - y

    x, y = (ad.tensor(rng.standard_normal(5000).astype(ad.bfloat16)) for _ in range(2))
    compiled = ad.compile(function)
    for _ in range(3):
        assert ad.equal(compiled(x, y), function(x, y))
    assert compiled.explain().count("loop    ") == 1
