"""Losses and distances."""

import numpy as np
from scipy import special

from tests.table import Case, integers, positive, uniform
from tests.table.layers import functional, own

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


def signed(name, inputs, shape, **options):
    def call(lib, *xs):
        return getattr(lib.nn.functional, name)(*xs[:-1], (2 * xs[-1] - 1).to(xs[0].dtype), **options)

    return Case(f"F.{name}", call, [*inputs, integers(2, *shape)])


def weighted_logistic(lib, x, y):
    weight = lib.tensor([0.5, 1.0, 2.0], dtype=x.dtype)
    return lib.nn.functional.binary_cross_entropy_with_logits(x, y, weight, pos_weight=3 * weight)


def softmax_focal(x, y):
    p = special.softmax(x, 1)[np.arange(len(y)), y]
    return np.mean(-((1 - p) ** 2) * np.log(p))


def sigmoid_focal(x, y):
    p = special.expit(np.where(y, x, -x))
    return -np.where(y, 0.25, 0.75) * (1 - p) ** 2 * np.log(p)


def large_margin(x, y, w):
    logits, rows = x @ w.T, np.arange(len(y))
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(w[y], axis=1)
    angle = np.arccos(logits[rows, y] / lengths)
    k = np.floor(3 * angle / np.pi)
    logits[rows, y] = (lengths * ((-1) ** k * np.cos(3 * angle) - 2 * k) + logits[rows, y]) / 2
    return -special.log_softmax(logits, 1)[rows, y].mean()


SHARES = uniform(0.1, 0.9, 2, 3)
CLASSED = [(4, 3), integers(3, 4)]


def aligned(lib, x):
    targets = lib.tensor([[1, 1], [2, 0]]).to(x.device)
    return lib.nn.functional.ctc_loss(x.log_softmax(-1), targets, [4, 3], [2, 1], reduction="none")


CASES = [
    Case("F.ctc_loss", aligned, [(4, 2, 3)], replays=False),
    functional("binary_cross_entropy", [SHARES, SHARES]),
    Case("F.binary_cross_entropy_with_logits", weighted_logistic, [(2, 3), SHARES]),
    functional("kl_div", [(2, 3), SHARES], reduction="batchmean"),
    functional("kl_div-log", PAIR, reduction="none", log_target=True),
    own("softmax_focal_loss", CLASSED, softmax_focal),
    own("sigmoid_focal_loss", [(2, 3), integers(2, 2, 3)], sigmoid_focal),
    own("dice_loss", [SHARES, SHARES], lambda p, y: np.mean(1 - (2 * (p * y).sum(1) + 1) / ((p + y).sum(1) + 1))),
    own("center_loss", [*CLASSED, (3, 3)], lambda x, y, c: ((x - c[y]) ** 2).sum(1).mean()),
    own("large_margin_softmax_loss", [*CLASSED, (3, 3)], large_margin, 3, 1.0),
    signed("soft_margin_loss", [(2, 3)], (2, 3)),
    signed("hinge_embedding_loss", [(2, 3)], (2, 3), margin=0.5),
    signed("margin_ranking_loss", [(6,), (6,)], (6,), margin=0.5),
    signed("cosine_embedding_loss", [(4, 2), (4, 2)], (4,), margin=-0.2),
    functional("multi_margin_loss", CLASSED, 2, 0.5),
    functional("triplet_margin_loss", [*PAIR, (2, 3)], 2.0, 3, swap=True),
    functional("cosine_similarity", [(2, 3), (1, 3)]),
    functional("pairwise_distance", PAIR, keepdim=True),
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
    Case("GradScaler.scale", lambda lib, x: lib.GradScaler("cpu", 4.0).scale(x), [(2, 3)], lambda x: 4 * x),
]
