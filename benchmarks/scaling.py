"""A model of how steps would scale to more cores than this machine has, from their plans.

A step is planned for T threads, and each part of each launch then runs alone on one core and is timed. The longest path
is the sum, over the launches, of the time that T threads need for their parts, and a barrier. Efficiency is the time of
the kernels in the plan for ONE thread, over T times that path, so whatever the parts repeat counts as a loss. The model
leaves out the memory bandwidth that cores share, and the time that data takes to move between their caches.
"""

import argparse
import collections
import functools
import heapq
import re
from collections.abc import Callable, Iterator

import conditions
import harness
import models
import numpy as np
from parts import add_job, custom
from stopwatch import Launch, Trace, traces

from autodiff.kernels.tuning import THREAD_FAN_OUT

JOBS = dict(conditions.JOBS)
job = functools.partial(add_job, JOBS)
THREADS = 8, 32, 64


def decoder(side, nn, batch, length, width, heads, optimizer):
    def attend(block, x):
        q, k, v = block.qkv(block.first(x)).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + block.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + block.mlp(x)

    def block():
        mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        maps = {"qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)}
        return custom(nn, attend, first=nn.LayerNorm(width), mlp=mlp, **maps)

    end = nn.LayerNorm(width), nn.Linear(width, 96), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(96, width), *(block() for _ in range(4)), *end)
    return model, side.labels(96, batch, length), side.labels(96, batch * length), optimizer


@job
def gpt(side, nn):
    return decoder(side, nn, 12, 128, 192, 6, "Adam")


@job
def gpt_two_heads_batch_1(side, nn):
    return decoder(side, nn, 1, 1024, 128, 2, "Adam")


@job
def gpt_predict_batch_1(side, nn):
    return decoder(side, nn, 1, 256, 384, 6, None)


@job
def resnet18_batch_1(side, nn):
    return models.resnet18(side, nn, 1)


@job
def lstm_batch_1(side, nn):
    return models.characters(side, nn, nn.LSTM(128, 512), 128, 512, 64, 1)


def span(launch: Launch, threads: int, barrier: float) -> float:
    """How long a launch takes if the first free thread claims each part.

    `barrier` is the cost for two threads, and is paid again for each level of the pool's tree.
    """
    free = [0.0] * min(threads, len(launch.parts))
    for seconds in launch.parts:
        heapq.heapreplace(free, free[0] + seconds)
    levels, thread = 0, len(free) - 1
    while thread:
        levels, thread = levels + 1, (thread - 1) // THREAD_FAN_OUT
    return max(free) + barrier * levels


def longest_path(step: Trace, threads: int, barrier: float) -> float:
    """The seconds that the kernels of a step take on `threads` cores."""
    return sum(span(launch, threads, barrier) for launch in step.launches)


def row(make: Callable[[bool], Callable], rounds: int, barrier: float, threads: tuple = THREADS) -> Iterator[str]:
    """The cells of `HEADINGS` for the step `make(compiled)`."""
    for compiled in False, True:
        alone, *steps = traces(functools.partial(make, compiled), (1, *threads), rounds)
        paths = [longest_path(step, count, barrier) for step, count in zip(steps, threads, strict=True)]
        cases = list(zip(steps, threads, paths, strict=True))
        if not compiled:
            yield f"{alone.work * 1e3:.3g} + {alone.serial * 1e3:.2g}"
            yield " / ".join(f"{step.work / alone.work:.2f}" for step in steps)
            yield " / ".join(f"{alone.work / (count * path):.0%}" for _, count, path in cases)
        whole = alone.work + alone.serial
        yield " / ".join(f"{whole / (count * (path + step.serial)):.0%}" for step, count, path in cases)


HEADINGS = "Kernels + Python on 1 thread, ms", "Work", "Efficiency of kernels", "With Python", "With Python, compiled"


def losses(make: Callable[[], Callable], threads: int, rounds: int, barrier: float) -> Iterator[str]:
    """Rows that show which kernels make up the longest path."""
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(4))
    alone, step = traces(make, (1, threads), rounds)
    for launch in alone.launches:
        totals[launch.kernel][1] += launch.parts.sum() * 1e6 / threads
    for launch in step.launches:
        totals[launch.kernel] += 1, 0, launch.parts.sum() * 1e6 / threads, span(launch, threads, barrier) * 1e6
    yield "| Kernel | Launches | Ideal, µs | Mean thread, µs | Longest path, µs |\n|---|---|---|---|---|"
    for name, columns in [
        *sorted(totals.items(), key=lambda item: -item[1][3]),
        ("All", sum(totals.values(), np.zeros(4))),
    ]:
        yield f"| {name} | {' | '.join(f'{value:.0f}' for value in columns)} |"


def main(jobs: dict[str, Callable[[bool], Callable]]) -> None:
    """Print a table in Markdown, for the steps `jobs[name](compiled)`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the jobs whose names match")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--barrier", type=float, help="in µs, on two threads; by default it is measured")
    parser.add_argument("--kernels", type=int, metavar="THREADS", help="list each job's kernels, on so many threads")
    args = parser.parse_args()
    barrier = conditions.barrier_seconds(2) if args.barrier is None else args.barrier * 1e-6
    print(f"A barrier takes {barrier * 1e6:.2f} µs for each level of the pool's tree.")
    if not args.kernels:
        print(f"On {' / '.join(map(str, THREADS))} threads:\n\n| Job | {' | '.join(HEADINGS)} |\n{'|---' * 6}|")
    for name in filter(re.compile(args.pattern).search, jobs):
        if args.kernels:
            rows = losses(functools.partial(jobs[name], False), args.kernels, args.rounds, barrier)
            print(f"\n{name}\n", *rows, sep="\n", flush=True)
        else:
            print(f"| {name} | {' | '.join(row(jobs[name], args.rounds, barrier))} |", flush=True)


def _prepare(name: str, compiled: bool) -> Callable:
    return JOBS[name](harness.Side("autodiff", compiled=compiled))


if __name__ == "__main__":
    main({name: functools.partial(_prepare, name) for name in JOBS})
