"""`fit` on a checkpoint: for iterables of every kind, for other hyperparameters, and for runs that go wrong."""

import contextlib
import functools
import io
import itertools
import math
import random
import signal

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from nn import functional as F
from nn.data import DataLoader, TensorDataset
from optim import lr_scheduler

SIZE = 6
# The tests set it, as a script sets a generator that its classes name.
script_rng = None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def batch(number):
    return ad.full((2, 3), float(number) / SIZE), ad.full((2, 1), float(number))


class Ordered:
    """An iterable over the numbers that `order()` gives."""

    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return map(batch, self.order())


class ShuffledInPlace:
    def __init__(self):
        self.items = list(map(batch, range(SIZE)))

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class SeededByEpoch:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        self.left = list(np.random.default_rng(self.epoch).permutation(SIZE))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return batch(self.left.pop())


class Wrapper:
    def __init__(self):
        numbers = ad.arange(2.0 * SIZE)[:, None]
        self.loader = DataLoader(TensorDataset(numbers.expand(-1, 3) / SIZE, numbers), 2, shuffle=True)

    def __iter__(self):
        return ((x + np.random.rand(), y) for x, y in self.loader)


def with_own(generator, draw):
    return Ordered(lambda: (draw(generator) for _ in range(SIZE)))


def endless():
    numbers = (np.random.rand() + step for step in itertools.count())
    return Ordered(lambda: itertools.islice(numbers, SIZE))


class Streamed(nn.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class Prefetching(DataLoader):
    def __iter__(self):
        return (present for present, _ in itertools.pairwise(itertools.chain(super().__iter__(), [None])))


# These carry nothing but generators from one epoch to the next.
STATELESS = {
    "list": lambda: list(map(batch, range(SIZE))),
    "autodiff": lambda: Ordered(lambda: ad.randperm(SIZE).tolist()),
    "numpy": lambda: Ordered(lambda: np.random.permutation(SIZE)),
    "python": lambda: Ordered(lambda: random.sample(range(SIZE), SIZE)),
    "at each step": lambda: Ordered(lambda: (ad.rand(()) + np.random.randn() + random.gauss() for _ in range(SIZE))),
    "own Generator": lambda: with_own(np.random.default_rng(), lambda rng: rng.random()),
    "own RandomState": lambda: with_own(np.random.RandomState(), lambda rng: rng.randn()),
    "own Random": lambda: with_own(random.Random(), lambda rng: rng.random()),
    "own of autodiff": lambda: with_own(ad.Generator(), lambda rng: ad.rand((), generator=rng)),
    "the script's": lambda: Ordered(lambda: script_rng.permutation(SIZE)),
    "wrapper": Wrapper,
}
STATEFUL = {"in place": ShuffledInPlace, "by epoch": SeededByEpoch, "endless": endless}
# The state of a DataLoader does not cover what lies in these.
STATEFUL |= {
    f"streamed {kind}": lambda make=STATEFUL[kind]: DataLoader(Streamed(make()), None)
    for kind in ("by epoch", "endless")
}


class Run:
    """A model whose steps draw from every global generator. `seen` has the targets of the steps that ended."""

    def __init__(self, loader, seed=0):
        global script_rng
        for seed_with in ad.manual_seed, np.random.seed, random.seed:
            seed_with(seed)
        script_rng = np.random.default_rng(seed)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1))
        self.optimizer, self.loader, self.seen = optim.Adam(self.model.parameters(), 0.01), loader, []
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def fit(self, epochs=4, crash=None, interrupt=None, **options):
        calls = itertools.count(1)

        def loss(output, y):
            if (call := next(calls)) == crash:
                raise InterruptedError
            if call == interrupt:
                signal.raise_signal(signal.SIGINT)
            self.seen.append(y.tolist())
            return F.mse_loss(output, y) * (2 + np.random.randn() / 9 + random.random())

        options |= {"scheduler": self.scheduler, "schedule_every": "step", "progress": False}
        with pytest.raises((InterruptedError, KeyboardInterrupt)) if crash or interrupt else contextlib.nullcontext():
            return nn.fit(self.model, self.loader, loss, self.optimizer, epochs, **options), self.model[
                0
            ].weight.tolist()


@pytest.mark.parametrize("crash", [5, 2 * SIZE + 1, 2 * SIZE + 3], ids=["first epoch", "between epochs", "third epoch"])
@pytest.mark.parametrize("kind", [*STATELESS, *STATEFUL])
def test_any_iterable_resumes_exactly(path, capsys, kind, crash):
    """The generators of the two runs are seeded apart, so the unbroken one is the run that wrote the file."""
    make = (STATELESS | STATEFUL)[kind]
    stopped = path.with_name("stopped")

    class Copying(list):
        def append(self, item):
            if len(self) == crash - 1:
                stopped.write_bytes(path.read_bytes())
            super().append(item)

    unbroken = Run(make())
    unbroken.seen = Copying()
    expected = unbroken.fit(checkpoint=path, checkpoint_every=None if crash % SIZE == 1 else crash - 1)
    assert capsys.readouterr().err == ""
    resumed = Run(make(), seed=1)
    assert resumed.fit(checkpoint=stopped) == expected
    assert resumed.seen == unbroken.seen[crash - 1 :]
    # One whole epoch shows that a stateless iterable repeats itself.
    again = crash - 1 - (SIZE if kind in STATELESS and crash > SIZE else 0)
    message = capsys.readouterr().err
    assert f"resuming from {stopped}" in message and (kind == "list" or f"reading {again} batches again" in message)


@pytest.mark.parametrize("kind", ["at each step", *STATEFUL])
def test_a_checkpoint_changes_no_draw_and_a_run_resumes_again_and_again(path, kind):
    make = (STATELESS | STATEFUL)[kind]
    expected = Run(make()).fit()
    for seed, interrupt in enumerate([2, 4, 5, 8]):
        Run(make(), seed).fit(interrupt=interrupt, checkpoint=path)
    assert Run(make(), 9).fit(checkpoint=path) == expected


@pytest.mark.parametrize("kind", ["list", "at each step", *STATEFUL])
def test_the_same_objects_carry_on(path, kind):
    make = (STATELESS | STATEFUL)[kind]
    expected, run = Run(make()).fit(), Run(make())
    run.fit(1, checkpoint=path)
    run.fit(interrupt=SIZE + 2, checkpoint=path)
    if kind in STATELESS:
        run.fit(crash=3, checkpoint=path)  # which leaves them two steps past the file
    assert run.fit(checkpoint=path) == expected


@pytest.mark.parametrize("interrupt", [2, SIZE, SIZE + 2])
def test_a_loader_that_fetches_ahead_loses_no_batch(path, interrupt):
    def run(seed=0):
        return Run(Prefetching(Wrapper().loader.dataset, 2, shuffle=True), seed)

    run().fit(1, checkpoint=path)
    run(seed=2).fit(interrupt=interrupt, checkpoint=path)
    assert run(seed=1).fit(checkpoint=path) == run().fit()


def test_a_stream_that_only_opens_a_file_and_caches_is_not_read_again(path, capsys):
    class Cached(nn.data.IterableDataset):
        def __init__(self):
            self.file, self.cache, self.passes = None, {}, 0

        def __iter__(self):
            self.file, self.passes = self.file or io.StringIO(), self.passes + 1
            return (self.cache.setdefault(number, batch(number)) for number in np.random.permutation(SIZE))

    Run(DataLoader(Cached(), None)).fit(2, checkpoint=path)
    assert Run(DataLoader(Cached(), None), seed=1).fit(checkpoint=path) == Run(DataLoader(Cached(), None)).fit()
    assert "again" not in capsys.readouterr().err


def unrepeatable():
    return Ordered(lambda: np.random.default_rng().random(SIZE))


def unrepeatable_and_endless():
    numbers = iter(random.SystemRandom().random, None)
    return Ordered(lambda: itertools.islice(numbers, SIZE))


@pytest.mark.parametrize(("make", "crash"), [(unrepeatable, 3), (unrepeatable_and_endless, SIZE + 1)])
def test_an_iterable_that_cannot_find_its_place_raises(path, make, crash):
    Run(make()).fit(crash=crash, checkpoint=path, checkpoint_every=2)
    good = path.read_bytes()
    with pytest.raises(RuntimeError, match="does not repeat the batches of epoch 1"):
        Run(make()).fit(checkpoint=path)
    assert path.read_bytes() == good


def test_between_epochs_an_unseeded_iterable_has_no_place_to_find(path, capsys):
    first, _ = Run(unrepeatable()).fit(1, checkpoint=path)
    history, _ = (run := Run(unrepeatable())).fit(3, checkpoint=path)
    assert history["loss"][:1] == first["loss"] and len(run.seen) == 2 * SIZE
    assert "goes on with those that it gives now" in capsys.readouterr().err


def test_a_loader_whose_state_lacks_its_position_raises(path):
    class Forgetful(list):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    batches = Forgetful(STATELESS["list"]())
    Run(batches).fit(interrupt=2, checkpoint=path)
    with pytest.raises(RuntimeError, match="must hold its position"):
        Run(batches).fit(checkpoint=path)


def test_a_list_in_another_order_raises_in_mid_epoch(path):
    batches = STATELESS["list"]()
    Run(batches).fit(interrupt=2, checkpoint=path)
    with pytest.raises(RuntimeError, match="does not repeat"):
        Run(batches[::-1]).fit(checkpoint=path)


@pytest.mark.parametrize("is_shared", [False, True])
def test_ctrl_c_in_a_validation_that_draws(path, is_shared):
    def fit(**options):
        run = Run(Wrapper().loader)
        return run.fit(2, validation=run.loader if is_shared else STATELESS["numpy"](), **options)

    fit(interrupt=SIZE + 2, checkpoint=path)
    assert fit(checkpoint=path) == fit()


def test_a_loss_that_learns_and_draws_resumes(path):
    class Scaled(nn.Module):
        def __init__(self):
            self.scale, self.rng = nn.Parameter(ad.ones(())), np.random.default_rng(0)
            self.register_buffer("centre", ad.zeros(()))

        def forward(self, output, y):
            self.centre = self.centre + output.detach().mean() / 9
            return F.mse_loss(output * self.scale - self.centre, y) * self.rng.random()

    def fit(epochs, **options):
        run, loss = Run(STATELESS["list"]()), Scaled()
        optimizer = optim.SGD([*run.model.parameters(), loss.scale], 0.01)
        return nn.fit(run.model, run.loader, loss, optimizer, epochs, progress=False, **options)

    fit(1, checkpoint=path)
    assert fit(3, checkpoint=path) == fit(3)


def classify(path, epochs=2, batch_size=4, p=0.1, activation=nn.ReLU, frozen=False, lr=0.1, decay=0, **options):
    ad.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3).requires_grad_(not frozen), activation(), nn.Dropout(p), nn.Linear(3, 2))
    optimizer = optim.SGD(
        [{"params": model[0].parameters()}, {"params": model[3].parameters(), "weight_decay": decay}], lr
    )
    loader = DataLoader(TensorDataset(ad.randn(8, 2), ad.arange(8) % 2), batch_size)
    scheduler = options.pop("scheduler", lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1]))(optimizer)
    loss, loader = options.pop("loss", F.cross_entropy), options.pop("loader", lambda same: same)(loader)
    options = {"progress": False} | options
    return nn.fit(model, loader, loss, optimizer, epochs, scheduler=scheduler, checkpoint=path, **options)


def no_scheduler(optimizer):
    return None


@pytest.mark.parametrize(
    ("named", "first", "second"),
    [
        (r"optimizer\.lr 0\.1, not 0\.01", {}, {"lr": 0.01}),
        (r"optimizer\.lr", {"scheduler": no_scheduler}, {"scheduler": no_scheduler, "lr": 0.2}),
        (r"\[1\]\.weight_decay", {}, {"decay": 0.1}),
        ("milestones", {}, {"scheduler": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5])}),
        ("scheduler MultiStepLR, not None", {}, {"scheduler": no_scheduler}),
        ("scheduler None", {"scheduler": no_scheduler}, {}),
        ("schedule_every", {}, {"schedule_every": "step"}),
        ("batch_size", {}, {"batch_size": 2}),
        ("batch_size", {"loader": list}, {"loader": list, "batch_size": 2}),
        ("clip_norm", {}, {"clip_norm": 1}),
        ("patience", {"patience": 2}, {"patience": 3}),
        ("loss cross_entropy, not nll_loss", {}, {"loss": F.nll_loss}),
        ("label_smoothing", {}, {"loss": functools.partial(F.cross_entropy, label_smoothing=0.1)}),
        (r"loss\.weight", {"loss": nn.NLLLoss(ad.ones(2))}, {"loss": nn.NLLLoss(ad.tensor([1.0, 2.0]))}),
        (r"model\.2\.p", {}, {"p": 0.5}),
        ("ReLU, not Tanh", {}, {"activation": nn.Tanh}),
        ("frozen", {}, {"frozen": True}),
    ],
)
def test_other_hyperparameters_are_refused(path, named, first, second):
    classify(path, **first)
    good = path.read_bytes()
    with pytest.raises(ValueError, match=f"other hyperparameters: .*{named}"):
        classify(path, 3, **second)
    assert path.read_bytes() == good


def test_what_changes_no_number_may_change(path, capsys):
    classify(path, clip_norm=1)
    history = classify(path, 3, clip_norm=1.0, lr=np.float64(0.1), progress=True, checkpoint_every=1)
    assert history == classify(None, 3, clip_norm=1)
    assert "with 2 of 3 epochs done" in capsys.readouterr().err
    assert classify(path, 3, clip_norm=1) == history
    assert "delete it to train afresh" in capsys.readouterr().err


def test_loaded_objects_resume_but_not_with_a_rate_set_by_hand(path):
    Run(STATELESS["list"]()).fit(1, checkpoint=path)
    run = Run(STATELESS["list"]())
    nn.load(path, run.model, run.optimizer, run.scheduler)
    assert run.fit(checkpoint=path) == Run(STATELESS["list"]()).fit()
    run.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match=r"optimizer\.lr 0\.01, not 0\.5"):
        run.fit(5, checkpoint=path)


@pytest.mark.parametrize("saving", ["never", "each epoch", "each step"])
@pytest.mark.parametrize(
    ("ruined", "x", "scale"), [("weight", 1, math.nan), ("exp_avg_sq", 1, 1e30), ("running_var", 1e20, 1)]
)
def test_a_finite_loss_that_ruins_the_run_raises(path, saving, ruined, x, scale):
    model, good = nn.BatchNorm1d(1), (ad.tensor([[1.0], [-2.0]]), ad.ones(2, 1))
    model.register_buffer("mask", ad.tensor([-math.inf, math.inf]))
    options = {"progress": False, "checkpoint": None if saving == "never" else path}
    options |= {"checkpoint_every": 1} if saving == "each step" else {}
    optimizer = optim.Adam(model.parameters())
    nn.fit(model, [good], F.mse_loss, optimizer, **options)
    before = saving != "never" and path.read_bytes()
    model.weight.register_hook(lambda gradient: gradient * scale)
    with pytest.raises(FloatingPointError, match=f"{ruined} holds"), np.errstate(all="ignore"):
        nn.fit(model, [(good[0] * x, good[1])], F.mse_loss, optimizer, 1 if saving == "never" else 2, **options)
    assert before == (saving != "never" and path.read_bytes())


def test_a_frozen_backbone_stays_as_it_is_through_validation_and_resuming(path):
    backbone = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).requires_grad_(False).eval()
    model, batches = nn.Sequential(backbone, nn.BatchNorm1d(3), nn.Linear(3, 1)), STATELESS["list"]()
    before, modes, optimizer = backbone.state_dict(), set(), optim.AdamW(model.parameters())
    backbone[2].register_forward_pre_hook(lambda module, _: modes.add(module.training))
    for epochs in 2, 3:
        nn.fit(model, batches, F.mse_loss, optimizer, epochs, validation=batches, checkpoint=path, progress=False)
    ad.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert modes == {False} and model[1].num_batches_tracked.item() == 3 * SIZE
