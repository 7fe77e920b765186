"""Choosing each kernel's back end by the type of its arrays. A process that never uses the GPU skips the choice."""

import functools
from collections.abc import Callable
from typing import Any

from autodiff import kernels
from autodiff.kernels.arrays import no_gpu_form
from autodiff.kernels.cuda.array import CudaArray
from autodiff.kernels.planned import Planned
from autodiff.kernels.registry import load

# Where the GPU's form of each kernel is. It has the CPU form's name, arguments and meaning.
_MODULES = {
    "general": [
        "add_into", "assemble_into", "contiguous", "copy", "copy_into", "dropout", "empty", "evaluate", "flip", "join",
        "pad", "update", "zeros",
    ],
    "lookups": ["add_at", "added_at", "take", "written_at", "written_at_backward"],
    "reductions": ["position_of_extreme", "reduce_max", "reduce_min", "reduce_sum", "scale_each", "sum_of_squares"],
    "scans": ["best_positions", "product", "recurrence"],
    "matmul": ["linear", "linear_backward", "matmul"],
    "convolution": ["conv", "conv_input_gradient", "conv_weight_gradient", "normalized_conv"],
    "normalization": [
        "batch_norm", "batch_norm_backward", "batch_norm_eval", "group_norm", "group_norm_backward", "layer_norm",
        "layer_norm_backward",
    ],
    "pooling": ["avg_pool", "avg_pool_backward", "max_pool", "max_pool_backward"],
    "softmax": ["cross_entropy", "cross_entropy_backward", "softmax", "softmax_backward"],
    "attention": ["attention", "attention_backward", "masked_matmul"],
    "recurrent": ["recurrent", "recurrent_backward"],
    "resampling": ["resample", "shuffle"],
}  # fmt: skip
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
# These take their arrays otherwise than one by one, in front.
_ARRAYS_OF: dict[str, Callable] = {
    "update": lambda formula, rows, numbers: [array for row in rows for array in row[:1] + row[-1:]],
    "empty": lambda *args, like=None, **options: [like],
    "zeros": lambda *args, like=None, **options: [like],
}


def _choosing(name: str) -> Callable:
    loaded, arrays_of = vars(kernels).get(name), _ARRAYS_OF.get(name)
    for_cpu = functools.cache(lambda: loaded or getattr(load(f"cpu.{kernels._HOMES[name]}"), name))

    @functools.cache
    def for_gpu() -> Callable:
        if name not in _HOMES:
            raise no_gpu_form(name)
        return getattr(load(f"cuda.{_HOMES[name]}"), name)

    def choose(*args: Any, **options: Any) -> Any:
        for x in args if arrays_of is None else arrays_of(*args, **options):
            if type(x) is CudaArray or (type(x) is Planned and type(x.array) is CudaArray):
                return for_gpu()(*args, **options)
        return for_cpu()(*args, **options)

    return choose


def install() -> None:
    """Put the choice in front of every kernel."""
    for name in _HOMES.keys() | kernels._HOMES.keys():
        setattr(kernels, name, _choosing(name))
