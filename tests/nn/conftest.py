import numpy as np
import pytest

import autodiff as ad
from autodiff.trees import leaves


@pytest.fixture
def like_pytorch(torch, rng, device):
    """like_pytorch(build, *shapes) compares `build(lib.nn)` on both: outputs, gradients and state, in both modes."""

    def check(build, *shapes, **kwargs):
        ours, theirs = build(ad.nn).double().to(device), build(torch.nn).double()
        ours.load_state_dict(theirs.state_dict())
        for training in (True, False):
            arrays, found = [rng.standard_normal(shape) for shape in shapes], []
            for lib, layer, place in ((ad, ours, device), (torch, theirs, "cpu")):
                inputs = [lib.tensor(array, device=place, requires_grad=True) for array in arrays]
                outputs = leaves(layer.train(training)(*inputs, **kwargs))
                sum(y.sin().sum() for y in outputs if y.requires_grad).backward()
                gradients = [x.grad for x in (*inputs, *layer.parameters())]
                found.append([x.detach().numpy() for x in (*outputs, *gradients, *layer.state_dict().values())])
            for got, want in zip(*found, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9, strict=True)

    return check
