import numpy as np
import pytest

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


@pytest.mark.parametrize("value", [0.0, -0.0, 2.0])
def test_wide_margins_keep_the_sign_of_their_zeros(draw, dtype, value):
    x = draw(2, 3, order=(0, 1))
    got, want = kernels.pad(x, dtype.type(value), widths=((5000, 1100),)), np.full((2, 6103), value, dtype)
    want[:, 5000:5003] = x
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("starts", [[8, 0, 4, 2, 6], [0, 2, 3, 6, 8], [0, 2, 4, 6, 9]])
def test_many_pieces_are_assembled_whether_or_not_they_overlap(draw, starts):
    total, pieces = draw(starts[-1] // 9 + 10, 7, order=(0, 1)), [draw(2, 7) for _ in starts]
    want = np.zeros_like(total)
    for start, piece in zip(starts, pieces, strict=True):
        want[start : start + 2] += piece
    kernels.assemble_into(total, [total[start : start + 2] for start in starts], pieces)
    np.testing.assert_array_equal(total, want)
