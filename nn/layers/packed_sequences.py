"""Batches of sequences of unequal length: padded, or packed step by step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import autodiff as ad
from autodiff.core import Operand, Tensor, as_operand
from autodiff.ops.effects import as_constants

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence", "unpack_sequence",
    "unpad_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """Sequences without padding: `data` (total, ...) holds step 0 of each, longest first, then step 1, and so on.

    `batch_sizes` counts the sequences at each step. `sorted_indices` lists the samples from the longest to the
    shortest and `unsorted_indices` is its inverse; None means that they came in that order.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> "PackedSequence":
        """The same sequences, with `data.to(...)`."""
        return self._replace(data=self.data.to(*args, **kwargs))

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on the GPU."""
        return self.data.is_cuda


def _conversion(name: str) -> Callable:
    return lambda sequence, *args, **kwargs: sequence._replace(data=getattr(sequence.data, name)(*args, **kwargs))


for _name in ["byte", "char", "cpu", "cuda", "double", "float", "half", "int", "long", "pin_memory", "short"]:
    setattr(PackedSequence, _name, _conversion(_name))


def time_axis(x: Tensor, features: int, batch_first: bool, name: str) -> int:
    """The axis of the steps in a sequence or a batch of them, or an error if it has none or the wrong features."""
    time = int(batch_first and x.ndim == 3)
    if x.ndim not in (2, 3) or not x.shape[time] or x.shape[-1] != features:
        raise ValueError(f"{name}: expected 2 or 3 axes, at least one step and {features} features, got {x.shape}")
    return time


def checked_lengths(lengths: Operand, steps: int, batch: int, name: str, shortest: int = 0) -> Tensor:
    """An int64 copy of `lengths`, or an error unless they are `batch` whole numbers from `shortest` to `steps`."""
    values = as_operand(lengths).detach().cpu()
    if values.shape != (batch,):
        raise ValueError(f"{name}: expected {batch} lengths, one for each sample, got shape {values.shape}")
    with as_constants("sequence lengths", values):
        counts = values.to(ad.int64, copy=True)
        is_bad = (counts < shortest) | (counts > steps) | (counts != values)
        if is_bad.any():
            bad = values[is_bad][0].item()
            raise ValueError(f"{name}: a length must be a whole number from {shortest} to {steps}, got {bad}")
    return counts


def _counting(count: int) -> Tensor:
    return ad.arange(count, device="cpu")


def positions(sequence: PackedSequence) -> tuple[Tensor, Tensor]:
    """The step and the sample that each row of `sequence.data` belongs to."""
    with as_constants("sequence lengths", sequence.batch_sizes, sequence.sorted_indices):
        sizes = sequence.batch_sizes.cpu()
        steps, ranks = (_counting(sizes[0].item()) < sizes[:, None]).nonzero(as_tuple=True)
        return steps, ranks if sequence.sorted_indices is None else sequence.sorted_indices.cpu()[ranks]


def _rows_or_padding(data: Tensor, rows: Tensor, padding_value: float) -> Tensor:
    """data[rows], in which len(data) stands for padding."""
    extended = ad.cat([data, data.new_full((1, *data.shape[1:]), padding_value)])
    return extended[rows]


def pack_padded_sequence(
    input: Tensor, lengths: Operand, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack (T, B, ...), or (B, T, ...) if `batch_first`. With `enforce_sorted`, the lengths must not rise."""
    x = as_operand(input)
    if x.ndim < 2 or 0 in x.shape[:2]:
        raise ValueError(f"pack_padded_sequence: expected at least one step and one sample, got shape {x.shape}")
    x = x.transpose(0, 1) if batch_first else x
    counts = checked_lengths(lengths, x.shape[0], x.shape[1], "pack_padded_sequence", shortest=1)
    with as_constants("sequence lengths", counts):
        if enforce_sorted and (counts[1:] > counts[:-1]).any():
            raise ValueError(
                f"pack_padded_sequence: the lengths {counts.numpy()} rise; sort them, or pass enforce_sorted=False"
            )
        order = counts.argsort(descending=True, stable=True)
        sizes = (_counting(counts.max().item())[:, None] < counts).sum(1)
        layout = PackedSequence(x, sizes, *(() if enforce_sorted else (order, order.argsort())))
    return layout._replace(data=x[positions(layout)])


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch (T, B, ...), or (B, T, ...) if `batch_first`, and the lengths (B,), in the original order."""
    data, longest = sequence.data, len(sequence.batch_sizes)
    total = longest if total_length is None else total_length
    if total < longest:
        raise ValueError(f"pad_packed_sequence: total_length {total} is less than the longest length, {longest}")
    steps, samples = positions(sequence)
    if len(data) != len(steps):
        raise ValueError(f"pad_packed_sequence: batch_sizes add up to {len(steps)}, but data has {len(data)} rows")
    with as_constants("sequence lengths", sequence.batch_sizes):
        rows = ad.full((total, sequence.batch_sizes[0].item()), len(data), device="cpu")
        rows[steps, samples] = _counting(len(data))
        rows, lengths = rows.T.contiguous() if batch_first else rows, (rows < len(data)).sum(0)
    return _rows_or_padding(data, rows, padding_value), lengths


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Sequences (length, ...) padded to the longest, as (T, B, ...), or (B, T, ...) if `batch_first`."""
    members = [as_operand(sequence) for sequence in sequences]
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', got {padding_side!r}")
    if not members or any(not x.ndim or x.shape[1:] != members[0].shape[1:] for x in members):
        shapes = [x.shape for x in members]
        raise ValueError(f"pad_sequence: expected sequences that differ in their first axis only, got {shapes}")
    data, lengths = ad.cat(members), np.array([len(x) for x in members])
    offsets = np.arange(lengths.max())[:, None] - (lengths.max() - lengths if padding_side == "left" else 0)
    rows = np.where((offsets >= 0) & (offsets < lengths), np.cumsum(lengths) - lengths + offsets, len(data))
    return _rows_or_padding(data, ad.tensor(rows.T if batch_first else rows, device="cpu"), padding_value)


def unpad_sequence(padded_sequences: Tensor, lengths: Operand, batch_first: bool = False) -> list[Tensor]:
    """The sequences (length, ...) in a batch that is padded on the right."""
    x = padded_sequences if batch_first else padded_sequences.transpose(0, 1)
    counts = checked_lengths(lengths, x.shape[1], x.shape[0], "unpad_sequence")
    return [x[i, :n] for i, n in enumerate(counts.tolist())]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack sequences (length, ...). With `enforce_sorted`, the lengths must not rise."""
    return pack_padded_sequence(pad_sequence(sequences), [len(x) for x in sequences], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The sequences (length, ...), in the original order."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
