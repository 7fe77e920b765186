"""A recording tells old objects from new ones without listing the old."""

import contextlib
import functools
import gc
import sys
import threading

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler import heap
from tests.compiler.replays import whole


@pytest.fixture(params=["met one by one", "listed"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(heap, "_MOST_LISTENINGS", 0 if request.param == "listed" else sys.maxsize)
    if request.param == "listed":
        monkeypatch.setattr(heap, "_function_offset", lambda: None)
        gc.freeze()
    yield
    gc.unfreeze()


def test_a_training_step_lists_only_new_objects(monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer, listed, get_objects = optim.Adam(model.parameters()), [], gc.get_objects

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    monkeypatch.setattr(heap, "_MOST_LISTENINGS", sys.maxsize)
    monkeypatch.setattr(gc, "get_objects", lambda *generation: listed.append(generation) or get_objects(*generation))
    monkeypatch.delattr(gc, "get_referrers")
    slot = vars(ad.Tensor)["_array"]
    whole(step)(ad.randn(5, 3))
    assert set(listed) == {(0,)}
    assert vars(ad.Tensor)["_array"] is slot and not any("Heap" in repr(callback) for callback in gc.callbacks)


def test_old_and_new_objects_across_collections():
    old, is_collecting = [[], lambda: 0, type("Old", (), {}), int], gc.isenabled()
    with contextlib.closing(heap.Heap()) as before:
        for generation in (None, 0, 2):
            new = [[], lambda: 0, type("New", (), {}), (old,)]
            if generation is not None:
                gc.collect(generation)
            assert not any(value in before for value in new)
        assert all(value in before for value in old)
    assert gc.isenabled() == is_collecting


@pytest.mark.usefixtures("_either_way")
def test_closures_of_one_code_that_native_code_calls():
    def scaler(factor):
        def scale(x):
            return x * factor

        def set_factor(value):
            nonlocal factor
            factor = value

        return scale, set_factor

    (first, _), (second, set_second) = scaler(2), scaler(2)
    compiled = whole(ad.grad(functools.partial(functools.reduce, lambda x, f: f(x), [first, second])))
    assert compiled(ad.ones(())).item() == 4
    set_second(5)
    assert compiled(ad.ones(())).item() == 10


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("is_first", [True, False])
def test_an_array_that_is_used_beside_its_tensor(is_first):
    values = np.ones(3, np.float32)
    state = {"w": ad.from_numpy(values)}
    compiled = whole(lambda x: x * values * state["w"] if is_first else x * state["w"] * values)
    assert compiled(ad.ones(3)).tolist() == [1, 1, 1]
    state["w"] = ad.from_numpy(values * 3)
    assert compiled(ad.ones(3)).tolist() == [3, 3, 3]


@pytest.mark.usefixtures("_either_way")
def test_two_tensors_with_one_array_may_part():
    state = {"a": (a := ad.ones(3)), "b": a.detach()}
    compiled = whole(lambda x: (x * state["a"]) * state["b"])
    compiled(ad.ones(3))
    state["b"] = ad.full((3,), 4.0).detach()
    assert compiled(ad.ones(3)).tolist() == [4, 4, 4]


def test_threads_record_at_once():
    barrier, results = threading.Barrier(3), {}

    def work(n):
        w = ad.full((3,), float(n))
        compiled = whole(lambda x: x * w)
        barrier.wait()
        compiled(ad.ones(3))
        w += 10
        results[n] = compiled(ad.ones(3)).tolist()

    threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [n + 10] * 3 for n in range(3)}
