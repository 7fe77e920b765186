"""Looking on as the engine works: at each op, each computation that is no op, and each node of a backward pass."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from heapq import heappop
from types import FrameType
from typing import Any, NamedTuple, Self

from autodiff import marks
from autodiff.core.modes import computed, intercepted, mode, using
from autodiff.core.tape import Node
from autodiff.core.tensor import Tensor
from autodiff.inspection.notes import Call, Origin, maker, note_on
from autodiff.trees import leaves


class Application(NamedTuple):
    """One op on its inputs, as an observer sees it."""

    op: Any
    inputs: Sequence
    arrays: list
    params: dict
    origin: Origin


@dataclasses.dataclass
class Sweep:
    """A backward pass under way: the gradients that wait at nodes, and those that have come to rest."""

    heap: list[tuple[int, Node]]
    pending: dict[Node, Any]
    found: dict[Node, Any]
    visit: Callable[[Node, Any], None]

    def advance(self) -> None:
        """Send the gradient of the latest node that has one on to its parents."""
        node = heappop(self.heap)[1]
        self.visit(node, self.pending.pop(node))


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors among nested lists, tuples and dicts."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


class Observer:
    """A context manager for this thread. Subclasses override the `on_` methods, each of which must `proceed` once.

    The work inside an op or a node's rule counts as that op's, and is not observed apart.
    """

    # Whether layers that would share one op run one by one, so that each op has its module.
    separates_layers = True

    def __init__(self) -> None:
        # The module calls around the latest op. Holding their frames tells one call from the next.
        self._calls: list[tuple[FrameType, Call]] = []
        self._module_names: dict[int, str] = {}

    def on_op(self, application: Application, proceed: Callable[[], Any]) -> Any:
        """An op is to run; returns its result."""
        return proceed()

    def on_work(self, name: str, arrays: Sequence, proceed: Callable[[], Any]) -> Any:
        """Work on arrays that is no op, such as a write or an optimizer's step, is to run; returns its result."""
        return proceed()

    def on_node(self, sweep: Sweep, proceed: Callable[[Node, Any], None], node: Node, g: Any) -> None:
        """Backward is to take the gradient `g` through `node`."""
        proceed(node, g)

    def __enter__(self) -> Self:
        if self in mode.observers:
            raise RuntimeError(f"this {type(self).__name__} is already running")
        if mode.recorder:
            mode.recorder.refuse(f"it uses {type(self).__name__}, which has to see each op run")
        intercepted.append(None)
        mode.observers += (self,)
        return self

    def __exit__(self, *error: object) -> None:
        if self in mode.observers:
            mode.observers = tuple(observer for observer in mode.observers if observer is not self)
            intercepted.pop()
        self._calls = []

    def origin(self) -> Origin:
        """The user's line that is running now, and the module calls around it."""
        frame: FrameType | None = sys._getframe(1)
        place, module_frames = None, []
        while frame is not None:
            if id(frame.f_code) in marks.module_calls:
                module_frames.append(frame)
            elif place is None and not marks.is_library(frame.f_globals) and frame.f_globals is not vars(contextlib):
                place = frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
            frame = frame.f_back
        return Origin(*place or ("", 0, 0), self._calls_of(module_frames[::-1]))

    def _calls_of(self, frames: list[FrameType]) -> tuple[Call, ...]:
        self._calls = [known for known, frame in zip(self._calls, frames, strict=False) if known[0] is frame]
        for frame in frames[len(self._calls) :]:
            module = frame.f_locals["self"]
            if not self._calls:
                self._module_names = {id(member): name for name, member in module.named_modules()}
            kind, childless = type(module).__name__, next(module.children(), None) is None
            self._calls.append((frame, Call(self._module_names.get(id(module)) or kind, kind, id(module), childless)))
        return tuple(call for _, call in self._calls)

    # The engine calls the methods below on the innermost observer.

    def mark(self, node: Node) -> None:
        """Note the origin of a node that no op made, such as a write's."""
        note_on(node).origin = self.origin()

    def apply(self, op: Any, inputs: Sequence, arrays: list, parents: list, params: dict) -> Any:
        application = Application(op, inputs, arrays, params, self.origin())
        proceed = functools.partial(op._apply, inputs, arrays, parents, params)
        for observer in mode.observers:
            proceed = functools.partial(observer.on_op, application, proceed)
        with using(observers=()):
            result = proceed()
        for output in tensors_in(result):
            if output._node is not None:
                note_on(output._node).origin = note_on(maker(output._node)).origin = application.origin
        return result

    def run(self, name: str, function: Callable, arrays: Sequence) -> Any:
        proceed = functools.partial(computed, name, function, *arrays)
        for observer in mode.observers:
            proceed = functools.partial(observer.on_work, name, arrays, proceed)
        with using(observers=()):
            return proceed()

    def sweep(self, heap: list, pending: dict, found: dict, visit: Callable) -> dict:
        sweep = Sweep(heap, pending, found, visit)
        for observer in mode.observers:
            visit = functools.partial(observer.on_node, sweep, visit)
        # A copy, since `visit` refers to the sweep and a cycle would keep the gradients alive.
        observed = dataclasses.replace(sweep, visit=visit)
        with using(observers=()):
            while heap:
                observed.advance()
        return found
