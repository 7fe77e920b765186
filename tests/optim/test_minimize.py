"""`minimize`, against SciPy and problems with known solutions."""

import math

import numpy as np
import pytest
import scipy.optimize

import autodiff as ad
import optim

METHODS = ["bfgs", "lbfgs", "dfp", "newton"]


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize("line_search", ["strong_wolfe", "armijo", "exact"])
@pytest.mark.parametrize("method", METHODS)
def test_the_rosenbrock_valley(method, line_search):
    if (method, line_search) == ("dfp", "armijo"):
        pytest.skip("DFP is known to crawl unless the search checks curvature")
    found = optim.minimize(rosenbrock, [-1.2, 1], method=method, line_search=line_search)
    assert found.converged and found.duality_gap == 0
    np.testing.assert_allclose(found.x, 1, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_nonconvex_problem_with_both_kinds_of_constraint(method):
    """Problem 71 of Hock and Schittkowski."""

    def f(x):
        return x[0] * x[3] * x[:3].sum() + x[2]

    h, g = lambda x: (x**2).sum() - 40, [lambda x: 25 - x.prod(), lambda x: 1 - x, lambda x: x - 5]
    start = np.array([1.0, 5, 5, 1])
    found = optim.minimize(f, start, equalities=h, inequalities=g, method=method)
    constraints = [{"type": "eq", "fun": h}, *({"type": "ineq", "fun": lambda x, g=each: -g(x)} for each in g)]
    expected = scipy.optimize.minimize(f, start, method="SLSQP", constraints=constraints, tol=1e-12)
    assert found.converged and max(found.kkt) <= 1e-7
    np.testing.assert_allclose(found.x, expected.x, atol=1e-5)
    np.testing.assert_allclose(found.equality_multipliers, [0.161469], atol=1e-5)
    np.testing.assert_allclose(found.inequality_multipliers, [0.552294, 1.087871] + [0] * 7, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(2))
def test_a_linear_program_has_the_multipliers_of_scipy(method, seed):
    rng = np.random.default_rng(seed)
    c, a, b = rng.normal(size=4), np.vstack([rng.normal(size=(3, 4)), -np.eye(4)]), rng.uniform(1, 2, 7)
    expected = scipy.optimize.linprog(c, a, b, np.ones((1, 4)), [1], bounds=(None, None))
    found = optim.minimize(
        lambda x: x @ c, np.zeros(4), equalities=lambda x: x.sum() - 1, inequalities=lambda x: a @ x - b, method=method
    )
    assert found.converged and abs(found.duality_gap) < 1e-6
    np.testing.assert_allclose(found.x, expected.x, atol=1e-6)
    np.testing.assert_allclose(found.inequality_multipliers, -expected.ineqlin.marginals, atol=1e-6)
    np.testing.assert_allclose(found.equality_multipliers, -expected.eqlin.marginals, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_greatest_entropy_is_uniform(scale):
    found = optim.minimize(lambda p: scale * (p * p.log()).sum(), [0.7, 0.2, 0.6], equalities=lambda p: p.sum() - 1)
    assert found.converged
    # Duality is strong here, so all that is left of the gap is -λh.
    assert found.duality_gap == pytest.approx(-found.equality_multipliers[0] * (found.x.sum() - 1), abs=1e-8)
    np.testing.assert_allclose(found.x, 1 / 3, atol=1e-4)
    np.testing.assert_allclose(found.equality_multipliers, scale * (math.log(3) - 1), rtol=1e-3)


def test_the_gap_is_infinite_where_the_lagrangian_has_no_floor():
    found = optim.minimize(lambda x: -20 * x**2, 0.5, inequalities=lambda x: [x - 1, -1 - x])
    assert found.converged and found.x == pytest.approx(1) and found.duality_gap == math.inf


@pytest.mark.parametrize("method", METHODS)
def test_failure_is_reported(method):
    assert not optim.minimize(rosenbrock, [-1.2, 1], method=method, max_iter=3).converged
    assert not optim.minimize(lambda x: x.sum(), [1, 2], method=method).converged
    assert not optim.minimize(lambda x: x.sum(), [1, 2], inequalities=lambda x: x, method=method).converged
    infeasible = optim.minimize(lambda x: x**2, 3, inequalities=lambda x: [x + 1, 1 - x], method=method)
    assert not infeasible.converged and infeasible.kkt.primal_feasibility == pytest.approx(1)


def test_tensors_give_tensors_and_nothing_of_the_callers_changes():
    start, target = ad.zeros(2, 3), ad.ones(2, 3, requires_grad=True)
    with ad.no_grad():
        found = optim.minimize(lambda x: x.sub_(target).square().sum(), start, inequalities=lambda x: x[0] - 0.5)
    np.testing.assert_allclose(found.x.numpy(), [[0.5] * 3, [1] * 3], atol=1e-6)
    np.testing.assert_allclose(found.inequality_multipliers.numpy(), 1, atol=1e-6)
    assert not start.any() and target.grad is None and not found.x.requires_grad


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda x: x, {}, "one real number"),
        (lambda x: x.sum().item(), {}, "no gradient"),
        (lambda x: x.log().sum(), {}, "finite at x0"),
        (rosenbrock, {"method": "SLSQP"}, "'SLSQP'"),
        (rosenbrock, {"tol": 0}, "above 0"),
        (rosenbrock, {"equalities": [{"type": "eq"}]}, "function of x"),
        (rosenbrock, {"inequalities": lambda x: x <= 1}, "comparison"),
        (rosenbrock, {"inequalities": lambda x: x.detach()}, "no gradient"),
    ],
)
def test_misuse_is_named(f, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        optim.minimize(f, [-1.0, 2.0], **options)
