"""A matrix product for each of several groups, as the experts of a mixture need."""

import itertools

from autodiff.core import Operand, Tensor, as_operand
from autodiff.dtypes import DType
from autodiff.errors import InputError
from autodiff.ops.declare import export
from autodiff.ops.elementwise import promoted
from autodiff.ops.shape.joining import cat, stack


def _lengths(offs: Operand, total: int, groups: int | None) -> list[int]:
    """The length of each group, and lastly of what is left over."""
    ends = as_operand(offs)
    cuts = [0, *ends.reshape(-1).tolist(), total]
    if ends.ndim != 1 or groups not in (None, len(ends)) or cuts != sorted(cuts):
        raise InputError(f"grouped_mm: offs must rise from 0 to at most {total}, once for each group; got {cuts[1:-1]}")
    return [stop - start for start, stop in itertools.pairwise(cuts)]


def _by_rows(a: Tensor, b: Tensor, offs: Operand) -> Tensor:
    """(M, k) and (G, k, n) give (M, n). The matrix of an empty group is not read."""
    *spans, (end, _) = itertools.pairwise(itertools.accumulate(_lengths(offs, len(a), len(b)), initial=0))
    products = [a[start:stop] @ b[i] for i, (start, stop) in enumerate(spans) if start < stop]
    if end < len(a) or not products:
        products.append(a[end:, :0] @ b[:, :0].sum(0))  # zeros, through which `backward` can pass
    return cat(products)


@export
def grouped_mm(
    mat_a: Operand, mat_b: Operand, offs: Operand | None = None, bias: Operand | None = None, out_dtype: DType = None
) -> Tensor:
    """The products of G pairs of matrices. An operand with two axes holds its G pieces side by side, ending at `offs`.

    (M, k) and (G, k, n) give (M, n); (G, m, k) and (k, N) give (m, N); (m, K) and (K, n) give (G, m, n), as two stacks
    do. Rows or columns past the last offset are 0.
    """
    if bias is not None:
        raise NotImplementedError("grouped_mm takes no bias, as in PyTorch: add it to the result")
    a, b = promoted((mat_a, mat_b))
    a, b = a.to(out_dtype), b.to(out_dtype)
    ranks = a.ndim, b.ndim
    if not {*ranks} <= {2, 3} or a.shape[-1] != b.shape[-2] or (offs is None) != (ranks == (3, 3)):
        raise InputError(f"grouped_mm: shapes {a.shape} and {b.shape} do not fit; offs goes with an operand of 2 axes")
    if offs is None:
        return a.bmm(b)
    if ranks == (2, 2):
        lengths = _lengths(offs, len(b), None)
        return stack([x @ y for x, y in zip(a.split(lengths, 1)[:-1], b.split(lengths)[:-1], strict=True)])
    return _by_rows(a, b, offs) if ranks == (2, 3) else _by_rows(b.mT, a.mT, offs).mT


_grouped_mm = grouped_mm
