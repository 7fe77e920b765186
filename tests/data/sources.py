"""Data sets made from functions, and their batches as lists."""

from nn import data


class Items(data.Dataset):
    """Item i is `item(i)`."""

    def __init__(self, item, length=8):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index)


class Stream(data.IterableDataset):
    """Each pass gives what `items()` does."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [item for batch in listed(batches) for item in batch]
