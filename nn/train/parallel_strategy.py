"""How the ranks agree in `fit` and `evaluate`."""

import contextlib
import json
import numbers
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autodiff import Tensor, optim

from ..data.sharding import OTHER_BATCHES
from ..distributed import ranks
from ..metrics import Metric
from ..module import Module
from ..parallel import collectives
from ..parallel.replicas import Replica
from .strategy import Strategy


class DataParallelStrategy(Strategy):
    """All ranks, led by rank 0."""

    divides = True

    def __init__(self) -> None:
        self.world = ranks.world()
        self.is_main = self.world.rank == 0

    @contextlib.contextmanager
    def training(self, model: Module, optimizer: optim.Optimizer, settings: tuple) -> Iterator[None]:
        if isinstance(optimizer, optim.Newton):
            raise TypeError("fit: Newton finds its own derivatives, which ranks cannot average; use LBFGS")
        groups = optimizer.param_groups
        options = [{key: value for key, value in group.items() if isinstance(value, numbers.Real)} for group in groups]
        unlike = "with other settings or learning rates; to train a separate model on each, pass parallel=False"
        self.world.rendezvous("starting fit", (settings, type(optimizer).__name__, options), unlike)
        averaged = {id(x) for replica in ranks.training.replicas for x in replica.parameters}
        trained = {id(x): x for x in (*model.parameters(), *(x for group in groups for x in group["params"]))}
        with contextlib.ExitStack() as stack:
            if others := [x for key, x in trained.items() if key not in averaged]:
                stack.callback(Replica(model, others, broadcast_buffers=len(others) == len(trained)).close)
            stack.enter_context(self.working())
            yield

    def start_batch(self, items: int) -> int:
        step = ranks.training.step
        counts = self.world.rendezvous("starting a batch", step.tag, f"not the same one: {OTHER_BATCHES}", items)
        if step.items is None and sum(counts):
            step.items, step.own_items = sum(counts), items
            step.share = items / sum(counts) if step.share is None else step.share
        return super().start_batch(items)

    def any(self, flag: bool) -> bool:
        return any(self.world.rendezvous("asking whether to stop", length=flag))

    def gather(self, value: Any) -> list:
        return [*map(json.loads, self.world.gather("pooling scores", json.dumps(value).encode()))]

    def average(self, loss: Tensor) -> Tensor:
        return collectives.average(loss)

    def pool(self, metric: Metric) -> None:
        states = collectives.gather(metric.state())
        metric.reset()
        for state in states:
            metric.merge(state)

    def read(self, path: Path) -> dict[str, Any] | None:
        return collectives.broadcast(super().read(path) if self.is_main else None)

    def wait(self) -> None:
        collectives.barrier()
