"""The comparison itself: it passes on plain PyTorch code, and fails when it should."""

import numpy as np
import pytest

from tests.libraries.harness import compare, difference, randint, randn, same_weights


def training_step(width):
    import torch

    model = same_weights(torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 3)))
    loss = torch.nn.functional.cross_entropy(model(randn(5, 4)), randint(3, 5))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return {"loss": loss.item(), "weights": model.state_dict()}


def version():
    import torch

    return str(torch.__version__)


def test_a_step_agrees():
    compare(training_step, 6, tolerance=1e-6)


def test_the_two_runs_use_different_libraries():
    with pytest.raises(AssertionError, match="tapegrad"):
        compare(version)


@pytest.mark.parametrize("ours", [[1.0, 2.1], [1.0, np.nan], [1, 2], [[1.0, 2.0]]])
def test_a_difference_is_found(ours):
    with pytest.raises(AssertionError):
        difference({"x": np.array(ours)}, {"x": np.array([1.0, 2.0])}, 1e-3)
