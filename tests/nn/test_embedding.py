import numpy as np
import pytest

import autodiff as ad
import nn


@pytest.mark.parametrize("options", [{}, {"padding_idx": -2}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_options_match_pytorch(options, torch, rng):
    table = rng.standard_normal((4, 3))

    def run(lib):
        layer = lib.nn.Embedding.from_pretrained(lib.tensor(table), freeze=False, **options)
        rows = layer(lib.tensor([[2, 0, 2], [1, 2, 0]]))
        (rows * rows).sum().backward()
        return [x.detach().numpy() for x in (rows, layer.weight, layer.weight.grad)]

    for ours, theirs in zip(run(ad), run(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("index", [3, -1])
def test_an_index_out_of_range_is_named(index):
    with pytest.raises(IndexError, match=f"embedding: {index} is out of range"):
        nn.Embedding(3, 2)(ad.tensor([0, index]))
