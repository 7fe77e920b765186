import copy
import pickle

import numpy as np
import pytest

import autodiff as ad
import nn
from nn.utils import parametrizations, parametrize
from tests.twins import assert_same_results, built_twice


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


class Symmetric(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.triu() + x.triu(1).T

    def right_inverse(self, value):
        return value.triu()


def test_register_assign_cache_copy_and_remove():
    layer = nn.Linear(3, 3)
    weight = layer.weight
    parametrize.register_parametrization(layer, "weight", symmetric := Symmetric())
    assert list(layer.state_dict()) == ["bias", "parametrizations.weight.original"]
    assert layer.parametrizations.weight.original is weight and ad.equal(layer.weight, layer.weight.T)
    assert parametrize.is_parametrized(layer, "weight") and not parametrize.is_parametrized(layer, "bias")
    layer.weight = ad.ones(3, 3)
    symmetric.calls = 0
    with parametrize.cached():
        (layer.weight + layer.weight).sum().backward()
    assert symmetric.calls == 1 and weight.grad.tolist() == [[2, 4, 4], [0, 2, 4], [0, 0, 2]]
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear and layer.weight is weight and set(layer.state_dict()) == {"weight", "bias"}
    assert all(ad.equal(other.weight, ad.ones(3, 3)) for other in (layer, *copies))
    assert not parametrize.remove_parametrizations(copies[0], "weight", False).weight.tril(-1).any()


def test_a_rejected_parametrization_changes_nothing():
    layer = nn.Linear(3, 2)
    before = layer.weight.tolist()
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        parametrize.register_parametrization(layer, "weight", nn.Flatten(0))
    with pytest.raises(ValueError, match="'wait'"):
        parametrize.register_parametrization(layer, "wait", nn.Identity())
    assert type(layer) is nn.Linear and layer.weight.tolist() == before


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (5, 3)])
@pytest.mark.parametrize("trivialized", [True, False])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("matrix_exp", "float64"), ("cayley", "float64"), ("householder", "float64"), (None, "complex128")],
)
def test_orthogonal_matches_pytorch(torch, rng, shape, trivialized, kind, dtype):
    def build(lib):
        layer = lib.nn.Linear(*shape, bias=False, dtype=getattr(lib, dtype))
        lib.nn.utils.parametrizations.orthogonal(layer, "weight", kind, use_trivialization=trivialized)
        original = layer.parametrizations.weight.original
        original.data.add_(lib.randn(*original.shape).double() * (1 - lib.eye(*original.shape)))
        return layer

    layers = built_twice(torch, build)
    assert_same_results(torch, layers, lambda lib, layer: layer.weight, [])
    np.testing.assert_allclose(np.linalg.svd(layers[0].weight.detach().numpy())[1], 1)
    if trivialized or kind == "householder":
        target = nn.init.orthogonal_(ad.zeros_like(layers[0].weight))
        layers[0].weight = target
        np.testing.assert_allclose(layers[0].weight.detach(), target, atol=1e-12)


@pytest.mark.parametrize("shape", [(4, 4), (3, 5), (5, 3)])
@pytest.mark.parametrize("dtype", [ad.float64, ad.complex128])
def test_near_orthogonal_stays_within_its_margin(shape, dtype):
    layer = parametrizations.near_orthogonal(nn.Linear(*shape, bias=False, dtype=dtype), margin=0.2)
    target = nn.init.orthogonal_(ad.zeros_like(layer.weight), 1.1)
    layer.weight = target
    np.testing.assert_allclose(layer.weight.detach(), target, atol=1e-12)
    for _ in range(10):
        layer.zero_grad()
        layer.weight.abs().square().sum().backward()
        for parameter in layer.parameters():
            parameter.data.add_(parameter.grad + 0.01 * ad.randn(parameter.shape))
    singular = np.linalg.svd(layer.weight.detach().numpy())[1]
    assert 1.15 < singular.min() <= singular.max() <= 1.2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("layer", ["Conv1d", "ConvTranspose1d"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("weight_norm", {"dim": dim}) for dim in (0, 1, None)] + [("spectral_norm", {"n_power_iterations": 2})],
)
def test_rescaling_matches_pytorch(torch, rng, hooked, layer, name, options):
    def build(lib):
        home = lib.nn.utils if hooked else lib.nn.utils.parametrizations
        return getattr(home, name)(getattr(lib.nn, layer)(2, 3, 2).double(), **options)

    layers, x = built_twice(torch, build), rng.standard_normal((2, 2, 4))
    assert_same_results(torch, layers, lambda lib, layer, x: (layer(x), layer(x * x), layer.eval()(x)), [x])
    ours = layers[0]
    before = ours(x).detach()
    getattr(nn.utils, f"remove_{name}")(ours) if hooked else parametrize.remove_parametrizations(ours, "weight")
    assert set(ours.state_dict()) == {"weight", "bias"}
    np.testing.assert_allclose(ours(x).detach(), before)
