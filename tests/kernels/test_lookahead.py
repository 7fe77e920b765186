"""The table from which idle workers learn which weight to prefetch."""

import numpy as np

import autodiff as ad
import nn.functional as F
from autodiff.kernels import tuning
from autodiff.kernels.portable import lookahead
from autodiff.kernels.portable.lookahead import ADDRESS, BYTES, CURRENT, NEXT, table


def test_the_links_follow_the_order_of_use_and_end_with_their_weights(monkeypatch, rng):
    monkeypatch.setattr(tuning, "LOOKAHEAD_LEAST_BYTES", 0)
    known, x = len(lookahead._rows), rng.standard_normal((1, 256), np.float32)
    weights = [ad.tensor(rng.standard_normal((256, 256), np.float32)) for _ in range(3)]
    for order in (0, 1, 2, 0), (2, 1, 0):
        for i in order:
            y = F.linear(ad.tensor(x), weights[i]) if i else ad.tensor(x) @ weights[i]
            np.testing.assert_allclose(y, x @ (weights[i].numpy().T if i else weights[i].numpy()), atol=1e-4)
        row = table[CURRENT]
        for i in order[-3:]:
            row = table[row + NEXT]
            assert (table[row + ADDRESS], table[row + BYTES]) == (weights[i].data_ptr(), weights[i].nbytes)
    del weights
    assert len(lookahead._rows) <= known
