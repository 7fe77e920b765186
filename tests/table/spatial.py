import numpy as np

from tests.table import Case, integers, positive, uniform
from tests.table.convolution import layer


def unpooled(lib, x):
    F = lib.nn.functional
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape)


def own(name, inputs, numpy, **options):
    return Case(name, layer(name, inputs, **options).call, inputs, numpy, torch=False)


CASES = [
    layer("interpolate", [(2, 2, 3)], "-nearest", empty=True, scale_factor=2),
    layer("interpolate", [(1, 2, 3, 2)], "-bilinear", size=(2, 5), mode="bilinear"),
    layer("interpolate", [(1, 1, 5, 2)], "-antialias", size=(2, 3), mode="bicubic", antialias=True),
    layer("interpolate", [(1, 1, 2, 2, 2)], "-trilinear", size=(3, 1, 3), mode="trilinear", align_corners=True),
    layer("unfold", [(1, 2, 3, 3)], "-patches", empty=True, kernel_size=2, dilation=(1, 2), padding=1, stride=(3, 1)),
    layer("fold", [(2, 4, 4)], empty=True, output_size=3, kernel_size=2),
    layer("pixel_shuffle", [(1, 8, 1, 2)], empty=True, upscale_factor=2),
    layer("pixel_unshuffle", [(2, 2, 4)], downscale_factor=2),
    layer("pixel_shuffle", [integers(9, 2, 8, 1, 2)], "-integers", empty=True, upscale_factor=2),
    layer("channel_shuffle", [(2, 6, 2)], groups=2),
    layer("grid_sample", [(2, 2, 2, 3), uniform(-1.3, 1.3, 2, 1, 2, 2)], empty=True, align_corners=False),
    layer(
        "grid_sample",
        [(1, 1, 3, 3), (1, 2, 1, 2)],
        "-cubic",
        mode="bicubic",
        padding_mode="reflection",
        align_corners=True,
    ),
    layer("affine_grid", [(2, 2, 3)], size=(2, 1, 2, 3), align_corners=False),
    layer("affine_grid", [(1, 3, 4)], "-3d", size=(1, 1, 2, 3, 2), align_corners=True),
    layer("lp_pool2d", [positive(1, 2, 3, 4)], norm_type=3, kernel_size=2, ceil_mode=True),
    Case("max_unpool2d", unpooled, [(1, 2, 4, 3)]),
    own("avg_unpool2d", [(1, 2, 2, 2)], lambda x: np.kron(x, np.ones((2, 3))), kernel_size=(2, 3)),
    own(
        "stochastic_pool1d",
        [positive(2, 2, 3)],
        lambda x: (x * x).sum(2, keepdims=True) / x.sum(2, keepdims=True),
        kernel_size=3,
        training=False,
    ),
    own("spatial_pyramid_pool", [(2, 2, 2, 2)], lambda x: np.c_[x.max((2, 3)), x.reshape(2, 8)], levels=(1, 2)),
]
