"""What the tests of replays share."""

import numpy as np

import autodiff as ad
from autodiff.trees import leaves


def assert_close(got, want, tolerance=1e-9):
    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert ours.requires_grad == theirs.requires_grad
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance, strict=True)


def whole(function):
    return ad.compile(function, fullgraph=True)
