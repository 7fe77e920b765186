import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.reference import pooling as reference
from autodiff.kernels.windows import adaptive_windows, sliding_windows


def random_settings(rng, rank):
    kernel = rng.integers(1, 5, rank)
    settings = rng.integers(1, [40, 12, 7][rank - 1], rank), kernel, rng.integers(1, 5, rank)
    settings += rng.integers(kernel // 2 + 1), rng.choice([1, 1, 2, 3, 4], rank)
    return [tuple(item.tolist()) for item in settings]


def random_windows(rng, count):
    while count:
        rank = rng.integers(1, 4)
        settings, (ceil_mode, padded) = random_settings(rng, rank), (rng.random(2) < 0.5).tolist()
        try:
            yield sliding_windows(*settings, ceil_mode=ceil_mode, count_include_pad=padded)
        except ValueError:
            continue
        yield adaptive_windows(settings[0], rng.integers(6, size=rank).tolist())
        yield sliding_windows(np.multiply(settings[1], 3).tolist(), settings[1], settings[1], [0] * rank)
        count -= 1


def test_random_windows(draw, close, rng):
    for windows in random_windows(rng, 50):
        leading = rng.choice([0, 1, 1, 2, 3]), rng.choice([1, 3, 16, 37])
        x, g = draw(*leading, *windows.input_shape), draw(*leading, *windows.output_shape)
        close(kernels.avg_pool(x, windows=windows), reference.avg_pool(x.astype(float), windows=windows))
        want = reference.avg_pool_backward(g.astype(float), windows=windows)
        close(kernels.avg_pool_backward(g, windows=windows), want)
        x[...] = np.where(x > 2, np.nan, np.where(x < -0.5, -np.inf, x.round()))
        (y, positions), wanted = kernels.max_pool(x, windows=windows), reference.max_pool(x, windows=windows)
        np.testing.assert_array_equal(y, wanted[0], strict=True)
        np.testing.assert_array_equal(positions, wanted[1], strict=True)
        want = reference.max_pool_backward(g.astype(float), positions, windows=windows)
        close(kernels.max_pool_backward(g, wanted[1], windows=windows), want)


def test_windows_lie_where_pytorch_puts_them(torch, rng):
    functional, compared = torch.nn.functional, 0
    for _ in range(150):
        (shape, *settings, dilation), (ceil, padded) = random_settings(rng, 2), (rng.random(2) < 0.5).tolist()
        x, divisor = torch.from_numpy(rng.standard_normal((1, 2, *shape))), [None, 5][rng.integers(2)]
        got = reference.avg_pool(x.numpy(), windows=adaptive_windows(shape, settings[0]))
        np.testing.assert_allclose(got, functional.adaptive_avg_pool2d(x, settings[0]).numpy())
        try:
            want = functional.max_pool2d(x, *settings, dilation, ceil_mode=ceil, return_indices=True)
        except RuntimeError:
            want = None
        if want is None or want[0].isinf().any():
            with pytest.raises(ValueError, match="pooling"):
                sliding_windows(shape, *settings, dilation, ceil_mode=ceil)
            continue
        got = reference.max_pool(x.numpy(), windows=sliding_windows(shape, *settings, dilation, ceil_mode=ceil))
        np.testing.assert_array_equal(got, [item.numpy() for item in want])
        windows = sliding_windows(shape, *settings, ceil_mode=ceil, count_include_pad=padded, divisor_override=divisor)
        want = functional.avg_pool2d(x, *settings, ceil, padded, divisor)
        np.testing.assert_allclose(reference.avg_pool(x.numpy(), windows=windows), want.numpy())
        compared += 1
    assert compared > 50


def test_the_first_of_equals_wins_even_at_minus_infinity(dtype):
    windows = sliding_windows([6], [2], [2], [0])
    y, positions = kernels.max_pool(np.array([[[-np.inf, -np.inf, 3, 4, 6, 6]]], dtype), windows=windows)
    assert y.ravel().tolist() == [-np.inf, 4, 6]
    dx = kernels.max_pool_backward(np.broadcast_to(dtype.type(1), y.shape), positions, windows=windows)
    assert dx.ravel().tolist() == [1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize("settings", [(4, 0, 1, 0), (4, 2, 0, 0), (4, 2, 1, 2), (4, 2, 1, -1), (2, 3, 1, 0)])
def test_unfit_windows_raise(settings):
    with pytest.raises(ValueError, match=f"size {settings[0]}, kernel_size {settings[1]}"):
        sliding_windows(*([value] for value in settings))
