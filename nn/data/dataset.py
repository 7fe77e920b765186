"""Data sets over arrays and text, and ways to split and join them."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

import autodiff as ad
from autodiff import Tensor, dtypes, kernels, marks
from autodiff.conventions import pytorch
from autodiff.core import Operand, as_operand, wrap
from autodiff.random import current_generator

__all__ = [
    "ChainDataset", "ConcatDataset", "Dataset", "IterableDataset", "StackDataset", "Subset", "TensorDataset",
    "TextDataset", "random_split",
]  # fmt: skip
Item = TypeVar("Item", covariant=True)


class Indexable(Protocol):
    """What serves as a data set with indices: a `Dataset`, but also a list, an array or a tensor."""

    def __getitem__(self, index: Any, /) -> Any: ...


class Dataset(Generic[Item]):
    """Items by index: define `__getitem__` and `__len__`.

    For speed, also define `get_batch(indices)`: given an int64 array, it returns what `default_collate` would make of
    those items, or None to have them fetched one by one.
    """

    def __getitem__(self, index: Any) -> Item:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: Indexable) -> "Dataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Item]):
    """A stream of items: define `__iter__`."""

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __add__(self, other: Indexable) -> Dataset:
        return ChainDataset([self, other])


def whole_batch(dataset: Indexable, indices: Sequence[int] | np.ndarray) -> Any:
    """The items at `indices`, sliced at once; None if the data set cannot, as when a subclass changes the items."""
    for members in map(vars, type(dataset).__mro__):
        # In a program for PyTorch, a method of this name means something else.
        may_slice = not pytorch.plain_collation or marks.is_library(marks.namespace_of(members.get("get_batch")))
        if "get_batch" in members and may_slice and isinstance(dataset, Dataset):
            indices = np.asarray(indices)
            is_flat_list = indices.ndim == 1 and indices.dtype in dtypes.SIGNED_INTEGER
            return members["get_batch"](dataset, indices) if is_flat_list else None
        if "__getitem__" in members or "__getitems__" in members:
            break
    return None


def fetches_lists(dataset: Any) -> bool:
    """Whether a data set has a `__getitems__` to be used, and not merely one that a wrapper passes on."""
    method = getattr(dataset, "__dict__", {}).get("__getitems__", getattr(type(dataset), "__getitems__", None))
    if method is Subset.__getitems__:
        return type(dataset).__getitem__ is Subset.__getitem__ and fetches_lists(dataset.dataset)
    if method is StackDataset.__getitems__:
        return type(dataset).__getitem__ is StackDataset.__getitem__ and any(map(fetches_lists, dataset._members()))
    return method is not None


def holds_only_tensors(dataset: Any) -> bool:
    """Whether a batch is only a slice of tensors, with no code of the user's."""
    return holds_only_tensors(dataset.dataset) if type(dataset) is Subset else type(dataset) is TensorDataset


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`array[indices]`, in pooled memory."""
    if not array.flags.c_contiguous:  # `take` would first copy all of it
        return np.ascontiguousarray(array[indices])
    # Only its unchecked modes write straight to `out`, so a stand-in of the same length checks the indices.
    np.broadcast_to(False, len(array))[indices]
    return array.take(indices, 0, kernels.empty((len(indices), *array.shape[1:]), array.dtype), "wrap")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Item i is row i of each tensor or array, all of shape (N, ...). They are not copied."""

    def __init__(self, *tensors: Operand) -> None:
        self.tensors = tuple(map(as_operand, tensors))
        lengths = {tensor.shape[:1] for tensor in self.tensors}
        if len(lengths) != 1 or lengths == {()}:
            raise ValueError(f"TensorDataset: needs one common length, got shapes {[t.shape for t in self.tensors]}")

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def get_batch(self, indices: np.ndarray) -> list[Tensor]:
        """The rows at `indices` of each tensor."""
        return [
            tensor[indices]
            if tensor.requires_grad or type(tensor) is not Tensor
            else wrap(take_rows(tensor._values("TensorDataset"), indices))
            for tensor in self.tensors
        ]


class StackDataset(Dataset[Any]):
    """Item i is a tuple of item i of each data set, or a dict of them if the data sets are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: give one or more data sets, either all by position or all by name")
        self.datasets: Any = args or kwargs
        if len(lengths := {len(dataset) for dataset in self._members()}) > 1:
            raise ValueError(f"StackDataset: needs one common length, got {sorted(lengths)}")

    def _members(self) -> list:
        return list(self.datasets.values() if isinstance(self.datasets, dict) else self.datasets)

    def _item(self, fields: Iterable) -> Any:
        return dict(zip(self.datasets, fields, strict=True)) if isinstance(self.datasets, dict) else tuple(fields)

    def __len__(self) -> int:
        return len(self._members()[0])

    def __getitem__(self, index: Any) -> Any:
        return self._item(dataset[index] for dataset in self._members())

    def __getitems__(self, indices: Sequence[int]) -> list:
        """The items at `indices`, by the `__getitems__` of those data sets that have one."""
        columns = [_items_at(dataset, indices) for dataset in self._members()]
        return [self._item(fields) for fields in zip(*columns, strict=True)]


def _items_at(dataset: Any, indices: Sequence[int]) -> list:
    return dataset.__getitems__(indices) if fetches_lists(dataset) else [dataset[i] for i in indices]


class TextDataset(Dataset[tuple[Tensor, Tensor]]):
    """Windows of a text for next-token prediction: int64 tokens (length,), and the same one step later.

    `text` is a string, whose tokens are characters, or a list of words. Windows start every `stride` tokens, by default
    without overlap. Pass the `vocabulary` of the training set to make a validation set.
    """

    def __init__(
        self, text: Sequence[str], length: int, stride: int | None = None, vocabulary: Sequence[str] | None = None
    ) -> None:
        self.length, self.stride = length, length if stride is None else stride
        if not 0 < length < len(text) or self.stride < 1:
            raise ValueError(f"TextDataset: {len(text)} tokens have no windows of length {length}, stride {stride}")
        self.vocabulary = sorted(set(text)) if vocabulary is None else list(vocabulary)
        self._numbers = {token: number for number, token in enumerate(self.vocabulary)}
        self.tokens = self.encode(text)

    def encode(self, text: Sequence[str]) -> Tensor:
        """The number of each token, int64 of shape (len(text),)."""
        try:
            return wrap(np.fromiter(map(self._numbers.__getitem__, text), np.int64, len(text)))
        except KeyError as error:
            raise ValueError(f"TextDataset: the token {error} is not in the vocabulary") from None

    def decode(self, numbers: Operand, separator: str = "") -> str:
        """The text for token numbers of shape (T,)."""
        return separator.join(self.vocabulary[number] for number in np.asarray(numbers).tolist())

    def __len__(self) -> int:
        return (len(self.tokens) - self.length - 1) // self.stride + 1

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = self.get_batch(np.asarray(index))
        return inputs, targets

    def get_batch(self, indices: np.ndarray) -> list[Tensor]:
        """Inputs and targets, both (N, length)."""
        windows = np.lib.stride_tricks.sliding_window_view(self.tokens.numpy(), self.length + 1)[:: self.stride]
        return [wrap(windows[indices, :-1]), wrap(windows[indices, 1:])]


class Subset(Dataset[Item]):
    """The items of `dataset` at `indices`."""

    def __init__(self, dataset: Indexable, indices: Sequence[int] | np.ndarray | Tensor) -> None:
        self.dataset: Any = dataset
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Item:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """The items at `indices`, by the underlying data set's `__getitems__` if it has one."""
        return _items_at(self.dataset, [self.indices[i] for i in indices])

    def get_batch(self, indices: np.ndarray) -> Any:
        """A whole batch, if the underlying data set can slice one."""
        return whole_batch(self.dataset, [self.indices[i] for i in indices.tolist()])


class ConcatDataset(Dataset[Item]):
    """The items of several data sets, one after another."""

    def __init__(self, datasets: Iterable) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise ValueError("ConcatDataset: needs one or more data sets with indices; ChainDataset joins streams")
        self.cumulative_sizes = self.cumsum(self.datasets)

    @staticmethod
    def cumsum(sequence: Iterable) -> list[int]:
        """How many items there are up to the end of each data set."""
        return list(itertools.accumulate(map(len, sequence)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, index: int) -> Item:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is out of range for {len(self)} items")
        index = int(index) % len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


class ChainDataset(IterableDataset[Item]):
    """Several streams, one after another."""

    def __init__(self, datasets: Iterable) -> None:
        self.datasets = list(datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain.from_iterable(self.datasets)


def random_split(dataset: Any, lengths: Sequence[float], generator: ad.Generator | None = None) -> list[Subset]:
    """Random subsets that share no item. `lengths` are counts that add up to the size, or fractions that add to 1."""
    size, counts = len(dataset), list(lengths)
    if math.isclose(sum(lengths), 1) and not all(isinstance(count, int | np.integer) for count in lengths):
        counts = [math.floor(size * fraction) for fraction in lengths]
        for extra in range(int(size - sum(counts))):
            counts[extra % len(counts)] += 1
    if sum(counts) != size or any(count < 0 or count % 1 for count in counts):
        raise ValueError(f"random_split: lengths {list(lengths)} add up to neither 1 nor the {size} items")
    # Lane 0 is the same on all the ranks that train together.
    order = iter((generator or current_generator()).next_stream(lane=0).permutation(size).tolist())
    return [Subset(dataset, list(itertools.islice(order, int(count)))) for count in counts]
