import numpy as np

from autodiff import kernels

SHAPES = [(37,), (1, 7), (5, 70), (2, 6, 35)]


def test_join_in_any_layout(draw):
    for shape in SHAPES * 2:
        for dim in range(-len(shape), 0):
            pieces = [draw(*shape), draw(*shape).take([], dim), np.flip(draw(*shape).take([0, 0, 0], dim))]
            np.testing.assert_array_equal(kernels.join(*pieces, dim=dim), np.concatenate(pieces, dim))


def test_pad_in_any_layout(draw, dtype):
    for shape in SHAPES * 2:
        x, widths = draw(*shape), ((0, 2), (19, 1))[-len(shape) :]
        want = np.pad(x, ((0, 0),) * (x.ndim - len(widths)) + widths, constant_values=1.5)
        np.testing.assert_array_equal(kernels.pad(x, dtype.type(1.5), widths=widths), want)


def test_flip_in_any_layout(draw):
    for shape in SHAPES * 4:
        for dims in (-1,), (-len(shape),), tuple(range(-len(shape), 0)):
            for x in draw(*shape), draw(*shape)[..., ::-2]:
                np.testing.assert_array_equal(kernels.flip(x, dims=dims), np.flip(x, dims))
