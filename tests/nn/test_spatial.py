import itertools

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F


@pytest.fixture
def same(torch):
    """same(name, arrays, **options) compares a function's value and gradients with PyTorch's."""

    def check(name, arrays, **options):
        found = []
        for lib in (ad, torch):
            inputs = [lib.tensor(x, requires_grad=True) for x in arrays]
            y = getattr(lib.nn.functional, name)(*inputs, **options)
            y.sin().sum().backward()
            found.append([y.detach().numpy(), *(x.grad.numpy() for x in inputs)])
        for got, want in zip(*found, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-9, strict=True, err_msg=f"{arrays[0].shape} {options}")

    return check


@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        ("nearest", 1),
        ("nearest", 3),
        ("nearest-exact", 2),
        ("area", 2),
        ("linear", 1),
        ("bilinear", 2),
        ("bicubic", 2),
        ("trilinear", 3),
    ],
)
def test_interpolate(same, rng, mode, rank):
    for trial in range(40):
        x = rng.standard_normal((2, rng.choice([1, 3, 9, 37]), *rng.integers(1, 9, rank)))
        options = {"size": rng.integers(1, 12, rank).tolist()}
        if trial % 2:
            scales = [float(rng.choice([0.5, 0.75, 1.5, 2, 3.25] if n > 3 else [2, 3])) for n in x.shape[2:]]
            options = {"scale_factor": scales, "recompute_scale_factor": trial % 3 == 0}
        if "linear" in mode or mode == "bicubic":
            options |= {"align_corners": rng.random() < 0.5, "antialias": rank == 2 and rng.random() < 0.5}
        same("interpolate", [x], mode=mode, **options)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_images_get_pytorchs_levels_in_any_layout(torch, rng, mode):
    for trial in range(24):
        pixels = rng.integers(256, size=(2, *rng.integers(8, 70, 2), rng.choice([1, 3, 4])), dtype=np.uint8)
        images = pixels.transpose(0, 3, 1, 2)
        images = (images.copy() if trial % 2 else images)[..., 1:, 2 : -1 : 1 + (trial % 5 == 0)]
        size = images.shape[2] if trial % 4 == 0 else int(rng.integers(1, 90)), int(rng.integers(1, 90))
        options = {"mode": mode, "antialias": trial % 3 > 0}
        expected = torch.nn.functional.interpolate(torch.tensor(images.copy()), size, **options).numpy()
        np.testing.assert_array_equal(F.interpolate(images, size, **options).numpy(), expected, strict=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_pytorchs_pixels_in_any_dtype(torch, mode):
    for have, want in itertools.product(range(1, 50, 3), range(1, 90, 3)):
        labels = np.arange(have).reshape(1, 1, -1)
        expected = torch.nn.functional.interpolate(torch.tensor(labels).float(), want, mode=mode).long().numpy()
        np.testing.assert_array_equal(F.interpolate(labels, want, mode=mode).numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_grid_sample(same, rng, mode, rank):
    for padding, corners, size in itertools.product(
        ["zeros", "border", "reflection"], [False, True], [(3, 4, 5), (2, 1, 3)]
    ):
        x, grid = rng.standard_normal((2, 19, *size[:rank])), rng.normal(0, 1.5, (2, *(4, 3, 2)[:rank], rank))
        same("grid_sample", [x, grid], mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_wild_point_spoils_no_other(mode, padding):
    grid = ad.tensor([[[[np.nan, 0], [np.inf, -np.inf], [1e30, -1e30], [0, 0]]]])
    y = F.grid_sample(ad.ones(1, 1, 5, 5), grid, mode, padding).numpy().ravel()
    assert np.isnan(y[0]) and y[3] == 1


def test_deformable_convolution_follows_its_formula(rng):
    from scipy.ndimage import map_coordinates

    arrays = [rng.standard_normal(shape) for shape in [(1, 4, 4, 3), (1, 8, 3, 1), (2, 2, 1, 2), (2,), (1, 4, 3, 1)]]
    x, offset, weight, bias, mask = arrays
    want = np.zeros((1, 2, 3, 1)) + bias[:, None, None]
    for k, c, tap, i in np.ndindex(2, 2, 2, 3):
        dy, dx = offset[0, (2 * k + tap) * 2 :, i, 0][:2]
        value = map_coordinates(x[0, 2 * k + c], [[2 * i - 1 + dy], [2 * tap + dx]], order=1, mode="grid-constant")
        want[0, k, i] += weight[k, c, 0, tap] * mask[0, 2 * k + tap, i, 0] * value

    def deform(x, offset, weight, bias, mask):
        return F.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    np.testing.assert_allclose(deform(*map(ad.tensor, arrays)).numpy(), want, atol=1e-12)
    assert ad.gradcheck(deform, arrays)


def test_whole_offsets_shift_a_plain_convolution():
    x, weight = ad.randn(2, 3, 7, 6), ad.randn(4, 3, 3, 2)
    offset = ad.tensor([1.0, 0.0]).repeat(6).reshape(1, 12, 1, 1).expand(2, 12, 5, 5)
    want = F.conv2d(F.pad(x, (0, 0, -1, 1)), weight)
    np.testing.assert_allclose(F.deform_conv2d(x, offset, weight).numpy(), want.numpy(), atol=1e-5)


def test_stochastic_pooling_draws_in_proportion():
    ad.manual_seed(0)
    x = ad.tensor([1.0, 0, 3, 4, 0, 0, 0, 0]).repeat(4000, 1, 1).requires_grad_()
    y = F.stochastic_pool1d(x, 4)
    y[..., 0].sum().backward()
    np.testing.assert_allclose(x.grad.mean(0).numpy()[0, :4], [1 / 8, 0, 3 / 8, 1 / 2], atol=0.03)
    assert (y[..., 0] == (x * x.grad).sum(-1)).all() and not y[..., 1].any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.interpolate(x),
        lambda x: F.interpolate(x, 2, 2),
        lambda x: F.interpolate(x, scale_factor=0.1),
        lambda x: F.interpolate(x, 2, mode="linear"),
        lambda x: F.interpolate(x, 2, align_corners=True),
        lambda x: F.unfold(x, 5),
        lambda x: F.fold(x[0], 4, 2),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.grid_sample(x, x),
        lambda x: F.affine_grid(x[0], x.shape),
        lambda x: F.deform_conv2d(x, x, x),
        lambda x: F.avg_unpool2d(x, 2, output_size=(12, 8)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError, match=r"^\w+: "):
        call(ad.zeros(1, 3, 4, 4))


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("Upsample", (None, (2, 1.5), "bicubic"), (2, 3, 4, 5)),
        ("UpsamplingNearest2d", (7,), (2, 3, 4, 5)),
        ("UpsamplingBilinear2d", (None, 2), (2, 3, 4, 5)),
        ("Unfold", ((2, 3), (2, 1), 2, (1, 2)), (3, 4, 5)),
        ("Fold", ((4, 5), (2, 3), (2, 1), 2, (1, 2)), (12, 24)),
        ("PixelShuffle", (3,), (2, 1, 18, 2, 3)),
        ("PixelUnshuffle", (2,), (2, 3, 4, 6)),
        ("ChannelShuffle", (3,), (2, 6, 2, 3)),
        ("LPPool1d", (1, 3, 2), (2, 3, 8)),
        ("LPPool2d", (np.inf, 2), (2, 3, 4, 5)),
        ("LPPool3d", (2, 2, None, True), (2, 3, 4, 5)),
        *((f"ConstantPad{rank}d", (1, 2.5), (2, 3, 4, 5)) for rank in (1, 2, 3)),
        *(
            (f"{kind}Pad{rank}d", ((1, 2, 0, 1, 2, -1)[: 2 * rank],), (2, 3, 4, 5, 3)[: rank + 2])
            for kind in ("Zero", "Reflection", "Replication", "Circular")
            for rank in (1, 2, 3)
        ),
    ],
)
def test_layers(like_pytorch, name, args, shape):
    like_pytorch(lambda nn: getattr(nn, name)(*args), shape)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), (3, 1)])
def test_unpooling(torch, rng, rank, window):
    x, found = rng.standard_normal((2, 5, 6, 7)[: rank + 1]), []
    for lib in (ad, torch):
        y, indices = getattr(lib.nn, f"MaxPool{rank}d")(*window, return_indices=True)(lib.tensor(x))
        found.append(getattr(lib.nn, f"MaxUnpool{rank}d")(*window)(y, indices, x.shape[1:]).numpy())
    np.testing.assert_array_equal(*found, strict=True)
    sums = getattr(nn, f"AvgPool{rank}d")(*window, divisor_override=1)
    spread = getattr(nn, f"AvgUnpool{rank}d")(*window)(ad.tensor(y.numpy()), x.shape)
    np.testing.assert_allclose(spread.numpy(), ad.vjp(sums, ad.tensor(x))[1](ad.tensor(y.numpy()))[0].numpy())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.grid_sample(x, ad.zeros(2, 3, 3, 2), padding_mode="border"),
    ],
)
def test_channels_last_stays_and_the_result_counts_as_contiguous(call):
    x = ad.randn(2, 4, 6, 8).permute(0, 3, 1, 2).clone()
    y = call(x)
    assert y.is_contiguous() and all(np.moveaxis(tensor._array, 1, -1).flags.c_contiguous for tensor in (x, y))


def test_pooling_layers_of_our_own():
    x = ad.tensor([[[[1.0, 3], [0, -2]]]])
    assert nn.StochasticPool2d(2).eval()(x).item() == 2.5 and nn.StochasticPool2d(2)(x).item() in (1, 3)
    assert nn.SpatialPyramidPool((1, 2), "avg")(x).tolist() == [[0.5, 1, 3, 0, -2]]
    assert nn.SpatialPyramidPool()(ad.ones(2, 3, 9, 5)).shape == (2, 63)


def test_lp_pooling_of_zeros_has_gradient_zero():
    x = ad.zeros(1, 1, 4, requires_grad=True)
    F.lp_pool1d(x, 2, 2).sum().backward()
    assert x.grad.tolist() == [[[0, 0, 0, 0]]]
