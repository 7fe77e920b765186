"""Saving and loading under the alias."""

import io
import zipfile

import pytest

pytestmark = pytest.mark.aliased


def test_save_writes_pytorchs_format_unless_the_name_says_otherwise(tmp_path):
    import torch

    for name in ("a.pt", "a.safetensors"):
        torch.save({"w": torch.ones(2, dtype=torch.bfloat16)}, tmp_path / name)
        assert zipfile.is_zipfile(tmp_path / name) == (name == "a.pt")
        assert torch.load(tmp_path / name, mmap=True)["w"].dtype is torch.bfloat16


def test_dtypes_sizes_and_devices_come_back_as_themselves():
    import torch

    torch.save([torch.float16, torch.ones(2, 3).shape, torch.device("cpu")], file := io.BytesIO())
    with torch.device("meta"):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert repr(loaded[:2]) == "[torch.float16, torch.Size([2, 3])]" and loaded[2] == torch.device("cpu")


def test_a_run_of_fit_stays_in_our_format(tmp_path):
    import torch

    torch.nn.save(path := tmp_path / "run", model := torch.nn.Linear(1, 1), extra=3)
    assert not zipfile.is_zipfile(path) and torch.nn.load(path, model) == 3


def test_the_hub_is_at_pytorchs_paths():
    from torch.hub import HASH_REGEX, load_state_dict_from_url
    from torch.utils.model_zoo import load_url

    assert load_url is load_state_dict_from_url and HASH_REGEX.search("net-12ab.pth")[1] == "12ab"


def test_a_saved_state_dict_opens_with_the_default_settings(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).type(torch.float64)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt")["0.num_batches_tracked"].dtype is torch.float64


def test_a_saved_version_has_pytorchs_class(tmp_path):
    import torch

    torch.save({"version": torch.__version__}, tmp_path / "run.pt")
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "run.pt") == [
        "torch.torch_version.TorchVersion"
    ]
    assert torch.load(tmp_path / "run.pt", weights_only=False)["version"] > "2.9"
