"""Sizes often come from NumPy, as `np.prod(shape)` does. They serve wherever Python's integers do."""

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.kernels.buffers import pool

# Shapes that no other test has: a geometry or plan cached for Python's integers would hide a fault.
LAYERS = {
    "conv": lambda lib, n: lib.Conv2d(n(6), n(10), n(3), n(1), n(1), groups=n(2)),
    "transposed": lambda lib, n: lib.ConvTranspose2d(n(6), n(10), n(2), n(2), groups=n(2)),
    "average pool": lambda lib, n: lib.AvgPool2d(n(2)),
    "max pool": lambda lib, n: lib.MaxPool2d(n(3), n(2)),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_layers_match_pytorch(layer, like_pytorch):
    pool.release()  # so that these sizes have to make new blocks
    like_pytorch(lambda lib: layer(lib, np.int64 if lib is nn else int), (3, 6, 41, 43))


def test_group_norm_matches_pytorch_with_moments_large_enough_to_be_pooled(like_pytorch):
    pool.release()
    like_pytorch(lambda lib: lib.GroupNorm(np.int64(3) if lib is nn else 3, 6), (9001, 6, 5))


def test_einsum_takes_them_as_labels(rng):
    a, b = rng.standard_normal((2, 3)), rng.standard_normal((3, 4))
    i, j, k = np.arange(3)
    np.testing.assert_allclose(ad.einsum(ad.tensor(a), [i, j], ad.tensor(b), [j, k], [k, i]).numpy(), (a @ b).T)


def test_a_schedule_restarts_after_twice_as_long():
    optimizer, restarts = optim.SGD([nn.Parameter(ad.ones(1))], 1.0), []
    schedule = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, np.int64(2), np.int64(2))
    for epoch in range(15):
        restarts += [epoch] * bool(schedule.get_last_lr()[0] == 1)
        optimizer.step()
        schedule.step()
    assert restarts == [0, 2, 6, 14]


def test_descriptions_of_a_model_take_them():
    model, x, one = nn.Sequential(nn.Linear(np.prod((2, 3)), 2)), ad.ones(1, 6), np.int64(1)
    assert "in_features=" in repr(model)
    assert str(nn.summary(model, x, depth=one)) == str(nn.summary(model, x, depth=1))
    y = model(x)
    assert str(ad.draw(y, depth=one, max_boxes=9 * one)) == str(ad.draw(y, depth=1, max_boxes=9))
    assert nn.search.Repeat("block", 2 * one).options == [["block", "block"]]
