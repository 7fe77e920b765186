"""Scoring a model on batches: the loss and metrics, averaged over items or accumulated over the data set."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.transforms.trees import map_leaves
from nn import ranks
from nn.data.collate import is_image_with_mask
from nn.labels import label_maps
from nn.metrics import Metric, metrics_by_score
from nn.modes import frozen_modes, giving_losses, in_mode
from nn.module import Module
from nn.team import Team, scoring_team

Metrics = Mapping[str, Callable | Metric] | Sequence[str | Callable | Metric]


def accuracy(output: Any, y: Any) -> float:
    """The share of labels (N, ...) that have the highest of the scores (N, C, ...)."""
    output, y = output["out"] if isinstance(output, Mapping) else output, label_maps(y)
    if isinstance(output, list):
        raise ValueError('accuracy: needs one tensor of scores; for images of several sizes, use "pixel_accuracy"')
    if output.ndim < 2 or output.shape[1] < 2 or output.shape[:1] + output.shape[2:] != y.shape:
        raise ValueError(f"accuracy: needs scores (N, C, ...) and labels (N, ...), got {output.shape} and {y.shape}")
    if output.is_cuda:
        return (output.argmax(1) == y).double().mean().item()
    return float((output.numpy().argmax(1) == ad.as_tensor(y).numpy()).mean())


def named_metrics(metrics: Metrics) -> dict[str, Any]:
    """Each score's function of a batch, or the `Metric` that accumulates it."""
    pairs: list[tuple[str, Any]] = []
    if isinstance(metrics, Mapping):
        pairs += metrics.items()
    else:
        known = {"accuracy": accuracy, **metrics_by_score()}
        for metric in [metrics] if isinstance(metrics, str) else metrics:
            if isinstance(metric, str):
                if metric not in known:
                    raise ValueError(f"metrics: {metric!r} is none of {', '.join(known)}")
                pairs.append((metric, known[metric]))
            elif isinstance(metric, Metric):
                pairs += [(name, metric) for name in metric.scores]
            else:
                pairs.append((getattr(metric, "__name__", type(metric).__name__), metric))
    named = dict(pairs)
    usable = all(name in metric.scores if isinstance(metric, Metric) else callable(metric) for name, metric in pairs)
    if len(named) < len(pairs) or not usable or named.keys() & {"loss", "lr"}:
        raise ValueError(f"metrics must be known scores or functions, each with a name of its own, got {metrics!r}")
    return named


def batch_metrics(named: dict[str, Any]) -> dict[str, Callable]:
    """Those that score each batch by itself."""
    return {name: metric for name, metric in named.items() if not isinstance(metric, Metric)}


def _is_per_image(y: Any) -> bool:
    """Whether these are a detector's targets, a dict for each image."""
    return isinstance(y, list | tuple) and all(isinstance(target, Mapping) for target in y)


def _has_proposals(y: Any) -> bool:
    """Whether these targets hold regions, which a detector reads when it predicts too."""
    return _is_per_image(y) and any("proposals" in target for target in y)


def _is_zipped(x: Any, y: Any) -> bool:
    """Whether these are images and their targets as `tuple(zip(*items))` gives them, and not a model's arguments."""
    if type(x) is not tuple:
        return False
    if _is_per_image(y):
        return True
    return type(y) is tuple and len(x) == len(y) and all(map(is_image_with_mask, zip(x, y, strict=True)))


def for_model(batches: Iterable, model: Module) -> Iterable:
    """The batches, with their tensors on the GPU if the model's parameters are."""
    if not any(parameter.is_cuda for parameter in model.parameters()):
        return batches
    return (map_leaves(lambda x: x.cuda() if isinstance(x, Tensor) else x, batch) for batch in batches)


def split_batch(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise TypeError(f"a batch must be (input, target) or (*inputs, target), got a {type(batch).__name__}")
    if len(batch) == 2 and _is_zipped(*batch):
        return list(batch[0]), list(batch[1])
    return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]


def predict(model: Module, x: Any) -> Any:
    return model(*x) if type(x) is tuple else model(x)


def compute_loss(model: Module, loss: Callable | None, x: Any, y: Any) -> tuple[Tensor, Any]:
    """The loss and the model's output. Without `loss`, that output is the model's own dict of losses."""
    if loss is not None:
        output = predict(model, x)
        return loss(output, y), output
    parts: Any = model(*x, y) if type(x) is tuple else model(x, y)
    if not (
        isinstance(parts, Mapping) and parts and all(getattr(part, "shape", None) == () for part in parts.values())
    ):
        found = {k: getattr(v, "shape", v) for k, v in parts.items()} if isinstance(parts, Mapping) else type(parts)
        raise TypeError(f"with loss=None, model(x, y) must return a dict of scalar losses, got {found}")
    if "lr" in parts or ("loss" in parts and len(parts) > 1):
        raise ValueError(f'"loss" is the sum of the losses, and "lr" the rate; rename the model\'s {list(parts)}')
    return functools.reduce(operator.add, parts.values()), parts


def count_items(y: Any, own_losses: bool) -> int:
    """The number of targets in a batch."""
    per_image = isinstance(y, list) and (own_losses or _is_per_image(y))
    return len(y) if per_image else (getattr(label_maps(y), "shape", None) or (1,))[0]


@dataclasses.dataclass
class Means:
    """Running means of the loss and the metrics, in which a batch counts by its number of targets."""

    sums: dict[str, float]
    items: float = 0
    batches: int = 0

    def add(self, loss: float, output: Any, y: Any, metrics: dict[str, Callable], parts: Mapping | None = None) -> None:
        """`parts` are the losses that `loss` is the sum of, for a model that has its own."""
        step = ranks.training.step
        self.batches += 1
        if step.stand_in:
            return
        size = count_items(y, parts is not None) if step.items is None else step.own_items
        self.items += size
        # A rank's loss may count by something else than its items, and is then NaN if it counts for nothing.
        if weight := size if step.items is None or step.share is None else step.share * step.items:
            for name, value in ({name: part.item() for name, part in (parts or {}).items()} | {"loss": loss}).items():
                self.sums[name] = self.sums.get(name, 0.0) + value * weight
        if metrics:
            with ad.no_grad():
                for name, metric in metrics.items():
                    self.sums[name] += float(metric(output, y)) * size

    def pooled(self, team: Team) -> "Means":
        """The means over the items of all the team's members, who have each had a part of every batch."""
        pooled = Means({})
        for other in team.gather(vars(self)):
            pooled.include(Means(**other))
        pooled.batches = self.batches
        return pooled

    def include(self, other: "Means") -> None:
        """Add further batches."""
        self.items += other.items
        self.batches += other.batches
        for name, total in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + total

    def result(self) -> dict[str, float]:
        if not self.items:
            raise ValueError("the loader gave no batches: it is empty, or an iterator that is used up")
        return {name: total / self.items for name, total in self.sums.items()}


def no_means(metrics: Iterable[str]) -> Means:
    return Means(dict.fromkeys(["loss", *metrics], 0.0))


def evaluate(model: Module, loader: Iterable, loss: Callable | None = None, metrics: Metrics = ()) -> dict[str, float]:
    """The mean "loss" and the metrics over a loader, in evaluation mode. The model is left in the mode that it had.

    Without `loss`, the model brings its own, as in `fit`, and metrics take a second pass over each batch. For a
    DistributedDataParallel, every rank must call it: they divide the work, and all get the scores of the whole.
    """
    named = named_metrics(metrics)
    functions, accumulators = batch_metrics(named), dict.fromkeys(m for m in named.values() if isinstance(m, Metric))
    means, team = no_means(functions), scoring_team(model, loader)
    frozen = frozen_modes(model) if loss is None else []
    for accumulator in accumulators:
        accumulator.reset()
    with in_mode(model, training=False), ad.no_grad(), team.working():
        for x, y in map(split_batch, for_model(team.batches(loader), model)):
            if ranks.training.step.items is not None:
                team.weigh(loss, y, ranks.training.step.own_items)
            if loss is None:
                with giving_losses(model, frozen):
                    value, parts = compute_loss(model, None, x, y)
                output = predict(model, (x, y) if _has_proposals(y) else x) if named else None
            else:
                (value, output), parts = compute_loss(model, loss, x, y), None
            means.add(float(value), output, y, functions, parts)
            for accumulator in () if ranks.training.step.stand_in else accumulators:
                accumulator.update(output, y)
    for accumulator in accumulators:
        team.pool(accumulator)
    scores, computed = means.pooled(team).result(), {accumulator: accumulator.compute() for accumulator in accumulators}
    return scores | {name: computed[metric][name] for name, metric in named.items() if name not in functions}
