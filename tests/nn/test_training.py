import copy
import itertools
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from nn.data import DataLoader, TensorDataset
from nn.functional import cross_entropy


def new_run(seed=0, width=8, workers=0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 4)).astype("f")
    ad.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.05)
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).astype(int)), 8, shuffle=True, num_workers=workers)
    return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 2, 0.5), loader


def fit(run, loss=cross_entropy, epochs=3, **options):
    model, optimizer, scheduler, loader = run
    options = {"validation": DataLoader(loader.dataset, 16), "metrics": ["accuracy"], "progress": False} | options
    return nn.fit(model, loader, loss, optimizer, epochs, scheduler=scheduler, **options)


def signalling(call, number):
    """A loss that sends this process a signal at one of its calls."""
    calls = itertools.count(1)

    def loss(output, y):
        if next(calls) == call:
            signal.raise_signal(number)
        return cross_entropy(output, y)

    return loss


def plain(tree):
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return list(map(plain, tree))
    return tree.tolist() if hasattr(tree, "tolist") else tree


def state_of(run):
    return plain([*(part.state_dict() for part in run), ad.get_rng_state()])


def by_hand(run, epochs, after_step=lambda epoch: None):
    model, optimizer, scheduler, loader = run
    for epoch in epochs:
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
            after_step(epoch)
        scheduler.step()
    return state_of(run)


def test_fit_equals_a_loop_by_hand(capsys):
    expected = by_hand(new_run(), range(3))
    history = fit(run := new_run(), progress=True)
    assert state_of(run) == expected
    assert history["lr"] == [0.05, 0.05, 0.025]
    assert "epoch 3/3" in capsys.readouterr().err
    assert "val_accuracy" in str(history)
    model, (x, y) = run[0].eval(), run[3].dataset.tensors
    assert history["val_loss"][-1] == pytest.approx(cross_entropy(model(x), y).item(), rel=1e-5)
    assert history["val_accuracy"][-1] == (model(x).argmax(1) == y).sum().item() / 40 > 0.8


@pytest.mark.parametrize("stop", [2, 5, 7])
def test_a_loop_by_hand_resumes(tmp_path, stop):
    run, steps = new_run(workers=2), itertools.count(1)
    expected = by_hand(run, range(3), lambda epoch: next(steps) == stop and nn.save(tmp_path / "r", *run, extra=epoch))
    resumed = new_run(seed=1)
    assert by_hand(resumed, range(nn.load(tmp_path / "r", *resumed), 3)) == expected


# An epoch calls the loss for 5 steps and then for 3 batches of validation.
@pytest.mark.parametrize("call", [1, 5, 6, 8, 11, 24])
def test_ctrl_c_waits_for_the_step_and_the_run_resumes(tmp_path, call):
    history, options = fit(run := new_run(), patience=5), {"checkpoint": tmp_path / "run", "patience": 5}
    expected = state_of(run)
    with pytest.raises(KeyboardInterrupt):
        fit(new_run(), signalling(call, signal.SIGINT), **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert fit(resumed := new_run(seed=1), **options) == history
    assert state_of(resumed) == expected


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_process_resumes(tmp_path):
    history = fit(run := new_run())
    expected, path = state_of(run), tmp_path / "run"
    killed = subprocess.run(
        [sys.executable, __file__, path], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert killed.returncode == -signal.SIGKILL
    assert ad.load(path)["extra"]["fit"]["steps"] == 8
    assert fit(resumed := new_run(seed=1), checkpoint=path) == history
    assert state_of(resumed) == expected


def test_early_stopping_restores_the_best_weights():
    run = new_run()
    x, y = run[3].dataset.tensors
    history = fit(run, epochs=50, validation=[(x, 1 - y)], patience=2)
    assert history.stopped_early
    assert len(history["loss"]) == history.best_epoch + 3
    assert nn.evaluate(run[0], [(x, 1 - y)], cross_entropy)["loss"] == min(history["val_loss"])


def test_clipping_and_the_timing_of_schedules():
    model, batches = nn.Linear(1, 1, bias=False), [(ad.ones(1, 1), None)] * 2
    before, sgd = model.weight.item(), optim.SGD(model.parameters(), lr=1)
    options = {"clip_norm": 0.5, "progress": False}
    nn.fit(model, batches, lambda output, _: 100 * output.sum(), sgd, **options)
    assert model.weight.item() == pytest.approx(before - 1, abs=1e-5)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(sgd, patience=0)
    history = nn.fit(model, batches, lambda output, _: 0 * output.sum(), sgd, 3, scheduler=plateau, **options)
    assert history["lr"] == [1, 1, 0.1]
    cycle = optim.lr_scheduler.OneCycleLR(sgd, 1, total_steps=6)
    nn.fit(model, batches, lambda output, _: output.sum(), sgd, 3, scheduler=cycle, **options)
    assert cycle.last_epoch == 6


def test_an_optimizer_that_needs_a_closure():
    class Twice(optim.SGD):
        def step(self, closure):
            super().step(closure)
            super().step(closure)

    model = nn.Linear(1, 1, bias=False)
    before, batches = model.weight.item(), [(ad.ones(1, 1), None)]
    history = nn.fit(model, batches, lambda output, _: output.sum(), Twice(model.parameters(), lr=1), progress=False)
    assert (history["loss"], model.weight.item()) == ([before], pytest.approx(before - 2))


@pytest.mark.parametrize("name", ["LBFGS", "BFGS", "DFP", "Newton"])
def test_a_second_order_fit_solves_least_squares_across_a_resumption(tmp_path, name):
    x, y = ad.randn(20, 3).double(), ad.randn(20, 1).double()
    for epochs in (1, 8):
        model = nn.Linear(3, 1, bias=False).double()
        optimizer = getattr(optim, name)(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")
        history = nn.fit(model, [(x, y)], nn.MSELoss(), optimizer, epochs, checkpoint=tmp_path / "run", progress=False)
    assert history["loss"] == sorted(history["loss"], reverse=True) and len(history["loss"]) == 8
    np.testing.assert_allclose(model.weight.numpy().T, np.linalg.lstsq(x.numpy(), y.numpy())[0], atol=1e-3)


def test_a_diverged_run_raises_and_keeps_its_checkpoint(tmp_path):
    fit(new_run(), epochs=1, checkpoint=tmp_path / "run")
    content = (tmp_path / "run").read_bytes()
    with pytest.raises(FloatingPointError, match="batch 1 of epoch 2"):
        fit(new_run(), lambda output, y: output.sum() * np.nan, checkpoint=tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == content


@pytest.mark.parametrize(
    "options",
    [{"metrics": ["f1"]}, {"monitor": "f1"}, {"patience": 0}, {"checkpoint_every": 2}, {"schedule_every": "day"}],
)
def test_bad_options_raise_before_training(options):
    before = state_of(run := new_run())
    with pytest.raises(ValueError, match=r"fit|metrics"):
        fit(run, **options)
    assert state_of(run) == before


@pytest.mark.parametrize("fault", ["width", "optimizer", "order", "scheduler", "loader", "short", "bit", "version"])
def test_a_bad_checkpoint_changes_nothing(tmp_path, fault):
    path, saved = tmp_path / "run", new_run()
    by_hand(saved, range(3))
    nn.save(path, *saved)
    run, content = list(new_run(seed=1, width=9 if fault == "width" else 8)), path.read_bytes()
    match fault:
        case "optimizer":
            run[1] = optim.AdamW(run[0].parameters())
        case "order":
            run[1].param_groups[0]["params"].reverse()
        case "scheduler":
            run[2] = optim.lr_scheduler.ExponentialLR(run[1], 0.9)
        case "loader":
            run[3] = DataLoader(run[3].dataset, 4, shuffle=True)
        case "short":
            path.write_bytes(content[:-20])
        case "bit":
            path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        case "version":
            ad.save(ad.load(path) | {"version": 3}, path)
    before = state_of(run)
    with pytest.raises((ValueError, RuntimeError), match=r"0\.weight|checkpoint's|loader|damaged|version 3"):
        nn.load(path, *run)
    assert state_of(run) == before


def test_tied_weights_stay_tied(tmp_path):
    untied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied = copy.deepcopy(untied)
    tied[1].weight = tied[0].weight
    nn.save(tmp_path / "tied", tied)
    nn.init.zeros_(tied[0].weight)
    nn.load(tmp_path / "tied", tied)
    assert tied[1].weight is tied[0].weight
    assert tied[1].weight.tolist() == untied[0].weight.tolist()
    nn.save(tmp_path / "untied", untied)
    with pytest.raises(ValueError, match="tied in the model"):
        nn.load(tmp_path / "untied", tied)


def test_every_global_random_state_comes_back(tmp_path):
    nn.save(tmp_path / "run", model := nn.Linear(1, 1))
    expected = ad.rand(()).item(), np.random.randn(), random.gauss()
    nn.load(tmp_path / "run", model)
    assert (ad.rand(()).item(), np.random.randn(), random.gauss()) == expected


if __name__ == "__main__":
    fit(new_run(workers=1), signalling(13, signal.SIGKILL), checkpoint=sys.argv[1], checkpoint_every=2)
