"""Copies of weights: a packed one changes no bit and is never stale, and that in a `state_dict` is made in time."""

import gc
import threading

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.kernels import tuning
from autodiff.kernels.buffers import pool
from autodiff.ops.neural.kept_weights import kept_bytes

F = nn.functional


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Among all the objects of pytest and PyTorch, each would take a second."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def two_threads():
    """More threads need wider weights. Copies that other tests have left would count against the limit."""
    threads = ad.get_num_threads()
    ad.set_num_threads(2)
    gc.collect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "KEPT_BYTES", kept_bytes() + (8 << 20))
        yield
    ad.set_num_threads(threads)


def draw(rng, *shape):
    return ad.tensor(rng.standard_normal(shape).astype(np.float32))


@pytest.fixture(params=["linear", "conv"])
def case(request, rng):
    """A layer, and an input for it."""
    if request.param == "linear":
        layer, x = nn.Linear(300, 128, bias=False), draw(rng, 40, 300)
    else:
        layer, x = nn.Conv2d(32, 128, 3, bias=False), draw(rng, 1, 32, 7, 7)
    # Memory of its own: a block of the pool may have been exposed earlier.
    layer.weight = nn.Parameter(draw(rng, *layer.weight.shape))
    return layer, x


def gains_a_copy(layer, x):
    """Use a layer often enough, and say if that has made a copy."""
    before = kept_bytes()
    for _ in range(2 * tuning.KEPT_USES):
        layer(x).sum().item()
    return kept_bytes() > before


def is_current(layer, x):
    """Whether the layer gives the very bits that a fresh clone of its weight does."""
    function = F.linear if x.ndim == 2 else F.conv2d
    return ad.equal(layer(x), function(x, layer.weight.detach().clone()))


def step_with(kind, **options):
    def change(layer, x):
        layer(x).square().mean().backward()
        kind(layer.parameters(), lr=0.1, **options).step()

    return change


def without_grad(change):
    return ad.no_grad()(lambda layer, x: change(layer.weight))


def assign_data(layer, x):
    layer.weight.data = layer.weight.detach() * 2


def load(layer, x, **options):
    layer.load_state_dict({"weight": layer.weight.detach() * 2}, **options)


def in_another_thread(layer, x):
    thread = threading.Thread(target=lambda: layer.weight.data.mul_(2))
    thread.start()
    thread.join()


def through_numpy(layer, x):
    array = layer.weight.detach()[3].numpy()
    array.flags.writeable = True
    array *= 2


def through_dlpack(layer, x):
    np.from_dlpack(layer.weight.detach())[...] *= 2


CHANGES = {
    "sgd": step_with(optim.SGD),
    "sgd with momentum": step_with(optim.SGD, momentum=0.9),
    "adam": step_with(optim.Adam),
    "rmsprop": step_with(optim.RMSprop),
    "mul_": without_grad(lambda w: w.mul_(2)),
    "copy_": without_grad(lambda w: w.copy_(w * 2)),
    "one element": without_grad(lambda w: w.view(-1)[5].add_(1)),
    "rows by index": without_grad(lambda w: w.__setitem__([3, 70], 1.0)),
    "a mask": without_grad(lambda w: w.masked_fill_(w > 1, 0)),
    "out=": without_grad(lambda w: ad.mul(w, 2, out=w)),
    "numpy's out=": without_grad(lambda w: np.negative(w, out=w)),
    "init": lambda layer, x: nn.init.normal_(layer.weight),
    "data in place": lambda layer, x: layer.weight.data.clamp_(-1, 1),
    "detached": lambda layer, x: layer.weight.detach().zero_(),
    "data assigned": assign_data,
    "load_state_dict": load,
    "load_state_dict assigning": lambda layer, x: load(layer, x, assign=True),
    "another thread": in_another_thread,
    "numpy()": through_numpy,
    "dlpack": through_dlpack,
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_to_a_weight_is_noticed(case, change):
    layer, x = case
    assert gains_a_copy(layer, x) and is_current(layer, x)
    before = layer(x).detach().clone()
    CHANGES[change](layer, x)
    assert is_current(layer, x) and not ad.equal(layer(x), before)


def test_each_step_of_one_optimizer_is_noticed(case):
    layer, x = case
    optimizer = optim.Adam(layer.parameters())
    for _ in range(4):
        layer(x).sum().backward()
        optimizer.step()
        assert is_current(layer, x) and gains_a_copy(layer, x)


def test_each_replay_of_a_compiled_step_is_noticed(case):
    layer, x = case
    optimizer = optim.SGD(layer.parameters(), lr=0.1)

    @ad.compile
    def step(x):
        optimizer.zero_grad()
        layer(x).sum().backward()
        optimizer.step()

    for _ in range(5):
        layer.weight.data.mul_(1)
        assert gains_a_copy(layer, x)
        step(x)
        assert is_current(layer, x)
    # Once a replay has ended, so have its writes.
    assert gains_a_copy(layer, x)
    step(x)
    assert is_current(layer, x)


def test_writes_that_checkpoint_rewinds_and_restores_are_noticed(case):
    layer, x = case
    layer.weight.requires_grad = False

    def decaying(x):
        with ad.no_grad():
            layer.weight.mul_(0.5)
        return sum(layer(x).square().sum() for _ in range(2 * tuning.KEPT_USES))

    loss = ad.checkpoint(decaying, x.requires_grad_())
    layer.weight.mul_(3)
    loss.backward()
    assert is_current(layer, x)


@pytest.mark.parametrize("change", CHANGES)
def test_a_state_dict_keeps_its_values_through_every_change(case, change):
    layer, x = case
    state, before = layer.state_dict(), layer.weight.detach().clone()
    CHANGES[change](layer, x)
    assert ad.equal(state["weight"], before) and not ad.equal(layer.weight, before)
    with pytest.raises(RuntimeError, match="read-only"):
        state["weight"].zero_()


def test_a_state_dict_keeps_its_values_through_replays_and_outside_writes(case):
    layer, _ = case
    double = ad.compile(ad.no_grad()(lambda: layer.weight.mul_(2).sum()))
    for change in (double, double, lambda: through_dlpack(*case), lambda: through_dlpack(*case)):
        state, before = layer.state_dict(), layer.weight.detach().clone()
        change()
        assert ad.equal(state["weight"], before) and ad.equal(layer.weight, 2 * before)


def test_replacing_a_state_copies_no_weight(rng):
    layer, new = nn.Linear(300, 128), draw(rng, 128, 300)
    layer.weight = nn.Parameter(draw(rng, 128, 300))
    requests = pool.requests
    layer.load_state_dict({**layer.state_dict(), "weight": new})
    assert pool.requests == requests and ad.equal(layer.weight, new)


def test_a_weight_that_is_a_gradient_follows_its_accumulation(rng):
    source, x = draw(rng, 128, 300).requires_grad_(), draw(rng, 40, 300)
    source.grad = ad.tensor(np.ones((128, 300), np.float32))
    assert gains_a_copy(lambda x: F.linear(x, source.grad), x)
    source.square().sum().backward()
    assert ad.equal(F.linear(x, source.grad), F.linear(x, source.grad.clone()))


@pytest.mark.parametrize("way", ["from_numpy", "as_tensor", "from_dlpack", "numpy()", "asarray", "to dlpack"])
def test_memory_that_outside_code_can_reach_gets_no_copy(case, way):
    layer, x = case
    if way in ("from_numpy", "as_tensor", "from_dlpack"):
        array = layer.weight.detach().clone().numpy().copy()
        layer.weight = nn.Parameter(getattr(ad, way)(array))
    else:
        array = {"numpy()": ad.Tensor.numpy, "asarray": np.asarray, "to dlpack": np.from_dlpack}[way](layer.weight.data)
    if not array.flags.writeable:
        array.flags.writeable = True
    with ad.no_grad():
        assert not gains_a_copy(layer, x)
        array *= 2
        assert is_current(layer, x)


def test_only_the_thread_that_wrote_last_makes_a_copy(case):
    layer, x = case
    in_another_thread(layer, x)
    assert not gains_a_copy(layer, x)


def test_a_copy_goes_with_its_weight_or_at_the_next_write(case):
    (layer, x), before = case, kept_bytes()
    assert gains_a_copy(layer, x)
    layer.weight.data.mul_(2)
    assert kept_bytes() == before and gains_a_copy(layer, x)
    del layer.weight
    assert kept_bytes() == before


def test_copies_stay_within_their_limit(rng):
    weights, x = [draw(rng, 1024, 512) for _ in range(6)], draw(rng, 30, 512)
    assert [gains_a_copy(lambda x, w=w: F.linear(x, w), x) for w in weights] == [True] * 4 + [False] * 2


LAYERS = {
    "1x1": ((1, 500, 7, 7), (192, 500, 1, 1), {}),
    "1x1 on few positions": ((1, 500, 5, 6), (192, 500, 1, 1), {}),
    "1x1 strided": ((2, 1400, 13, 13), (192, 1400, 1, 1), {"stride": 2}),
    "3x3 strided": ((1, 300, 9, 9), (192, 300, 3, 3), {"stride": 2, "padding": 1}),
    "3x3 on three positions": ((1, 40, 1, 3), (192, 40, 3, 3), {"padding": 1}),
    "winograd": ((1, 150, 14, 14), (192, 150, 3, 3), {"padding": 1}),
    "winograd, dilated": ((1, 32, 30, 30), (192, 32, 3, 3), {"padding": 2, "dilation": 2}),
    "5x5": ((1, 32, 32, 32), (192, 32, 5, 5), {"padding": 2}),
    "1-d": ((3, 70, 50), (192, 70, 4), {}),
    "3-d": ((1, 20, 4, 6, 6), (192, 20, 3, 3, 3), {"padding": 1}),
    "linear": ((2, 101, 900), (576, 900), {}),
    "linear on few rows": ((25, 900), (192, 900), {}),
}


@pytest.mark.parametrize(("threads", "dtype"), [(1, ad.float32), (3, ad.float32), (2, ad.float64)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_copy_changes_no_bit(rng, name, threads, dtype):
    ad.set_num_threads(threads)
    *shapes, options = LAYERS[name]
    x, weight, bias = (ad.tensor(rng.standard_normal(shape), dtype) for shape in (*shapes, shapes[1][0]))
    # An outlier sends Winograd's method to its direct sums.
    x.view(-1)[7] = 1e9
    function = F.linear if weight.ndim == 2 else getattr(F, f"conv{weight.ndim - 2}d")
    first = function(x, weight, bias, **options).clone()
    assert gains_a_copy(lambda x: function(x, weight, bias, **options), x)
    assert ad.equal(function(x, weight, bias, **options), first)


def test_a_copy_changes_no_bit_where_threads_share_out_the_depth(rng):
    ad.set_num_threads(4)
    x, weight = draw(rng, 25, 4099), draw(rng, 256, 4099)
    first = F.linear(x, weight).clone()
    assert gains_a_copy(lambda x: F.linear(x, weight), x)
    assert ad.equal(F.linear(x, weight), first)
    np.testing.assert_allclose(first.numpy(), x.numpy() @ weight.numpy().T, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 40])
def test_autocast_keeps_a_rounded_copy(rng, rows):
    layer, x = nn.Linear(300, 128, bias=False), draw(rng, rows, 300)
    layer.weight = nn.Parameter(draw(rng, 128, 300))
    with ad.autocast("cpu"):
        assert gains_a_copy(layer, x) and is_current(layer, x)
        with ad.no_grad():
            layer.weight.mul_(3)
        assert is_current(layer, x)
    assert is_current(layer, x)
