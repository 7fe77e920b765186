"""Taking a loss apart into its terms, so that it can be pooled over ranks or batches.

A mean over labels is a mean of its parts' means only if each part counts by its labels, and a sum is no mean at all.
So while ranks train or a model is scored, each of the library's losses leaves a `_Mark` on the tape that holds its
denominator. `find_terms` follows a loss back to those marks. What remains of the loss is taken for a mean over items.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import autodiff as ad
from autodiff import Tensor, kernels, marks
from autodiff.core import OPS, Node, Op, Primitive, as_operand, backpropagate, copy_array, leading_to, mode, wrap
from autodiff.core.levels import levels
from autodiff.ops.effects import assumed, exchange, recorder, replayed

from ..distributed import ranks
from ..parameter import Parameter

marks.library(__file__, trusted=True)

# The ops that combine losses, besides those that declare themselves linear.
_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "where", "write", "scale_loss"}


class Term(NamedTuple):
    """`scale * value` is a part of a loss. The numbers may be tensors without axes, which `with_numbers` reads."""

    name: str
    # "mean" or "sum"; or "own" for a sum that the user wrote, of which only `length` and `divisors` are known.
    # A mark may also have "none": then `value` is the sum of its losses, and it is a term only if they are summed.
    reduction: str
    # The length of its input's first axis, and how many labels or elements count. A mean has been divided by `count`,
    # which is an int only if it follows from shapes alone.
    length: int
    count: Any
    value: Any
    scale: Any = 1.0
    # The constants among the factors of `scale` that the user divided by.
    divisors: Sequence = ()


class LossLog:
    """What the losses report inside `with LossLog() as log`."""

    # Whether the first mark switches the tape on, so that the arithmetic after it can be followed under no_grad.
    records = False
    # A recording that will reach a `report`. Its losses wait in `unread`, so that a replay stops for Python only once.
    reporter: Any = None
    unread: tuple[Term, ...] = ()

    def __enter__(self) -> "LossLog":
        # The value and the terms of each loss that was given to `report`.
        self.losses: dict[str, tuple[float, list[Term]]] = {}
        # The sums and the means over labels that were computed, for a loss whose graph is missing or compiled.
        self.computed: list[Term] = []
        # Each `ignore_index` of the losses over labels, by the number of those labels.
        self.ignore_indices: dict[int, set[int]] = {}
        self._outer, _thread.log = _thread.log, self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.log = self._outer

    def recording(self, function: Callable, *args: Any) -> Any:
        """`function(*args)` under no_grad, which lasts up to the first mark."""
        before, mode.grad, self.records = mode.grad, False, True
        try:
            return function(*args)
        finally:
            mode.grad, self.records = before, False

    @property
    def ignored_labels(self) -> set[int]:
        """Those that every loss on some labels leaves out. A label that one of them learns from is scored."""
        return {label for labels in self.ignore_indices.values() if len(labels) == 1 for label in labels}


class _Thread(threading.local):
    log: LossLog | None = None


_thread = _Thread()


def _needs_marks() -> tuple[bool, bool]:
    return _thread.log is not None, bool(ranks.training.references)


def needs_marks() -> bool:
    """Whether anything will ask for the terms of a loss that is computed now."""
    if mode.handlers:
        return any(assumed(_needs_marks)) and not levels()
    return _thread.log is not None or bool(ranks.training.references)


def with_numbers(name: str, action: Callable[..., tuple], terms: Sequence[Term], value: Any = 0.0) -> tuple:
    """`action(terms, value)` with floats in place of tensors, once for each call or replay. It gives arrays."""
    rows = [[value], *([term.count, term.value, term.scale, *term.divisors] for term in terms)]
    heads, places, arrays = [term[:3] for term in terms], [], []
    for row in rows:
        for column, x in enumerate(row):
            if isinstance(x, Tensor):
                places.append((row, column))
                arrays.append(x._array)
                row[column] = None  # a recording must not keep the graph alive

    def act(*arrays: Any) -> tuple:
        for (row, column), array in zip(places, arrays, strict=True):
            row[column] = float(array.item())
        return action([Term._make((*head, *x[:3], x[3:])) for head, x in zip(heads, rows[1:], strict=True)], rows[0][0])

    return exchange(name, act, *arrays)


class _Mark(Op):
    """The op of a node that passes a loss on unchanged. It saves nothing, and its params are a `Term`."""

    name = "marked loss"
    carries_mask = True

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        if ranks.training.references:
            # A compiled function that only returns a loss would hide its terms. This makes it run uncompiled.
            exchange("the denominators of other ranks", tuple)
        term = node.params
        if term.reduction == "mean" or not (isinstance(term.count, Tensor) or term.count == 0):
            return [g]
        # Where every label is ignored, the user may have divided by 0.
        g = ad.where(as_operand(term.count) == 0, 0, g if on_tensors else wrap(g))
        return [g if on_tensors else g._array]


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


def _note_computed(terms: list[Term], _: float) -> tuple:
    if _thread.log is not None:
        _thread.log.computed += terms
    return ()


@replayed
def note_ignored(label: int, among: int) -> None:
    """Note in the open `LossLog`, if there is one, that a loss over so many labels leaves out this one."""
    if _thread.log is not None:
        _thread.log.ignore_indices.setdefault(among, set()).add(label)


def _kept(value: Any) -> Any:
    """A value that no later write can change, be that `loss += ...` or an optimizer's step on a learned factor."""
    is_array = hasattr(value, "dtype") and not isinstance(value, np.generic)
    return copy_array(value) if is_array else value


def marked(name: str, loss: Tensor, reduction: str, count: Tensor | float, *inputs: Tensor) -> Tensor:
    """`loss`, marked as that `reduction` of `count` losses of `inputs`. Call it only if `needs_marks()`."""
    if reduction != "mean" and _is_penalty(*(x._node for x in inputs)):  # the mean of equal means is right anyway
        return loss
    data, shape, log = loss._array, inputs[0]._array.shape, _thread.log
    value = loss.detach().sum()._array if reduction == "none" else data
    recording = recorder()
    if is_hidden := recording or kernels.is_on_gpu(data):  # the numbers cannot be read here
        value = wrap(_kept(value))
    else:
        value, count = value.item(), float(count._array) if isinstance(count, Tensor) else count
    term = Term(name, reduction, shape[0] if shape else 1, count, value)
    if log is not None:
        if reduction == "sum" or (reduction == "mean" and type(count) is not int):
            if not is_hidden:
                log.computed.append(term)
            elif recording and recording is log.reporter:
                log.unread += (term,)
            else:
                with_numbers("noting a loss", _note_computed, [term])
        if log.records and not recording:
            mode.grad = True
    if loss._node is None and not (log and log.records and mode.grad):
        return loss
    return wrap(data, Node(_MARK, (loss._node,), (), term, data.shape, data.dtype))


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


def _term_at(node: Node) -> Term | None:
    """The term of a mark, or of a node that sums all the losses of an unreduced one."""
    if node.op is _MARK:
        return None if node.params.reduction == "none" else node.params
    if node.shape or node.op is not OPS["sum"]:
        return None
    while node.op is OPS["sum"] or node.op is OPS["reshape"]:
        (node,) = node.parents
    return node.params._replace(reduction="sum") if node.op is _MARK and node.params.reduction == "none" else None


def find_terms(roots: Sequence[Node], seeds: Sequence[Tensor], create_graph: bool = False) -> list[Term]:
    """The terms of Σ seed · root, oldest first. Values are on the tape, and with `create_graph` the scales too."""
    divisors = _divisors(roots)
    nodes = sorted(divisors, key=lambda node: node.number)
    if not (found := {node: term for node in nodes if (term := _term_at(node))}):
        return []
    scales = backpropagate(roots, seeds, [*found], retain=True, create_graph=create_graph, on_tensors=True, cut=True)
    terms = []
    for node, term in found.items():
        if node in scales:
            value = term.value._array if isinstance(term.value, Tensor) else np.array(term.value, node.dtype)
            terms.append(term._replace(value=wrap(value, node), scale=scales[node], divisors=divisors[node]))
    if any(term.reduction == "sum" for term in terms):
        above = leading_to(roots, [*found])
        own = [x for x in nodes if x.op is OPS["sum"] and not x.shape and x not in above and not _is_penalty(x)]
        terms += [Term("sum", "own", math.prod(x.parents[0].shape[:1]), 0, 0.0, 0.0, divisors[x]) for x in own]
    return terms


def terms_of(loss: Tensor) -> list[Term]:
    """The terms of a loss with one element. Without a graph it has none."""
    node = loss._node if loss.requires_grad and loss._trace is None else None
    if node is None:
        return []
    return [term] if (term := _term_at(node)) else find_terms([node], [ad.ones_like(loss)])


@contextlib.contextmanager
def keeping_terms(roots: Sequence[Node]) -> Iterator[None]:
    """Let `find_terms` work after the backward pass of this block, which frees the factors that it reads."""
    found = [node for node in _divisors(roots) if _term_at(node)]
    between = [node for node in leading_to(roots, found) if _combines_losses(node)] if found else []
    kept = [(node, tuple(map(_kept, node.saved))) for node in between]
    yield
    for node, saved in kept:
        node.saved = saved


def _note_loss(name: str, terms: list[Term], value: float) -> tuple:
    if _thread.log is not None:
        _thread.log.losses.setdefault(name, (value, terms))
    return ()


def expect_report() -> None:
    """Promise that a `report` follows the losses that are about to be computed."""
    if _thread.log is not None:
        _thread.log.reporter = recorder()


def report(name: str, loss: Any) -> None:
    """Note in the open `LossLog`, if any, the value and the terms of a loss. The first report of a name stands."""
    node = getattr(loss, "_node", None)
    if node and not mode.intercepting and (term := _term_at(node)) and type(term.value) is float:
        _note_loss(name, [term], term.value)  # the usual case, which has nothing to read
    elif needs_marks() and (log := _thread.log) is not None:
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise RuntimeError(f"the loss has shape {loss.shape}; reduce it to one number, as with mean()")
        terms, value = (terms_of(loss), loss) if isinstance(loss, Tensor) else ([], float(loss))
        if log.unread and not terms:
            with_numbers("noting a loss", _note_computed, log.unread)
        with_numbers("noting a loss", functools.partial(_note_loss, name), terms, value)
