"""Whether speed and memory hold over a long run and beside NumPy's threads; and a large product against OpenBLAS."""

import os
import resource
import time

for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
    del os.environ[name]  # before NumPy loads, so that it picks its best kernel

import numpy as np  # noqa: E402
from harness import median_seconds  # noqa: E402

import autodiff as ad  # noqa: E402
import nn  # noqa: E402
import optim  # noqa: E402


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


def large_product(n=2048):
    tensor = ad.randn(n, n)
    array = tensor.numpy()
    time.sleep(0.5)
    ours, theirs = (2e-9 * n**3 / median_seconds(lambda x=x: x @ x, 1) for x in (tensor, array))
    print(f"A float32 product of side {n}: {ours:.0f} GFLOP/s, {ours / theirs:.0%} of NumPy's {theirs:.0f}")


if __name__ == "__main__":
    long_run()
    beside_numpy()
    large_product()
