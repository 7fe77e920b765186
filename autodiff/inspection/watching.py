"""Keeping what a picture of the graph needs and the tape does not: labels, values, gradients and modules."""

import gc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from autodiff.autograd.engine import RemovableHandle
from autodiff.core import Node, Primitive, Tensor, nodes_behind, refresh
from autodiff.inspection.notes import Note, note_of, note_on, number_in
from autodiff.inspection.observer import Application, Observer, tensors_in


def _keep_numbers(tensor: Tensor) -> None:
    """If a tensor is one number that an op made, let its node remember it and, later, its gradient."""
    node, value = tensor.grad_fn, number_in(tensor)
    if node is not None and value is not None and (note := note_on(node)).value is None:
        note.value = value
        RemovableHandle(node.hooks, note.keep_gradient)  # type: ignore[arg-type]


def label(tensor: Tensor, name: str) -> Tensor:
    """Name a tensor in `tape` and `draw`, and return it. Its node keeps the name, and a scalar's value and gradient."""
    if not isinstance(tensor, Tensor) or not isinstance(name, str):
        raise TypeError(f"label: expected a tensor and a string, got {type(tensor).__name__} and {name!r}")
    refresh(tensor)
    vars(tensor)["label"] = name
    if tensor._node is not None:
        note_on(tensor._node).label = name
        _keep_numbers(tensor)
    return tensor


class watch(Observer):
    """Ops in this block remember their line and module, and scalars their value and gradient, for `tape` and `draw`."""

    def on_op(self, application: Application, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        constants = tuple(
            (vars(x).get("label", ""), x.shape, number_in(x))
            for x in tensors_in(application.inputs)
            if x._node is None and (not x.shape or "label" in vars(x))
        )
        for output in tensors_in(result):
            if output._node is not None:
                note_on(output._node).constants = constants
                _keep_numbers(output)
        return result


def _saved_scalars(nodes: list[Node]) -> dict[Node, Any]:
    """The values of the scalars that rules have saved, until backward frees them."""
    found: dict[Node, Any] = {}
    for node in nodes:
        if isinstance(node.op, Primitive) and node.saved:
            pairs = zip((*node.parents, node), node.saved, strict=False)
            found |= {maker: value.item() for maker, value in pairs if isinstance(value, np.generic)}
    return found


def facts_of(roots: list[Node], labels: Mapping[str, Any] | None) -> dict[Node, Note]:
    """For each node behind `roots`, a copy of its note, with what its tensor adds if that still exists."""
    nodes = sorted(nodes_behind(roots), key=lambda node: node.number)
    # Nodes do not refer to their tensors, so the only way back is to look through all of them.
    alive = {getattr(x, "_node", None): x for x in gc.get_objects() if issubclass(type(x), Tensor)}
    given = {x._node: str(name) for name, x in reversed(dict(labels or {}).items()) if isinstance(x, Tensor)}
    facts, saved = {}, _saved_scalars(nodes)
    for node in nodes:
        note, tensor = note_of(node), alive.get(node)
        name = given.get(node) or note.label or str(getattr(tensor, "label", ""))
        value = saved.get(node, number_in(tensor)) if note.value is None else note.value
        gradient = number_in(getattr(tensor, "_grad", None)) if note.gradient is None else note.gradient
        facts[node] = Note(name, note.origin, value, gradient, note.constants)
    return facts
