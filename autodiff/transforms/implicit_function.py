"""Differentiating the solution of an equation, however it was found: the implicit function theorem.

If F(x, θ) = 0, then dx = -J⁻¹ (∂F/∂θ) dθ, where J = ∂F/∂x. One op gives x, and its rule solves a system in J. That
is a second op, whose rule solves another such system. So the two give every order, and forward mode by transposition.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes
from autodiff.core import Operand, Primitive, Tensor, without, wrap
from autodiff.core.levels import levels, pull_through
from autodiff.errors import DtypeError, InputError
from autodiff.kernels import no_gpu_form, tuning
from autodiff.transforms.boundary import as_argument, like_inputs, to_tensor
from autodiff.transforms.forward import jvp
from autodiff.transforms.jacobians import jacrev
from autodiff.transforms.programs import Program, constant, is_tracked
from autodiff.transforms.reverse import vjp

__all__ = ["implicit"]
# From an array b in the shape of x, and whether J is transposed, to the u with J u = b.
Solver = Callable[[np.ndarray, bool], np.ndarray]


class JacobianSolver:
    """The `Solver` for the Jacobian of a program's result in its one argument: by its inverse, or if large by GMRES."""

    def __init__(self, program: Program) -> None:
        self.function, (self.x,) = program.of_arguments, program.arguments
        floats = [x.dtype for x in (self.x, *program.constants) if x.dtype in dtypes.FLOATING and x.ndim]
        self.epsilon = max(float(dtypes.finfo(dtype).eps) for dtype in (self.x.dtype, *floats))

    def __call__(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        with without(levels(), grad=True):
            if b.size > tuning.INVERTED_UNKNOWNS and "_inverse" not in vars(self):
                u, has_converged = self._iterate(b.reshape(-1), transposed)
                if has_converged:
                    return u.reshape(b.shape)
                if b.size > tuning.MOST_INVERTED_UNKNOWNS:
                    raise RuntimeError(f"implicit: GMRES has not converged on {b.size} unknowns; pass solve=")
            return ((self._inverse.T if transposed else self._inverse) @ b.reshape(-1)).reshape(b.shape)

    @cached_property
    def _inverse(self) -> np.ndarray:
        jacobian = jacrev(self.function)(self.x).double().numpy().reshape(self.x.numel(), -1)
        # Once rows and columns are scaled, a large condition number is no matter of the user's units.
        with np.errstate(all="ignore"):
            rows = np.abs(jacobian).max(1, keepdims=True)
            columns = np.abs(jacobian / rows).max(0)
            scaled = jacobian / rows / columns
        if not np.isfinite(scaled).all() or np.linalg.cond(scaled, 1) > 0.1 / np.finfo(float).eps:
            raise np.linalg.LinAlgError(
                "the solution has no derivative, since the Jacobian of its equations is singular or not finite there: "
                "it may be a double root, or one of a line of solutions"
            )
        return np.linalg.inv(scaled) / columns[:, None] / rows.T

    @cached_property
    def _pull(self) -> Callable:
        return vjp(self.function, self.x)[1]

    def _iterate(self, b: np.ndarray, transposed: bool) -> tuple[np.ndarray, bool]:
        from scipy.sparse.linalg import LinearOperator, gmres

        def times(v: np.ndarray) -> np.ndarray:
            given = wrap(v.astype(self.x.dtype).reshape(self.x.shape))
            product = self._pull(given)[0] if transposed else jvp(self.function, (self.x,), (given,))[1]
            return product.numpy().astype(float).reshape(-1)

        operator = LinearOperator((b.size, b.size), times, dtype=float)
        u, failure = gmres(operator, b.astype(float), rtol=self.epsilon**0.7, restart=100, maxiter=20)
        return u, not failure


def refusing(reason: str) -> Solver:
    """The `Solver` for what is no solution, which raises once a derivative is asked for."""

    def refuse(b: np.ndarray, transposed: bool) -> np.ndarray:
        raise RuntimeError(f"{reason}, so its result has no derivative; start nearer, or loosen the tolerance")

    return refuse


class _Equation(NamedTuple):
    residual: Program
    solve: Solver


def _solution(*captured: np.ndarray, equation: _Equation) -> np.ndarray:
    return np.array(equation.residual.arguments[0]._array)


def _pull_solution(g: Tensor, out: Tensor, captured: list, needs: tuple, equation: _Equation) -> list:
    multipliers = _SOLVE(g, out, *captured, equation=equation, transposed=True)
    return pull_through(partial(equation.residual, out), captured, needs, -multipliers)


def _implicit_solve(b: np.ndarray, *point: np.ndarray, equation: _Equation, transposed: bool) -> np.ndarray:
    """J⁻¹ b. The `point`, which is x and what was captured, is here only to get gradients."""
    if not np.isfinite(b).all() or not b.any():  # forward mode first pulls zeros
        return np.full_like(b, np.nan if b.any() else 0)
    u = np.array(equation.solve(np.array(b), transposed), b.dtype)
    if u.shape != b.shape:
        raise InputError(f"implicit: solve gave shape {u.shape} for a right-hand side of shape {b.shape}")
    return u


def _pull_solve(g: Tensor, out: Tensor, point: list, needs: tuple, equation: _Equation, transposed: bool) -> list:
    """As for any linear system, the gradient for J is minus an outer product of two solutions."""
    for_b = _SOLVE(g, *point, equation=equation, transposed=not transposed)
    left, right = (out, for_b) if transposed else (for_b, out)

    def left_times_jacobian(x: Tensor, *captured: Tensor) -> Tensor:
        return pull_through(lambda x: equation.residual(x, *captured), [x], [True], left)[0]

    for_point = pull_through(left_times_jacobian, point, needs[1:], -right) if any(needs[1:]) else [None] * len(point)
    return [for_b if needs[0] else None, *for_point]


# They are not built in, since what they run is a user's code.
_SOLUTION = Primitive(_solution, {}, joint=_pull_solution, built_in=False)
_SOLVE = Primitive(_implicit_solve, {}, joint=_pull_solve, built_in=False)


def implicit(residual: Callable[[Any], Any], solution: Operand, *, solve: Solver | None = None) -> Any:
    """`solution`, with the derivatives of every order that it has as the x for which `residual(x)` is 0.

    Find the solution in any way, without gradients. Those then flow to every tracked value that `residual` uses.

        root = ad.implicit(lambda x: x**3 - a, a.item() ** (1 / 3))

    residual: gives as many numbers as x has. It is called once, now, and is trusted to be 0.
    solve: `solve(b, transposed)` gives the array u with J u = b, or Jᵀ u = b, where J is the residual's Jacobian for x.
        By default J is inverted if it is small, and else solved for by GMRES. A complex x needs `solve`, and a
        holomorphic residual.
    """
    if (dtype := to_tensor(solution).dtype) not in (dtypes.FLOATING if solve is None else dtypes.INEXACT):
        raise DtypeError(f"implicit: the solution must hold real floats, not {dtype}")
    return with_derivatives(residual, solution, lambda program: solve or JacobianSolver(program))


def with_derivatives(residual: Callable[[Any], Any], solution: Operand, solver: Callable[[Program], Solver]) -> Any:
    """`implicit`, where `solver` makes the `Solver` from the residual's program."""
    x = constant(to_tensor(solution)).clone()
    if not x.is_cpu:
        raise no_gpu_form("implicit")

    def checked(x: Tensor) -> Tensor:
        value = to_tensor(residual(as_argument(x.clone(), solution)))
        if value.numel() != x.numel() or not dtypes.can_cast(value.dtype, x.dtype):
            raise InputError(f"implicit: got {value.numel()} equations in {value.dtype} for {x.numel()} real unknowns")
        return value.reshape(x.shape).to(x.dtype)

    program = Program(checked, x)
    if any(map(is_tracked, program.captured)):
        x = _SOLUTION(*program.captured, equation=_Equation(program, solver(program)))
    return like_inputs(as_argument(x, solution), solution)
