"""`ad.scipy.special` on tensors, beside SciPy on arrays. The table of ops has the further checks of each rule."""

import inspect
import itertools

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import special

ALONG_AXES = ["logsumexp", "softmax", "log_softmax"]
ELEMENTWISE = [name for name in special.__all__ if name not in [*ALONG_AXES, "multigammaln", "polygamma", "zeta"]]
POINTS = [-30, -2.5, -1, -0.3, 0, 1e-30, 0.3, 0.5, 1, 2, 7.5, 200, np.nan]


def arity(name):
    return len(inspect.signature(getattr(special, name)).parameters)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_inside_and_outside_the_domain(name):
    leading = [0, 1, 2] if name in ("yn", "kn") else [0.5, 2, 40] + [-1, 0] * (arity(name) == 2)
    columns = np.array([*itertools.product(*[leading] * (arity(name) - 1), POINTS)]).T
    if name in ("yn", "kn"):
        columns = columns[:, ~(columns[1] <= 0)]
    if name.startswith("boxcox"):  # SciPy takes a tiny power for 0
        columns = columns[:, columns[1] != 1e-30]
    if name.startswith("chdtr"):  # SciPy's versions differ below 0
        columns = columns[:, ~(columns < 0).any(0)]
    if name.startswith("stdtr"):
        columns = columns[:, (columns[0] > 0) & (columns[1] != 0)]
    got = getattr(special, name)(*map(ad.tensor, columns))
    assert_allclose(got, getattr(scipy.special, name)(*columns), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("name", ["rel_entr", "kl_div", "huber", "pseudo_huber", "boxcox", "boxcox1p", "inv_boxcox"])
def test_gradients_of_those_made_of_other_ops(name):
    second = [0.4, 1.5] if name in ("rel_entr", "kl_div") else [0.0, 1.5]
    assert ad.gradcheck(getattr(special, name), [np.array([0.5, 0.3]), np.array(second)], order=2)


def test_gradients_where_the_usual_formulas_fail():
    assert ad.gradcheck(special.rgamma, [np.array([0.0, -1.0, 1.0])], order=2)
    assert ad.gradcheck(lambda m: (special.ellipk(m), special.ellipe(m), special.exprel(m)), [0.0], order=2)
    assert ad.gradcheck(special.stdtr, [3.0, 0.0], order=2)
    assert ad.grad(lambda a: special.gammainc(a, np.array([0, np.inf])).sum())(2.0) == 0
    assert ad.grad(lambda a: special.betainc(a, 2, np.array([0.0, 1.0])).sum())(2.0) == 0


@pytest.mark.parametrize("a", [1e-3, 0.3, 7, 2e4])
def test_derivatives_in_the_shapes_keep_their_digits_in_both_tails(a):
    shares, step = np.array([1e-30, 1e-6, 0.3, 0.7]), 1e-3 * min(a, 1)
    for name, *others in [("gammainc",), ("gammaincc",), ("betainc", 2.5), ("betaincc", 2.5)]:
        function, x = getattr(scipy.special, name), getattr(scipy.special, f"{name}inv")(a, *others, shares)
        x = x[(x > 1e-50) & (abs(x - 1) > 1e-9)]
        near, far = (np.log(function(a + h, *others, x) / function(a - h, *others, x)) for h in (step, 2 * step))
        shapes = ad.full(x.shape, a, dtype=ad.float64, requires_grad=True)
        getattr(special, name)(shapes, *others, x).log().sum().backward()
        assert_allclose(shapes.grad, (8 * near - far) / (12 * step), rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
def test_along_axes(axis):
    a, b = np.random.default_rng(0).normal(size=(2, 2, 3, 2))
    for name in ALONG_AXES:
        assert_allclose(getattr(special, name)(ad.tensor(900 * a), axis), getattr(scipy.special, name)(900 * a, axis))
    b[0, 0, 0], a[1, 1, 1] = 0, -np.inf
    for keepdims in (False, True):
        options = {"axis": axis, "b": b[0], "keepdims": keepdims, "return_sign": True}
        for got, want in zip(
            special.logsumexp(ad.tensor(a), **options), scipy.special.logsumexp(a, **options), strict=True
        ):
            assert_allclose(got, want, strict=True)


def test_logsumexp_with_weights_of_zero():
    assert special.logsumexp(ad.tensor([np.inf, 1.0]), b=[0, 1]) == 1
    assert special.logsumexp(ad.tensor([-np.inf, -np.inf]), b=[1, 2]) == -np.inf
    assert special.logsumexp(ad.tensor([1.0, 2.0]), b=[1, -1]).isnan()
    assert ad.gradcheck(lambda a, b: special.logsumexp(a, b=b), [np.array([1.0, 2.0]), np.array([1.0, 0.0])], order=2)
    assert_allclose(ad.grad(lambda x: special.logsumexp([x, 0.0]))(0.0), 0.5)


def test_the_others():
    x = np.array([2.5, 4.0])
    for name, args in [("multigammaln", (x, 3)), ("zeta", (x,)), ("zeta", (x, 2.0))]:
        assert_allclose(getattr(special, name)(ad.tensor(x), *args[1:]), getattr(scipy.special, name)(*args))
    assert_allclose(special.polygamma([0, 3], ad.tensor(x)), scipy.special.polygamma([0, 3], x))
    assert type(special.gamma(x)) is np.ndarray and special.gamma(ad.ones(2)).dtype == ad.float32
    assert_allclose(special.betainc(a=2, x=ad.tensor(0.5), b=2), 0.5)
    assert special.factorial is scipy.special.factorial
    with pytest.raises(NotImplementedError, match="no derivative for its input v"):
        ad.grad(special.jv)(1.0, 2.0)
    with pytest.raises(ValueError, match="must exceed 1"):
        special.multigammaln(ad.tensor(1.0), 3)


def test_a_high_order_of_polygamma_in_float32():
    points = [4.5, 9, 30]
    assert_allclose(ad.polygamma(40, ad.tensor(points)), scipy.special.polygamma(40, points), rtol=1e-6)
