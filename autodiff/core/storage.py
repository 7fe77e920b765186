"""Shared memory: views as recipes on a storage, physical order, and what must happen before a write.

A tensor that is no view counts as contiguous, whatever order a kernel laid it out in. When a view is asked for that
its strides cannot express, the whole storage moves to C order, once: see `ops.memory.put_in_order`.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy import ndarray

from autodiff import kernels
from autodiff.core.modes import mode, using
from autodiff.core.tape import Node, writes
from autodiff.kernels import owner

if TYPE_CHECKING:
    from autodiff.core.tensor import Tensor

# (earlier steps or None, view op, its params): a linked list, so that a view of a view costs O(1).
Recipe: TypeAlias = tuple[Any, Any, dict]


class Storage:
    """What the aliases of one piece of memory have in common."""

    __slots__ = ("__dict__", "aliases", "array", "external", "plain")

    # For `aliasing`. Whether something other than a view has shared the memory. Inside transforms: the storages
    # detached from this one, as a linked list; the tensors that it is detached from; and whether one has changed.
    has_twin = False
    copies: "tuple[Storage, Any] | None" = None
    sources: tuple = ()
    stale = False
    deferred = False  # unlike what stands in for a storage in `graph/deferral.py`
    # Past this many, those that have gone are dropped from `aliases`.
    most_aliases = 16

    def __init__(self, first: "Tensor", plain: bool = True, external: bool = False) -> None:
        self.array = first._array
        # Whether ops may use the aliases as they are: none is traced, external, or behind its base's history.
        self.plain, self.external = plain, external
        # Kept only while the order may yet change.
        self.aliases: list[weakref.ref[Tensor]] | None = None
        if plain and not self.array.flags.c_contiguous:
            self.aliases = [weakref.ref(first)]


def storage_of(tensor: "Tensor") -> Storage:
    """A tensor's storage, made when it is first needed."""
    if tensor._storage is not None and tensor._storage.deferred:
        refresh(tensor)
    if tensor._storage is None:
        if type(tensor._array) is not ndarray:
            tensor._array = kernels.as_array(tensor._array)
        tensor._storage = Storage(tensor)
    return tensor._storage


def share(alias: "Tensor", source: "Tensor", recipe: Recipe | None) -> None:
    """Put `alias` on the storage of `source`."""
    storage = alias._storage = source._storage or storage_of(source)
    alias._recipe = recipe
    if (aliases := storage.aliases) is not None:
        aliases.append(weakref.ref(alias))
        if len(aliases) > storage.most_aliases:
            aliases[:] = {id(reference): reference for reference in aliases if reference() is not None}.values()
            storage.most_aliases = 2 * len(aliases) + Storage.most_aliases


def link(view: "Tensor", source: "Tensor", op: Any, params: dict) -> None:
    """Note that `view` is `op(source, **params)`, in memory and in history."""
    share(view, source, (source._recipe, op, params))
    if (base := source._base) is None:
        base = source
    view._base, view._version = base, base._version


def steps_of(recipe: Recipe | None, start: Recipe | None = None) -> list[tuple[Any, dict]] | None:
    """A recipe's view ops, from those of `start` on; None if it does not begin with that one."""
    steps = []
    while recipe is not start:
        if recipe is None:
            return None
        recipe, op, params = recipe
        steps.append((op, params))
    return steps[::-1]


def replay(value: Any, steps: Any) -> Any:
    """Apply view ops to an array or a tensor."""
    for op, params in steps:
        value = op(value, **params)
    return value


def origin(tensor: "Tensor") -> tuple["Tensor", list[tuple[Any, dict]]]:
    """The tensor whose history a write to this one changes, and the view ops that lead here from it."""
    base = tensor._base
    # Assigning to `data` moves a base away from its views.
    steps = steps_of(tensor._recipe, base._recipe) if base is not None and base._storage is tensor._storage else None
    return (tensor, []) if base is None or steps is None else (base, steps)


def refresh(tensor: "Tensor") -> None:
    """Compute a deferred value, update a view after writes to its base, or unwrap what outlives its transform."""
    if (storage := tensor._storage) is None:
        return
    if storage.deferred:
        storage.settle(tensor)  # type: ignore[attr-defined]
    elif storage.stale:
        raise RuntimeError(
            "inside a transform, an alias from detach() or .data cannot follow the write that its original has had "
            "since; detach() after the write, or keep the old values with detach().clone()"
        )
    while tensor._base is not None and tensor._base._base is not None:  # the base has become a view itself
        tensor._base = tensor._base._base
    if tensor._base is not None and tensor._version != tensor._base._version:
        tensor._version = tensor._base._version
        base, steps = origin(tensor)
        with using(grad=True):
            become(tensor, replay(base, steps))
    while tensor._trace is not None and not tensor._trace.level.active:
        value = tensor._trace.level.reveal(tensor._trace, "using a tensor that was kept past the end of its transform")
        become(tensor, value.clone())
        tensor._base = tensor._recipe = None
        tensor._storage = None if tensor._trace is None else Storage(tensor, plain=False)


def become(tensor: "Tensor", value: "Tensor") -> None:
    """Give a tensor the value and the history of another."""
    tensor._array, tensor._trace = value._array, value._trace
    set_history(tensor, value._node)


def set_history(tensor: "Tensor", node: Node | None) -> None:
    """Give a tensor that has changed in place its new node. `retain_grad` follows the tensor; other hooks stay."""
    hooks = tensor._node and tensor._node.hooks
    if hooks and node is not None and node is not tensor._node:
        for key in [key for key, hook in hooks.items() if hasattr(hook, "runs_last")]:
            node.hooks = node.hooks or {}
            node.hooks[1 + max(node.hooks, default=0)] = hooks.pop(key)
    tensor._node = node


def writable(tensor: "Tensor", op_name: str) -> np.ndarray:
    """A tensor's array, for `op_name` to overwrite without recording. What the tape saved of it becomes stale."""
    return all_writable((tensor,), op_name)[0]


def all_writable(tensors: Sequence["Tensor"], op_name: str) -> list[np.ndarray]:
    """`writable` for each of several tensors."""
    arrays = []
    for tensor in tensors:
        if tensor._storage is not None and not tensor._storage.plain:
            refresh(tensor)
            if tensor._trace is not None:
                raise RuntimeError(f"{op_name} cannot update a tensor in place while a transform is tracing it")
        array = tensor._array
        if type(array) is not ndarray:
            array = tensor._array = kernels.as_array(array)
        if not array.flags.writeable:
            raise RuntimeError(
                f"{op_name}: this tensor is read-only, being expanded, on a read-only array, the parts of complex "
                "numbers, or a copy from state_dict() (where keep_vars=True gives the module's own tensors); "
                "write to a clone() of it"
            )
        arrays.append(array)
    for guarded in mode.read_only:
        if any(owner(array) is owner(guarded._array) for array in arrays):
            raise RuntimeError(f"{op_name}: this input of a Function is read-only; write to a clone()")
    if mode.journal is not None:
        for tensor, array in zip(tensors, arrays, strict=True):
            mode.journal.append((tensor, kernels.copy(array)))
    writes.stamp([*map(writes.entry, arrays)], op_name)
    return arrays
