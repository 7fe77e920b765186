"""How one `fit` or `evaluate` is run: in this process alone, or on all ranks."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from autodiff import Tensor, optim

from ..data.sharding import DistributedSampler
from ..distributed import ranks
from ..metrics import Metric
from ..module import Module
from . import checkpoints


class Strategy:
    """One process, which has nothing to agree on. `parallel_strategy.py` overrides this for several ranks."""

    # Whether this process shows progress and writes files.
    is_main = True
    # Whether loaders divide their batches among the ranks.
    divides = False

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The block in which loaders are read. It may stand inside a step of another loop."""
        shared = ranks.training
        before, shared.is_supervised = (shared.is_supervised, shared.step), self.divides
        try:
            yield
        finally:
            shared.is_supervised, shared.step = before

    def training(self, model: Module, optimizer: optim.Optimizer, settings: tuple) -> contextlib.AbstractContextManager:
        """`working`, and gradients are averaged. All must have the same `settings`."""
        return self.working()

    def batches(self, loader: Iterable) -> Iterator:
        """This rank's batches. None of them inherits the weight of the one before."""
        ranks.training.step = ranks.Step()
        for batch in loader:
            yield batch
            ranks.training.step = ranks.Step()

    def start_batch(self, items: int) -> int:
        """Agree on a batch of which this rank seems to have `items`, and give their true number."""
        return items if ranks.training.step.items is None else ranks.training.step.own_items

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        return flag

    def gather(self, value: Any) -> list:
        """Each rank's plain Python value."""
        return [value]

    def average(self, loss: Tensor) -> Tensor:
        """The loss of the whole batch."""
        return loss

    def pool(self, metric: Metric) -> None:
        """Make a `Metric` hold the batches of all ranks."""

    def read(self, path: Path) -> dict[str, Any] | None:
        """The run in the main rank's checkpoint, if that exists."""
        if not path.parent.is_dir():
            raise FileNotFoundError(f"fit: the folder of the checkpoint {path} does not exist")
        return checkpoints.read(path) if path.exists() else None

    def wait(self) -> None:
        """Wait for the others."""


def _on_all_ranks() -> Strategy:
    if ranks.world() is None:
        return Strategy()
    from .parallel_strategy import DataParallelStrategy

    return DataParallelStrategy()


def training_strategy(parallel: bool) -> Strategy:
    """All ranks, unless each is to train a model of its own."""
    if not parallel and ranks.are_training():
        raise ValueError("fit: parallel=False is not possible while a DistributedDataParallel exists")
    return _on_all_ranks() if parallel else Strategy()


def scoring_strategy(model: Module, loader: Iterable) -> Strategy:
    """All ranks inside `fit`, for a DistributedDataParallel, and for a loader with a DistributedSampler."""
    is_wrapped = ranks.are_training() and any(vars(module).get("_replica") for module in model.modules())
    is_divided = isinstance(part := getattr(loader, "_part", None), DistributedSampler) and part.num_replicas > 1
    is_divided = is_divided or getattr(loader, "shard", None) is True
    return _on_all_ranks() if ranks.training.is_supervised or is_wrapped or is_divided else Strategy()
