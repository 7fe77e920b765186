"""Sums of products over named axes, each lowered to matrix products."""

import functools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from autodiff.core.elementwise import promoted
from autodiff.core.tensor import Tensor
from autodiff.ops.declare import axis, function, op, sizes
from autodiff.ops.diagonals import diagonal
from autodiff.ops.products import _matmul
from autodiff.ops.views import _permute, _reshape

__all__ = ["einsum", "inner", "kron", "tensordot"]

# A name for each axis of a tensor. The axes under an ellipsis are named -1, -2, ... from its end.
Labels = list[Any]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _split_term(term: str | Sequence) -> tuple[Labels, bool, Labels]:
    """The labels before the ellipsis, whether there is one, and those after it."""
    if not isinstance(term, str):
        items: Labels = list(term)
        if not all(item is ... or (isinstance(item, int) and item >= 0) for item in items) or items.count(...) > 1:
            raise ValueError(f"einsum: {term} is not a list of numbers from 0 up, with at most one Ellipsis")
        at = items.index(...) if ... in items else len(items)
        return items[:at], ... in items, items[at + 1 :]
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: {term!r} is not made of letters and at most one '...'")
    return list(match[1]), bool(match[2]), list(match[3])


def _parse(terms: Sequence, result: Any, shapes: Sequence[tuple]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result."""
    if len(terms) != len(shapes):
        raise ValueError(f"einsum: the equation has {len(terms)} terms for {len(shapes)} operands")
    inputs, widest = [], 0
    named: Labels = []
    for term, shape in zip(terms, shapes, strict=True):
        before, dots, after = _split_term(term)
        hidden = len(shape) - len(before) - len(after)
        if hidden < 0 or (hidden and not dots):
            raise ValueError(f"einsum: the term {term!r} does not fit an operand of shape {shape}")
        inputs.append([*before, *range(-hidden, 0), *after])
        named, widest = [*named, *before, *after], max(widest, hidden)
    if result is None:
        return inputs, [*range(-widest, 0), *sorted(label for label in named if named.count(label) == 1)]
    before, dots, after = _split_term(result)
    if len({*before, *after} & {*named}) < len(before + after):
        raise ValueError(f"einsum: the result {result!r} must name distinct axes of the operands")
    return inputs, [*before, *range(-widest * dots, 0), *after]


def _lengths(operands: Sequence[Tensor], inputs: Sequence[Labels]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, n in zip(labels, x.shape, strict=True):
            known = lengths.get(label, 1)
            if n != x.shape[labels.index(label)] or (n != known and 1 not in (n, known)):
                shapes = " and ".join(str(x.shape) for x in operands)
                raise ValueError(f"einsum: axis {label!r} has the lengths {known} and {n}, in shapes {shapes}")
            lengths[label] = n if known == 1 else known
    return lengths


def _distinct_axes(x: Tensor, labels: Labels, lengths: dict) -> tuple[Tensor, Labels]:
    """Take the diagonal for each repeated label, and drop the axes that broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [i for i, label in enumerate(labels) if label == repeated[0]][:2]
        x, labels = diagonal(x, 0, *pair), [*(label for i, label in enumerate(labels) if i not in pair), repeated[0]]
    full = [label for label, n in zip(labels, x.shape, strict=True) if n == lengths[label]]
    return x if full == labels else _reshape(x, shape=tuple(lengths[label] for label in full)), full


def _summed(x: Tensor, labels: Labels, needed: set) -> tuple[Tensor, Labels]:
    dims = [i for i, label in enumerate(labels) if label not in needed]
    return x.sum(dims).to(x.dtype) if dims else x, [label for label in labels if label in needed]


def _arranged(x: Tensor, labels: Labels, groups: Sequence[Labels]) -> Tensor:
    """x with one axis for each group of labels, of length 1 if x lacks them."""
    order = tuple(labels.index(label) for group in groups for label in group if label in labels)
    shape = tuple(math.prod(x.shape[labels.index(label)] for label in group if label in labels) for group in groups)
    x = x if order == tuple(range(x.ndim)) else _permute(x, order=order)
    return x if shape == x.shape else _reshape(x, shape=shape)


def _contract(a: Tensor, left: Labels, b: Tensor, right: Labels, needed: set) -> tuple[Tensor, Labels]:
    """The product of two operands, summed over the labels that are not needed later."""
    (a, left), (b, right) = _summed(a, left, needed | {*right}), _summed(b, right, needed | {*left})
    shared = [label for label in left if label in right]
    batch, summed = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    labels, lengths = batch + rows + columns, dict(zip(left + right, a.shape + b.shape, strict=True))
    if not summed or not rows + columns:
        each = [[label] for label in labels + summed]
        return _summed(_arranged(a, left, each) * _arranged(b, right, each), labels + summed, needed)
    stack = [[label] for label in batch]
    product = _matmul(_arranged(a, left, [*stack, rows, summed]), _arranged(b, right, [*stack, summed, columns]))
    return _reshape(product, shape=tuple(lengths[label] for label in labels)), labels


@functools.lru_cache(256)
def _cheap_order(inputs: tuple[tuple, ...], result: tuple, lengths: tuple[tuple, ...]) -> list[tuple[int, ...]]:
    """Which operands to multiply in each step; the product goes to the end of the list."""
    numbers, length_of = {label: i for i, (label, _) in enumerate(lengths)}, dict(lengths)
    described: list = []
    for labels in inputs:
        described += [np.broadcast_to(0, [length_of[label] for label in labels]), [numbers[label] for label in labels]]
    search = ("optimal" if len(inputs) <= 5 else "greedy", 2**62)
    return np.einsum_path(*described, [numbers[label] for label in result], optimize=search)[0][1:]


def _evaluate(operands: Sequence[Tensor], inputs: Sequence[Labels], result: Labels) -> Tensor:
    lengths = _lengths(operands, inputs)
    terms = [_distinct_axes(x, labels, lengths) for x, labels in zip(operands, inputs, strict=True)]
    steps = [tuple(range(len(terms)))]
    if len(terms) > 2:
        steps = _cheap_order(tuple(tuple(labels) for _, labels in terms), tuple(result), tuple(lengths.items()))
    for step in steps:
        product, *factors = [terms.pop(i) for i in sorted(step, reverse=True)][::-1]
        while factors:
            factor = factors.pop(0)
            product = _contract(*product, *factor, set(result).union(*(labels for _, labels in terms + factors)))
        terms.append(product)
    found = _arranged(*_summed(*terms[0], set(result)), [[label] for label in result])
    # With the axes reordered it would be a view, on which `view` fails.
    return found if len(operands) == 1 else found.contiguous()


@function
def einsum(equation: Any, *operands: Any) -> Tensor:
    """Multiply the operands and sum over the axes that the result does not name, as in "bij,bjk->bik".

    "..." stands for axes that broadcast, and a letter repeated in one term takes a diagonal. Without "->", the result
    has the letters that occur once, in order. The form einsum(a, [0, 1], b, [1, 2], [0, 2]) works too.
    """
    if isinstance(equation, str):
        given, arrow, wanted = "".join(equation.split()).partition("->")
        terms, result = given.split(","), wanted if arrow else None
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = tuple(operands[0])
    else:
        terms, result = list(operands[::2]), None if len(operands) % 2 else operands[-1]
        operands = (equation, *operands[1:-1:2])
    tensors = promoted(operands) if operands else []
    return _evaluate(tensors, *_parse(terms, result, [x.shape for x in tensors]))


def _over_pairs(a: Tensor, b: Tensor, first: Sequence[int], second: Sequence[int], name: str) -> Tensor:
    mine, theirs = [axis(i, a.ndim, name) for i in first], [axis(i, b.ndim, name) for i in second]
    distinct = len({*mine}) == len(mine) == len({*theirs}) == len(theirs) <= min(a.ndim, b.ndim)
    if not distinct or any(a.shape[i] != b.shape[j] for i, j in zip(mine, theirs, strict=True)):
        raise ValueError(f"{name}: dims {mine} of shape {a.shape} do not match dims {theirs} of shape {b.shape}")
    left: Labels = list(range(a.ndim))
    right: Labels = [mine[theirs.index(j)] if j in theirs else a.ndim + j for j in range(b.ndim)]
    return _contract(a, left, b, right, {*left, *right} - {*mine})[0]


@function
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum the products over the last `dims` axes of a and the first of b, or over the axes in a pair of lists."""
    a, b = promoted((a, b))
    dims = dims.tolist() if isinstance(dims, Tensor | np.ndarray) else dims
    if not isinstance(dims, Sequence):
        if dims < 0:
            raise ValueError(f"tensordot: dims cannot be negative, got {dims}")
        dims = range(-dims, 0), range(dims)
    first, second = (sizes((named,), "tensordot") for named in dims)
    return _over_pairs(a, b, first, second, "tensordot")


@op
def inner(input: Tensor, other: Any) -> Tensor:
    """Sum the products over the last axis of both: (*m, k) and (*n, k) give (*m, *n)."""
    a, b = promoted((input, other))
    return _over_pairs(a, b, [-1], [-1], "inner") if a.ndim and b.ndim else a * b


@op
def kron(input: Tensor, other: Any) -> Tensor:
    """The Kronecker product: a block for each element of `input`, which is that element times `other`."""
    a, b = promoted((input, other))
    rank = max(a.ndim, b.ndim)
    outside, inside = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([k for n in outside for k in (n, 1)]) * b.reshape([k for n in inside for k in (1, n)])
    return blocks.reshape([m * n for m, n in zip(outside, inside, strict=True)])
