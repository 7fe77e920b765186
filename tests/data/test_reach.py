"""Data sets whose generators and state lie outside their attributes: in a script's variables, a closure or a class."""

import copy
import functools
import itertools
import logging
import os
import random
import sys
import types

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from nn import data
from nn.data import DataLoader, transforms
from tests.data.sources import Items, Stream, flat

forks = pytest.mark.skipif(sys.platform != "linux", reason="the workers are to inherit this module's variables")
log = logging.getLogger(__name__)
# The variables of a script, and a module that it imports.
rng, first, order = np.random.default_rng(), 0, []
helpers = types.ModuleType("helpers")
exec("first = 0\ndef start(): return first\ndef draw(): return rng.random()", vars(helpers))


def set_global(id):
    global first
    first = id


class Settings:
    first = 0


@forks
@pytest.mark.parametrize(
    ("divide", "start"),
    [
        (set_global, lambda: first),
        (lambda id: os.environ.update(FIRST_ITEM=str(id)), lambda: int(os.getenv("FIRST_ITEM"))),
        (lambda id: setattr(Settings, "first", id), lambda: Settings.first),
        (lambda id: setattr(helpers, "first", id), lambda: helpers.first),
        (lambda id: setattr(helpers, "first", id), helpers.start),
    ],
    ids=["global", "environment", "class", "module", "imported function"],
)
def test_worker_init_fn_divides_a_stream_through_any_variable(divide, start):
    stream = Stream(lambda: range(start(), 6, 2))
    assert flat(DataLoader(stream, num_workers=2, worker_init_fn=divide)) == list(range(6))


@forks
def test_worker_init_fn_that_only_seeds_divides_nothing():
    def seed_everything(id):
        global rng
        os.environ["PYTHONHASHSEED"], rng = str(id), np.random.default_rng(id)
        set_global(id)
        log.info("worker %d", id)

    stream = Stream(lambda: log.debug(os.environ.get("HOME")) or rng.permutation(6))
    assert sorted(flat(DataLoader(stream, num_workers=2, worker_init_fn=seed_everything))) == list(range(6))


@forks
@pytest.mark.parametrize("at_first", [None, random.Random(0)])
def test_worker_init_fn_that_gives_the_stream_a_generator_divides_nothing(at_first):
    def seed(id):
        data.get_worker_info().dataset.own = random.Random(id)

    stream = Stream(lambda: stream.own.sample(range(6), 6))
    stream.own = at_first
    assert sorted(flat(DataLoader(stream, num_workers=2, worker_init_fn=seed))) == list(range(6))


def seeded(seed):
    global rng
    ad.manual_seed(seed)
    rng, helpers.rng = np.random.default_rng(seed), random.Random(seed)
    return np.random.RandomState(seed)


def buried(dataset):
    return functools.reduce(lambda inner, _: data.ConcatDataset([data.Subset(inner, range(8))]), range(5), dataset)


DRAWING = {
    "global": lambda own: DataLoader(Items(lambda _: rng.random()), 2),
    "closure": lambda own: DataLoader(buried(Items(lambda _: own.rand())), 2),
    "module": lambda own: DataLoader(Items(transforms.Compose([lambda _: helpers.draw()])), 2),
    "collate_fn": lambda own: DataLoader(range(8), 2, collate_fn=lambda items: own.rand(len(items))),
}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=forks)])
@pytest.mark.parametrize("kind", DRAWING)
def test_a_generator_within_reach_repeats_no_draw_and_resumes(kind, workers):
    def make(seed):
        loader = DRAWING[kind](seeded(seed))
        loader.num_workers = workers
        return loader

    loader = make(0)
    drawn = flat(loader) + flat(itertools.islice(batches := iter(loader), 1))
    state, rest = loader.state_dict(), flat(batches)
    assert len(set(drawn + rest)) == 16
    (resumed := make(1)).load_state_dict(state)
    assert flat(resumed) == rest


@forks
def test_a_worker_does_not_rewind_a_generator_that_the_loop_draws_from():
    seeded(0)
    assert len({rng.random() for _ in DataLoader(Stream(lambda: rng.permutation(6)), num_workers=1)}) == 6


class Counting(data.IterableDataset):
    passes = 0

    def __init__(self):
        self.state, self.offset, self.key, self.is_open = {"epoch": 0}, np.int64(0), 2**100, False

    def __iter__(self):
        if not self.is_open:
            self.numbers, self.is_open = range(6), True
        self.passes += 1
        self.state["epoch"] += 1
        self.offset += 10
        return iter(np.random.default_rng(self.state["epoch"]).permutation(self.numbers) * self.passes + self.offset)


def shuffling(items):
    return Stream(lambda: np.random.shuffle(items) or items)


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.parametrize(
    "make",
    [Counting, lambda: shuffling(np.arange(6)), lambda: Stream(lambda: random.shuffle(order) or order)],
    ids=["dict", "closure", "global"],
)
def test_what_a_stream_carries_from_epoch_to_epoch_resumes(make, done, tmp_path):
    order[:] = range(6)
    loader = DataLoader(make())
    flat(loader)
    flat(itertools.islice(batches := iter(loader), done))
    nn.save(tmp_path / "run", nn.Identity(), loader=loader)
    expected = flat(batches) + flat(loader)
    order[:] = range(6)
    nn.load(tmp_path / "run", nn.Identity(), loader=(resumed := DataLoader(make())))
    assert flat(resumed) + flat(resumed) == expected


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=forks)])
def test_a_stream_or_a_sampler_that_is_its_own_iterator_starts_once(workers):
    class Numbers(data.IterableDataset):
        def __iter__(self):
            self.left = [2, 1, 0]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    for options in {"dataset": Numbers()}, {"dataset": range(3), "sampler": Numbers()}:
        assert flat(itertools.islice(DataLoader(batch_size=2, num_workers=workers, **options), 5)) == [0, 1, 2]


@pytest.mark.parametrize("kind", [list, np.array, ad.tensor])
def test_loading_keeps_what_a_sampler_shares_with_others(kind):
    class Hardest(data.Sampler):
        def __init__(self, losses, items):
            self.losses, self.chosen = losses, items

        def __iter__(self):
            self.chosen = kind(np.argsort(self.losses).tolist())
            return iter(self.chosen)

    def make():
        losses, items = kind([0, 1, 2]), kind([0, 1, 2])
        return DataLoader(range(3), sampler=Hardest(losses, items)), losses, items

    loader, losses, _ = make()
    flat(loader)
    losses[0] = 9
    assert flat(loader) == [1, 2, 0]
    resumed, losses, items = make()
    resumed.load_state_dict(loader.state_dict())
    losses[1] = 5
    assert flat(resumed) == [2, 1, 0] and list(items) == [0, 1, 2]


@pytest.mark.parametrize("wrap", [lambda stream: stream, lambda stream: DataLoader(stream, None)])
def test_batches_that_the_model_helps_to_make_resume_between_epochs(wrap, tmp_path):
    def fit(epochs, **options):
        seeded(0)
        stream = Stream(lambda: [(stream.model(ad.randn(2, 1)).detach(), ad.ones(2, 1))])
        stream.model = model = nn.Sequential(nn.Linear(1, 1))
        return nn.fit(model, wrap(stream), nn.MSELoss(), optim.SGD(model.parameters(), 0.1), epochs, **options)

    fit(2, checkpoint=tmp_path / "run")
    assert fit(4, checkpoint=tmp_path / "run") == fit(4)


def test_a_copy_of_a_loader_follows_its_own_stream():
    flat(loader := DataLoader(Counting()))
    flat(twin := copy.deepcopy(loader))
    loader.load_state_dict(twin.state_dict())
    assert flat(loader) == flat(twin)


def test_fit_finds_a_generator_deep_in_the_model(tmp_path):
    class Noise(nn.Module):
        def forward(self, x):
            return x + self.rng.random()

    def fit(epochs, **options):
        noise = Noise()
        noise.rng = seeded(0)
        deep = functools.reduce(lambda inner, _: nn.Sequential(nn.Identity(), inner), range(12), noise)
        model, batches = nn.Sequential(deep, nn.Linear(1, 1)), [(ad.ones(2, 1), ad.ones(2, 1))]
        return nn.fit(model, batches, nn.MSELoss(), optim.SGD(model.parameters()), epochs, progress=False, **options)

    fit(1, checkpoint=tmp_path / "run")
    assert fit(2, checkpoint=tmp_path / "run") == fit(2)
