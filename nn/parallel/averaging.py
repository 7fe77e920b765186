"""The backward pass of ranks that train together, which `Tensor.backward` runs once a model is replicated.

Each rank scales its seed by its weight in the batch, so that a plain mean over the ranks is the whole batch's gradient.
Terms of the loss that count by something else than items get a correction.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor, marks
from autodiff.autograd.engine import BackwardPass, Gradients
from autodiff.core import ArrayOp, Node, Pause, all_writable, conjugated, nodes_behind, wrap
from autodiff.ops.effects import assumed, effect, forbid_replay, recorder

from ..distributed import ranks
from ..distributed.sums import exchanged
from ..objective.terms import keeping_terms
from ..parameter import Parameter
from .buckets import Transfer
from .collectives import total
from .weighing import corrections, own_share

marks.library(__file__, trusted=True)


def last_users(roots: Sequence[Node]) -> dict[Node, Node]:
    """Each leaf under `roots`, with the last node that the backward pass visits among those that use it."""
    latest_first = sorted(nodes_behind(roots), key=lambda node: -node.number)
    users = {parent: node for node in latest_first for parent in node.parents if parent and parent.op is None}
    return users | {root: root for root in roots if root.op is None}


def _weight() -> np.ndarray:
    ranks.training.passes += 1
    return np.array(own_share() * ranks.world().size)


def _weighted(seeds: Sequence[Tensor]) -> list[Tensor]:
    weight = wrap(effect("this rank's weight", _weight))
    with ad.no_grad():
        return [seed * weight.to(seed.dtype) for seed in seeds]


def _setting() -> tuple:
    """What a recording of the backward pass depends on, besides the graph."""
    replicas = [(replica.number, replica.trainable()) for replica in ranks.training.replicas]
    return replicas, own_share() == 0, ranks.training.step.weight is None


def _copy_halves(*arrays: Any) -> None:
    for target, source in zip(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], strict=True):
        target[...] = source


def _overwrite(targets: Sequence[Tensor], values: Sequence[np.ndarray], name: str) -> None:
    if targets:
        ArrayOp(name, _copy_halves)(*all_writable(targets, name), *values)


class Averaging:
    """One backward pass through the parameters of `replicas`, or through those of them that are among `targets`."""

    def __init__(self, replicas: list, targets: Sequence[Node] | None) -> None:
        wanted = None if targets is None else set(targets)
        held = (parameter for replica in replicas[::-1] for parameter in replica.parameters[::-1])
        self.parameters: dict[Node, Tensor] = {
            x._node: x for x in held if x._node is not None and (wanted is None or x._node in wanted)
        }
        self.missing = {node: number for number, node in enumerate(self.parameters)}
        self.buffers = [buffer for replica in replicas for buffer in replica.buffers()]
        self.is_static, self.has_all = all(replica.static_graph for replica in replicas), True
        self.transfer = Transfer(
            replicas[0].world,
            tuple([(node.shape, node.dtype) for node in self.parameters]),
            min(replica.bucket_bytes for replica in replicas),
            [(replica.number, bytes([x._node in self.missing for x in replica.parameters])) for replica in replicas],
        )
        exchanged("sending buffers", self.transfer.begin, *(buffer._array for buffer in self.buffers))

    def pauses(self, users: dict[Node, Node]) -> list[Pause]:
        """Stops at which gradients are complete. `users` is what `last_users` gives."""
        leaves = defaultdict(list)
        for leaf in filter(users.__contains__, self.missing):
            leaves[users[leaf]].append(leaf)
        return [Pause(user, complete, self._on_pause) for user, complete in leaves.items()]

    def _on_pause(self, found: dict[Node, Any]) -> None:
        self.add({node: conjugated(gradient) for node, gradient in found.items()})

    def add(self, found: dict[Node, Any]) -> None:
        """Send gradients, each with what has accumulated in its `grad`."""
        terms = []
        for node, gradient in found.items():
            old = self.parameters[node].grad
            self.has_all &= gradient is not None or old is not None
            terms += [_counted(gradient), old]
        if found:
            add = functools.partial(self.transfer.add, [self.missing.pop(node) for node in found])
            exchanged("sending gradients", add, *(x._array if isinstance(x, Tensor) else x for x in terms))

    def finish(self, found: dict[Node, Tensor]) -> None:
        """Replace this rank's gradients in `found` by the means. A mean that includes an old `grad` overwrites that."""
        self.add({node: found.get(node) for node in self.missing})
        if not (self.has_all or self.is_static):
            forbid_replay(
                "a parameter has no gradient here, and may have one on another rank; if each step uses the same "
                "parameters, pass static_graph=True to DistributedDataParallel"
            )
        recording = recorder()
        finish = _unchanging(self.transfer) if recording and recording.active else self.transfer.finish
        olds, means = [], []
        for (node, x), mean in zip(self.parameters.items(), exchanged("averaging gradients", finish), strict=True):
            found.pop(node, None)
            if mean is None:
                continue
            if (old := x.grad) is None:
                found[node] = wrap(mean)
            else:
                olds.append(old)
                means.append(mean)
        _overwrite(olds, means, "backward")
        receive_buffers(self.transfer, self.buffers)


def receive_buffers(transfer: Transfer, buffers: Sequence[Tensor]) -> None:
    """Overwrite `buffers` with those of rank 0, which a finished transfer has brought."""
    if transfer.world.rank and buffers:
        values = exchanged("receiving buffers", functools.partial(transfer.buffers, not recorder()))
        changed = [buffer for buffer, value in zip(buffers, values, strict=True) if value is not None]
        _overwrite(changed, [value for value in values if value is not None], "the broadcast of buffers")


def _unchanging(transfer: Transfer) -> Any:
    """`transfer.finish` for a recording, which has places for the gradients that its first call gave."""
    recorded: list[bool] = []

    def finish() -> tuple:
        means = transfer.finish()
        present = [mean is not None for mean in means]
        recorded[:] = recorded or present
        if present != recorded:
            raise RuntimeError("static_graph=True, but this step uses other parameters than the one that was compiled")
        return means

    return finish


def _counted(gradient: Any) -> Any:
    """The gradient, less the NaN that a mean of nothing leaves even at a weight of 0.

    The rest counts: through a SyncBatchNorm, this rank's items bear on the other ranks' losses.
    """
    if gradient is None or own_share():
        return gradient
    gradient = gradient if isinstance(gradient, Tensor) else wrap(np.asarray(gradient))
    with ad.no_grad():
        return ad.where(gradient.isfinite(), gradient, 0)


def averaged_gradients(backward_pass: BackwardPass, proceed: Callable[[BackwardPass], Gradients]) -> Gradients:
    """A hook of `backward`, which averages the gradients of replicated parameters over the ranks."""
    roots, seeds, targets, _, create_graph, _ = backward_pass
    if recorder():
        assumed(_setting)
    replicas = ranks.training.replicas
    users = last_users(roots) if replicas else {}
    wanted = users.keys() if targets is None else users.keys() & set(targets)
    strays = _strays(wanted - {x._node for replica in replicas for x in replica.parameters}, replicas)
    replicas = [replica for replica in replicas if any(x._node in wanted for x in replica.parameters)]
    if not replicas:
        if strays:
            raise RuntimeError(
                f"backward: a parameter of shape {strays[0].shape} is in no DistributedDataParallel, so its gradient "
                "is of this rank's items alone; wrap its module, or freeze it"
            )
        return proceed(backward_pass)
    if create_graph:
        raise RuntimeError("backward cannot average over ranks with create_graph=True: use ad.autograd.grad for that")
    if strays:
        exchanged("comparing unwrapped parameters", _require_alike, *(x.params()._array for x in strays))
    syncing = [replica for replica in replicas if replica.is_syncing()]
    more_roots, more_seeds = corrections(roots, seeds, bool(syncing))
    if averaging := Averaging(syncing, targets) if syncing else None:
        averaging.add(dict.fromkeys(node for node in averaging.missing if node not in users))  # complete already
    seeds, pauses = _weighted(seeds) + more_seeds, averaging.pauses(users) if averaging else ()
    with keeping_terms(roots):  # for `average(loss)`
        found = proceed(backward_pass._replace(roots=[*roots, *more_roots], seeds=seeds, pauses=pauses))
    found = {node: _counted(gradient) for node, gradient in found.items()}
    if averaging:
        averaging.finish(found)
        for replica in syncing:
            exchanged("comparing parameters", replica.check_in_step)
    for node in strays:
        found[node] = total(found[node] if node in found else ad.zeros_like(node.params())) / ranks.world().size
    return found


def _strays(leaves: set[Node], replicas: list) -> list[Node]:
    """Those of these unreplicated leaves that are parameters, such as a teacher's, if the batch is divided."""
    found = {id(x): node for node in leaves if isinstance(x := node.params(), Parameter)}
    for replica in replicas if found else ():
        if names := [name for name, x in replica.model.named_parameters() if id(x) in found]:
            raise RuntimeError(f"backward: the model has gained {names} since DistributedDataParallel; wrap it again")
    return [] if ranks.training.step.items is None else sorted(found.values(), key=lambda node: node.number)


def _require_alike(*values: np.ndarray) -> tuple:
    unlike = (
        "a parameter that gets a gradient is in no DistributedDataParallel, and differs among the ranks or is not used "
        "by all; wrap its module, or freeze it"
    )
    checksums = [(x.shape, zlib.crc32(x.tobytes())) for x in values]
    ranks.world().rendezvous("averaging gradients", checksums, unlike)
    return ()
