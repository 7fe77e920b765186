"""Asking the tape for gradients: `backward`, `grad`, and hooks."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from autodiff import dtypes, kernels
from autodiff.conventions import pytorch
from autodiff.core import Node, Operand, Pause, Tensor, anywhere, as_operand, feeds_on_transform, mode, refresh, wrap
from autodiff.errors import InputError
from autodiff.kernels import fork_safe_lock
from autodiff.ops.declare import attribute, method
from autodiff.ops.effects import assumed, forbid_replay, recorder
from autodiff.ops.index.writes import write
from autodiff.transforms.batching import vmap
from autodiff.transforms.reverse import gradients

_trace_of = attrgetter("_trace")

# By id, the inputs for which `grad` has made a gradient with a graph. That graph leaves out an input in which the
# gradient is constant, as it is after a ReLU, where PyTorch's keeps it and finds zeros.
_differentiated: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def _listed(tensors: Any) -> list:
    is_one = isinstance(tensors, (Tensor, np.ndarray, str, dict)) or not hasattr(tensors, "__iter__")
    return [tensors] if is_one else list(tensors)


def _node_of(tensor: Any, caller: str, role: str) -> Node:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{caller}: {role} must be a tensor, got {type(tensor).__name__}")
    if tensor._storage is not None:
        refresh(tensor)
    if tensor._trace is not None:
        tensor.detach()  # a custom rule that gets here starts again, as opaque code
        raise RuntimeError(f"{caller} cannot run on a tensor inside jvp or vmap: use ad.grad or ad.vjp there")
    if tensor._node is None:
        raise RuntimeError(
            f"{caller}: {role} does not require grad; it was made under no_grad, detached, "
            "or computed only from tensors without requires_grad=True"
        )
    return tensor._node


def _target_of(tensor: Any, caller: str, role: str) -> Node:
    """The node of a tensor whose own gradient is asked for."""
    return with_whole_gradient(_node_of(tensor, caller, role), caller, role)


def with_whole_gradient(node: Node, caller: str, role: str) -> Node:
    """A node, unless a part of its gradient goes by another way."""
    if node.op is not None and not node.op.sees_whole_gradient:
        raise RuntimeError(
            f"{caller}: {role} is a result of a compiled function, and the gradient from its other results passes it "
            "by; call the function uncompiled, or compile its two halves apart"
        )
    return node


def _seed(output: Tensor, gradient: Any, caller: str) -> Tensor:
    data = output._array
    if gradient is None:
        if data.size != 1 or data.dtype in dtypes.COMPLEX:
            raise RuntimeError(
                f"{caller}: the output is {output.dtype} of shape {output.shape}; "
                "reduce it to one real number, as with sum(), or pass its gradient"
            )
        one = data.dtype.type(1)
        values = np.full(data.shape, one) if data.ndim else one
        return wrap(kernels.on_device_of(values, data))
    if type(gradient) is not Tensor or gradient._storage is not None:
        refresh(gradient := as_operand(gradient))
    if gradient._array.shape != data.shape:
        raise InputError(f"{caller}: the gradient has shape {gradient.shape}, but the output has shape {output.shape}")
    if gradient.device is not output.device:
        raise RuntimeError(f"{caller}: the gradient is on {gradient.device}, but the output is on {output.device}")
    gradient = gradient if gradient._array.dtype is data.dtype else gradient.to(data.dtype)
    return gradient.conj() if data.dtype in dtypes.COMPLEX else gradient


class BackwardPass(NamedTuple):
    """What a call of `backward` asks for: the gradients of Σ seed · root at `targets`, or at every leaf if None."""

    roots: Sequence[Node]
    seeds: Sequence[Tensor]
    targets: Sequence[Node] | None
    retain: bool
    create_graph: bool
    pauses: Sequence[Pause] = ()


Gradients: TypeAlias = dict[Node, Tensor]
BackwardHook: TypeAlias = Callable[[BackwardPass, Callable[[BackwardPass], Gradients]], Gradients]
_backward_hooks: dict[int, BackwardHook] = {}


def register_backward_hook(hook: BackwardHook) -> "RemovableHandle":
    """Let `hook(backward_pass, proceed)` wrap each `backward`, on every thread, as training on several ranks does.

    `proceed(backward_pass)` gives the gradient at each leaf's node. What the hook returns is added to the `grad`s.
    """
    return RemovableHandle(_backward_hooks, hook)


def _through_hooks(hooks: Sequence[BackwardHook], backward_pass: BackwardPass) -> Gradients:
    if not hooks:
        return gradients(*backward_pass)
    return hooks[-1](backward_pass, functools.partial(_through_hooks, hooks[:-1]))


# Held while a gradient is added to a `grad`, since several threads may share a tensor.
accumulating = fork_safe_lock()


def _accumulate(tensor: Tensor, gradient: Tensor) -> None:
    new, old = gradient._array, tensor._array
    is_alike = new.shape == old.shape and (type(new) is type(old) or new.device == old.device)
    if tensor._grad is None and is_alike and not anywhere:
        tensor._grad = gradient
        return
    # A tensor without axes may take part in ops on another device.
    gradient = gradient if gradient.device is tensor.device else gradient.to(tensor.device)
    if tensor.grad is None:
        tensor.grad = gradient
    elif gradient.requires_grad or tensor.grad.requires_grad:
        tensor.grad = tensor.grad + gradient
    else:
        write(tensor.grad, tensor.grad + gradient, "backward")


# The hooks that run once a leaf's `grad` has been added to, by the leaf's id.
_hooked_leaves: dict[int, dict] = {}


def _count_hooked_leaves() -> int:
    return sum(map(bool, _hooked_leaves.values()))


def _run_leaf_hooks(found: Gradients) -> None:
    for tensor in [node.params() for node in found if node.op is None]:
        for hook in [*_hooked_leaves.get(id(tensor), {}).values()]:
            forbid_replay("a leaf has a hook that runs after its gradient is stored")
            if hook(tensor) is not None:
                raise RuntimeError("a hook that runs after a gradient is stored must return None, and write to grad")


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Operand | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
    *,
    grad_variables: Operand | None = None,
) -> None:
    """Add the gradients of `tensors` to `grad` of every leaf, or of `inputs` alone. If it raises, no leaf's changes.

    `grad_tensors` has a gradient for each tensor, of its shape; None stands for 1 if the tensor has one element.
    `grad_variables` is its older name.
    """
    grad_tensors = grad_variables if grad_tensors is None else grad_tensors
    _backward(*_roots_and_seeds(tensors, grad_tensors, "backward"), retain_graph, create_graph, inputs)


def _backward(
    roots: list[Node], seeds: list[Tensor], retain_graph: bool | None, create_graph: bool, inputs: Any
) -> None:
    if any(map(_trace_of, seeds)):
        raise RuntimeError("backward cannot store gradients from inside jvp or vmap: use ad.autograd.grad there")
    if mode.differentiating and feeds_on_transform(roots):
        raise RuntimeError(
            "backward: inside a transform, a step on the stored gradients would lose their dependence on its "
            "arguments; write the step with ad.grad, or detach() those arguments"
        )
    named = None if inputs is None else {_target_of(x, "backward", "an input"): x for x in _listed(inputs)}
    if named == {}:
        raise InputError("backward: inputs is empty")
    retain = create_graph if retain_graph is None else retain_graph
    asked = roots, seeds, None if named is None else list(named), retain, create_graph
    if anywhere and (recording := recorder()):
        recording.require_items(_backward_hooks)
        assumed(_count_hooked_leaves)
    found = _through_hooks([*_backward_hooks.values()], BackwardPass(*asked)) if _backward_hooks else gradients(*asked)
    before, mode.grad = mode.grad, create_graph
    try:
        with accumulating:
            for node, gradient in found.items():
                tensor = node.params() if named is None else named[node]
                if tensor is not None and tensor._node is node:
                    _accumulate(tensor, gradient)
        if _hooked_leaves:
            _run_leaf_hooks(found)
    finally:
        mode.grad = before


def _roots_and_seeds(outputs: Any, given: Any, caller: str) -> tuple[list[Node], list[Tensor]]:
    outputs = _listed(outputs)
    given = [None] * len(outputs) if given is None else _listed(given)
    if len(given) != len(outputs):
        raise InputError(f"{caller}: got {len(given)} gradients for {len(outputs)} outputs")
    roots, seeds = [], []
    for output, gradient in zip(outputs, given, strict=True):
        roots.append(_node_of(output, caller, "the output"))
        seeds.append(_seed(output, gradient, caller))
    return roots, seeds


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Operand | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | Any, ...]:
    """The gradient of `outputs` for each of `inputs`, in its shape; no `grad` attribute changes.

    With `create_graph` the gradients can be differentiated in turn. An input that the outputs do not depend on is an
    error, unless `allow_unused` (None for it) or `materialize_grads` (zeros). With `is_grads_batched`, `grad_outputs`
    and the results have one more leading axis.
    """
    if is_grads_batched:
        options = retain_graph, create_graph, only_inputs, allow_unused
        one = functools.partial(grad, outputs, inputs, materialize_grads=materialize_grads)
        return vmap(lambda seeds: one(seeds, *options))([as_operand(seed) for seed in _listed(grad_outputs)])
    roots, seeds = _roots_and_seeds(outputs, grad_outputs, "grad")
    inputs = _listed(inputs)
    targets = [_target_of(x, "grad", f"input {i}") for i, x in enumerate(inputs)]
    if not targets:
        raise InputError("grad: inputs is empty")
    found = gradients(roots, seeds, targets, create_graph if retain_graph is None else retain_graph, create_graph)
    for i, node in enumerate(targets):
        if node not in found and materialize_grads:
            found[node] = wrap(kernels.zeros(node.shape, node.dtype, like=inputs[i]._array))
        elif node not in found and not allow_unused:
            if _differentiated.get(id(inputs[i])) is inputs[i]:
                found[node] = inputs[i].masked_fill(inputs[i].new_ones((), dtype=bool), 0)
                found[node] = found[node] if create_graph else found[node].detach()
                continue
            raise RuntimeError(f"grad: the outputs do not depend on input {i}; pass allow_unused=True to get None")
    if create_graph and pytorch.flat_second_derivatives:
        _differentiated.update({id(x): x for x, node in zip(inputs, targets, strict=True) if node in found})
    return tuple(found.get(node) for node in targets)


_handle_ids = itertools.count(1)


class RemovableHandle:
    """Returned when a hook is registered: call `remove()`, or use it as a context manager.

    It puts `hook`, if there is one, in `hooks_dict` under a new `id`. Removing also drops that id from `extra_dict`.
    """

    _extras: Sequence[dict] = ()

    def __init__(self, hooks_dict: dict, hook: Any = None, *, extra_dict: dict | list[dict] | None = None) -> None:
        # A dict that was unpickled may have ids from another process.
        self._hooks, self._key = hooks_dict, max(next(_handle_ids), 1 + max(hooks_dict, default=0))
        if extra_dict is not None:
            self._extras = [extra_dict] if isinstance(extra_dict, dict) else extra_dict
        if hook is not None:
            hooks_dict[self._key] = hook

    @property
    def id(self) -> int:
        """The hook's key in its dict."""
        return self._key

    def remove(self) -> None:
        """Unregister the hook."""
        for table in (self._hooks, *self._extras):
            table.pop(self._key, None)
        self._hooks, self._extras = {}, ()

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


@method
def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(gradient)` when this tensor's gradient is complete; a tensor that it returns replaces the gradient."""
    node = _target_of(tensor, "register_hook", "the tensor")
    if node.hooks is None:
        node.hooks = {}
    return RemovableHandle(node.hooks, hook)


@method
def register_post_accumulate_grad_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook(tensor)` at the end of each `backward` that has added to this leaf's `grad`."""
    if _node_of(tensor, "register_post_accumulate_grad_hook", "the tensor").op is not None:
        raise RuntimeError("register_post_accumulate_grad_hook: the tensor is no leaf; use register_hook")
    if id(tensor) not in _hooked_leaves:
        _hooked_leaves[id(tensor)] = {}
        weakref.finalize(tensor, _hooked_leaves.pop, id(tensor))
    return RemovableHandle(_hooked_leaves[id(tensor)], hook)


@attribute
def retains_grad(tensor: Tensor) -> bool:
    """Whether `retain_grad` has been called on this tensor, which is no leaf."""
    node = tensor.grad_fn
    return node is not None and any(hasattr(hook, "runs_last") for hook in (node.hooks or {}).values())


@method
def retain_grad(tensor: Tensor) -> None:
    """Make `backward` fill `grad` on this tensor although it is no leaf."""
    node, reference = _target_of(tensor, "retain_grad", "the tensor"), weakref.ref(tensor)

    def keep(gradient: Tensor) -> None:
        if (kept := reference()) is not None:
            with accumulating:
                _accumulate(kept, gradient.clone())

    keep.runs_last = True  # type: ignore[attr-defined]
    if node.op is not None and not tensor.retains_grad:
        register_hook(tensor, keep)


def _tensor_backward(
    tensor: Tensor,
    gradient: Operand | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Sequence[Tensor] | None = None,
) -> None:
    """Add this tensor's gradient to `grad` of every leaf. `gradient`, of its shape, defaults to 1."""
    root = _node_of(tensor, "backward", "the output")
    _backward([root], [_seed(tensor, gradient, "backward")], retain_graph, create_graph, inputs)


method(_tensor_backward, "backward")
