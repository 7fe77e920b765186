"""Scoring a model on batches: the loss and metrics, averaged over items or accumulated over the data set."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.dtypes import DType
from autodiff.trees import map_leaves

from ..blocks import DenseLayer, StochasticDepth
from ..data.collate import is_image_with_mask
from ..data.labels import DEFAULT_IGNORE_INDEX, label_maps
from ..distributed import ranks
from ..layers import Bilinear, Embedding, EmbeddingBag, Linear, MultiheadAttention, RReLU
from ..layers.convolution import _ConvNd
from ..layers.dropouts import _Dropout
from ..layers.pooling import _StochasticPool
from ..layers.recurrent import _Recurrent
from ..metrics import Metric, metrics_by_score
from ..module import Module
from ..module.training_mode import Modes, frozen_modes, in_mode, modes_of, set_modes
from ..objective.terms import LossLog, expect_report, report
from ..utils.parametrizations import _SpectralNorm
from .precision import checked_precision, computing_in, for_metrics
from .scores import Means, accuracy, batch_means, no_means
from .strategy import Strategy, scoring_strategy

Metrics = Mapping[str, Callable | Metric] | Sequence[str | Callable | Metric]
# Layers that draw noise or update state in training mode. Those with weights do so under `spectral_norm`.
_MODE_DEPENDENT_LAYERS = (
    *(_Dropout, RReLU, _StochasticPool, StochasticDepth, DenseLayer, MultiheadAttention, _Recurrent),
    *(_SpectralNorm, Linear, Bilinear, Embedding, EmbeddingBag, _ConvNd),
)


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
    expect_report()
    if loss is not None:
        output = predict(model, x)
        report("loss", value := loss(output, y))
        return value, output
    parts: Any = model(*x, y) if type(x) is tuple else model(x, y)
    is_dict = isinstance(parts, Mapping)
    if not (is_dict and parts and all(getattr(part, "shape", None) == () for part in parts.values())):
        found = {k: getattr(v, "shape", v) for k, v in parts.items()} if is_dict else type(parts)
        raise TypeError(f"with loss=None, model(x, y) must return a dict of scalar losses, got {found}")
    if "lr" in parts or ("loss" in parts and len(parts) > 1):
        raise ValueError(f'"loss" is the sum of the losses, and "lr" the rate; rename the model\'s {list(parts)}')
    value = functools.reduce(operator.add, parts.values())
    for name, part in {**parts, "loss": value}.items():
        report(name, part)
    return value, parts


def count_items(y: Any, own_losses: bool) -> int:
    """The number of targets in a batch."""
    per_image = isinstance(y, list) and (own_losses or _is_per_image(y))
    return len(y) if per_image else (getattr(label_maps(y), "shape", None) or (1,))[0]


def scored_step(
    strategy: Strategy, step: Callable, x: Any, y: Any, metrics: dict[str, Callable], own_losses: bool
) -> Means:
    """Take a training `step(x, y)` that calls `compute_loss`, and give the scores of its whole batch."""
    items = strategy.start_batch(count_items(y, own_losses))
    with LossLog() as log:
        _, output = step(x, y)
    value, terms = log.losses["loss"]
    # A metric may raise on the output of a ruined model, which would hide the cause. A mean of nothing is no ruin.
    has_diverged = not math.isfinite(value) and all(term.count for term in terms)
    metrics = {} if has_diverged else metrics
    return batch_means(strategy, log, items, for_metrics(output) if metrics else output, y, metrics)


@contextlib.contextmanager
def _giving_losses(model: Module, frozen: Modes) -> Iterator[None]:
    """Training mode, in which a detector returns losses, but not for `frozen`, nor for layers such as batch norm."""
    before = modes_of(model)
    try:
        model.train()
        if all(module is not model for module, _ in frozen):  # a model that is frozen whole has to give them too
            set_modes(frozen)
        for module, _ in before:
            if isinstance(module, _MODE_DEPENDENT_LAYERS) or hasattr(module, "running_mean"):
                module.training = False
        yield
    finally:
        set_modes(before)


def _report_loss(log: LossLog, loss: Callable, output: Any, y: Any) -> None:
    try:
        value = log.recording(loss, output, y)
    except TypeError:  # it may convert a term to a number, which a tensor on the tape refuses
        value = loss(output, y)
    report("loss", value)


def _update(accumulator: Metric, output: Any, y: Any, ignored: set[int]) -> None:
    accumulator.ignored_by_loss = frozenset({DEFAULT_IGNORE_INDEX, *ignored})
    try:
        accumulator.update(output, y)
    finally:
        del accumulator.ignored_by_loss


def evaluate(
    model: Module, loader: Iterable, loss: Callable | None = None, metrics: Metrics = (), *, precision: DType = None
) -> dict[str, float]:
    """The mean "loss" and the metrics over a loader, in evaluation mode. The model is left in the mode that it had.

    Without `loss`, the model brings its own, as in `fit`, and metrics take a second pass over each batch. For a
    DistributedDataParallel, every rank must call it: they divide the work, and all get the scores of the whole.
    `precision` is as in `fit`.
    """
    named, dtype = named_metrics(metrics), checked_precision("evaluate", precision, model)
    functions, accumulators = batch_metrics(named), dict.fromkeys(m for m in named.values() if isinstance(m, Metric))
    # The scores of batches that the ranks have divided, and of those that are this rank's own.
    strategy, divided, own = scoring_strategy(model, loader), no_means(functions), no_means(functions)
    frozen = frozen_modes(model) if loss is None else []
    for accumulator in accumulators:
        accumulator.reset()
    with in_mode(model, training=False), ad.no_grad(), strategy.working():
        for x, y in map(split_batch, for_model(strategy.batches(loader), model)):
            step = ranks.training.step
            members, means = (Strategy(), own) if step.items is None else (strategy, divided)
            items = members.start_batch(count_items(y, loss is None))
            with LossLog() as log, computing_in(dtype):
                if loss is None:
                    with _giving_losses(model, frozen):
                        log.recording(compute_loss, model, None, x, y)
                    output = predict(model, (x, y) if _has_proposals(y) else x) if named else None
                else:
                    _report_loss(log, loss, output := predict(model, x), y)
            output = for_metrics(output) if named else output
            means.include(batch_means(members, log, items, output, y, functions))
            for accumulator in () if step.stand_in else accumulators:
                _update(accumulator, output, y, log.ignored_labels)
    for other in strategy.gather(vars(own)):
        divided.include(Means(**other))
    for accumulator in accumulators:
        strategy.pool(accumulator)
    scores, computed = divided.result(), {accumulator: accumulator.compute() for accumulator in accumulators}
    return scores | {name: computed[metric][name] for name, metric in named.items() if name not in functions}
