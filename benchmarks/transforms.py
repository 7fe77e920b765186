"""A Hessian and per-sample gradients, beside `torch.func`."""

import timeit

import numpy as np
import torch

import autodiff as ad


def hessian(lib):
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    x = lib.tensor(np.linspace(-1, 1, 100))
    return lambda: [lib.func.hessian(rosenbrock)(x)]


def per_sample_gradients(lib):
    def loss(parameters, x, y):
        w1, b1, w2, b2 = parameters
        return (((x @ w1 + b1).tanh() @ w2 + b2 - y) ** 2).sum()

    rng = np.random.default_rng(0)
    shapes = [(64, 128), (128,), (128, 10), (10,), (64, 64), (64, 10)]
    *parameters, x, y = (lib.tensor(rng.standard_normal(shape, np.float32) / 8) for shape in shapes)
    return lambda: lib.func.vmap(lib.func.grad(loss), (None, 0, 0))(parameters, x, y)


if __name__ == "__main__":
    for job in hessian, per_sample_gradients:
        calls = job(ad), job(torch)
        for got, want in zip(*(call() for call in calls), strict=True):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-5)
        ours, theirs = (min(timeit.repeat(call, number=20, repeat=25)) / 20 * 1e6 for call in calls)
        print(f"{job.__name__}: {ours:.0f} µs, PyTorch {theirs:.0f} µs, {theirs / ours:.2f}× as fast")
