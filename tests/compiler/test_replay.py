"""A replay has the results and the effects of the eager function."""

import copy
import gc
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler.compiled import EagerWarning
from autodiff.transforms.trees import leaves
from nn import functional as F


def assert_close(got, want, tolerance=1e-9):
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.requires_grad == theirs.requires_grad
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance, strict=True)


class Tagger(nn.Module):
    def __init__(self):
        self.embed, self.lstm, self.cell, self.out = (
            nn.Embedding(5, 4),
            nn.LSTM(4, 6),
            nn.GRUCell(6, 6),
            nn.Linear(6, 3),
        )

    def forward(self, tokens):
        state = None
        for x in self.lstm(self.embed(tokens.T))[0]:
            state = self.cell(x, state)
        return self.out(state)


def cnn():
    features = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.3), nn.Linear(16, 3))


MODELS = {"cnn": (cnn, lambda: ad.randn(6, 2, 4, 4)), "rnn": (Tagger, lambda: ad.randint(5, (6, 3)))}
OPTIMIZERS = {
    "sgd": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5),
    "adam": lambda parameters: optim.AdamW(parameters, 0.01),
}


class Run:
    def __init__(self, model, optimizer, wrap):
        ad.manual_seed(0)
        build, self.draw = MODELS[model]
        self.model = build().double()
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.schedule = optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        self.step = wrap(self.train)

    def train(self, x, y):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return loss

    def steps(self, count):
        return [self.step(self.draw(), ad.randint(3, (6,))) for _ in range(count)]

    def state(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        return self.model.state_dict(), self.optimizer.state_dict()["state"], gradients, ad.get_rng_state()


def whole(function):
    return ad.compile(function, fullgraph=True)


@pytest.mark.parametrize("model, optimizer", [("cnn", "sgd"), ("cnn", "adam"), ("rnn", "adam")])
def test_training_follows_eager_through_changes(model, optimizer):
    def history(wrap):
        run = Run(model, optimizer, wrap)
        losses = run.steps(3)
        assert wrap is not whole or len(run.step._entries) == 1
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.model.eval()
        losses += run.steps(1)
        next(run.model.train().parameters()).requires_grad_(False)
        losses += run.steps(2)
        run.model.requires_grad_()
        run.optimizer.load_state_dict(saved)
        run.optimizer.param_groups[0]["weight_decay"] = 0.1
        return losses + run.steps(2), run.state()

    assert_close(history(whole), history(lambda function: function))


def test_a_fresh_recording_gives_the_same_bits():
    unbroken = Run("cnn", "adam", whole)
    want = unbroken.steps(4), unbroken.state()
    resumed = Run("cnn", "adam", whole)
    losses = resumed.steps(2)
    resumed.step = whole(resumed.train)
    assert_close((losses + resumed.steps(2), resumed.state()), want, 0)


def test_a_bad_label_skips_the_later_updates():
    def after_failure(wrap):
        run = Run("cnn", "adam", wrap)
        run.steps(2)
        with pytest.raises(IndexError, match="7"):
            run.step(run.draw(), ad.tensor([0, 1, 2, 7, 0, 1]))
        return run.state(), run.steps(1)

    assert_close(after_failure(whole), after_failure(lambda function: function))


def test_after_an_error_a_gradient_is_never_that_of_an_earlier_call():
    model, x, labels = nn.Linear(3, 2), ad.randn(4, 3), ad.tensor([0, 1, 1, 1])

    @whole
    def step(first, second):
        model.zero_grad()
        F.cross_entropy(model(x), first).backward()
        F.cross_entropy(model(x), second).backward()

    step(labels, 1 - labels)
    assert model.bias.grad is not None
    with pytest.raises(IndexError):
        step(labels, labels + 5)
    assert model.weight.grad is None and model.bias.grad is None


@pytest.mark.parametrize("shape", [(1, 3), (0, 3), (2, 0)])
@pytest.mark.parametrize("write", ["y[1:] = 1.5", "y[1:] += x[:1]", "y[1:].mul_(2)", "y[1:].zero_()", "kept[1:] = 2"])
def test_a_write_to_no_elements_is_replayed(shape, write):
    scope = {}
    exec(f"def f(x, kept):\n    y = x * 2\n    {write}\n    return y + kept", scope)
    compiled = whole(scope["f"])
    for _ in range(2):
        x, kept = ad.randn(shape, requires_grad=True), ad.randn(shape)
        want = (2 * x.detach() + kept).numpy()
        got = compiled(x, kept)
        got.sum().backward()
        np.testing.assert_allclose(got.detach().numpy(), want, rtol=1e-6)
        np.testing.assert_array_equal(x.grad.numpy(), np.full(shape, 2))


def test_flags_that_a_step_flips_are_flipped_again():
    def history(wrap):
        ad.manual_seed(0)
        model, found = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), nn.Dropout()).double(), []

        @wrap
        def step(x):
            model.train().requires_grad_()(x.requires_grad_()).sum().backward()
            model.requires_grad_(False)

        for n in range(4):
            step(x := ad.randn(2, 3, dtype=ad.float64))
            assert model[1].training and x.requires_grad and not model[0].bias.requires_grad
            found += x.grad, model[0].bias.grad.clone()
            model.train(n == 1)
        return found

    assert_close(history(whole), history(lambda function: function))


def test_rates_that_change_inside_a_step_are_not_frozen():
    w = ad.zeros(1, requires_grad=True)
    optimizer = optim.SGD([w], 1.0)
    schedule, group = optim.lr_scheduler.StepLR(optimizer, 3, 0.5), optimizer.param_groups[0]

    def briefly_faster():
        w.grad, group["lr"] = ad.ones(1), 4.0
        optimizer.step()
        group["lr"] = 1.0

    with pytest.raises(RuntimeError, match="optimizer's options"):
        whole(briefly_faster)()
    step = ad.compile(lambda: (schedule.step(), schedule.get_last_lr()[0])[1])
    with pytest.warns(EagerWarning, match="scheduler"):
        assert [step() for _ in range(4)] == [1, 1, 0.5, 0.5]


def test_gradients_accumulate_and_results_are_kept():
    w = ad.ones(3, requires_grad=True)

    @whole
    def accumulate(x):
        (y := w * x).sum().backward()
        return y.detach()

    results = [accumulate(ad.full((3,), float(n))) for n in (1, 2, 3, 4)]
    assert [y[0].item() for y in results] == [1, 2, 3, 4] and w.grad.tolist() == [10] * 3


def test_a_module_stays_differentiable_and_shares_its_state():
    def gradients(wrap):
        ad.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double()
        outer, x = nn.Sequential(wrap(model)), ad.randn(4, 3, dtype=ad.float64, requires_grad=True)
        for _ in range(2):
            outer(outer(x).T.T * 2).T.sin().sum().backward()
        return x.grad, [parameter.grad for parameter in outer.parameters()], outer.state_dict(), model.state_dict()

    assert_close(gradients(whole), gradients(lambda model: model))
    twin = copy.deepcopy(whole(nn.Linear(2, 2)))
    assert isinstance(twin, nn.Linear) and twin(ad.ones(2)).requires_grad and "linear" in twin.explain()


def test_an_unused_output_brings_no_gradient():
    x, y = (ad.zeros(2, requires_grad=True) for _ in range(2))
    whole(lambda x, y: (2 * x, (x + y).sqrt(), x + 1))(x, y)[0].sum().backward()
    assert x.grad.tolist() == [2, 2] and y.grad is None


def test_what_backward_cannot_do_raises():
    x, function = ad.ones(2, requires_grad=True), whole(lambda x: (x * x).sum())
    with pytest.raises(NotImplementedError, match="first derivatives"):
        ad.autograd.grad(function(x), x, create_graph=True)
    y = function(x)
    x.data.mul_(2)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()
    assert ad.hessian(function)(x.detach()).tolist() == [[2, 0], [0, 2]]


class Unfinished(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        raise ValueError("no gradient yet")


def scales_and_decays(x, scale):
    y = x * scale
    scale.copy_(scale / 2)
    return y


def overwrites_a_saved_result(x, scale):
    y = x.exp()
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (scales_and_decays, RuntimeError, "overwritten"),
        (overwrites_a_saved_result, RuntimeError, "overwritten"),
        (lambda x, scale: Unfinished.apply(x), ValueError, "no gradient yet"),
    ],
)
def test_a_gradient_that_would_raise_does_so_only_in_backward(function, error, message):
    def history(step):
        x, scale = ad.tensor([1.0, 2.0], dtype=ad.float64, requires_grad=True), ad.ones(2).double()
        results = [step(x, scale) for _ in range(3)]
        for y in results:
            with pytest.raises(error, match=message):
                y.sum().backward()
        return [y.detach() for y in results], scale

    with pytest.warns(EagerWarning, match=message):
        got = history(ad.compile(function))
    assert_close(got, history(function))


def test_a_replay_makes_older_saved_values_stale():
    w, halve = ad.ones(2, requires_grad=True), whole(lambda w: w.data.mul_(0.5).sum())
    halve(w)
    y = (w * w).sum()
    halve(w)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()


def test_arguments_that_alias_each_other():
    def function(x, y):
        x += 1
        return x * y

    compiled = ad.compile(function)
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2]
    x = ad.ones(2)
    assert compiled(x, x).tolist() == [4, 4]
    with pytest.warns(EagerWarning, match="share"):
        assert compiled(x, x[:]).tolist() == [9, 9]
    assert compiled(ad.ones(2), ad.ones(2)).tolist() == [2, 2] and "uncompiled" not in compiled.explain()


def test_an_argument_in_another_physical_order_may_be_viewed_flat():
    compiled = whole(lambda x: x.flatten(1).mul_(2).sum())
    for n in range(3):
        x, want = (ad.arange(n, n + 12.0).reshape(2, 2, 3).transpose(1, 2) * 1 for _ in range(2))
        assert_close((compiled(x), x), (want.mul_(2).sum(), want))
    assert len(compiled._entries) == 1 and "uncompiled" not in compiled.explain()


def test_collating_sees_each_calls_values():
    compiled = whole(nn.data.default_collate)
    assert [compiled([ad.full((1,), n), ad.full((1,), -n)]).tolist() for n in (1, 2)] == [[[1], [-1]], [[2], [-2]]]


def test_a_recording_keeps_no_tensor_alive(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    compiled, x, bystander = whole(lambda x: x * 2), ad.ones(5), ad.ones(5)
    compiled(x)
    arrays = [weakref.ref(x._data), weakref.ref(bystander._data)]
    del x, bystander
    assert [array() for array in arrays] == [None, None]


def test_explain_shows_fusion_and_no_dead_work():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()
    compiled = whole(ad.no_grad()(lambda x: (x.exp(), (model(x) + 1).relu())[1]))
    compiled(ad.ones(2, 2, 3, 3))
    steps = compiled.explain()
    assert "exp" not in steps and "python" not in steps and "normalized_conv + add + relu" in steps


class Softplus(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.sigmoid()
        return x.exp().log1p()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


@ad.primitive(x=lambda g, x: g * np.cos(x.numpy()))
def sine(x):
    return np.sin(x)


@pytest.mark.parametrize("op", [Softplus.apply, sine])
def test_users_ops_see_each_calls_values(op):
    gradient = ad.grad(lambda x: op(x * 2).sum())
    compiled = whole(gradient)
    for x in ad.randn(3, 4, dtype=ad.float64):
        assert_close(compiled(x), gradient(x))


def bumps(x):
    return (x.sin() * x.sum()).sum()


TRANSFORMED = {
    "value_and_grad": ad.value_and_grad(bumps),
    "hessian": ad.hessian(bumps),
    "jacfwd": ad.jacfwd(lambda x: x * bumps(x)),
    "vmap": ad.vmap(ad.grad(bumps)),
    "hvp": lambda x: ad.hvp(bumps, x, x * 2),
    "vjp": lambda x: ad.vjp(ad.exp, x)[1](x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms_see_each_calls_values(name):
    compiled = whole(TRANSFORMED[name])
    for x in ad.randn(2, 3, dtype=ad.float64):
        assert_close(compiled(x), TRANSFORMED[name](x))


def test_a_compiled_gradient_takes_and_gives_numpy_values():
    gradient = whole(ad.grad(lambda x: (x**3).sum()))
    assert [gradient(x) for x in (1.0, 2.0, 3.0)] == [3, 12, 27] and len(gradient._entries) == 1
    np.testing.assert_array_equal(gradient(np.arange(3.0)), np.array([0.0, 3, 12]), strict=True)


def test_updating_a_saved_value_in_place_works_as_it_does_eagerly():
    def function(x):
        y = x.exp()
        y += 1
        return y.sum()

    x = ad.zeros(2, requires_grad=True)
    whole(function)(x).backward()
    assert x.grad.tolist() == [1, 1]


def test_fit_replays_its_step():
    def trained(compile):
        ad.manual_seed(0)
        model, data = cnn().double(), nn.data.TensorDataset(ad.randn(15, 2, 4, 4), ad.randint(3, (15,)))
        loader, optimizer = nn.data.DataLoader(data, 6, shuffle=True), optim.AdamW(model.parameters())
        # A step that is not replayed warns, which fails a test.
        options = {"metrics": ["accuracy"], "clip_norm": 1.0, "progress": False, "compile": compile}
        nn.fit(model, loader, nn.CrossEntropyLoss(), optimizer, 2, **options)
        return model.state_dict()

    assert_close(trained(True), trained(False))


def test_results_that_alias_never_drift_apart_unseen():
    x = ad.ones(2, 2)
    with pytest.warns(EagerWarning, match="view of a tensor made outside"):
        ad.compile(lambda x: x[0])(x).zero_()
    assert x.tolist() == [[0, 0], [1, 1]]
    with pytest.raises(RuntimeError, match="read-only"):
        whole(lambda x: (y := x * 2, y[0]))(x)[1].add_(1)


def test_a_gradient_that_would_be_incomplete_cannot_be_asked_for():
    features, score = whole(lambda x: (y := x * 2, y.sum()))(ad.ones(2, requires_grad=True))
    for ask in (features.retain_grad, lambda: ad.autograd.grad(score + features.sum(), features)):
        with pytest.raises(RuntimeError, match="passes it by"):
            ask()
    score.retain_grad()
    (3 * score).backward()
    assert score.grad == 3


def _rearranged(x, y):
    """Copies that a replay may leave out, beside writes that must then stay apart."""
    a, b = x.detach().exp(), y.sin()
    both, again = ad.cat([a, b, a]), ad.stack([b, a[:8].repeat(2, 1)]).clone()
    a.mul_(2)
    first = both[16:32].clone()
    both.add_(1)
    left, right = (x * y).chunk(2, 1)
    (slope,) = ad.autograd.grad((left.tanh() * right.sigmoid()).sum() + (x[:10] * x[6:]).sum(), x)
    return both.detach(), again.detach(), first.detach(), a.detach(), slope


def test_pieces_made_in_place_keep_their_values():
    compiled = ad.compile(_rearranged, fullgraph=True)
    for _ in range(2):
        x, y = ad.randn(16, 32, requires_grad=True), ad.randn(16, 32)
        ad.testing.assert_close(compiled(x, y), _rearranged(x, y))


def test_no_python_runs_between_the_kernels_of_a_training_step():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 3))
    optimizer = optim.Adam(model.parameters())

    @ad.compile(fullgraph=True)
    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    step(ad.randint(9, (8,)), ad.randint(3, (8,)))
    kinds = [line.split()[0] for line in step.explain().splitlines()]
    assert kinds[:4] == ["first"] * 4 and set(kinds[4:]) == {"kernel", "loop"}


def test_a_loop_over_short_rows_has_scratch_space_of_its_own():
    def function(x, first, bias, second):
        return (x @ first + bias) @ second

    inputs = ad.randn(2048, 8), ad.randn(8, 3), ad.randn(3), ad.randn(3, 4)
    ad.testing.assert_close(whole(function)(*inputs), function(*inputs))


def _positions(wrap, reader):
    """A weight after each of three steps, in which Python code reads a tensor that the step has just written."""
    rate, weight = ad.ones(()), nn.Parameter(ad.zeros(1))
    optimizer = optim.SGD([weight], lr=rate if reader == "optimizer" else 1.0)
    scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda _: rate.item()) if reader == "scheduler" else None
    scaled = ad.primitive(x=lambda g: g)(lambda x: x * rate.item())

    def step(x):
        rate.add_(1)
        optimizer.zero_grad()
        (weight * (scaled(x) if reader == "op" else x)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        return weight.detach().clone()

    step = wrap(step)
    return [step(ad.ones(1)).item() for _ in range(3)]


@pytest.mark.parametrize("reader", ["optimizer", "scheduler", "op"])
def test_python_code_in_a_replay_sees_the_writes_before_it(reader):
    assert _positions(whole, reader) == _positions(lambda step: step, reader)


@pytest.mark.parametrize("how", ["tensor", "number", "alias"])
def test_a_function_that_reads_its_optimizers_count_runs_eagerly(how):
    weight = nn.Parameter(ad.zeros(1))
    optimizer, weight.grad = optim.Adam([weight]), ad.ones(1)
    optimizer.step()
    state = optimizer.state[weight]
    alias = state["step"].detach() if how == "alias" else None

    @ad.compile
    def step():
        before = None if alias is None else alias + 1
        held = state
        optimizer.step()
        return before if how == "alias" else held["step"] * 1 if how == "tensor" else ad.tensor(held["step"].item())

    with pytest.warns(EagerWarning):
        assert [step().item() for _ in range(3)] == [2, 3, 4]


@pytest.mark.parametrize("length", [1, 40])
def test_a_fused_cast_computes_in_its_new_dtype(length):
    def function(x, mask):
        ones, wide = mask.double(), x.double()
        return ones + ones, (x > 0).float() - (x < 0).float(), wide * wide

    x, mask = -ad.rand(length), ad.ones(length, dtype=ad.bool)
    assert [y.tolist() for y in whole(function)(x, mask)] == [y.tolist() for y in function(x, mask)]


def imported_twice():
    memory = np.zeros(4)
    return ad.from_dlpack(memory), ad.from_dlpack(memory)


def on_one_buffer():
    memory = bytearray(32)
    return ad.from_numpy(np.frombuffer(memory)), ad.from_numpy(np.frombuffer(memory))


def original_and_import():
    x = ad.zeros(4, dtype=ad.float64)
    return x, ad.from_dlpack(x.numpy())


def import_and_original():
    x = ad.zeros(4, dtype=ad.float64)
    return ad.from_numpy(np.from_dlpack(x)), x


@pytest.mark.parametrize("calls_apart", [0, 2])
@pytest.mark.parametrize("aliases", [imported_twice, on_one_buffer, original_and_import, import_and_original])
def test_a_write_shows_in_an_alias_that_came_through_another_library(aliases, calls_apart):
    add, (written, read) = ad.compile(lambda x, y: x.add_(1) + y), aliases()
    for n in range(1, calls_apart + 1):
        assert add(written, aliases()[1]).tolist() == [n] * 4
    with pytest.warns(EagerWarning, match="share"):
        assert add(written, read).tolist() == [2 * (calls_apart + 1)] * 4
    assert add(written, read).tolist() == [2 * (calls_apart + 2)] * 4
