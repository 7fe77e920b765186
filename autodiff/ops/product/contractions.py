"""Sums of products over named axes. An equation becomes a series of contractions of two tensors."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from autodiff.core import Operand, Tensor, as_operand, modes
from autodiff.errors import InputError
from autodiff.ops.casting import lowered
from autodiff.ops.declare import Sizes, axis, function, op, sizes
from autodiff.ops.elementwise import promoted
from autodiff.ops.product.pairing import Pairing, contract
from autodiff.ops.shape.diagonals import diagonal
from autodiff.ops.shape.view_primitives import _permute
from autodiff.ops.shape.views import squeeze

# A name for each axis of a tensor. The axes under an ellipsis are named -1, -2, ... from its end.
Labels = list[Any]
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _numbered(term: Sequence) -> tuple:
    """A term that is given as a list of numbers, checked."""
    items = tuple(term)
    all_valid = all(item is ... or (isinstance(item, int | np.integer) and item >= 0) for item in items)
    if not all_valid or items.count(...) > 1:
        raise InputError(f"einsum: {term} is not a list of numbers from 0 up, with at most one Ellipsis")
    return items


def _split_term(term: str | Sequence) -> tuple[Labels, bool, Labels]:
    """The labels before the ellipsis, whether there is one, and those after it."""
    if not isinstance(term, str):
        items: Labels = list(term)
        at = items.index(...) if ... in items else len(items)
        return items[:at], ... in items, items[at + 1 :]
    if not (match := _TERM.fullmatch(term)):
        raise InputError(f"einsum: {term!r} is not made of letters and at most one '...'")
    return list(match[1]), bool(match[2]), list(match[3])


@functools.lru_cache(256)
def _parse(terms: tuple, result: Any, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those of an operand are too few or too many if its term is."""
    if len(terms) != len(ranks):
        raise InputError(f"einsum: the equation has {len(terms)} terms for {len(ranks)} operands")
    inputs, widest = [], 0
    named: Labels = []
    for term, rank in zip(terms, ranks, strict=True):
        before, dots, after = _split_term(term)
        hidden = dots * (rank - len(before) - len(after))
        inputs.append([*before, *range(-hidden, 0), *after])
        named, widest = [*named, *before, *after], max(widest, hidden)
    if result is None:
        return inputs, [*range(-widest, 0), *sorted(label for label in named if named.count(label) == 1)]
    before, dots, after = _split_term(result)
    if len({*before, *after} & {*named}) < len(before + after):
        raise InputError(f"einsum: the result {result!r} must name distinct axes of the operands")
    return inputs, [*before, *range(-widest * dots, 0), *after]


def _lengths(terms: tuple, shapes: Sequence[tuple], inputs: Sequence[Labels]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for term, shape, labels in zip(terms, shapes, inputs, strict=True):
        if len(labels) != len(shape):
            raise InputError(f"einsum: the term {term!r} does not fit an operand of shape {shape}")
        for label, n in zip(labels, shape, strict=True):
            known = lengths.get(label, 1)
            if n != shape[labels.index(label)] or (n != known and 1 not in (n, known)):
                listed = " and ".join(map(str, shapes))
                raise InputError(f"einsum: axis {label!r} has the lengths {known} and {n}, in shapes {listed}")
            lengths[label] = n if known == 1 else known
    return lengths


class _Factor(NamedTuple):
    """An operand or a partial product, planned from labels alone: `value(operands)` computes it."""

    value: Callable[[Sequence[Tensor]], Tensor]
    labels: Labels

    def keeping(self, step: Callable, kept: Sequence[int], /, **options: Any) -> "_Factor":
        """This factor after `step(x, **options)`, which leaves the axes `kept`, in that order."""
        value = self.value
        return _Factor(lambda operands: step(value(operands), **options), [self.labels[i] for i in kept])

    def without(self, step: Callable, dims: Sequence[int]) -> "_Factor":
        """This factor after `step(x, dim=dims)` has dropped those axes, if there are any."""
        return self.keeping(step, [i for i in range(len(self.labels)) if i not in dims], dim=dims) if dims else self


def _distinct_axes(x: _Factor, shape: tuple[int, ...], lengths: dict) -> _Factor:
    """Drop the axes that broadcast, and take the diagonal for each repeated label."""
    x = x.without(squeeze, [i for i, label in enumerate(x.labels) if shape[i] != lengths[label]])
    while repeated := [label for label in x.labels if x.labels.count(label) > 1]:
        first, second = [i for i, label in enumerate(x.labels) if label == repeated[0]][:2]
        others = [i for i in range(len(x.labels)) if i not in (first, second)]
        x = x.keeping(diagonal, [*others, first], dim1=first, dim2=second)
    return x


def _summed(x: _Factor, needed: Labels) -> _Factor:
    dims = [i for i, label in enumerate(x.labels) if label not in needed]
    return x.without(lambda value, dim: value.sum(dim).to(value.dtype), dims)


def _contract(a: _Factor, b: _Factor, needed: Labels) -> _Factor:
    """The product of two factors, with those of their labels that are needed later, in that order."""
    (first, left), (second, right) = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    labels = [label for label in dict.fromkeys(needed) if label in left + right]
    how = Pairing.of(left, right, labels)
    return _Factor(lambda operands: contract(first(operands), second(operands), how), labels)


def _cheap_order(inputs: Sequence[Labels], result: Labels, lengths: dict) -> list[tuple[int, ...]]:
    """Which operands to multiply in each step; the product goes to the end of the list."""
    numbers = {label: i for i, label in enumerate(lengths)}
    described: list = []
    for labels in inputs:
        described += [np.broadcast_to(0, [lengths[label] for label in labels]), [numbers[label] for label in labels]]
    search = ("optimal" if len(inputs) <= 5 else "greedy", 2**62)
    return np.einsum_path(*described, [numbers[label] for label in result], optimize=search)[0][1:]


@functools.lru_cache(256)
def _plan(terms: tuple, wanted: Any, shapes: tuple[tuple, ...]) -> Callable[[Sequence[Tensor]], Tensor]:
    """The function of operands of about these shapes that an equation stands for."""
    inputs, result = _parse(terms, wanted, tuple(map(len, shapes)))
    lengths = _lengths(terms, shapes, inputs)
    left = [_distinct_axes(_Factor(itemgetter(i), inputs[i]), shape, lengths) for i, shape in enumerate(shapes)]
    steps = _cheap_order([x.labels for x in left], result, lengths) if len(left) > 2 else [tuple(range(len(left)))]
    for step in steps:
        product, *factors = [left.pop(i) for i in sorted(step, reverse=True)][::-1]
        while factors:
            factor = factors.pop(0)
            product = _contract(product, factor, result + [label for x in left + factors for label in x.labels])
        left.append(product)
    last = _summed(left[0], result)
    order = tuple(map(last.labels.index, result))
    return (last if last.labels == result else last.keeping(_permute, order, order=order)).value


@functools.lru_cache(256)
def _checked_plan(terms: tuple, wanted: Any, shapes: tuple[tuple, ...]) -> Callable[[Sequence[Tensor]], Tensor]:
    """Lengths only guide the order of the products, so those between two powers of 2 share a plan."""
    _lengths(terms, shapes, _parse(terms, wanted, tuple(map(len, shapes)))[0])
    return _plan(terms, wanted, tuple([tuple([1 << n.bit_length() >> 1 for n in shape]) for shape in shapes]))


@functools.lru_cache(256)
def _split_equation(equation: str) -> tuple[tuple, Any]:
    given, arrow, wanted = "".join(equation.split()).partition("->")
    return tuple(given.split(",")), wanted if arrow else None


def _sums_products(terms: tuple, wanted: Any, operands: Sequence[Operand]) -> bool:
    """Whether two operands share an axis that is summed. Only then does autocast lower an `einsum`."""
    shapes = [as_operand(x).shape for x in operands]
    inputs, result = _parse(terms, wanted, tuple(map(len, shapes)))
    summed = [label for label, n in _lengths(terms, shapes, inputs).items() if n != 1 and label not in result]
    return any(sum(label in labels for labels in inputs) > 1 for label in summed)


@function
def einsum(equation: str | Operand, *operands: Any) -> Tensor:
    """Multiply the operands and sum over the axes that the result does not name, as in "bij,bjk->bik".

    "..." stands for axes that broadcast, and a letter repeated in one term takes a diagonal. Without "->", the result
    has the letters that occur once, in order. The form einsum(a, [0, 1], b, [1, 2], [0, 2]) works too.
    """
    if isinstance(equation, str):
        terms, result = _split_equation(equation)
        if len(operands) == 1 and isinstance(operands[0], list | tuple):
            operands = tuple(operands[0])
    else:
        terms, result = tuple(map(_numbered, operands[::2])), None if len(operands) % 2 else _numbered(operands[-1])
        operands = (equation, *operands[1:-1:2])
    if modes.mode.autocast is not None and _sums_products(terms, result, operands):
        operands = tuple(lowered(operands))
    tensors = promoted(operands)
    return _checked_plan(terms, result, tuple([x._array.shape for x in tensors]))(tensors)


def _tensors(a: Operand, b: Operand) -> Sequence[Tensor]:
    """Two tensors are not promoted yet, since autocast may lower them instead."""
    return (a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else promoted((a, b))


def _over_pairs(a: Tensor, b: Tensor, first: Sequence[int], second: Sequence[int], name: str) -> Tensor:
    mine, theirs = [axis(i, a.ndim, name) for i in first], [axis(i, b.ndim, name) for i in second]
    distinct = len({*mine}) == len(mine) == len({*theirs}) == len(theirs) <= min(a.ndim, b.ndim)
    if not distinct or any(a.shape[i] != b.shape[j] for i, j in zip(mine, theirs, strict=True)):
        raise InputError(f"{name}: dims {mine} of shape {a.shape} do not match dims {theirs} of shape {b.shape}")
    left: Labels = list(range(a.ndim))
    right: Labels = [mine[theirs.index(j)] if j in theirs else a.ndim + j for j in range(b.ndim)]
    kept = [label for label in left + right if label not in mine]
    # Autocast leaves a single number alone, as it does `dot`.
    a, b = promoted(lowered((a, b)) if kept else (a, b))
    return contract(a, b, Pairing.of(left, right, kept))


@function
def tensordot(a: Operand, b: Operand, dims: int | Sequence[Sizes] | Tensor = 2, out: Tensor | None = None) -> Tensor:
    """Sum the products over the last `dims` axes of a and the first of b, or over the axes in a pair of lists."""
    if out is not None:
        return tensordot(a, b, dims, out=out)
    a, b = _tensors(a, b)
    pair: Any = dims.tolist() if isinstance(dims, Tensor | np.ndarray) else dims
    if not isinstance(pair, Sequence):
        if pair < 0:
            raise InputError(f"tensordot: dims cannot be negative, got {pair}")
        pair = range(-pair, 0), range(pair)
    first, second = (sizes((named,), "tensordot") for named in pair)
    return _over_pairs(a, b, first, second, "tensordot")


@op
def inner(input: Tensor, other: Operand) -> Tensor:
    """Sum the products over the last axis of both: (*m, k) and (*n, k) give (*m, *n)."""
    a, b = _tensors(input, other)
    return _over_pairs(a, b, [-1], [-1], "inner") if a.ndim and b.ndim else a * b


@op
def kron(input: Tensor, other: Operand) -> Tensor:
    """The Kronecker product: a block for each element of `input`, which is that element times `other`."""
    a, b = promoted((input, other))
    rank = max(a.ndim, b.ndim)
    outside, inside = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([k for n in outside for k in (n, 1)]) * b.reshape([k for n in inside for k in (1, n)])
    return blocks.reshape([m * n for m, n in zip(outside, inside, strict=True)])
