"""A compiled training step follows the eager one."""

import copy

import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler.compiled import EagerWarning
from nn import functional as F
from tests.compiler.replays import assert_close, whole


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


@pytest.mark.parametrize(
    "order",
    [
        "bad zero backward",
        "zero bad backward",
        "zero backward bad backward",
        "backward bad backward zero",
        "zero backward zero bad",
        "zero backward halve bad backward",
        "zero backward view bad backward",
        "zero backward schedule",
    ],
)
def test_an_error_leaves_the_gradients_that_it_would_uncompiled(order):
    def history(wrap):
        ad.manual_seed(0)
        model, x, good = nn.Linear(3, 2).double(), ad.randn(4, 3, dtype=ad.float64), ad.tensor([0, 1, 1, 1])
        failing, found = [], []
        schedule = optim.lr_scheduler.LambdaLR(optim.SGD(model.parameters()), lambda _: [1.0][len(failing)])
        actions = {
            "zero": lambda labels: model.zero_grad(),
            "backward": lambda labels: F.cross_entropy(model(x), good).backward(),
            "bad": lambda labels: F.cross_entropy(model(x), labels).backward(),
            "halve": lambda labels: model.weight.grad.mul_(0.5),
            "view": lambda labels: setattr(model.bias, "grad", (model.weight.grad * 2)[:, 1]),
            "schedule": lambda labels: schedule.step(),
        }
        steps = [actions[name] for name in order.split()]

        @wrap
        def step(labels):
            for action in steps:
                action(labels)

        for _ in range(2):
            step(good)
        x.mul_(2)
        failing.append(True)
        with pytest.raises(IndexError):
            step(good + 5)
        found += [parameter.grad for parameter in model.parameters()]
        return found

    assert_close(history(whole), history(lambda function: function))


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
