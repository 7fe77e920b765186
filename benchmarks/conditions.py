"""Whether speed holds over a long run and when cores are short; a barrier's cost; the peak; a large product.

Name functions of this file to run only those.
"""

import os
import resource
import subprocess
import sys
import time

for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
    del os.environ[name]  # before NumPy loads, so that it picks its best kernel

import models  # noqa: E402
import more_models  # noqa: E402
import numpy as np  # noqa: E402
from harness import Side, median_seconds  # noqa: E402

import autodiff as ad  # noqa: E402
import nn  # noqa: E402
import optim  # noqa: E402
from autodiff.kernels.cpu.runtime import kernel, planner  # noqa: E402
from autodiff.kernels.cpu.simd import lanes, lanes_of, lanewise, load, load_each, store_each  # noqa: E402

MODELS = "mlp", "lenet", "small_lstm", "resnet20", "resnet18", "resnet18_predict", "text_transformer"
JOBS = models.JOBS | more_models.JOBS


def training():
    layers = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1296, 10)
    model, x, y = nn.Sequential(*layers), ad.randn(96, 1, 20, 20), ad.randint(10, (96,))
    optimizer = optim.Adam(model.parameters())

    def step(batch=64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[:batch]), y[:batch]).backward()
        optimizer.step()

    return step


def long_run():
    step, rng, found = training(), np.random.default_rng(0), []
    for steps in (1000, 9000):
        for batch in rng.integers(8, 97, steps).tolist():
            step(batch)
        found.append((median_seconds(step, 0.3), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    time_ratio, memory_ratio = np.divide(found[1], found[0])
    print(f"From step 1,000 to 10,000, in changing batches: time {time_ratio:.2f}×, peak memory {memory_ratio:.2f}×")


def beside_numpy():
    step, matrix = training(), np.ones((300, 300), np.float32)
    apart = median_seconds(step, 0.5) + median_seconds(lambda: matrix @ matrix, 0.5)
    together = median_seconds(lambda: (step(), matrix @ matrix), 1)
    print(f"Steps between NumPy's threaded products: {together / apart:.2f}× the sum of their times apart")


def mean_seconds(step, threads, seconds=0.5):
    """A median would hide the few steps that wait for a descheduled thread."""
    default = ad.get_num_threads()
    ad.set_num_threads(threads)
    step(), step()
    count, start = 0, time.perf_counter()
    while count < 3 or time.perf_counter() < start + seconds:
        step()
        count += 1
    elapsed = time.perf_counter() - start
    ad.set_num_threads(default)
    return elapsed / count


def too_many_threads():
    cores = ad.get_num_threads()
    forced = min(32 * cores, 1024)
    for name in MODELS:
        step = JOBS[name](Side("autodiff"))
        usual, crowded = np.min([[mean_seconds(step, threads) for threads in (cores, forced)] for _ in range(2)], 0)
        print(f"{name} with {forced} threads on {cores} cores: {crowded / usual:.2f}× its {usual * 1e3:.3g} ms")


def beside_a_busy_process():
    cores = ad.get_num_threads()
    for name in MODELS:
        step = JOBS[name](Side("autodiff"))
        usual = mean_seconds(step, cores)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = mean_seconds(step, cores)
            finally:
                busy.kill()
        print(f"{name} beside a busy process: {beside / usual:.2f}× its {usual * 1e3:.3g} ms")


@kernel
def short_part(part, parts, x):
    for _ in range(2000):
        x[64 * part] = 0.5 * x[64 * part] + 1


@planner
def short_launches(plan, x, *, count, parts):
    for _ in range(count):
        plan.launch(short_part, parts, x)
    return x


def barrier_seconds(threads, count=500):
    """Parts take microseconds, or the caller would run them all before a worker came.

    It is the middle of five tries, since a new worker may share the caller's core for a while.
    """
    x = np.zeros(64 * threads)

    def seconds(parts):
        return median_seconds(lambda: short_launches(x, count=count, parts=parts), 0.15)

    return np.median([seconds(threads) - seconds(1) for _ in range(5)]) / count


def barrier():
    threads = ad.get_num_threads()
    print(f"Starting and ending a launch on {threads} threads: {barrier_seconds(threads) * 1e6:.2f} µs")


@lanewise
def multiply_add_each(sums, factor):
    return tuple(value * factor + factor for value in sums)


@kernel
def multiply_adds(part, parts, x, rounds):
    """Twelve independent chains in registers, which keep every multiplier busy."""
    sums, factor = load_each(x, (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11), lanes(x)), load(x)
    for _ in range(rounds):
        sums = multiply_add_each(sums, factor)
    store_each(x + 64 * (1 + part), (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11), sums, lanes(x))


@planner
def busy_multipliers(plan, x, *, rounds):
    plan.launch(multiply_adds, plan.threads, x, rounds)
    return x


def peak_flops(rounds=1_000_000):
    """The most float32 operations that all threads do in a second, counting two for a multiply-add."""
    x = np.full(64 * (1 + ad.get_num_threads()), 0.5, np.float32)
    seconds = min(median_seconds(lambda: busy_multipliers(x, rounds=rounds), 0.05) for _ in range(4))
    return 2 * 12 * lanes_of(x.dtype) * rounds * ad.get_num_threads() / seconds


def peak():
    print(f"The arithmetic peak in float32: {peak_flops() / 1e9:.0f} GFLOP/s")


def large_product(n=2048):
    tensor = ad.randn(n, n)
    array = tensor.numpy()
    time.sleep(0.5)
    ours, theirs = (2e-9 * n**3 / median_seconds(lambda x=x: x @ x, 1) for x in (tensor, array))
    print(f"A float32 product of side {n}: {ours:.0f} GFLOP/s, {ours / theirs:.0%} of NumPy's {theirs:.0f}")


if __name__ == "__main__":
    for measure in (long_run, beside_numpy, too_many_threads, beside_a_busy_process, barrier, peak, large_product):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
