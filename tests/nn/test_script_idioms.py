"""Lines that PyTorch scripts carry for GPUs, or from older versions, give the same results here."""

import re

import numpy as np
import pytest

import autodiff as ad
import nn
from tests.twins import built_twice


def test_a_loop_written_for_mixed_precision_on_several_gpus_takes_the_same_steps(torch, rng):
    x = rng.standard_normal((5, 3))
    models = built_twice(torch, lambda lib: lib.nn.DataParallel(lib.nn.Linear(3, 2)).double())
    for lib, model in zip((ad, torch), models, strict=True):
        optimizer, scaler = lib.optim.SGD(model.parameters(), 0.1), lib.amp.GradScaler("cuda", enabled=False)
        for _ in range(2):
            with lib.autocast(device_type="cpu", enabled=False):
                loss = model(lib.tensor(x)).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        scaler.load_state_dict(scaler.state_dict())
        assert (scaler.get_scale(), scaler.is_enabled()) == (1, False)
    np.testing.assert_allclose(*(model.module.weight.detach().numpy() for model in models))


def test_precision_is_never_lowered_unasked():
    ad.set_float32_matmul_precision("medium")
    ad.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="autocast is disabled"):
        square = ad.cuda.amp.autocast(dtype=ad.float16)(lambda x: x @ x)
    assert [square(ad.tensor([[4095.0]])).item() for _ in range(2)] == [4095**2] * 2
    with pytest.raises(ValueError, match="'low'"):
        ad.set_float32_matmul_precision("low")


def test_a_variable_is_a_leaf_on_the_same_memory(torch):
    for lib in (ad, torch):
        x = lib.ones(2, requires_grad=True) * 2
        leaf = lib.autograd.Variable(x, requires_grad=True)
        with lib.autograd.no_grad():
            x += 1
        assert (leaf.tolist(), leaf.is_leaf, leaf.requires_grad) == ([3, 3], True, True)
        assert not lib.autograd.Variable(x).requires_grad
        assert isinstance(x, lib.autograd.Variable)


def test_tensors_are_dense_and_on_the_cpu():
    ad.set_default_device("cpu")
    x = ad.ones(2).pin_memory()
    assert (x.device, x.is_cpu, x.is_sparse) == (ad.get_default_device(), True, False)
    if not ad.cuda.is_available():
        with pytest.raises(RuntimeError, match="cuda"):
            ad.set_default_device("cuda")


def test_a_module_runs_in_half_precision():
    ad.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU()), ad.eye(3)
    want = model(x).numpy()
    got = model.half()(x.half())
    assert got.dtype == model[0].weight.dtype == ad.float16
    np.testing.assert_allclose(got.numpy(), want, atol=0.02)


def test_the_version_can_be_parsed():
    assert re.match(r"\d+\.\d+\.\d+", ad.__version__)
