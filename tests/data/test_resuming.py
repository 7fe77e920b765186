"""A loader that is saved and loaded gives the batches of one that was not."""

import io
import itertools
import random
import zlib

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import data
from nn.data import DataLoader


def noise(holder):
    holder.rng = getattr(holder, "rng", None) or np.random.default_rng(np.random.randint(1000))
    return np.random.randn() + random.random() + ad.rand(()).item() + holder.rng.random()


class Noisy(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return 100 * index + noise(self)


class Shuffling:
    """It counts its epochs, shuffles a list in place, and draws as it goes."""

    def __init__(self):
        self.names, self.epoch, self.own = list("0123456789"), 0, random.Random(0)

    def __iter__(self):
        self.epoch += 1
        self.own.shuffle(self.names)
        left = [(int(name) + self.epoch) % 10 for name in self.names]
        while left:
            random.shuffle(left)
            yield left.pop(np.random.randint(len(left)))


class Order(Shuffling, data.Sampler):
    pass


class Stream(Shuffling, data.IterableDataset):
    pass


class Divided(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return (index + noise(self) for index in range(3 + 4 * info.id if info else 10))


LOADERS = {
    "items": lambda **options: DataLoader(Noisy(), 2, shuffle=True, **options),
    "sampler": lambda **options: DataLoader(Noisy(), 2, sampler=Order(), **options),
    "stream": lambda **options: DataLoader(Stream(), 2, **options),
    "divided": lambda **options: DataLoader(Divided(), 2, **options),
}


def seed_all(seed):
    for function in (ad.manual_seed, np.random.seed, random.seed):
        function(seed)


def seed_worker(id):
    np.random.seed(id)


def steps(loader, epochs):
    """A training loop that draws too. None marks the end of an epoch."""
    for _ in range(epochs):
        for batch in loader:
            yield batch.tolist(), np.random.randn(), random.random()
        yield None


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "worker_init_fn": seed_worker}],
    ids=["here", "workers", "persistent"],
)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_resumes_exactly(kind, options, tmp_path):
    seed_all(0)
    loader, model, whole = LOADERS[kind](**options), nn.Identity(), []
    for step in steps(loader, 2):
        whole.append(step)
        nn.save(tmp_path / str(len(whole)), model, loader=loader)
    end = whole.index(None) + 1
    assert whole[:end] != whole[end:]
    for done in (end + 3, end) if options else range(1, len(whole)):
        seed_all(1)
        loader = LOADERS[kind](**options)
        nn.load(tmp_path / str(done), model, loader=loader)
        assert list(steps(loader, 1 + (done < end))) == whole[done:]


def reloaded(state):
    ad.save(state, file := io.BytesIO())
    return ad.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 0)])
@pytest.mark.parametrize("kind", LOADERS)
def test_the_state_alone_finishes_an_epoch_whatever_the_number_of_workers(kind, before, after):
    seed_all(0)
    loader = LOADERS[kind](num_workers=before)
    batches = iter(loader)
    next(batches)
    state, rest = reloaded(loader.state_dict()), [batch.tolist() for batch in batches]
    for _ in range(2):  # a resumed loader is saved again
        seed_all(1)
        loader = LOADERS[kind](num_workers=after)
        loader.load_state_dict(state)
        batches = iter(loader)
        assert next(batches).tolist() == rest.pop(0)
        state = reloaded(loader.state_dict())
    assert [batch.tolist() for batch in batches] == rest


def test_without_workers_the_draws_are_those_of_the_global_generators():
    seed_all(0)
    stream = Stream()
    expected = [*stream, *stream, np.random.rand()]
    seed_all(0)
    loader = DataLoader(Stream(), None)
    assert [*loader, *loader, np.random.rand()] == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_repeat_itself_raises(workers):
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random(5))

    loader = DataLoader(Unseeded(), num_workers=workers)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="the stream now gives another order"):
        list(loader)


# What version 0.1 saved after two batches (the position and the generators), and the batches that it then gave.
OLD = {
    False: (
        {
            "seed": 53250005300491814,
            "generators": [[5, 0]],
            "batches": 2,
            "requests": 4,
            "latest": None,
            "checksum": 1975694543,
        },
        [[5, 1]],
        [[0, 4], [1, 5], [7, 2]],
    ),
    True: (
        {
            "seed": 53250005300491814,
            "generators": [],
            "batches": 2,
            "requests": 0,
            "latest": None,
            "checksum": 3751981041,
        },
        [],
        [[1, 5], [2, 3], [8, 9]],
    ),
}


class Permuted(data.IterableDataset):
    def __iter__(self):
        return iter(ad.randperm(10).tolist())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_state_of_version_0_1_resumes(streaming, workers):
    position, generators, expected = OLD[streaming]
    sampler = None if streaming else data.RandomSampler(range(10), generator=ad.Generator())
    loader = DataLoader(Permuted() if streaming else range(10), 2, sampler=sampler, num_workers=workers)
    layout = {"items": None if streaming else 10, "batch_size": 2, "drop_last": False, "generators": len(generators)}
    position = position | {"generators": [ad.tensor(state) for state in position["generators"]]}
    state = {"position": position, "generators": [ad.tensor(state) for state in generators]}
    loader.load_state_dict(state | {"layout": layout | {"sampler": type(sampler).__name__}})
    assert [batch.tolist() for batch in itertools.islice(loader, 9)] == expected


def test_a_state_of_version_0_1_resumes_twice_after_set_epoch():
    def loader_from(state):
        loader = DataLoader(range(10), 2, sampler=data.DistributedSampler(range(10)))
        if state:
            loader.load_state_dict(state | {"layout": loader.state_dict()["layout"]})
        loader.sampler.set_epoch(1)
        return loader

    first, second, *rest = (batch.tolist() for batch in loader_from(None))
    position = {"seed": 0, "generators": [], "batches": 1, "requests": 1, "checksum": zlib.crc32(repr(first).encode())}
    loader = loader_from({"position": position, "generators": []})
    assert next(iter(loader)).tolist() == second
    assert [batch.tolist() for batch in loader_from(loader.state_dict())] == rest
