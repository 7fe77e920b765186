"""Deferred ops fuse, and nothing but the speed shows it."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff import kernels
from autodiff.core import writes
from autodiff.kernels import tuning
from autodiff.ops.neural.epilogues import ACTIVATIONS
from autodiff.trees import leaves
from tests.engine.random_programs import SHAPE, Program

F = nn.functional
KERNELS = "conv", "fused_conv", "linear", "fused_linear", "norm", "norm_moments", "normalize"


@pytest.fixture(autouse=True)
def small_products(monkeypatch):
    monkeypatch.setattr(tuning, "FUSED_PRODUCT_ELEMENTS", 0)
    ad.cuda.synchronize()


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that have run."""
    names = []

    def counted(name, kernel):
        return lambda *arrays, **options: names.append(name) or kernel(*arrays, **options)

    for name in KERNELS:
        monkeypatch.setattr(kernels, name, counted(name, getattr(kernels, name)))
    return names


@contextlib.contextmanager
def at_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "MOST_FUSED_ELEMENTS", 0)
        yield


def assert_alike(found, wanted, tolerance):
    for got, want in zip(found, wanted, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * (1 + abs(want).max()))


@pytest.mark.parametrize("grad", [False, True])
def test_random_programs_give_what_ops_run_at_once_give(grad, calls, device):
    for seed in range(150):
        fused, apart = (Program(ad, seed, np.float64, device) for _ in range(2))
        found = fused.run(grad)
        with at_once():
            wanted = apart.run(grad)
        # A folded activation does not mind a write to its result.
        assert_alike(found[: len(wanted) if apart.has_failed else None], wanted, 1e-10)
    assert {"fused_conv", "fused_linear", "norm_moments"} <= set(calls)


@pytest.mark.parametrize("grad", [False, True])
def test_random_programs_agree_with_pytorch(torch, grad):
    # It raises for more writes than we do.
    for seed in range(40):
        programs = [Program(lib, seed, np.float64) for lib in (ad, torch)]
        if grad:  # it would see that training has changed the statistics that evaluation saved
            programs[1].F = WithCopiedStatistics(torch.nn.functional)
        assert_alike(*(program.run(grad, writes=False) for program in programs), 1e-9)


class WithCopiedStatistics:
    def __init__(self, functional):
        self.functional = functional

    def __getattr__(self, name):
        return getattr(self.functional, name)

    def batch_norm(self, x, mean, variance, *affine, training=False):
        statistics = (mean.data, variance.data) if training else (mean.clone(), variance.clone())
        return self.functional.batch_norm(x, *statistics, *affine, training=training)


HEADS = {
    "conv": lambda p, x: F.conv2d(x, p.filters, p.bias, padding=1),
    "conv, norm": lambda p, x: (y := F.conv2d(x, p.filters, padding=1), F.batch_norm(y, p.mean, p.variance, p.weight)),
    "linear": lambda p, x: F.linear(x, p.matrix, p.bias),
    "matmul": lambda p, x: x.view(-1, 16) @ p.matrix,
    "matmul, bias": lambda p, x: (y := x.view(-1, 16) @ p.matrix, y + p.bias),
    "linear, norm": lambda p, x: (y := F.linear(x.view(-1, 16), p.matrix), F.batch_norm(y, p.mean, p.variance)),
    "batch norm": lambda p, x: F.batch_norm(x, p.mean, p.variance, p.weight, p.bias, training=True),
    "group norm": lambda p, x: F.group_norm(x, 4, p.weight, p.bias),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * (name not in ("relu", "silu"))) for name in ACTIVATIONS]
)
def test_the_bits_do_not_depend_on_what_is_still_held(head, name):
    def run(holds, adds, grad):
        program = Program(ad, 0)
        with ad.set_grad_enabled(grad):
            held = [*(y if type(y := HEADS[head](program, program.images[0])) is tuple else [y])]
            held += [program.images[1].view(held[-1].shape) + held[-1]] if adds else []
            y = ACTIVATIONS[name](held[-1])
            held = held if holds else None
            total = (y * y).sum()
        if grad:
            total.backward()
        return [x.detach().numpy() for x in (y, total, *(x.grad for x in program.leaves)) if x is not None]

    for options in np.ndindex(2, 2):
        np.testing.assert_equal(run(True, *options), run(False, *options))


class NormAct(nn.BatchNorm2d):
    """As timm has it."""

    def forward(self, x):
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
        return F.relu(x, inplace=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList([NormAct(16), nn.BatchNorm2d(16), nn.BatchNorm2d(16)])

    def forward(self, x):
        y = self.norms[1](self.convs[1](self.norms[0](self.convs[0](x))))
        y += self.norms[2](self.convs[2](x))
        return F.relu(y, inplace=True)


def test_a_block_written_by_hand_takes_one_kernel_for_each_convolution(calls):
    with ad.no_grad():
        y = Block().eval()(ad.randn(SHAPE))
    assert type(y) is ad.Tensor and (y.shape, y.dtype, y.ndim, y.numel()) == (SHAPE, ad.float32, 4, 4096)
    y.numpy()
    assert calls == ["fused_conv"] * 3


def test_a_product_takes_in_a_bias_and_an_activation(calls):
    x, weight, bias = ad.randn(256, 8), ad.randn(8, 16, requires_grad=True), ad.randn(16)
    y = (x @ weight + bias).tanh()
    np.testing.assert_allclose(y.detach(), np.tanh(x.numpy() @ weight.numpy() + bias.numpy()), atol=1e-5)
    assert calls == ["fused_linear"]


def test_in_training_the_statistics_move_at_once_and_the_tape_is_as_written(calls):
    block = Block()
    y = block(ad.randn(SHAPE))
    assert block.norms[1].running_mean.abs().min() > 0 and calls.count("normalize") == 2
    assert [y.grad_fn.name(), y.grad_fn.parents[0].name()] == ["relu", "add"] and calls.count("normalize") == 3


@ad.no_grad()
def test_a_value_that_is_used_again_is_computed_once(calls):
    conv = nn.Conv2d(16, 16, 3, padding=1)
    y = conv(ad.randn(SHAPE))
    (conv(F.relu(y)) + y).numpy()
    assert calls == ["conv", "fused_conv"]


def test_the_gradient_of_a_held_value_can_be_asked_for_later():
    def gradient():
        program = Program(ad, 0)
        y = HEADS["batch norm"](program, program.images[0])
        return ad.autograd.grad(F.silu(y).square().sum(), y)[0].numpy()

    with at_once():
        wanted = gradient()
    np.testing.assert_equal(gradient(), wanted)


def test_a_folded_activation_gives_the_right_gradient_after_a_write_to_its_result():
    def gradient(target):
        program = Program(ad, 0)
        y = target(F.relu(HEADS["batch norm"](program, program.images[0])))
        y[0] = -1
        return ad.autograd.grad((y * program.images[1]).sum(), program.images[0])[0].numpy()

    np.testing.assert_equal(gradient(lambda y: y), gradient(ad.clone))


@pytest.mark.parametrize("head", ["batch norm", "group norm"])
def test_second_derivatives_pass_through_a_folded_activation(head):
    def gradients():
        program = Program(ad, 0, np.float64)
        y = F.silu(HEADS[head](program, program.images[0]))
        (first,) = ad.autograd.grad((y * program.images[1]).sum(), program.images[0], create_graph=True)
        return [x.numpy() for x in ad.autograd.grad(first.square().sum(), [*program.images, program.weight])]

    with at_once():
        wanted = gradients()
    assert_alike(gradients(), wanted, 1e-12)


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (2, 1, 1, 2)])
def test_pooling_goes_before_a_relu_whose_result_is_not_held(torch, calls, window, holds):
    def gradients(lib):
        program, F = Program(lib, 0, np.float64), lib.nn.functional
        held = [F.relu(F.conv2d(program.images[0], program.filters, -program.bias, padding=1))]
        y = F.max_pool2d(held[0], *window)
        held *= holds
        first = lib.autograd.grad(y.exp().sum(), [program.images[0], *held], create_graph=True)
        second = lib.autograd.grad(first[0].square().sum(), program.filters)
        return [x.detach().numpy() for x in (y, *first, *second)]

    found = gradients(ad)
    assert calls[0] == ("fused_conv" if holds else "conv")
    assert_alike(found, gradients(torch), 1e-10)


def test_a_result_written_under_no_grad_folds_nothing_into_the_history_that_it_keeps():
    def gradient():
        program = Program(ad, 0)
        y = program.images[0].exp()
        with ad.no_grad():
            ad.relu(HEADS["conv"](program, program.images[1]), out=y)
        y = F.max_pool2d(y, 2)
        return ad.autograd.grad(y.sum(), program.images[0])[0].numpy()

    with at_once():
        wanted = gradient()
    np.testing.assert_equal(gradient(), wanted)


def in_a_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def by_an_optimizer(w):

    w.requires_grad_().grad = ad.ones_like(w)
    optim.SGD([w], lr=1).step()


def by_a_replay(w):
    halve = ad.compile(lambda: w.mul_(0.5).sum())
    halve()


WRITES = {
    "in place": lambda w: w.mul_(0),
    "a view": lambda w: w[3].zero_(),
    "data": lambda w: w.data.fill_(2),
    "a thread": lambda w: in_a_thread(w.zero_),
    "an optimizer": by_an_optimizer,
    "a replay": by_a_replay,
    "an export": lambda w: np.from_dlpack(w).fill(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("which", range(3))
@ad.no_grad()
def test_a_later_write_to_an_input_does_not_show(write, which):
    x, weight, skip = inputs = [ad.randn(shape) for shape in ((256, 16), (16, 16), (256, 16))]
    wanted = np.maximum(x.numpy() @ weight.numpy().T + skip.numpy(), 0)
    y = F.relu(F.linear(x, weight) + skip)
    assert writes.readers
    WRITES[write](inputs[which])
    np.testing.assert_allclose(y.numpy(), wanted, atol=1e-5)


@ad.no_grad()
def test_a_write_to_a_value_between_two_ops_does_not_show():
    y = F.linear(ad.ones(256, 16), ad.ones(16, 16))
    z = F.relu(y)
    y[0] = -1
    assert z.min() == 16 and y.min() == -1


@pytest.mark.parametrize("which", range(3))
def test_nothing_waits_on_memory_that_numpy_can_write(which):
    arrays = [np.ones(shape, np.float32) for shape in ((256, 16), (16, 16), (256, 16))]
    x, weight, skip = (ad.from_numpy(a) if i == which else ad.tensor(a) for i, a in enumerate(arrays))
    y = F.linear(x, weight) + skip
    arrays[which].fill(0)
    assert (y == 17).all()


@ad.no_grad()
def test_every_way_to_read_gives_the_values():
    reads = np.asarray, ad.Tensor.tolist, copy.deepcopy, lambda y: pickle.loads(pickle.dumps(y)), nn.Parameter
    # No code is meant to read the array without asking, but what does must get the values too.
    unasked = lambda y: np.asarray(y._array), lambda y: y._array[...], lambda y: kernels.copy(y._array)
    for read in (*reads, *unasked, np.from_dlpack, ad.compile(ad.clone), ad.vmap(ad.clone), lambda y: y.data):
        np.testing.assert_equal(np.asarray(read(F.linear(ad.ones(256, 16), ad.ones(16, 16)))), np.full((256, 16), 16))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["product", "state dict"])
def test_every_method_does_what_it_does_on_computed_values(source, monkeypatch):
    monkeypatch.setattr(tuning, "FUSED_ELEMENTS", 1)
    monkeypatch.setattr(tuning, "COPY_LEAST_BYTES", 1)
    layer, x = nn.Linear(4, 4).requires_grad_(False), ad.randn(4, 4)

    def outcome(name, arguments, is_computed):
        y = layer(x) if source == "product" else layer.state_dict()["weight"]
        assert y._storage.deferred
        if is_computed:
            y.sum()
        ad.manual_seed(0)
        try:
            member = getattr(y, name)
            results = leaves(member(*arguments) if callable(member) else member)
        except Exception as error:
            return type(error), []
        return [type(z) for z in results], [
            np.asarray(z.detach().to_dense()) for z in (*results, y) if isinstance(z, ad.Tensor)
        ]

    for name in dir(ad.Tensor):
        if not name.startswith("_") and "empty" not in name:
            for arguments in ((), (1,)):
                (kinds, got), (wanted_kinds, wanted) = (outcome(name, arguments, flag) for flag in (False, True))
                assert kinds == wanted_kinds, name
                for ours, theirs in zip(got, wanted, strict=True):
                    np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=name, strict=True)


def test_work_that_fails_is_given_up_and_holds_up_nothing(monkeypatch):
    def refuse(*arrays):
        raise MemoryError

    weight = ad.ones(16, 16)
    with monkeypatch.context() as meanwhile, pytest.raises(MemoryError):
        meanwhile.setattr(kernels, "linear", refuse)
        (y := F.linear(ad.ones(256, 16), weight)).sum()
    assert (F.linear(ad.ones(256, 16), weight.fill_(2)) == 32).all()
    with pytest.raises(RuntimeError, match="has no values"):
        y.sum()


@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu", "sigmoid", "tanh"])
def test_a_hook_after_a_norm_sees_the_second_backward_pass(torch, activation):
    def gradient(lib):
        program, F = Program(lib, 0, np.float64), lib.nn.functional
        y = getattr(F, activation)(F.group_norm(program.images[0], 4, program.weight))
        y.register_hook(lambda g: 2 * g)
        (first,) = lib.autograd.grad((y * program.images[1]).sum(), program.weight, create_graph=True)
        return lib.autograd.grad(first.square().sum() + y.sum(), program.weight)[0].numpy()

    np.testing.assert_allclose(gradient(ad), gradient(torch), rtol=1e-9)


def test_a_bad_operand_raises_at_once_and_changes_nothing():
    y = F.linear(ad.ones(256, 16), ad.ones(16, 16))
    with pytest.raises(ValueError, match="do not broadcast"):
        y += ad.ones(255, 16)
    assert (y == 16).all()


@ad.no_grad()
def test_dropped_and_collected_results_do_not_pile_up(calls):
    weight, inputs, kept = ad.ones(16, 16), [], []
    for i in range(10):
        x = ad.ones(256, 16)
        inputs.append(weakref.ref(x._array))
        kept += [F.linear(x, weight)] * (i % 2)
    del x
    gc.collect()
    assert len(calls) >= 8 and sum(reference() is not None for reference in inputs) <= 2
    ad.cuda.synchronize()
    assert len(calls) == 10 and not writes.readers


def test_threads_that_read_one_value_share_its_memory():
    for _ in range(20):
        y, views, start = F.linear(ad.ones(256, 16), ad.ones(16, 16)), [], threading.Barrier(3)
        threads = [threading.Thread(target=lambda: (start.wait(), views.append(y[0]))) for _ in range(3)]  # noqa: B023
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [view.sum().item() for view in views] == [256] * 3
        assert all(np.shares_memory(view.numpy(), y.numpy()) for view in views)


def test_a_profile_times_the_fused_kernels_and_charges_their_first_modules():
    block, x = Block().eval(), ad.randn(SHAPE)
    with ad.no_grad(), ad.profile() as profile:
        block(x)
    assert [(row["op"], row["calls"]) for row in profile.table().rows] == [("conv", 3)]
    assert {row["module"] for row in profile.table("module").rows if row["calls"]} == {f"convs.{i}" for i in range(3)}


def test_other_handlers_see_each_op():
    with ad.detect_anomaly(), pytest.raises(FloatingPointError, match="linear"):
        F.relu(F.linear(ad.full((256, 16), 1e30), ad.full((16, 16), -1e30)))


def test_a_write_to_a_folded_relu_leaves_its_gradient_right(rng):
    """Its rule reads the normalisation's input, so unlike a ReLU by itself, it has no cause to raise."""
    values, weights = (ad.tensor(rng.standard_normal((8, 8, 16, 16), np.float32)) for _ in range(2))
    x, twin, norm = values.clone().requires_grad_(), values.clone().requires_grad_(), nn.BatchNorm2d(8)
    y = F.relu(norm(x))
    y.view(8, 8, 256)
    (y.mul_(-2) * weights).sum().backward()
    with at_once():
        (F.relu(norm(twin)) * -2 * weights).sum().backward()
    assert_alike([x.grad.numpy()], [twin.grad.numpy()], 1e-6)
