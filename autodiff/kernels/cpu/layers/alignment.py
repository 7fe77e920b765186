"""The sums over paths of connectionist temporal classification, with a lane for each state."""

import math

from autodiff.kernels.cpu.loops.copying import dense
from autodiff.kernels.cpu.runtime import Buffer, Plan, kernel, planner, share
from autodiff.kernels.cpu.simd import Pointer, Vector, exp, lanes, lanewise, load, log, maximum, store, where
from autodiff.kernels.tuning import ALIGNMENT_COST


@lanewise
def _arriving(stays: Vector, moves: Vector, skips: Vector) -> Vector:
    top = maximum(maximum(stays, moves), skips)
    shift = where(abs(top) == math.inf, 0, top)
    return shift + log(exp(stays - shift) + exp(moves - shift) + exp(skips - shift))


@kernel
def follow_paths(part: int, parts: int, inputs: tuple, out: Pointer, scratch: Pointer, sizes: tuple, way: int) -> None:
    """Two rows of `scratch` take turns to hold the chances so far, with two impossible states at either end."""
    (emitted, tolls, durations, starts), (steps, count, states) = inputs, sizes
    first, stop = share(count, part, parts)
    for n in range(first, stop):
        before, duration = scratch + 2 * part * (states + 4), durations[n]
        after = before + (states + 4)
        for s in range(2 * (states + 4)):
            before[s] = -math.inf
        before[2 + starts[n]] = 0
        for turn in range(steps + 1):
            row = ((turn if way > 0 or turn >= duration else duration - 1 - turn) * count + n) * states
            for s in range(0, states, lanes(out)):
                here, left = before + 2 + s, states - s
                skips = load(here - 2 * way, left) + load(tolls + n * states + s, left)
                chances = _arriving(load(here, left), load(here - way, left), skips)
                store(out + row + s, chances, left)
                if turn < duration:
                    store(after + 2 + s, chances + load(emitted + row + s, left), left)
            if turn < duration:
                before, after = after, before


@planner
def path_sums(
    plan: Plan, emitted: Buffer, tolls: Buffer, durations: Buffer, starts: Buffer, *, reverse: bool
) -> Buffer:
    """The log chances (T + 1, N, S) of arriving in each state, given those (T, N, S) of what the states emit.

    A path leaves its sequence's state in `starts`. At each step it stays, moves on by one state, or moves by two and
    adds that state's entry of `tolls` (N, S). With `reverse`, it runs back through both steps and states. The rows from
    a sequence's duration on all hold the arrivals after its last step.
    """
    steps, count, states = emitted.shape
    out = plan.output((steps + 1, count, states), emitted.dtype)
    parts = plan.parts(ALIGNMENT_COST * emitted.size, most=count)
    inputs = tuple([dense(plan, x) for x in (emitted, tolls, durations, starts)])
    scratch = plan.scratch((parts, 2, states + 4), emitted.dtype)
    plan.launch(follow_paths, parts, inputs, out, scratch, emitted.shape, -1 if reverse else 1)
    return out
