"""Losses and distances."""

import numpy as np

from tests.table import Case, integers, positive, uniform
from tests.table.layers import functional

PAIR = [(2, 3), (2, 3)]
REDUCTIONS = ["mean", "sum", "none"]


def labels(count, *shape):
    """Labels of which the first is 1, the one that cases ignore, and the last is 0."""

    def draw(rng):
        drawn = rng.integers(count, size=shape)
        drawn.flat[0], drawn.flat[-1] = 1, 0
        return drawn

    return draw


def class_weighted(name, reduction, target, **options):
    def call(lib, x, y):
        weight = lib.tensor([0.5, 1.0, 2.0], dtype=x.dtype)
        return getattr(lib.nn.functional, name)(x, y, weight=weight, reduction=reduction, **options)

    return Case(f"F.{name}-{reduction}-{'-'.join(options)}", call, [(2, 3, 2), target])


CASES = [
    functional("cross_entropy", [(4, 3), integers(3, 4)]),
    functional("cross_entropy-unbatched", [(3,), integers(3)], reduction="none"),
    *(class_weighted("cross_entropy", how, labels(3, 2, 2), ignore_index=1, label_smoothing=0.2) for how in REDUCTIONS),
    class_weighted("cross_entropy", "mean", uniform(0, 1, 2, 3, 2), label_smoothing=0.2),
    *(class_weighted("nll_loss", how, labels(3, 2, 2), ignore_index=1) for how in REDUCTIONS),
    functional("nll_loss-unbatched", [(3,), integers(3)]),
    *(functional(f"mse_loss-{how}", PAIR, reduction=how) for how in REDUCTIONS),
    functional("mse_loss-scalar", [(), ()]),
    Case("F.mse_loss-weight", lambda lib, x, y, w: lib.nn.functional.mse_loss(x, y, weight=w), [*PAIR, positive(2, 3)]),
    functional("l1_loss", PAIR, numpy=lambda x, y: np.abs(x - y).mean()),
    functional("huber_loss", PAIR, delta=0.7),
    functional("smooth_l1_loss", PAIR, beta=0.7, reduction="sum"),
    functional("poisson_nll_loss", [(2, 3), uniform(0, 4, 2, 3)], full=True),
    functional("poisson_nll_loss-rates", [positive(2, 3), positive(2, 3)], log_input=False),
    functional("gaussian_nll_loss", [*PAIR, positive(2, 3)], full=True),
    functional("gaussian_nll_loss-shared", [*PAIR, positive(2)]),
]
