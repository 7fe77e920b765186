"""What every optimizer promises."""

import copy
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
import optim
from optim.descent import DescentOptimizer


def descending_rule():
    """An LSTM of one unit whose weights make it gradient descent with momentum."""
    weights = {"weight0": ad.tensor([[0.0, 0, 1, 0], [0, 0, 0, 0]]), "bias0": ad.zeros(4), "output": -ad.ones(1)}
    return optim.LSTMRule.from_state_dict(optim.LSTMRule(1, 1, None).state_dict() | {"weights": weights})


OPTIONS = {
    "SGD": {"lr": 0.05, "momentum": 0.8},
    "Adagrad": {"lr": 0.5},
    "Adadelta": {"eps": 1e-3, "lr": 0.5},
    "RMSprop": {"lr": 0.02, "momentum": 0.5, "eps": 0.1},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1, "weight_decay": 1e-4},
    "RAdam": {"lr": 0.05, "betas": (0.8, 0.9), "eps": 0.1},
    "Adamax": {"lr": 0.1},
    "NAdam": {"lr": 0.1},
    "ASGD": {"lr": 0.1},
    "Rprop": {"lr": 0.1},
    "SparseAdam": {"lr": 0.1},
    "Adafactor": {"lr": 0.1, "eps": (1.0, 1.0)},
    "LSTMOptimizer": {"rule": descending_rule(), "lr": 2},
    "LBFGS": {"max_iter": 2, "history_size": 3},
    "BFGS": {"max_iter": 1},
    "DFP": {"max_iter": 1},
    "Newton": {"max_iter": 1, "lr": 0.5, "line_search_fn": "armijo"},
}
TARGETS = [np.array([[1.0, -0.5, 0.25], [0.5, 0.75, -1]]), np.array(0.5)]


@pytest.fixture(params=OPTIONS)
def make(request):
    return lambda params: getattr(optim, request.param)(params, **OPTIONS[request.param])


def fresh(dtypes=("float64", "float64")):
    return [ad.zeros(3, 2, dtype=dtypes[0]).T.requires_grad_(), ad.zeros((), dtype=dtypes[1], requires_grad=True)]


def closure_of(optimizer, parameters):
    def closure():
        optimizer.zero_grad()
        errors = [parameter - target for parameter, target in zip(parameters, TARGETS, strict=False)]
        loss = sum((error.square() + error**4).sum() for error in errors)
        loss.backward(retain_graph=True)
        return loss

    return closure


def train(optimizer, parameters, steps):
    for _ in range(steps):
        optimizer.step(closure_of(optimizer, parameters))
    return [parameter.tolist() for parameter in parameters]


def test_every_optimizer_is_listed():
    classes = [item for item in vars(optim).values() if isinstance(item, type) and issubclass(item, optim.Optimizer)]
    assert {item.__name__ for item in classes} == {*OPTIONS, "Optimizer", "Muon"}  # which takes matrices only


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("float32", "float64")])
def test_it_converges(make, dtypes):
    parameters = fresh(dtypes)
    for found, target in zip(train(make(parameters), parameters, 150), TARGETS, strict=True):
        np.testing.assert_allclose(found, target, atol=2e-3)
    assert tuple(parameter.dtype for parameter in parameters) == dtypes


def test_a_group_has_options_of_its_own(make):
    first, second = parameters = fresh()
    optimizer = make([{"params": [first], "lr": 0}])
    if isinstance(optimizer, optim.Rprop | optim.ASGD):
        pytest.skip("by its definition, it does not follow a change of the rate at once")
    if isinstance(optimizer, DescentOptimizer):
        with pytest.raises(ValueError, match="only one parameter group"):
            optimizer.add_param_group({"params": [second]})
    else:
        optimizer.add_param_group({"params": [second]})
    train(optimizer, parameters, 2)
    assert not first.any() and bool(second) == (len(optimizer.param_groups) == 2)
    optimizer.param_groups[0]["lr"] = 0.1
    train(optimizer, parameters, 1)
    assert first.all()


def test_the_closure_has_gradients_on_and_its_first_loss_is_returned(make):
    parameters = fresh()
    optimizer = make(parameters)
    closure = closure_of(optimizer, parameters)
    before = closure().item()
    with ad.no_grad():
        assert optimizer.step(closure).item() == before
    assert closure().item() < before


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("float32", "float64")])
@pytest.mark.parametrize("before", [0, 1, 3])
def test_a_saved_run_continues_bit_for_bit(make, tmp_path, dtypes, before):
    parameters = fresh(dtypes)
    optimizer = make(parameters)
    train(optimizer, parameters, before)
    saved = {"parameters": [parameter.detach().clone() for parameter in parameters], "state": optimizer.state_dict()}
    twin, twin_parameters = copy.deepcopy((optimizer, parameters))
    unbroken = train(optimizer, parameters, 3)
    ad.save(saved, tmp_path / "run.safetensors")
    loaded = ad.load(tmp_path / "run.safetensors")
    parameters = [value.requires_grad_() for value in loaded["parameters"]]
    optimizer = make(parameters)
    optimizer.param_groups[0]["lr"] = 7
    optimizer.load_state_dict(loaded["state"])
    assert train(optimizer, parameters, 3) == train(twin, twin_parameters, 3) == unbroken


def test_a_state_of_other_shapes_changes_nothing(make):
    others = [ad.zeros(1, 1, requires_grad=True), ad.zeros((), requires_grad=True)]
    train(source := make(others), others, 2)
    source.param_groups[0]["lr"] = 7
    parameters, reference = fresh(), fresh()
    optimizer = make(parameters)
    train(optimizer, parameters, 1)
    with pytest.raises(ValueError, match="shape"):
        optimizer.load_state_dict(source.state_dict())
    assert train(optimizer, parameters, 2) == train(make(reference), reference, 3)


def test_a_repeated_parameter_is_stepped_once(make):
    once, twice = fresh(), fresh()
    assert train(make(twice + twice), twice, 3) == train(make(once), once, 3)


def test_a_parameter_without_a_gradient_stays(make):
    parameters, unused, frozen = fresh(), ad.ones(2, requires_grad=True), ad.ones(2)
    optimizer = make([unused, *parameters, frozen])
    _, reached = train(optimizer, parameters, 2)
    parameters[1].requires_grad_(False)
    assert train(optimizer, parameters, 2)[1] == reached != 0
    assert unused.tolist() == frozen.tolist() == [1, 1]


def test_a_graph_from_before_a_step_never_sees_the_new_values(make):
    parameters = fresh()
    old = parameters[0].square().sum()
    train(optimizer := make(parameters), parameters, 1)
    writer = {"SparseAdam": "item assignment", "Adafactor": "sub_"}.get(type(optimizer).__name__, "optimizer step")
    with pytest.raises(RuntimeError, match=writer):
        old.backward()


@pytest.mark.parametrize("size", [3, 1 << 15])
def test_a_fading_moment_is_never_subnormal(size):
    w = ad.zeros(size, requires_grad=True)
    optimizer = optim.Adam([w])
    w.grad = ad.full((size,), 1e-2)
    optimizer.step()
    w.grad.zero_()
    for _ in range(2000):
        optimizer.step()
        moment = optimizer.state[w]["exp_avg"][-1].item()
        assert moment == 0 or moment >= np.finfo(np.float32).smallest_normal
    assert moment == 0
    assert sys.float_info.min / 2 > 0, "the processor is left flushing subnormal numbers"


def test_the_manual_runs():
    manual = (Path(__file__).parents[2] / "docs" / "optim.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    found = names["found"]
    numbers = [*found.x, found.value, *found.equality_multipliers, *found.inequality_multipliers, found.duality_gap]
    assert numbers == pytest.approx([1.5, 0.5, 2.5, -1, 2, 0], abs=1e-6)
