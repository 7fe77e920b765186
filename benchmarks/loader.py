"""An epoch of a DataLoader over a data set of the user's, with and without workers, beside PyTorch's."""

import collections
import importlib

import harness
import numpy as np

# The shape of an item, how many there are, and the batch size.
ITEMS = {"rows": ((100,), 8192, 32), "32² images": ((3, 32, 32), 8192, 128), "224² images": ((3, 224, 224), 1024, 64)}
WORKERS = {
    "no workers": {},
    "2 workers": {"num_workers": 2, "multiprocessing_context": "fork"},
    "2 persistent workers": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
}


def epoch(side, shape, count, batch_size, streaming, options):
    """The items cost next to nothing, so the time is that of collating batches and handing them over."""
    data = importlib.import_module("torch.utils.data" if side.name == "torch" else "nn.data")
    item = side.floats(*shape)

    class Indexed(data.Dataset):
        def __len__(self):
            return count

        def __getitem__(self, index):
            return item, index

    class Stream(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return ((item, index) for index in (range(info.id, count, info.num_workers) if info else range(count)))

    loader = data.DataLoader(Stream() if streaming else Indexed(), batch_size, **options)
    # Each page of a batch is read, since PyTorch's shared memory is mapped only then.
    return lambda: collections.deque((np.sum(x.numpy().ravel()[::1024]) for x, _ in loader), 0)


JOBS = {
    f"{kind}{' in a stream' * streaming}, {workers}": lambda side, job=(*sizes, streaming, options): epoch(side, *job)
    for kind, sizes in ITEMS.items()
    for streaming in ((False, True) if kind == "rows" else (False,))
    for workers, options in WORKERS.items()
}

if __name__ == "__main__":
    harness.main("loader", seconds=0.5)
