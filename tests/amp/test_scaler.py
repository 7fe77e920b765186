"""GradScaler, against PyTorch's."""

import copy
import math

import numpy as np
import pytest

import autodiff as ad
import nn
from tests.twins import built_twice


def test_steps_skips_and_scales_are_pytorchs(torch, rng):
    """Two optimizers, of which one clips, and gradients that overflow for one or for both."""
    batches, runs = rng.standard_normal((12, 5, 3), np.float32), []
    models = built_twice(torch, lambda lib: lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.Tanh(), lib.nn.Linear(4, 1)))
    for lib, model in zip((ad, torch), models, strict=True):
        first, second = lib.optim.SGD(model[0].parameters(), 0.1, 0.9), lib.optim.Adam(model[2].parameters(), 0.1)
        scaler, states = lib.GradScaler("cpu", 100.0, 3.0, 0.25, growth_interval=3), []
        for i, x in enumerate(batches):
            model.zero_grad()
            y = model(lib.tensor(x))
            sum(scaler.scale([y.square().mean(), y.sum() * (math.nan if i == 7 else 1)])).backward()
            if i == 4:
                model[2].bias.grad.fill_(math.inf)
            scaler.unscale_(first)
            lib.nn.utils.clip_grad_norm_(model[0].parameters(), 0.5)
            scaler.step(first)
            scaler.step(second)
            scaler.update(8.0 if i == 9 else None)
            states.append(scaler.state_dict())
        runs.append(states)
    assert runs[0] == runs[1] and [state["scale"] for state in runs[0][1:5]] == [100, 300, 300, 75]
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.detach().numpy(), atol=1e-5)


@pytest.mark.parametrize("compiles", [False, True])
def test_it_finds_a_scale_at_which_float16_keeps_small_gradients(compiles):
    weight, x = nn.Parameter(ad.ones(1, 4)), ad.ones(2, 4)
    optimizer, scaler = ad.optim.SGD([weight], 1e6), ad.cpu.amp.GradScaler(2.0**48)

    def find_gradients(scale):
        optimizer.zero_grad()
        with ad.autocast("cpu", ad.float16):
            y = nn.functional.linear(x, weight)
        scale(y.float().sum() * 1e-9).backward()

    find_gradients(lambda loss: loss)
    assert not weight.grad.any()
    scaled = (ad.compile if compiles else lambda f, fullgraph: f)(lambda: find_gradients(scaler.scale), fullgraph=True)
    for _ in range(6):
        scaled()
        scaler.step(optimizer)
        scaler.update()
    taken = 6 - (48 - math.log2(scaler.get_scale()))
    assert 1 <= taken <= 3
    np.testing.assert_allclose(weight.detach().numpy(), 1 - 2e-3 * taken, atol=1e-5)


def test_a_whole_step_runs_uncompiled_and_says_why():
    weight = nn.Parameter(ad.ones(2))
    optimizer, scaler = ad.optim.SGD([weight], 0.25), ad.GradScaler("cpu", growth_interval=1)

    @ad.compile
    def step():
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.warns(UserWarning, match="compile only up to backward"):
        step()
    step()
    assert weight.tolist() == [0.5, 0.5] and scaler.get_scale() == 2**18


def test_calls_out_of_order_raise_and_change_nothing():
    weight = nn.Parameter(ad.ones(2))
    optimizer, scaler = ad.optim.SGD([weight], 1.0), ad.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="no loss is scaled"):
        scaler.step(optimizer)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="no gradients have been checked"):
        scaler.update()
    with pytest.raises(RuntimeError, match="closure"):
        scaler.step(optimizer, lambda: 0)
    scaler.step(optimizer)
    for again in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="since the last update"):
            again(optimizer)
    assert weight.tolist() == [0, 0] and weight.grad.tolist() == [1, 1]
    narrow = nn.Parameter(ad.ones(2).half())
    narrow.grad = ad.ones(2).half()
    with pytest.raises(ValueError, match="keep the weights in float32"):
        scaler.step(ad.optim.SGD([narrow], 1.0))
    with pytest.raises(ValueError, match="growth_factor > 1"):
        scaler.set_growth_factor(0.5)


def test_its_state_moves_between_libraries(torch):
    state = torch.GradScaler("cpu", 12.0, growth_interval=7).state_dict()
    scaler = ad.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="disabled"):
        scaler.load_state_dict({})
    scaler.load_state_dict(state)
    assert copy.deepcopy(scaler).state_dict() == state and scaler.get_growth_interval() == 7


def test_one_for_a_missing_gpu_warns_and_passes_everything_through(monkeypatch):
    monkeypatch.setattr(ad.devices, "has_gpu", lambda: False)
    with pytest.warns(UserWarning, match="no cuda device"):
        scaler = ad.cuda.amp.GradScaler()
    loss = ad.ones(())
    assert scaler.scale(loss) is loss and scaler.state_dict() == {} and scaler.get_scale() == 1
