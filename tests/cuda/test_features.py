"""What is built on the engine gives on the GPU what it gives on the CPU."""

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.trees import leaves
from nn import functional as F


class Cube(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


@ad.primitive(x=lambda g, x: g * x.cos())
def sine(x):
    return np.sin(x)


def gradient_of(function):
    def run(x):
        function(x.requires_grad_()).sum().backward()
        return x.grad

    return run


def hooked(x):
    y = x * 2
    y.register_hook(lambda g: g * 3)
    return y.sin()


def packed(x):
    sequence = nn.utils.rnn.pack_padded_sequence(x[..., None], [2, 3, 1, 3], enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(nn.GRU(1, 2).to(x.device)(sequence)[0])[0]


def cell_in_a_loop(x):
    cell, state = nn.LSTMCell(4, 3).to(x.device), None
    for row in x:
        state = cell(row[None], state)
    state[0].sum().backward()
    return [parameter.grad for parameter in cell.parameters()]


def observed(x):
    with ad.profile(), ad.detect_anomaly():
        return gradient_of(ad.tanh)(x)


USES = {
    "function": gradient_of(Cube.apply),
    "primitive": gradient_of(sine),
    "hook": gradient_of(hooked),
    "checkpoint": gradient_of(lambda x: ad.checkpoint(lambda x: F.dropout(x.tanh()), x)),
    "packed": gradient_of(packed),
    "cell": cell_in_a_loop,
    "observed": observed,
    "jacobian": ad.jacobian(lambda x: x.softmax(1)[0]),
    "hessian": ad.hessian(lambda x: x.logsumexp(0).prod()),
    "unused": ad.grad(lambda x: x.new_ones(()) * 2),
    "per sample": ad.vmap(ad.grad(lambda row: F.dropout(row).square().sum()), randomness="different"),
    "sampling": lambda x: (x.exp().multinomial(2), ad.distributions.Normal(x, 2).rsample(), F.gumbel_softmax(x)),
    "half": lambda x: (x.half() * 2 + 1).sum(0).float(),
    "integers": lambda x: ((x * 9).long() // 2 % 3, (x * 9).int().clamp(-3, 3).abs(), ~(x > 0) & (x < 1)),
    "attention": gradient_of(lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :3] > 0, dropout_p=0.2)),
    "weight norm": lambda x: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2).to(x.device))(x),
    "summary": lambda x: x + len(str(nn.summary(nn.Linear(4, 2).to(x.device), x))),
}


@pytest.mark.filterwarnings("ignore:grad. the result of <lambda> does not depend")  # as in the case "unused"
@pytest.mark.parametrize("name", USES)
def test_agrees_with_the_cpu(name):
    found = []
    for device in ("cuda", "cpu"):
        ad.manual_seed(0)
        found.append(leaves(USES[name](ad.randn(3, 4, device=device))))
    for got, want in zip(*found, strict=True):
        assert got.is_cuda and got.dtype == want.dtype
        np.testing.assert_allclose(got.detach().cpu(), want.detach(), rtol=1e-4, atol=1e-5)


def test_a_search_by_reinforce_under_the_default_device():
    def best():
        return nn.search.reinforce([nn.search.Choice([1, 2, 3]) for _ in range(2)], sum, 7, seed=0).best

    with ad.device("cuda"):
        found = best()
    assert found == best()
