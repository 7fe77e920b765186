"""What `import torch` finds under the alias."""

import importlib
import importlib.metadata
import importlib.util
import warnings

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


def test_code_can_mention_what_we_lack():
    import torch
    import torch.no_such_package.inner as inner
    from torch.nn.utils import NoSuchBase
    from torch.no_such_package.other import no_such_function
    from torch.serialization import NoSuchAnnotation

    class Mine(NoSuchBase[int]):
        kinds = (inner.deeper.Kind, torch.NoSuchKind | None, NoSuchAnnotation, torch.nn.init.NoSuchKind)

    Mine.setting = table = {torch.ops.aten.no_such_op.default: 1}
    assert table and not isinstance(torch.ones(1), Mine.kinds)
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
    flag, settings = torch.backends.no_such_flag, torch.backends.no_such_settings
    for use in Mine, no_such_function, lambda: not flag, lambda: [*flag], lambda: setattr(settings, "engine", "x"):
        with pytest.raises(NotImplementedError, match=r"tapegrad has no torch\.[\w.]*(NoSuch|no_such)"):
            use()
    for option in "dtype", "layout", "device":
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            torch.ones(1, **{option: flag})


def test_code_that_tests_for_what_we_lack_is_told():
    import torch

    assert torch.mentioned_before is not None and not hasattr(torch, "mentioned_before")
    assert getattr(torch.ops.aten, "no_such_op", None) is None
    with pytest.raises(AttributeError, match="tapegrad"):
        _ = torch.mentioned_before
    with pytest.raises(ImportError):
        from torch.nn import NoSuchLayer  # noqa: F401
    with pytest.raises(ImportError):
        import torch.tested_for


def test_functorch_is_the_older_name_of_func():
    import torch
    from functorch import vmap

    assert vmap is torch.func.vmap


def test_an_inner_module_lists_its_layers():
    import torch

    found = vars(torch.nn.modules.activation)
    assert found["ReLU"] is torch.nn.ReLU and "Swish" not in found and "Conv2d" not in found
