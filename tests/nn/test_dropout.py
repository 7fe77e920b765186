import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff import kernels
from autodiff.kernels.reference import dropout as plain
from nn import functional as F


@pytest.fixture(autouse=True)
def seeded():
    ad.manual_seed(0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_mask_ignores_the_physical_order(rng, order, dtype):
    x, key = rng.standard_normal((3, 19, 23, 31)).astype(dtype), np.int32([5, -77])
    got = kernels.dropout(kernels.copy(x, order=order), key, p=0.3)
    np.testing.assert_array_equal(got, plain.dropout(x, key, p=0.3))


def test_elements_and_draws_are_independent():
    first, second = (F.dropout(ad.ones(200_000), 0.3).numpy() for _ in range(2))
    assert first.mean() == pytest.approx(1, abs=0.01) and (first == 0).mean() == pytest.approx(0.3, abs=0.005)
    for other in (second, *(np.roll(first, lag) for lag in (1, 2, 16, 1024, 65536))):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.01


def test_channels_drop_whole():
    y = nn.Dropout2d()(ad.ones(8, 8, 3, 3)).flatten(2)
    assert ad.equal(y.amax(2), y.amin(2)) and y.unique().tolist() == [0, 2]


@pytest.mark.parametrize("layer", [nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.3)])
def test_alpha_dropout_keeps_the_moments(layer):
    y = layer(ad.randn(200, 200, 2))
    assert abs(y.mean()) < 0.02 and abs(y.std() - 1) < 0.02


def test_extremes_evaluation_and_inplace():
    x = ad.ones(100)
    assert nn.Dropout().eval()(x) is x and F.dropout(x, 0) is x and not F.dropout(x, 1).any()
    assert F.dropout(x, inplace=True) is x and x.unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match="probability"):
        nn.Dropout(1.5)
