"""Values and solvers that the tape cannot follow give an error, and never a wrong gradient."""

import copy

import numpy as np
import pytest

import autodiff as ad
import optim

X = np.array([0.5, 1.5, 2.0])
MASKED = np.ma.masked_less([1.0, -999.0, 3.0], 0)


class Labelled(np.lib.mixins.NDArrayOperatorsMixin):
    """Like the arrays of pandas, xarray and pint: it has arithmetic of its own, and wraps what that gives."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Labelled(ufunc(*(x.values if isinstance(x, Labelled) else x for x in inputs)).sum())


@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd])
@pytest.mark.parametrize("other", [MASKED, np.eye(3).view(np.matrix), Labelled(X)], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize(
    "f", [lambda x, o: np.sum(x * o), lambda x, o: np.clip(o, x, 9), lambda x, o: np.multiply(o, x)]
)
def test_operands_with_arithmetic_of_their_own(transform, other, f):
    with pytest.raises(TypeError, match=r"mask|arithmetic of its own"):
        transform(f)(X, other)


def test_numpys_functions_take_the_plain_values_of_a_labelled_array():
    for f in np.dot, lambda x, o: np.stack([x, o]).prod(0).sum(), lambda x, o: np.average(x, weights=o) * X.sum():
        np.testing.assert_allclose(ad.grad(f)(np.ones(3), Labelled(X)), X)
    for other in MASKED, np.eye(3).view(np.matrix):
        with pytest.raises(TypeError, match=r"mask|arithmetic of its own"):
            ad.jacobian(np.dot)(X, other)


@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd])
@pytest.mark.parametrize("f", [lambda x: np.sum(MASKED - x), lambda x: np.ma.exp(x).sum(), np.ma.median])
def test_masked_arithmetic_on_a_tracked_value(transform, f):
    with pytest.raises(TypeError, match="would drop the gradient"):
        transform(f)(X)


@pytest.mark.parametrize(
    "convert", [ad.tensor, ad.as_tensor, ad.from_numpy, lambda x: ad.tensor([x, x]), ad.grad(np.sum)]
)
def test_hidden_values_never_become_data(convert):
    with pytest.raises(TypeError, match="mask"):
        convert(MASKED)
    convert(np.ma.array(X))


def test_explicit_conversions_take_the_plain_values():
    assert ad.tensor(Labelled(X)).tolist() == X.tolist()
    assert ad.tensor(np.eye(2).view(np.matrix)).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd])
def test_a_copy_keeps_the_derivative_of_an_array_and_would_drop_that_of_a_tensor(transform):
    assert transform(lambda x: copy.deepcopy(x) @ copy.copy(x))(X).tolist() == (2 * X).tolist()
    with pytest.raises(RuntimeError, match="would drop"):
        transform(lambda x: copy.deepcopy(x).sum())(ad.tensor(X))


def solved(a):
    return optim.minimize(lambda x: (x - a) ** 2, 0.0).x


def stepped(a):
    x = ad.zeros((), requires_grad=True)
    ((x - a) ** 2).backward()
    optim.SGD([x], lr=0.5).step()
    return x


@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd])
def test_an_optimizer_may_not_depend_on_an_argument(transform):
    with pytest.raises((TypeError, RuntimeError), match=r"transform|inside jvp"):
        transform(lambda a: stepped(a) * a)(2.0)
    assert transform(lambda a: stepped(a.detach()).item() * a)(2.0) == pytest.approx(2)


def test_no_grad_holds_a_solution_constant():
    assert ad.grad(lambda a: ad.no_grad(solved)(a) * a)(2.0) == pytest.approx(2)


@pytest.mark.parametrize("convert", [ad.as_tensor, ad.from_numpy])
def test_a_mapped_file_is_shared(convert, tmp_path):
    mapped = np.memmap(tmp_path / "values", np.float32, "w+", shape=2)
    x = convert(mapped)
    x[0], mapped[1] = 1, 2
    assert x.tolist() == mapped.tolist() == [1, 2]
