"""Plain NumPy programs, differentiated unchanged; and what must raise rather than drop a gradient."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.special

import autodiff as ad
import nn
from autodiff.transforms.boundary import as_argument

ROOT = Path(__file__).parents[2]
TIMES = np.linspace(0, 1, 6)


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def gaussian_process(x):
    kernel = np.exp(x[0] - np.subtract.outer(TIMES, TIMES) ** 2 / x[1] ** 2) + x[2] * np.eye(TIMES.size)
    lower = np.linalg.cholesky(kernel)
    whitened = np.linalg.solve(lower, np.sin(TIMES) - x[3])
    return whitened.dot(whitened) / 2 + np.log(np.diag(lower)).sum()


def heat_equation(x):
    u = np.zeros_like(x, shape=x.size + 2)
    u[1:-1] = x
    for _ in range(3):
        u[1:-1] += 0.2 * np.diff(u, 2) * u[1:-1]
    return np.trapezoid(u**2, TIMES)


def oscillator(x):
    position, speed = x[:2]
    first = position
    for _ in range(5):
        speed -= 0.1 * x[2] * np.sin(position)
        position += 0.1 * speed
    return position * first + x[0]


def swaps_and_sorts(x):
    y = x.copy()
    y[0], y[1] = y[1], y[0]
    z = y.flatten()
    z.sort()
    np.add.at(z, [0, 0, 2], y[1:] ** 2)
    square = np.outer(y, z)
    np.fill_diagonal(square, x**3)
    np.copyto(square, 2 * y, where=np.eye(4, k=1, dtype=bool))
    return (square @ TIMES[1:5]).std() + y[0]


def overwrites_what_backward_needs(x):
    y = np.exp(np.outer(x, x)).T
    row, total = y[1], np.sum(y * y)
    for i in range(1, 4):
        y[i] = np.sin(y[i - 1]) * y[i]
        row *= y[:, i]
        np.sqrt(1 + y * y, out=y)
        y[i, i] = y[0, i] ** 2
    return total + row @ y[2]


def writes_through_flat(x):
    square, saved = np.outer(x, x), copy.deepcopy({"x": x})
    square.flat[::5] += np.sin(x)
    square.T.flat[1:6] = x[:2]
    square.flat[-2] = x[0] ** 3
    saved["x"].flat = x[3]
    return np.linalg.det(square) + saved["x"] @ x


def overwrites_its_argument(x):
    x -= x.mean()
    x[0] *= x[1]
    return scipy.special.expit(x).prod()


@pytest.mark.parametrize(
    "f",
    [
        rosenbrock,
        gaussian_process,
        heat_equation,
        oscillator,
        swaps_and_sorts,
        overwrites_what_backward_needs,
        overwrites_its_argument,
        writes_through_flat,
    ],
)
def test_programs_under_every_transform(f):
    x, steps = np.array([0.9, 0.4, 0.7, 0.2]), 1e-6 * np.eye(4)

    def differences(g):
        return np.array([(g(x + step) - g(x - step)) / 2e-6 for step in steps])

    value, gradient = ad.value_and_grad(f)(x)
    assert value == pytest.approx(f(x.copy()))
    np.testing.assert_allclose(gradient, differences(f), rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(ad.hessian(f)(x), differences(ad.grad(f)), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(ad.jvp(f, (x,), (np.ones(4),))[1], gradient.sum(), atol=1e-12)
    np.testing.assert_allclose(ad.vmap(ad.grad(f))(np.stack([x, 2 * x])), [gradient, ad.grad(f)(2 * x)], atol=1e-12)
    assert x.tolist() == [0.9, 0.4, 0.7, 0.2]


def test_scipy_minimizes_with_our_derivatives():
    found = scipy.optimize.minimize(rosenbrock, np.zeros(5), jac=ad.grad(rosenbrock))
    np.testing.assert_allclose(found.x, 1, atol=1e-5)
    np.testing.assert_allclose(ad.hessian(rosenbrock)(found.x), scipy.optimize.rosen_hess(found.x))


def assigns_an_element(x):
    np.zeros(3)[0] = x[0]


def assigns_a_slice(x):
    np.zeros(3)[:] = x


def adds_in_place(x):
    total = np.zeros(3)
    total += x


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (assigns_an_element, "drop the gradient|with a sequence"),
        (assigns_a_slice, "drop the gradient"),
        (adds_in_place, r"add would drop the gradient.*array \+= tensor"),
        (lambda x: np.array([x[0], x[1]]), "drop the gradient"),
        (lambda x: np.sum([x, x]), "drop the gradient"),
        (np.asarray, "drop the gradient"),
        (lambda x: math.exp(x[0]), "drop the gradient"),
        (np.unwrap, "numpy.unwrap would drop"),
        (scipy.special.kei, "kei would drop"),
        (np.subtract.reduce, "subtract.reduce would drop"),
        (lambda x: np.sum(x, initial=1), "numpy.sum would drop.*initial"),
        (lambda x: np.pad(x, 1, "mean"), "numpy.pad would drop.*mode='mean'"),
        (lambda x: np.exp(x, where=x > 0), "exp would drop.*where"),
        (lambda x: np.copyto(np.zeros(3), x), "copyto would drop"),
        (lambda x: np.add.at(np.zeros(3), [0, 1, 1], x), "add.at would drop"),
    ],
)
def test_what_would_drop_a_gradient_raises(f, message):
    x = np.ones(3)
    for run in (
        lambda: f(ad.tensor(x, requires_grad=True)),
        lambda: ad.grad(f)(x),
        lambda: ad.jvp(f, (x,), (x,)),
        lambda: ad.hessian(f)(x),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            run()


def test_numpy_computes_the_rest_where_no_gradient_is_lost():
    x, total = ad.tensor([1.0, 8.0]), np.zeros(2)
    total += x
    assert type(total) is np.ndarray and total.tolist() == [1, 8]
    np.testing.assert_array_equal(np.unwrap(x), np.unwrap(x.numpy()))
    assert np.sum(x, initial=1) == 10
    with ad.no_grad():
        assert np.unique(x.requires_grad_()).tolist() == [1, 8]


def test_plain_tensors_stay_plain_and_keep_float32():
    x = ad.tensor([1.0, 3.0], requires_grad=True)
    for y in (np.float64(2) * x, np.arange(2) * x, np.exp(x), np.std(x), np.where(x > 2, x, 0.5), np.clip(x, 0, 2)):
        assert type(y) is ad.Tensor and y.dtype == ad.float32 and y.requires_grad
    assert np.std(x).item() == 1
    assert np.result_type(x, np.int8) == np.float32
    assert ad.get_default_dtype() == ad.float32


def test_the_library_sees_a_plain_tensor(rng):
    x, layer = rng.standard_normal((3, 3)), nn.GRU(3, 2).double()

    def f(x):
        return ad.std(x) + ad.transpose(x, 0, 1)[0, 1] + x.max(dim=1).values.sum() + layer(x)[0].sum()

    np.testing.assert_allclose(ad.grad(f)(x).tolist(), ad.grad(f)(ad.tensor(x)).tolist())


def test_a_captured_tensor_keeps_its_class():
    weights = ad.ones(2, dtype=ad.float64)
    ad.grad(lambda x: np.atleast_1d(x, weights)[1] @ x)(np.ones(2))
    assert type(weights) is ad.Tensor


def test_the_tables_load_on_first_use():
    check = "import sys, autodiff; sys.exit('autodiff.numpy.calls' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=False).returncode == 0


@pytest.mark.filterwarnings("ignore:.*compile")
@pytest.mark.parametrize("f", [rosenbrock, heat_equation, swaps_and_sorts, overwrites_what_backward_needs])
def test_a_compiled_gradient_follows_its_argument(f, rng):
    step = ad.compile(lambda x: ad.grad(lambda x: f(as_argument(x.clone(), 0.0)))(x))
    for x in rng.uniform(0.1, 0.9, (5, 4)):
        np.testing.assert_allclose(step(ad.tensor(x)).numpy(), ad.grad(f)(x))


def test_the_widest_complex_numbers_have_a_real_part():
    z = np.array([1 + 2j], np.clongdouble)
    assert ad.grad(lambda z: np.real(np.sum(z**2)))(z) == 2 - 4j
