"""What `import torch` finds under the alias."""

import importlib
import importlib.metadata
import importlib.util

import pytest

pytestmark = pytest.mark.aliased


def test_modules_are_our_own():
    import torch
    import torch.nn.functional as F
    from torch.optim.lr_scheduler import StepLR
    from torch.utils.data import DataLoader

    import autodiff as ad

    assert torch.Tensor is ad.Tensor and torch.nn is ad.nn and F is ad.nn.functional and torch.fft is ad.fft
    assert StepLR is ad.optim.lr_scheduler.StepLR and DataLoader is ad.utils.data.DataLoader


def test_inner_paths():
    import torch
    import torch.backends.cudnn as cudnn
    from torch.distributions.normal import Normal
    from torch.nn.modules.batchnorm import _BatchNorm
    from torch.nn.utils.weight_norm import weight_norm
    from torch.optim.adamw import AdamW
    from torch.optim.optimizer import Optimizer
    from torch.utils.data.dataloader import default_collate
    from torch.utils.data.distributed import DistributedSampler

    assert issubclass(torch.nn.BatchNorm2d, _BatchNorm) and torch.nn.modules.module.Module is torch.nn.Module
    assert torch.nn.utils.weight_norm is weight_norm and issubclass(AdamW, Optimizer)
    assert cudnn is torch.backends.cudnn and Normal is torch.distributions.Normal
    assert default_collate is torch.utils.data.default_collate
    assert DistributedSampler is torch.utils.data.distributed.DistributedSampler


def test_every_row_of_the_tables_resolves():
    from autodiff.compat.alias import answers, inner_paths, placeholders

    for path in inner_paths.HOMES.keys() - {""}:
        assert not hasattr(importlib.import_module(f"torch.{path}"), "no_such_name")
    rows = [*inner_paths.RENAMED.items(), *answers.ANSWERS.items()]
    for path, names in rows + [(path, names.split()) for path, names in placeholders.NAMES.items()]:
        module = importlib.import_module(f"torch.{path}".strip("."))
        assert [name for name in names if not hasattr(module, name)] == [], path


def test_what_we_lack_is_not_found():
    import torch

    assert importlib.util.find_spec("torch.no_such_module") is None and not hasattr(torch, "no_such_name")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch.nn.no_such_module")


def test_a_placeholder_serves_as_a_base_and_raises_when_used():
    import torch.fx

    class Mine(torch.fx.Tracer):
        pass

    assert not isinstance(torch.ones(1), torch.fx.Proxy)
    with pytest.raises(NotImplementedError, match=r"no torch\.fx\.Tracer"):
        Mine()


def test_the_version():
    import torch

    assert torch.__version__ == importlib.metadata.version("torch") == "2.13.0+tapegrad"
    assert "2.9" < torch.__version__ < (2, 14) and torch.__version__ >= (2, 13) and not torch.__version__ < "2.2.0"
    assert importlib.util.find_spec("torch").name == "torch"


def test_the_table_of_meanings_lists_every_switch():
    from autodiff.compat.meanings import SWITCHES
    from autodiff.conventions import pytorch

    switches = {name: value for name, value in vars(type(pytorch)).items() if not name.startswith("_")}
    assert switches == dict.fromkeys(SWITCHES, False) and all(getattr(pytorch, name) for name in switches)
