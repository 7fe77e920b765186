import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels.reference import scans as reference

SHAPES = [(1,), (37,), (1, 1), (2, 9), (5, 1), (3, 4, 5), (1, 7, 2), (2, 2500, 3)]


def stepwise(a, b):
    states = [b[..., 0].astype(np.float64)]
    for i in range(1, b.shape[-1]):
        states.append(a[..., i] * states[-1] + b[..., i])
    return np.stack(states, -1)


@pytest.mark.parametrize("recurrence", [kernels.recurrence, reference.recurrence])
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrences_in_any_layout(draw, close, recurrence, reverse):
    along = (..., slice(None, None, -1 if reverse else 1))
    for shape in SHAPES * 4:
        a, b = draw(*shape), draw(*shape)
        close(recurrence(a, b, reverse=reverse)[along], stepwise(a[along], b[along]))
        close(recurrence(None, b, reverse=reverse)[along], b[along].cumsum(-1, np.float64))
        close(recurrence(a, None, reverse=reverse)[along], a[along].cumprod(-1, np.float64))


def test_recurrence_of_broadcast_and_sliced_inputs(draw, close):
    for x in np.broadcast_to(draw(1, 6), (5, 6)), np.broadcast_to(draw(5, 1), (5, 6)), draw(8, 9)[::-2, ::3]:
        close(kernels.recurrence(None, x, reverse=False), x.cumsum(-1, np.float64))


@pytest.mark.parametrize("product", [kernels.product, reference.product])
def test_products_with_and_without_each_element(draw, close, product):
    for shape in SHAPES * 3:
        x, gains = draw(*shape), draw(*shape[:-1], 1)
        x[abs(x) < 0.05] = 0
        close(product(x), x.prod(-1, np.float64, keepdims=True))
        others = [np.delete(x, i, -1).prod(-1, np.float64) for i in range(shape[-1])]
        close(product(x, gains), gains * np.stack(others, -1))
