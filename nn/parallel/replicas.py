"""A model of which every rank holds a copy."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff.autograd import register_backward_hook
from autodiff.core import Tensor, writable
from autodiff.devices import Device

from ..distributed import ranks
from ..module import Module
from ..module.members import places
from .averaging import averaged_gradients

__all__ = ["DistributedDataParallel"]
_numbers = itertools.count()
# Every so many backward passes, the ranks compare about so many values of each parameter.
_PASSES_PER_CHECK, _VALUES_PER_CHECK = 32, 16
# Hosts of different kinds round differently, which stays far below this share of the largest value.
_DRIFT = 1e-3


@functools.cache
def _start_averaging() -> None:
    register_backward_hook(averaged_gradients)


def copy_from_first_rank(world: Any, tensors: list[Tensor]) -> None:
    """Give the tensors, on all ranks of `world`, the values that they have on rank 0."""
    world.rendezvous("copying a model", [(x.shape, x._array.dtype.str) for x in tensors], "its shapes or dtypes differ")
    for x in tensors:
        own = x._values("DistributedDataParallel").tobytes()
        if (theirs := world.broadcast("copying a model", own)) != own:
            writable(x, "DistributedDataParallel")[...] = np.ndarray(x.shape, x.dtype, theirs)


class Replica:
    """For as long as it lives, backward passes average the gradients of `parameters` over the ranks.

    Making one gives every rank the parameters, the model's buffers and the random state of rank 0.
    """

    def __init__(
        self,
        model: Module,
        parameters: Sequence[Tensor],
        broadcast_buffers: bool = True,
        bucket_bytes: float = 25 << 20,
        static_graph: bool = False,
    ) -> None:
        self.model, self.parameters, self.world = model, list(parameters), ranks.world()
        self.bucket_bytes, self.static_graph, self.syncing = bucket_bytes, static_graph, True
        # By name, since a module may replace a buffer.
        saved = [(at.module, name) for at in places(model) for name in at.buffers if name not in at.unsaved]
        self._buffer_places = saved
        counter = ad.default_generator._state
        copy_from_first_rank(self.world, [*self.parameters, *self.buffers(), counter])
        ad.default_generator.set_state(counter)  # also under the alias, whose generator has no lanes
        self._buffer_places = saved if broadcast_buffers else []
        self.number, self._passes = next(_numbers), itertools.count()
        self._reference = weakref.ref(self, ranks.training.remove)
        ranks.training.references.append(self._reference)
        ad.default_generator.lane = ranks.world().rank
        _start_averaging()

    def check_in_step(self) -> tuple:
        """Raise if the parameters are no longer those of rank 0. Equal gradients would never bring them together."""
        if next(self._passes) % _PASSES_PER_CHECK:
            return ()
        own = np.zeros((len(self.parameters), _VALUES_PER_CHECK), complex)
        for row, x in zip(own, self.parameters, strict=True):
            values = x._array.flat[:: x._array.size // _VALUES_PER_CHECK + 1]
            row[: len(values)] = np.nan_to_num(values, posinf=0, neginf=0)
        theirs = np.ndarray(own.shape, own.dtype, ranks.world().broadcast("comparing parameters", own.tobytes()))
        (drifted,) = np.nonzero(abs(own - theirs).max(1) > _DRIFT * abs(theirs).max(1))
        if len(drifted):
            first = self.parameters[drifted[0]]
            name = next((name for name, x in self.model.named_parameters() if x is first), "a parameter")
            raise RuntimeError(
                f"{name} differs between ranks 0 and {ranks.world().rank}, which now train different models; set "
                "weights before DistributedDataParallel, give a scheduler the same loss on all ranks, and step "
                "only after a backward outside no_sync"
            )
        return ()

    def buffers(self) -> list[Tensor]:
        """Those that follow rank 0."""
        return [x for module, name in self._buffer_places if (x := getattr(module, name, None)) is not None]

    def trainable(self) -> list[bool]:
        """For each parameter, whether it requires grad."""
        return [x._node is not None for x in self.parameters]

    def is_syncing(self) -> bool:
        """Whether `no_sync` is off. The compiler watches this module, and so sees the flag being read."""
        return self.syncing

    def close(self) -> None:
        """Stop averaging."""
        ranks.training.remove(self._reference)


class DistributedDataParallel(Module):
    """`module`, trained by all the processes that a launcher has started. In a lone process it changes nothing.

    Every rank starts from the state of rank 0. When `backward` returns, each `grad` is the mean over the whole batch,
    and with `broadcast_buffers` the buffers are those of rank 0. Gradients travel in buckets of `bucket_cap_mb` MiB.
    Unused parameters need no option, but `ad.compile` replays a step that has some only with `static_graph`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence | None = None,
        output_device: Device = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel: expected a Module, got {type(module).__name__}")
        bucket_cap_mb = 25 if bucket_cap_mb is None else bucket_cap_mb
        if not bucket_cap_mb > 0:
            raise ValueError(f"DistributedDataParallel: bucket_cap_mb must be above 0, got {bucket_cap_mb}")
        self.module, self.training = module, module.training
        options = broadcast_buffers, bucket_cap_mb * 2**20, static_graph
        self._replica = Replica(module, list(module.parameters()), *options) if ranks.world() else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only add to this rank's `grad`s. The next one outside averages the sums."""
        if self._replica is None:
            yield
            return
        before, self._replica.syncing = self._replica.syncing, False
        try:
            yield
        finally:
            self._replica.syncing = before

    def __getstate__(self) -> dict[str, Any]:
        if self._replica is not None:
            raise TypeError("a copy of a DistributedDataParallel would not be kept in step: copy its `module`")
        return super().__getstate__()
