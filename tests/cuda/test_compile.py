"""`compile` on the GPU: one graph for a whole step, with the guarantees that it has on the CPU."""

import threading

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.kernels.cuda import tuning
from autodiff.kernels.registry import load
from nn import functional as F


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.core, self.out = nn.Embedding(3, 4), nn.LSTM(4, 8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, tokens):
        return self.out(self.core(self.embed(tokens))[0][:, -1])


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 2, padding="same"), nn.ConvTranspose2d(4, 4, 2, 2))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))

    def forward(self, x):
        x = self.stem(x)
        return self.head(ad.cat([x, F.relu(self.down(x) + x)], 1))


def dense():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.3), nn.Linear(8, 3))


MODELS = {
    "dense": (dense, lambda: ad.randn(5, 6)),
    "convolutional": (Branching, lambda: ad.randn(5, 2, 4, 4)),
    "recurrent": (Recurrent, lambda: ad.randint(3, (5, 4))),
}


def trainer(build, compiled):
    ad.manual_seed(0)
    model = build().cuda()
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-3)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        return loss

    return model, optimizer, ad.compile(step, fullgraph=True) if compiled else step


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        assert a.device == b.device
        np.testing.assert_allclose(a.detach().cpu(), b.detach().cpu(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_step_is_one_graph_that_equals_eager_steps(name):
    (build, batch), found = MODELS[name], []
    for compiled in (False, True):
        model, _, step = trainer(build, compiled)
        kept = []
        for _ in range(5):
            kept += step(batch().cuda(), ad.randint(3, (5,)).cuda()), next(model.parameters()).grad
        found.append([*kept, *model.state_dict().values()])
    assert_close(*found)
    assert "graph 1" in step.explain() and "graph 2" not in step.explain()


@pytest.mark.parametrize("computed", [False, True])
def test_a_bad_label_raises_and_skips_the_update(computed):
    model, optimizer, step = trainer(dense, True)
    x, y = ad.randn(5, 6).cuda(), ad.randint(3, (5,)).cuda()
    step(x, y)
    before, rate = model.state_dict(), optimizer.param_groups[0]["lr"]
    with pytest.raises(IndexError, match="out of range"):
        step(x, y + 3 if computed else (y.cpu() + 3).cuda())
    assert all(ad.equal(before[key], value) for key, value in model.state_dict().items())
    assert optimizer.param_groups[0]["lr"] == rate and all(state["step"] == 1 for state in optimizer.state.values())
    assert step(x, y).isfinite()


def test_elementwise_chains_fuse():
    function = ad.compile(lambda x, y: ((x * y).tanh() + 1).relu() * x, fullgraph=True)
    x, y = ad.randn(40, 8).cuda(), ad.randn(8).cuda()
    assert_close([function(x, y)], [function.__wrapped__(x, y)])
    assert function.explain().count("loop") == 1


def test_the_device_is_guarded():
    function = ad.compile(lambda x: x * 2 + 1, fullgraph=True)
    for device in ("cuda", "cpu", "cuda"):
        result = function(ad.ones(3, device=device))
        assert result.device.type == device and result.tolist() == [3] * 3


def writes_its_argument(x):
    x[1:] *= 2
    return x.sum()


def writes_a_constant(x):
    total = ad.ones(4, 3, device="cuda")
    total[1:3] += x[:2]
    return total


FUNCTIONS = {
    "transfers": lambda x: (x.cpu() * 2 + 1).cuda().exp().cpu() + 1,
    "draws": lambda x: x + ad.randn_like(x) + (ad.rand(3) * 2).cuda(),
    "cupy in between": lambda x: (x + 1).sort().values.cumsum(0) * 2,
    "computed index": lambda x: x[x.argmax(0)].sum(),
    "constant result": lambda x: x.new_ones(2),
    "argument": writes_its_argument,
    "constant": writes_a_constant,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replays_on_inputs_at_other_addresses(name):
    found = []
    for function in (FUNCTIONS[name], ad.compile(FUNCTIONS[name], fullgraph=True)):
        ad.manual_seed(1)
        wholes = [ad.randn(7, 5).cuda() for _ in range(4)]
        found.append([function(whole[at : at + 4, 1:4]) for at, whole in enumerate(wholes)] + wholes)
    assert_close(*found)


def test_a_compiled_module_stays_differentiable():
    found = []
    for wrapped in (lambda model: model, lambda model: ad.compile(model, fullgraph=True)):
        ad.manual_seed(0)
        model = wrapped(Branching().cuda())
        inputs = [ad.randn(5, 2, 4, 4, device="cuda", requires_grad=True) for _ in range(3)]
        sum(model(x).square().sum() for x in inputs).backward()
        found.append([x.grad for x in (*inputs, *model.parameters())])
    assert_close(*found)


@pytest.mark.parametrize("moving", [False, True])
def test_a_bad_label_leaves_the_writes_that_came_before_it(moving):
    found = []
    for wrapped in (lambda function: function, lambda function: ad.compile(function, fullgraph=True)):
        ad.manual_seed(0)
        norm, totals = nn.BatchNorm1d(3).cuda(), [ad.zeros(2, device="cuda") for _ in range(3)]

        @wrapped
        def step(x, y, total, norm=norm):
            total[0] += 1
            loss = F.cross_entropy(norm(x), y)
            total[1] += 1
            return loss.detach()

        x = ad.randn(4, 3).cuda()
        for total in totals[:2]:
            step(x, ad.tensor([0, 1, 2, 0]).cuda(), total if moving else totals[2])
        with pytest.raises(IndexError, match="out of range"):
            step(x, ad.tensor([0, 1, 3, 0]).cuda(), totals[2])
        found.append([*totals, *norm.buffers()])
    assert_close(*found)


def test_a_graph_outlives_the_thread_that_recorded_it():
    function, x = ad.compile(lambda x: x @ x, fullgraph=True), ad.ones(64, 64, device="cuda")
    thread = threading.Thread(target=lambda: [function(x) for _ in range(2)])
    thread.start()
    thread.join()
    # This would take the place of a workspace that had been freed.
    bystander = ad.empty(tuning.BLAS_WORKSPACE_BYTES, dtype=ad.uint8, device="cuda")[:1024].zero_()
    assert function(x).eq(64).all() and not bystander.any()


@pytest.mark.parametrize("dtype", [ad.uint8, ad.float32, ad.complex128], ids=str)
def test_a_slice_is_copied_without_its_gaps(dtype):
    program, whole = load("cuda.program"), ad.arange(60).reshape(3, 4, 5).to("cuda", dtype)
    for pick in (lambda x: x[:, 1], lambda x: x[::-1, ::2, 1:].mT, lambda x: x[::2, :1].expand(2, 7, 5), lambda x: x):
        target, want = ad.zeros_like(whole), np.zeros(whole.shape, dtype)
        places = pick(ad.arange(60).reshape(3, 4, 5)).numpy()
        want.flat[places] = places
        program._copier([pick(whole)._array.layout])([pick(x)._array.address for x in (whole, target)])
        np.testing.assert_array_equal(target.cpu(), want)


def test_an_error_leaves_the_gradient_of_an_earlier_backward():
    w, good = ad.zeros(2, 2, device="cuda", requires_grad=True), ad.tensor([0, 1], device="cuda")

    @ad.compile(fullgraph=True)
    def step(scale, labels):
        w.grad = None
        (w * scale).sum().backward()
        F.cross_entropy(w, labels).backward()

    step(ad.ones((), device="cuda"), good)
    with pytest.raises(IndexError):
        step(ad.full((), 3.0, device="cuda"), good + 5)
    assert w.grad.tolist() == [[3, 3], [3, 3]]


def test_a_block_written_by_hand_becomes_one_op():
    conv, norm = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3).eval()
    norm.running_mean.normal_()

    @ad.no_grad()
    def block(x):
        y = conv(x)
        return (norm(conv(y)) + y).relu()

    x = ad.randn(2, 3, 5, 5)
    want = block(x)
    conv.cuda(), norm.cuda()
    compiled = ad.compile(block, fullgraph=True)
    assert_close([compiled(x.cuda())], [want.cuda()])
    assert "activation='relu'" in compiled.explain(ops=True)
