import collections
import contextlib
import errno
import gzip
import io
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import autodiff as ad
import nn
from autodiff import serialization
from autodiff.serialization import drafts, tensor_files
from tests.stored import write as stored


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_nested_values_come_back_with_their_types(path):
    plain = {"a": [1, 2.5, None, True, "é\n<b>"], 3: (float("inf"), 2**80, 1j), (1, 2): {}, "": [], "tuple": ()}
    ad.save(plain, path)
    assert repr(ad.load(path)) == repr(plain)
    ad.save([np.float32(1.5), np.arange(3), ad.ones(2, requires_grad=True)], path)
    assert repr(ad.load(path)) == "[np.float32(1.5), array([0, 1, 2]), tensor([1., 1.], requires_grad=True)]"


def reloaded(value):
    ad.save(value, file := io.BytesIO())
    return ad.load(io.BytesIO(file.getvalue()))


def test_numpy_values_odd_keys_and_kinds_of_containers_come_back():
    names, days = np.unique(["cat", "dög"]), np.array(["2020-02-29", "NaT"], "M8[D]")
    values = [
        [
            *names,
            np.str_(""),
            names,
            names[::-1],
            names[:0],
            np.array([b"ab"]),
            np.bytes_(b"c"),
            days,
            days[0] - days[0],
        ],
        [np.True_, np.uint64(2**64 - 1), np.float64(0.1), np.complex128(1j), np.array(2j), np.array(3), -0.0],
        {names[0]: np.ones(1), np.int64(3): np.zeros(1), None: 1, 1.5: 2, (1, ("a",)): 3, "\udcff\0": np.ones(2)},
        [collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        [ad.ones(2, 2).max(0), collections.namedtuple("Odd", "a def", rename=True)(1, 2)],
    ]
    found = reloaded(values)
    assert repr(found) == repr(values)
    assert serialization.checksum(found) == serialization.checksum(values)
    assert reloaded(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


def test_tensors_keep_their_class_their_ties_and_their_flags():
    weight, state = nn.Parameter(ad.ones(2)), collections.OrderedDict()
    state._metadata = {"": {"version": 3}}
    count = nn.Parameter(ad.tensor(1), requires_grad=False)
    first, tied, count, cache, state = reloaded([weight, weight, count, nn.Buffer(ad.ones(1), persistent=False), state])
    assert (type(first), type(count), type(cache)) == (nn.Parameter, nn.Parameter, nn.Buffer)
    assert tied is first and first.requires_grad and not count.requires_grad and not cache.persistent
    assert state._metadata == {"": {"version": 3}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "value",
    [np.ma.masked_equal([1, 2], 2), np.array([None]), np.zeros(1, "i4,f4"), {1}, b"", nested(200), list(range(300))],
    ids=["masked", "objects", "records", "set", "bytes", "deep", "long"],
)
def test_what_would_not_load_back_is_refused(path, monkeypatch, value):
    monkeypatch.setattr(tensor_files, "_MAX_HEADER_BYTES", 1000)
    ad.save(1, path)
    with pytest.raises((TypeError, ValueError), match=r"^save: "):
        ad.save({"a": value}, path)
    assert ad.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_arrays_of_many_chunks_reach_a_file_that_takes_little_at_a_time(rng, monkeypatch):
    class Trickle(io.BytesIO):
        def write(self, content):
            return super().write(content[:50])

    monkeypatch.setattr(tensor_files, "_CHUNK_ELEMENTS", 16)
    values = rng.random((5, 7, 9))
    arrays = {"a": values > 0.5, "b": values.T, "c": values[:, ::-2].astype(">f4"), "d": values[..., 0]}
    ad.save(arrays, file := Trickle())
    np.testing.assert_equal(safetensors.numpy.load(file.getvalue()), arrays)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, "No space left on device")])
def test_running_out_in_mid_file_leaves_the_old_one(path, monkeypatch, error):
    def one_chunk(array):
        yield array[:1]
        raise error

    ad.save(1, path)
    monkeypatch.setattr(tensor_files, "chunks", one_chunk)
    with pytest.raises(type(error)):
        ad.save(np.ones(2), path)
    assert ad.load(path) == 1 and os.listdir(path.parent) == [path.name]


def refuse_to_replace(monkeypatch, path, errors):
    """Each try to replace `path` raises the next of the errors, while there are any."""

    def replace(source, target, replace=Path.replace):
        if Path(target).name == path.name and errors:
            raise errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(drafts, "_PAUSES", (0, 0, 0))


def test_a_file_that_is_open_for_a_moment_is_replaced(path, monkeypatch):
    ad.save(1, path)
    refuse_to_replace(monkeypatch, path, [PermissionError(errno.EACCES, "Access is denied")] * 3)
    ad.save(2, path)
    assert ad.load(path) == 2 and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "error",
    [PermissionError(errno.EACCES, "Access is denied"), OSError(errno.EBUSY, "Resource busy"), KeyboardInterrupt()],
    ids=["open", "mounted", "interrupted"],
)
def test_both_files_stay_if_the_old_one_cannot_be_replaced(path, monkeypatch, error):
    ad.save(1, path)
    refuse_to_replace(monkeypatch, path, [error] * 4)
    with pytest.raises(type(error)) as raised:
        ad.save(2, path)
    (kept,) = set(path.parent.iterdir()) - {path}
    assert (ad.load(path), ad.load(kept), kept.suffix) == (1, 2, ".safetensors")
    assert isinstance(error, KeyboardInterrupt) or kept.name in str(raised.value)


def test_nothing_is_lost_while_the_old_file_is_open(path, monkeypatch):
    monkeypatch.setattr(drafts, "_PAUSES", ())
    ad.save(1, path)
    with open(path, "rb") as old:
        with pytest.raises(PermissionError, match="kept as") if os.name == "nt" else contextlib.nullcontext():
            ad.save(2, path)
        assert ad.load(old) == 1
    assert sorted(map(ad.load, path.parent.iterdir())) == ([1, 2] if os.name == "nt" else [2])


def test_a_failed_save_over_a_read_only_file_leaves_no_draft(path):
    ad.save(1, path)
    path.chmod(0o444)
    with pytest.raises(TypeError, match="cannot store"):
        ad.save({1}, path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        ad.save([1], path)
        assert ad.load(reader) == [1] and path.is_fifo()


@pytest.mark.parametrize("version", range(1, serialization.FORMAT_VERSION + 1))
def test_files_of_every_format_open(version):
    assert repr(ad.load(stored.FOLDER / f"values-{version}.safetensors")) == repr(stored.values())


@pytest.mark.parametrize("version", range(2, serialization.FORMAT_VERSION + 1))
def test_stored_16_bit_floats_keep_their_dtypes(version):
    assert repr(ad.load(stored.FOLDER / f"narrow-{version}.safetensors")) == repr(stored.narrow_floats())


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "bfloat16", "f2", "f4", "f8", "c8", "c16"])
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
        ad.save(ad.load(path), path)
        torch.testing.assert_close(load_file(path), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_has_pytorchs_value(kind, torch):
    codes = torch.arange(256).to(torch.uint8).view(getattr(torch, f"float8_{kind}"))
    name = "F8_" + kind.upper().removesuffix("FN").removesuffix("FNU")
    entries = {"all": ([2, 128], [0, 256]), "one": ([], [256, 257]), "none": ([0], [257, 257])}
    header = {key: {"dtype": name, "shape": shape, "data_offsets": span} for key, (shape, span) in entries.items()}
    header = json.dumps(header).encode()
    found = ad.load(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes([*range(256), 7])))
    for key, want in {"all": codes.reshape(2, 128), "one": codes[7], "none": codes[:0]}.items():
        np.testing.assert_array_equal(found[key].numpy(), want.float().numpy(), strict=True)


def test_a_header_may_start_with_spaces():
    whole = safetensors.numpy.save({"w": np.ones(1)})
    length = int.from_bytes(whole[:8], "little") + 8
    assert ad.load(io.BytesIO(length.to_bytes(8, "little") + b"\n       " + whole[8:]))["w"].item() == 1


@pytest.fixture
def index(tmp_path):
    """Three tensors in two shards, as the Hugging Face hub lays them out."""
    shards = {"model-1.safetensors": {"b": np.ones(2), "c": np.arange(3)}, "model-2.safetensors": {"a": np.zeros(1)}}
    for name, arrays in shards.items():
        safetensors.numpy.save_file(arrays, tmp_path / name, {"format": "pt"})
    places = {key: name for name, arrays in shards.items() for key in arrays}
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return index


def test_an_index_opens_its_shards(index):
    assert [(key, x.tolist()) for key, x in ad.load(index).items()] == [("a", [0]), ("b", [1, 1]), ("c", [0, 1, 2])]
    assert list(ad.load(index.with_name("model-1.safetensors"))) == ["b", "c"]


def test_bad_shards_and_indexes_name_the_cause(index):
    causes = {
        "model-1.safetensors": r"model-1.safetensors, which lacks the tensors \['a'\]",
        "model.safetensors.index.json": "which is JSON",
        f"../{index.parent.name}/model-2.safetensors": "not the name of a file beside it",
        str(index.with_name("model-2.safetensors")): "not the name of a file beside it",
        "model-3.safetensors": r"1 of the 1 shards .* are missing: \['model-3",
        None: "no index of shards",
    }
    for name, cause in causes.items():
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            ad.load(index)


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
    ad.save({"w": np.ones(100)}, path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    causes = {
        whole[:-1]: "cut short",
        whole + b"\n": "damaged",
        b"": "cut short",
        bytes(len(whole)): "damaged",
        pickle.dumps([1]): "pickle",
        whole.replace(b"[100]", b"[101]"): "do not match its shape",
        whole.replace(b"F64", b"F99"): "no dtype",
        gzip.compress(whole): "gzip",
        b"version https://git-lfs.github.com/spec/v1\n": "git lfs pull",
        b"<!DOCTYPE html><title>404</title>": "web page",
        safetensors.numpy.save({"v": np.ones(1)}, metadata): "lacks the tensor 'w'; if it is one shard",
        b'{"weight_map": {}}': "path of their index",
        b"GGUF\x03" + bytes(20): "GGUF",
        safetensors.numpy.save({"v": np.ones(1), "w": np.ones(1)}, metadata): r"no place for the tensors \['v'\]",
        safetensors.numpy.save({}, {"tapegrad": "[]"}): "damaged",
    }
    for content, cause in causes.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            ad.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        ad.save(1, path)
    with pytest.raises(ValueError, match="newer tapegrad"):
        ad.load(path)
