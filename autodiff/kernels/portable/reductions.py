"""Sums of formulas."""

from typing import Any

from autodiff.dtypes import NUMERIC
from autodiff.kernels import tuning
from autodiff.kernels.arrays import Array, is_on_gpu
from autodiff.kernels.formula import Formula
from autodiff.kernels.portable.elementwise import evaluate
from autodiff.kernels.portable.widening import widened
from autodiff.kernels.registry import Entry, Kernel
from autodiff.kernels.table import reduce_sum

_SUM_OF = Kernel("sum_of", None, Entry("cpu.loops.summing", NUMERIC))


def sum_of(formula: Formula, *values: Any, axes: tuple[int, ...]) -> Array:
    """`reduce_sum` of `evaluate(formula, *values)`, in one pass where that pays. 16-bit floats give float32."""
    if max([x.size for x in values]) >= tuning.SUMMED_ELEMENTS and not any(map(is_on_gpu, values)):
        result = _SUM_OF.call(*values, formula=formula, axes=axes)
        if result is not None:
            return result
    return reduce_sum(evaluate(formula, *map(widened, values)), axes=axes)
