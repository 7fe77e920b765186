"""`solve_ivp` and `odeint`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.integrate

from autodiff.core import Handler, Op, Operand, Tensor, using, wrap
from autodiff.errors import DtypeError
from autodiff.ops.shape.joining import cat, stack
from autodiff.scipy.callbacks import Run, as_one_tensor, values_of
from autodiff.scipy.integrate.collocation import Trajectory, shifted
from autodiff.scipy.integrate.jumps import decides_by_tracked, spread
from autodiff.transforms.implicit_function import implicit
from autodiff.transforms.programs import constant, is_tracked

# The tolerances that `odeint` has by default.
_ODEPACK_TOLERANCE = 1.49012e-8


def _real(y0: Any) -> Tensor:
    if (start := as_one_tensor(y0)).is_complex():
        raise DtypeError("only real differential equations have derivatives here: split the state into its two parts")
    return start


def _has_gradients(run: Run, f: Callable, times: np.ndarray, state: Callable[[int], np.ndarray]) -> bool:
    """A function may depend on a tracked value through a comparison alone, which `Trajectory` then looks into."""
    return run.is_tracked or decides_by_tracked(
        lambda i: f(float(times[i]), wrap(np.array(state(i)))), spread(len(times))
    )


def _states(trajectory: Trajectory, times: Tensor, values: np.ndarray) -> Tensor:
    """`Trajectory.at`, for times that may have gradients."""
    return shifted(trajectory.f, trajectory.at(values_of(times), values), constant(times), times)


def _event(f: Callable, condition: Callable, time: float, state: Tensor) -> tuple[Tensor, Tensor]:
    """The time and the state at which a condition is 0, as they move with all that the two functions use."""
    found = wrap(np.array([time]))

    def state_at(t: Tensor) -> Tensor:
        return shifted(f, state.unsqueeze(0), found, t)[0]

    moving = implicit(lambda t: condition(t[0], state_at(t)), found)
    return moving[0], state_at(moving)


def _watched(run: Run, event: Callable, args: tuple) -> Callable:
    """An event's function for SciPy, with the attributes that say what it does."""
    call = run.on_arrays(event, args, timed=True)
    vars(call).update({name: getattr(event, name) for name in ("terminal", "direction") if hasattr(event, name)})
    return call


class _TrackedInputs(Handler):
    """Collects the tracked tensors that ops are given."""

    def __init__(self) -> None:
        self.found: dict[int, Tensor] = {}

    def convert(self, op: Op, inputs: Sequence[Any]) -> Sequence[Any]:
        self.found |= {id(x): x for x in inputs if is_tracked(x)}
        return inputs


class _DenseOutput:
    """Stands for SciPy's `OdeSolution`, and gives states that have derivatives."""

    def __init__(self, run: Run, trajectory: Trajectory) -> None:
        self._run, self._trajectory, path = run, trajectory, trajectory.path
        self.ts, self.t_min, self.t_max = path.ts, path.t_min, path.t_max
        (self._rates, first), (_, second) = self._survey(), self._survey()
        # What both surveys have met was not made by them.
        self._closed_over = {key: x for key, x in first.items() if key in second}

    def _survey(self) -> tuple[np.ndarray, dict[int, Tensor]]:
        """The function's values at a few times, and the tracked tensors that it computes with, by id."""
        f, path = self._trajectory.f, self._trajectory.path
        with _TrackedInputs() as seen, using(grad=True):
            rates = [values_of(f(t, wrap(np.array(path(t))))) for t in np.linspace(self.t_min, self.t_max, 5).tolist()]
        return np.array(rates), seen.found

    def __call__(self, t: Operand) -> Any:
        rates, used = self._survey()
        if not (np.allclose(rates, self._rates, 1e-9, 0, equal_nan=True) and self._closed_over.keys() <= used.keys()):
            raise RuntimeError(
                "sol(t) calls the function again for its derivatives, but what that closes over has changed since "
                "solve_ivp ran, as a loop's variable does: pass such values in args=, or the times in t_eval="
            )
        times = as_one_tensor(t)
        states = _states(self._trajectory, times.reshape(-1), self._trajectory.path(values_of(times.reshape(-1))).T)
        return self._run.answer(states.t() if times.ndim else states[0])


def solve_ivp(
    fun: Callable,
    t_span: Sequence[Any],
    y0: Operand,
    method: Any = "RK45",
    t_eval: Operand | None = None,
    dense_output: bool = False,
    events: Callable | Sequence[Callable] | None = None,
    vectorized: bool = False,
    args: tuple | None = None,
    **options: Any,
) -> Any:
    """SciPy's result for y' = `fun(t, y, *args)`, from `y0` (n,) at the first time of `t_span` to its second.

    `y` (n, times), `t_events`, `y_events` and `sol(t)` have derivatives for `y0`, for the times, and for all that the
    functions use. They are as accurate as the solution, for which `rtol` is only 1e-3 by default.
    """
    run, args = Run(t_span, y0, t_eval, args), tuple(args or ())
    conditions = [events] if callable(events) else list(events or ())
    if "jac" in options:
        options["jac"] = run.helper(options["jac"], args, timed=True)
    found = scipy.integrate.solve_ivp(
        run.on_arrays(fun, args, timed=True),
        run.values(t_span),
        run.values(y0),
        method,
        None if t_eval is None else run.values(t_eval),
        True,
        None if events is None else [_watched(run, event, args) for event in conditions],
        vectorized,
        **options,
    )
    rates = run.on_tensors(fun, args)
    f = (lambda t, y: rates(t, y.unsqueeze(1)).reshape(-1)) if vectorized else rates
    if len(found.sol.ts) > 1 and _has_gradients(run, f, found.sol.ts, lambda i: found.sol(found.sol.ts[i])):
        trajectory = Trajectory(f, as_one_tensor(t_span[0]), _real(y0), found.sol, options.get("rtol", 1e-3))
        _differentiate(found, trajectory, t_span, t_eval, [run.on_tensors(event, args) for event in conditions])
        found.sol = _DenseOutput(run, trajectory) if dense_output else None
    found.t, found.y, found.sol = run.answer(found.t), run.answer(found.y), found.sol if dense_output else None
    if events is not None:
        found.t_events, found.y_events = ([*map(run.answer, each)] for each in (found.t_events, found.y_events))
    return found


def _differentiate(found: Any, trajectory: Trajectory, t_span: Any, t_eval: Any, conditions: list[Callable]) -> None:
    """Replace the times and the states in SciPy's result by tensors with derivatives."""
    n, count = len(trajectory.start), len(found.t)
    fixed = np.concatenate([found.t, *(found.t_events or ())])
    values = np.vstack([np.reshape(found.y, (n, -1)).T, *(y.reshape(-1, n) for y in found.y_events or ())])
    states = trajectory.at(fixed, values)
    last, at_events = as_one_tensor(t_span[1]) if found.status == 0 else None, iter(states[count:])
    for i, condition in enumerate(conditions):
        happened = found.t_events[i]
        if pairs := [_event(trajectory.f, condition, time, next(at_events)) for time in happened]:
            found.t_events[i], found.y_events[i] = map(stack, zip(*pairs, strict=True))
            if found.status == 1 and happened[-1] == trajectory.path.ts[-1]:
                last = pairs[-1][0]
    origins = wrap(fixed[:count])
    if t_eval is not None:
        times = as_one_tensor(t_eval)[:count]
    else:  # SciPy's own steps lie between the two ends
        ends = as_one_tensor(t_span[0]).reshape(1), origins[-1:] if last is None else last.reshape(1)
        times = cat([ends[0], origins[1:-1], ends[1]])
    found.t, found.y = times, shifted(trajectory.f, states[:count], origins, times).t() if count else found.y


def odeint(
    func: Callable,
    y0: Operand,
    t: Operand,
    args: tuple = (),
    Dfun: Callable | None = None,
    *,
    full_output: bool = False,
    tfirst: bool = False,
    **options: Any,
) -> Any:
    """The states (times, n) of y' = `func(y, t, *args)` at the times `t`, from `y0` (n,) at the first of them.

    They have derivatives for `y0`, for `t`, and for all that `func` uses. The options are `scipy.integrate.odeint`'s.
    """
    if not isinstance(args, tuple):
        raise TypeError(f"odeint: args must be a tuple, not a {type(args).__name__}")
    run = Run(y0, t, args)
    fun = func if tfirst else functools.partial(_time_first, func)
    jac = Dfun if tfirst or Dfun is None else functools.partial(_time_first, Dfun)
    on_arrays, start, times = run.on_arrays(fun, args, timed=True), np.atleast_1d(run.values(y0)), run.values(t)
    jac = run.helper(jac, args, timed=True)
    states, facts = scipy.integrate.odeint(on_arrays, start, times, (), jac, full_output=True, tfirst=True, **options)
    has_failed = not facts["message"].startswith(("Integration successful", "Nothing was done"))
    if has_failed and run.is_tracked:
        raise RuntimeError(f"odeint has failed, so its result has no derivatives. {facts['message']}")
    if times.size and not has_failed and _has_gradients(run, run.on_tensors(fun, args), times, states.__getitem__):
        # ODEPACK's own driver keeps nothing between the times, so the same method runs again for that.
        tolerances = {
            name: _ODEPACK_TOLERANCE if options.get(name) is None else options[name] for name in ("rtol", "atol")
        }
        with using(grad=False):
            again = scipy.integrate.solve_ivp(
                on_arrays,
                (times[0], times[-1]),
                start,
                "LSODA",
                dense_output=True,
                max_step=options.get("hmax") or np.inf,
                **tolerances,
            )
        _check_same(again, states, times, tolerances)
        given = as_one_tensor(t)
        trajectory = Trajectory(
            run.on_tensors(fun, args), given[0], _real(y0).reshape(-1), again.sol, tolerances["rtol"]
        )
        states = _states(trajectory, given, states)
    return (run.answer(states), facts) if full_output else run.answer(states)


def _time_first(function: Callable, t: Any, y: Any, *args: Any) -> Any:
    return function(y, t, *args)


def _check_same(again: Any, states: np.ndarray, times: np.ndarray, tolerances: dict[str, Any]) -> None:
    """Raise unless the second run has followed the first, since derivatives would otherwise be of another solution."""
    allowed = max(0.01, 100 * np.max(tolerances["rtol"])) * np.abs(states).max() + 100 * np.max(tolerances["atol"])
    if not again.success or not np.abs(again.sol(times).T - states).max() <= allowed:
        raise RuntimeError(
            "odeint: the solution has failed, or depends on the steps taken, so it has no reliable derivatives; "
            "tighten rtol and atol, limit hmax, or use solve_ivp"
        )
