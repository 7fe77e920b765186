"""The command, and `as_torch`, in processes of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.libraries.harness import require

ROOT = Path(__file__).parents[2]


def python(folder, *arguments, files=None, status=0):
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


SURROUNDINGS = "import sys; print(__name__, sys.argv, sys.path[0], globals().get('__file__'), __package__ or None)"


@pytest.mark.parametrize("how", ["tool/__main__.py", "tool", "-m tool", "-c"])
def test_a_program_starts_as_it_does_under_python(tmp_path, how):
    arguments = [*how.split(), *[SURROUNDINGS][: how == "-c"], "-q", "--help"]
    plain = python(tmp_path, *arguments, files={"tool/__main__.py": SURROUNDINGS})
    ours = python(tmp_path, "-m", "autodiff", *arguments)
    assert ours.stdout == plain.stdout
    assert len(ours.stderr.splitlines()) == 1 and "standing in for torch" in ours.stderr


def test_a_project_with_its_own_nn_and_optim_and_with_children(tmp_path):
    script = """
        import multiprocessing, subprocess, sys
        import nn, optim.mine, torch

        def describe(x):
            return torch.__version__, type(x.shape).__name__, nn.MINE, len(nn.Holder().state_dict())

        if __name__ == "__main__":
            assert optim.mine.MINE and torch.optim.SGD and torch.nn is not nn
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.apply(describe, [torch.ones(1)]) == (torch.__version__, "Size", True, 0)
            child = "import sys; assert 'autodiff' not in sys.modules; import torch.nn, torch; print(torch.__version__)"
            subprocess.run([sys.executable, "-c", child], check=True)
            sys.exit(3)
    """
    own_nn = """
        import torch
        MINE = True
        class Holder(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.ignored = [torch.nn.Linear(1, 1)]
    """
    files = {"app/train.py": script, "app/nn.py": own_nn, "app/optim/mine.py": "MINE = True"}
    done = python(tmp_path, "-m", "autodiff", "-q", "app/train.py", files=files, status=3)
    assert done.stdout.strip().endswith("+tapegrad") and not done.stderr


def test_an_error_shows_the_programs_frames_alone(tmp_path):
    files = {"train.py": "def f():\n    return 1 / 0\nf()\n"}
    assert python(tmp_path, "-m", "autodiff", "-q", "train.py", files=files, status=1).stderr == (
        python(tmp_path, "train.py", status=1).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "message"), [("", "usage"), ("-m", "usage"), ("--fast x.py", "'--fast'"), ("x.py", "no such file")]
)
def test_bad_arguments(arguments, message, monkeypatch, capsys):
    from autodiff.compat.alias import runner

    monkeypatch.setattr(sys, "argv", ["tapegrad", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        runner.main()
    assert message in capsys.readouterr().err


def test_as_torch_needs_no_pytorch_and_may_be_repeated(tmp_path):
    script = """
        import importlib.machinery, importlib.metadata, sys
        class Uninstalled(importlib.machinery.PathFinder):
            @classmethod
            def find_spec(cls, name, *more):
                assert name.partition(".")[0] != "torch" or "." in name
                return super().find_spec(name, *more)
            find_distributions = staticmethod(lambda context: ())
        sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Uninstalled
        import autodiff as ad
        first = ad.as_torch()
        import torch
        assert ad.as_torch() is torch is first and importlib.metadata.version("torch") == torch.__version__
        assert importlib.metadata.packages_distributions() == {"torch": ["torch"]}
    """
    assert len(python(tmp_path, "-c", textwrap.dedent(script)).stderr.splitlines()) == 1


def test_as_torch_refuses_once_pytorch_is_imported(torch):
    import autodiff as ad
    from autodiff.conventions import pytorch

    with pytest.raises(RuntimeError, match="already imported"):
        ad.as_torch()
    assert sys.modules["torch"] is torch and not pytorch.writable_numpy


@pytest.mark.large
def test_a_notebook(tmp_path, monkeypatch):
    require("nbclient ipykernel")
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    cells = ["import autodiff as ad\nad.as_torch()", "import torch\ntorch.ones(2, dtype=torch.float64).shape"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook).execute()
    assert notebook.cells[1].outputs[0].data["text/plain"] == "torch.Size([2])"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no sh")
def test_pythons_options_and_a_command(tmp_path):
    show = "import sys, torch; print(sys.flags.optimize, sys.warnoptions, torch.__version__[-8:], sys.argv[1:])"
    done = python(tmp_path, "-m", "autodiff", "-q", "-uO", "-W", "ignore", "show.py", "-u", files={"show.py": show})
    assert done.stdout == "1 ['ignore'] tapegrad ['-u']\n" and not done.stderr
    done = python(tmp_path, "-m", "autodiff", "sh", "-c", f"'{sys.executable}' -m autodiff -q - x < show.py")
    assert done.stdout == "0 [] tapegrad ['x']\n"
