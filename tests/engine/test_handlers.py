"""The dispatcher: what a handler sees, in which order, and on which thread."""

import threading

import numpy as np
import pytest

import autodiff as ad
import optim
from autodiff.core.handlers import Handler
from autodiff.core.modes import mode


class Noting(Handler):
    def __init__(self, events=None, label=""):
        self.events, self.label = [] if events is None else events, label

    def apply(self, op, inputs, params, proceed):
        self.events.append(f"{self.label}apply {op.name}")
        return proceed(op, inputs, params)

    def compute(self, op, arrays, params, proceed):
        self.events.append(f"{self.label}compute {op.name}")
        return proceed(op, arrays, params)


def test_the_innermost_handler_goes_first():
    events, x = [], ad.ones(2)
    with Noting(events, "outer "), Noting(events, "inner "):
        assert x.exp().tolist() == pytest.approx([np.e] * 2)
    assert events == ["inner apply exp", "outer apply exp", "inner compute exp", "outer compute exp"]


def test_writes_and_optimizer_steps_are_ops():
    w = ad.ones(2, requires_grad=True)
    w.grad, target, source, optimizer = ad.ones(2), ad.zeros(2), ad.ones(2), optim.SGD([w], lr=0.25)
    with Noting() as handler:
        target.copy_(source)
        optimizer.step()
    assert handler.events == ["apply copy_", "compute copy_", "compute optimizer step"]
    assert target.tolist() == [1, 1] and w.tolist() == [0.75, 0.75]


def test_a_handler_sees_what_a_transform_passes_down():
    shapes = []

    class Shapes(Handler):
        def apply(self, op, inputs, params, proceed):
            shapes.extend([inputs[0].shape] if op.name == "sin" else [])
            return proceed(op, inputs, params)

    with Shapes():
        ad.vmap(ad.sin)(ad.ones(5, 3))
    assert shapes == [(5, 3)]


def test_conversions_are_differentiated_in_every_mode():
    class HalfProducts(Handler):
        def convert(self, op, inputs):
            return [x.half() for x in inputs] if op.name == "matmul" else inputs

    x, w = ad.full((2, 3), 0.1), ad.ones(3, 2, requires_grad=True)
    with HalfProducts():
        y = x @ w
        _, tangent = ad.jvp(lambda w: x @ w, (w,), (ad.ones(3, 2),))
    y.sum().backward()
    assert (y.dtype, tangent.dtype, w.grad.dtype) == (ad.float16, ad.float16, ad.float32)
    assert w.grad.tolist() == [[2 * float(np.float16(0.1))] * 2] * 3


def test_a_handler_can_wrap_each_node_of_a_backward_pass():
    names = []

    class Nodes(Handler):
        def backward(self, sweep, proceed):
            proceed(sweep._replace(visit=lambda node, g: (names.append(node.name()), sweep.visit(node, g))))

    x = ad.tensor(0.5, requires_grad=True)
    y = x.sin().exp()
    with Nodes():
        y.backward()
    assert names == ["exp", "sin", "leaf"]
    assert x.grad.item() == pytest.approx(np.exp(np.sin(0.5)) * np.cos(0.5))


def test_other_threads_keep_their_fast_path():
    x, results = ad.ones(2, requires_grad=True), []
    with Noting() as handler:
        thread = threading.Thread(target=lambda: results.append(x * 2))
        thread.start()
        thread.join()
    assert handler.events == [] and results[0].grad_fn.pull is not None


def test_a_handler_may_outlast_the_transform_in_which_it_began():
    handler = Noting()
    ad.vmap(lambda x: (handler.__enter__(), x)[1])(ad.ones(2))
    assert mode.handlers == mode.intercepting == [handler]
    handler.__exit__(None, None, None)
    assert mode.handlers == mode.intercepting == []


@pytest.mark.parametrize("prepare", [lambda f: f, ad.compile], ids=["eager", "compiled"])
def test_a_backward_hook_replaces_gradients_until_it_is_removed(prepare):
    w = ad.ones(2, requires_grad=True)

    def halved(backward_pass, proceed):
        return {node: gradient / 2 for node, gradient in proceed(backward_pass).items()}

    @prepare
    def gradient():
        w.grad = None
        (w * 3).sum().backward()
        return w.grad

    assert gradient().tolist() == [3, 3]
    with ad.autograd.register_backward_hook(halved):
        assert [gradient().tolist() for _ in range(2)] == [[1.5, 1.5]] * 2
    assert gradient().tolist() == [3, 3]
