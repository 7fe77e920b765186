"""bfloat16 and float16 as dtypes: numbers beside them, long sums, draws, and the ways in and out."""

import copy
import math
import pickle

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F
from nn.data import DataLoader, TensorDataset
from nn.data.loader import transport


@pytest.fixture(params=[ad.bfloat16, ad.float16], ids=str)
def dtype(request):
    ad.manual_seed(0)
    return request.param


def assert_rounded(got, exact, dtype, steps=1):
    assert got.dtype == dtype
    np.testing.assert_allclose(got.detach().double().numpy(), exact, rtol=steps * ad.finfo(dtype).eps)


def test_limits_are_pytorchs(dtype, torch):
    ours, theirs = ad.finfo(dtype), torch.finfo(getattr(torch, dtype.name))
    assert all(getattr(ours, name) == getattr(theirs, name) for name in ("bits", "eps", "max", "min", "tiny"))


def test_casts_round_to_even(dtype):
    eps = ad.finfo(dtype).eps
    x = ad.tensor([1 + eps / 2, 1 + 3 * eps / 2, math.inf, -0.0])
    assert x.to(dtype).tolist() == [1, 1 + 2 * eps, math.inf, 0] and x.to(dtype).signbit()[3]
    assert x.to(dtype).nextafter(ad.tensor(2, dtype=dtype))[0].item() == 1 + eps


def test_numbers_keep_their_range_and_precision(dtype):
    x = ad.tensor([1024, 3], dtype=dtype, requires_grad=True)
    for scale in (2**20, ad.tensor(2.0**20), np.float64(2**20)):
        assert (x / scale).tolist() == [2**-10, 3 * 2**-20] and (x / scale).dtype == dtype
    values = ad.randn(500).to(dtype)
    assert ad.equal(values * 0.1, (values.float() * 0.1).to(dtype))
    assert ad.equal(values.add(values, alpha=0.1), (values.float() + values.float() * 0.1).to(dtype))
    assert ad.tensor([0.1], dtype=dtype) == 0.1
    assert ad.jvp(lambda x: x.sum() * 1e-3, (x,), (x,))[1].dtype == dtype


def many(dtype, *shape, value=1.0):
    return ad.full(shape, value, dtype=dtype)


def labels(count):
    return ad.zeros(count, dtype=ad.long)


# Each adds so many terms, or such large ones, that 16 bits would stall or overflow on the way.
LONG = {
    "sum": lambda d: many(d, 5000, 2).sum(0),
    "mean": lambda d: many(d, 2, 70_000, value=3).mean(1),
    "mean's gradient": lambda d: ad.grad(lambda x: x.mean() * 1024)(many(d, 70_000)),
    "cumsum": lambda d: many(d, 5000).cumsum(0),
    "dot": lambda d: ad.tensor([320, -320, 1], dtype=d).dot(many(d, 3, value=320)),
    "matmul": lambda d: many(d, 2, 5000) @ many(d, 5000, 2),
    "index_add": lambda d: many(d, 2).index_add(0, labels(5000), many(d, 5000)),
    "index_put": lambda d: many(d, 2, 2).index_put((labels(5000), labels(5000)), many(d, 5000), accumulate=True),
    "scatter mean": lambda d: many(d, 1).scatter_reduce(0, labels(70_000), many(d, 70_000), "mean"),
    "cov": lambda d: (ad.arange(5000) % 2 * 64).to(d).cov(),
    "cross_entropy": lambda d: F.cross_entropy(many(d, 70_000, 3), labels(70_000)),
    "soft cross_entropy": lambda d: F.cross_entropy(many(d, 70_000, 2), many(d, 70_000, 2, value=0.5)),
    "nll_loss": lambda d: F.nll_loss(many(d, 70_000, 2), labels(70_000)),
    "mse_loss": lambda d: F.mse_loss(ad.tensor([512, 0, 0, 0, 0, 0], dtype=d), many(d, 6, value=0)),
    "normalize": lambda d: F.normalize(ad.tensor([[0, 0], [49152, 49152]], dtype=d)),
    "layer_norm": lambda d: F.layer_norm(ad.tensor([1024, -1024], dtype=d), (2,)),
    "attention": lambda d: F.scaled_dot_product_attention(*[many(d, 1, 3, 8, value=512)] * 3),
    "attention with dropout": lambda d: F.scaled_dot_product_attention(*[many(d, 1, 3, 8, value=512)] * 3, None, 1e-9),
    "conv": lambda d: F.conv1d(many(d, 1, 1000, 5), many(d, 2, 1000, 5)),
    "avg_pool": lambda d: F.adaptive_avg_pool2d(many(d, 1, 2, 300, 300), 1),
    "embedding_bag": lambda d: F.embedding_bag(labels(5000), many(d, 2, 2), labels(1)),
    "roi_align": lambda d: nn.ops.roi_align(
        (ad.arange(600) % 2).to(d).expand(1, 1, 2, 600), ad.tensor([[0, 512.75, 0, 513.75, 1]]), 1, sampling_ratio=1
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_long_sums_neither_stall_nor_overflow(name, dtype):
    assert_rounded(LONG[name](dtype), LONG[name](ad.float64).numpy(), dtype, steps=0.5)


USES = {
    "whole": lambda x: x * 1,
    "slice": lambda x: x[:2],
    "index": lambda x: x[ad.tensor([0, 1])],
    "embedding": lambda x: F.embedding(ad.tensor([0, 1]), x),
    "number": lambda x: x.sum(),
}


@pytest.mark.parametrize(("use", "create_graph"), [*((use, False) for use in USES), ("whole", True), ("index", True)])
def test_a_gradient_of_many_terms_does_not_stall(use, create_graph, dtype):
    x = many(dtype, 2, 3).requires_grad_()
    outputs = [USES[use](x) for _ in range(41)]
    # The last is pulled first, and each of the others is too small to change it.
    large = 4 / ad.finfo(dtype).eps
    seeds = [ad.full_like(y, large if y is outputs[-1] else 1) for y in outputs]
    (gradient,) = ad.autograd.grad(outputs, x, seeds, create_graph=create_graph)
    assert_rounded(gradient, large + 40, dtype, steps=2)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("addmm", [(33, 70), (70, 5)]),
        ("addmv", [(33, 70), (70,)]),
        ("addr", [(33,), (5,)]),
        ("baddbmm", [(2, 33, 70), (2, 70, 5)]),
        ("addbmm", [(2, 33, 70), (2, 70, 5)]),
    ],
)
def test_a_scaled_product_is_rounded_only_with_its_term(name, shapes, dtype):
    """The product alone overflows float16, and the term cancels all but its last digits."""
    function, factors = getattr(ad, name), [ad.randint(200, 256, shape).to(dtype) * 2 for shape in shapes]
    exact = [x.double() for x in factors]
    term = function(ad.zeros((), dtype=ad.float64), *exact, alpha=2**-12 / 3).to(dtype)
    want = function(term.double(), *exact, beta=-3, alpha=2**-12)
    for run in function, ad.compile(function, fullgraph=True):
        got = run(term, *factors, beta=-3, alpha=2**-12)
        assert got.dtype == dtype
        np.testing.assert_allclose(got.double().numpy(), want.numpy(), rtol=ad.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_does_not_round_a_float32_mask(queries, dtype):
    inputs, mask = [ad.randn(2, n, 8).to(dtype) for n in (queries, 9, 9)], ad.randn(queries, 9) + 1e5
    results = []
    for kind in dtype, ad.float64:
        xs = [x.to(kind).detach().requires_grad_() for x in inputs]
        y = F.scaled_dot_product_attention(*xs, mask)
        results.append([y, *ad.autograd.grad(y.sum(), xs)])
    for got, want in zip(*results, strict=True):
        assert got.dtype == dtype and (got - want).abs().max() < 0.02 * want.abs().max()


@pytest.mark.parametrize("cell", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_cell_in_a_loop_gives_gradients_in_its_dtype(cell, dtype):
    model, x = cell(3, 4).to(dtype), ad.randn(3, 2, 3).to(dtype)

    def gradients(model, x):
        state = None
        for step in x:
            state = model(step, state)
        return ad.autograd.grad(state[0].sum() + model.weight_hh.sum(), [*model.parameters()])

    for got, want in zip(gradients(model, x), gradients(copy.deepcopy(model).double(), x.double()), strict=True):
        assert got.dtype == dtype and (got - want).abs().max() < 0.02 * want.abs().max()


def test_gradcheck_checkpoint_and_compile(dtype):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Tanh()).to(dtype), ad.randn(2, 4, dtype=dtype)
    assert ad.gradcheck(model, [x])

    def gradient(run):
        return ad.autograd.grad(run(x)[:, 0].sum(), model[0].weight)[0]

    plain = gradient(model)
    assert plain.dtype == dtype and ad.equal(gradient(lambda x: ad.checkpoint(model, x)), plain)
    compiled = ad.compile(lambda x: (x * 0.1).relu() @ x.T, fullgraph=True)
    for x in ad.randn(2, 3, 4, dtype=dtype):
        ad.testing.assert_close(compiled(x), (x * 0.1).relu() @ x.T)


def test_norms_keep_a_narrow_input_beside_float32_parameters(dtype, torch):
    x, results = ad.randn(4, 6, 5).to(dtype).float().numpy(), []
    for lib, layers in ((ad, nn), (torch, torch.nn)):
        narrow, norm = lib.tensor(x).to(getattr(lib, dtype.name)), layers.BatchNorm1d(6)
        outputs = [layer(narrow) for layer in (norm, layers.GroupNorm(2, 6), layers.LayerNorm(5))]
        results.append([*outputs, norm.running_var, norm.eval()(narrow)])
    for ours, theirs in zip(*results, strict=True):
        ad.testing.assert_close(ours, ad.from_dlpack(theirs.detach()))


@pytest.mark.parametrize("shape", [(3, 3), (2, 3)])
def test_orthogonal_weights(shape, dtype):
    weight = nn.utils.parametrizations.orthogonal(nn.Linear(*shape, dtype=dtype)).weight
    ad.testing.assert_close(weight.T @ weight, ad.eye(shape[0], dtype=dtype), rtol=0, atol=2 * ad.finfo(dtype).eps)


def test_ranks_are_those_of_float32(dtype):
    x = ad.tensor([2, math.nan, -1, 2, -0.0, math.inf], dtype=dtype)
    for rank in (ad.sort, ad.unique, ad.median, ad.nanmedian, ad.argmax, lambda x: x.topk(2), lambda x: x.cummax(0)):
        ad.testing.assert_close(rank(x), rank(x.float()), equal_nan=True, check_dtype=False)


def test_draws_are_those_of_float32_rounded(dtype):
    def drawn(dtype):
        ad.manual_seed(1)
        fills = [getattr(ad.empty(50, dtype=dtype), name)() for name in ("normal_", "log_normal_", "cauchy_")]
        return [*fills, ad.randn(9000, dtype=dtype), ad.normal(many(dtype, 50), 3.0), ad.poisson(many(dtype, 50))]

    for ours, wide in zip(drawn(dtype), drawn(ad.float32), strict=True):
        assert ours.dtype == dtype and ad.equal(ours, wide.to(dtype))


def test_uniform_draws_stay_below_their_bound(dtype):
    for x, low, high in (
        (ad.rand(20_000, dtype=dtype), 0, 1),
        (ad.empty(20_000, dtype=dtype).uniform_(-4, -2), -4, -2),
    ):
        assert x.dtype == dtype and low <= x.min() and x.max() < high
        assert x.double().mean().item() == pytest.approx((low + high) / 2, abs=0.02)


def test_as_the_default_dtype(dtype):
    try:
        ad.set_default_dtype(dtype)
        layer = nn.Conv1d(2, 2, 1)
        made = [ad.tensor(0.5), ad.ones(2), ad.arange(3) / 2, ad.linspace(0, 1, 3), ad.eye(2), layer(ad.randn(1, 2, 3))]
        made += [ad.where(ad.tensor([True]), 1.0, 0.0), nn.init.sparse_(ad.empty(2, 2), 0.5)]
        assert {x.dtype for x in made} == {dtype} and ad.tensor(1j).dtype == ad.complex64
    finally:
        ad.set_default_dtype(ad.float32)


def test_values_in_python_and_numpy(dtype):
    x = ad.tensor([1.5, -2], dtype=dtype)
    assert repr(x) == f"tensor([ 1.5, -2. ], dtype={dtype})" and f"{x[0]:.2f}" == "1.50"
    assert [type(value) for value in (x[0].item(), *x.tolist())] == [float] * 3 and int(x[1]) == -2
    assert x.numpy().dtype == dtype and ad.equal(ad.from_numpy(x.numpy().copy()), x)
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), ad.tensor(list(x.numpy())), ad.tensor(list(x))):
        assert twin.dtype == dtype and twin.tolist() == [1.5, -2]
    for function in (np.exp, np.mean, np.sort, np.cumsum, np.std, np.diff, np.linalg.norm, lambda x: np.dot(x, x)):
        assert_rounded(function(x), function(np.array([1.5, -2])), dtype)
    assert np.hstack([x, 1]).tolist() == [1.5, -2, 1]


def test_linear_algebra_refuses_and_transforms_widen(dtype):
    a = ad.eye(2, dtype=dtype)
    with pytest.raises(TypeError, match=f"inv: {dtype} is too coarse"):
        ad.linalg.inv(a)
    assert ad.equal(ad.fft.rfft(a), ad.fft.rfft(a.float()))


def test_dlpack_shares_memory_with_pytorch(dtype, torch):
    ours, theirs = ad.zeros(2, 3, dtype=dtype), torch.zeros(2, 3, dtype=getattr(torch, dtype.name))
    lent, borrowed = torch.from_dlpack(ours.T), ad.from_dlpack(theirs.T)
    assert (lent.dtype, borrowed.dtype) == (theirs.dtype, dtype)
    lent[2, 0], borrowed[2, 0] = 1.5, 1.5
    assert ours.tolist() == theirs.tolist() == [[0, 0, 1.5], [0, 0, 0]]
    assert torch.from_dlpack(ours.__dlpack__()).tolist() == ours.tolist()  # the older kind of capsule
    assert ad.from_dlpack(theirs.view(torch.uint16)).dtype == np.uint16


@pytest.mark.parametrize("workers", [0, 1])
def test_batches(dtype, workers):
    x = ad.randn(4, 10_000, dtype=dtype)
    batches = [batch for (batch,) in DataLoader(TensorDataset(x), 2, num_workers=workers)]
    assert batches[0].dtype == dtype and ad.equal(ad.cat(batches), x)
    assert nn.data.default_collate(list(x.numpy())).dtype == dtype
    assert len(transport.pack(x)) == 2  # its values stay out of the pickle
