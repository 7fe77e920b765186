"""Gradients and grad mode under threads and Ctrl-C."""

import contextlib
import copy
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import autodiff as ad
import nn
from autodiff.core.modes import mode


@pytest.mark.parametrize("size", [1, 50_000])
def test_threads_add_to_the_same_gradients(size):
    w = ad.zeros(size, requires_grad=True)
    h = w + 1
    h.retain_grad()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: h.sum().backward(retain_graph=True), range(400)))
    finally:
        sys.setswitchinterval(interval)
    assert set(w.grad.tolist()) == set(h.grad.tolist()) == {400}


def test_threads_share_one_no_grad():
    shared, inside, done = ad.no_grad(), threading.Event(), threading.Event()

    def other():
        ad.set_grad_enabled(False)
        with shared:
            inside.set()
            done.wait()
        return ad.is_grad_enabled()

    with ThreadPoolExecutor(1) as pool:
        with shared:
            result = pool.submit(other)
            inside.wait()
        done.set()
        assert ad.is_grad_enabled() and not result.result()


@pytest.mark.parametrize("make", [ad.no_grad, ad.inference_mode, lambda: ad.set_grad_enabled(False)])
def test_a_block_nests_repeats_and_lets_errors_through(make):
    block = make()
    with block, block:
        assert not ad.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(copy.deepcopy(block))
        assert not ad.is_grad_enabled()
    with pytest.raises(KeyError), block:
        raise KeyError
    assert ad.is_grad_enabled()


def test_threads_cannot_swap_the_same_parameters():
    model, x = nn.Linear(1, 1, bias=False), ad.ones(1)
    weight = model.weight.item()

    def call(value):
        return ad.functional_call(model, {"weight": ad.full((1, 1), value)}, x).item()

    with ThreadPoolExecutor(1) as pool:
        with model.register_forward_pre_hook(lambda *_: errors.append(pool.submit(call, 3.0).exception())):
            errors = []
            assert call(2.0) == 2
        assert "another thread" in str(errors[0]) and model.weight.item() == weight
        assert pool.submit(call, 3.0).result() == 3


def switched(x):
    with ad.set_grad_enabled(False):
        x * 2


def quietly(x):
    with ad.no_grad():
        x * 2


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize(
    "work",
    [quietly, switched, lambda x: (x * x).backward(), ad.no_grad(ad.sin), ad.jacfwd(ad.grad(ad.sin))],
    ids=["no_grad", "set_grad_enabled", "backward", "decorator", "transforms"],
)
def test_an_interrupt_at_any_moment_leaves_the_modes_alone(work, rng):
    x, armed = ad.ones((), requires_grad=True), []

    def interrupt(number, frame):
        # Python only reports what a weak reference's callback raises.
        if armed and frame.f_code.co_name not in ("<lambda>", "remove"):
            raise armed.pop()

    work(x)
    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in rng.uniform(1e-5, 3e-4, 500):
            try:
                armed.append(KeyboardInterrupt)
                signal.setitimer(signal.ITIMER_REAL, delay, 1e-4)
                while armed:
                    work(x)
            except KeyboardInterrupt:
                assert (mode.grad, mode.handlers, mode.differentiating) == (True, [], ())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        mode.grad = True  # so that a failure here spoils no other test


def test_a_subclass_of_no_grad_needs_no_constructor_call():
    class Named(ad.no_grad):
        def __init__(self, name):
            self.name = name

    with Named("evaluation"):
        assert not ad.is_grad_enabled()
    assert ad.is_grad_enabled()


def test_compiled_and_eager_steps_add_to_the_same_gradient():
    w = ad.zeros(50_000, requires_grad=True)

    def step():
        w.sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(), [ad.compile(step, fullgraph=True), step] * 500))
    assert set(w.grad.tolist()) == {1000}
