"""`ad.nn` and `ad.optim` are ours and load once, whatever files lie beside a script."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad
import nn
import optim

ROOT = Path(ad.__file__).parents[1]
LOADED_ONCE = """
import os, sys
files = {id(m): os.path.realpath(m.__file__) for name, m in sys.modules.items()
         if name.partition(".")[0] in ("autodiff", "nn", "optim") and getattr(m, "__file__", None)}
assert len(set(files.values())) == len(files)
"""


def run(folder, script, *own):
    """Run a script that has the files `own` beside it."""
    for name in own:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("MINE = True\nscale = 2.0\ndef scaled(x): return x * scale\n")
    (folder / "script.py").write_text(script + LOADED_ONCE)
    command, environment = [sys.executable, "-W", "error", "script.py"], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "first",
    [
        "import nn",
        "from optim.lr_scheduler import StepLR",
        "import autodiff; autodiff.nn.models",
        "import autodiff.nn.functional.linear, autodiff.optim",
    ],
)
def test_both_names_give_one_module_in_any_order(tmp_path, first):
    script = f"""{first}
import nn.functional.linear, nn.models, optim, autodiff as ad
import nn.functional as F, autodiff.nn.functional as G
from autodiff.optim import SGD
assert ad.nn is nn and ad.optim is optim and F is G and SGD is optim.SGD and nn.models is ad.nn.models
assert F.linear(ad.ones(1, 2), ad.ones(3, 2)).shape == (1, 3)
"""
    run(tmp_path, script)


@pytest.mark.parametrize(
    ("own", "script"),
    [
        ("optim.py", "import nn, optim, autodiff as ad; assert optim.MINE and ad.nn is nn and ad.optim.SGD"),
        ("optim/first_order.py", "import nn, autodiff as ad; assert ad.optim.SGD and ad.nn is nn"),
        ("nn.py", "import nn, optim, autodiff as ad; assert nn.MINE and ad.optim is optim and ad.utils.data.Dataset"),
    ],
)
def test_a_users_file_hides_only_its_own_name(tmp_path, own, script):
    run(tmp_path, script, own)


def test_a_users_package_keeps_its_modules_and_its_name_stays_free(tmp_path):
    script = """
import sys, nn
assert "optim" not in sys.modules
import optim.first_order
assert optim.first_order.MINE and not hasattr(optim, "SGD")
"""
    run(tmp_path, script, "optim/__init__.py", "optim/first_order.py")


def test_a_whole_run_beside_a_users_nn_and_optim(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    (tmp_path / "before.pickle").write_bytes(pickle.dumps((model, optim.SGD(model.parameters(), 0.1))))
    script = """
import pathlib, pickle
import optim as mine
import autodiff as ad
import autodiff.nn.functional as F
from autodiff.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    model, optimizer = pickle.loads(pathlib.Path("before.pickle").read_bytes())
    assert type(model) is ad.nn.Sequential and type(optimizer) is ad.optim.SGD
    x = ad.linspace(-1, 1, 16).view(8, 2)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    for start in ("spawn", None):
        loader = DataLoader(data, 4, num_workers=1, multiprocessing_context=start)
        assert ad.equal(ad.cat([batch for batch, _ in loader]), x)
    ad.nn.fit(model, DataLoader(data, 4), F.mse_loss, optimizer, 1, progress=False)
    ad.nn.save("run.safetensors", model, optimizer)
    pathlib.Path("after.pickle").write_bytes(pickle.dumps(model))

    compiled = ad.compile(lambda x: mine.scaled(model(x)), fullgraph=True)
    with ad.no_grad():
        for mine.scale in (2.0, 2.0, 3.0):
            assert ad.allclose(compiled(x), mine.scale * model(x), atol=1e-6)
"""
    run(tmp_path, script, "nn.py", "optim.py")
    trained = pickle.loads((tmp_path / "after.pickle").read_bytes())
    assert type(trained) is nn.Sequential and not ad.equal(trained[0].weight, model[0].weight)
    nn.load(tmp_path / "run.safetensors", model, optim.SGD(model.parameters(), 0.1))
    assert ad.equal(trained[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("autodiff.utils.data.dataloader", "DataLoader", nn.data.DataLoader),
        ("autodiff.utils.checkpoint", "checkpoint", ad.checkpoint),
        ("autodiff.distributions.normal", "Normal", ad.distributions.Normal),
        ("autodiff.autograd", "detect_anomaly", ad.detect_anomaly),
        ("nn.parameter", "Parameter", nn.Parameter),
    ],
)
def test_pytorchs_inner_paths(module, name, expected):
    assert getattr(importlib.import_module(module), name) is expected


@pytest.mark.parametrize("name", ["nn.absent", "autodiff.optim.absent", "autodiff.distributions.absent"])
def test_a_missing_module_raises_under_its_own_name(name):
    with pytest.raises(ModuleNotFoundError, match=f"'{name}'"):
        importlib.import_module(name)
