"""The meta device, and the default device."""

import copy
import threading
import tracemalloc

import pytest

import autodiff as ad
import nn
import nn.functional as F

OPS = {
    "arithmetic": lambda x: (x * 2 + x.exp()[:1] > 0).where(x > 1, False),
    "promotion": lambda x: x.long() / 2 + x.double().sum(),
    "narrow": lambda x: x.bfloat16() * 2 - x.half().float().bfloat16().tanh(),
    "views": lambda x: x.transpose(0, 2)[1:, None, ::2].reshape(3, -1).expand(2, -1, -1),
    "joining": lambda x: ad.stack([*ad.cat([x, x], 1).chunk(2, 1)]).flip(0).roll(1, 1).repeat(1, 2, 1, 1),
    "reductions": lambda x: x.mean(0) + x.amax(0) + x.var(0) + x.norm(dim=0) + x.logsumexp(0) + x.argmax(0),
    "scans": lambda x: x.cumsum(1).cumprod(0).sort().values.topk(2).values,
    "products": lambda x: ad.einsum("bij,bkj->bik", x, x) @ x + x.softmax(-1) @ x.new_ones(4, 4).triu(),
    "lookups": lambda x: x[x.new_zeros(5, dtype=ad.long)].gather(1, x.new_zeros(5, 1, 4, dtype=ad.long)),
    "writes": lambda x: x.clone().masked_fill_(x > 0, 1).add_(1).clamp_(0, 1).index_fill_(0, x.new_zeros(1).long(), 2),
    "draws": lambda x: ad.randn_like(x) + x.clone().uniform_().normal_().bernoulli_() + F.dropout(x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "loss": lambda x: F.cross_entropy(F.pad(x, (1, 1))[0], x.new_zeros(3, dtype=ad.long)),
}


@pytest.mark.parametrize("name", OPS)
def test_ops_give_the_shapes_that_they_give_on_the_cpu(name):
    real, found = (OPS[name](ad.ones(2, 3, 4, device=device)) for device in ("cpu", "meta"))
    assert found.is_meta and not found.is_cuda and (found.shape, found.dtype) == (real.shape, real.dtype)


def test_a_model_runs_forward_and_backward():
    with ad.device("meta"):
        convolutions = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
        model = nn.Sequential(*convolutions, nn.TransformerEncoderLayer(16, 2, 32), nn.GELU(), nn.Linear(16, 5))
        y = model(ad.randn(2, 3, 10, 10))
    y.sum().backward()
    assert y.shape == (2, 8, 5) and all(p.grad.is_meta and p.grad.shape == p.shape for p in model.parameters())


def test_a_huge_model_takes_no_memory_and_no_draws():
    def build(width):
        with ad.device("meta"):
            model = nn.Sequential(nn.Embedding(width, width), nn.Linear(width, width))
        for initialise in (nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.xavier_normal_, nn.init.zeros_):
            initialise(model[1].weight)
        return copy.deepcopy(model).bfloat16()(ad.zeros(3, dtype=ad.long, device="meta"))

    build(2)  # imports
    state = ad.get_rng_state()
    tracemalloc.start()
    try:
        assert build(100_000).shape == (3, 100_000) and tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert ad.equal(state, ad.get_rng_state())


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: ad.zeros(2, 3).copy_(x),
        lambda x: ad.ones(2, 3) + x,
        lambda x: ad.ones(3, 2) @ x,
        lambda x: ad.equal(x, x),
        lambda x: ad.allclose(x, x),
        *(ad.Tensor.tolist, ad.Tensor.numpy, ad.Tensor.cpu, ad.nonzero, ad.unique),
    ],
)
def test_values_cannot_be_read(read):
    with pytest.raises(RuntimeError, match="no values"):
        read(ad.ones(2, 3).to("meta"))


def test_the_default_device():
    x, seen = ad.zeros(3), []
    with ad.device("meta"):
        made = ad.tensor([1]), ad.arange(3), ad.eye(2), ad.randperm(3), ad.empty(2), ad.normal(0, 1, (2,))
        assert all(y.is_meta for y in made) and ad.get_default_device() == "meta"
        # What takes its device from a tensor, or names one, stays there.
        kept = x.normal_(), ad.ones_like(x), x.new_ones(2), ad.rand_like(x), ad.ones(2, device="cpu"), x.softmax(0)
        assert all(y.is_cpu for y in kept) and x.any()
        (thread := threading.Thread(target=lambda: seen.append(ad.ones(1).is_cpu))).start()
        thread.join()
    assert seen == [True] and ad.ones(1).is_cpu
    ad.set_default_device("meta")
    try:
        assert repr(ad.ones(2, 3)) == "tensor(..., device='meta', size=(2, 3))"
    finally:
        ad.set_default_device(None)
