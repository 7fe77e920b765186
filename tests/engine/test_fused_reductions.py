"""What the reductions that are single ops must keep from the chains of ops that they stand for."""

import math

import numpy as np
import pytest

import autodiff as ad


def gradient(function, values):
    x = ad.tensor(values, requires_grad=True)
    function(x).sum().backward()
    return x.grad.tolist()


def test_logsumexp_shares_its_gradient_at_any_magnitude():
    rows = [[1e8, 1e8], [-3e38, -3e38], [-math.inf, -math.inf], [-math.inf, 2]]
    assert gradient(lambda x: x.logsumexp(1), rows) == [[0.5, 0.5], [0.5, 0.5], [0, 0], [0, 1]]


def test_a_tie_is_shared_beside_a_row_of_nan():
    assert gradient(lambda x: x.amax(1), [[6.0, 6], [math.nan, 1]]) == [[0.5, 0.5], [1, 0]]


def test_nan_to_num_lets_no_nan_through_its_gradient():
    assert gradient(lambda x: x.sqrt().nan_to_num(), [-1.0, 4]) == [0, 0.25]


@pytest.mark.parametrize("pick", [lambda y: y.max(0), lambda y: y.topk(1)])
def test_picked_values_do_not_need_their_source(pick):
    def overwritten(x):
        y = x * 2
        values = pick(y).values
        y.zero_()
        return values

    assert gradient(overwritten, [1.0, 5, 3]) == [0, 2, 0]


def test_a_product_that_underflows_keeps_its_gradient():
    np.testing.assert_allclose(gradient(ad.prod, [1e-30, 1e-30, 2]), [2e-30, 2e-30, 0], rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 40, 1), (30,), (33, 1, 30), ()])
def test_the_gradient_of_a_broadcast_operand_is_summed_as_it_is_computed(shape, rng):
    arrays = rng.standard_normal((33, 40, 30)), rng.uniform(1, 2, shape), rng.standard_normal((33, 40, 30))
    arrays[0][0, 0, 0] = np.nan
    x, y, g = (ad.tensor(array, requires_grad=True) for array in arrays)
    terms = -arrays[2] * arrays[0] / arrays[1] ** 2
    axes = tuple(axis for axis, length in enumerate((1, 1, 1, *shape)[-3:]) if length == 1)
    (plain,) = ad.autograd.grad(x / y, y, g)
    np.testing.assert_allclose(plain.numpy(), terms.sum(axes).reshape(shape), atol=1e-11)
    # A term that `where` leaves out must be dropped before the sum.
    (masked,) = ad.autograd.grad(ad.where(x == x, x / y, 0), y, g)
    np.testing.assert_allclose(masked.numpy(), np.nansum(terms, axes).reshape(shape), atol=1e-11)
