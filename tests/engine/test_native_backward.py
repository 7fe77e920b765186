"""The native loop of the backward pass cannot be told from Python's, and both agree with PyTorch."""

import gc
import random
import sys
import weakref

import numpy as np
import pytest

import autodiff as ad
from autodiff.core import backward
from autodiff.ops.routes import records

pytestmark = pytest.mark.usefixtures("eager_records")


def use_python(monkeypatch):
    monkeypatch.setattr(records, "replay", None)
    monkeypatch.setattr(backward, "native_visit", None)


@pytest.fixture(params=["python", "native"])
def either_loop(request, eager_records, monkeypatch):
    if request.param == "python":
        use_python(monkeypatch)


def written(x, y):
    x = x.clone()
    x[1] = y[0]
    x[:, 1:].mul_(2)
    return x


# Each makes a (3, 3) tensor of two.
STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y.tanh(),
    lambda x, y: x @ y / 3,
    lambda x, y: x.T - y[1],
    lambda x, y: x.softmax(0) * y[2, 1],
    lambda x, y: x.where(x > y, y * 0.5),
    lambda x, y: x - y.max(1, keepdim=True).values,
    lambda x, y: x.flip(0) + sum(y.unbind()),
    lambda x, y: x[[2, 0, 0]] + y.detach(),
    lambda x, y: x.reshape(9).view(3, 3) + y.mean(),
    written,
]


def run_program(lib, seed, may_fail=False):
    """The gradients of a random graph, and what its hooks saw in turn. With `may_fail`, also any error."""
    draw, rng, seen = random.Random(seed), np.random.default_rng(seed), []
    leaves = [lib.tensor(rng.standard_normal((3, 3)), requires_grad=True) for _ in range(3)]
    pool = [*leaves]
    for _ in range(12):
        pool.append(draw.choice(STEPS)(draw.choice(pool), draw.choice(pool)))
    for i in draw.sample(range(len(pool)), 3):
        pool[i].register_hook(lambda g, i=i: seen.append((i, g.tolist())) or (g * 2 if i % 2 else None))
    loss = sum((x * x).sum() for x in draw.sample(pool, 4) + leaves)
    if may_fail and seed % 3 == 0:
        with lib.no_grad():
            draw.choice(pool)[0] += 1
    if may_fail and seed % 5 == 0:
        draw.choice(pool).register_hook(lambda g: 1 / 0)
    found = []
    try:
        slopes = lib.autograd.grad(loss, leaves[:2], retain_graph=True, create_graph=seed % 2 == 0)
        found += [slope.tolist() for slope in slopes]
        (loss + (slopes[0] ** 2).sum()).backward()
        found += [leaf.grad.tolist() for leaf in leaves]
        if may_fail:
            loss.backward()
    except (RuntimeError, ZeroDivisionError) as error:
        if not may_fail:
            raise
        seen.append(repr(error))
    return found, seen


def test_the_same_bits_hooks_and_errors_as_in_python(monkeypatch):
    native = [run_program(ad, seed, may_fail=True) for seed in range(60)]
    use_python(monkeypatch)
    assert native == [run_program(ad, seed, may_fail=True) for seed in range(60)]
    assert all(any(word in seen[-1] for _, seen in native) for word in ("overwritten", "freed", "ZeroDivision"))


def test_against_pytorch(torch):
    for seed in range(40):
        ours, theirs = (run_program(lib, seed)[0] for lib in (ad, torch))
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9, err_msg=str(seed))


def test_a_hook_may_remove_that_of_a_leaf_whose_gradient_has_begun(either_loop):
    w = ad.ones(2, requires_grad=True)
    handle, doubled = w.register_hook(lambda g: g * 5), w * 2
    doubled.register_hook(lambda g: handle.remove())
    (doubled + w).sum().backward()
    assert w.grad.tolist() == [3, 3]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_pass_that_is_stopped_holds_on_to_nothing(either_loop, error):
    def stop(g):
        raise error

    w, references = ad.ones(3, requires_grad=True), []
    before = sys.getrefcount(w._node)
    for _ in range(3):
        first, second = w.exp(), w.tanh()
        references += weakref.ref(first._array), weakref.ref(second._array)
        second.register_hook(stop)
        with pytest.raises(error):
            (first * second + w).sum().backward()
    del first, second
    gc.collect()
    after = sys.getrefcount(w._node)
    assert w.grad is None and ad.is_grad_enabled()
    assert after == before and all(reference() is None for reference in references)
