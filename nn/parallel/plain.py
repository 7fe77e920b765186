"""The DistributedDataParallel of a program that says `import torch`. Each `grad` is the plain mean of the ranks'.

It knows nothing of loaders, losses or random generators. As in PyTorch, it is the call of the wrapper that decides
whether the next backward pass averages, so a rank may train or score the inner module by itself.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor, marks
from autodiff.autograd import register_backward_hook
from autodiff.autograd.engine import BackwardPass, Gradients
from autodiff.distributed import collectives, groups
from autodiff.ops.effects import assumed, recorder, replayed
from autodiff.trees.specs import tree_map_only

from ..distributed.sums import exchanged
from ..module import Module
from ..module.members import places
from .averaging import Averaging, last_users, receive_buffers
from .buckets import Transfer
from .replicas import copy_from_first_rank

marks.library(__file__, trusted=True)

_numbers = itertools.count()
# The reducers that await a backward pass, by their numbers.
_prepared: weakref.WeakValueDictionary[int, "Reducer"] = weakref.WeakValueDictionary()
# While a backward pass runs, `leaves` has those that it has reached, or any pass inside it, as a `Function` may start.
_running = threading.local()


class Reducer:
    """What averages the gradients of `parameters` over the ranks of `world`, once for each `prepare_for_backward`."""

    def __init__(self, world: Any, parameters: list[Tensor], bucket_bytes: float, static_graph: bool) -> None:
        self.world, self.parameters, self.bucket_bytes, self.static_graph = (
            world,
            parameters,
            bucket_bytes,
            static_graph,
        )
        self._key, self.number = next(_numbers), len(parameters)  # the ranks compare `number`

    @replayed
    def _expect(self, wanted: bool) -> None:
        if wanted and self.world:
            _prepared[self._key] = self
        else:
            _prepared.pop(self._key, None)

    def prepare_for_backward(self, outputs: Any = ()) -> None:
        """Make the next backward pass that reaches the parameters average their gradients."""
        self._expect(True)

    def _rebuild_buckets(self) -> bool:
        """False: the buckets always follow the parameters that require grad."""
        return False

    def buffers(self) -> list[Tensor]:
        """None travel with the gradients."""
        return []


def _waiting() -> list[Reducer]:
    return [reducer for _, reducer in sorted(_prepared.items())]


def _averagings(leaves: Any, targets: Any) -> list[Averaging]:
    """One for each process group with a prepared reducer that has one of these leaves."""
    reached: dict[Any, list[Reducer]] = {}
    for reducer in _waiting():
        if any(x._node in leaves and (targets is None or x._node in targets) for x in reducer.parameters):
            reached.setdefault(reducer.world, []).append(reducer)
            reducer._expect(False)
    return [Averaging(reducers, targets) for reducers in reached.values()]


def _mean_gradients(backward_pass: BackwardPass, proceed: Callable[[BackwardPass], Gradients]) -> Gradients:
    if recorder():
        assumed(lambda: [(x._key, [p._node is not None for p in x.parameters]) for x in _waiting()])
    if (inner := getattr(_running, "leaves", None)) is not None:
        inner.update(found := proceed(backward_pass))
        return found
    if not _prepared:
        return proceed(backward_pass)
    users = last_users(backward_pass.roots)
    averagings = _averagings(users, backward_pass.targets)
    if averagings and backward_pass.create_graph:
        raise RuntimeError("backward cannot average over ranks with create_graph=True: use autograd.grad for that")
    pauses = [pause for averaging in averagings for pause in averaging.pauses(users)]
    _running.leaves = inner = set()
    try:
        found = proceed(backward_pass._replace(pauses=pauses))
    finally:
        _running.leaves = None
    if any(node in users and node not in x.missing for x in averagings for node in inner.intersection(x.parameters)):
        raise RuntimeError(
            "backward: a parameter has got a gradient from a backward pass inside this one, after its own had left for "
            "the other ranks; use torch.utils.checkpoint in place of a Function that calls backward"
        )
    for averaging in averagings + _averagings(inner, None):
        averaging.finish(found)
    return found


@functools.cache
def _start_averaging() -> None:
    register_backward_hook(_mean_gradients)


class DistributedDataParallel(Module):
    """`module`, trained by the ranks of `process_group`, which all start from the state of its rank 0.

    After a call of this wrapper, `backward` leaves in each `grad` the mean of the ranks' gradients. With
    `broadcast_buffers`, such a call first takes the buffers of rank 0. Unused parameters need no option.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: groups.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if (group := groups.member_of(process_group)) is None:
            raise ValueError("DistributedDataParallel: this process is not in process_group")
        if not any(x.requires_grad for x in module.parameters()):
            raise RuntimeError(
                "DistributedDataParallel is not needed when no parameter of a module requires a gradient"
            )
        self.module, self.process_group, self.dim = module, group, dim
        self.device, self.device_ids, self.output_device = next(module.parameters()).device, device_ids, output_device
        self.device_type, self.find_unused_parameters = self.device.type, find_unused_parameters
        self.broadcast_buffers, self.static_graph = broadcast_buffers is not False, static_graph
        self.forward_sync_buffers = self.broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        self.gradient_as_bucket_view, self.bucket_bytes_cap = gradient_as_bucket_view, (bucket_cap_mb or 25) * 2**20
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._connect()
        if init_sync and group.communicator:
            buffers = self._buffers_to_send() if self.broadcast_buffers else []
            copy_from_first_rank(group.communicator, self.reducer.parameters + buffers)

    def _connect(self) -> None:
        parameters: list[Tensor] = [
            x for name, x in self.module.named_parameters() if name not in self.parameters_to_ignore
        ]
        self.reducer = Reducer(self.process_group.communicator, parameters, self.bucket_bytes_cap, self.static_graph)
        # By name, since a module may replace a buffer.
        named = [(at.prefix + name, at.module, name) for at in places(self.module) for name in at.buffers]
        self._buffer_places = tuple(place for path, *place in named if path not in self.parameters_to_ignore)
        if self.process_group.communicator:
            _start_averaging()

    def _buffers_to_send(self) -> list[Tensor]:
        return [x for module, name in self._buffer_places if (x := getattr(module, name, None)) is not None]

    def _flags(self) -> tuple[bool, bool]:
        return self.require_backward_grad_sync, self.require_forward_param_sync and self.forward_sync_buffers

    @replayed
    def _note(self, averages: bool) -> None:
        vars(self)["require_forward_param_sync"] = averages

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        averages, sends_buffers = assumed(self._flags)
        if sends_buffers and (world := self.reducer.world) and (buffers := self._buffers_to_send()):
            transfer = Transfer(
                world, (), self.bucket_bytes_cap, None, "taking the buffers of a DistributedDataParallel"
            )
            exchanged("sending buffers", transfer.begin, *(buffer._array for buffer in buffers))
            exchanged("waiting for buffers", transfer.finish)
            receive_buffers(transfer, buffers)
        averages = averages and ad.is_grad_enabled()
        if self.device_ids and self.device_type != "cpu":
            inputs, kwargs = tree_map_only(Tensor, lambda x: x.to(self.device), (inputs, kwargs))
        output = self.module(*inputs, **kwargs)
        self._note(averages)
        if averages:
            self.reducer.prepare_for_backward()
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """After a call in this block, `backward` only adds to this rank's `grad`s. A later one averages the sums."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {"world_size": self.process_group.size(), "rank": self.process_group.rank()}

    def _set_static_graph(self) -> None:
        self.static_graph = self.reducer.static_graph = True

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(module: Module, names: Sequence[str]) -> None:
        module._ddp_params_and_buffers_to_ignore = names

    def join(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported: every rank must take as many steps."""
        raise NotImplementedError("tapegrad has no join: give every rank as many batches, as a DistributedSampler does")

    def register_comm_hook(self, state: Any, hook: Callable) -> None:
        """Not supported: gradients are always averaged as they are."""
        raise NotImplementedError("tapegrad has no communication hooks: leave the hook out, for the exact mean")

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not groups.group.WORLD:
            raise RuntimeError("only a DistributedDataParallel of the default process group can be copied or pickled")
        return {k: v for k, v in super().__getstate__().items() if k not in ("process_group", "reducer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.process_group = groups._get_default_group()
        self._connect()


def sync_module_states(
    module: Module,
    process_group: groups.ProcessGroup | None,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    broadcast_buffers: bool = True,
) -> None:
    """Give a module, on all ranks of a group, the parameters and buffers that it has on the group's rank `src`."""
    for name, x in [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]:
        if name not in params_and_buffers_to_ignore:
            collectives.broadcast(x, group=process_group, group_src=src)
