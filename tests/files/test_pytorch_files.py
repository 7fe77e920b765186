"""Files that the real PyTorch writes and we read, and the other way round."""

import argparse
import collections
import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff import serialization
from autodiff.serialization import LoadError, save_pytorch

DTYPES = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64 complex128 uint16 uint32 uint64"
either_format = pytest.mark.parametrize("zipped", [True, False])


def written(save, value, zipped=True, **options):
    save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    file.seek(0)
    return file


def described(value):
    """What is to be equal between the libraries."""
    if hasattr(value, "requires_grad"):
        dtype = str(value.dtype).removeprefix("torch.")
        return type(value).__name__, dtype, tuple(value.shape), value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    return [described(item) for item in value] if type(value) in (list, tuple) else value


def assorted(lib, dtypes):
    x = lib.arange(24.0).reshape(2, 3, 4)
    return {
        "dtypes": [lib.arange(6).to(getattr(lib, name)).reshape(2, 3) for name in dtypes],
        "views": [x[1], x, x.permute(2, 0, 1), x[:, 1:, ::2], x[0, 0, 1], x[:, :1].expand(2, 5, 4), x.unfold(2, 2, 1)],
        "odd": [lib.tensor(3), lib.zeros(0, 3), lib.zeros(0, dtype=lib.int64), x[:0], lib.ones(1, 1)],
        "tracked": (lib.nn.Parameter(lib.ones(2)), lib.nn.Parameter(lib.ones(1), False), lib.ones(2).requires_grad_()),
        "plain": [None, True, 2**80, 1.5, 2j, "é", b"\xff", bytearray(b"a"), {1, 2}, collections.Counter("aab")],
        (1, 2): collections.OrderedDict(a=lib.tensor([1 + 2j]).conj()),
    }


@either_format
@pytest.mark.parametrize("protocol", [2, 5])
def test_we_read_what_pytorch_writes(torch, zipped, protocol):
    saved = assorted(torch, DTYPES.split())
    for weights_only in (None, False):
        loaded = ad.load(written(torch.save, saved, zipped, pickle_protocol=protocol), weights_only=weights_only)
        assert described(loaded) == described(saved)
        assert [x.stride() for x in loaded["views"]] == [x.stride() for x in saved["views"]]


@either_format
def test_pytorch_reads_what_we_write(torch, zipped):
    dtypes = DTYPES.split()[: None if zipped else -3]  # PyTorch cannot read the newer dtypes from the older format
    saved = assorted(ad, dtypes)
    saved["laid out otherwise"] = [(y := ad.randn(3, 4).T * 2), y[1:], y.flip(0), y[::-1], ad.randn(2, 2).half().T]
    assert described(torch.load(written(save_pytorch, saved, zipped))) == described(saved)
    assert described(ad.load(written(save_pytorch, saved, zipped))) == described(saved)


@either_format
def test_shared_memory_stays_shared_and_the_tape_knows(torch, zipped):
    for lib, save, load in ((torch, torch.save, ad.load), (ad, save_pytorch, torch.load)):
        x = lib.zeros(2, 3)
        for order in (1, -1):
            row, whole, same, twin, turned = load(written(save, [x[1], x, x, x.detach(), x.T][::order], zipped))[
                ::order
            ]
            turned[2, 1] = 5
            assert whole is same and whole is not twin and row.tolist() == twin[1].tolist() == [0, 0, 5]
    whole, row = ad.load(written(torch.save, [x := torch.ones(2, 3), x[1]], zipped))
    loss = ((weight := ad.ones(3, requires_grad=True)) * row).sum()
    whole.zero_()
    # The tape has either copied the row, or knows that it has changed.
    try:
        loss.backward()
    except RuntimeError as error:
        assert "overwritten" in str(error)
    else:
        assert weight.grad.tolist() == [1, 1, 1]


def test_dtypes_sizes_devices_attributes_and_float8(torch):
    tagged, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    tagged.note, parameter.note = "a", "b"
    small = torch.tensor([0.5, -3.0]).to(torch.float8_e4m3fn)
    file = written(torch.save, [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), tagged, parameter, small])
    *loaded, small = ad.load(file)
    assert loaded[:3] == [ad.bfloat16, (2, 3), ad.device("cuda:1")] and loaded[1].numel() == 6
    assert (loaded[3].note, loaded[4].note, small.tolist()) == ("a", "b", [0.5, -3.0])
    back = torch.load(written(save_pytorch, loaded))
    assert back[:3] == [torch.bfloat16, (2, 3), torch.device("cuda:1")] and type(back[1]) is torch.Size
    assert (back[3].note, back[4].note, type(back[4])) == ("a", "b", torch.nn.Parameter)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_bare_storages_and_meta_tensors(torch):
    for lib, save, load in ((torch, torch.save, ad.load), (ad, save_pytorch, torch.load)):
        x = lib.tensor([[1.0, 2.0]])
        storage, x, meta = load(written(save, [x.storage(), x, lib.empty(10**6, 10**6, device="meta")]))
        x[0, 0] = 3
        assert storage.tolist() == [3, 2] and meta.is_meta and meta.shape == (10**6, 10**6)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays_need_no_trust_unless_they_hold_objects(protocol):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["a", "bé"]), np.ones(2, ">i4"), np.zeros((0, 2)), np.float32(2)]
    for got, want in zip(ad.load(written(save_pytorch, arrays, pickle_protocol=protocol)), arrays, strict=True):
        assert type(got) is type(want) and got.dtype.str[1:] == want.dtype.str[1:] and np.array_equal(got, want)
    with pytest.raises(LoadError, match="array of objects"):
        ad.load(written(save_pytorch, np.array([{}]), pickle_protocol=protocol))


def test_training_goes_on_from_the_others_checkpoint(torch):
    def build(lib):
        model = lib.nn.Sequential(lib.nn.Linear(3, 4), lib.nn.BatchNorm1d(4), lib.nn.Linear(4, 1))
        optimizer = lib.optim.AdamW([model[0].weight, *model[2].parameters()], lr=0.1)
        return model, optimizer, lib.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def train(lib, model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            (model(lib.arange(15.0).reshape(5, 3).sin()) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
        return model[2].weight.tolist()

    for first, save, second in ((torch, torch.save, ad), (ad, save_pytorch, torch)):
        run, resumed = build(first), build(second)
        train(first, *run)
        for part, state in zip(resumed, second.load(written(save, [x.state_dict() for x in run])), strict=True):
            part.load_state_dict(state)
        np.testing.assert_allclose(train(second, *resumed), train(first, *run), atol=1e-5)


@either_format
def test_other_names_are_refused_until_they_are_allowed(torch, zipped):
    content = written(torch.save, {"args": argparse.Namespace(lr=0.1), "w": torch.ones(1)}, zipped).getvalue()
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace.*weights_only=False"):
        ad.load(io.BytesIO(content))
    assert serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)) == ["argparse.Namespace"]
    assert ad.load(io.BytesIO(content), weights_only=False)["args"].lr == 0.1
    with serialization.safe_globals([argparse.Namespace]):
        with serialization.safe_globals([argparse.Namespace]):
            assert serialization.get_safe_globals() == [argparse.Namespace]
        assert ad.load(io.BytesIO(content))["args"].lr == 0.1
    serialization.add_safe_globals([(Settings, "argparse.Namespace")])
    assert type(ad.load(io.BytesIO(content))["args"]) is Settings
    serialization.clear_safe_globals()
    with pytest.raises(LoadError, match="refused"):
        ad.load(io.BytesIO(content))


class Settings:
    pass


@either_format
def test_whole_modules_load_when_trusted_or_allowed(torch, zipped):
    layers = torch.nn.Conv2d(2, 3, 3, bias=False), torch.nn.BatchNorm2d(3), torch.nn.ReLU(), torch.nn.Flatten()
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 2, 4, 4)
    with pytest.raises(LoadError, match=r"torch\.nn\.modules\.container\.Sequential"):
        ad.load(written(torch.save, model, zipped))
    with serialization.safe_globals([nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Flatten]):
        allowed = ad.load(written(torch.save, model, zipped))
    trusted, optimizer = ad.load(written(torch.save, (model, torch.optim.SGD(model.parameters()))), weights_only=False)
    for ours in (allowed, trusted):
        assert type(ours) is nn.Sequential and list(ours.state_dict()) == list(model.state_dict())
        np.testing.assert_allclose(ours(ad.tensor(x.numpy())).tolist(), model(x).tolist(), atol=1e-5)
    assert type(optimizer) is optim.SGD and optimizer.param_groups[0]["params"][0] is trusted[0].weight


@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_we_lack_says_what_to_do(torch, torchvision):
    blocks = torch.eye(2).to_sparse_bsr((1, 1))
    for weights_only in (True, False):
        with pytest.raises(LoadError, match=r"to_sparse\(\)"):
            ad.load(written(torch.save, blocks), weights_only=weights_only)
    with pytest.raises(LoadError, match="built on the real PyTorch"):
        ad.load(written(torch.save, torchvision.ops.Permute([0])), weights_only=False)
    np.savez(arrays := io.BytesIO(), a=[1])
    for content, cause in {arrays.getvalue(): r"np\.load", repacked({"constants.pkl": b""}): "TorchScript"}.items():
        with pytest.raises(LoadError, match=cause):
            ad.load(io.BytesIO(content))


def repacked(changes, value=None, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(written(save_pytorch, value)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new,
    ):
        records = {name.removeprefix("archive/"): old.read(name) for name in old.namelist()}
        for name, content in (records | changes).items():
            new.writestr(f"other name/{name}", content)
    return file.getvalue()


def test_archives_that_were_compressed_or_written_big_endian():
    changes = {"byteorder": b"big", "data/0": struct.pack(">3f", 1, 2, 3)}
    for compression in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        assert ad.load(io.BytesIO(repacked(changes, ad.zeros(3), compression))).tolist() == [1, 2, 3]


@either_format
def test_map_location_in_all_its_forms(torch, zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    content, asked = written(torch.save, torch.ones(2), zipped).getvalue(), []
    for where in (None, "cpu", ad.device("cpu"), {"cuda:3": "cpu"}, lambda storage, tag: asked.append(tag) or storage):
        assert ad.load(io.BytesIO(content), where).tolist() == [1, 1]
    assert asked == ["cuda:3"]
    assert ad.load(io.BytesIO(content), "meta").is_meta
    with pytest.raises(RuntimeError, match=r"^device mps is not available"):
        ad.load(io.BytesIO(content), {"cuda:3": "mps"})


def test_streams_and_several_objects_in_one_file(torch, tmp_path):
    with gzip.open(tmp_path / "x.pt.gz", "wb") as file:
        save_pytorch(ad.ones(2), file)
    with gzip.open(tmp_path / "x.pt.gz") as file:
        assert ad.load(file).tolist() == [1, 1]
    file = io.BytesIO(b"".join(written(torch.save, torch.tensor(n), zipped=False).getvalue() for n in (1, 2)))
    assert [ad.load(file).item() for _ in range(2)] == [1, 2]


@either_format
def test_mapped_files_give_the_same(torch, zipped, tmp_path):
    torch.save(saved := assorted(torch, DTYPES.split()), tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    assert described(ad.load(tmp_path / "x.pt", mmap=True)) == described(saved)


def oldest_format():
    """A tar archive with a parameter, which is the transpose of a part of a storage."""
    storages = b"K\x01.(K\x07U\x03cpuctorch\nFloatStorage\nt." + struct.pack("<q5f", 5, 0, 1, 2, 3, 4)
    storages += pickle.dumps([(8, 7, 1, 4)], 2)
    tensors = b"K\x01.(K\x09K\x08ctorch\nFloatTensor\nt." + struct.pack("<6q", 2, 2, 2, 1, 2, 0)
    value = b"\x80\x02}U\x01wctorch.nn.parameter\nParameter\n)\x81(U\x019QNN\x88\x89tbs."
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in {"sys_info": b"}.", "pickle": value, "tensors": tensors, "storages": storages}.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def test_the_oldest_format(torch, tmp_path):
    (path := tmp_path / "old.pth").write_bytes(oldest_format())
    expected = described(torch.load(path, weights_only=False))
    assert described(ad.load(path)) == described(ad.load(path, weights_only=False)) == expected
    assert ad.load(path)["w"].tolist() == [[1, 3], [2, 4]]


def test_shards(torch, tmp_path):
    torch.save({"a": torch.ones(2), "unlisted": torch.ones(1)}, tmp_path / "1.bin")
    torch.save({"b": torch.zeros(1)}, tmp_path / "2.bin", _use_new_zipfile_serialization=False)
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": {"a": "1.bin", "b": "2.bin"}})
    )
    assert {key: x.tolist() for key, x in ad.load(index).items()} == {"a": [1, 1], "b": [0]}
    torch.save({"b": Settings()}, tmp_path / "2.bin")
    with pytest.raises(LoadError, match=r"lists 2\.bin, which names .*Settings"):
        ad.load(index)


def test_pretrained_takes_a_training_scripts_checkpoint(torch, tmp_path):
    state = nn.models.create("lenet5").state_dict()
    theirs = {f"module.{key}": torch.tensor(x.tolist()) for key, x in state.items()}
    torch.save({"epoch": 3, "state_dict": theirs}, tmp_path / "best.pth")
    assert described(nn.models.create("lenet5", pretrained=tmp_path / "best.pth").state_dict()) == described(state)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    save_pytorch(1, path := tmp_path / "x.pt")
    with pytest.raises(pickle.PicklingError):
        save_pytorch([ad.ones(2), lambda: 0], path)
    assert ad.load(path) == 1 and list(tmp_path.iterdir()) == [path]


def test_what_max_and_svd_returned(torch, tmp_path):
    x = torch.tensor([[1.0, 5], [3, 2]])
    torch.save([x.max(0), torch.linalg.svd(x)], tmp_path / "results.pt")
    largest, factors = ad.load(tmp_path / "results.pt", weights_only=False)
    assert (largest.values.tolist(), largest.indices.tolist()) == ([3, 5], [1, 0])
    assert [tuple(factor.shape) for factor in factors] == [(2, 2), (2,), (2, 2)]
