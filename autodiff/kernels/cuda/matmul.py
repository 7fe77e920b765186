"""Matrix products and dense layers, by cuBLAS."""

import ctypes
import math
from collections.abc import Callable
from ctypes import c_longlong, c_void_p
from typing import Any

import numpy as np

from autodiff.kernels import settings
from autodiff.kernels.cuda import runtime
from autodiff.kernels.cuda.loops import add_fill, add_loop, dense
from autodiff.kernels.cuda.normalization import epilogue
from autodiff.kernels.cuda.plans import Plan, planner
from autodiff.kernels.cuda.reductions import add_column_sums
from autodiff.kernels.formula import ADD
from autodiff.kernels.strided import Buffer, merge_axes

# cuBLAS's numbers for a dtype, and for computing in it.
_CODES = {"float32": (ctypes.c_float, 0, 68), "float64": (ctypes.c_double, 1, 70)}
_COMPUTE_TF32, _ANY_ALGORITHM = 77, -1


def as_rows(plan: Plan, x: Buffer) -> Buffer:
    """(..., n) as a matrix of n columns."""
    return x if x.ndim == 2 else dense(plan, x).view((math.prod(x.shape[:-1]), x.shape[-1]))


def _as_blas(x: Buffer) -> tuple[int, int, int] | None:
    """Whether cuBLAS is to transpose a stack of matrices, and its steps between lines and matrices; if it can."""
    stack = merge_axes([x.view(x.shape[:-2], x.strides[:-2])], range(x.ndim - 2))[0]
    for flag, matrices in enumerate((x, x.transposed())):
        (lines, length), (line_step, step) = matrices.shape[-2:], matrices.strides[-2:]
        fits = (length == 1 or step == 1) and (lines == 1 or length <= line_step < 2**31)
        if fits and stack.ndim == 1 and stack.strides[0] >= 0:
            return flag, line_step if lines > 1 else length, stack.strides[0]
    return None


def _gemm(out: Buffer, inner: int, a: tuple[int, int, int], b: tuple[int, int, int]) -> Callable:
    """cuBLAS counts by columns, so it is asked for the transpose: bᵀ aᵀ."""
    (rows, columns), count = out.shape[-2:], math.prod(out.shape[:-2])
    number, code, exact = _CODES[out.dtype.name]
    one, zero = ctypes.byref(number(1)), ctypes.byref(number(0))
    function = runtime.blas().cublasGemmEx if count == 1 else runtime.blas().cublasGemmStridedBatchedEx
    head = b[0], a[0], columns, rows, inner, one
    a_form, b_form, out_form = (
        (code, line) if count == 1 else (code, line, c_longlong(step))
        for line, step in (a[1:], b[1:], (columns, rows * columns))
    )
    tail = (*out_form, count) if count > 1 else out_form
    asked, single = settings.cuda.matmul, out.dtype == np.float32

    def gemm(out: int, a: int, b: int) -> None:
        compute = _COMPUTE_TF32 if single and asked.allow_tf32 else exact
        operands = c_void_p(b), *b_form, c_void_p(a), *a_form, zero, c_void_p(out), *tail
        if status := function(runtime.this_thread.lane.blas, *head, *operands, compute, _ANY_ALGORITHM):
            runtime.check(status, "a matrix product")

    gemm.library = "blas"  # type: ignore[attr-defined]
    return gemm


def add_product(plan: Plan, out: Buffer, a: Buffer, b: Buffer) -> Buffer:
    """Add `out = a @ b`, and return `out`, which is in C order. The leading axes of a and b broadcast to its own."""
    if not out.size or not a.shape[-1]:
        add_fill(plan, out)
        return out
    if max(*out.shape[-2:], a.shape[-1], math.prod(out.shape[:-2])) >= 2**31:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are too long for cuBLAS")
    factors = [x.broadcast(out.shape[:-2] + x.shape[-2:]) for x in (a, b)]
    factors = [x if _as_blas(x) else dense(plan, x) for x in factors]
    forms: list[Any] = [*map(_as_blas, factors)]
    plan.call(_gemm(out, a.shape[-1], *forms), out, *factors)
    return out


@planner
def matmul(plan: Plan, a: Buffer, b: Buffer) -> Buffer:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return add_product(plan, plan.output(shape, a.dtype), a, b)


@planner
def linear(plan: Plan, x: Buffer, weight: Buffer, bias: Buffer | None) -> Buffer:
    y = plan.output((*x.shape[:-1], weight.shape[0]), x.dtype)
    product = y if bias is None else plan.scratch(y.shape, y.dtype)
    add_product(plan, as_rows(plan, product), as_rows(plan, x), weight.transposed())
    if bias is not None:
        add_loop(plan, ADD, [product, bias], [y])
    return y


def fused_linear(x: Any, weight: Any, bias: Any, *after: Any, **options: Any) -> Any:
    return epilogue(linear(x, weight, bias), *after, **options)


@planner
def linear_backward(plan: Plan, g: Buffer, x: Buffer, weight: Buffer, *, needs: tuple[bool, bool, bool]) -> tuple:
    rows, dx, dweight = as_rows(plan, g), None, None
    if needs[0]:
        add_product(plan, as_rows(plan, dx := plan.output(x.shape, x.dtype)), rows, weight)
    if needs[1]:
        dweight = add_product(plan, plan.output(weight.shape, x.dtype), rows.transposed(), as_rows(plan, x))
    return dx, dweight, add_column_sums(plan, rows) if needs[2] else None
