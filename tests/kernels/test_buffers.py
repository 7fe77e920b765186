import collections
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from autodiff.kernels import buffers, tuning
from autodiff.kernels.cpu.runtime import planner
from autodiff.kernels.memory import heap
from autodiff.kernels.memory.pool import PROBES, Block

SMALL = tuning.POOLED_BYTES
BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def guarded():
    """These tests are of the real allocator."""


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(buffers, "pool", buffers.Pool())
    return buffers.pool


@pytest.fixture(params=["in Python", "planned"])
def new(request, pool):
    """Makes an array of so many bytes."""
    like = planner(lambda plan, x: plan.output(x.shape, BYTE))
    if request.param == "planned":
        return lambda nbytes: like(np.ndarray(int(nbytes), BYTE, b"0", 0, (0,)))
    return lambda nbytes: buffers.empty((int(nbytes),), BYTE)


@pytest.mark.parametrize(
    "alias",
    [
        lambda array: array[5:9],
        lambda array: array.reshape(8, -1).T[1:].view(np.int8)[0],
        lambda array: np.broadcast_to(array[:1], (3, 3)),
        lambda array: np.lib.stride_tricks.as_strided(array, (4,), (2,)),
        lambda array: np.from_dlpack(array[3:]),
        memoryview,
    ],
)
def test_memory_is_lent_again_only_when_its_last_alias_goes(new, alias):
    array = new(SMALL)
    address, kept = array.ctypes.data, alias(array)
    del array
    other = new(SMALL)
    assert other.ctypes.data != address
    del kept
    assert new(SMALL).ctypes.data == address


def test_live_arrays_keep_their_values_among_threads(new):
    def churn(seed):
        rng, live = np.random.default_rng(seed), {}
        for mark in range(600):
            array = new(rng.integers(SMALL, 4 * SMALL))
            assert array.ctypes.data % buffers.ALIGNMENT == 0
            array.fill(mark % 256)
            live[rng.integers(60)] = array[::997], mark % 256
            assert all((view == value).all() for view, value in list(live.values())[mark % 10 :: 10])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


def test_a_steady_loop_maps_no_new_memory(new, rng):
    sizes = rng.integers(SMALL, 50 * SMALL, 200)

    def step():
        return [weakref.ref(buffers.owner(array)) for array in list(map(new, sizes))]

    known = step() + step()
    for _ in range(5):
        assert {id(owner()) for owner in step()} <= {id(owner()) for owner in known}


def test_phases_that_want_different_sizes_keep_their_blocks(new, pool):
    def step():
        return [weakref.ref(buffers.owner(new(SMALL * size))) for size in (1, 4, 16, 7)]

    assert all(owner() is not None for owner in step() + step())


@pytest.fixture
def returns(monkeypatch):
    """Counts how often memory goes back to the system."""
    counts, give_back = collections.Counter(), heap.Heap.give_back
    monkeypatch.setattr(heap.Heap, "give_back", lambda self: counts.update("+") or give_back(self))
    return counts


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a mapping is only as large as its first block")
def test_steps_of_ever_changing_sizes_run_in_the_same_memory(new, pool, rng, returns):
    def step(rows):
        saved = [new(rows * width) for width in (512, 512, 2048, 2048, 512, 100) * 2]
        while saved:
            new(saved[-1].size)
            saved.pop()

    step(4000)
    returns.clear()
    for rows in rng.integers(400, 4000, 150):
        step(rows)
    assert not returns and pool.held < 1.5 * 4000 * (2 * 5732 + 2048)


def test_blocks_that_are_cut_afresh_never_overlap_live_ones(new, pool, rng, monkeypatch):
    monkeypatch.setattr(tuning, "POOL_SPARE_BYTES", 0)
    monkeypatch.setattr(tuning, "POOL_PATIENCE", 100)
    live, peak = {}, 0
    for mark in range(2000):
        array = new(SMALL * 2 ** rng.uniform(0, 8))
        peak = max(peak, sum(buffers.owner(item).size for item in (*live.values(), array)))
        array[::4096] = mark % 256
        live[rng.integers(12)] = array
        assert all((item[::4096] == item[0]).all() for item in live.values())
        assert sum(np.shares_memory(array, item) for item in live.values()) == 1
        assert pool.held <= peak * tuning.POOL_MOST_SLACK + 2 * len(live) * heap.PAGE


def test_idle_memory_goes_back_to_the_system(new, pool):
    kept, idle = new(4 * heap.PAGE), [new(10 * heap.PAGE) for _ in range(3)]
    kept.fill(7)
    assert pool.held == 34 * heap.PAGE
    del idle
    for _ in range(3 * tuning.POOL_PATIENCE):
        new(SMALL)
    assert pool.held == 5 * heap.PAGE
    pool.release()
    assert pool.held == kept.size and (kept == 7).all()


def test_a_request_that_interrupts_another_gets_memory_of_its_own(new, pool, monkeypatch):
    inner, keep_only = [], heap.Heap.keep_only
    monkeypatch.setattr(heap.Heap, "keep_only", lambda *args: inner.append(new(SMALL)) or keep_only(*args))
    outer = [new(SMALL) for _ in range(5)]
    assert inner and not any(np.shares_memory(x, y) for x in inner for y in outer)


@pytest.mark.parametrize("pattern", ["growing", "queue", "drifting"])
def test_a_request_looks_at_few_blocks_however_many_are_live(new, pattern, monkeypatch):
    looks, references, count = collections.Counter(), Block.references, 3000
    monkeypatch.setattr(Block, "references", lambda block: looks.update("+") or references(block))
    live = collections.deque(maxlen=None if pattern == "growing" else count)
    for request in range(3 * count):
        # A size that drifts upwards never fits a block that was freed.
        live.append(new(SMALL * (1 + request // count if pattern == "drifting" else 1)))
    assert looks.total() / (3 * count) < 2 * PROBES


def test_an_impossible_request_leaves_the_pool_as_it_was(new, pool, monkeypatch):
    monkeypatch.setattr(tuning, "POOL_SPARE_BYTES", 0)
    with pytest.raises(MemoryError, match="GiB"):
        new(2**60)
    for power in range(12):
        new(SMALL << power)
    assert pool.held <= (SMALL << 11) * tuning.POOL_MOST_SLACK
