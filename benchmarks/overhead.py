"""What one small op costs, forward plus backward, beside PyTorch; and how cost grows with the length of a program.

Run: python benchmarks/overhead.py [ops [PATTERN] | growth]
"""

import gc
import re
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


def written(lib: Any, x: Any, w: Any) -> Any:
    y = x.clone()
    y[1] = w[0]
    return y


# For each case: one step as a function of the library, x and w; how many ops that is; and the shapes that it runs on.
CASES: dict[str, tuple[Callable, int, list[tuple]]] = {
    "chain": (lambda lib, x, w: (x * w).tanh() * 0.01 + x, 4, [SCALAR, VECTOR]),
    "pow": (lambda lib, x, w: (x**2) ** 0.5, 2, [SCALAR, VECTOR]),
    "relu": (lambda lib, x, w: x.relu(), 1, [SCALAR, VECTOR]),
    "sigmoid": (lambda lib, x, w: x.sigmoid(), 1, [SCALAR, VECTOR]),
    "number first": (lambda lib, x, w: 1 / (2 - x), 2, [SCALAR, VECTOR]),
    "broadcast": (lambda lib, x, w: x + w[0], 2, [MATRIX]),
    "where": (lambda lib, x, w: lib.where(x > 0.4, x, w), 2, [VECTOR]),
    "clamp": (lambda lib, x, w: x.clamp(0, 1), 1, [VECTOR]),
    "cast": (lambda lib, x, w: x.double().float(), 2, [VECTOR]),
    "clone": (lambda lib, x, w: x.clone(), 1, [VECTOR]),
    "sum": (lambda lib, x, w: x.sum() * w, 2, [SCALAR, VECTOR]),
    "mean along": (lambda lib, x, w: x.mean(dim=1, keepdim=True) * w, 2, [MATRIX]),
    "amax": (lambda lib, x, w: x.amax(0) + w, 2, [MATRIX]),
    "norm": (lambda lib, x, w: x / x.norm(), 2, [VECTOR]),
    "cumsum": (lambda lib, x, w: x.cumsum(0) * w, 2, [VECTOR]),
    "index": (lambda lib, x, w: x[3] * w, 2, [VECTOR]),
    "slice": (lambda lib, x, w: x[:16], 1, [VECTOR]),
    "index by tensor": (lambda lib, x, w: x[ORDER[lib]], 1, [VECTOR]),
    "reshape": (lambda lib, x, w: x.reshape(4, 4).reshape(16), 2, [VECTOR]),
    "unsqueeze": (lambda lib, x, w: x.unsqueeze(0).squeeze(0), 2, [VECTOR]),
    "transpose": (lambda lib, x, w: x.transpose(0, 1), 1, [MATRIX]),
    "chunk and cat": (lambda lib, x, w: lib.cat(x.chunk(2)), 2, [VECTOR]),
    "stack": (lambda lib, x, w: lib.stack([x, w]).mean(0), 2, [VECTOR]),
    "matmul": (lambda lib, x, w: x @ w, 1, [MATRIX]),
    "matrix by vector": (lambda lib, x, w: (x @ w[0]) * w, 3, [MATRIX]),
    "dot": (lambda lib, x, w: (x @ w) * w, 2, [VECTOR]),
    "linear": (lambda lib, x, w: lib.nn.functional.linear(x, w), 1, [MATRIX]),
    "softmax": (lambda lib, x, w: x.softmax(-1), 1, [MATRIX]),
    "layer norm": (lambda lib, x, w: lib.nn.functional.layer_norm(x, (16,), w), 1, [VECTOR]),
    "add_": (lambda lib, x, w: (x * w).add_(w), 2, [VECTOR]),
    "item assignment": (written, 3, [VECTOR]),
}
ORDER = {lib: lib.arange(16).flip(0) for lib in (ad, torch)}


def seconds(run: Callable[[], Any]) -> float:
    """The processor time that one call takes on this thread, which does all the work on such small tensors."""
    start = time.thread_time()
    run()
    return time.thread_time() - start


def repeated(lib: Any, step: Callable, x: Any, w: Any, count: int = STEPS) -> Any:
    """The sum of x after `count` steps."""
    for _ in range(count):
        x = step(lib, x, w)
    return x.sum()


def inputs(lib: Any, shape: tuple, batch: tuple = (), **options: Any) -> list:
    """x and w, with values that keep a loop of steps in range."""
    return [lib.full((*batch, *shape), value, **options) for value in (0.5, 1 / max(shape, default=1))]


def by_backward(lib: Any, step: Callable, shape: tuple, count: int = STEPS) -> None:
    """Differentiate a loop of steps with `backward`."""
    repeated(lib, step, *inputs(lib, shape, requires_grad=True), count).backward()


def by_grad(lib: Any, step: Callable, shape: tuple) -> None:
    """Differentiate it with the `grad` transform."""
    lib.func.grad(partial(repeated, lib, step), argnums=(0, 1))(*inputs(lib, shape))


def twice(lib: Any, step: Callable, shape: tuple) -> None:
    """Differentiate it with `create_graph`, and then differentiate that."""
    x, w = inputs(lib, shape, requires_grad=True)
    (first,) = lib.autograd.grad(repeated(lib, step, x, w), x, create_graph=True)
    first.sum().backward()


def under_vmap(lib: Any, step: Callable, shape: tuple) -> None:
    """Differentiate it for a batch of four."""
    lib.func.vmap(partial(repeated, lib, step))(*inputs(lib, shape, (4,), requires_grad=True)).sum().backward()


def ops(pattern: str = "") -> None:
    """The best time for an op in each case. The libraries take turns, so that both see the same noise."""
    rows = [(name, shape, by_backward) for name, (_, _, shapes) in CASES.items() for shape in shapes]
    rows += [("chain", SCALAR, by_grad)]
    rows += [(name, CASES[name][2][-1], run) for run in (by_grad, twice, under_vmap) for name in ("chain", "matmul")]
    torch.set_num_threads(1)
    for name, shape, run in rows:
        step, count, _ = CASES[name]
        if re.search(pattern, label := f"{name} {shape} {run.__name__ if run is not by_backward else ''}"):
            rounds = [[seconds(partial(run, lib, step, shape)) for lib in (ad, torch)] for _ in range(ROUNDS)]
            ours, theirs = (min(times) / (count * STEPS) * 1e6 for times in zip(*rounds, strict=True))
            print(f"{label:26} {ours:6.2f} us, PyTorch {theirs:6.2f} us: {theirs / ours:4.1f}x")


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
    if "growth" not in sys.argv[1:2]:
        ops(*sys.argv[2:])
    if "ops" not in sys.argv[1:2]:
        growth()
