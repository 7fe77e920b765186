"""Minimising a plain function, under constraints by the augmented Lagrangian (Nocedal and Wright, chapter 17)."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import autodiff as ad
from autodiff.core import Operand, Tensor, using
from autodiff.core.levels import levels
from autodiff.transforms.boundary import as_argument, to_tensor
from autodiff.transforms.implicit_function import refusing
from autodiff.transforms.programs import Program, is_tracked
from autodiff.trees import leaves

from .line_search import SEARCHES
from .second_order import BFGS, DFP, Newton, ScaleFreeLBFGS

Constraints = Callable | Iterable[Callable]

_METHODS = {"bfgs": BFGS, "lbfgs": ScaleFreeLBFGS, "dfp": DFP, "newton": Newton}
_FIRST_PENALTY, _LAST_PENALTY, _ROUNDS = 10.0, 1e12, 100
# A descent is checked after this many iterations, and has run away if x has grown by this factor.
_STRETCH, _RUNAWAY = 10, 1e12


class KKT(NamedTuple):
    """By how much, at most, each Karush-Kuhn-Tucker condition fails. At a solution all are 0."""

    stationarity: float  # |∇f + μᵀ∇g + λᵀ∇h|
    primal_feasibility: float  # |h|, and g above 0
    dual_feasibility: float  # μ below 0
    complementarity: float  # |μᵢgᵢ|


class Solution(NamedTuple):
    """What `minimize` found. x and the multipliers are float64: tensors if `x0` was one, and else NumPy values.

    If the functions use tracked values, then these and `value` are tensors that have derivatives for those.
    """

    x: Any
    value: Any
    converged: bool
    iterations: int
    equality_multipliers: Any
    inequality_multipliers: Any
    kkt: KKT
    duality_gap: float


def _largest(values: Tensor) -> float:
    return float(np.abs(values.detach().numpy()).max(initial=0))


class _Problem:
    """A function and its constraints, the present x, and the multipliers: λ of h = 0, and μ of g ≤ 0."""

    def __init__(self, f: Callable, x0: Operand, equalities: Constraints, inequalities: Constraints) -> None:
        self.f, self.x0 = f, x0
        self.constraints = [[given] if callable(given) else list(given) for given in (equalities, inequalities)]
        if not all(callable(function) for functions in self.constraints for function in functions):
            raise TypeError(f"minimize: each constraint must be a function of x, got {self.constraints}")
        start = to_tensor(x0).detach()
        if start.is_complex():
            raise TypeError("minimize: x0 must be real; split complex numbers into their two parts")
        self.x = start.double().clone().requires_grad_()
        value, h, g = self.terms()
        if not all(term.isfinite().all() for term in (value, h, g)):
            raise ValueError(f"minimize: f and the constraints must be finite at x0, got {value}, {h} and {g}")
        self.lam, self.mu = ad.zeros_like(h), ad.zeros_like(g)

    def evaluate(self, functions: list[Callable], x: Tensor) -> Tensor:
        """What the functions give at x, as one vector. Each gets a copy, which it may overwrite."""
        results = [function(as_argument(x.clone(), self.x0)) for function in functions]
        parts = [part for result in results for part in (result if isinstance(result, list | tuple) else [result])]
        for part in parts:
            if not (isinstance(part, Tensor) and part.requires_grad):
                raise TypeError(
                    f"minimize: a function returned {part!r}, which has no gradient; compute it from x with tensor "
                    "ops, and write a constraint as a difference, not a comparison"
                )
        return ad.cat([ad.zeros(0, dtype=ad.float64), *(part.reshape(-1) for part in parts)])

    def _call(self, functions: list[Callable]) -> Tensor:
        if not (functions and levels()):
            return self.evaluate(functions, self.x)
        # The descent works on the tape, beneath the transforms that follow what the functions close over.
        return Program(functools.partial(self.evaluate, functions), self.x).of_arguments(self.x)

    def terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """f, h and g at x."""
        value = self._call([self.f])
        if value.shape != (1,) or value.is_complex():
            raise ValueError(f"minimize: f must return one real number, got {value.numel()} of {value.dtype}")
        return value[0], self._call(self.constraints[0]), self._call(self.constraints[1])

    def lagrangian(self, penalty: float = 0) -> Tensor:
        """f + λᵀh + μᵀg, augmented by ½·penalty·(‖h‖² + ‖g‖²). With a penalty, g counts no lower than -μ/penalty."""
        value, h, g = self.terms()
        if penalty:
            g = ad.maximum(g, -self.mu / penalty)
        for multipliers, excess in ((self.lam, h), (self.mu, g)):
            if excess.numel():
                value = value + (excess * (multipliers + penalty / 2 * excess)).sum()
        return value

    def update_multipliers(self, penalty: float) -> float:
        """Take a step of ascent on the dual function, and return the violation that drove it."""
        _, h, g = (term.detach() for term in self.terms())
        excess = ad.cat([h, ad.maximum(g, -self.mu / penalty)])
        self.lam, self.mu = self.lam + penalty * h, (self.mu + penalty * g).relu()
        return _largest(excess)

    def residuals(self) -> KKT:
        _, h, g = self.terms()
        (gradient,) = ad.autograd.grad(self.lagrangian(), self.x)
        return KKT(*map(_largest, (gradient, ad.cat([h, g.relu()]), (-self.mu).relu(), self.mu * g)))

    def move_to(self, x: Tensor) -> None:
        self.x = x.detach().clone().requires_grad_()


class _Descent(NamedTuple):
    """An unconstrained method, with its limit of iterations."""

    method: Any
    line_search: str
    max_iter: int

    def run(self, problem: _Problem, penalty: float, tol: float) -> tuple[int, bool]:
        """Move x down the augmented Lagrangian. Gives the number of iterations, and whether x ran away."""
        x, iterations, fresh = problem.x, 0, True
        bound = _RUNAWAY * (1 + _largest(x))
        optimizer = self.method([x], tolerance_grad=tol, tolerance_change=0, line_search_fn=self.line_search)
        optimizer.param_groups[0]["max_eval"] = 50 * _STRETCH

        def closure() -> Tensor:
            loss = problem.lagrangian(penalty)
            # Unlike `backward`, this leaves alone the gradients of tensors that f captures.
            (x.grad,) = ad.autograd.grad(loss, x, retain_graph=True)
            return loss

        while iterations < self.max_iter:
            before, counted = x.detach().clone(), optimizer.state[x].get("n_iter", 0)
            optimizer.param_groups[0]["max_iter"] = min(_STRETCH, self.max_iter - iterations)
            optimizer.step(closure)
            taken = optimizer.state[x]["n_iter"] - counted
            iterations += taken
            if _largest(x) > bound:
                return iterations, True
            stuck = ad.equal(x, before)
            if not taken or (stuck and fresh):
                break
            # What the method has learnt of the curvature may be what holds it up.
            if fresh := stuck:
                optimizer.state.clear()
        return iterations, False


def _dual_value(problem: _Problem, descent: _Descent, tol: float) -> float:
    """The lowest Lagrangian that descent finds, from beside x, since x itself may be a saddle point."""
    solution = problem.x.detach().clone()
    lowest = problem.lagrangian().item()
    nudge = np.random.default_rng(0).uniform(-0.01, 0.01, solution.shape)
    problem.move_to(solution + nudge * (1 + solution.abs()))
    if not math.isfinite(problem.lagrangian().item()):
        problem.move_to(solution)
    _, ran_away = descent.run(problem, 0, tol)
    return -math.inf if ran_away else min(lowest, problem.lagrangian().item())


def minimize(
    f: Callable,
    x0: Operand,
    *,
    equalities: Constraints = (),
    inequalities: Constraints = (),
    method: str = "bfgs",
    line_search: str = "strong_wolfe",
    tol: float = 1e-7,
    max_iter: int = 1000,
) -> Solution:
    """A local minimum of f(x) near `x0` (a tensor, an array or numbers), subject to h(x) = 0 and g(x) ≤ 0.

    equalities, inequalities: a function h or g, or several. Each gives a tensor of any shape, or a list of them, and
        each element has a multiplier in the Lagrangian L = f + λᵀh + μᵀg. They are met at the end, not on the way.
    method: "bfgs", "lbfgs" (for many unknowns), "dfp" or "newton". line_search: "strong_wolfe", "armijo" or "exact".
    tol: the result has `converged` if no KKT residual exceeds it. Check that: failure raises no error.
    max_iter: the limit of each unconstrained descent, of which constraints need several.

    The solution has derivatives for the tracked values that the functions use. They need one that is isolated and has
    converged, and else raise.

    The duality gap is f(x) − inf L at the multipliers found. Descent looks for that infimum, so where L is not
    convex the true gap may be larger. It is infinite if L is found to have no lower bound, and it can
    be below 0 by a multiplier times the infeasibility that remains.
    """
    for name, value, known in (("method", method, _METHODS), ("line_search", line_search, SEARCHES)):
        if value not in known:
            raise ValueError(f"minimize: {name} must be one of {list(known)}, got {value!r}")
    if not tol > 0 or max_iter < 1:
        raise ValueError(f"minimize: tol and max_iter must be above 0, got {tol} and {max_iter}")
    with using(grad=True, differentiating=()):
        problem = _Problem(f, x0, equalities, inequalities)
        found = _solution(problem, _Descent(_METHODS[method], line_search, max_iter), tol)
    return _with_derivatives(found, problem)


def _with_derivatives(found: Solution, problem: _Problem) -> Solution:
    """The solution as a root of the KKT equations, in which the constraints that have multipliers hold exactly."""
    x, lam, mu = (to_tensor(part) for part in (found.x, found.equality_multipliers, found.inequality_multipliers))
    functions = [problem.f, *problem.constraints[0], *problem.constraints[1]]
    results = [function(as_argument(x.clone(), problem.x0)) for function in functions]
    if not any(map(is_tracked, leaves(results))):
        return found
    active = mu.nonzero()[:, 0]
    # The positions of f, of h and of the active g, among all that the functions give.
    binding = ad.cat([ad.arange(1 + len(lam)), 1 + len(lam) + active])

    def lagrangian(unknowns: Tensor) -> Tensor:
        terms = problem.evaluate(functions, unknowns[: x.numel()].reshape(x.shape))[binding]
        return terms[0] + (terms[1:] * unknowns[x.numel() :]).sum()

    solve = None if found.converged else refusing("minimize has not converged")
    unknowns = ad.implicit(ad.grad(lagrangian), ad.cat([x.reshape(-1), lam, mu[active]]), solve=solve)
    flat, lam, of_active = unknowns.split([x.numel(), len(lam), len(active)])
    x, mu = flat.reshape(x.shape), ad.zeros_like(mu).index_add(0, active, of_active)
    value = to_tensor(problem.f(as_argument(x.clone(), problem.x0))).reshape(())
    x, value, lam, mu = (as_argument(part.clone(), problem.x0) for part in (x, value, lam, mu))
    return found._replace(x=x, value=value, equality_multipliers=lam, inequality_multipliers=mu)


def _solution(problem: _Problem, descent: _Descent, tol: float) -> Solution:
    constrained = bool(problem.lam.numel() or problem.mu.numel())
    iterations = _solve(problem, descent, tol) if constrained else descent.run(problem, 0, tol)[0]
    value, kkt = problem.terms()[0].item(), problem.residuals()
    found = [tensor.detach().clone() for tensor in (problem.x, problem.lam, problem.mu)]
    x, lam, mu = found if isinstance(problem.x0, Tensor) else [np.array(tensor.numpy())[()] for tensor in found]
    # Where L is linear, the slope that `tol` allows must not count as a way down without end.
    gap = value - _dual_value(problem, descent, 10 * tol) if constrained else 0.0
    return Solution(x, value, all(residual <= tol for residual in kkt), iterations, lam, mu, kkt, gap)


def _solve(problem: _Problem, descent: _Descent, tol: float) -> int:
    """Descend in x and ascend in the multipliers by turns, raising the penalty while progress is slow."""
    penalty, violation, stationarity, iterations = _FIRST_PENALTY, math.inf, math.inf, 0
    for _ in range(_ROUNDS):
        start = problem.x.detach().clone()
        taken, ran_away = descent.run(problem, penalty, tol / 10)
        iterations += taken
        if ran_away:
            problem.move_to(start)
            penalty *= 10
        else:
            before, violation = violation, problem.update_multipliers(penalty)
            kkt = problem.residuals()
            if max(kkt.primal_feasibility, kkt.complementarity) <= tol:
                # Only stationarity is left, which a higher penalty would make harder to reach.
                if not tol < kkt.stationarity < stationarity:
                    break
                stationarity = kkt.stationarity
            elif violation > before / 4:
                penalty *= 10
        if penalty > _LAST_PENALTY:
            break
    return iterations
