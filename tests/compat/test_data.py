"""The loader, collation and samplers of a program that says `import torch`."""

import collections
import inspect

import pytest

pytestmark = pytest.mark.aliased


def _stream(length_for):
    from torch.utils.data import IterableDataset, get_worker_info

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(length_for(get_worker_info)))

    return Stream()


def test_every_worker_reads_a_whole_stream():
    from torch.utils.data import DataLoader

    loader = DataLoader(_stream(lambda _: 3), batch_size=2, num_workers=2, persistent_workers=True)
    assert next(iter(loader)).tolist() == [0, 1]
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == [[0, 1], [0, 1], [2], [2]]
    uneven = DataLoader(_stream(lambda info: (3, 1, 5)[info().id]), batch_size=None, num_workers=3)
    assert list(uneven) == [0, 0, 0, 1, 1, 2, 2, 3, 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_items_and_errors(workers):
    from torch.utils.data import DataLoader, Dataset

    class Items(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return 1 // (index - 2)

        def get_batch(self, split):
            raise AssertionError("this is the program's own method")

    batches = iter(DataLoader(Items(), 2, num_workers=workers))
    assert (len(batches), next(batches).tolist()) == (3, [-1, -1])
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[0, 0]]


def test_a_loader_is_rebuilt_from_its_attributes():
    import torch
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    generator = torch.Generator()
    loader = DataLoader(range(7), 2, shuffle=True, generator=generator)
    assert loader.sampler.generator is generator and loader.prefetch_factor is None
    assert not hasattr(loader, "state_dict") and isinstance(iter(loader), _BaseDataLoaderIter)
    names = inspect.signature(loader.__init__).parameters.keys() - {"shuffle", "batch_size", "sampler"}
    again = DataLoader(**{name: getattr(loader, name) for name in names})
    assert (again.batch_size, type(again.sampler).__name__) == (None, "SequentialSampler")
    assert sorted(torch.cat(list(again)).tolist()) == list(range(7))
    with pytest.raises(ValueError, match="batch_sampler"):
        again.batch_sampler = [[1]]
    again._DataLoader__initialized = False
    again.batch_sampler = [[1]]
    assert [batch.tolist() for batch in again] == [[1]]


def test_items_draw_from_the_default_generator():
    import torch

    class Noise(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.rand(())

    batches = iter(torch.utils.data.DataLoader(Noise(), sampler=[0]))
    state = torch.get_rng_state()
    drawn = next(batches)
    torch.set_rng_state(state)
    assert drawn.item() == torch.rand(()).item()


def test_collation_keeps_classes():
    import torch
    from torch.utils.data._utils.collate import collate, default_collate, default_collate_fn_map

    item = collections.OrderedDict(boxes=torch.ones(1, 4), pair=("a", 0.5))
    batch = default_collate([item, item])
    assert type(batch) is collections.OrderedDict and batch["boxes"].shape == (2, 1, 4)
    assert batch["pair"][0] == ("a", "a") and batch["pair"][1].dtype == torch.float64
    table = default_collate_fn_map | {type(None): lambda items, collate_fn_map: len(items)}
    assert collate([{"a": None}] * 3, collate_fn_map=table) == {"a": 3}


def test_samplers_and_stacks():
    from torch.utils.data import DataLoader, StackDataset, SubsetRandomSampler
    from torch.utils.data.distributed import DistributedSampler

    assert [list(DistributedSampler(range(5), 3, rank, shuffle=False)) for rank in range(3)] == [[0, 3], [1, 4], [2, 0]]
    assert sorted(SubsetRandomSampler([(1, "a"), (0, "b")])) == [(0, "b"), (1, "a")]
    assert StackDataset("ab", [1, 2])[1] == ("b", 2)
    assert next(iter(DataLoader(StackDataset(text="ab"), 2))) == {"text": ["a", "b"]}
    with pytest.raises(ValueError):
        StackDataset("ab", [1])


class Collator:
    """It stacks into shared memory, as copies of PyTorch's own do. Having no length, it is false."""

    def __len__(self):
        return 0

    def __call__(self, batch):
        import torch

        first = batch[0]
        room = first.untyped_storage()._new_shared(len(batch) * first.nbytes, device=first.device)
        return ~torch.stack(batch, out=first.new(room).resize_(len(batch), *first.shape))


def test_masks_from_a_worker_with_a_collator_of_its_own():
    import torch

    masks = [torch.tensor([True, False]), torch.tensor([False, False])]
    (batch,) = torch.utils.data.DataLoader(masks, 2, num_workers=1, collate_fn=Collator())
    assert torch.zeros(2, 2).masked_fill(batch, 1).tolist() == [[0, 1], [1, 1]]
