"""How transforms nest. Each call under way is a level, and a tensor traced at a level wraps one of a lower level.

An op goes to the highest level among its inputs. That level unwraps its own tensors, treats all others as constants,
and calls ops in turn, so two levels never mistake each other's tangents, batches or nodes. The tape is at the bottom.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from autodiff.core.backward import backpropagate
from autodiff.core.handlers import Handler
from autodiff.core.modes import mode, using
from autodiff.core.storage import refresh
from autodiff.core.tape import OUT, Node, tick
from autodiff.core.tensor import Tensor, Trace, snapshot, traced, wrap

if TYPE_CHECKING:
    from autodiff.core.op import Primitive


def levels() -> list["Level"]:
    """The transforms under way on this thread, outermost first."""
    return [handler for handler in mode.handlers if not handler.intercepts] if mode.handlers else []


def each_output(function: Callable, result: Any, *others: Any) -> Any:
    """Apply `function` to an op's one output, or to each that is not None."""
    if not isinstance(result, tuple):
        return function(result, *others)
    return tuple(None if items[0] is None else function(*items) for items in zip(result, *others, strict=True))


class Level(Handler):
    """One call of a transform."""

    intercepts = False
    # True while the call is under way.
    active: Any = False
    # For vmap: each untraced tensor that has taken a traced value, with what it held before.
    captured: list | None = None

    def __enter__(self) -> Self:
        self.rank, self.active = tick(), self._exits().pending
        return Handler.__enter__(self)

    def unwrap(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Each item one level down, and its tangent or node here, or None."""
        for x in items:
            if isinstance(x, Tensor):
                refresh(x)
        return self.split(items)

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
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

    def process(self, op: "Primitive", inputs: Sequence[Any], params: dict) -> Any:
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
        """`with_history`, where this is the highest level of the two."""
        values, extras = self.unwrap([new, old])
        return self.lift(with_history(*values), extras[1])

    def draws_apart(self) -> bool:
        """Whether a random draw needs one more leading axis, for this level's samples."""
        return False


class Reverse(Level):
    """A gradient taken inside another transform: a tape of its own, whose nodes save tensors of the level below."""

    def track(self, value: Tensor) -> tuple[Tensor, Node]:
        """`value` as a leaf of this level, and its node."""
        node = Node(None, (), (), None, value.shape, value.dtype)
        return self.lift(snapshot(value), node), node

    def process(self, op: "Primitive", inputs: Sequence[Any], params: dict) -> Any:
        values, parents = self.split(inputs)
        out = op(*values, **params)
        if not (mode.grad and any(parents)):
            return each_output(lambda value: self.lift(value, None), out)
        for i, kept in enumerate(op.keeper(parents)((*values, None, None, None))[:OUT] if op.saves else ()):
            if isinstance(kept, Tensor):
                values[i] = snapshot(kept)
        return each_output(self.lift, out, op.record(values, parents, params, out))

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


def with_history(new: Tensor, old: Tensor) -> Tensor:
    """The values and tangents of `new`, whose gradient goes where that of `old` does, as after a write in no_grad."""
    levels = [x._trace.level for x in (new, old) if x._trace is not None]
    if not levels:
        return wrap(new._array, old._node)
    return max(levels, key=lambda level: level.rank).with_history(new, snapshot(old))
