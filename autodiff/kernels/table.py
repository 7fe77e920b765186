"""The kernels that ops call directly, each with the module of its NumPy form and its entries.

The arguments are documented at the NumPy form, or else at the CPU's. To add a kernel, add a line; to serve another
dtype or device, add an `Entry`.
"""

from typing import Any

from autodiff.dtypes import EXACT, KERNEL_FLOATS, LAYER_FLOATS, NUMERIC, float64, int32, int64, uint8
from autodiff.kernels import tuning
from autodiff.kernels.registry import Entry, Kernel

# What the GPU's generated kernels compute in.
_NUMBERS = EXACT | KERNEL_FLOATS


def _suits_columns(x: Any, axis: int, largest: bool) -> bool:
    """NumPy is quick along long runs of adjacent values. The kernel counts places in floats, which must hold them."""
    return x.size > 0 and 0 < x.shape[axis] <= (tuning.SEARCHED_RUN if x.strides[axis] == x.itemsize else 2**24)


_ON_GPU = Entry("cuda.reductions", _NUMBERS)
_REDUCTIONS = "reference.reductions", Entry("cpu.loops.reductions", LAYER_FLOATS, least="NATIVE_LONG_ELEMENTS"), _ON_GPU
reduce_max = Kernel("reduce_max", *_REDUCTIONS).call
reduce_min = Kernel("reduce_min", *_REDUCTIONS).call
reduce_sum = Kernel("reduce_sum", *_REDUCTIONS).call
sum_of_squares = Kernel(
    "sum_of_squares", None, Entry("cpu.loops.reductions", LAYER_FLOATS), Entry("cuda.reductions"), like=()
).call
scale_each = Kernel(
    "scale_each", None, Entry("cpu.loops.elementwise", LAYER_FLOATS), Entry("cuda.elementwise"), lead=1
).call

_SCAN = Entry("cpu.loops.scans", LAYER_FLOATS, least="NATIVE_LONG_ELEMENTS")
recurrence = Kernel("recurrence", "reference.scans", _SCAN).call
_PRODUCT = Entry("cpu.loops.scans", least="NATIVE_LONG_ELEMENTS", when=lambda x, gains=None: x.size)
product = Kernel("product", "reference.scans", _PRODUCT).call

_INSERTION = Entry(
    "cpu.loops.ranking",
    LAYER_FLOATS,
    least="NATIVE_LONG_ELEMENTS",
    when=lambda x, count, largest: 0 < count <= tuning.INSERTED_PLACES,
)
best_positions = Kernel("best_positions", "reference.ranking", _INSERTION, Entry("cuda.reductions", NUMERIC)).call
_COLUMNS = Entry("cpu.loops.ranking", LAYER_FLOATS, least="NATIVE_ELEMENTS", when=_suits_columns)
position_of_extreme = Kernel(
    "position_of_extreme", "reference.ranking", _COLUMNS, Entry("cuda.reductions", NUMERIC)
).call
_BY_ROWS = Entry("cpu.loops.ranking", LAYER_FLOATS, least="NATIVE_LONG_ELEMENTS")
positions_of_records = Kernel("positions_of_records", "reference.ranking", _BY_ROWS).call
insertion_points = Kernel("insertion_points", "reference.ranking", _BY_ROWS, lead=1).call
distances = Kernel("distances", None, Entry("cpu.loops.distances", [float64])).call

_PADDING = Entry("cpu.loops.joining", LAYER_FLOATS, least="NATIVE_MOVE_ELEMENTS")
pad = Kernel("pad", "reference.joining", _PADDING, Entry("cuda.elementwise", _NUMBERS), widens=False).call
_REVERSAL = Entry("cpu.loops.joining", LAYER_FLOATS, least="NATIVE_MOVE_ELEMENTS", when=lambda x, dims: dims and x.size)
flip = Kernel("flip", "reference.joining", _REVERSAL, Entry("cuda.elementwise", NUMERIC), widens=False).call

dropout = Kernel(
    "dropout", "reference.dropout", Entry("cpu.loops.dropout", LAYER_FLOATS), Entry("cuda.elementwise")
).call
standard_normal = Kernel("standard_normal", None, Entry("cpu.loops.sampling", [int64])).call
_TWISTER = "reference.sampling", Entry("cpu.loops.sampling", [*KERNEL_FLOATS, int32, int64], least="NATIVE_DRAWS")
twisted = Kernel("twisted", *_TWISTER).call
fractions = Kernel("fractions", *_TWISTER).call
normal_blocks = Kernel("normal_blocks", *_TWISTER).call
shuffled = Kernel("shuffled", *_TWISTER).call

_DENSE = "reference.matmul", Entry("cpu.gemm.matmul", LAYER_FLOATS), Entry("cuda.matmul")
linear = Kernel("linear", *_DENSE).call
fused_linear = Kernel("fused_linear", *_DENSE).call
linear_backward = Kernel("linear_backward", *_DENSE, like=(1, 2, 2)).call
unrounded_matmul = Kernel("unrounded_matmul", "reference.matmul", Entry("cpu.gemm.matmul", LAYER_FLOATS), like=()).call
in_panels = Kernel("in_panels", "reference.matmul", Entry("cpu.gemm.matmul", LAYER_FLOATS), widens=False).call

group_by = Kernel("group_by", "reference.sparse", Entry("cpu.loops.sparse", [int32, int64], "NATIVE_ELEMENTS")).call
sparse_product = Kernel("sparse_product", "reference.sparse", Entry("cpu.loops.sparse")).call
sampled_product = Kernel("sampled_product", "reference.sparse", Entry("cpu.loops.sparse")).call
conjugate_gradients = Kernel("conjugate_gradients", None, Entry("cpu.loops.iterating")).call

_CONVOLUTION = "reference.convolution", Entry("cpu.conv.convolution", LAYER_FLOATS), Entry("cuda.convolution")
conv = Kernel("conv", *_CONVOLUTION).call
fused_conv = Kernel("fused_conv", *_CONVOLUTION).call
conv_input_gradient = Kernel("conv_input_gradient", *_CONVOLUTION).call
conv_weight_gradient = Kernel("conv_weight_gradient", *_CONVOLUTION, like=()).call

_POOLING = "reference.pooling", Entry("cpu.layers.pooling", LAYER_FLOATS), Entry("cuda.pooling")
max_pool = Kernel("max_pool", *_POOLING).call
max_pool_backward = Kernel("max_pool_backward", *_POOLING).call
avg_pool = Kernel("avg_pool", *_POOLING).call
avg_pool_backward = Kernel("avg_pool_backward", *_POOLING).call

_NORMALIZATION = "reference.normalization", Entry("cpu.layers.normalization", LAYER_FLOATS), Entry("cuda.normalization")
norm = Kernel("norm", *_NORMALIZATION, like=(0,)).call
norm_moments = Kernel("norm_moments", *_NORMALIZATION, like=()).call
normalize = Kernel("normalize", *_NORMALIZATION).call
norm_backward = Kernel("norm_backward", *_NORMALIZATION, like=(1, 2, 2)).call
_LAYER_NORM = "reference.normalization", Entry("cpu.layers.layer_norm", LAYER_FLOATS), Entry("cuda.normalization")
layer_norm = Kernel("layer_norm", *_LAYER_NORM, like=(0,)).call
layer_norm_backward = Kernel("layer_norm_backward", *_LAYER_NORM, like=(1, 2, 2)).call

_SOFTMAX = (
    "reference.softmax",
    Entry("cpu.layers.softmax", LAYER_FLOATS, least="NATIVE_LONG_ELEMENTS"),
    Entry("cuda.softmax"),
)
softmax = Kernel("softmax", *_SOFTMAX).call
softmax_backward = Kernel("softmax_backward", *_SOFTMAX, lead=1).call
_CROSS_ENTROPY = "reference.softmax", Entry("cpu.layers.softmax", LAYER_FLOATS), Entry("cuda.softmax")
cross_entropy = Kernel("cross_entropy", *_CROSS_ENTROPY, like=()).call
cross_entropy_backward = Kernel("cross_entropy_backward", *_CROSS_ENTROPY, lead=1).call

path_sums = Kernel("path_sums", None, Entry("cpu.layers.alignment", [float64])).call

_ATTENTION = "reference.attention", Entry("cpu.layers.attention", LAYER_FLOATS), Entry("cuda.attention")
attention = Kernel("attention", *_ATTENTION).call
attention_backward = Kernel("attention_backward", *_ATTENTION).call
masked_matmul = Kernel(
    "masked_matmul",
    "reference.matmul",
    Entry("cpu.gemm.masking", LAYER_FLOATS, when=lambda a, b, mask, hides_results: a.size and b.size),
    Entry("cuda.attention", when=lambda a, b, mask, hides_results: a.size and b.size),
).call

_RECURRENT = "reference.recurrent", Entry("cpu.layers.recurrent", LAYER_FLOATS), Entry("cuda.recurrent")
recurrent = Kernel("recurrent", *_RECURRENT, like=(0, 0, 0)).call
recurrent_backward = Kernel("recurrent_backward", *_RECURRENT, lead=3).call

_RESAMPLING, _MOVES_PIXELS = Entry("cpu.layers.resampling"), Entry("cpu.layers.resampling", LAYER_FLOATS)
shuffle = Kernel("shuffle", "reference.resampling", _MOVES_PIXELS, Entry("cuda.resampling")).call
_LEVELS = Entry("cpu.layers.levels", [uint8])
resample = Kernel("resample", None, _MOVES_PIXELS, _LEVELS, Entry("cuda.resampling")).call
blend = Kernel("blend", None, _RESAMPLING).call
blend_backward = Kernel("blend_backward", None, _RESAMPLING).call
read_between = Kernel("read_between", None, _RESAMPLING).call
read_between_backward = Kernel("read_between_backward", None, _RESAMPLING).call

_REGIONS = Entry("cpu.layers.regions")
sum_bins = Kernel("sum_bins", None, _REGIONS).call
sum_bins_backward = Kernel("sum_bins_backward", None, _REGIONS).call
best_in_bins = Kernel("best_in_bins", None, _REGIONS).call
nms = Kernel("nms", None, _REGIONS).call
