"""Comparing a module with PyTorch's."""

import numpy as np
from autodiff.nn.module import tables

import autodiff as ad
from autodiff.compat.meanings import SWITCHES
from autodiff.conventions import pytorch
from autodiff.trees import leaves


def twins(torch, name, *args, **options):
    """The same layer, with the same weights, in both libraries."""
    return built_twice(torch, lambda lib: getattr(lib.nn, name)(*args, **options).double())


def built_twice(torch, build):
    """`build(lib)` in both libraries, with the same weights."""
    torch.manual_seed(0)
    ours, theirs = build(ad), build(torch)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.resolve_conj().numpy() for key, value in theirs.state_dict().items()})
    return ours, theirs


def assert_same_results(torch, layers, call, arrays):
    """`call(lib, layer, *inputs)` gives the same outputs, and the same gradients for inputs and parameters."""
    results = []
    for lib, layer in zip((ad, torch), layers, strict=True):
        inputs, rng = [lib.tensor(x, requires_grad=True) for x in arrays], np.random.default_rng(1)
        outputs = [y for y in leaves(call(lib, layer, *inputs)) if y is not None]
        sum((y * lib.tensor(rng.standard_normal(y.shape))).sum() for y in outputs).real.backward()
        results.append(outputs + [x.grad for x in (*inputs, *layer.parameters())])
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got.detach().numpy(), want.detach().resolve_conj().numpy(), atol=1e-9, strict=True)


def turn_on_pytorch_meaning(monkeypatch):
    """Modules and optimizers behave as under `import torch`, in this process."""
    for switch in SWITCHES:
        monkeypatch.setattr(pytorch, switch, True)
    monkeypatch.setattr(ad.nn.Module, "__getattr__", tables.look_up, raising=False)
