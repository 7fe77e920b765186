"""Where a gradient would be lost, the message names the user's call and what to write instead."""

import math
import traceback

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.stats

import autodiff as ad
from autodiff.conventions import pytorch


def assigns(x):
    np.zeros(3)[0] = x[0]


def plots(x):
    pytest.importorskip("matplotlib.figure").Figure().subplots().plot(x)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (scipy.stats.norm.logpdf, r"scipy.stats.norm.logpdf .*: call ad.scipy.stats.norm.logpdf instead"),
        (lambda x: scipy.stats.norm(1, 2).cdf(x), r"scipy.stats.norm.cdf .*: call ad.scipy.stats.norm.cdf"),
        (lambda x: scipy.linalg.expm(np.diag(x)), r"scipy.linalg.expm .*: call ad.scipy.linalg.expm"),
        (lambda x: scipy.optimize.brentq(lambda y: y - x[0], 0, 9), r"call ad.scipy.optimize.brentq"),
        (lambda x: scipy.optimize.toms748(lambda y: y - x[0], -9, 9), r"toms748 .*optim.minimize"),
        (lambda x: scipy.sparse.csr_array(np.eye(3)) * x[0], r"ad.sparse.from_scipy"),
        (lambda x: x[0] * scipy.sparse.csr_array(np.eye(3)), r"ad.sparse.from_scipy"),
        (scipy.stats.skew, r"scipy.stats.skew .*ad.primitive.*SCIPY_ARRAY_API=1"),
        (lambda x: scipy.interpolate.CubicSpline([0, 1, 2], x), r"scipy.interpolate.CubicSpline .*ad.primitive"),
        (plots, r"matplotlib.*plot .*pass x.detach\(\)"),
        (assigns, r"y\[i\] = x .*np.zeros_like\(x\)"),
        (lambda x: np.array([x[0], 1]), r"use ad.numpy"),
        (lambda x: np.mean([x, x]), r"numpy.mean .*use ad.numpy"),
        (lambda x: math.exp(x[0]), r"np.exp for math.exp"),
    ],
)
def test_the_error_names_the_call_and_its_replacement(f, message):
    x = np.array([1.0, 2.0, 4.0])
    for run in (lambda: ad.grad(f)(x), lambda: ad.jvp(f, (x,), (x,))):
        with pytest.raises(TypeError, match=message):
            run()
    with pytest.raises((TypeError, ValueError)) as caught:
        f(ad.tensor(x, requires_grad=True))
    # Outside a transform, NumPy raises an error of its own for one element, with ours as the cause.
    with pytest.raises(TypeError, match=message):
        raise caught.value.__cause__ or caught.value


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: scipy.optimize.brentq(lambda y: y - 1, 0, a), "call ad.scipy.optimize.brentq"),
        (lambda a: scipy.optimize.fsolve(lambda y: y - a, 1.0), "call ad.scipy.optimize.fsolve"),
        (lambda a: scipy.optimize.minimize(lambda y: np.sum((y - a) ** 2), [1.0]), "call optim.minimize"),
    ],
)
def test_a_transform_brings_back_the_error_that_scipy_has_replaced(f, message):
    with pytest.raises(TypeError, match=message):
        ad.grad(f)(2.0)


@pytest.mark.parametrize("f", [assigns, lambda x: math.exp(x[0]) + x[1]])
def test_numpy_code_keeps_its_gradients_where_pytorchs_numbers_leave_the_tape(f, monkeypatch):
    monkeypatch.setattr(pytorch, "numbers_leave_the_tape", True)
    assert float(ad.ones((), requires_grad=True)) == 1
    with pytest.raises(TypeError, match="would drop the gradient"):
        ad.grad(f)(np.ones(2))


def test_a_tracked_bound_warns_where_no_transform_can_do_so():
    with pytest.warns(UserWarning, match="call ad.scipy.optimize.brentq"), pytest.raises(RuntimeError):
        scipy.optimize.brentq(lambda y: y - 1, 0, ad.tensor(2.0, requires_grad=True))


def test_a_later_error_is_not_taken_for_a_refusal_that_was_caught():
    def f(a):
        with pytest.raises(TypeError):
            math.exp(a)
        raise KeyError("mine")

    with pytest.raises(KeyError):
        ad.grad(f)(2.0)


def test_under_vmap_the_error_names_the_replacement_too():
    with pytest.raises(RuntimeError, match="under vmap") as caught:
        ad.vmap(scipy.linalg.expm)(np.ones((2, 2, 2)))
    assert "call ad.scipy.linalg.expm" in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize("f", [lambda x, y: y * 2, lambda x, y: np.exp(x.item()), lambda x, y: x.detach() * y])
def test_grad_warns_of_a_result_that_ignores_the_argument(f):
    for y in (1.0, ad.tensor(1.0, requires_grad=True)):
        with pytest.warns(UserWarning, match="does not depend on its argument") as caught:
            assert ad.grad(f)(2.0, y) == 0
        assert [each.filename for each in caught] == [__file__]


def test_grad_is_quiet_about_a_zero_that_it_has_derived():
    assert ad.grad(ad.grad(lambda x: 3 * x))(1.0) == ad.grad(np.floor)(1.5) == 0
    assert ad.grad(lambda pair: pair[0])((1.0, 2.0)) == (1, 0)
