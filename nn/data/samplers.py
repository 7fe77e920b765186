"""Orders in which to visit a data set. Each is an iterable that draws when it is first advanced."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from autodiff.conventions import pytorch
from autodiff.core import Operand
from autodiff.counts import require_count
from autodiff.random import Generator, current_generator

__all__ = [
    "BatchSampler", "BucketBatchSampler", "RandomSampler", "Sampler", "SequentialSampler", "SubsetRandomSampler",
    "WeightedRandomSampler",
]  # fmt: skip
Index = TypeVar("Index", covariant=True)
# Indices become Python numbers this many at a time, so that a long epoch starts at once.
_CHUNK = 4096


def in_groups(items: Iterable, size: int, drop_last: bool) -> Iterator[list]:
    """Lists of `size` items; the last may be shorter unless it is dropped."""
    items = itertools.chain(items)  # `islice` calls `iter`, at which an object that is its own iterator starts again
    while len(group := list(itertools.islice(items, size))) >= (size if drop_last else 1):
        yield group


def begun(items: Iterable) -> Iterator:
    """The same items, of which the first has been made already."""
    rest = itertools.chain(items)
    return itertools.chain(list(itertools.islice(rest, 1)), rest)


def count_groups(length: int, size: int, drop_last: bool) -> int:
    """How many lists `in_groups` makes of `length` items."""
    return length // size if drop_last else -(-length // size)


def _stream(generator: Generator | None) -> np.random.Generator:
    return (generator or current_generator()).next_stream()


def _chunk_sizes(total: int, size: int = _CHUNK) -> Iterator[int]:
    return (min(size, total - start) for start in range(0, total, size))


def _numbers(array: np.ndarray) -> Iterator[int]:
    return itertools.chain.from_iterable(array[i : i + _CHUNK].tolist() for i in range(0, len(array), _CHUNK))


class Sampler(Generic[Index]):
    """An iterable of indices: define `__iter__`, and `__len__` where it is known."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


class SequentialSampler(Sampler[int]):
    """0, 1, 2 and so on."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.data_source)))


class RandomSampler(Sampler[int]):
    """`num_samples` random indices, by default as many as there are items. Without replacement: whole permutations."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else require_count("RandomSampler", "num_samples", num_samples)
        require_count("RandomSampler", "the length of the data set", len(data_source))

    @property
    def num_samples(self) -> int:
        """The length of an epoch."""
        return self._num_samples or len(self.data_source)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        rng, size = _stream(self.generator), len(self.data_source)
        if pytorch.mersenne_twister and self.generator is None:
            rng = _stream(Generator().manual_seed(int(rng.integers(2**63))))
        for count in _chunk_sizes(self.num_samples, _CHUNK if self.replacement else size):
            yield from _numbers(rng.integers(size, size=count) if self.replacement else rng.choice(size, count, False))
        if pytorch.mersenne_twister and self.generator and not self.replacement and not self.num_samples % size:
            rng.permutation(size)  # PyTorch draws one more, and takes none of it


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        indices = self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices
        yield from map(indices.__getitem__, _numbers(_stream(self.generator).permutation(len(indices))))


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, drawn in proportion to `weights` of shape (N,)."""

    def __init__(
        self, weights: Operand, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        self.weights, self.replacement, self.generator = np.array(weights, np.float64), replacement, generator
        self.num_samples = require_count("WeightedRandomSampler", "num_samples", num_samples)
        needed = 1 if replacement else num_samples
        usable = self.weights.ndim == 1 and np.isfinite(self.weights).all() and (self.weights >= 0).all()
        if not usable or np.count_nonzero(self.weights) < needed:
            raise ValueError(
                f"WeightedRandomSampler: needs a row of finite weights, none negative and at least {needed} above 0, "
                f"got {self.weights}"
            )

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        rng, weights = _stream(self.generator), np.asarray(self.weights)
        size, chances = len(weights), weights / weights.sum()
        for count in _chunk_sizes(self.num_samples, max(size, _CHUNK)):
            yield from _numbers(rng.choice(size, count, self.replacement, chances))


class BatchSampler(Sampler[list[int]]):
    """The indices of another sampler, in lists of `batch_size`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = require_count(type(self).__name__, "batch_size", batch_size)

    def __len__(self) -> int:
        return count_groups(len(self.sampler), self.batch_size, self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return in_groups(self.sampler, self.batch_size, self.drop_last)


class BucketBatchSampler(BatchSampler):
    """Batches of items of similar length, so that little padding is needed. `lengths` has one number for each item.

    It shuffles the items, sorts each run of `bucket_batches` batches by length, and gives these in a random order.
    """

    def __init__(
        self,
        lengths: Operand,
        batch_size: int,
        drop_last: bool = False,
        bucket_batches: int = 100,
        generator: Generator | None = None,
    ) -> None:
        self.lengths, self.generator = np.asarray(lengths).tolist(), generator
        self.bucket_batches = require_count("BucketBatchSampler", "bucket_batches", bucket_batches)
        super().__init__(RandomSampler(self.lengths, generator=generator), batch_size, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        rng = _stream(self.generator)
        # A short last batch is dropped before sorting, or it would always hold the longest items.
        for bucket in in_groups(super().__iter__(), self.bucket_batches, drop_last=False):
            by_length = sorted(itertools.chain.from_iterable(bucket), key=self.lengths.__getitem__)
            batches = list(in_groups(by_length, self.batch_size, drop_last=False))
            yield from (batches[i] for i in rng.permutation(len(batches)))


def is_built_in(order: Any) -> bool:
    """Whether this is sure to draw only with autodiff, and to keep nothing from one epoch to the next."""
    if type(order) in (BatchSampler, BucketBatchSampler):
        return is_built_in(order.sampler)
    samplers = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
    return type(order) in (list, tuple, range, *samplers)
