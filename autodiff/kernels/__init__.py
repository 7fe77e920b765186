"""Work on arrays. Nothing here knows of tensors or the tape.

`kernels.matmul(a, b)` and its kin resolve on first use, so importing the library does not import Numba. Kernels
trust their arguments: the op that calls one has checked shapes, dtypes and indices. They take arrays of any strides
and return fresh ones, in whichever physical order suits them. Once the GPU is in use, `cuda.dispatch` chooses each
kernel's back end.
"""

from typing import Any

from autodiff.kernels.arrays import as_array, is_on_gpu, to_host
from autodiff.kernels.general import (
    add_into,
    assemble_into,
    contiguous,
    copy,
    copy_into,
    empty,
    evaluate,
    on_device_of,
    update,
    zeros,
)
from autodiff.kernels.lookups import add_at, added_at, take, written_at
from autodiff.kernels.planned import in_python
from autodiff.kernels.reductions import position_of_extreme, reduce_max, reduce_min, reduce_sum
from autodiff.kernels.registry import load
from autodiff.kernels.scans import best_positions, product, recurrence

_MODULES = {
    "layers.pooling": ["max_pool", "max_pool_backward", "avg_pool", "avg_pool_backward"],
    "layers.normalization": [
        "batch_norm",
        "batch_norm_backward",
        "batch_norm_eval",
        "group_norm",
        "group_norm_backward",
    ],
    "layers.resampling": ["resample", "blend", "blend_backward", "read_between", "read_between_backward", "shuffle"],
    "layers.regions": ["sum_bins", "sum_bins_backward", "best_in_bins", "nms"],
    "loops.indexing": ["locate", "written_at_backward"],
    "loops.joining": ["join", "pad", "flip"],
    "layers.layer_norm": ["layer_norm", "layer_norm_backward"],
    "loops.dropout": ["dropout"],
    "loops.sampling": ["standard_normal"],
    "loops.lists": ["sum_of_squares", "scale_each"],
    "layers.softmax": ["softmax", "softmax_backward", "cross_entropy", "cross_entropy_backward"],
    "conv.convolution": ["conv", "normalized_conv", "conv_input_gradient", "conv_weight_gradient"],
    "gemm.matmul": ["matmul", "linear", "linear_backward"],
    "layers.recurrent": ["recurrent", "recurrent_backward"],
    "layers.attention": ["attention", "attention_backward"],
    "gemm.masking": ["masked_matmul"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"there is no kernel named {name!r}")
    globals()[name] = getattr(load(f"cpu.{_HOMES[name]}"), name)
    return globals()[name]
