import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import tuning
from autodiff.kernels.cpu import blocking
from autodiff.kernels.cpu.gemm.epilogue import Epilogue
from autodiff.kernels.cpu.gemm.matmul import add_linear
from autodiff.kernels.cpu.runtime import planner
from autodiff.kernels.reference import matmul as reference
from autodiff.ops.neural.epilogues import kernel_activation

SIZES = [0, 1, 2, 3, 5, 7, 8, 13, 16, 31, 33, 48, 64, 80, 127, 200]


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def test_random_shapes_and_layouts(draw, close, rng):
    for _ in range(150):
        m, n, k = rng.choice(SIZES, 3).tolist()
        stack_a, stack_b = [((), ()), ((2,), ()), ((3, 1), (2,))][rng.integers(3)]
        a, b = draw(*stack_a, m, k), draw(*stack_b, k, n)
        close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))


@pytest.mark.parametrize("orders", [((0, 1), (0, 1)), ((1, 0), (1, 0))])
def test_several_blocks_each_way(draw, close, orders):
    a, b = draw(301, 803, order=orders[0]), draw(803, 1301, order=orders[1])
    close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))


@pytest.mark.usefixtures("other_caches")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_blocks_of_other_caches(draw, close, order):
    a, b = draw(601, 803, order=order), draw(803, 811, order=order)
    close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 103), (6, 9), (42, 1), (37, 5), (13, 50), (17, 18)])
def test_few_rows_or_columns_against_a_transposed_matrix(draw, close, m, n):
    x, weight, bias = draw(3, m, 211, order=(0, 1, 2)), draw(n, 211, order=(0, 1)), draw(n)
    close(kernels.matmul(x, weight.T), reference.matmul(*wide(x, weight.T)))
    close(kernels.linear(x[0, ::-1], weight, bias), reference.linear(*wide(x[0, ::-1], weight, bias)))


def test_few_rows_against_a_wide_matrix(draw, close):
    a, b = draw(3, 1000, order=(0, 1)), draw(1000, 1301, order=(0, 1))
    close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))


def test_reversed_sliced_and_broadcast_operands(draw, close):
    a, b = draw(40, 60)[::-2, ::3], np.broadcast_to(draw(20, 1), (20, 37))
    close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))


def test_linear_and_its_gradients(draw, close, rng):
    for _ in range(60):
        m, n, k = rng.choice(SIZES, 3).tolist()
        leading = [(m,), (), (2, m)][rng.integers(3)]
        x, weight, bias, g = draw(*leading, k), draw(n, k), draw(n), draw(*leading, n)
        close(kernels.linear(x, weight, bias), reference.linear(*wide(x, weight, bias)))
        needs = (True, True, True)
        wanted = reference.linear_backward(*wide(g, x, weight), needs=needs)
        for got, want in zip(kernels.linear_backward(g, x, weight, needs=needs), wanted, strict=True):
            close(got, want)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 70, 90), (11, 37, 150), (70, 3, 90), (23, 70, 300), (200, 450, 401), (9, 17, 0)]
)
def test_an_epilogue_with_and_without_its_operands(draw, close, m, n, k):
    @planner
    def activated(plan, x, weight, bias, *operands):
        return add_linear(plan, x, weight, bias, Epilogue(kernel_activation("relu"), *operands))

    x, weight, skip = (draw(*shape, order=(0, 1)) for shape in ((m, k), (n, k), (m, n)))
    bias, slope, offset = draw(n), draw(n), draw(n)
    y = reference.linear(*wide(x, weight, bias))
    close(activated(x, weight, bias, None, None, None), np.maximum(y, 0))
    close(activated(x, weight, bias, slope, offset, skip), np.maximum(y * slope + offset + skip, 0))


@pytest.mark.parametrize("orders", [((0, 1, 2), (0, 1, 2)), ((0, 2, 1), (0, 2, 1)), ((1, 0, 2), (2, 1, 0))])
def test_prefetching_every_operand_stays_inside_the_queue(draw, close, monkeypatch, orders):
    monkeypatch.setattr(blocking, "READ_AHEAD_BYTES", 0)
    for name, value in {"FETCHED_WEIGHT_BYTES": 0, "FETCHED_USES": 10_000, "GROUP_GAP": 0}.items():
        monkeypatch.setattr(tuning, name, value)
    a, b = draw(4, 203, 770, order=orders[0]), draw(4, 770, 45, order=orders[1])
    close(kernels.matmul(a, b), reference.matmul(*wide(a, b)))
