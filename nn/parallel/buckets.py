"""Gradients on their way to the other ranks, in buckets that each leave as soon as they are full. All is on arrays."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from autodiff import dtypes, kernels, marks

from ..data.sharding import OTHER_BATCHES
from ..distributed import ranks

marks.library(__file__, trusted=True)

# The first bucket is small, so that it leaves early.
_FIRST_BUCKET_BYTES = 1 << 20
_UNLIKE = f"for other trainable parameters, buffers or batches: {OTHER_BATCHES}"
Kind = tuple[tuple[int, ...], np.dtype]


@dataclasses.dataclass(frozen=True)
class Bucket:
    """A vector that holds the gradients numbered `members`, each at its span, and then a flag for each that exists."""

    dtype: np.dtype
    members: list[int]
    spans: list[slice]

    @property
    def length(self) -> int:
        return self.spans[-1].stop + len(self.members)


@functools.lru_cache(maxsize=16)
def lay_out(kinds: tuple[Kind, ...], most_bytes: float) -> list[Bucket]:
    """Buckets for gradients of these shapes and dtypes, in this order."""
    buckets: list[Bucket] = []
    filling: dict[np.dtype, Bucket] = {}
    for number, (shape, dtype) in enumerate(kinds):
        dtype = dtypes.FALLBACK[dtype]  # MPI has no half precision
        bucket = filling.setdefault(dtype, Bucket(dtype, [], []))
        start = bucket.spans[-1].stop if bucket.spans else 0
        bucket.members.append(number)
        bucket.spans.append(slice(start, start + math.prod(shape)))
        if bucket.length * dtype.itemsize >= (most_bytes if buckets else min(most_bytes, _FIRST_BUCKET_BYTES)):
            buckets.append(filling.pop(dtype))
    return sorted([*buckets, *filling.values()], key=lambda bucket: bucket.members[-1])


class Transfer:
    """The averaging of one backward pass: `begin`, `add` for every gradient in any order, and `finish`.

    A compiled step repeats these calls on the same object. All ranks of `world` must agree on `signature`.
    """

    def __init__(
        self, world: Any, kinds: tuple[Kind, ...], most_bytes: float, signature: Any, doing: str = "averaging gradients"
    ) -> None:
        self.world, self.kinds, self.signature = world, kinds, signature
        self.doing = doing
        self.buckets = lay_out(kinds, most_bytes)
        self._places = {
            number: (at, position)
            for at, bucket in enumerate(self.buckets)
            for position, number in enumerate(bucket.members)
        }

    def begin(self, *buffers: np.ndarray) -> tuple:
        """Make empty buckets, and start to send the `buffers` of rank 0."""
        self._flats = [kernels.empty((bucket.length,), bucket.dtype) for bucket in self.buckets]
        self._missing, self._sent = [len(bucket.members) for bucket in self.buckets], 0
        self._buffer_kinds = [(buffer.shape, buffer.dtype) for buffer in buffers]
        self._own_buffers = [buffer.tobytes() for buffer in buffers]
        self._received = np.frombuffer(bytearray().join(self._own_buffers), np.uint8)
        self.world.start_broadcast(self._received)
        return ()

    def add(self, numbers: Sequence[int], *terms: np.ndarray | None) -> tuple:
        """Put in the gradients with these numbers. Each is the sum of two `terms`, of which any may be None."""
        for number, new, old in zip(numbers, terms[::2], terms[1::2], strict=True):
            at, position = self._places[number]
            flat, bucket = self._flats[at], self.buckets[at]
            place = flat[bucket.spans[position]].reshape(self.kinds[number][0])
            present = [term for term in (new, old) if term is not None]
            kernels.copy_into(place, present[0] if present else flat.dtype.type(0))
            if len(present) == 2:
                place += kernels.widened(present[1])
            flat[position - len(bucket.members)] = bool(present)
            self._missing[at] -= 1
        # Buckets leave in one order on every rank, whatever order they fill in.
        while self._sent < len(self.buckets) and not self._missing[self._sent]:
            self._flats[self._sent] *= 1 / self.world.size
            self.world.start_sum(self._flats[self._sent])
            self._sent += 1
        self.world.progress()
        return ()

    def finish(self) -> tuple:
        """The mean of each gradient, or None if no rank has it."""
        details = self.signature, ranks.training.step.tag, len(self._received)
        self.world.finish(self.doing, details, _UNLIKE)
        means: list = [None] * len(self.kinds)
        for bucket, flat in zip(self.buckets, self._flats, strict=True):
            flags = flat[-len(bucket.members) :].tolist()
            for number, span, exists in zip(bucket.members, bucket.spans, flags, strict=True):
                if exists:
                    shape, dtype = self.kinds[number]
                    means[number] = kernels.rounded(flat[span].reshape(shape), dtype)
        self._flats = []
        return tuple(means)

    def buffers(self, changed_only: bool) -> tuple:
        """After `finish`, the buffers of rank 0. With `changed_only`, None for each that this rank has already."""
        received, start = self._received.tobytes(), 0
        found = []
        for own, (shape, dtype) in zip(self._own_buffers, self._buffer_kinds, strict=True):
            theirs, start = received[start : start + len(own)], start + len(own)
            found.append(None if changed_only and theirs == own else np.ndarray(shape, dtype, theirs))
        return tuple(found)
