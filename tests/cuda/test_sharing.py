"""Memory and streams that the back end shares with CuPy."""

import importlib

import numpy as np
import pytest

import autodiff as ad


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


def test_an_export_waits_for_queued_work_under_any_stream(cupy):
    x = ad.zeros(1 << 12, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(50):
            x.add_(1)
        assert (cupy.from_dlpack(x).get() == 50).all()


def test_temporaries_outlast_their_kernels_under_any_stream(cupy):
    x = ad.ones(1 << 12, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        y = x * 2 + 1
        theirs = cupy.zeros(1 << 12, np.float32)
        assert not theirs.get().any()
    assert y.tolist() == [3] * len(x)


def test_a_compiled_function_sees_its_writes_through_an_alias(cupy):
    def bump(written, read):
        written.add_(1)
        return read * 2

    compiled = ad.compile(bump)
    compiled(*(ad.from_dlpack(cupy.zeros(4, np.float32)) for _ in range(2)))
    memory = cupy.zeros(4, np.float32)
    with pytest.warns(UserWarning, match="memory"):
        assert compiled(ad.from_dlpack(memory), ad.from_dlpack(memory)).tolist() == [2] * 4


def test_a_compiled_function_writes_interleaved_tensors(cupy):
    def bump(even, odd):
        even.add_(1)
        odd.add_(2)

    compiled, wholes = ad.compile(bump), [cupy.zeros(8, np.float32) for _ in range(3)]
    with pytest.warns(UserWarning, match="memory"):
        for whole in wholes:
            compiled(ad.from_dlpack(whole[::2]), ad.from_dlpack(whole[1::2]))
    assert all(whole.get().tolist() == [1, 2] * 4 for whole in wholes)
