import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F


@pytest.mark.parametrize(
    ("name", "args", "options", "shape"),
    [
        ("BatchNorm1d", [3], {}, (4, 3)),
        ("BatchNorm1d", [3], {"momentum": None, "affine": False}, (2, 3, 4)),
        ("BatchNorm2d", [40], {"momentum": 0.3}, (2, 40, 2, 3)),
        ("BatchNorm3d", [3], {"track_running_stats": False}, (2, 3, 2, 2, 2)),
        ("InstanceNorm1d", [3], {}, (3, 5)),
        ("InstanceNorm2d", [3], {"affine": True, "track_running_stats": True}, (2, 3, 2, 3)),
        ("GroupNorm", [2, 4], {}, (2, 4, 3)),
        ("LayerNorm", [(3, 4)], {"bias": False}, (2, 3, 4)),
        ("RMSNorm", [4], {}, (2, 3, 4)),
        ("LocalResponseNorm", [3], {"alpha": 0.5}, (2, 4, 3, 2)),
    ],
)
def test_matches_pytorch(like_pytorch, name, args, options, shape):
    like_pytorch(lambda lib: getattr(lib, name)(*args, **options), shape)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.BatchNorm1d(1), (3, 1)),
        (nn.LayerNorm(3), (1, 3)),
        (nn.GroupNorm(1, 3), (1, 3)),
        (nn.InstanceNorm1d(1), (1, 1, 3)),
    ],
)
def test_values_far_from_zero(layer, shape):
    x = ad.tensor([30000.0, 30001, 30002]).reshape(shape)
    for y in (layer(x), ad.jvp(layer, [x], [x])[0]):
        np.testing.assert_allclose(y.flatten().tolist(), [-1.2247, 0, 1.2247], atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(ad.ones(1, 3)), "drop_last"),
        (lambda layer: layer(ad.ones(2, 4)), "3 channels"),
        (lambda layer: ad.vmap(layer)(ad.ones(5, 2, 3)), "vmap"),
    ],
)
def test_bad_input_changes_no_buffer(call, message):
    layer = nn.BatchNorm1d(3)
    before = layer.state_dict()
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(layer)
    assert all(ad.equal(value, before[name]) for name, value in layer.state_dict().items())


def test_no_momentum_averages_all_batches():
    layer = nn.BatchNorm1d(1, momentum=None)
    for mean in (1.0, 2.0, 6.0):
        layer(ad.full((2, 1), mean))
    assert layer.running_mean.item() == pytest.approx(3) and layer.num_batches_tracked.item() == 3


def test_renormalisation_has_the_value_of_evaluation_and_the_gradient_of_a_batch(rng):
    x, g = ad.tensor(rng.standard_normal((8, 3)), requires_grad=True), ad.tensor(rng.standard_normal((8, 3)))
    layer = nn.BatchRenorm1d(3).double()
    want = layer.eval()(x)
    got = layer.train()(x)
    assert ad.allclose(got, want) and ad.allclose(layer.running_mean, 0.1 * x.mean(0))
    r = ((x.detach().var(0, False) + 1e-5) / (1 + 1e-5)).sqrt()
    plain = F.batch_norm(x, None, None, r, training=True)
    assert ad.allclose(ad.autograd.grad(got, x, g)[0], ad.autograd.grad(plain, x, g)[0])
    assert ad.allclose(nn.BatchRenorm1d(3, r_max=1, d_max=0).double()(x), plain / r)


USES_OF_A_GRADIENT = {
    "none": lambda y, other, seed: ((y * seed).sum(), None),
    "the seed": lambda y, other, seed: (y, seed),
    "a view of the seed": lambda y, other, seed: (y.flatten(), seed.flatten()),
    "a sum": lambda y, other, seed: (((other + y) * seed).sum(), None),
    "a sum of views": lambda y, other, seed: (((other.flatten() + y.flatten()) * seed.flatten()).sum(), None),
}


@pytest.mark.parametrize("use", USES_OF_A_GRADIENT)
@pytest.mark.parametrize("groups", [None, 4])
def test_backward_overwrites_only_a_gradient_that_nothing_else_sees(torch, rng, monkeypatch, use, groups):
    def gradients(lib):
        x, z, seed = (lib.tensor(array) * 1 for array in arrays)
        other, functional = z.requires_grad_() * 2, lib.nn.functional
        x.requires_grad_()
        y = functional.group_norm(x, groups) if groups else functional.batch_norm(x, None, None, training=True)
        output, gradient = USES_OF_A_GRADIENT[use](y, other, seed)
        output.backward(gradient)
        return [values.numpy() for values in (x.grad, z.grad, seed) if values is not None]

    arrays, seen, kernel = rng.standard_normal((3, 4, 8, 16, 16)), [], ad.kernels.norm_backward
    monkeypatch.setattr(
        ad.kernels, "norm_backward", lambda *a, **k: seen.append("may_overwrite" in k) or kernel(*a, **k)
    )
    np.testing.assert_allclose(gradients(ad), gradients(torch), atol=1e-10)
    assert seen == [use == "none"]
