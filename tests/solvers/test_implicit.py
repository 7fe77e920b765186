"""`implicit`, and the root finders and `minimize` on top of it, against SciPy, closed forms and finite differences."""

import math

import numpy as np
import pytest
import scipy.optimize

import autodiff as ad
import optim
from autodiff.scipy import optimize

P = np.array([1.3, 0.7])


def system(x, p):
    return [x[0] ** 3 + p[0] * x[1] - 2, np.sin(x[1]) + p[1] * x[1] - x[0] / 2]


def constrained(p):
    found = optim.minimize(
        lambda x: (x**4).sum() + p[0] * x[0] * x[1] + (x**2).sum(),
        np.zeros(3),
        equalities=lambda x: x.sum() - p[1],
        inequalities=lambda x: [p[0] * p[1] / 2 - x[0], x[1] - 9],
        method="newton",
        tol=1e-11,
    )
    return np.hstack([found.x, found.value, found.equality_multipliers, found.inequality_multipliers])


SOLVERS = {
    "brentq": lambda lib, p: lib.brentq(lambda x: x**3 + p[0] * x - np.exp(p[1]), 0, 3, xtol=1e-15),
    "bisect": lambda lib, p: lib.bisect(lambda x, p: x * x - p[0] if x > 0 else -p[1], -1, 3, (p,), xtol=1e-15),
    "newton": lambda lib, p: lib.newton(lambda x: x**3 - p, np.ones(2), lambda x: 3 * x**2, tol=1e-13),
    "root": lambda lib, p: lib.root(system, [1.0, 1.0], args=(p,), tol=1e-12).x,
    "fsolve": lambda lib, p: lib.fsolve(lambda x: system(x, p), [1.0, 1.0], xtol=1e-12),
    "fixed_point": lambda lib, p: lib.fixed_point(lambda x: np.sqrt(p / (x + 3)), [1.0, 1.0], xtol=1e-14),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_values_and_two_orders(name):
    solve = SOLVERS[name]
    for p in (P, ad.tensor(P, requires_grad=True)):
        found = ad.as_tensor(solve(optimize, p), dtype=ad.float64)
        np.testing.assert_allclose(found.detach(), solve(scipy.optimize, P), rtol=1e-13)
    assert ad.gradcheck(lambda p: solve(optimize, p), ad.tensor(P, requires_grad=True), order=2, forward=True)


def test_any_order_in_any_mode():
    def cube_root(a):
        return ad.implicit(lambda x: x**3 - a, a.item() ** (1 / 3))

    f, factor = cube_root, 1.0
    for order, transform in enumerate([ad.grad, ad.jacfwd, ad.grad, ad.jacfwd]):
        f, factor = transform(f), factor * (1 / 3 - order)
        assert f(2.0) == pytest.approx(factor * 2 ** (1 / 3 - order - 1))


def test_the_function_is_differentiated_as_it_was_called():
    a = ad.tensor([4.0, 9.0], requires_grad=True)
    roots = [optimize.brentq(lambda x: x * x - a[i], 0, 9) for i in range(2)]  # noqa: B023
    sum(roots).backward()
    np.testing.assert_allclose(a.grad, [1 / 4, 1 / 6], rtol=1e-6)


def test_a_later_write_is_caught():
    a, scale = ad.tensor(4.0, requires_grad=True), ad.ones(1)
    root = ad.implicit(lambda x: x * x * scale - a, ad.tensor([2.0]))
    scale[0] = 2
    with pytest.raises(RuntimeError, match="overwritten"):
        root.backward()


def test_many_unknowns_are_solved_for_without_a_matrix():
    rng = np.random.default_rng(0)
    w, b = rng.standard_normal((300, 300)) / 60, rng.standard_normal(300)

    def equilibrium(b):
        return optimize.fixed_point(lambda x: np.tanh(w @ x + b), np.zeros(300), xtol=1e-11, method="iteration")

    slopes = 1 - equilibrium(b) ** 2
    jacobian = np.linalg.solve(np.eye(300) - slopes[:, None] * w, np.diag(slopes))
    np.testing.assert_allclose(ad.grad(lambda b: equilibrium(b).sum())(b), jacobian.sum(0), atol=1e-8)
    np.testing.assert_allclose(ad.jvp(equilibrium, (b,), (b,))[1], jacobian @ b, atol=1e-8)


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda a: ad.implicit(lambda x: x * x - (a - 2), 0.0), "singular"),
        (lambda a: ad.implicit(lambda x: x.sum() - a, np.ones(2)), "1 equations"),
        (lambda a: optimize.root(lambda x: x * x + a, 1.0).x.sum(), "not converged"),
        (lambda a: optimize.brentq(lambda x: math.exp(x) - a, 0, 9), "drop the gradient"),
        (lambda a: optimize.brentq(lambda x: x - math.exp(a), 0, 9), "drop the gradient"),
        (lambda a: ad.vmap(lambda b: optimize.brentq(lambda x: x - b, 0, 9))(a[None]).sum(), "under vmap"),
        (lambda a: optim.minimize(lambda x: (x**4).sum() + a * x[0], [9.0, 9.0], max_iter=1).x[0], "not converged"),
    ],
)
def test_no_derivative_is_made_up(solve, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        ad.grad(solve)(2.0)


@pytest.mark.parametrize("transform", [ad.jacrev, ad.jacfwd])
def test_a_projection_has_its_known_derivatives(transform):
    def projected(p):
        return optim.minimize(lambda x: ((x - p) ** 2).sum(), np.zeros(2), inequalities=lambda x: x @ x - 1).x

    length = np.linalg.norm(P)
    np.testing.assert_allclose(transform(projected)(P), (np.eye(2) - np.outer(P, P) / length**2) / length, atol=1e-6)
    np.testing.assert_allclose(transform(projected)(P / 9), np.eye(2), atol=1e-6)


def test_a_minimum_has_second_derivatives():
    def lowest(a):
        return optim.minimize(lambda x: np.exp(x) - a * x, 0.0).value

    assert ad.hessian(lowest)(3.0) == pytest.approx(-1 / 3)


@pytest.mark.large
def test_a_constrained_minimum_to_second_order():
    assert ad.gradcheck(constrained, ad.tensor(P, requires_grad=True), order=2, forward=True)


@pytest.mark.parametrize(
    "solve",
    [
        lambda a: optimize.brentq(lambda x: np.sign(x - a) + 0.1 * x, -5, 5),
        lambda a: optimize.root(lambda x: x * x + a, 1.0, method="lm").x[0],
    ],
)
def test_a_success_that_is_no_root_has_no_derivative(solve):
    with pytest.raises(RuntimeError, match="where the function is not 0"):
        ad.grad(solve)(0.7)
