"""Every kernel test runs with guard values around each buffer, since nothing checks a kernel's bounds."""

import dataclasses
import runpy

import numpy as np
import pytest

from autodiff.kernels import buffers, cores, tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.runtime import plans
from autodiff.kernels.cpu.simd import target

GUARD_BYTES = 512
JUNK = 0xFF  # NaN as a float, -1 as an integer


class Guards(buffers.Pool):
    def __init__(self):
        super().__init__()
        self.lent = []

    def take(self, nbytes):
        block = np.full(nbytes + 2 * GUARD_BYTES, JUNK, np.uint8)
        self.lent.append(block)
        return block[GUARD_BYTES:-GUARD_BYTES]

    def __call__(self, values, order=None):
        """A guarded copy of an input, with its axes laid out in `order`."""
        array = buffers.empty(values.shape, values.dtype, None if order is None else [*map(int, order)])
        array[...] = values
        return array

    def check(self):
        for block in self.lent:
            assert (block[:GUARD_BYTES] == JUNK).all() and (block[-GUARD_BYTES:] == JUNK).all(), "wrote out of bounds"


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """Outputs and scratch space start as NaN, between guards; work is split three ways however small it is."""
    guards, threads = Guards(), cores.get_num_threads()
    monkeypatch.setattr(buffers, "pool", guards)
    monkeypatch.setattr(tuning, "POOLED_BYTES", 1)
    monkeypatch.setattr(plans.Plan, "scratch", plans.Plan.output)
    monkeypatch.setattr(plans.Plan, "parts", lambda plan, work, per_part=0, most=3: max(1, min(plan.threads, most)))
    monkeypatch.setattr(tuning, "NATIVE_ELEMENTS", 1)
    monkeypatch.setattr(tuning, "NATIVE_LONG_ELEMENTS", 1)
    monkeypatch.setattr(tuning, "NATIVE_MOVE_ELEMENTS", 0)
    monkeypatch.setattr(tuning, "NATIVE_PRODUCTS", 0)
    cores.set_num_threads(3)
    yield guards
    cores.set_num_threads(threads)
    guards.check()


@pytest.fixture(params=[(32 << 10, 256 << 10), (128 << 10, 4 << 20)], ids=["small caches", "large caches"])
def other_caches(request, monkeypatch):
    """Planners get the blocks of a CPU that differs from this one only in its caches, and share its kernels."""
    l1_bytes, l2_bytes = request.param
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(target, "TARGET", dataclasses.replace(target.TARGET, l1_bytes=l1_bytes, l2_bytes=l2_bytes))
        sizes = runpy.run_path(blocking.__file__)
    for name in filter(str.isupper, sizes):
        monkeypatch.setattr(blocking, name, sizes[name])


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def draw(guarded, dtype, rng):
    """draw(*shape) gives guarded normal values, in a random physical order unless one is named."""

    def values(*shape, order=None):
        return guarded(rng.standard_normal(shape).astype(dtype), order or rng.permutation(len(shape)))

    return values


@pytest.fixture
def close(dtype):
    """close(got, want) bounds the largest error, relative to the largest value of a float64 reference."""

    def check(got, want):
        assert got.shape == want.shape and got.dtype == dtype
        bound = (2e-5 if dtype == np.float32 else 1e-13) * np.abs(want).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound)

    return check
