"""Time the same jobs on tapegrad and on PyTorch, each library in a process of its own, taking turns.

A table is a module with `JOBS`, a dict from a name to `make(side)`, which returns the function to time. PyTorch's
time is the best over its sides: fused optimizers always, and images in either memory format.
"""

import argparse
import dataclasses
import importlib
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np


@dataclasses.dataclass
class Side:
    """A library, and how to use it."""

    name: str
    channels_last: bool = False
    compiled: bool = False
    made_images: bool = False

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(0)

    @property
    def lib(self) -> Any:
        return importlib.import_module(self.name)

    def floats(self, *shape: int, dtype: str = "float32", grad: bool = False) -> Any:
        return self.lib.tensor(np.asarray(self.rng.standard_normal(shape), dtype), requires_grad=grad)

    def labels(self, count: int, *shape: int) -> Any:
        return self.lib.tensor(self.rng.integers(count, size=shape))

    def images(self, *shape: int, dtype: str = "float32", grad: bool = False) -> Any:
        """(N, C, *size), laid out as a convolution of this side would leave it."""
        self.made_images = len(shape) > 3
        if self.name == "torch" and not self.channels_last:
            return self.floats(*shape, dtype=dtype, grad=grad)
        pixels = self.floats(shape[0], *shape[2:], shape[1], dtype=dtype)
        return pixels.movedim(-1, 1).clone().requires_grad_(grad)

    def laid_out(self, module: Any, rank: int) -> Any:
        """A module with its weights in this side's memory format."""
        formats = {4: self.lib.channels_last, 5: self.lib.channels_last_3d}
        return module.to(memory_format=formats[rank]) if self.channels_last and rank in formats else module

    def optimizer(self, kind: str, parameters: Any, **options: Any) -> Any:
        fused = {"fused": True} if kind in ("SGD", "Adam", "AdamW", "Adagrad") else {}
        return getattr(self.lib.optim, kind)(parameters, **options, **fused)


def median_seconds(function: Callable[[], Any], seconds: float) -> float:
    """The median time of at least five calls, after two to warm up."""
    function(), function()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _measure(table: str, name: str, side: Side, seconds: float) -> tuple[float, bool]:
    side.lib.manual_seed(0)
    elapsed = median_seconds(importlib.import_module(table).JOBS[name](side), seconds)
    time.sleep(0.02)  # until this library's idle threads have stopped spinning
    return elapsed, side.made_images


def compare(table: str, pattern: str, seconds: float, rounds: int, compiled: bool = False) -> Iterator[tuple]:
    """For each job whose name matches: its name, our seconds and PyTorch's, each the best of some rounds."""
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]  # each library gets its best BLAS kernel
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        for name in filter(re.compile(pattern).search, importlib.import_module(table).JOBS):
            own, other = [], []
            for _ in range(rounds):
                own.append(ours.submit(_measure, table, name, Side("autodiff", compiled=compiled), seconds).result()[0])
                elapsed, has_images = theirs.submit(_measure, table, name, Side("torch"), seconds).result()
                other.append(elapsed)
                if has_images:
                    other.append(theirs.submit(_measure, table, name, Side("torch", True), seconds).result()[0])
            yield name, min(own), min(other)


def main(table: str, seconds: float) -> None:
    """Print a table in Markdown."""
    parser = argparse.ArgumentParser(description=importlib.import_module(table).__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the jobs whose names match")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each job, side and round")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--compiled", action="store_true", help="wrap our steps in ad.compile")
    args = parser.parse_args()
    print("| Job | tapegrad, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|")
    ratios = []
    for name, ours, theirs in compare(table, args.pattern, args.seconds, args.rounds, args.compiled):
        ratios.append(theirs / ours)
        print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {ratios[-1]:.2f}× |", flush=True)
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; slower in {slower} of {len(ratios)}.")
