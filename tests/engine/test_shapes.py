"""What the table of ops cannot say of shape ops and products: errors, aliasing, layout and accuracy."""

import numpy as np
import pytest

import autodiff as ad
from autodiff.kernels import tuning
from autodiff.ops.shape.padding import pad


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.gather(1, ad.tensor([[3]])), IndexError, "gather: 3"),
        (lambda x: x.gather(1, ad.tensor([[-1]])), IndexError, "gather: -1"),
        (lambda x: x.gather(1, ad.zeros(3, 1).long()), ValueError, r"gather.*\(3, 1\)"),
        (lambda x: x.index_select(0, x[0]), TypeError, "index_select.*float32"),
        (lambda x: x.masked_select(x), TypeError, "masked_select.*float32"),
        (lambda x: x.scatter_reduce(0, x.long() * 0, x, "max"), ValueError, "'max'"),
        (lambda x: x.repeat(2), ValueError, r"repeat.*\(2,\)"),
        (lambda x: x.repeat_interleave(-1), ValueError, "repeat_interleave.*-1"),
        (lambda x: x.diagonal(0, 1, -1), ValueError, "diagonal.*same axis"),
        (lambda x: x.unfold(1, 4, 1), ValueError, "unfold.*4"),
        (lambda x: x.hsplit(2), ValueError, "hsplit.*2 equal"),
        (lambda x: x.mm(x), ValueError, r"mm.*\(2, 3\)"),
        (lambda x: pad(x, (3, 0), "reflect"), ValueError, "reflect padding of 3"),
        (lambda x: pad(x, (-2, -2)), ValueError, "pad: cannot remove"),
        (lambda x: pad(x, (1,)), ValueError, "pad: expected two"),
        (lambda x: ad.einsum("ij,jk", x, x), ValueError, "'j' has the lengths 3 and 2"),
        (lambda x: ad.einsum("ii", x[:1]), ValueError, "'i' has the lengths"),
        (lambda x: ad.einsum("ij->ik", x), ValueError, "'ik'"),
        (lambda x: ad.einsum("ij->ii", x), ValueError, "'ii'"),
        (lambda x: ad.einsum("i", x), ValueError, r"'i'.*\(2, 3\)"),
        (lambda x: ad.tensordot(x, x, 1), ValueError, "tensordot"),
        (lambda x: ad.cdist(x, x.T), ValueError, r"cdist.*\(3, 2\)"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(ad.ones(2, 3))


@pytest.mark.parametrize(
    "call",
    [
        *(lambda x: x.repeat(1, 1), lambda x: x.repeat_interleave(1), lambda x: x.flip([]), lambda x: x.roll(0)),
        *(lambda x: x.rot90(0), lambda x: x.diag(), lambda x: x[0, :1].repeat(3), lambda x: x.tril(9)),
        *(lambda x: pad(x, (0, 0)), lambda x: pad(x, (0, 0), "reflect"), lambda x: pad(x, (-1, 0), "circular")),
        *(lambda x: x.index_select(1, ad.tensor([0, 1])), lambda x: ad.einsum("ij,->ji", x, x[0, 0])),
        lambda x: x.index_add(1, ad.tensor([0, 1, 2]), x),
    ],
)
def test_copies_are_contiguous_and_their_own(call):
    x = ad.ones(2, 3)
    call(x).view(-1).zero_()
    assert x.numpy().all()


def test_strides_are_pytorchs(torch):
    for view in (lambda x: x, lambda x: x.mT[1:], lambda x: x.diagonal(), lambda x: x[:, :1].expand(2, 5, 4)):
        assert view(ad.ones(2, 4, 3).mT.clone()).stride() == view(torch.ones(2, 3, 4)).stride()


def test_padding_keeps_the_physical_order(rng):
    values = rng.random((2, 20, 20, 8), np.float32)
    padded = pad(ad.tensor(values).permute(0, 3, 1, 2).clone(), (1, 2, 3, 0), value=5)._array.transpose(0, 2, 3, 1)
    assert padded.flags.c_contiguous
    np.testing.assert_array_equal(padded, np.pad(values, [(0, 0), (3, 0), (1, 2), (0, 0)], constant_values=5))


def test_einsum_picks_an_order_that_fits_in_memory():
    vector = ad.ones(300_000, dtype=ad.float64)
    assert ad.einsum("i,j,k,j,k->i", *[vector] * 5)[0].item() == 300_000**2


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cdist_is_accurate_for_close_points_far_from_the_origin(p, dtype, rng, monkeypatch):
    monkeypatch.setattr(tuning, "DIFFERENCE_ELEMENTS", 1000)
    points = (1000 * rng.integers(1, 3, (70, 1)) + rng.random((70, 3)) / 100).astype(dtype)
    x = ad.tensor(points, requires_grad=True)
    distances = ad.cdist(x, x, p)
    exact = np.linalg.norm(points[:, None].astype(float) - points, p, -1)
    np.testing.assert_allclose(distances.numpy(), exact, rtol=1e-5 if dtype is np.float32 else 1e-12)
    distances.diagonal().sum().backward()
    assert not x.grad.numpy().any()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_large_gathers_and_their_bad_indices(dim, rng):
    values, index = rng.random((41, 43, 45)), rng.integers(41, size=(41, 43, 45))
    x = ad.tensor(values)
    np.testing.assert_array_equal(x.gather(dim, index).numpy(), np.take_along_axis(values, index, dim))
    np.testing.assert_array_equal(x.view(-1)[index - 20].numpy(), values.take(index - 20))
    for bad in (x.numel(), -x.numel() - 1):
        index[-1, -1, -1] = bad
        for read in (lambda: x.gather(dim, index), lambda: x.view(-1)[index]):
            with pytest.raises(IndexError, match=f"{bad} is out of range"):
                read()


def test_a_few_entries_of_a_large_tensor_add_up_their_gradients(rng, torch):
    values, index = rng.standard_normal((300, 200)), np.array([3, 150, 3])

    def gradient(lib):
        x, i = lib.tensor(values, requires_grad=True), lib.tensor(index)
        parts = x[i - 200], x[:, i], x.T[i], x[5:, ::2][:, i // 2], x.gather(1, i.expand(300, 3))
        sum(part.square().sum() for part in parts).backward()
        return x.grad.numpy()

    np.testing.assert_allclose(gradient(ad), gradient(torch))


@pytest.mark.parametrize("dims", [(), []])
def test_squeezing_no_axes_drops_none(dims):
    x = ad.ones(1, 2, 1)
    assert x.squeeze(dims).shape == x.squeeze_(dims).shape == (1, 2, 1)
