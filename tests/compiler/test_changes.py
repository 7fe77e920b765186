"""A replay repeats what the function stores, appends and counts, and builds the objects that it returns."""

import collections
import copy
import dataclasses
import sys
import textwrap
import types

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import whole
from tests.compiler.statements import READS, STORES, WORLD, plain


def history(body, wrap, calls=7):
    """The results of a function with this body, and the state of its world after each call."""
    world = {"__name__": "world"}
    exec(
        WORLD + "def function(x):\n    global total, latest\n" + textwrap.indent(body, "    ") + "\n    return x", world
    )
    function = wrap(world["function"])
    return [plain([function(ad.full((2,), n + 1.0)), world["state"]()]) for n in range(calls)], function


@pytest.mark.parametrize("body", STORES)
def test_a_store_is_replayed(body):
    got, compiled = history(body, whole)
    assert got == history(body, lambda f: f)[0]
    assert len(compiled._entries) <= 3


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("body", READS)
def test_what_is_stored_may_be_read(body):
    assert history(body, ad.compile, 4)[0] == history(body, lambda f: f, 4)[0]


def test_a_counter_decides_branches_in_two_recordings():
    steps, seen = 0, []

    @whole
    def function(x):
        nonlocal steps
        steps += 1
        if steps % 10 == 0:
            seen.append(x + 1)
        return x * 2

    for n in range(35):
        function(ad.tensor(float(n)))
    assert steps == 35 and [x.item() for x in seen] == [10, 20, 30] and len(function._entries) == 2
    steps = 9
    function(ad.tensor(0.0))
    assert steps == 10 and len(seen) == 4 and len(function._entries) == 2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.steps, self.penalties = nn.Linear(3, 3), ad.zeros(3), 0, []

    def forward(self, x):
        self.steps += 1
        self.hidden = (self.cell(self.hidden) + x).tanh()
        self.penalties.append(self.hidden.square().mean())
        return self.hidden.sum()


def test_gradients_flow_through_stored_tensors():
    ad.manual_seed(0)
    eager, xs = Recurrent(), ad.randn(6, 3)
    compiled = whole(copy.deepcopy(eager))
    for model in (eager, compiled):
        (sum(map(model, xs)) + sum(model.penalties)).backward()
    assert compiled.steps == 6 and len(compiled._compiled._entries) == 2
    np.testing.assert_allclose(compiled.cell.weight.grad.numpy(), eager.cell.weight.grad.numpy(), rtol=1e-5, atol=1e-6)


def test_a_counter_survives_a_walk_over_the_parameters():
    model = nn.Linear(2, 2)
    model.steps = 0

    @whole
    def step(x):
        model.zero_grad()
        model.steps += 1
        model(x).sum().backward()

    for _ in range(4):
        step(ad.ones(2))
    assert model.steps == 4 and len(step._entries) == 1


def test_an_error_leaves_the_counts_that_came_before_it():
    counts = types.SimpleNamespace(begun=0, ended=0)

    @whole
    def function(table, index):
        counts.begun += 1
        row = table[index]
        counts.ended += 1
        return row

    function(ad.eye(2), ad.tensor([1]))
    with pytest.raises(IndexError):
        function(ad.eye(2), ad.tensor([5]))
    assert (counts.begun, counts.ended) == (2, 1)


@pytest.mark.parametrize("order", ["count, step", "step, count", "count, step, count"])
def test_a_schedule_reads_the_count_that_it_would_uncompiled(order):
    def rates(wrap):
        clock, optimizer = types.SimpleNamespace(now=0), optim.SGD([ad.ones(1, requires_grad=True)], 1.0)
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + clock.now))
        actions = tuple(order.split(", "))

        @wrap
        def function():
            optimizer.step()
            for action in actions:
                if action == "count":
                    clock.now += 1
                else:
                    scheduler.step()

        return [function() or optimizer.param_groups[0]["lr"] for _ in range(4)]

    if order.count("count") == 1:
        assert rates(whole) == rates(lambda f: f)
    else:
        with pytest.warns(EagerWarning, match="may read"):
            assert rates(ad.compile) == rates(lambda f: f)


@dataclasses.dataclass(slots=True, frozen=True)
class Output:
    value: ad.Tensor
    extras: dict


def test_returned_objects_are_made_anew_with_the_same_sharing():
    shelf = []

    @whole
    def function(x):
        shared = [y := x * 2]
        ring = types.SimpleNamespace(items=shared, queue=collections.deque([y], 2))
        ring.again = ring
        return Output(y, collections.OrderedDict(b=shared, a=ring, outside=shelf))

    first, second = function(ad.ones(1)), function(ad.zeros(1))
    extras = second.extras
    assert (first.value.item(), second.value.item()) == (2, 0) and extras["b"] is not first.extras["b"]
    assert type(extras) is collections.OrderedDict and [*extras] == ["b", "a", "outside"] and extras["outside"] is shelf
    assert extras["a"].again is extras["a"] and extras["a"].items is extras["b"] and extras["b"][0] is second.value
    assert extras["a"].queue.maxlen == 2 and extras["a"].queue[0] is second.value


def test_a_stored_view_shares_memory_with_its_base():
    kept = []

    @whole
    def function(x, w):
        y = x * w
        kept.append((y[0], y.detach(), x[1:]))
        return y

    for _ in range(2):
        x, w = ad.ones(2), ad.ones(2, requires_grad=True)
        y = function(x, w)
    row, detached, rest = kept[-1]
    assert ad.autograd.grad(row, w)[0].tolist() == [1, 0] and not detached.requires_grad
    with ad.no_grad():
        y += 1
        x += 5
    assert (row.item(), detached.tolist(), rest.tolist()) == (2, [2, 2], [6])


def test_an_assertion_on_a_tensor_is_checked_by_each_replay():
    compiled = whole(lambda x: ad._assert(x.sum() > 0, "not positive") or x * 2)
    assert compiled(ad.ones(2)).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="not positive"):
        compiled(-ad.ones(2))


def test_handlers_that_no_op_can_reach_do_not_stop_a_replay():
    @whole
    def function(x, index):
        try:
            try:
                return x[index]
            except NotImplementedError:
                return x
        finally:
            del index

    assert [function(ad.arange(3.0), ad.tensor([n])).item() for n in (1, 2)] == [1, 2]


PACKAGE = """
import functools, types

@functools.lru_cache({})
def settings(name):
    return types.SimpleNamespace(scale=2)

@functools.lru_cache({})
def table(name):
    return dict(shift=0)

class Cache:
    def __init__(self, start):
        self.total, self.calls = start, 0
"""


@pytest.fixture(params=[None, 8])
def package(request, tmp_path, monkeypatch):
    """A module that seems to be installed, with caches of this size."""
    monkeypatch.setitem(sys.modules, "installed", module := types.ModuleType("installed"))
    module.__file__ = str(tmp_path / "site-packages" / "installed.py")
    exec(PACKAGE.format(request.param, request.param), vars(module))
    return module


def test_what_a_package_has_cached_is_guarded(package):
    compiled, x = whole(lambda x: x * package.settings("a").scale + package.table("a")["shift"]), ad.ones(())
    assert [compiled(x).item() for _ in range(3)] == [2, 2, 2] and len(compiled._entries) == 1
    package.settings("a").scale = 3
    assert compiled(x).item() == 3
    package.table("a")["shift"] = 1
    assert compiled(x).item() == 4


def test_a_new_object_of_a_package_needs_no_new_recording(package):
    @whole
    def add(cache, x):
        cache.calls += 1
        cache.total = cache.total + x

    caches = [package.Cache(ad.tensor(start)) for start in (0.0, 10.0)]
    for cache in (*caches, caches[1]):
        add(cache, ad.ones(()))
    assert [(cache.total.item(), cache.calls) for cache in caches] == [(1, 1), (12, 2)] and len(add._entries) == 1
