"""Storages, tensors on given memory, and memory that processes share."""

import ctypes
import multiprocessing
import sys

import numpy as np
import pytest

import autodiff as ad


def grid(lib):
    return lib.arange(24.0).view(2, 3, 4)


def write_through(x, alias):
    alias.zero_()
    return x


def resized(x, *shape):
    return x.resize_(*shape).view(-1)[:20]


AS_IN_PYTORCH = {
    "same size": lambda lib: grid(lib).transpose(0, 2)[1:].view(lib.int32),
    "smaller": lambda lib: grid(lib)[:, 1:].view(lib.uint8),
    "larger": lambda lib: grid(lib)[1].view(dtype=lib.int64),
    "no axes": lambda lib: grid(lib).sum().view(lib.int32),
    "written": lambda lib: write_through(x := grid(lib), x[:, 1, :2].view(lib.int16)),
    "offset": lambda lib: grid(lib)[1, 1:, 2].storage_offset(),
    "bytes": lambda lib: grid(lib)[1].untyped_storage().nbytes(),
    "elements": lambda lib: grid(lib)[1].storage().tolist(),
    "pointers": lambda lib: (x := grid(lib))[1, 2].data_ptr() - x.untyped_storage().data_ptr(),
    "set": lambda lib: lib.empty(0).set_(grid(lib).untyped_storage(), 2, (3, 2), (1, 5)),
    "set and written": lambda lib: write_through(x := grid(lib), lib.empty(0).set_(x[1])),
    "is set": lambda lib: [*map((x := grid(lib)).is_set_to, (x.detach(), x.clone(), x.mT))],
    "shrunk": lambda lib: grid(lib).mT.resize_(2, 5),
    "grown": lambda lib: resized(grid(lib), 6, 6),
    "detached view": lambda lib: grid(lib)[1, 1].detach().as_strided((2, 2), (5, 1)),
    "within it": lambda lib: grid(lib)[1].detach().requires_grad_().as_strided((2, 2), (5, 1)),
    "strided in place": lambda lib: grid(lib).as_strided_((3, 2), (1, 6), 1),
    "empty": lambda lib: lib.empty_strided((2, 3), (1, 4)).stride(),
    "permuted": lambda lib: lib.empty_permuted((2, 3, 4), (2, 0, 1)).dim_order(),
    "buffer": lambda lib: lib.frombuffer(bytearray(range(16)), dtype=lib.int16, count=3, offset=4),
    "asarray": lambda lib: lib.asarray(bytearray(range(8)), dtype=lib.int32),
    "asarray shares": lambda lib: write_through(x := np.ones(3), lib.asarray(x)),
    "asarray copies": lambda lib: write_through(x := np.ones(3), lib.asarray(x, copy=True)),
}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("name", AS_IN_PYTORCH)
def test_as_in_pytorch(name, torch):
    ours, theirs = (x.tolist() if hasattr(x, "tolist") else x for x in map(AS_IN_PYTORCH[name], (ad, torch)))
    assert ours == theirs


def test_memory_is_shown_in_c_order():
    x = grid(ad).transpose(0, 2) * 1
    assert list((ctypes.c_float * 24).from_address(x.data_ptr())) == x.flatten().tolist()


def test_the_tape_hears_of_a_write_through_another_dtype():
    x, w = ad.ones(3), ad.ones(3, requires_grad=True)
    bits = x.view(ad.int32)
    y = (x * w).sum()
    bits.zero_()
    with pytest.raises(RuntimeError, match="zero_"):
        y.backward()


def test_pieces_of_a_mapped_file_are_written_apart(tmp_path):
    np.arange(8, dtype=np.float32).tofile(path := tmp_path / "values")
    storage = ad.UntypedStorage.from_file(path, nbytes=32)
    first, second = (ad.asarray(storage[at : at + 16], dtype=ad.uint8).view(ad.float32) for at in (0, 16))
    y = (first * (w := ad.ones(4, requires_grad=True))).sum()
    second.zero_()
    y.backward()
    assert w.grad.tolist() == [0, 1, 2, 3] and ad.asarray(storage, dtype=ad.float32)[3:5].tolist() == [3, 0]
    assert ad.from_file(path, size=8)[7] == 7
    ad.from_file(path, shared=True, size=8).zero_()
    assert not np.fromfile(path, np.float32).any()


@pytest.mark.parametrize(
    "bad",
    [
        lambda: ad.ones(3).view(ad.float64),
        lambda: ad.ones(2, 2).T.view(ad.uint8),
        lambda: ad.empty(0).set_(ad.ones(3).untyped_storage(), 2, (2,)),
        lambda: ad.empty(0).set_(ad.ones(3).untyped_storage(), 0, (2,), (3,)),
        lambda: ad.empty(0).set_(ad.ones(3).long()),
        lambda: ad.ones(3, requires_grad=True).resize_(2),
        lambda: ad.frombuffer(b"abc", dtype=ad.int16),
        lambda: ad.frombuffer(b"abcd", dtype=ad.int16, offset=-2),
        lambda: ad.frombuffer(b"abcd", dtype=ad.int16).zero_(),
        lambda: ad.asarray(np.ones(2), dtype=ad.float32, copy=False),
        lambda: ad.from_file(__file__, size=10**6),
    ],
)
def test_bad_arguments(bad):
    with pytest.raises(RuntimeError):
        bad()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a shared tensor")
def test_shared_memory_is_sent_by_reference():
    x = ad.zeros(2, 3)
    row = x[1]
    assert not x.is_shared() and x.share_memory_() is x and row.is_shared()
    receiver, sender = multiprocessing.Pipe(False)
    sender.send([row, ad.ones(2)])
    received, other = receiver.recv()
    received.add_(1)
    assert x.tolist() == [[0, 0, 0], [1, 1, 1]] and other.tolist() == [1, 1] and not other.is_shared()
