"""Optimizers, schedulers and averaged models against PyTorch, with their state handed over midway in each direction."""

import copy

import numpy as np
import pytest

import autodiff as ad
import optim
from autodiff.trees import map_leaves
from tests.twins import built_twice

OPTIMIZERS = {
    **{name: {} for name in ["Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "RAdam", "Adamax"]},
    **{name: {} for name in ["NAdam", "Rprop", "LBFGS"]},
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "ASGD": {"t0": 1},
    "Adafactor": {"lr": 0.6, "weight_decay": 0.1, "d": 1.1, "maximize": True},
    "Muon": {"lr": 0.02, "ns_steps": 2},
}
SCHEDULERS = {
    "StepLR": [2],
    "MultiStepLR": [[1, 4]],
    "ExponentialLR": [0.9],
    "LinearLR": [],
    "ConstantLR": [],
    "PolynomialLR": [9],
    "LambdaLR": [lambda epoch: 1 / (1 + epoch)],
    "CosineAnnealingLR": [7],
    "CosineAnnealingWarmRestarts": [2, 2],
    "CyclicLR": [0.01, 0.1, 2],
    "OneCycleLR": [0.1, 10],
    "ReduceLROnPlateau": ["min", 0.5, 1, 0.1],
    "SWALR": [0.5, 4],
    "MultiplicativeLR": [lambda epoch: 0.8],
    "SequentialLR": None,
    "ChainedScheduler": None,
}


def handed_to(lib, state):
    return map_leaves(lambda x: lib.tensor(x.detach().numpy()) if hasattr(x, "detach") else copy.copy(x), state)


def descend(name, first, second, shapes=((3, 4), (4, 2)), repeats=1):
    """Three steps on one library, and three on another."""
    rng, state = np.random.default_rng(0), None
    values = [rng.normal(size=shape) for shape in shapes]
    for lib in (first, second):
        parameters = [lib.tensor(x, requires_grad=True) for x in values]
        options = OPTIMIZERS[name] | ({"max_iter": 2, "lr": 0.1} if name == "LBFGS" else {})
        optimizer = getattr(lib.optim, name)(parameters[:1] * repeats + parameters[1:], **options)
        if state is not None:
            optimizer.load_state_dict(handed_to(lib, state))

        def closure(optimizer=optimizer, parameters=parameters):
            optimizer.zero_grad()
            (loss := sum(((x - 1) ** 4).sum() for x in parameters) / 50).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        values, state = [x.detach().numpy() for x in parameters], optimizer.state_dict()
    return np.concatenate([x.ravel() for x in values])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state_goes_both_ways(torch, name, pytorch_meaning):
    # Muon's iterations are in bfloat16, and PyTorch keeps the numbers of NAdam and ASGD in float32.
    want, tolerance = descend(name, torch, torch), {"Muon": 2e-3, "NAdam": 1e-7, "ASGD": 1e-7}.get(name, 1e-12)
    np.testing.assert_allclose(descend(name, ad, torch), want, rtol=0, atol=tolerance)
    np.testing.assert_allclose(descend(name, torch, ad), want, rtol=0, atol=tolerance)


def test_adafactor_takes_any_number_of_axes(torch):
    shapes = (), (3,), (2, 3, 4)
    np.testing.assert_allclose(descend("Adafactor", ad, ad, shapes), descend("Adafactor", torch, torch, shapes))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("name", ["RMSprop", "Adam"])
def test_a_repeated_parameter_steps_twice(torch, name, pytorch_meaning):
    np.testing.assert_allclose(descend(name, ad, torch, repeats=2), descend(name, torch, torch, repeats=2))


def rates(name, first, second):
    found, states = [], None
    for lib in (first, second):
        optimizer = lib.optim.SGD([lib.ones(1, requires_grad=True)], lr=0.1, momentum=0.9)
        home = lib.optim.swa_utils if name == "SWALR" else lib.optim.lr_scheduler
        if SCHEDULERS[name] is None:
            parts = [home.LinearLR(optimizer), home.ExponentialLR(optimizer, 0.9)]
            scheduler = (
                home.SequentialLR(optimizer, parts, [4]) if name == "SequentialLR" else home.ChainedScheduler(parts)
            )
        else:
            scheduler = getattr(home, name)(optimizer, *SCHEDULERS[name])
        for part, state in zip((scheduler, optimizer), states or (), strict=False):
            part.load_state_dict(state)
        for _ in range(3):
            optimizer.step()
            scheduler.step(*[-1.0] * (name == "ReduceLROnPlateau"))
            found.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        states = scheduler.state_dict(), optimizer.state_dict()
    return found


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedulers_state_goes_both_ways(torch, name, pytorch_meaning):
    np.testing.assert_allclose(rates(name, ad, torch), rates(name, torch, torch))
    np.testing.assert_allclose(rates(name, torch, ad), rates(name, torch, torch))


def test_sparse_adam_leaves_the_other_rows(torch):
    tables = built_twice(torch, lambda lib: lib.nn.Embedding(5, 3, sparse=True).double())
    for lib, table in zip((ad, torch), tables, strict=True):
        optimizer = lib.optim.SparseAdam(table.parameters(), lr=0.1)
        for rows in ([0, 1, 1], [2], [1, 3]):
            optimizer.zero_grad()
            (table(lib.tensor(rows)).sin() * lib.tensor([1, len(rows) - 1, 2])).sum().backward()
            optimizer.step()
    np.testing.assert_allclose(*(table.weight.detach().numpy() for table in tables))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", [None, "avg_fn", "multi_avg_fn"])
def test_averaged_models(torch, rng, kind, use_buffers):
    models = built_twice(torch, lambda lib: lib.nn.Sequential(lib.nn.Linear(2, 3), lib.nn.BatchNorm1d(3)).double())
    batches, states = rng.normal(size=(3, 4, 2)), []
    for lib, model in zip((ad, torch), models, strict=True):
        tools, optimizer = lib.optim.swa_utils, lib.optim.SGD(model.parameters(), lr=0.1)
        options = {kind: getattr(tools, f"get_ema_{kind}")(0.7)} if kind else {}
        averaged = tools.AveragedModel(model, use_buffers=use_buffers, **options).eval()
        for batch in lib.tensor(batches):
            model(batch).sin().sum().backward()
            optimizer.step()
            averaged.update_parameters(model)
        before = [x.clone() for x in averaged.state_dict().values()]
        tools.update_bn([(batch, None) for batch in lib.tensor(batches)], averaged)
        assert not averaged.training and averaged.module[1].momentum == 0.1
        states.append(np.concatenate([x.numpy().ravel() for x in (*before, *averaged.state_dict().values())]))
    np.testing.assert_allclose(*states, atol=1e-7)


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Rprop"])
def test_replayed_steps_keep_their_numbers(name):
    results = []
    for wrap in (lambda step, fullgraph: step, ad.compile):
        x = ad.arange(4.0, requires_grad=True)
        optimizer = getattr(optim, name)([x], **OPTIMIZERS[name])

        def step(x=x, optimizer=optimizer):
            optimizer.zero_grad()
            x.sin().sum().backward()
            optimizer.step()

        step = wrap(step, fullgraph=True)
        for _ in range(6):
            step()
        results.append(np.concatenate([value.detach().numpy().ravel() for value in (x, *optimizer.state[x].values())]))
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_options_that_must_be_given():
    with pytest.raises(ValueError, match=r"must give the options \['lr'\]"):
        optim.Optimizer([ad.ones(1)], {"lr": optim.optimizer.required})
    with pytest.raises(ValueError, match="matrices only"):
        optim.Muon([ad.ones(2)])
