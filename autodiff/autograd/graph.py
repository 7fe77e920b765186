"""The tape as PyTorch's `autograd.graph` shows it: its nodes, and hooks on the tensors that they save."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from autodiff.autograd.engine import RemovableHandle, with_whole_gradient
from autodiff.core import Handler, Node, Op, Tensor, mode, tick, without, wrap, writable, writes
from autodiff.core.op import Output
from autodiff.kernels import DeviceArray, owner
from autodiff.ops.effects import forbid_replay
from autodiff.trees import leaves

__all__ = ["Node", "disable_saved_tensors_hooks", "increment_version", "save_on_cpu", "saved_tensors_hooks"]


def _next_functions(node: Node) -> tuple[tuple[Node | None, int], ...]:
    """For each input, its node or None, and 0: here each of an op's several outputs has a node of its own."""
    return tuple((parent, 0) for parent in node.parents)


def _variable(node: Node) -> Tensor | None:
    """The tensor of a leaf."""
    if node.op is not None:
        raise AttributeError(f"{node} is no leaf, so it has no variable")
    return node.params()


def _register_prehook(node: Node, hook: Callable[[tuple[Tensor]], tuple[Tensor] | None]) -> RemovableHandle:
    """Call `hook((gradient,))` before this node's gradient goes on; a tuple that it returns replaces the gradient."""
    with_whole_gradient(node, "register_prehook", "this node's tensor")
    if node.hooks is None:
        node.hooks = {}
    return RemovableHandle(node.hooks, lambda gradient: (hook((gradient,)) or (None,))[0])


def _register_hook(node: Node, hook: Callable[[tuple, tuple[Tensor]], None]) -> RemovableHandle:
    """On a leaf's node, call `hook((), (grad,))` after each `backward` that has added to the leaf's `grad`."""
    if node.op is not None:
        raise NotImplementedError(
            f"register_hook: the ops of this tape are not PyTorch's, so a hook on {node} would get other gradients; "
            "use register_prehook, or register_hook of the op's input tensors"
        )
    return node.params().register_post_accumulate_grad_hook(lambda leaf: hook((), (leaf.grad,)))


Node.next_functions, Node.variable = property(_next_functions), property(_variable)  # type: ignore[attr-defined]
Node.register_prehook, Node.register_hook = _register_prehook, _register_hook  # type: ignore[attr-defined]


class _Packed:
    """What the pack hook made of one saved array."""

    def __init__(self, array: Any, pack: Callable) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.memory = weakref.ref(owner(array)) if array.ndim else lambda: None
        self.content = pack(wrap(array).detach())

    def unpacked(self, unpack: Callable, node: Node) -> Any:
        tensor = unpack(self.content)
        if not isinstance(tensor, Tensor) or tensor.shape != self.shape:
            raise TypeError(f"the unpack hook must give a tensor of shape {self.shape} for {node.name()}")
        array = tensor.detach().to(self.dtype)._values("an unpack hook")
        if array.ndim and owner(array) is self.memory():
            writes.check_values(node, [array])
        return array


def _converted(saved: Any, change: Callable[[Any], Any]) -> Any:
    return tuple(_converted(item, change) for item in saved) if type(saved) in (tuple, list) else change(saved)


class _Unpacking(Op):
    """The op of a node whose saved values are packed. For each pull, the node gets its own op and values back."""

    saves = True

    def __init__(self, op: Op, unpack: Callable) -> None:
        self.op, self.unpack, self.name, self.carries_mask = op, unpack, op.name, op.carries_mask
        self.elementwise, self.sees_whole_gradient = op.elementwise, op.sees_whole_gradient

    def pull(self, node: Node, g: Any, parents: tuple, on_tensors: bool) -> Sequence:
        packed = node.saved
        values = _converted(packed, lambda x: x.unpacked(self.unpack, node) if type(x) is _Packed else x)
        node.op, node.saved = self.op, values
        try:
            return self.op.pull(node, g, parents, on_tensors)
        finally:
            node.op, node.saved = self, packed


class saved_tensors_hooks(Handler):
    """Inside the block, the tape keeps `pack_hook(tensor)` for each tensor that an op saves.

    A backward pass calls `unpack_hook` on that, for a tensor of the same values. Of nested blocks the innermost holds.
    """

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> Self:
        for handler in mode.handlers:
            if isinstance(handler, disable_saved_tensors_hooks):
                raise RuntimeError(handler.error_message)
        forbid_replay("it has hooks on saved tensors")
        return super().__enter__()

    def _pack(self, value: Any) -> Any:
        # A stand-in for values that no rule reads rests on `bytes`.
        is_array = isinstance(value, np.ndarray | np.generic | DeviceArray) and type(value.base) is not bytes
        return _Packed(value, self.pack_hook) if is_array else value

    def apply(self, op: Op, inputs: Sequence[Any], params: dict, proceed: Callable[..., Any]) -> Any:
        start, result = tick(), proceed(op, inputs, params)
        if self is not [handler for handler in mode.intercepting if isinstance(handler, saved_tensors_hooks)][-1]:
            return result
        node = next((y._node for y in leaves(result) if isinstance(y, Tensor) and y._node is not None), None)
        node = node.parents[0] if node is not None and type(node.op) is Output else node
        if node is not None and node.number > start and node.saved:
            with without([h for h in mode.intercepting if isinstance(h, saved_tensors_hooks)], grad=False):
                packed = _converted(tuple(node.saved), self._pack)
            node.op, node.saved, node.pull = _Unpacking(node.op, self.unpack_hook), packed, None
        return result


class save_on_cpu(saved_tensors_hooks):
    """Inside the block, what ops save waits in main memory, and returns to its device for the backward pass."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.cpu(), x.device), lambda packed: packed[0].to(packed[1]))


class disable_saved_tensors_hooks(Handler):
    """A block in which `saved_tensors_hooks` raises RuntimeError with `error_message`."""

    def __init__(self, error_message: str) -> None:
        self.error_message = error_message

    def __enter__(self) -> Self:
        if any(isinstance(handler, saved_tensors_hooks) for handler in mode.handlers):
            raise RuntimeError(self.error_message)
        return super().__enter__()


def increment_version(tensor: Tensor | Iterable[Tensor]) -> None:
    """Tell the tape that outside code has written to these tensors, so that what saved them raises in `backward`."""
    for each in [tensor] if isinstance(tensor, Tensor) else tensor:
        writable(each, "outside code")
