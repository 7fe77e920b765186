"""Whole programs run on tapegrad and, with only their import lines changed, on PyTorch."""

import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent.parent / "examples" / "ported"
PYTORCH_IMPORTS = {
    "import autodiff as torch": "import torch",
    "import nn": "from torch import nn",
    "import nn.functional as F": "import torch.nn.functional as F",
    "import optim": "from torch import optim",
    "from nn.data": "from torch.utils.data",
    "from autodiff.distributions": "from torch.distributions",
}


def run(name, on_pytorch=False):
    """What a program's `main` returns."""
    path = PROGRAMS / f"{name}.py"
    source = path.read_text(encoding="utf-8")
    if on_pytorch:
        for ours, theirs in PYTORCH_IMPORTS.items():
            source = re.sub(rf"^{re.escape(ours)}(?=$| import )", theirs, source, flags=re.MULTILINE)
        assert not re.search(r"^\s*(import|from) (autodiff|nn|optim)\b", source, flags=re.MULTILINE)
    namespace = {"__name__": name}
    exec(compile(source, path, "exec"), namespace)
    return namespace["main"]()


@pytest.fixture(params=["tapegrad", "pytorch"])
def on_pytorch(request):
    return request.param == "pytorch" and bool(request.getfixturevalue("torch"))


def test_the_classifier_learns_and_comes_back_from_its_checkpoint(on_pytorch):
    results = run("classifier", on_pytorch)
    assert results["restored_accuracy"] == results["best_accuracy"] > 0.95
    assert results["momentum"] == 0.9


def test_the_language_model_learns_its_text(on_pytorch):
    results = run("language_model", on_pytorch)
    assert results["last_perplexity"] < 2 < 10 < results["first_perplexity"]


@pytest.mark.large
def test_the_gan_covers_the_ring(on_pytorch):
    results = run("gan", on_pytorch)
    assert results["last_distance"] < 0.25 < 0.5 < results["first_distance"]
    assert results["emptiest_sector"] > 0.06


def test_the_policy_balances_the_pole(on_pytorch):
    results = run("policy_gradient", on_pytorch)
    assert results["first_length"] < 35 < 80 < results["last_length"]


def test_the_fit_finds_the_truth_by_the_same_steps_on_both(torch):
    results = run("lbfgs_fit")
    assert results == pytest.approx(run("lbfgs_fit", on_pytorch=True), rel=1e-6)
    for name, truth in {"amplitude": 2.0, "decay": 0.3, "frequency": 3.0, "phase": 0.5}.items():
        assert abs(results[name] - truth) < 3 * results[f"{name}_error"] < 0.1
