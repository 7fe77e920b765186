"""Scoring a model on batches: the loss and metrics, averaged over items."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor
from nn.module import Module

Metrics = Mapping[str, Callable] | Sequence[str | Callable]


def accuracy(output: Tensor, y: Any) -> float:
    """The share of labels (N, ...) that have the highest of the scores (N, C, ...)."""
    if output.ndim < 2 or output.shape[1] < 2 or output.shape[:1] + output.shape[2:] != y.shape:
        raise ValueError(f"accuracy: needs scores (N, C, ...) and labels (N, ...), got {output.shape} and {y.shape}")
    return float((output.numpy().argmax(1) == ad.as_tensor(y).numpy()).mean())


def named_metrics(metrics: Metrics) -> dict[str, Callable]:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        given: Sequence = [metrics] if isinstance(metrics, str) else metrics
        functions = [accuracy if metric == "accuracy" else metric for metric in given]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in functions]
    named = dict(pairs)
    if len(named) < len(pairs) or not all(map(callable, named.values())) or named.keys() & {"loss", "lr"}:
        raise ValueError(f'metrics must be "accuracy" or functions, each with a name of its own, got {metrics!r}')
    return named


def split_batch(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise TypeError(f"a batch must be (input, target) or (*inputs, target), got a {type(batch).__name__}")
    return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]


def predict(model: Module, x: Any) -> Any:
    return model(*x) if type(x) is tuple else model(x)


@dataclasses.dataclass
class Means:
    """Running means of the loss and the metrics, in which a batch counts by its number of targets."""

    sums: dict[str, float]
    items: int = 0
    batches: int = 0

    def add(self, loss: float, output: Any, y: Any, metrics: dict[str, Callable]) -> None:
        size = (getattr(y, "shape", None) or (1,))[0]
        self.items += size
        self.batches += 1
        self.sums["loss"] += loss * size
        if metrics:
            with ad.no_grad():
                for name, metric in metrics.items():
                    self.sums[name] += float(metric(output, y)) * size

    def result(self) -> dict[str, float]:
        if not self.items:
            raise ValueError("the loader gave no batches: it is empty, or an iterator that is used up")
        return {name: total / self.items for name, total in self.sums.items()}


def no_means(metrics: Iterable[str]) -> Means:
    return Means(dict.fromkeys(["loss", *metrics], 0.0))


@contextlib.contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def evaluate(model: Module, loader: Iterable, loss: Callable, metrics: Metrics = ()) -> dict[str, float]:
    """The mean "loss" and metrics over a loader, in evaluation mode. The model is left in the mode that it had."""
    named = named_metrics(metrics)
    means = no_means(named)
    with in_mode(model, training=False), ad.no_grad():
        for x, y in map(split_batch, loader):
            output = predict(model, x)
            means.add(float(loss(output, y)), output, y, named)
    return means.result()
