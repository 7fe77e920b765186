"""Taking a loss apart into its terms, so that it can be pooled over ranks or batches.

A mean over labels is a mean of its parts' means only if each part counts by its labels, and a sum is no mean at all.
So while ranks train or a model is scored, each of the library's losses leaves a `_Mark` on the tape that holds its
denominator. `find_terms` follows a loss back to those marks. What remains of the loss is taken for a mean over items.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import autodiff as ad
from autodiff import Tensor, kernels
from autodiff.core.backward import backpropagate, leading_to
from autodiff.core.modes import computed, intercepted, mode, replayed
from autodiff.core.primitive import OPS, Primitive
from autodiff.core.tape import Node
from autodiff.core.tensor import wrap
from autodiff.transforms.trees import leaves, map_leaves
from nn import ranks
from nn.parameter import Parameter

# The ops that combine losses, besides those that declare themselves linear.
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "where", "write"}


class Term(NamedTuple):
    """`scale * value` is a part of a loss. The numbers are tensors without axes until `with_numbers` has read them."""

    name: str
    # "mean" or "sum"; or "own" for a sum that the user wrote, of which only `length` and `divisors` are known.
    reduction: str
    # The length of its input's first axis, and how many labels or elements count. A mean has been divided by `count`.
    length: int
    count: Any
    value: Any
    scale: Any = 1.0
    # The constants among the factors of `scale` that the user divided by.
    divisors: Sequence = ()


@dataclasses.dataclass
class Heard:
    """What the losses have said during `listening`."""

    # The value and the terms of each loss that was given to `report`.
    losses: dict[str, tuple[float, list[Term]]] = dataclasses.field(default_factory=dict)
    # The sums and the means over labels that were computed, for a loss whose graph is missing or compiled.
    computed: list[Term] = dataclasses.field(default_factory=list)
    # Each `ignore_index` of the losses over labels, by the number of those labels.
    ignore_indices: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    # Whether the first mark switches the tape on, so that the arithmetic after it can be followed under no_grad.
    records: bool = False

    @property
    def ignored_labels(self) -> set[int]:
        """Those that every loss on some labels leaves out. A label that one of them learns from is scored."""
        return set().union(*(indices for indices in self.ignore_indices.values() if len(indices) == 1))


class _Listener(threading.local):
    heard: Heard | None = None


_listener = _Listener()


@contextlib.contextmanager
def listening() -> Iterator[Heard]:
    """Collect what the losses of this block say."""
    before, _listener.heard = _listener.heard, Heard()
    try:
        yield _listener.heard
    finally:
        _listener.heard = before


@contextlib.contextmanager
def recording_terms() -> Iterator[None]:
    """`no_grad` up to the first mark. Only inside `listening`."""
    heard: Any = _listener.heard
    with ad.no_grad():
        heard.records = True
        try:
            yield
        finally:
            heard.records = False


def _needs_marks() -> tuple[bool, bool]:
    return _listener.heard is not None, bool(ranks.training.references)


def needs_marks() -> bool:
    """Whether anything will ask for the terms of a loss that is computed now."""
    if intercepted and mode.recorder:
        mode.recorder.require(lambda recorded=_needs_marks(): _needs_marks() == recorded)  # noqa: B008
    return (_listener.heard is not None or bool(ranks.training.references)) and not mode.levels


def with_numbers(name: str, action: Callable[[Any], tuple], tree: Any) -> tuple:
    """`action(tree)` with a float in place of each tensor, once for each call or replay. It gives a tuple of arrays."""
    if not mode.recorder:
        return action(map_leaves(lambda x: float(x._data.item()) if isinstance(x, Tensor) else x, tree))
    form = map_leaves(lambda x: Tensor if isinstance(x, Tensor) else x, tree)

    def act(*arrays: Any) -> tuple:
        numbers = (float(array.item()) for array in arrays)
        return action(map_leaves(lambda x: next(numbers) if x is Tensor else x, form))

    return mode.recorder.exchange(name, act, [x._data for x in leaves(tree) if isinstance(x, Tensor)])


class _Mark:
    """The op of a node that passes a loss on unchanged. It saves nothing, and its params are a `Term`'s first five."""

    name = "reduced loss"
    saves = elementwise = consumes = carries_mask = False

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if mode.recorder and ranks.training.references:
            # A compiled function that only returns a loss would hide its terms. This makes it run uncompiled.
            mode.recorder.exchange("the denominators of other ranks", tuple, ())
        _, reduction, _, count, _ = node.params
        if reduction == "mean" or isinstance(count, int):
            return [g]
        # Where every label is ignored, the user may have divided by 0.
        g = ad.where(wrap(count) == 0, 0, g if on_tensors else wrap(g))
        return [g if on_tensors else g._data]


_MARK = _Mark()


def _is_penalty(*roots: Node | None) -> bool:
    """Whether these nodes follow from parameters alone, and so are the same for every batch and on every rank."""
    stack = [root for root in roots if root]
    seen = set(stack)
    while stack:
        node = stack.pop()
        op, parents = node.op, [parent for parent in node.parents if parent]
        if op is None:
            has_data = not isinstance(node.params(), Parameter)
        elif op.elementwise or op is OPS["expand"]:
            has_data = all(parent.shape != node.shape for parent in parents)
        else:
            has_data = not isinstance(op, Primitive) or len(parents) < len(node.parents)
        if has_data:
            return False
        stack += set(parents) - seen
        seen.update(parents)
    return bool(seen)


def _note_computed(term: Term) -> tuple:
    if _listener.heard is not None:
        _listener.heard.computed.append(term)
    return ()


@replayed
def note_ignored(label: int, among: int) -> None:
    """Tell the listener, if there is one, that a loss over so many labels leaves out this one."""
    if _listener.heard is not None:
        _listener.heard.ignore_indices.setdefault(among, set()).add(label)


def _kept(value: Any) -> Any:
    """A value that no later write can change, be that `loss += ...` or an optimizer's step on a learned factor."""
    is_array = hasattr(value, "dtype") and not isinstance(value, np.generic)
    return computed("copy", kernels.copy, value) if is_array else value


def marked(name: str, loss: Tensor, reduction: str, count: Tensor | int, *inputs: Tensor) -> Tensor:
    """`loss`, marked as the "mean" or "sum" of `count` losses of `inputs`. Call it only if `needs_marks()`."""
    if _is_penalty(*(x._node for x in inputs)):
        return loss
    length, value, heard = math.prod(inputs[0].shape[:1]), _kept(loss._data), _listener.heard
    if heard is not None:
        if reduction == "sum" or isinstance(count, Tensor):
            with_numbers("noting a loss", _note_computed, Term(name, reduction, length, count, wrap(value)))
        mode.grad |= heard.records and not mode.recorder
    if loss._node is None and not (heard and heard.records and mode.grad):
        return loss
    params = name, reduction, length, count._data if isinstance(count, Tensor) else count, value
    return wrap(loss._data, Node(_MARK, (loss._node,), (), params, loss.shape, loss.dtype))


def _combines_losses(node: Node) -> bool:
    """Whether a node is linear in its inputs, and no larger than a vector of losses."""
    op = node.op
    is_linear = op is not None and (op.name in _ARITHMETIC or getattr(op, "structure", None) is not None)
    return is_linear and node.saved is not None and sum(length > 1 for length in node.shape) <= 1


def _divisors(roots: Sequence[Node]) -> dict[Node, tuple]:
    """Each node that `roots` are a linear combination of, with the constants that it is divided by on the way."""
    found: dict[Node, tuple] = dict.fromkeys(roots, ())
    stack = list(found)
    while stack:
        node = stack.pop()
        if not _combines_losses(node):
            continue
        parents, divisors = node.parents, found[node]
        if node.op is OPS["div"]:
            is_constant = parents[1] is None and node.saved[1].size == 1
            parents, divisors = parents[:1], (*divisors, wrap(node.saved[1])) if is_constant else divisors
        elif node.op is OPS["mean"]:
            divisors = (*divisors, math.prod(parents[0].shape) // max(math.prod(node.shape), 1))
        for parent in parents:
            if parent is not None and parent not in found:
                found[parent] = divisors
                stack.append(parent)
    return found


def _term_at(mark: Node, scale: Any = 1.0, divisors: tuple = ()) -> Term:
    name, reduction, length, count, value = mark.params
    count = count if isinstance(count, int) else wrap(count)
    return Term(name, reduction, length, count, wrap(value, mark), scale, divisors)


def find_terms(roots: Sequence[Node], seeds: Sequence[Tensor], create_graph: bool = False) -> list[Term]:
    """The terms of Σ seed · root, oldest first. Values are on the tape, and with `create_graph` the scales too."""
    divisors = _divisors(roots)
    marks = sorted((node for node in divisors if node.op is _MARK), key=lambda node: node.number)
    if not marks:
        return []
    scales = backpropagate(roots, seeds, marks, retain=True, create_graph=create_graph, on_tensors=True, cut=True)
    terms = [_term_at(mark, scales[mark], divisors[mark]) for mark in marks if mark in scales]
    if any(term.reduction == "sum" for term in terms):
        sums = {node for node in divisors if node.op is OPS["sum"] and not node.shape} - leading_to(roots, marks)
        own = [node for node in sorted(sums, key=lambda node: node.number) if not _is_penalty(node)]
        terms += [Term("sum", "own", math.prod(x.parents[0].shape[:1]), 0, 0.0, 0.0, divisors[x]) for x in own]
    return terms


def terms_of(loss: Tensor) -> list[Term]:
    """The terms of a loss with one element. Without a graph it has none."""
    node = loss._node if loss.requires_grad and loss._trace is None else None
    if node is None:
        return []
    return [_term_at(node)] if node.op is _MARK else find_terms([node], [ad.ones_like(loss)])


@contextlib.contextmanager
def keeping_terms(roots: Sequence[Node]) -> Iterator[None]:
    """Let `find_terms` work after the backward pass of this block, which frees the factors that it reads."""

    marks = [node for node in _divisors(roots) if node.op is _MARK]
    between = [node for node in leading_to(roots, marks) if _combines_losses(node)] if marks else []
    kept = [(node, tuple(map(_kept, node.saved))) for node in between]
    yield
    for node, saved in kept:
        node.saved = saved


def report(losses: dict[str, Any]) -> None:
    """Tell the listener, if there is one, the value and the terms of each of these. Its first report stands."""

    def note(found: dict) -> tuple:
        heard: Any = _listener.heard
        heard.losses = heard.losses or found
        return ()

    def parts(loss: Any) -> tuple:
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise RuntimeError(f"the loss has shape {loss.shape}; reduce it to one number, as with mean()")
        return (loss, terms_of(loss)) if isinstance(loss, Tensor) else (float(loss), [])

    if needs_marks() and _listener.heard is not None:
        with_numbers("noting the losses", note, {name: parts(loss) for name, loss in losses.items()})
