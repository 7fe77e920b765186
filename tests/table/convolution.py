from tests.table import Case


def layer(name, inputs, label="", empty=False, **options):
    return Case(
        f"{name}{label}", lambda lib, *xs: getattr(lib.nn.functional, name)(*xs, **options), inputs, empty=empty
    )


CASES = [
    layer("conv1d", [(2, 2, 6), (3, 2, 2), (3,)], stride=2, padding=1, dilation=2),
    layer("conv1d", [(2, 4), (1, 2, 3)], "-unbatched", padding="same"),
    layer("conv2d", [(2, 2, 3, 4), (4, 1, 2, 3), (4,)], stride=(1, 2), padding=[1, 0], groups=2),
    layer("conv3d", [(1, 1, 3, 2, 3), (2, 1, 2, 1, 2)], padding="valid"),
    layer("conv_transpose1d", [(2, 2, 3), (2, 1, 2), (1,)], dilation=3, output_padding=2),
    layer("conv_transpose2d", [(1, 2, 2, 2), (2, 2, 3, 2), (4,)], stride=2, padding=1, output_padding=(1, 0), groups=2),
    layer("conv_transpose3d", [(1, 1, 2, 1, 2), (1, 2, 2, 2, 1)], stride=(1, 1, 2)),
    layer("max_pool1d", [(2, 7)], kernel_size=2, stride=1, dilation=2, return_indices=True),
    layer("max_pool2d", [(2, 2, 4, 3)], empty=True, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    layer("max_pool3d", [(1, 1, 2, 4, 3)], kernel_size=2),
    layer("avg_pool1d", [(2, 2, 5)], empty=True, kernel_size=2, padding=1, count_include_pad=False),
    layer("avg_pool2d", [(1, 2, 4, 3)], kernel_size=(3, 2), stride=2, padding=1, ceil_mode=True),
    layer("avg_pool3d", [(1, 2, 2, 3)], kernel_size=2, stride=1, divisor_override=3),
    layer("adaptive_avg_pool2d", [(1, 2, 5, 2)], output_size=(3, None)),
    layer("adaptive_max_pool2d", [(1, 2, 5, 3)], output_size=2, return_indices=True),
]
