"""How transforms nest. Each call under way is a level, and a tensor traced at a level wraps one of a lower level.

An op goes to the highest level among its inputs. That level unwraps its own tensors, treats all others as constants,
and calls ops in turn, so two levels never mistake each other's tangents, batches or nodes. The tape is at the bottom.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

from autodiff import dtypes
from autodiff.blocks import Block
from autodiff.core.backward import backpropagate
from autodiff.core.modes import mode, using
from autodiff.core.op import OUT, Primitive
from autodiff.core.storage import refresh
from autodiff.core.tape import Node, tick
from autodiff.core.tensor import Tensor, Trace, snapshot, traced
from autodiff.ops.aliasing import with_history
from autodiff.ops.shape.joining import stack
from autodiff.ops.shape.views import _expand, batch_all, with_rank
from autodiff.ops.tensors.conversion import constant_on_device_of


def _each(function: Callable, result: Any, *others: Any) -> Any:
    """Apply `function` to an op's one output, or to each that is not None."""
    if not isinstance(result, tuple):
        return function(result, *others)
    return tuple(None if items[0] is None else function(*items) for items in zip(result, *others, strict=True))


def zeros_for(x: Tensor) -> Tensor:
    """Read-only zeros in the shape and dtype of a tensor, on its device."""
    return _expand(constant_on_device_of(x.dtype.type(0), x), shape=x.shape)


def _is_inexact(x: Any) -> bool:
    return x is not None and x.dtype in dtypes.INEXACT


class Level(Block):
    """One call of a transform, as a context manager."""

    state = mode
    # True while the call is under way.
    active: Any = False
    # For vmap: each untraced tensor that has taken a traced value, with what it held before.
    captured: list | None = None

    def __enter__(self) -> Self:
        self.rank, self.active = tick(), self._exits().pending
        return self._begin({"levels": (*mode.levels, self)})

    def unwrap(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Each item one level down, and its tangent or node here, or None."""
        for x in items:
            if isinstance(x, Tensor):
                refresh(x)
        return self._split(items)

    def _split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """`unwrap`, for an op's inputs, which are up to date."""
        values, extras = [], []
        for x in items:
            extra = None
            if isinstance(x, Tensor) and (trace := x._trace) is not None and trace.level is self:
                _, x, extra = trace
            values.append(x)
            extras.append(extra)
        return values, extras

    def lift(self, value: Tensor, extra: Any) -> Tensor:
        """`value`, traced at this level."""
        return traced(self, value, extra, value._array.shape)

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        """Run an op that has inputs traced at this level."""
        raise NotImplementedError

    def reveal(self, trace: Trace, asker: str) -> Tensor:
        """The tensor that holds a traced one's values."""
        return trace.value

    def tracks(self, trace: Trace) -> bool:
        """Whether a traced tensor counts as requiring grad."""
        return trace.value.requires_grad

    def detach(self, trace: Trace) -> Tensor:
        """The same values, constant at every level."""
        return trace.value.detach()

    def with_history(self, new: Tensor, old: Tensor) -> Tensor:
        """`aliasing.with_history`, where this is the highest level of the two."""
        values, extras = self.unwrap([new, old])
        return self.lift(with_history(*values), extras[1])

    def draws_apart(self) -> bool:
        """Whether a random draw needs one more leading axis, for this level's samples."""
        return False


class Forward(Level):
    """jvp: each tensor carries its tangent."""

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        if op.composite is not None and op.tangent is None and op.structure is None:
            return op.composite(*inputs, **params)
        values, tangents = self._split(inputs)
        out = op(*values, **params)
        if not any(map(_is_inexact, out if isinstance(out, tuple) else [out])):
            return out

        def join(value: Tensor, tangent: Tensor | None) -> Tensor:
            if tangent is None or not _is_inexact(value):
                return value
            tangent = tangent.to(value.dtype)
            return self.lift(value, tangent if tangent.shape == value.shape else _expand(tangent, shape=value.shape))

        return _each(join, out, self._push(op, values, tangents, out, params))

    def with_history(self, new: Tensor, old: Tensor) -> Tensor:
        values, (tangent, _) = self.unwrap([new, old])
        return with_history(*values) if tangent is None else self.lift(with_history(*values), tangent)

    @staticmethod
    def _push(op: Primitive, values: list, tangents: list, out: Any, params: dict) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
        if op.tangent is not None:
            return op.tangent(tangents, out, *values, **params)
        if op.structure == "linear":
            pairs = zip(values, tangents, strict=True)
            return op(*(t if t is not None else zeros_for(x) if _is_inexact(x) else x for x, t in pairs), **params)
        if op.structure == "bilinear":
            terms = [op(*values[:i], tangents[i], *values[i + 1 :], **params) for i in moving]
        elif op.elementwise:
            terms = [op.rule(i)(tangents[i], (*values, out, None), params) for i in moving]
        else:
            return _transpose_rules(op, values, tangents, out, params)
        return sum(terms[1:], terms[0])


def has_tangent(x: Tensor) -> bool:
    """Whether a `jvp` under way differentiates x."""
    return x._trace is not None and (isinstance(x._trace.level, Forward) or has_tangent(x._trace.value))


def _transpose_rules(op: Primitive, values: list, tangents: list, out: Any, params: dict) -> Any:
    """The backward rules are linear in g, so their own gradient for g, at any g, is the forward rule."""
    leaves = [None if t is None else Node(None, (), (), None, t.shape, t.dtype) for t in tangents]
    nodes = op.record([x if x is None else snapshot(x) for x in values], leaves, params, out)
    nodes = nodes if isinstance(out, tuple) else [nodes]

    def pulled(*gradients: Any) -> tuple:
        roots, seeds = zip(*((node, g) for node, g in zip(nodes, gradients, strict=True) if node), strict=True)
        found = backpropagate(roots, seeds, create_graph=True, on_tensors=True)
        return tuple(leaf and found.get(leaf) for leaf in leaves)

    outputs = out if isinstance(out, tuple) else [out]
    found = pull_through(
        pulled, [node and zeros_for(y) for node, y in zip(nodes, outputs, strict=True)], nodes, tuple(tangents)
    )
    return tuple(found) if isinstance(out, tuple) else found[0]


class Batch(Level):
    """vmap: each tensor wraps one with a leading axis of `size` samples."""

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.size, self.randomness, self.captured = size, randomness, []

    def draws_apart(self) -> bool:
        if self.randomness == "error":
            raise RuntimeError(
                'vmap: the function draws random numbers; pass randomness="different" for new draws in each sample, '
                'or randomness="same" to share them'
            )
        return self.randomness == "different"

    def lift(self, value: Tensor, extra: Any = True) -> Tensor:
        return traced(self, value, True, value._array.shape[1:])

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        if op.batching is None and op.composite is not None:
            return op.composite(*inputs, **params)
        values, marks = self._split(inputs)
        batched = [*map(bool, marks)]
        if op.batching == "broadcast" and len(values) == 1:
            out = op(*values, **params)
        elif op.batching == "broadcast":
            rank = max([x._array.ndim for x in inputs if x is not None])
            out = op(*[with_rank(x, rank) if batched[i] else x for i, x in enumerate(values)], **params)
        elif op.batching == "expand":
            out = op(*batch_all(batched, values), **params)
        elif callable(op.batching):
            out = op.batching(batched, *values, **params)
        else:
            pairs = list(zip(values, batched, strict=True))
            samples = [op(*(x[i] if flag else x for x, flag in pairs), **params) for i in range(self.size)]
            out = _each(lambda *items: stack(items), *samples)
        return _each(self.lift, out)

    def reveal(self, trace: Trace, asker: str) -> Tensor:
        raise RuntimeError(
            f"{asker} needs one set of values, but under vmap this tensor has {self.size}; "
            "use ad.where in place of branches and boolean indices, and return what you want to keep"
        )

    def detach(self, trace: Trace) -> Tensor:
        return self.lift(trace.value.detach())

    def with_history(self, new: Tensor, old: Tensor) -> Tensor:
        values, marks = self.unwrap([new, old])
        return self.lift(with_history(*batch_all([mark is not None for mark in marks], values)))


class Reverse(Level):
    """A gradient taken inside another transform: a tape of its own, whose nodes save tensors of the level below."""

    def track(self, value: Tensor) -> tuple[Tensor, Node]:
        """`value` as a leaf of this level, and its node."""
        node = Node(None, (), (), None, value.shape, value.dtype)
        return self.lift(snapshot(value), node), node

    def process(self, op: Primitive, inputs: Sequence[Any], params: dict) -> Any:
        values, parents = self._split(inputs)
        out = op(*values, **params)
        if not (mode.grad and any(parents)):
            return _each(lambda value: self.lift(value, None), out)
        for i, kept in enumerate(op.keeper(parents)((*values, None, None, None))[:OUT] if op.saves else ()):
            if isinstance(kept, Tensor):
                values[i] = snapshot(kept)
        return _each(self.lift, out, op.record(values, parents, params, out))

    def tracks(self, trace: Trace) -> bool:
        return trace.extra is not None or trace.value.requires_grad


def pull_through(function: Callable, inputs: Sequence[Any], needs: Sequence[Any], g: Any) -> list[Any]:
    """The gradients of `function(*inputs)` for the inputs flagged in `needs`, given its outputs' gradient `g`."""
    with Reverse() as level, using(grad=True):
        pairs = [level.track(x) if need else (x, None) for x, need in zip(inputs, needs, strict=True)]
        out = function(*(x for x, _ in pairs))
        _, roots = level.unwrap(out if isinstance(out, tuple) else [out])
    seeds = g if isinstance(out, tuple) else [g]
    found = backpropagate(roots, seeds, create_graph=mode.grad, on_tensors=True)
    return [node and found.get(node) for _, node in pairs]
