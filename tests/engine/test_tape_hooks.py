"""Hooks on saved tensors and on stored gradients, dual tensors, and `linearize`."""

import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.autograd import forward_ad, graph
from autodiff.testing import assert_close


class Cube(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def loss(x):
    y = nn.functional.layer_norm(Cube.apply(x @ x.T).tanh(), (3,))
    return (y.sort().values * ad.linalg.qr(x).Q).sum().exp()


def test_gradients_come_from_what_the_hooks_give_back():
    x, kept = (ad.randn(3, 3).double() / 2).requires_grad_(), []
    with graph.saved_tensors_hooks(lambda t: kept.append(t.clone()) or len(kept) - 1, kept.__getitem__):
        packed = loss(x)
    found = []
    for y in (packed, loss(x)):
        (first,) = ad.autograd.grad(y, x, create_graph=True)
        found.append((first, *ad.autograd.grad(first.square().sum(), x, retain_graph=True), *ad.autograd.grad(y, x)))
    assert kept
    assert_close(*found)
    with graph.saved_tensors_hooks(lambda t: 1 / 0, None), graph.saved_tensors_hooks(ad.ones_like, lambda t: t * 2):
        y = x.exp().sum()
    assert ad.autograd.grad(y, x)[0].eq(2).all()


def test_packing_frees_the_saved_memory():
    x = ad.randn(5, requires_grad=True)
    with graph.saved_tensors_hooks(ad.Tensor.tolist, ad.tensor):
        y = x.exp()
        memory, total = weakref.ref(y._array), y.sum()
    del y
    assert memory() is None
    assert_close(ad.autograd.grad(total, x)[0], x.exp())


def test_a_write_to_what_a_hook_kept_still_raises():
    x = ad.randn(3, requires_grad=True)
    with graph.save_on_cpu():
        y = x.sin().sum()
    graph.increment_version(x)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()
    with graph.disable_saved_tensors_hooks("not here"), pytest.raises(RuntimeError, match="not here"):
        graph.save_on_cpu().__enter__()


def test_a_hook_can_step_a_leaf_once_its_gradient_is_stored():
    def step(leaf):
        leaf.sub_(leaf.grad)
        leaf.grad = None

    x = ad.ones(2, requires_grad=True)
    train = ad.compile(lambda: (x * 2).sum().backward())
    for _ in range(3):
        train()
    with x.register_post_accumulate_grad_hook(step), pytest.warns(match="hook"):
        train()
    assert x.tolist() == [-7, -7] and x.grad is None
    x.sum().backward()
    assert x.tolist() == [-7, -7] and x.grad.tolist() == [1, 1]


def test_a_walk_of_the_graph_reaches_the_leaf():
    x = ad.ones(2, requires_grad=True)
    y = x.exp()
    assert y.grad_fn.next_functions[0][0].variable is x and not hasattr(y.grad_fn, "variable")
    assert not y.retains_grad
    y.retain_grad()
    assert y.retains_grad


def test_dual_tensors_and_linearize_give_the_derivative():
    x, direction, calls = ad.randn(3), ad.randn(3), []
    with forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, direction).sin())
        assert forward_ad.unpack_dual(x).tangent is None
    assert_close((value, tangent), (x.sin(), x.cos() * direction))
    value, derivative = ad.func.linearize(lambda a, b: calls.append(1) or {"y": a.sin() * b}, x, x)
    for scale in (1, 2):
        assert_close(derivative(direction * scale, 0 * x)["y"], x.cos() * x * direction * scale)
    assert len(calls) == 1


def test_hooks_on_nodes(torch):
    def seen(lib):
        w, log = lib.tensor([1.0, 2.0], requires_grad=True), []
        accumulator = w.expand_as(w).grad_fn.next_functions[0][0]
        accumulator.register_hook(lambda inputs, outputs: log.append((inputs, w.grad.tolist())))
        y = w.exp()
        y.grad_fn.register_prehook(lambda gradients: log.append(gradients[0].tolist()))
        y.grad_fn.register_prehook(lambda gradients: (gradients[0] / y.detach(),))
        y.grad_fn.register_prehook(lambda gradients: (gradients[0] * 0,)).remove()
        (y * y.detach()).sum().backward()
        return log

    ours, theirs = seen(ad), seen(torch)
    assert ours[1][0] == theirs[1][0] == ()
    np.testing.assert_allclose([ours[0], ours[1][1]], [theirs[0], theirs[1][1]], 1e-6)
    with pytest.raises(NotImplementedError, match="register_prehook"):
        ad.ones(2, requires_grad=True).exp().grad_fn.register_hook(print)
