"""Random programs of products, sums, attention and writes, on weights that now and then change, agree with eager."""

import random

import pytest

import autodiff as ad
import nn.functional as F
from autodiff.kernels import tuning
from tests.compiler.replays import whole


def used_and_then_written(a, b, c):
    early = (y := a.detach() * 0.25) + b
    y[1] += 1
    return early + y


STEPS = [
    lambda a, b, c: F.linear(a, b) * 0.25,
    lambda a, b, c: a * b,
    lambda a, b, c: a * a,
    lambda a, b, c: a + b,
    lambda a, b, c: (a * b).mean(0) + c,
    lambda a, b, c: (a * b).mean(1, keepdim=True) + c,
    lambda a, b, c: a.T,
    lambda a, b, c: ((a[None] @ b[None].mT * 0.25).softmax(-1) @ c[None])[0],
    lambda a, b, c: a.long().remainder(3) * 0 + a,
    lambda a, b, c: ad.cat([a[:8], b[8:]]),
    used_and_then_written,
]


def program(seed, weights):
    rng = random.Random(seed)
    steps = [
        (rng.choice(STEPS), [-1 if rng.random() < 0.6 else rng.randrange(n), rng.randrange(n), rng.randrange(n)])
        for n in range(3, rng.randint(6, 12))
    ]

    def function(x):
        values = [x := x.detach().requires_grad_(seed % 2 == 0), *weights]
        for step, picks in steps:
            values.append(step(*[values[i] for i in picks]))
        y, z = values[-1], values[3 + seed % len(steps)] * 0.25
        return y.detach() * 1, ad.autograd.grad((y * y + z + x).sum(), x)[0] if x.requires_grad else z

    return function


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 400), marks=pytest.mark.large)], ids=["few", "many"]
)
def test_random_programs(seeds, monkeypatch):
    for name in ("FUSED_ELEMENTS", "SUMMED_ELEMENTS"):
        monkeypatch.setattr(tuning, name, 64)
    monkeypatch.setattr(tuning, "FOLD_LEAST_BYTES", 0)
    for seed in seeds:
        ad.manual_seed(seed)
        weights = [ad.randn(16, 16) / 2 for _ in range(2)]
        compiled = whole(function := program(seed, weights))
        for call in range(tuning.KEPT_USES + 4):
            if call == tuning.KEPT_USES + 2:
                weights[seed // 2 % 2].mul_(0.5)
            x = ad.randn(16, 16) / 2
            for got, want in zip(compiled(x), function(x), strict=True):
                assert (got - want).abs().max() <= 1e-4 * (want.abs().max() + 1e-3), (seed, call)
