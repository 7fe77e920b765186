"""Roots and fixed points. SciPy finds them, and `implicit` gives them their derivatives."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from autodiff.core import Operand
from autodiff.scipy.callbacks import Run, as_one_tensor, values_of
from autodiff.scipy.calls import rest_of
from autodiff.transforms.implicit_function import JacobianSolver, Solver, refusing, with_derivatives
from autodiff.transforms.programs import Program

__all__ = ["bisect", "brenth", "brentq", "fixed_point", "fsolve", "newton", "ridder", "root"]
__getattr__ = rest_of(scipy.optimize)


def _packed(args: Any) -> tuple:
    return args if isinstance(args, tuple) else (args,)


def _if_at_root(name: str, tolerance: float, program: Program) -> Solver:
    """SciPy also reports success at a jump, at a pole, or at the least squares. From those, Newton's step is long."""
    solver, x = JacobianSolver(program), program.arguments[0].numpy()

    @functools.cache
    def is_root() -> bool:
        step = solver(program.result.numpy(), False)
        return bool(np.abs(step).max() <= max(0.01, 10 * tolerance) * (1 + np.abs(x).max()))

    refuse = refusing(f"{name} has stopped where the function is not 0")
    return lambda b, transposed: (solver if is_root() else refuse)(b, transposed)


def _answer(run: Run, residual: Callable, x: Any, has_converged: Any, name: str, tolerance: float | None) -> Any:
    if not run.is_tracked:
        return run.answer(x)
    solver: Callable[[Program], Solver] = functools.partial(_if_at_root, name, tolerance or 0)
    if not np.all(has_converged):
        solver = lambda _: refusing(f"{name} has not converged")  # noqa: E731
    return run.answer(with_derivatives(residual, as_one_tensor(x), solver))


def _in_bracket(name: str) -> Callable:
    def find(
        f: Callable,
        a: Operand,
        b: Operand,
        args: Any = (),
        xtol: float = 2e-12,
        rtol: float = 4 * np.finfo(float).eps,
        maxiter: int = 100,
        full_output: bool = False,
        disp: bool = True,
    ) -> Any:
        run, args = Run(a, b, args), _packed(args)
        search = functools.partial(getattr(scipy.optimize, name), run.on_arrays(f, args), values_of(a), values_of(b))
        x, report = search(xtol=xtol, rtol=rtol, maxiter=maxiter, full_output=True, disp=disp)
        report.root = _answer(run, run.on_tensors(f, args), x, report.converged, name, max(xtol, rtol))
        return (report.root, report) if full_output else report.root

    find.__name__ = find.__qualname__ = name
    find.__doc__ = f"The number x between a and b at which `f(x, *args)` is 0, as `scipy.optimize.{name}` finds it."
    return find


bisect, brenth, brentq, ridder = map(_in_bracket, ("bisect", "brenth", "brentq", "ridder"))


def newton(
    func: Callable,
    x0: Operand,
    fprime: Callable | None = None,
    args: tuple = (),
    tol: float = 1.48e-8,
    maxiter: int = 50,
    fprime2: Callable | None = None,
    x1: Operand | None = None,
    rtol: float = 0.0,
    full_output: bool = False,
    disp: bool = True,
) -> Any:
    """A root near `x0` of `func(x, *args)`, which acts on each element apart, by the secant or Newton's method."""
    run, start = Run(x0, args), values_of(x0)
    slopes = {"fprime": run.helper(fprime, args), "fprime2": run.helper(fprime2, args), "x1": run.helper(x1)}
    options = {"tol": tol, "maxiter": maxiter, "rtol": rtol, "full_output": True, "disp": disp}
    found = scipy.optimize.newton(run.on_arrays(func, args), start, **slopes, **options)
    has_converged = found[1] if start.size > 1 else found[1].converged
    x = _answer(run, run.on_tensors(func, args), found[0], has_converged, "newton", max(tol, rtol))
    if not full_output:
        return x
    return found._replace(root=x) if start.size > 1 else (x, found[1])


def root(
    fun: Callable,
    x0: Operand,
    args: Any = (),
    method: str = "hybr",
    jac: Callable | bool | None = None,
    tol: float | None = None,
    callback: Callable | None = None,
    options: dict | None = None,
) -> Any:
    """SciPy's result for the equations `fun(x, *args) = 0`, of which there are as many as unknowns.

    Its `x` has derivatives. If `success` is false, asking for them raises.
    """
    run, args, both = Run(x0, args), _packed(args), fun
    if jac and not callable(jac):
        fun, jac = (lambda *given: both(*given)[0]), (lambda *given: both(*given)[1])
    found = scipy.optimize.root(
        run.on_arrays(fun, args), values_of(x0), (), method, run.helper(jac, args), tol, callback, options
    )
    found.x = _answer(run, run.on_tensors(fun, args), found.x, found.success, "root", tol)
    return found


def fsolve(
    func: Callable,
    x0: Operand,
    args: Any = (),
    fprime: Callable | None = None,
    full_output: bool = False,
    **options: Any,
) -> Any:
    """The vector x near `x0` at which `func(x, *args)` is 0. The other options are `scipy.optimize.fsolve`'s."""
    run, args = Run(x0, args), _packed(args)
    x, facts, status, message = scipy.optimize.fsolve(
        run.on_arrays(func, args), values_of(x0), (), run.helper(fprime, args), True, **options
    )
    if status == 0:
        raise TypeError(message)
    if status != 1 and not full_output:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    x = _answer(run, run.on_tensors(func, args), x, status == 1, "fsolve", options.get("xtol"))
    return (x, facts, status, message) if full_output else x


def fixed_point(
    func: Callable, x0: Operand, args: tuple = (), xtol: float = 1e-8, maxiter: int = 500, method: str = "del2"
) -> Any:
    """The x, in the shape of `x0`, that equals `func(x, *args)`. It raises if the iteration does not converge."""
    run = Run(x0, args)
    x = scipy.optimize.fixed_point(run.on_arrays(func, args), values_of(x0), (), xtol, maxiter, method)
    step = run.on_tensors(func, args)
    return _answer(run, lambda x: step(x) - x, x, True, "fixed_point", xtol)
