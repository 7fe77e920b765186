"""What `ad.compile` costs and saves: the time to record a step, the steps that repay it, and the peak of memory."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import harness
import models
from parts import add_job, custom

JOBS = dict(models.JOBS)


def ode_fit(side, nn):
    """The four rates of Lotka and Volterra's equations, through 40 Runge-Kutta steps on two numbers."""

    def forward(model, state, h=0.05):
        def slope(state):
            (prey, hunters), (a, b, c, d) = state, model.rates
            return side.lib.stack([a * prey - b * prey * hunters, d * prey * hunters - c * hunters])

        states = []
        for _ in range(40):
            k1 = slope(state)
            k2 = slope(state + h / 2 * k1)
            k3 = slope(state + h / 2 * k2)
            k4 = slope(state + h * k3)
            states.append(state := state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
        return side.lib.stack(states)

    model = custom(nn, forward, rates=nn.Parameter(side.lib.tensor([1.2, 0.8, 2.5, 0.9])))
    return model, side.lib.ones(2), side.floats(40, 2).abs(), "Adam"


add_job(JOBS, ode_fit)


# In each side's process: its step.
_steps = []


def start(name, compiled, cache):
    """In a fresh process: the seconds that the first six steps take."""
    os.environ.update({"TAPEGRAD_CACHE": cache} if cache else {})
    _steps.append(JOBS[name](harness.Side("autodiff", compiled=compiled)))
    began = time.perf_counter()
    for _ in range(6):
        _steps[0]()
    return time.perf_counter() - began


def measure(seconds):
    """The seconds of a later step, and the peak in MB."""
    elapsed = harness.median_seconds(_steps[0], seconds)
    time.sleep(0.01)  # until the idle threads have stopped spinning
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def row(name, is_cold, seconds):
    """The two sides take turns, and each keeps its best round."""
    with contextlib.ExitStack() as stack:
        sides, starts = [], []
        for compiled in (False, True):
            cache = is_cold and stack.enter_context(tempfile.TemporaryDirectory())
            sides.append(stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
            starts.append(sides[-1].submit(start, name, compiled, cache).result())
        rounds = [[side.submit(measure, seconds).result() for side in sides] for _ in range(5)]
    (eager, eager_peak), (step, peak) = map(min, zip(*rounds, strict=True))
    extra = max(starts[1] - starts[0], 0)
    steps = f"{6 + extra / (eager - step):.0f}" if step < eager else "never"
    return f"| {name} | {eager * 1e3:.3g} | {step * 1e3:.3g} | {extra:.2f} | {steps} | {peak:.0f} | {eager_peak:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS))
    parser.add_argument("--cold", action="store_true", help="start each side with an empty cache of kernels")
    parser.add_argument("--seconds", type=float, default=0.1)
    options = parser.parse_args()
    print("| Model | Eager, ms | Compiled, ms | Extra at the start, s | Steps to repay | Peak, MB | Eager's, MB |")
    print("|---" * 7 + "|")
    for name in options.names:
        print(row(name, options.cold, options.seconds), flush=True)


if __name__ == "__main__":
    main()
