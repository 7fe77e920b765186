"""Lightning's Trainer and Fabric, in one process and in two."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.interpreters import ROOT
from tests.libraries.harness import compare, difference, require

pytestmark = pytest.mark.large


def in_one_process(name, *args):
    from tests.libraries import training_programs

    with tempfile.TemporaryDirectory() as folder:
        return getattr(training_programs, name)(folder, *args)


@pytest.mark.parametrize(
    "name", ["lightning_defaults", "lightning_resumption", "lightning_gan", "fabric", "accelerate"]
)
def test_one_process(name):
    compare(in_one_process, name, needs="lightning accelerate tensorboard")


def test_mixed_precision():
    compare(in_one_process, "lightning_bfloat16", needs="lightning", tolerance=3e-2)


@pytest.mark.parametrize(
    ("launcher", "arguments"),
    [
        ([], ["lightning_ranks", "ddp"]),
        ([], ["lightning_ranks", "ddp_spawn"]),
        ([], ["fabric", "2"]),
        (["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"], ["accelerate"]),
    ],
    ids=["ddp", "ddp_spawn", "fabric", "accelerate"],
)
def test_two_processes(tmp_path, monkeypatch, launcher, arguments):
    require("torch lightning accelerate tensorboard mpi4py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    found = []
    for name, alias in ("ours", ["-m", "autodiff"]), ("theirs", []):
        (folder := tmp_path / name).mkdir()
        program = Path(__file__).with_name("training_programs.py")
        subprocess.run([sys.executable, *alias, *launcher, program, folder, *arguments], check=True, timeout=900)
        found.append(pickle.loads((folder / "result.pickle").read_bytes()))
    print(f"{arguments}: largest difference {difference(*found, 1e-4):.1e}")
