"""What one small op costs, forward plus backward, beside PyTorch; and how cost grows with the length of a program.

Run: python benchmarks/overhead.py [ops] [growth]
"""

import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import autodiff as ad

STEPS = 100
ROUNDS = 15
SCALAR, VECTOR, MATRIX = (), (16,), (4, 4)

# For each case: one step as a function of x and w, how many ops that is, and the shapes that it runs on.
CASES: dict[str, tuple[Callable, int, list[tuple]]] = {
    "chain": (lambda x, w: (x * w).tanh() * 0.01 + x, 4, [SCALAR, VECTOR]),
    "pow": (lambda x, w: (x**2) ** 0.5, 2, [SCALAR, VECTOR]),
    "relu": (lambda x, w: x.relu(), 1, [SCALAR, VECTOR]),
    "sigmoid": (lambda x, w: x.sigmoid(), 1, [SCALAR, VECTOR]),
    "sum": (lambda x, w: x.sum() * w, 2, [SCALAR, VECTOR]),
    "index": (lambda x, w: x[3] * w, 2, [VECTOR]),
    "slice": (lambda x, w: x[:16], 1, [VECTOR]),
    "reshape": (lambda x, w: x.reshape(4, 4).reshape(16), 2, [VECTOR]),
    "matmul": (lambda x, w: x @ w, 1, [MATRIX]),
}


def seconds(run: Callable[[], Any]) -> float:
    """The time that one call takes."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def repeated(step: Callable, x: Any, w: Any, count: int = STEPS) -> Any:
    """The sum of x after `count` steps."""
    for _ in range(count):
        x = step(x, w)
    return x.sum()


def by_backward(lib: Any, step: Callable, shape: tuple, count: int = STEPS) -> None:
    """Differentiate a loop of steps with `backward`."""
    x, w = (lib.full(shape, value, requires_grad=True) for value in (0.5, 1 / max(shape, default=1)))
    repeated(step, x, w, count).backward()


def by_grad(lib: Any, step: Callable, shape: tuple) -> None:
    """Differentiate a loop of steps with the `grad` transform."""
    x, w = (lib.full(shape, value) for value in (0.5, 1 / max(shape, default=1)))
    lib.func.grad(partial(repeated, step), argnums=(0, 1))(x, w)


def compare(name: str, run: Callable, ops: int) -> None:
    """Print the best time per op of each library. They take turns, so that both see the same noise."""
    rounds = [[seconds(partial(run, lib)) for lib in (ad, torch)] for _ in range(ROUNDS)]
    ours, theirs = (min(times) / ops * 1e6 for times in zip(*rounds, strict=True))
    print(f"{name:24} {ours:6.2f} us, PyTorch {theirs:6.2f} us: {theirs / ours:4.1f}x")


def ops() -> None:
    """The cost of each op in `CASES`."""
    for name, (step, count, shapes) in CASES.items():
        for shape in shapes:
            compare(f"{name} {shape}", partial(by_backward, step=step, shape=shape), count * STEPS)
    step, count, shapes = CASES["chain"]
    for shape in shapes:
        compare(f"chain {shape} by grad", partial(by_grad, step=step, shape=shape), count * STEPS)


def long_chain(nodes: int) -> None:
    """Differentiate a scalar program of so many nodes."""
    step, count, _ = CASES["chain"]
    by_backward(ad, step, SCALAR, nodes // count)


def reads(length: int) -> None:
    """Differentiate a loop that reads x[t]."""
    x = ad.ones(length, 16, requires_grad=True)
    sum(x[t] for t in range(length)).sum().backward()


def writes(length: int) -> None:
    """Differentiate a loop that writes y[t]."""
    x, y = ad.ones(16, requires_grad=True), ad.zeros(length, 16)
    for t in range(length):
        y[t] = x
    y.sum().backward()


def growth() -> None:
    """Time and peak memory for each step of a program. Both stay level if its cost is linear."""
    gc.freeze()  # or each full collection walks all that importing PyTorch made
    for run, lengths in ((long_chain, (10**5, 10**6)), (reads, (10**3, 10**4, 10**5)), (writes, (10**3, 10**4, 10**5))):
        run(lengths[0])
        for length in lengths:
            taken = seconds(partial(run, length))
            gc.disable()
            uncollected = seconds(partial(run, length))
            gc.enable()
            tracemalloc.start()
            run(length)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            times = f"{taken / length * 1e6:6.2f} us ({uncollected / length * 1e6:.2f} without gc)"
            print(f"{run.__name__:10} {length:9,} steps: {times}, {peak / length:5.0f} bytes each")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["ops", "growth"]:
        {"ops": ops, "growth": growth}[section]()
