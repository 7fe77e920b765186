"""Under `compile`, a checkpointed call is computed again in the backward pass, and its inner values are not kept."""

import operator

import pytest

import autodiff as ad
import nn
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
