import collections
import contextlib
import io
import itertools
import multiprocessing

import numpy as np
import pytest

import autodiff as ad
from nn import data
from nn.data import DataLoader
from nn.distributed import ranks


class Noisy(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index + ad.rand(1 + index % 3).mean() / 2


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in ad.randperm(23).tolist())


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}])
def test_batches_equal_pytorchs(torch, rng, options):
    arrays = rng.normal(size=(3, 10)).T, np.arange(10), rng.normal(size=(10, 2, 2)).astype("f")
    ours = DataLoader(data.Subset(data.TensorDataset(*arrays), [9, -2, *range(7)]), **options)
    tensors = torch.utils.data.TensorDataset(*map(torch.tensor, arrays))
    theirs = torch.utils.data.DataLoader(torch.utils.data.Subset(tensors, [9, -2, *range(7)]), **options)
    assert len(ours) == len(theirs)
    for batch, expected in zip(ours, theirs, strict=True):
        for field, wanted in zip(batch, expected, strict=True):
            np.testing.assert_array_equal(field.numpy(), wanted.numpy(), strict=True)


def test_collate_follows_the_structure():
    point = collections.namedtuple("point", "x name")
    batch = data.default_collate([{"p": point(i / 2, "ab"[i]), "v": [np.ones(2, "f"), i, i > 0]} for i in range(2)])
    assert batch["p"].name == ["a", "b"]
    assert [t.dtype for t in (batch["p"].x, *batch["v"])] == [ad.float64, ad.float32, ad.int64, ad.bool]
    with pytest.raises(RuntimeError, match=r"item 1 has \(3,\)"):
        data.default_collate([ad.ones(2), ad.ones(3)])
    with pytest.raises(TypeError, match="NoneType"):
        data.default_collate([None])


def test_whole_batches_respect_subclasses_gradients_and_bounds():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    assert listed(DataLoader(data.Subset(Doubled(np.arange(3)), [2, 1]), 2)) == [[4, 2]]
    x = ad.ones(3, requires_grad=True)
    next(iter(DataLoader(data.TensorDataset(x), 2, num_workers=1)))[0].sum().backward()
    assert x.grad.tolist() == [1, 1, 0]
    with pytest.raises(IndexError, match="3"):
        list(DataLoader(data.TensorDataset(np.zeros((3, 2))), sampler=[3]))


@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()])
def test_draws_are_the_same_for_any_worker_count_and_new_each_epoch(dataset):
    runs = []
    for workers in (0, 1, 3):
        ad.manual_seed(0)
        loader = DataLoader(dataset, 4, shuffle=isinstance(dataset, Noisy), num_workers=workers)
        runs.append([[(batch.tolist(), ad.rand(()).item()) for batch in loader] for _ in range(2)])
    assert runs[0] == runs[1] == runs[2]
    values = np.array([value for epoch in runs[0] for batch, _ in epoch for value in batch])
    assert len(set(values % 1)) == 46
    assert sorted(values[:23].astype(int)) == list(range(23))


def test_seeding_inside_an_item_affects_that_item_alone():
    class Paired(Noisy):
        def __getitem__(self, index):
            ad.manual_seed(index)
            return ad.rand(())

    expected = [Paired()[index].item() for index in range(23)]
    ad.manual_seed(99)
    assert listed(DataLoader(Paired(), 23, num_workers=2)) == [expected]
    assert ad.initial_seed() == 99


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "caught"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_items_error_reaches_the_caller(workers, raised, caught):
    class Faulty(Noisy):
        def __getitem__(self, index):
            if index == 3:
                raise raised
            return index

    batches = iter(DataLoader(Faulty(), num_workers=workers))
    assert listed(itertools.islice(batches, 3)) == [[0], [1], [2]]
    with pytest.raises(caught):
        next(batches)
    assert not multiprocessing.active_children()
    assert listed(batches) == [[index] for index in range(4, 23)]


def test_samplers_are_lazy():
    assert listed(itertools.islice(DataLoader(range(9), 2, sampler=itertools.count(), num_workers=1), 1)) == [[0, 1]]
    assert next(iter(data.RandomSampler(range(10**15), replacement=True))) < 10**15


def own(seed):
    return ad.Generator().manual_seed(seed)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", [0, 2, 6, 8])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"dataset": Noisy(), "batch_size": 4, "shuffle": True},
        lambda: {"dataset": Noisy(), "batch_size": 4, "shuffle": True, "generator": own(1)},
        lambda: {"dataset": Noisy(), "batch_sampler": data.BucketBatchSampler(range(23), 4, False, 2, own(2))},
        lambda: {"dataset": NoisyStream(), "batch_size": 4},
    ],
)
def test_a_saved_position_resumes(options, stop, workers):
    def three_epochs(loader):
        return itertools.chain(loader, loader, loader)

    ad.manual_seed(0)
    loader, file = DataLoader(**options(), num_workers=workers), io.BytesIO()
    batches = three_epochs(loader)
    listed(itertools.islice(batches, stop))
    ad.save([loader.state_dict(), ad.get_rng_state()], file)
    expected = listed(itertools.islice(batches, 9))
    batches = None
    resumed, (position, random) = DataLoader(**options()), ad.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(position)
    ad.set_rng_state(random)
    assert listed(itertools.islice(three_epochs(resumed), 9)) == expected


@pytest.mark.parametrize("stop", [1, 7, 10])
def test_a_sampler_that_draws_as_it_goes_resumes_under_prefetch(stop):
    class Drawing(data.Sampler):
        def __init__(self):
            self.generator = ad.Generator().manual_seed(0)

        def __iter__(self):
            return (ad.randint(1000, (), generator=self.generator).item() for _ in range(10))

    loader, resumed = (DataLoader(range(1000), sampler=Drawing(), num_workers=workers) for workers in (2, 0))
    batches = iter(loader)
    listed(itertools.islice(batches, stop))
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) + listed(resumed) == listed(batches) + listed(loader)


def test_resuming_in_another_order_raises():
    first, second = (DataLoader(range(4), sampler=order) for order in ([0, 1, 2], [2, 1, 0]))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="another order"):
        list(second)


def test_getitems_is_called_once_a_batch_through_subsets():
    class Listing(Noisy):
        def __getitems__(self, indices):
            return [10 * index + len(indices) for index in indices]

    class Negated(data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index).floor()

    nested = data.Subset(data.Subset(Listing(), [5, 6, 7]), [2, 1, 0])
    assert listed(DataLoader(nested, 2)) == listed(DataLoader(nested, 2, num_workers=1)) == [[72, 62], [51]]
    assert listed(DataLoader(Negated(Listing(), [5, 6]), 2)) == [[-5, -6]]
    assert data.Subset("abc", [2, 0]).__getitems__([1, 0]) == ["a", "c"]


def test_overrides_are_honoured_as_in_pytorch(torch):
    def batches(module):
        class Reversed(module.DistributedSampler):
            def __iter__(self):
                return reversed(list(super().__iter__()))

        class Padded(module.SequentialSampler):
            def __len__(self):
                return 100

        class Backwards(module.DataLoader):
            @property
            def _index_sampler(self):
                return list(self.batch_sampler)[::-1]

        class Twice(module.DataLoader):
            def _get_iterator(self):
                return itertools.chain(super()._get_iterator(), super()._get_iterator())

        items = list(range(6))
        loaders = [
            module.DataLoader(items, 2, sampler=Reversed(items, 2, 1, shuffle=False)),
            module.DataLoader(items, 4, sampler=Padded(items)),
            Backwards(items, 4),
            Twice(items, 4),
        ]
        return [*map(listed, loaders), len(iter(module.DataLoader(items, 4)))]

    assert batches(data) == batches(torch.utils.data)


def test_a_batch_size_that_would_be_ignored_cannot_be_set():
    with pytest.raises(ValueError, match="batch_size"):
        DataLoader(range(4), 2).batch_size = 4


def looking_ahead(batches):
    latest = next(batches := iter(batches))
    for following in batches:
        yield latest
        latest = following
    yield latest


@pytest.mark.parametrize(
    ("loop", "is_refused"),
    [
        (lambda loader: loader(11), False),
        (lambda loader: looking_ahead(loader(12)), False),
        (lambda loader: looking_ahead(loader(11)), True),
        (lambda loader: zip(loader(11), loader(11), strict=True), False),
        (lambda loader: zip(loader(11), loader(12), strict=True), True),
        (lambda loader: (batch for number, batch in enumerate(loader(11)) if number != 1), False),
        (lambda loader: itertools.islice(loader(11, shard=True), 1, None), False),
    ],
)
def test_a_rank_may_not_fetch_past_a_batch_of_another_weight(monkeypatch, loop, is_refused):
    def loader(length, **options):
        return DataLoader(range(length), 2, sampler=data.DistributedSampler(range(length), 2, 0), **options)

    monkeypatch.setattr(ranks, "training", ranks.Training())
    with pytest.raises(RuntimeError, match="wrong weight") if is_refused else contextlib.nullcontext():
        for _ in loop(loader):
            ranks.training.passes += 1


def test_random_samplers():
    ad.manual_seed(0)
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 10000)))
    np.testing.assert_allclose(counts, [2500, 0, 7500], rtol=0.06)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


def test_buckets_hold_every_item_once_and_need_little_padding(rng):
    lengths = rng.integers(1, 100, 1003)
    batches = list(sampler := data.BucketBatchSampler(lengths, 10))
    assert len(batches) == len(sampler)
    assert sorted(itertools.chain(*batches)) == list(range(1003))
    assert sum(lengths[batch].max() * len(batch) for batch in batches) < 1.05 * lengths.sum()


def test_splitting_and_joining():
    parts = data.random_split(range(11), [0.5, 0.25, 0.25])
    assert list(map(len, parts)) == [6, 3, 2]
    joined = data.ConcatDataset(parts)
    assert sorted(joined) == list(range(11))
    assert joined[-1] == parts[2][1]


def test_text_windows():
    text = data.TextDataset("hello world", 4, stride=3)
    assert [(text.decode(x), text.decode(y)) for x, y in text] == [("hell", "ello"), ("lo w", "o wo"), ("worl", "orld")]
    assert text.decode(next(iter(DataLoader(text, 3)))[1][2]) == "orld"


@pytest.mark.parametrize(
    "call",
    [
        lambda: DataLoader(range(3), 0),
        lambda: DataLoader(range(3), shuffle=True, sampler=[0]),
        lambda: DataLoader(range(3), 2, batch_sampler=[[0]]),
        lambda: DataLoader(NoisyStream(), shuffle=True),
        lambda: DataLoader(range(3), num_workers=-1),
        lambda: data.TensorDataset(np.ones(2), np.ones(3)),
        lambda: data.random_split(range(5), [2, 2]),
        lambda: data.random_split(range(5), [1.5, -0.5]),
        lambda: data.WeightedRandomSampler([1, -1], 1),
        lambda: data.TextDataset("abc", 1, vocabulary="ab"),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises(ValueError, match=r"Data|random_split|Sampler"):
        call()


def test_pytorchs_import_path():
    from autodiff.utils.data import TensorDataset

    assert (ad.utils.data.DataLoader, TensorDataset) == (DataLoader, data.TensorDataset)
