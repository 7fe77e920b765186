"""Reverse mode as functions of functions: `vjp`, `grad` and `value_and_grad`."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from numpy import ndarray

from autodiff import dtypes, kernels, marks
from autodiff.core import anywhere
from autodiff.core.backward import Pause, backpropagate
from autodiff.core.gradients import conjugated
from autodiff.core.handlers import copy_array
from autodiff.core.levels import Reverse, levels
from autodiff.core.modes import mode, using
from autodiff.core.storage import refresh
from autodiff.core.tape import Node, nodes_behind, tick
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels import DeviceArray, owner, physical_order
from autodiff.ops.effects import recorder
from autodiff.ops.shape.view_primitives import zeros_for
from autodiff.ops.tensors.conversion import cast, constant_on_device_of
from autodiff.ops.tensors.ways_out import unmasked
from autodiff.transforms.batching import Batch
from autodiff.transforms.boundary import as_argument, is_differentiable, like_inputs, matching, split_aux, to_tensor
from autodiff.trees.parameters import leaves, refill

__all__ = ["grad", "value_and_grad", "vjp"]
Argnums = int | Sequence[int]
_trace_of, _array_of = attrgetter("_trace"), attrgetter("_array")


def _is_dense(array: Any) -> bool:
    """Whether an array is writable, and lies without gaps or repeats in some order of its axes."""
    return array.transpose(physical_order(array.shape, array.strides)).flags.carray


def gradients(
    roots: Sequence[Node],
    seeds: Sequence[Tensor],
    targets: Sequence[Node] | None,
    retain: bool,
    create_graph: bool,
    pauses: Sequence[Pause] = (),
) -> dict[Node, Tensor]:
    """`backpropagate`, with tensors in and out. Each result has memory of its own, and is conjugated for users."""
    if create_graph or (anywhere and recorder()) or any(map(_trace_of, seeds)):
        found = backpropagate(
            roots, seeds, targets, retain=retain, create_graph=create_graph, on_tensors=True, pauses=pauses
        )
        with using(grad=create_graph):
            return {node: conjugated(gradient).clone() for node, gradient in found.items()}
    arrays = [*map(_array_of, seeds)]
    found = backpropagate(roots, arrays, targets, retain=retain, pauses=pauses)
    # By id; holding the memory keeps its id from being used again.
    taken = {}
    for memory in map(owner, arrays):
        taken[id(memory)] = memory
    for node, gradient in found.items():
        gradient = gradient.conj() if node.dtype in dtypes.COMPLEX else gradient
        if type(gradient) is ndarray or isinstance(gradient, DeviceArray):
            memory = gradient if gradient.base is None else owner(gradient)
            # A slice would keep all of a larger gradient alive.
            is_slice = memory is not gradient and memory.nbytes > 2 * gradient.nbytes
            if is_slice or id(memory) in taken or not (gradient.flags.carray or _is_dense(gradient)):
                gradient = kernels.copy(gradient, order=range(gradient.ndim) if 0 in gradient.strides else None)
            taken[id(memory)] = memory
        found[node] = wrap(gradient)
    return found


def _nobody() -> None:
    """Stands for the tensor of a leaf that a transform made, so that no `grad` is ever stored for it."""


def history(roots: Iterable[Node | None], start: int) -> tuple[set[Node], bool]:
    """The nodes behind `roots` that were made after `start`, and whether they lead to any other tracked tensor."""
    nodes = nodes_behind(roots, since=start)
    own = {node for node in nodes if node.number > start and (node.op is not None or node.params is _nobody)}
    return own, len(own) < len(nodes)


def nodes_of(items: Sequence[Any]) -> list[Node | None]:
    """The node of each item on the ordinary tape, or None."""
    return [x._node if isinstance(x, Tensor) and x.requires_grad else None for x in items]


def _track_on_tape(x: Tensor) -> tuple[Tensor, Node]:
    """A copy of x for the function to use, and even overwrite, and the node where its gradient is collected."""
    refresh(x)
    data = copy_array(x._array) if x.ndim or mode.intercepting else x._array[()]
    source = x._node if mode.grad else None
    leaf = None if source else Node(None, (), (), _nobody, x.shape, x.dtype)
    node = cast.record([data], [source or leaf], {"dtype": x.dtype}, data)
    return wrap(data, node), leaf or node


class Linearization:
    """One run of `f(x)` for a tree x, ready to pull gradients back from `value` to the leaves of x.

    Outside other transforms it uses the ordinary tape, with its fused kernels. Inside them it is a level of its own.
    """

    def __init__(self, f: Callable, x: Any, has_aux: bool, caller: str) -> None:
        given = leaves(x)
        if not any(map(is_differentiable, given)):
            found = sorted({str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in given})
            raise TypeError(f"{caller}: only float and complex values have gradients, but got {found}")
        self.on_tape, self.start = not levels(), tick()
        # Whether the latest `pull` came to any leaf of x.
        self.reached = False

        def run(track: Callable) -> tuple[Any, Any]:
            pairs = [track(to_tensor(leaf)) if is_differentiable(leaf) else (leaf, None) for leaf in given]
            self.targets, self.inputs = [node for _, node in pairs], [new for new, _ in pairs]
            arguments = [as_argument(new, old) if node else old for (new, node), old in zip(pairs, given, strict=True)]
            with using(grad=True, differentiating=(*mode.differentiating, *filter(None, self.targets))):
                return split_aux(unmasked(f, refill(x, arguments)), has_aux, caller)

        if self.on_tape:
            value, aux = run(_track_on_tape)
            self.roots = nodes_of(leaves(value))
            self.leads_outside = history(self.roots, self.start)[1]
            self.value = _keeping_history(value, self.leads_outside)
            self.aux = _keeping_history(aux, history(nodes_of(leaves(aux)), self.start)[1])
        else:
            with Reverse() as level:
                value, aux = run(level.track)
                values, self.roots = level.unwrap(leaves(value))
                self.value, self.aux = refill(value, values), refill(aux, level.unwrap(leaves(aux))[0])

    def pull(self, seeds: Sequence[Tensor | None], retain: bool = True) -> list[Tensor | None]:
        """From a gradient or None for each leaf of the value, the gradient for each leaf of x that has one."""
        pairs = [(root, conjugated(g)) for root, g in zip(self.roots, seeds, strict=True) if root and g is not None]
        roots, gs = [root for root, _ in pairs], [g for _, g in pairs]
        if self.on_tape:
            create_graph = mode.grad and (self.leads_outside or any(g.requires_grad for g in gs))
            # With nothing else tracked, every path ends at a target, and none needs pruning.
            targets = [node for node in self.targets if node] if self.leads_outside else None
            found = gradients(roots, gs, targets, retain or create_graph, create_graph)
        else:
            found = backpropagate(roots, gs, retain=retain, create_graph=mode.grad, on_tensors=True)
            taken = {id(g._innermost()) for g in gs}
            found = {node: _unshared(conjugated(gradient), taken) for node, gradient in found.items()}
        self.reached = not found.keys().isdisjoint(self.targets)
        known = zip(self.targets, self.inputs, strict=True)
        return [node and (found[node] if node in found else zeros_for(x).clone()) for node, x in known]


def _unshared(gradient: Tensor, taken: set[int]) -> Tensor:
    """A gradient itself if it is a fresh batch that no other result or seed in `taken` holds; else a copy."""
    value = gradient._innermost()
    is_batch = (
        gradient._trace is not None and gradient._trace.value is value and isinstance(gradient._trace.level, Batch)
    )
    if is_batch and value._storage is None and value._node is None and id(value) not in taken:
        taken.add(id(value))
        return gradient
    return gradient.clone()


def _keeping_history(tree: Any, needed: bool) -> Any:
    if needed and mode.grad:
        return tree
    return refill(tree, [y.detach() if isinstance(y, Tensor) else y for y in leaves(tree)])


def of_arguments(f: Callable, argnums: Argnums, args: tuple, kwargs: dict, caller: str) -> tuple[Callable, Any]:
    """`f` as a function of the argument that `argnums` names, or of a tuple of those; and its value in `args`."""
    several = isinstance(argnums, Sequence)
    named = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= i < len(args) for i in named) or len({i % len(args) for i in named}) < len(named):
        raise ValueError(f"{caller}: argnums={argnums} must name distinct ones of the {len(args)} positional arguments")

    def partial(x: Any) -> Any:
        filled = list(args)
        for i, value in zip(named, x if several else [x], strict=True):
            filled[i] = value
        return f(*filled, **kwargs)

    return partial, tuple(args[i] for i in named) if several else args[named[0]]


def vjp(func: Callable, *xs: Any, has_aux: bool = False) -> tuple:
    """`(func(*xs), pullback)`, and then aux. The pullback maps the value's gradient to a tuple with one for each x."""
    linear = Linearization(lambda xs: func(*xs), xs, has_aux, "vjp")

    @marks.transform
    def pullback(gradient: Any) -> tuple:
        found = linear.pull(matching(gradient, linear.value, "vjp", "gradient"))
        return like_inputs(refill(xs, found), (xs, gradient))

    value, aux = like_inputs((linear.value, linear.aux), xs)
    return (value, pullback, aux) if has_aux else (value, pullback)


def _warn_of_constant(func: Callable) -> None:
    frame, depth = sys._getframe(), 1
    while frame.f_back is not None and marks.is_library(frame.f_globals):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(
        f"grad: the result of {getattr(func, '__name__', 'the function')} does not depend on its argument, so the "
        "gradient is zero. Look for a wrong argnums, or for a .item(), .numpy() or .detach() that left the tape",
        stacklevel=depth,
    )


def value_and_grad(func: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """Like `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`, from one run."""

    @marks.transform
    @functools.wraps(func)
    def both(*args: Any, **kwargs: Any) -> tuple:
        partial, x = of_arguments(func, argnums, args, kwargs, "grad")
        linear = Linearization(partial, x, has_aux, "grad")
        value = linear.value
        if not isinstance(value, Tensor) or value.shape or value.dtype not in dtypes.FLOATING:
            found = f"{value.dtype} of shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"grad: the function must return one real number, not {found}; see jacobian and has_aux")
        gradient = refill(x, linear.pull([constant_on_device_of(value.dtype.type(1), value)], retain=False))
        # A derivative may well be constant, and the transform that takes it has checked the user's function.
        if not linear.reached and not marks.is_transform(func):
            _warn_of_constant(func)
        return like_inputs(((value, linear.aux) if has_aux else value, gradient), x)

    return both


def grad(func: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """The function that gives the gradient of `func`, which returns one real number, in the form of argument `argnums`.

    A tuple of `argnums` gives a tuple of gradients. With `has_aux`, `func` returns `(value, aux)`, and the result is
    `(gradient, aux)`. Leaves that are not float or complex pass through, and have None for a gradient. It warns if
    the result does not depend on the argument at all.
    """
    both = value_and_grad(func, argnums, has_aux)

    @marks.transform
    @functools.wraps(func)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient
