"""The DataLoader's worker processes."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import autodiff as ad
from nn import data
from nn.data import DataLoader, get_worker_info
from tests.data.sources import Items, Stream, flat, listed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests fork")


def share(items):
    info = get_worker_info()
    return itertools.islice(items, info.id, None, info.num_workers) if info else items


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not multiprocessing.active_children()


def test_a_worker_knows_itself_and_changes_only_its_own_copy():
    def start(id):
        get_worker_info().dataset.started = id, ad.initial_seed()

    def item(index):
        info = get_worker_info()
        return info.id, info.num_workers, info.dataset.started == (info.id, info.seed), info.seed, os.getpid()

    items = Items(item, 6)
    ids, counts, started, seeds, pids = zip(*DataLoader(items, None, num_workers=3, worker_init_fn=start), strict=True)
    assert (ids, set(counts), set(started)) == ((0, 1, 2) * 2, {3}, {True})
    assert len(set(seeds)) == len(set(pids) - {os.getpid()}) == 3
    assert get_worker_info() is None
    assert not hasattr(items, "started")


def test_a_file_opened_before_the_fork_has_a_position_in_each_worker(tmp_path):
    both_have_sought = multiprocessing.get_context("fork").Barrier(2)

    def item(index):
        file.seek(index)
        both_have_sought.wait(30)
        return file.read(1)[0]

    (tmp_path / "records").write_bytes(bytes(range(8)))
    with open(tmp_path / "records", "rb", buffering=0) as file:
        assert flat(DataLoader(Items(item), num_workers=2)) == list(range(8))


@pytest.mark.parametrize("persistent", [False, True])
def test_other_libraries_draw_anew_in_each_worker_and_epoch_and_repeat_from_the_seed(persistent):
    def run():
        ad.manual_seed(0)
        items = Items(lambda index: np.array([np.random.rand(), random.random(), items.rng.random()]))
        items.rng = np.random.default_rng(0)
        loader = DataLoader(items, 2, num_workers=2, persistent_workers=persistent)
        return np.array(flat(loader) + flat(loader))

    first = run()
    assert len(np.unique(first)) == 48
    np.testing.assert_array_equal(run(), first)


def test_a_seed_set_in_worker_init_fn_holds():
    loader = DataLoader(Items(lambda _: np.random.rand(), 6), num_workers=2, worker_init_fn=np.random.seed)
    assert flat(loader) == np.stack([np.random.RandomState(id).rand(3) for id in (0, 1)], 1).ravel().tolist()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("in_init", [False, True])
def test_a_stream_that_divides_itself_has_pytorchs_batches(torch, in_init, drop_last):
    def batches(module):
        def divide(id):
            info = module.get_worker_info()
            info.dataset.numbers = [range(7), range(7, 8), range(8, 20)][info.id]

        class Numbers(module.IterableDataset):
            def __iter__(self):
                if not in_init:
                    divide(None)
                return iter(self.numbers)

        options = {"drop_last": drop_last, "worker_init_fn": divide if in_init else None}
        return listed(module.DataLoader(Numbers(), 3, num_workers=3, **options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.utils.data.DataLoader, "check_worker_number_rationality", lambda self: None)
        assert batches(data) == batches(torch.utils.data)


def asks_late():
    yield 0
    yield from share(range(1, 12))


@pytest.mark.parametrize(
    "stream",
    [
        Stream(lambda: range(12)),
        Stream(asks_late),
        Stream(lambda: share(ad.randperm(12).tolist())),
        Stream(lambda: range(2)) + Stream(lambda: share(range(2, 12))),
        Stream(lambda: share(range(5))) + Stream(lambda: range(5, 12)),
        Stream(lambda: share(Stream(lambda: range(5)) + Stream(lambda: range(5, 12)))),
    ],
)
def test_each_item_of_a_stream_comes_once(stream):
    def seed_numpy(id):
        np.random.seed(get_worker_info().seed % 2**32)

    assert sorted(flat(DataLoader(stream, 4, num_workers=3, worker_init_fn=seed_numpy))) == list(range(12))


def test_a_stream_may_be_divided_without_asking_or_remember_the_answer():
    def divide(id):
        stream.start = id

    stream = Stream(lambda: range(stream.start, 6, 2))
    assert flat(DataLoader(stream, num_workers=2, worker_init_fn=divide)) == list(range(6))
    cached, cache = Stream(lambda: cache or cache.extend(share(range(6))) or cache), []
    loader = DataLoader(cached, num_workers=2, persistent_workers=True)
    assert flat(loader) == flat(loader) == list(range(6))


def test_only_one_worker_takes_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        with open(writing, "wb") as source:
            source.write(bytes(range(9)))
        stream = Stream(lambda: (byte[0] for byte in iter(lambda: pipe.read(1), b"")))
        assert flat(DataLoader(stream, 2, num_workers=3)) == list(range(9))


def test_workers_that_share_a_stream_draw_other_noise():
    stream = Stream(lambda: (ad.rand(()) for _ in share(range(12))))
    assert len(set(flat(DataLoader(stream, 2, num_workers=3)))) == 12


def test_a_stream_with_its_own_generator_shuffles_as_without_workers():
    def epochs(workers):
        stream = Stream(lambda: stream.rng.permutation(9))
        stream.rng = np.random.default_rng(0)
        loader = DataLoader(stream, 4, num_workers=workers)
        return flat(loader), flat(loader)

    assert epochs(2) == epochs(0)


def test_persistent_workers_serve_broken_off_and_nested_loops_and_end_with_the_loader():
    loader = DataLoader(Items(lambda index: (index, os.getpid()), 4), None, num_workers=2, persistent_workers=True)
    whole = list(loader)
    assert next(iter(loader)) == whole[0]
    assert [(outer, list(loader)) for outer in loader] == [(item, whole) for item in whole]
    assert len(multiprocessing.active_children()) == 2
    del loader


def test_workers_end_with_their_iterator_and_fetch_no_more_than_asked():
    made = multiprocessing.get_context("fork").Value("i")

    def item(index):
        with made.get_lock():
            made.value += 1
        return index

    batches = iter(DataLoader(Items(item, 100), num_workers=2, prefetch_factor=3))
    next(batches)
    while made.value < 7:
        time.sleep(0.001)
    del batches
    assert made.value == 7


def test_batches_may_come_out_of_order_and_resume():
    released = multiprocessing.get_context("fork").Event()
    items = Items(lambda index: index if index or released.wait(30) else -1)
    loader = DataLoader(items, num_workers=2, in_order=False)
    batches = iter(loader)
    early = flat(itertools.islice(batches, 3))
    state = loader.state_dict()
    released.set()
    assert 0 not in early
    assert sorted(early + flat(batches)) == list(range(8))
    loader.load_state_dict(state)
    assert sorted(early + flat(loader)) == list(range(8))


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        (lambda: os._exit(3), {}, "worker 1 .* exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {"persistent_workers": True}, "worker 1 .* signal 9"),
        (lambda: time.sleep(1000), {"timeout": 0.3}, "timeout"),
        (lambda: ad.ones(1, requires_grad=True) * 2, {}, "history"),
    ],
)
def test_a_worker_that_gives_no_batch_raises(item, options, message):
    with pytest.raises(RuntimeError, match=message):
        list(DataLoader(Items(lambda index: item() if index == 3 else index), num_workers=2, **options))


def test_errors_and_items_arrive_with_their_own_classes():
    class BadRecordError(Exception):
        def __init__(self, index):
            super().__init__(f"record {index} is bad")
            self.index = index

    def read_record(index):
        if index == 1:
            raise BadRecordError(index)
        return record(index)

    record = collections.namedtuple("record", "index")
    batches = iter(DataLoader(Items(read_record), num_workers=2))
    assert type(next(batches)) is record
    with pytest.raises(BadRecordError, match=r"(?s)^record 1 is bad\n.*worker 1.*in read_record") as caught:
        next(batches)
    assert caught.value.index == 1
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(3), num_workers=2, worker_init_fn=lambda id: 1 / id))


def test_large_batches_arrive_whole_and_writable_while_kernel_threads_run(rng):
    pictures, threads = rng.normal(size=(6, 300, 400)).astype("f"), ad.get_num_threads()
    ad.set_num_threads(2)
    try:
        expected = (ad.tensor(pictures) * 2).numpy()
        batches = list(DataLoader(Items(lambda index: ad.tensor(pictures[index]) * 2, 6), 2, num_workers=2))
    finally:
        ad.set_num_threads(threads)
    np.testing.assert_array_equal(ad.cat([batch.neg_() for batch in batches]).numpy(), -expected)


UNGUARDED = """
import os, signal, time
from nn.data import DataLoader

signal.signal(signal.SIGINT, lambda *_: None)
collate = lambda items: time.sleep(1000 * (items[0] > 9)) or items[0]
batches = iter(DataLoader(range(20), num_workers=2, collate_fn=collate))
next(batches)
os.killpg(0, signal.SIGINT)
print([next(batches) for _ in range(9)], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_survive_ctrl_c_but_not_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "start_new_session": True}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, **options) as script:
        try:
            # The pipe stays open for as long as any worker lives.
            assert script.communicate(timeout=120)[0].decode().strip() == str(list(range(1, 10)))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
