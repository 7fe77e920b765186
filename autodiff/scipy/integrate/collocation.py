"""The derivatives of an ODE's solution, as those of the root of Radau's collocation equations.

A step of length h from the state y has stages Y, at fixed fractions of it, with Y = y + h A f(Y). The last stage ends
the step. SciPy's solution meets these equations to within its tolerance, so `implicit` can differentiate it, with f
evaluated at all the stages of many steps at once. Solving for the transposed Jacobian is then the adjoint method.
Radau's rule has order 9 here, and damps stiff modes as they should be.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from autodiff.core import Tensor, using, without, wrap
from autodiff.core.levels import levels
from autodiff.kernels import tuning
from autodiff.ops.shape.joining import cat
from autodiff.scipy.callbacks import at_each, values_of
from autodiff.scipy.integrate.jumps import check_jumps, once_differentiable
from autodiff.transforms.batching import vmap
from autodiff.transforms.implicit_function import JacobianSolver, Solver, implicit
from autodiff.transforms.programs import Program, constant, direction, is_tracked
from autodiff.transforms.reverse import vjp

STAGES = 5
_ROOTS = np.append(legendre.legroots([0] * (STAGES - 1) + [-1, 1]).real[:-1], 1)
NODES = (_ROOTS + 1) / 2
# A[i, j] is the integral, up to node i, of the polynomial that is 1 at node j and 0 at the others.
A = legendre.legval(_ROOTS, legendre.legint(np.linalg.inv(legendre.legvander(_ROOTS, STAGES - 1)), lbnd=-1)).T / 2
# From a step's start and stages to the highest Legendre coefficient of the polynomial through them.
_HIGHEST = np.linalg.inv(legendre.legvander(np.append(-1, _ROOTS), STAGES))[-1]
_MOST_STEPS = 1_000_000


def _residual(stages: Tensor, starts: Tensor, lengths: Tensor, rates: Tensor) -> Tensor:
    """For stages and their rates (steps, STAGES, n), starts (steps, n) and lengths (steps,)."""
    return stages - starts.unsqueeze(1) - lengths.reshape(-1, 1, 1) * (wrap(A) @ rates)


class _ChainSolver:
    """The `Solver` for consecutive steps. Their Jacobian has a block for each, and each step starts from the last."""

    def __init__(self, rates: Program, lengths: np.ndarray) -> None:
        stages, times = rates.arguments
        steps, _, n = stages.shape
        with without(levels(), grad=True):
            pull = vjp(lambda stages: rates.of_arguments(stages, times), stages)[1]
            rows = vmap(pull)(wrap(np.eye(n)).reshape(n, 1, 1, n).expand(n, *stages.shape))[0].numpy()
        blocks = np.einsum("k,ij,akjb->kiajb", lengths, A, rows).reshape(steps, STAGES * n, STAGES * n)
        self.inverses = np.linalg.inv(np.eye(STAGES * n) - blocks)
        # How a step's stages, and its end, change with its start.
        self.carried = self.inverses.reshape(steps, STAGES * n, STAGES, n).sum(2)
        self.onward = np.ascontiguousarray(self.carried[:, -n:])

    def __call__(self, b: np.ndarray, transposed: bool) -> np.ndarray:
        steps, _, n = b.shape
        columns, links = b.reshape(steps, -1, 1), np.zeros((steps, n, 1))
        if not transposed:
            alone = self.inverses @ columns
            for k in range(1, steps):
                links[k] = alone[k - 1, -n:] + self.onward[k - 1] @ links[k - 1]
            return (alone + self.carried @ links).reshape(b.shape)
        alone = self.carried.mT @ columns
        for k in range(steps - 1, 0, -1):
            links[k - 1] = alone[k] + self.onward[k].T @ links[k]
        return (self.inverses.mT @ columns + self.inverses[:, -n:].mT @ links).reshape(b.shape)


class _Window:
    """Consecutive steps between the times `edges`, with their equations."""

    def __init__(self, f: Callable, edges: np.ndarray, stages: np.ndarray, times: np.ndarray) -> None:
        self.lengths = np.diff(edges)
        self.rates = Program(lambda y, t: _rates(f, t, y, False), wrap(stages), wrap(times))
        self.stages, self.times = self.rates.arguments
        if stages.shape[-1] <= tuning.DENSE_ODE_STATES:
            self.solve: Solver = _ChainSolver(self.rates, self.lengths)
        else:
            start = wrap(np.zeros(stages.shape[-1]))
            self.solve = JacobianSolver(Program(lambda y: self._residual(y, start, self.rates.constants), self.stages))

    def _residual(self, stages: Tensor, start: Tensor, captured: list[Tensor]) -> Tensor:
        starts = cat([start.unsqueeze(0), stages[:-1, -1]])
        return _residual(stages, starts, wrap(self.lengths), self.rates(stages, self.times, *captured))

    def probe(self, start: np.ndarray) -> np.ndarray:
        """One derivative of each step's start and stages, (steps, 1 + STAGES, n), given that of the first start."""
        forcing = self.lengths[:, None, None] * (A @ self.rates.drift())
        forcing[0] += start
        stages = self.solve(forcing, False)
        return np.concatenate([np.vstack([start, stages[:-1, -1]])[:, None], stages], 1)

    def ends(self, start: Tensor) -> Tensor:
        """The state after each step, with its derivatives."""
        return implicit(lambda y: self._residual(y, start, self.rates.captured), self.stages, solve=self.solve)[:, -1]


def _rates(f: Callable, times: Tensor, stages: Tensor, are_tracked: bool) -> Tensor:
    """f at times (steps, STAGES) and stages (steps, STAGES, n)."""
    rates = at_each(f, times.reshape(-1), stages.flatten(0, 1), are_tracked=are_tracked)
    return rates.reshape(*times.shape, -1).expand(stages.shape)


def shifted(f: Callable, states: Tensor, origins: Tensor, times: Tensor) -> Tensor:
    """The solutions through `states` (m, n) at `origins` (m,), at `times` that differ from those only in gradient.

    This is a step of length 0, whose Jacobian is the identity.
    """
    if not (is_tracked(origins) or is_tracked(times)):
        return states
    lengths = times - origins
    nodes = origins.unsqueeze(1) + lengths.unsqueeze(1) * wrap(NODES)
    stages = constant(states).unsqueeze(1).expand(-1, STAGES, -1)
    return implicit(lambda y: _residual(y, states, lengths, _rates(f, nodes, y, True)), stages, solve=unchanged)[:, -1]


def unchanged(b: np.ndarray, transposed: bool) -> np.ndarray:
    """The `Solver` for the identity."""
    return b


class Trajectory:
    """The solution of y' = f(t, y) from the state `start` (n,) at the time `origin`. SciPy's dense output is `path`."""

    def __init__(self, f: Callable, origin: Tensor, start: Tensor, path: Any, rtol: Any) -> None:
        self.f, self.origin, self.path = f, values_of(origin), path
        self.start = shifted(f, start.unsqueeze(0), origin.reshape(1), constant(origin).reshape(1))[0]
        # The very ends are left out, since an event may have stopped this run or the one before it on a jump.
        with using(grad=True):
            inner = np.clip(path.ts, *sorted(path.ts[[0, -1]] + 1e-6 * (path.ts[[-1, 0]] - path.ts[[0, -1]])))
            self.has_kink = check_jumps(lambda t: f(t, wrap(np.array(path(t))).requires_grad_()), inner)
        # A step's error is about twice the square of its highest coefficient.
        self.roughest = math.sqrt(np.clip(np.min(rtol), 1e-12, 1e-6) / 2)

    def at(self, times: np.ndarray, values: np.ndarray) -> Tensor:
        """The states (m, n) at constant times (m,), which SciPy has found to be `values`."""
        sign = -1 if self.path.ts[-1] < self.origin else 1
        if not times.size:
            return wrap(values)
        if (sign * (times - self.origin) < 0).any():
            raise ValueError("the solution has no derivatives before the time at which it starts")
        earlier = self.path.ts[sign * self.path.ts < (sign * times).max()]
        edges = sign * np.unique(sign * np.concatenate([[self.origin], earlier, times]))
        known = dict(zip(times.tolist(), values, strict=True))
        edges, states = self._follow(edges, known)
        wanted = states[wrap(np.searchsorted(sign * edges, sign * times))]
        return once_differentiable(wanted) if self.has_kink else wanted

    def _window(self, edges: np.ndarray, known: dict[float, np.ndarray]) -> _Window:
        times = edges[:-1, None] + np.diff(edges)[:, None] * NODES
        stages = np.ascontiguousarray(self.path(times.reshape(-1)).T).reshape(*times.shape, -1)
        for k, time in enumerate(edges[1:].tolist()):
            if time in known:
                stages[k, -1] = known[time]
        times[:, -1] = np.nextafter(edges[1:], edges[:-1])  # if f switches at an edge, this step has not seen it
        return _Window(self.f, edges, stages, times)

    def _follow(self, edges: np.ndarray, known: dict[float, np.ndarray]) -> tuple[np.ndarray, Tensor]:
        """The edges of steps that are short enough, and the state at each.

        SciPy chose its steps for the solution, whose derivatives may change faster, as they do at an equilibrium. So
        one arbitrary derivative is followed too, and steps are halved until it is smooth in each.
        """
        n, shortest = len(self.start), 1e-9 * abs(edges[-1] - edges[0])
        count = max(1, tuning.JACOBIAN_ELEMENTS // (STAGES * n) ** 2) if n <= tuning.DENSE_ODE_STATES else 1
        states, done = [self.start.unsqueeze(0)], 0
        derivative, largest = direction((n,)) * is_tracked(self.start), 0.0
        while done < len(edges) - 1:
            window = self._window(edges[done : done + count + 1], known)
            probe = window.probe(derivative)
            sizes = np.abs(probe).max((1, 2))
            scales = np.maximum.accumulate(np.append(largest, sizes))[1:]
            is_rough = np.abs(_HIGHEST @ probe).max(1) > self.roughest * (sizes + 1e-3 * scales)
            if (rough := np.flatnonzero(is_rough & (np.abs(window.lengths) > shortest))).size:
                edges = np.insert(edges, done + rough + 1, edges[done + rough] + window.lengths[rough] / 2)
                if len(edges) > _MOST_STEPS:
                    raise RuntimeError(f"the derivatives of this solution need over {_MOST_STEPS:,} steps")
                continue
            states.append(window.ends(states[-1][-1]))
            derivative, largest, done = probe[-1, -1], scales[-1], done + len(window.lengths)
        return edges, cat(states)
