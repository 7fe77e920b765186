"""Functions, initialisers and layers take PyTorch's parameters: the same names, order and defaults."""

import inspect
from inspect import Parameter

import numpy as np
import pytest

import autodiff as ad
import nn
import nn.functional as F
from autodiff.ops.overriding import plain_copies

# PyTorch's take the kind of layer as an argument, and have no `forward`.
ABSTRACT = {"Module", "RNNBase", "RNNCellBase"}


def parameters(function):
    # An elementwise op shows the signature of its formula, which is not the one that it is called by once it has run.
    if op := getattr(function, "op", None):
        function(*[ad.ones(1)] * len(op.inputs))
        function = plain_copies.get(function, function)  # if another test has used a `__torch_function__`
    found = inspect.signature(function, follow_wrapped=not op).parameters.values()
    return [p for p in found if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def their_parameters(torch, function):
    """Those of a function of PyTorch's, also where it is native or only passes on its arguments."""
    name = function.__name__
    if not inspect.isbuiltin(function):
        return parameters(
            getattr(torch.nn.functional, f"_{name}") if "max_pool" in name and "indices" not in name else function
        )
    if name.endswith("_"):
        return [p for p in parameters(getattr(torch.nn.functional, name[:-1])) if p.name != "inplace"]
    op = getattr(torch.ops.aten, name)
    arguments = getattr(op, "default" if "default" in op.overloads() else op.overloads()[0])._schema.arguments
    kinds = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
    return [Parameter("input" if a.name == "self" else a.name, kinds[a.kwarg_only]) for a in arguments]


def differences(ours, theirs):
    by_name = {p.name: p for p in ours}
    found = [f"no {p.name}" for p in theirs if p.name not in by_name]
    positional = ([p.name for p in side if p.kind is p.POSITIONAL_OR_KEYWORD] for side in (ours, theirs))
    found += [f"{own} in the place of {other}" for own, other in zip(*positional, strict=False) if own != other]
    for p in theirs:
        if p.name in by_name and p.default is not p.empty and not callable(p.default):
            found += [f"{by_name[p.name]} for {p.default}"] * (by_name[p.name].default != p.default)
    return found


def shared(ours, theirs, is_kind):
    pairs = {
        name: (own, getattr(theirs, name, None))
        for name, own in vars(ours).items()
        if name[0] != "_" and "torch_function" not in name
    }
    return {name: pair for name, pair in pairs.items() if is_kind(pair[0]) and pair[1] is not None}


@pytest.mark.parametrize(("module", "least"), [("functional", 110), ("init", 14)])
def test_functions_have_pytorchs_parameters(torch, module, least):
    pairs = shared(getattr(nn, module), getattr(torch.nn, module), inspect.isfunction)
    found = {name: differences(parameters(own), their_parameters(torch, other)) for name, (own, other) in pairs.items()}
    assert len(found) >= least
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_layers_have_pytorchs_parameters(torch, method):
    pairs = shared(nn, torch.nn, lambda kind: inspect.isclass(kind) and issubclass(kind, nn.Module))
    found = {
        name: differences(*(parameters(getattr(kind, method)) for kind in pair))
        for name, pair in pairs.items()
        if name not in ABSTRACT
    }
    assert len(found) >= 130
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_recurrent_layers_have_the_parameters_of_pytorchs_overloads(name):
    wanted = ["input_size", "hidden_size", "num_layers", *["nonlinearity"] * (name == "RNN")]
    wanted += ["bias", "batch_first", "dropout", "bidirectional"]
    assert [p.name for p in parameters(getattr(nn, name))][: len(wanted)] == wanted


def test_functions_from_factories_take_their_keywords():
    x = ad.tensor([[[-1.0, 2], [3, 4]]])
    assert F.conv2d(input=x, weight=ad.ones(1, 1, 2, 2)).item() == 8
    assert F.max_pool2d(input=x[None], kernel_size=2).item() == 4
    assert F.leaky_relu_(input=x, negative_slope=0.5) is x
    assert x.min().item() == -0.5


def test_normalize_writes_into_out():
    out = ad.zeros(1, 2)
    assert F.normalize(ad.tensor([[3.0, 4]]), out=out) is out
    np.testing.assert_allclose(out.numpy(), [[0.6, 0.8]], rtol=1e-6)


def test_embeddings_take_a_given_weight():
    table = ad.arange(6.0).reshape(3, 2)
    frozen, bag = nn.Embedding(3, 2, 0, _weight=table, _freeze=True), nn.EmbeddingBag(3, 2, _weight=table)
    assert frozen(ad.tensor([0, 2])).tolist() == [[0, 1], [4, 5]]
    assert bag(ad.tensor([[0, 2]])).tolist() == [[2, 3]]
    assert bag.weight.requires_grad
    assert not frozen.weight.requires_grad
    assert not nn.Embedding(3, 2, _freeze=True).weight.requires_grad
    with pytest.raises(ValueError, match=r"_weight must be \(2, 3\), got \(3, 2\)"):
        nn.Embedding(2, 3, _weight=table)
