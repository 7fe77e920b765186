"""torchmetrics under the alias: every metric that needs no model or further package, domain by domain."""

import importlib
import inspect
import warnings

import pytest

from tests.libraries.harness import compare, randint, randn

DOMAINS = "classification regression image audio clustering nominal retrieval segmentation detection shape text"
# Values for the options that have no default, or whose default does not fit the data below.
OPTIONS = {
    "task": "multiclass", "num_classes": 3, "num_labels": 3, "num_groups": 2, "beta": 2.0, "min_recall": 0.5,
    "min_precision": 0.5, "min_sensitivity": 0.5, "min_specificity": 0.5, "p": 3, "threshold": 0.5,
    "things": {0}, "stuffs": {1, 2}, "input_format": "index", "betas": (0.4, 0.6), "data_range": 1.0,
}  # fmt: skip
# By line: those that need a model, a corpus or a further package; and those whose value
# depends on the order in which `argsort` leaves ties, which PyTorch does not define.
LEFT_OUT = """
    Inception Perceptual ARNIQA DeepImage BERT InfoLM ROUGE SQuAD ClusterAccuracy MeanAveragePrecision
    LogAUC
"""
SENTENCES = ["the cat sat on the mat", "a dog barks"], ["the cat is on the mat", "the dog barks loudly"]


def boxes():
    import torch

    corners = randn(3, 2).abs() * 5
    return [{"boxes": torch.cat([corners, corners + 9], 1), "scores": randn(3).sigmoid(), "labels": randint(2, 3)}]


def inputs(domain, name):
    """One batch for a metric."""

    def among(parts):
        return any(part in name for part in parts.split())

    if domain == "classification":
        if among("Binary"):
            return randn(40).sigmoid(), randint(2, 40), *[randint(2, 40)] * among("Group Fairness")
        return (randn(40, 3).sigmoid(), randint(2, 40, 3)) if among("Multilabel") else (randn(40, 3), randint(3, 40))
    if domain == "regression":
        shape = (20, 3) if among("Cosine Divergence Continuous") else (20,)
        return randn(*shape).sigmoid(), randn(*shape[: 1 if among("Continuous") else 2]).sigmoid()
    if domain == "image":
        if among("SpatialDistortion QualityWithNo"):
            return randn(2, 3, 32, 32).sigmoid(), {
                "ms": randn(2, 3, 16, 16).sigmoid(),
                "pan": randn(2, 3, 32, 32).sigmoid(),
            }
        x = randn(2, 1 if among("Blocked") else 3, 48, 48)
        return (x,) if among("TotalVariation") else (x.sigmoid(), (x + randn(*x.shape) / 3).sigmoid())
    if domain == "audio":
        shape = (2, 9, 7, 2) if among("Complex") else (2, 2, 600)
        return randn(*shape), randn(*shape)
    if domain == "clustering" and among("Calinski Davies Dunn"):
        return randn(30, 4), randint(3, 30)
    if domain in ("clustering", "nominal"):
        return (randint(5, 10, 3),) if among("Fleiss") else (randint(3, 60), randint(3, 60))
    if domain == "retrieval":
        return randn(40).sigmoid(), randint(2, 40), randint(3, 40)
    if domain == "segmentation":
        return randint(3, 2, 12, 12), randint(3, 2, 12, 12)
    if domain == "detection":
        return (randint(3, 1, 2, 2, 2),) * 2 if among("Panoptic") else (boxes(), boxes())
    if domain == "shape":
        return randn(2, 9, 3), randn(2, 9, 3)
    if among("Perplexity"):
        return randn(2, 5, 7), randint(7, 2, 5)
    return SENTENCES[0], [[line] for line in SENTENCES[1]] if among("BLEU") else SENTENCES[1]


def made(kind):
    import torchmetrics

    if kind.__name__ == "PermutationInvariantTraining":
        return kind(torchmetrics.functional.signal_noise_ratio)
    if kind.__name__ == "BinaryFairness":
        return kind(2)
    constructor = kind.__new__ if "__new__" in vars(kind) else kind.__init__
    return kind(**{name: OPTIONS[name] for name in inspect.signature(constructor).parameters if name in OPTIONS})


def scores(kind, batches):
    """A metric's value on the first batch, and on both."""
    metric = made(kind)
    first = metric(*batches[0])
    metric.update(*batches[1])
    return first, metric.compute()


def sweep(domain):
    """The scores of each metric of a domain."""
    package, found = importlib.import_module(f"torchmetrics.{domain}"), {}
    for name in package.__all__:
        if not any(part in name for part in LEFT_OUT.split()):
            with warnings.catch_warnings(action="ignore"):
                found[name] = scores(getattr(package, name), [inputs(domain, name) for _ in range(2)])
    assert found
    return found


def combined():
    """Collections, wrappers, arithmetic, saving and gradients."""
    import copy

    import torch
    import torchmetrics as tm

    logits, labels, x, y = randn(40, 3), randint(3, 40), randn(20, 2).requires_grad_(), randn(20, 2)
    options = {"task": "multiclass", "num_classes": 3}
    group = tm.MetricCollection([tm.Accuracy(**options), tm.Recall(**options), tm.AUROC(**options)], prefix="val_")
    for part in zip(logits.chunk(2), labels.chunk(2), strict=True):
        group.update(*part)
    wrapped = [
        tm.ClasswiseWrapper(tm.F1Score(**options, average=None))(logits, labels),
        tm.MinMaxMetric(tm.Accuracy(**options))(logits, labels),
        (1 - tm.Accuracy(**options) * 2)(logits, labels),
        tm.MultioutputWrapper(tm.R2Score(), 2)(x, y),
        [kind()(y) for kind in (tm.MeanMetric, tm.SumMetric, tm.MaxMetric, tm.CatMetric, tm.RunningMean)],
    ]
    error = tm.MeanSquaredError().set_dtype(torch.float64)
    error.persistent(True)
    error(x, y).backward()
    pairwise = [getattr(tm.functional.pairwise, name)(x, y) for name in tm.functional.pairwise.__all__]
    return copy.deepcopy(group).compute(), wrapped, error.state_dict(), x.grad, pairwise


def test_metrics_combine():
    compare(combined, needs="torchmetrics")


@pytest.mark.large
@pytest.mark.parametrize("domain", DOMAINS.split())
def test_every_metric(domain):
    compare(sweep, domain, needs="torchmetrics")
