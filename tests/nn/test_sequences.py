"""Bags of embeddings and the CTC loss, against PyTorch."""

import numpy as np
import pytest

import autodiff as ad
import nn

INDICES = [1, 4, 1, 0, 2, 2, 3, 4]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("offsets", "options"),
    [(None, {}), ([0, 3, 3, 4], {"padding_idx": -5}), ([0, 2, 8], {"include_last_offset": True, "max_norm": 1.0})],
)
def test_bags_match_pytorch(torch, rng, mode, offsets, options):
    table, shares, found = rng.normal(size=(5, 3)), rng.normal(size=8), []
    for lib in (ad, torch):
        layer = lib.nn.EmbeddingBag.from_pretrained(lib.tensor(table), freeze=False, mode=mode, **options)
        indices = lib.tensor(INDICES).reshape((-1,) if offsets else (2, 4))
        weights = lib.tensor(shares).reshape(indices.shape) if mode == "sum" else None
        y = layer(indices, offsets and lib.tensor(offsets), weights)
        y.sin().sum().backward()
        found.append(np.concatenate([y.detach().numpy(), layer.weight.grad.numpy()]))
    np.testing.assert_allclose(*found, atol=1e-9)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "targets", "lengths", "options"),
    [
        ((6, 3, 4), [[1, 1, 2], [3, -1, -1], [0, 0, 0]], ([6, 4, 2], [3, 1, 0]), {}),
        ((6, 2, 4), [0, 0, 0, 2, 1], ([4, 5], [3, 2]), {"blank": 3, "zero_infinity": True}),
        ((5, 4), [2, 1], ([5], [2]), {}),
        ((40, 2, 4), [[1, 2, 2, 3] * 5] * 2, ([40, 23], [20, 9]), {}),
    ],
)
def test_ctc_matches_pytorch(torch, rng, shape, targets, lengths, options, reduction):
    scores, found = rng.normal(size=shape), []
    for lib in (ad, torch):
        x = lib.tensor(scores, requires_grad=True)
        loss = lib.nn.CTCLoss(reduction=reduction, **options)(x.log_softmax(-1), lib.tensor(targets), *lengths)
        loss.sum().backward()
        found.append((loss.detach().numpy(), x.grad.numpy()))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9, strict=True)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="offsets must rise"):
        nn.EmbeddingBag(5, 2)(ad.tensor(INDICES), ad.tensor([0, 5, 3]))
    with pytest.raises(IndexError, match="input lengths: 9"):
        nn.CTCLoss()(ad.zeros(4, 1, 3), ad.tensor([[1]]), [9], [1])
    with pytest.raises(ValueError, match="blank"):
        nn.CTCLoss()(ad.zeros(4, 1, 3), ad.tensor([[0]]), [4], [1])
