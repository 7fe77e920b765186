"""Under `compile`, a checkpointed call is computed again in the backward pass, and its inner values are not kept."""

import contextlib
import gc
import operator
import weakref

import pytest

import autodiff as ad
import nn
from autodiff.compiler.compiled import EagerWarning
from autodiff.compiler.recorder import Recorder
from autodiff.compiler.watcher import Watcher
from autodiff.core import writes
from tests.compiler.replays import assert_close, whole


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 64), nn.BatchNorm1d(4), nn.Linear(64, 4)
        self.register_buffer("gain", ad.ones(4))

    def forward(self, x, call):
        y = self.norm(x) * self.gain.clone()
        self.gain.mul_(0.9)
        hidden = self.up(y).sin()
        hidden = hidden * call(ad.tanh, hidden)
        hidden[:, 0] += 1
        return x + nn.functional.dropout(self.down(hidden), 0.3)


def trained(wrap, call, inside):
    """Gradients and buffers after three calls, and the bytes that a replay holds on to."""
    ad.manual_seed(0)
    blocks = nn.ModuleList(Block() for _ in range(6)).double()

    @wrap
    def function(x):
        for block in blocks:
            x = call(block, x, call)
        loss = x.square().mean()
        return loss.backward() if inside else loss

    for _ in range(3):
        blocks.zero_grad()
        loss = function(ad.randn(128, 4, dtype=ad.float64))
        if not inside:
            held = wrap is whole and sum(array.nbytes for array in loss.grad_fn.parents[0].saved)
            loss.backward()
    if inside:
        held = wrap is whole and function._entries[0].recording.program._plain.arena_bytes
    return [*(p.grad for p in blocks.parameters()), *blocks.buffers()], held


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "later backward"])
def test_checkpoints_save_memory_and_change_nothing(inside):
    (got, held), (_, held_without) = (trained(whole, call, inside) for call in (ad.checkpoint, operator.call))
    assert_close(got, trained(lambda f: f, operator.call, inside)[0])
    assert held < held_without / 2


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "later backward"])
def test_a_checkpoint_around_attention(inside):
    def attend(x, w):
        return (((x @ w) @ x.mT / 3).softmax(-1) @ x.sin()).tanh()

    def gradient(wrap):
        ad.manual_seed(0)
        w = ad.randn(8, 8, dtype=ad.float64, requires_grad=True)

        @wrap
        def function(x):
            loss = ad.checkpoint(attend, ad.checkpoint(attend, x, w), w).sum()
            return loss.backward() if inside else loss

        for x in ad.randn(2, 2, 2, 32, 8, dtype=ad.float64):
            (loss := function(x)) is None or loss.backward()
        return w.grad

    assert_close(gradient(whole), gradient(lambda f: f))


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "later backward"])
def test_the_call_that_records_holds_one_segment_at_a_time(inside, monkeypatch):
    wide, counts, remember = weakref.WeakValueDictionary(), [], Recorder.remember

    def counting(recorder, planned):
        with Watcher.paused():
            if planned.array.shape == (128, 64):
                wide[planned.block] = planned.array
                counts.append(len(wide))
            return remember(recorder, planned)

    def most_alive(call):
        layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in range(12))

        @whole
        def function(x):
            for layer in layers:
                x = x + call(layer, x)
            return x.sum().backward() if inside else x

        counts.clear()
        function(ad.ones(128, 4))
        return max(counts)

    monkeypatch.setattr(Recorder, "remember", counting)
    assert most_alive(ad.checkpoint) <= 6 and most_alive(operator.call) >= 24


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "later backward"])
@pytest.mark.parametrize("obstacle", ["before", "within", "after"])
def test_a_recording_that_fails_gives_the_right_gradients(inside, obstacle):
    """Its results are those of the call itself, and so come from the values that were computed again."""

    def gradients(wrap, call):
        ad.manual_seed(0)
        blocks, shift = nn.ModuleList(Block() for _ in range(3)).double(), ad.randn(256, 4, dtype=ad.float64)

        def segment(block, x):
            y = (x + shift).sin().mT.cos().mT
            shift.mul_(0.5)
            obstacle == "within" and y.sum().item()
            return block(y, call)

        @wrap
        def function(x):
            obstacle == "before" and x.sum().item()
            for block in blocks:
                x = call(segment, block, x)
            loss = x.square().mean()
            obstacle == "after" and loss.item()
            return loss.backward() if inside else loss

        x = ad.randn(256, 4, dtype=ad.float64, requires_grad=True)
        with contextlib.nullcontext() if call is operator.call else pytest.warns(EagerWarning):
            loss = function(x)
        if not inside:
            shift.zero_()
            ad.ones(1024, 1024).mul(2).tanh()  # ops are deferred while operands are watched
            loss.backward()
        return [x.grad, *(p.grad for p in blocks.parameters()), *blocks.buffers()]

    assert_close(gradients(ad.compile, ad.checkpoint), gradients(lambda f: f, operator.call))
    gc.collect()
    assert not writes.readers


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "later backward"])
def test_an_inner_value_that_is_overwritten_later_is_not_replayed(inside):
    x = ad.linspace(0, 1, 8, dtype=ad.float64).requires_grad_()

    @ad.compile
    def function(x):
        inner = []
        loss = ad.checkpoint(lambda x: inner.append(y := x * 2) or y.sin(), x).sum()
        inner[0].detach().zero_()
        return loss.backward() if inside else loss

    with pytest.warns(EagerWarning, match="inner value of a checkpoint"):
        (loss := function(x)) is None or loss.backward()
    assert_close(x.grad, 2 * (2 * x.detach()).cos())


def test_second_derivatives_through_a_checkpoint():
    def function(x, call=ad.checkpoint):
        (slope,) = ad.autograd.grad(call(lambda x: (x * x).tanh().sin(), x).sum(), x, create_graph=True)
        return ad.autograd.grad(slope.square().sum(), x)

    compiled = whole(function)
    for start in range(2):
        x = ad.linspace(start, 2, 8, dtype=ad.float64).requires_grad_()
        assert_close(compiled(x), function(x, operator.call))
