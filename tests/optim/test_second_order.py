"""Newton, DFP, BFGS and L-BFGS, and their line searches, against PyTorch, SciPy and theory."""

import numpy as np
import pytest
import scipy.optimize

import autodiff as ad
import optim
from autodiff.trees import map_leaves
from optim.line_search import SEARCHES, Line, Point, Sample

NAMES = ["LBFGS", "BFGS", "DFP", "Newton"]
START = np.array([-1.2, 1.0, 0.3, -0.5])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def closure_of(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward(retain_graph=True)
        return value

    return closure


def run(name, f, start, steps=1, **options):
    x = ad.tensor(start, requires_grad=True)
    optimizer = getattr(optim, name)([x], **options)
    for _ in range(steps):
        optimizer.step(closure_of(optimizer, lambda: f(x)))
    return x.detach().numpy(), optimizer.state[x]


def fitting(library, seed, **options):
    """A small network with a complex weight and an unused one, its L-BFGS, and the closure."""
    rng = np.random.default_rng(seed)
    x, y = library.tensor(rng.normal(size=(20, 3))), library.tensor(rng.normal(size=20))
    values = [rng.normal(size=(3, 4)), rng.normal(size=4) + 1j * rng.normal(size=4), np.array(0.5), np.ones(2)]
    w, v, b, _ = parameters = [library.tensor(value, requires_grad=True) for value in values]
    optimizer = (optim if library is ad else library.optim).LBFGS(parameters, **options)
    closure = closure_of(optimizer, lambda: (((x @ w).tanh() @ v.real + b - y) ** 2).mean() + (v.abs() ** 2).sum() / 9)
    return parameters, optimizer, closure


def assert_same_parameters(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.detach().numpy(), other.detach().numpy(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.01, "max_iter": 6, "history_size": 3}, {"max_iter": 1}, {"max_eval": 4}, {"tolerance_change": 0.01}],
)
def test_lbfgs_takes_the_steps_of_pytorch(torch, seed, search, options):
    (ours, mine, my_closure), (theirs, other, other_closure) = (
        fitting(library, seed, line_search_fn=search, **options) for library in (ad, torch)
    )
    for _ in range(3 if options else 1):
        assert mine.step(my_closure).item() == pytest.approx(other.step(other_closure).item())
        assert_same_parameters(ours, theirs)
    assert mine.state_dict()["param_groups"] == other.state_dict()["param_groups"]
    for key in ("n_iter", "func_evals"):
        assert mine.state[ours[0]][key] == other.state[theirs[0]][key]


@pytest.mark.parametrize("lr", [1, 30, 1000])
def test_long_wolfe_searches_match_pytorch(torch, lr):
    options = {"lr": lr, "max_eval": 200, "line_search_fn": "strong_wolfe"}
    x = torch.tensor(START, requires_grad=True)
    optimizer = torch.optim.LBFGS([x], **options)
    optimizer.step(closure_of(optimizer, lambda: rosenbrock(x)))
    np.testing.assert_allclose(run("LBFGS", rosenbrock, START, **options)[0], x.detach().numpy(), atol=1e-6)


def test_lbfgs_continues_from_the_state_of_pytorch(torch):
    (ours, mine, my_closure), (theirs, other, other_closure) = (fitting(lib, 0, max_iter=5) for lib in (ad, torch))
    other.step(other_closure)
    saved = map_leaves(lambda x: x.numpy() if torch.is_tensor(x) else x, other.state_dict())
    mine.load_state_dict(saved)
    for parameter, value in zip(ours, theirs, strict=True):
        parameter.data.copy_(value.detach().numpy())
    mine.step(my_closure)
    other.step(other_closure)
    assert_same_parameters(ours, theirs)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", NAMES)
def test_each_finds_the_minimum_that_scipy_finds(rng, name, search):
    a = rng.normal(size=(12, 5))
    expected = scipy.optimize.minimize(lambda x: np.logaddexp(0, a @ x + 1).sum() + (x**4).sum(), np.ones(5), tol=1e-8)
    found, _ = run(
        name, lambda x: ((a @ x + 1).exp().log1p()).sum() + (x**4).sum(), np.ones(5), 3, line_search_fn=search
    )
    np.testing.assert_allclose(found, expected.x, atol=1e-4)


@pytest.mark.parametrize("name", ["BFGS", "DFP"])
def test_exact_searches_solve_a_quadratic_in_n_steps(rng, name):
    root, b = rng.normal(size=(4, 4)), rng.normal(size=4)
    a = root @ root.T + np.eye(4)
    found, state = run(name, lambda x: x @ (a @ x) / 2 - x @ b, START, max_iter=4, line_search_fn="exact")
    np.testing.assert_allclose(found, np.linalg.solve(a, b), atol=1e-10)
    assert np.linalg.eigvalsh(state["inverse_hessian"].numpy()).min() > 0


def test_the_bfgs_estimate_is_that_of_scipy():
    expected = scipy.optimize.BFGS()
    expected.initialize(4, "inv_hess")
    path = [run("BFGS", rosenbrock, START, max_iter=count)[0] for count in range(6)]
    for change, slopes in zip(
        np.diff(path, axis=0), np.diff([*map(scipy.optimize.rosen_der, path)], axis=0), strict=True
    ):
        expected.update(change, slopes)
    _, state = run("BFGS", rosenbrock, START, max_iter=6)
    np.testing.assert_allclose(state["inverse_hessian"].numpy(), expected.get_matrix(), atol=1e-10)


def test_a_newton_step_solves_the_system_of_scipys_hessian(rng):
    start = 1 + rng.uniform(0, 0.001, 40)
    expected = start - np.linalg.solve(scipy.optimize.rosen_hess(start), scipy.optimize.rosen_der(start))
    np.testing.assert_allclose(run("Newton", rosenbrock, start, max_iter=1, line_search_fn=None)[0], expected, 1e-12)


def test_newton_leaves_a_saddle_and_survives_a_singular_hessian():
    found, _ = run("Newton", lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2, np.array([1, 0.01, 7]))
    np.testing.assert_allclose(found, [0, 1, 7], atol=1e-5)


@pytest.mark.parametrize("step", [1e-4, 1, 1e3])
@pytest.mark.parametrize(("search", "level"), [("armijo", np.inf), ("strong_wolfe", 0.9), ("exact", 1e-6)])
def test_a_search_meets_its_conditions(search, level, step):
    def evaluate(step):
        x = START + step * direction
        return Sample(scipy.optimize.rosen(x), scipy.optimize.rosen_der(x), None)

    direction = -scipy.optimize.rosen_der(START)
    start = Point(0, 0, -direction @ direction, evaluate(0))
    found = SEARCHES[search](Line(evaluate, start, direction, 0), step, 50).step
    assert evaluate(found).value < start.sample.value + 1e-4 * found * start.slope
    assert abs(evaluate(found).gradient @ direction) <= -level * start.slope


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", NAMES)
def test_a_search_backs_out_of_where_the_loss_is_nan(name, search):
    found, _ = run(name, lambda x: (x - x.log() / 10).sum(), np.array([3.0, 0.5]), 5, line_search_fn=search)
    np.testing.assert_allclose(found, 0.1, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_closure_that_raises_in_a_search_leaves_the_last_iterate(name):
    x = ad.tensor(START, requires_grad=True)
    optimizer = getattr(optim, name)([x], line_search_fn="strong_wolfe")
    allowed = [1]
    with pytest.raises(IndexError):
        optimizer.step(closure_of(optimizer, lambda: allowed.pop() * rosenbrock(x)))
    assert x.tolist() == START.tolist()


@pytest.mark.parametrize("name", NAMES)
def test_misuse_is_named(name):
    x, make = ad.zeros(2, requires_grad=True), getattr(optim, name)
    with pytest.raises(ValueError, match="'wolf'"):
        make([x], line_search_fn="wolf")
    with pytest.raises(TypeError, match="needs a closure"):
        make([x]).step()
    with pytest.raises(TypeError, match="must return the loss"):
        make([x]).step(lambda: None)
    with pytest.raises(RuntimeError, match="backward"):
        make([x]).step(lambda: ((loss := x.exp().sum()), name == "Newton" and loss.backward())[0])
    with pytest.raises(FloatingPointError, match="inf"):
        run(name, lambda x: x.sqrt().sum(), np.zeros(2))


@pytest.mark.parametrize("name", NAMES)
def test_a_step_that_cannot_be_replayed_says_so_and_stays_right(name):
    x = ad.tensor(START, requires_grad=True)
    optimizer = getattr(optim, name)([x], max_iter=1)
    step = ad.compile(lambda: optimizer.step(closure_of(optimizer, lambda: rosenbrock(x))))
    with pytest.warns(Warning):
        for _ in range(5):
            step()
    np.testing.assert_allclose(x.tolist(), run(name, rosenbrock, START, 5, max_iter=1)[0], rtol=1e-9)
