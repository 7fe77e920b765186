"""What `nn.save` will and will not write, and what `nn.load` makes of damaged and of old files."""

import math
import shutil

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.serialization import tensor_files
from nn.train.checkpoints import VERSION
from tests.stored import write as stored

VERSIONS = range(1, VERSION + 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoints_of_every_version_load(version):
    run = stored.untrained(seed=1, lr=0.3)
    assert nn.load(stored.FOLDER / f"untrained-{version}.safetensors", *run) == {"epoch": 0}
    assert run[1].param_groups[0]["lr"] == 0.1
    ad.testing.assert_close(run[0].state_dict(), stored.untrained()[0].state_dict())


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", ["loader", "list"])
def test_runs_of_every_version_resume_in_mid_epoch(path, version, kind):
    def new_run(**options):
        return stored.listed(stored.untrained(**options)) if kind == "list" else stored.untrained(**options)

    shutil.copy(stored.FOLDER / f"fit-{kind}-{version}.safetensors", path)
    for other in {"lr": 0.2}, {"gamma": 0.9}:
        with pytest.raises(ValueError, match="other hyperparameters"):
            stored.fit(new_run(**other), checkpoint=path)
    expected = stored.fit(unbroken := new_run(), 4)
    stored.fit(resumed := new_run(seed=1), 3, checkpoint=path)
    history = stored.fit(resumed, 4, checkpoint=path)
    # The file may be from a processor that rounds otherwise.
    ad.testing.assert_close(dict(history), dict(expected), rtol=1e-4, atol=1e-6)
    ad.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"epoch", b"epocj"), (b'"shape":[2,3]', b'"shape":[3,2]'), (b'"I16"', b'"F16"'), (b'[[\\"b', b'[[\\"c')],
    ids=["key", "shape", "dtype", "inner key"],
)
def test_the_checksum_covers_more_than_values(path, old, new):
    nn.save(path, model := nn.Linear(1, 1), extra={"epoch": 1, "a": {"b": np.zeros((2, 3), np.int16)}})
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))
    with pytest.raises(ValueError, match="checksum"):
        nn.load(path, model)


def test_extra_comes_back_as_it_was(path):
    extra = {"classes": list(np.unique(["a", "b"])), np.int8(1): (np.float64(0.1), 1j), "w": nn.Parameter(ad.ones(1))}
    nn.save(path, model := nn.Linear(1, 1), extra=extra)
    assert repr(nn.load(path, model)) == repr(extra)
    assert type(ad.load(path)["model"]["weight"]) is ad.Tensor


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["weight", "running_var", "exp_avg_sq"])
def test_a_diverged_run_replaces_no_file(path, where, value):
    model = nn.BatchNorm1d(2)
    model(ad.randn(4, 2)).square().sum().backward()
    (optimizer := optim.Adam(model.parameters())).step()
    nn.save(path, model, optimizer)
    good = path.read_bytes()
    (model.state_dict(keep_vars=True) | optimizer.state[model.bias])[where].data[0] = value
    with pytest.raises(FloatingPointError, match=f"(?i){where} holds {value}"):
        nn.save(path, model, optimizer)
    assert path.read_bytes() == good
    for _ in range(2):
        nn.save(path.with_name("post-mortem"), model, optimizer)


def test_infinities_that_belong_are_saved(path):
    nn.save(path, model := nn.Linear(2, 2))
    model.register_buffer("mask", ad.zeros(2))
    model.register_buffer("lowest", ad.tensor(math.inf))
    model.transitions = nn.Parameter(ad.tensor([0, -math.inf]))
    nn.save(path, model)
    model.mask[0] = -math.inf
    nn.save(path, model)
    assert ad.load(path)["model"]["mask"].tolist() == [-math.inf, 0]


def test_parameters_outside_the_model_are_saved(path):
    model, temperature = nn.Linear(1, 1), nn.Parameter(ad.tensor(2.0))
    nn.save(path, model, optimizer := optim.SGD([*model.parameters(), temperature]))
    nn.init.zeros_(temperature)
    nn.load(path, model, optimizer)
    assert temperature.item() == 2


def test_saving_reads_tensors_where_they_lie(path, monkeypatch):
    model, written = nn.Linear(3, 3), {}
    model(ad.ones(3)).sum().backward()
    (optimizer := optim.Adam(model.parameters())).step()
    monkeypatch.setattr(tensor_files, "write", lambda file, arrays, metadata: written.update(arrays))
    nn.save(path, model, optimizer)
    assert np.shares_memory(written["model.weight"], model.weight.numpy())
    assert np.shares_memory(
        written["optimizer.0.state.state.0.exp_avg"], optimizer.state[model.weight]["exp_avg"].numpy()
    )


def test_overrides_and_hooks_take_part(path):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = nn.Sequential(Versioned(1, 1))
    model(ad.ones(1)).backward()
    (optimizer := optim.SGD(model.parameters(), momentum=0.9)).step()
    optimizer.register_state_dict_post_hook(lambda _, saved: saved["state"][0]["momentum_buffer"].mul_(3) and None)
    nn.save(path, model, optimizer)
    assert optimizer.state[model[0].weight]["momentum_buffer"].item() == 1
    nn.load(path, model, optimizer)
    assert optimizer.state[model[0].weight]["momentum_buffer"].item() == 3
    assert model[0].loaded_version == 2


def test_a_run_that_changes_while_it_is_saved_replaces_no_file(path, monkeypatch):
    def write_late(*arguments, write=tensor_files.write):
        nn.init.zeros_(model.weight)
        write(*arguments)

    nn.save(path, model := nn.Linear(2, 2))
    good = path.read_bytes()
    monkeypatch.setattr(tensor_files, "write", write_late)
    with pytest.raises(RuntimeError, match="another thread"):
        nn.save(path, model)
    assert path.read_bytes() == good
