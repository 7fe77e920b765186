import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import tuning
from autodiff.kernels.reference import attention as reference
from autodiff.kernels.reference import matmul


@pytest.fixture(autouse=True)
def prefetching_small_heads_too(monkeypatch):
    """With no gap after a queue, the guard values show if it overflows."""
    monkeypatch.setattr(tuning, "FETCHED_HEADS_BYTES", 1000)
    monkeypatch.setattr(tuning, "GROUP_GAP", 0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked", [None, "pairs", "keys"])
@pytest.mark.parametrize(
    ("stack", "queries", "keys", "features", "outputs"),
    [
        ((), 1, 2, 1, 1),
        ((2, 3), 1, 70, 64, 20),
        ((3,), 5, 21, 70, 67),
        ((2, 3), 17, 9, 5, 7),
        ((2,), 70, 131, 16, 67),
        ((1, 2), 135, 66, 33, 4),
        ((), 400, 390, 3, 5),
    ],
)
def test_attention_and_its_gradients(draw, close, rng, causal, masked, stack, queries, keys, features, outputs):
    shapes = (queries, outputs), (queries, features), (keys, features), (keys, outputs)
    g, *inputs = (draw(*stack, *shape) for shape in shapes)
    mask = masked and draw(*((queries, keys) if masked == "pairs" else (*stack, 1, keys)))
    if masked:
        mask[rng.random(mask.shape) < 0.3] = -np.inf
        mask[..., 1:2, :] = -np.inf
    exact, options = [x.astype(np.float64) for x in inputs], {"scale": 0.3, "causal": causal}
    close(kernels.attention(*inputs, mask, **options), reference.attention(*exact, mask, **options))
    wanted = reference.attention_backward(g, *exact, mask, **options)
    for got, want in zip(kernels.attention_backward(g, *inputs, mask, **options), wanted, strict=True):
        close(got, want)


@pytest.mark.parametrize("hides_results", [False, True])
def test_masked_matmul(draw, close, rng, hides_results):
    a, b = draw(2, 3, 9, 21), draw(2, 3, 21, 19)
    mask = draw(2, 1, 9, 19 if hides_results else 21)
    mask[rng.random(mask.shape) < 0.5] = -np.inf
    if not hides_results:
        a[np.broadcast_to(mask == -np.inf, a.shape)] = 0
    b[rng.random(b.shape) < 0.02] = np.nan
    got, want = (side.masked_matmul(a, b, mask, hides_results=hides_results) for side in (kernels, matmul))
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    counted = ~np.isnan(want) & (mask != -np.inf if hides_results else True)
    close(got[counted], want[counted])
