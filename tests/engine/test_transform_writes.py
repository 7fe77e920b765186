"""Writes inside transforms mean what they mean outside, or raise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import autodiff as ad
import nn

X = np.array([[1.0, 2, 3], [4, 5, 6]])
TRANSFORMS = {
    "vmap": lambda f: ad.vmap(f)(ad.tensor(X)),
    "jvp": lambda f: ad.jvp(f, (ad.tensor(X[0]),), (ad.tensor(X[1]),))[0],
    "vmap of grad": lambda f: ad.vmap(ad.grad(lambda x: f(x).sum()))(ad.tensor(X)),
}


def through_the_alias(x):
    y = x * 2
    y.data.clamp_(0, 3)
    return y * x


def through_a_second_alias(x):
    y = x * 2
    y.detach()[1:].detach().zero_()
    return y * x


def after_the_alias(x):
    y = x * 2
    alias = y[:2].detach()[0]
    y[0] = 7
    return alias * x


def into_a_constant_with_an_alias(x):
    y = ad.zeros(3, dtype=x.dtype)
    alias = y.detach()
    y += x
    return alias * x


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "f", [through_the_alias, through_a_second_alias, after_the_alias, into_a_constant_with_an_alias]
)
def test_an_alias_never_misses_a_write(f, transform):
    with pytest.raises(RuntimeError, match=r"detach\(\)"):
        TRANSFORMS[transform](f)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_alias_without_an_original_may_be_written(transform):
    found = TRANSFORMS[transform](lambda x: (x * 2).detach().mul_(3) * x)
    assert_allclose(found, TRANSFORMS[transform](lambda x: (x * 6).detach() * x))


def test_a_write_under_no_grad_keeps_the_history_and_moves_the_tangent():
    def f(x):
        y = x * 2
        with ad.no_grad():
            y[1:].mul_(3)
        return (y * x).sum()

    assert_allclose(ad.vmap(ad.grad(f))(X), [ad.grad(f)(x) for x in X])
    x = ad.tensor(X, requires_grad=True)
    ad.vmap(f)(x).sum().backward()
    assert_allclose(x.grad, ad.vmap(ad.grad(f))(X))
    assert ad.jvp(f, (X[0],), (X[1],))[1] == X[0] * [4, 12, 12] @ X[1]


@pytest.mark.parametrize("options", [{}, {"in_dims": 1}, {"chunk_size": 1}])
def test_a_write_to_a_mapped_tensor_reaches_the_caller(options):
    source = ad.tensor(X, requires_grad=True)
    x, array = source * 1, X.copy()
    for argument in x, array:
        ad.vmap(lambda x: x.mul_(x), **options)(argument)
    x.sum().backward()
    assert_allclose(x.detach(), X * X)
    assert_allclose(source.grad, 2 * X)
    assert_allclose(array, X)
    ad.vmap(ad.no_grad()(lambda x: x.add_(1)), **options)(source)
    assert_allclose(source.detach(), X + 1)
    assert source.is_leaf


@pytest.mark.parametrize("transform", ["vmap", "vmap of grad"])
def test_a_tensor_from_outside_refuses_the_samples_and_stays_usable(transform):
    total = ad.ones(3, dtype=ad.float64)
    tail = total[1:]
    with pytest.raises(RuntimeError, match="outlives"):
        TRANSFORMS[transform](lambda x: total.add_(x) * tail.sum())
    assert (total + tail.sum()).tolist() == [3, 3, 3]


def test_a_buffer_given_to_functional_call_refuses_the_samples():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", ad.zeros(()))

        def forward(self, x):
            return self.total.add_(x) * 1

    module, total, totals = Counter(), ad.ones(()), ad.ones(2)
    with pytest.raises(RuntimeError, match="outlives"):
        ad.vmap(lambda x: ad.functional_call(module, {"total": total}, x))(ad.ones(2))
    ad.vmap(lambda total, x: ad.functional_call(module, {"total": total}, x))(totals, ad.ones(2))
    assert (total.item(), totals.tolist(), module.total.item()) == (1, [2, 2], 0)


def test_a_write_to_a_mapped_tensor_is_recorded_inside_other_transforms():
    def f(x):
        y = x * 2
        ad.vmap(lambda item: item.mul_(3))(y)
        return (y * x).sum()

    assert_allclose(ad.vmap(ad.grad(f))(ad.tensor(X)), 12 * X)


def test_a_write_to_overlapping_arguments_raises():
    x, f = ad.tensor(X), ad.vmap(lambda a, b: a.add_(1) * b)
    with pytest.raises(RuntimeError, match="overlaps"):
        f(x, x)
    assert_allclose(f(x[:, 0], x[:, 1]), (X[:, 0] + 1) * X[:, 1])
