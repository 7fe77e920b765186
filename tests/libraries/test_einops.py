"""einops, on our tensors natively and under the alias."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import autodiff as ad
from tests.libraries.harness import compare, randn, require, same_weights

REDUCTIONS = "min", "max", "sum", "mean", "prod"
MIXING = "b (t p) c -> b (s p) c"


def applied(x):
    """Each function of einops on a tensor or an array (2, 4, 6)."""
    import einops

    packed, shapes = einops.pack([x, x[:, 0]], "b * w")
    return [
        einops.rearrange(x, "b h (w p) -> (b p) w h", p=2),
        einops.rearrange([x, 2 * x], "n ... w -> ... (w n)"),
        einops.repeat(x, "b h w -> b r (h k) w 1", r=2, k=3),
        *[einops.reduce(x, "b (h p) w -> h", how, p=2) for how in REDUCTIONS],
        *[einops.reduce(x > 0, "b h w -> w", how) for how in ("any", "all")],
        einops.einsum(x, x, "batch i k, batch j k -> batch i j"),
        packed,
        *einops.unpack(packed, shapes, "b * w"),
    ]


def functions():
    x = randn(2, 4, 6).requires_grad_()
    results = applied(x)
    sum(y.sin().sum() for y in results if y.requires_grad).backward()
    return results, x.grad


def network(layers, sequential):
    mix = layers.EinMix(MIXING, weight_shape="t s", bias_shape="s", t=2, s=3, p=2)
    return sequential(layers.Rearrange("b c t -> b t c"), mix, layers.Reduce("b t c -> b t", "max"))


def layers():
    import einops.layers.torch
    import torch

    model = same_weights(network(einops.layers.torch, torch.nn.Sequential))
    y = model(randn(2, 5, 4))
    y.square().sum().backward()
    return y, [p.grad for p in model.parameters()]


@pytest.mark.parametrize("function", [functions, layers])
def test_under_the_alias(function):
    compare(function, needs="einops", tolerance=1e-5)


def test_native_tensors_give_what_arrays_do():
    require("einops")
    x = ad.randn(2, 4, 6).double()
    for ours, theirs in zip(applied(x), applied(x.numpy()), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, strict=True)
    assert ad.gradcheck(lambda x: [y for y in applied(x) if y.is_floating_point()], [x], fast=True)


def test_native_layers():
    require("einops")
    import nn.einops

    model, x = network(nn.einops, nn.Sequential), ad.randn(2, 5, 4)
    mixed = ad.einsum("bctp,ts->bspc", x.view(2, 5, 2, 2), model[1].weight) + model[1].bias.view(3, 1, 1)
    for form in (model, pickle.loads(pickle.dumps(model))):
        ad.testing.assert_close(form(x), mixed.amax(-1).flatten(1))
    compiled = ad.compile(model, fullgraph=True)
    for sample in x, x + 1, x * 2:
        ad.testing.assert_close(compiled(sample), model(sample))


def test_einops_may_be_imported_first():
    require("einops")
    program = "import einops, autodiff as ad; assert einops.rearrange(ad.ones(2, 3), 'a b -> b a').shape == (3, 2)"
    subprocess.run([sys.executable, "-c", program], check=True)
