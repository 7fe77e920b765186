import math

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F

SCORES, OTHERS = np.random.default_rng(0).standard_normal((2, 4, 3))
SHARES, LABELS, SIGNS = 1 / (1 + np.exp(OTHERS)), np.array([0, 2, 1, 2]), np.array([1.0, -1, -1, 1])
WEIGHT = np.array([0.5, 1, 2])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("MSELoss", {}, [SCORES, OTHERS]),
        ("L1Loss", {}, [SCORES, OTHERS]),
        ("SmoothL1Loss", {"beta": 0.5}, [SCORES, OTHERS]),
        ("HuberLoss", {"delta": 0.5}, [SCORES, OTHERS]),
        ("PoissonNLLLoss", {"full": True}, [SCORES, 3 * SHARES]),
        ("GaussianNLLLoss", {"eps": 0.4}, [SCORES, OTHERS, SHARES]),
        ("CrossEntropyLoss", {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1}, [SCORES, LABELS]),
        ("NLLLoss", {"weight": WEIGHT, "ignore_index": 1}, [SCORES, LABELS]),
        ("BCELoss", {"weight": WEIGHT}, [SHARES, SHARES.round()]),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHT}, [SCORES, SHARES]),
        ("SoftMarginLoss", {}, [SCORES, np.sign(OTHERS)]),
        ("HingeEmbeddingLoss", {"margin": 2.0}, [SCORES, np.sign(OTHERS)]),
        ("MarginRankingLoss", {"margin": 0.5}, [SCORES[:, 0], OTHERS[:, 0], SIGNS]),
        ("CosineEmbeddingLoss", {"margin": -0.5}, [SCORES, OTHERS, SIGNS]),
        ("MultiMarginLoss", {"weight": WEIGHT, "p": 2}, [SCORES, LABELS]),
        ("TripletMarginLoss", {"p": 1}, [SCORES, OTHERS, SHARES]),
        ("TripletMarginWithDistanceLoss", {"swap": True}, [SCORES, OTHERS, SHARES]),
    ],
)
def test_matches_pytorch(torch, name, options, inputs, reduction):
    found = []
    for lib in (ad, torch):
        given = {key: lib.tensor(value) if value is WEIGHT else value for key, value in options.items()}
        layer, x = getattr(lib.nn, name)(**given, reduction=reduction), lib.tensor(inputs[0], requires_grad=True)
        loss = layer(x, *map(lib.tensor, inputs[1:]))
        loss.sin().sum().backward()
        found.append((loss.tolist(), x.grad.tolist(), list(layer.state_dict())))
    for got, want in zip(found[0][:2], found[1][:2], strict=True):
        np.testing.assert_allclose(got, want, atol=1e-9, strict=True)
    assert found[0][2] == found[1][2]


def test_extreme_logits():
    x = ad.tensor([0.0, -200, 200], requires_grad=True)
    losses = F.binary_cross_entropy_with_logits(x, ad.zeros(3), reduction="none")
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([math.log(2), 0, 200]) and x.grad.tolist() == [0.5, 0, 1]
    assert ad.autograd.grad(F.sigmoid_focal_loss(x, ad.zeros(3), gamma=0.5).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss, F.softmax_focal_loss])
def test_ignored_and_bad_labels(loss):
    x = ad.ones(2, 3, requires_grad=True)
    value = loss(x, ad.tensor([-100, -100]))
    value.backward()
    assert value.item() == 0 and not x.grad.any()
    for label in (3, -1):
        with pytest.raises(IndexError, match=f"{label} is out of range"):
            loss(x, ad.tensor([0, label]))


@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.huber_loss, F.binary_cross_entropy, F.kl_div])
def test_targets_do_not_broadcast(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(ad.ones(3, 1), ad.ones(3))


def test_losses_with_parameters_and_several_tasks():
    x, labels = ad.tensor(SCORES).float(), ad.tensor(LABELS)
    assert ad.allclose(nn.CenterLoss(3, 3)(x, labels), x.square().sum(1).mean())
    head = nn.LargeMarginSoftmaxLoss(3, 3, margin=1)
    assert ad.allclose(head(x, labels), F.cross_entropy(head.logits(x), labels), atol=1e-6)
    both, single = nn.MultiTaskLoss([F.cross_entropy] * 2, [1, 0.3]), F.cross_entropy(x, labels)
    assert ad.allclose(both((x, x), labels), 1.3 * single) and ad.allclose(both((x, None), labels), single)
