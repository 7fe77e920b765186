import io
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy

import autodiff as ad
import nn
from autodiff import serialization


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_nested_values_come_back_with_their_types(path):
    plain = {"a": [1, 2.5, None, True, "é\n<b>"], 3: (float("inf"), 2**80, 1j), (1, 2): {}, "": [], "tuple": ()}
    ad.save(plain, path)
    assert repr(ad.load(path)) == repr(plain)
    ad.save([np.float32(1.5), np.arange(3), ad.ones(2, requires_grad=True)], path)
    assert repr(ad.load(path)) == "[np.float32(1.5), array([0, 1, 2]), tensor([1., 1.], requires_grad=True)]"


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_every_layout_and_dtype_comes_back(dtype, rng):
    values = (9 * rng.random((2, 3, 4)) + (1j if dtype[0] == "c" else 0)).astype(dtype)
    x = ad.tensor(values)
    saved = [x.permute(2, 0, 1), x.mT.clone(), x[0, 0, 0], x[:0], x[:, ::2], x[0].expand(2, 3, 4)]
    file = io.BytesIO()
    ad.save(saved, file)
    for got, want in zip(ad.load(io.BytesIO(file.getvalue())), saved, strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)
        got.zero_()


def test_paths_that_collide_stay_apart(path):
    ad.save({"a.b": ad.tensor(1), "a": {"b": ad.tensor(2)}, "__metadata__": ad.tensor(3)}, path)
    found = ad.load(path)
    assert [found["a.b"].item(), found["a"]["b"].item(), found["__metadata__"].item()] == [1, 2, 3]


def test_weights_go_both_ways_with_pytorch(path, torch):
    from safetensors.torch import load_file, save_file

    ours, theirs = nn.Sequential(nn.Linear(3, 2)), torch.nn.Sequential(torch.nn.Linear(3, 2))
    ad.save(ours.state_dict(), path)
    theirs.load_state_dict(load_file(path))
    assert theirs[0].weight.tolist() == ours[0].weight.tolist()
    for dtype in (torch.float16, torch.bfloat16):
        save_file(theirs.to(dtype).state_dict(), path)
        ours.load_state_dict(ad.load(path))
        assert theirs[0].weight.tolist() == ours[0].weight.tolist() and ours[0].weight.dtype == ad.float32


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    ad.save(1, path)
    with pytest.raises(TypeError, match=r"Linear at 'model'.*state_dict\(\)"):
        ad.save({"model": nn.Linear(1, 1)}, path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        ad.save(2, path)
    assert ad.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_bad_files_name_the_cause(path, monkeypatch):
    whole = safetensors.numpy.save({"w": np.ones(100)})
    for content, cause in [(whole[:-1], "cut short"), (b"", "cut short"), (pickle.dumps([1]), "pickle")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ad.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        ad.save(1, path)
    with pytest.raises(ValueError, match="newer tapegrad"):
        ad.load(path)
