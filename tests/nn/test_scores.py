"""The scores of `fit` and `evaluate` are those of the whole data set in one batch, without its ignored labels."""

import functools
import math

import numpy as np
import pytest
from sklearn.metrics import jaccard_score

import autodiff as ad
import nn
import optim
from nn import functional as F
from nn.data import DataLoader, TensorDataset


def labelled(ignored, classes=4):
    """Scores (11, C, 5) and labels (11, 5). The first three items have no label that counts."""
    rng = np.random.default_rng(0)
    scores, labels = rng.standard_normal((11, classes, 5)), rng.integers(4, size=(11, 5))
    scores[:, :4] += 2
    labels[rng.random((11, 5)) < 0.4] = labels[:3] = ignored
    return scores, labels


def loader(scores, labels, size):
    return DataLoader(TensorDataset(ad.tensor(scores), ad.tensor(labels)), size)


@pytest.mark.parametrize("ignored", [-100, 255, 0, -1, 7])
@pytest.mark.parametrize(
    "make",
    [
        lambda ignored: nn.CrossEntropyLoss(ignore_index=ignored),
        lambda ignored: functools.partial(F.cross_entropy, ignore_index=ignored),
        lambda ignored: lambda z, y: 1 * F.nll_loss(z.mT.flatten(0, 1).log_softmax(1), y.ravel(), ignore_index=ignored),
        lambda ignored: lambda z, y: float(F.cross_entropy(z, y, ignore_index=ignored)),
    ],
)
def test_ignored_labels_are_in_no_score(torch, make, ignored):
    scores, labels = labelled(ignored)
    true, found = labels[labels != ignored], scores.argmax(1)[labels != ignored]
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor(labels), ignore_index=ignored).item()
    miou = jaccard_score(true, found, labels=np.unique(true), average="macro")
    expected = {"loss": loss, "miou": miou} | dict.fromkeys(["accuracy", "pixel_accuracy"], (true == found).mean())
    metrics = ["accuracy", "miou", "pixel_accuracy"]
    assert nn.evaluate(nn.Identity(), loader(scores, labels, 3), make(ignored), metrics) == pytest.approx(expected)


def two_means_and_more(F, z, y, weight):
    others = F.cross_entropy(z, y.clamp(min=0), weight) + z.square().mean() + weight.sum()
    return 0.5 * F.cross_entropy(z, y) + others


def sum_over_labels(F, z, y, weight):
    return F.cross_entropy(z, y, reduction="sum") / (y >= 0).sum().clamp(min=1)


def sum_over_items(F, z, y, weight):
    return F.cross_entropy(z, y, reduction="sum") / len(y)


def weighed(F, z, y, weight):
    nn.parallel.weigh(int((y > 0).sum()))
    return (z[:, 0] * (y > 0)).sum() / (y > 0).sum().clamp(min=1)


@pytest.mark.parametrize(
    ("formula", "compile"),
    [(two_means_and_more, True), *((x, False) for x in (two_means_and_more, sum_over_labels, sum_over_items, weighed))],
)
def test_the_mean_loss_does_not_depend_on_the_batch_size(torch, formula, compile):
    (scores, labels), weight, model = labelled(-100), np.array([1, 2, 0.5, 3]), nn.PReLU(init=1.0).double()
    expected = formula(torch.nn.functional, *map(torch.tensor, (scores, labels, weight))).item()
    loss, optimizer = functools.partial(formula, F, weight=ad.tensor(weight)), optim.SGD(model.parameters(), lr=0)
    options = {"validation": loader(scores, labels, 2), "metrics": ["accuracy"], "compile": compile, "progress": False}
    history = nn.fit(model, loader(scores, labels, 3), loss, optimizer, **options)
    assert history["loss"] + history["val_loss"] == pytest.approx([expected] * 2)
    right = (scores.argmax(1) == labels)[labels >= 0].mean()
    assert history["accuracy"] + history["val_accuracy"] == pytest.approx([right] * 2)


def test_compiled_losses_metrics_and_a_models_own_losses_count_by_their_labels():
    class Segmenter(nn.models.Segmenter):
        rank, ignore_index = 1, 0

        def segment(self, images):
            return {"out": images, "aux": 2 * images}

    scores, labels = labelled(0)
    loss = functools.partial(F.cross_entropy, ignore_index=0)
    for model, given, metrics in (
        (nn.Identity(), ad.compile(loss, fullgraph=True), ["accuracy"]),
        (nn.Identity(), loss, {"surprise": loss}),
        (Segmenter(4), None, ["accuracy", "miou"]),
    ):
        whole, parts = (nn.evaluate(model, loader(scores, labels, size), given, metrics) for size in (11, 3))
        assert parts == pytest.approx(whole)
        assert parts.get("accuracy") in (None, pytest.approx((scores.argmax(1) == labels)[labels != 0].mean()))


def test_accuracy_of_no_labels_is_nan():
    scores = nn.evaluate(nn.Identity(), [(ad.ones(2, 3), ad.tensor([-100, -100]))], F.cross_entropy, ["accuracy"])
    assert scores["loss"] == 0
    assert math.isnan(scores["accuracy"])


def test_a_label_that_one_loss_learns_from_is_scored():
    def loss(z, y):
        return F.cross_entropy(z, y, ignore_index=0) + F.cross_entropy(z, y)

    assert nn.evaluate(nn.Identity(), [(ad.eye(2), ad.tensor([0, 0]))], loss, ["accuracy"])["accuracy"] == 0.5


def test_255_is_a_class_among_many_if_the_loss_ignores_another_label():
    scores, labels = labelled(-1, classes=300)
    labels[labels == 3] = 255
    found = nn.evaluate(
        nn.Identity(), loader(scores, labels, 4), nn.CrossEntropyLoss(ignore_index=-1), ["accuracy", "pixel_accuracy"]
    )
    assert [found["accuracy"], found["pixel_accuracy"]] == pytest.approx(
        [(scores.argmax(1) == labels)[labels >= 0].mean()] * 2
    )


def test_ignored_objects_and_segments_are_not_missed():
    def loss(found, true):
        return F.cross_entropy(ad.ones(1, 2), ad.tensor([0]), ignore_index=9)

    true = {
        "boxes": ad.tensor([[0.0, 0, 5, 5], [9, 9, 20, 20]]),
        "labels": ad.tensor([1, 9]),
        "panoptic": ad.tensor([[[1, 9]], [[1, 1]]]),
    }
    found = {
        "boxes": true["boxes"][:1],
        "labels": ad.tensor([1]),
        "scores": ad.ones(1),
        "panoptic": ad.ones(2, 1, 2).long(),
    }
    scores = nn.evaluate(nn.Identity(), [([found], [true])], loss, ["map", "pq"])
    assert (scores["map"], scores["pq"]) == pytest.approx((1, 1))


def test_a_missing_target_that_a_mask_hides_stays_hidden_in_fit():
    ad.manual_seed(0)
    model, x, y = nn.Linear(2, 1), ad.randn(4, 2), ad.tensor([[1], [math.nan], [2], [3]])
    known = y[:, 0].isfinite()
    (expected,) = ad.autograd.grad(F.mse_loss(model(x[known]), y[known]), model.weight)

    def loss(output, y):
        return ad.where(y.isfinite(), F.mse_loss(output, y, reduction="none"), 0).sum() / 3

    nn.fit(model, [(x, y)], loss, optim.SGD(model.parameters(), 0), progress=False)
    np.testing.assert_allclose(model.weight.grad.numpy(), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("outer", [lambda loss: loss, ad.sqrt])
def test_a_compiled_step_scores_as_an_eager_one(outer):
    scores, labels = (ad.tensor(x) for x in (np.random.default_rng(0).random((20, 3)), np.arange(20) ** 2 % 7 % 3))

    def losses(compile):
        ad.manual_seed(0)
        model, loader = nn.Linear(3, 3).double(), DataLoader(TensorDataset(scores, labels), 4)
        loss = lambda z, y: outer(F.cross_entropy(z, y, ignore_index=0))  # noqa: E731
        return nn.fit(model, loader, loss, optim.SGD(model.parameters(), 0.1), 2, compile=compile, progress=False)[
            "loss"
        ]

    np.testing.assert_allclose(losses(True), losses(False), rtol=1e-10)
