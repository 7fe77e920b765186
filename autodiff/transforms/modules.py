"""Calling a module with other values for its parameters and buffers. A module is whatever names them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from autodiff.core import Tensor, become, refresh, share, wrap
from autodiff.ops.aliasing import note_capture
from autodiff.transforms.boundary import to_tensor
from autodiff.trees import leaves, map_leaves

__all__ = ["functional_call"]
# The pairs of every `swapped` block under way, which a checkpoint needs when it runs again.
active_swaps: ContextVar[tuple[tuple[Tensor, Tensor], ...]] = ContextVar("active_swaps", default=())
# The thread that has swapped each tensor, by the tensor's id.
_swappers: dict[int, int] = {}


def _adopt(tensor: Tensor, source: Tensor) -> Tensor:
    """Make `tensor` a double of `source`: the same memory and the same history."""
    refresh(source)
    share(tensor, source, source._recipe)
    become(tensor, source)
    tensor._base, tensor._version = source._base, source._version
    return tensor


def _double(source: Tensor) -> Tensor:
    return _adopt(wrap(None), source)


@contextlib.contextmanager
def _claimed(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep other threads from swapping these tensors too, which would mix up the values and lose the originals."""
    thread = threading.get_ident()
    new = {id(tensor) for tensor in tensors if _swappers.get(id(tensor)) != thread}
    try:
        if any(_swappers.setdefault(key, thread) != thread for key in new):
            raise RuntimeError(
                "another thread is running this module in functional_call or gradcheck: give each a copy.deepcopy"
            )
        yield
    finally:
        for key in new:
            if _swappers.get(key) == thread:
                del _swappers[key]


@contextlib.contextmanager
def swapped(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """For a block, the first tensor of each pair stands for the second, wherever and however often it is held."""
    with _claimed([tensor for tensor, _ in pairs]):
        originals, values = ([_double(pair[side]) for pair in pairs] for side in (0, 1))
        token = active_swaps.set((*active_swaps.get(), *zip([tensor for tensor, _ in pairs], values, strict=True)))
        try:
            for (tensor, _), value in zip(pairs, values, strict=True):
                _adopt(tensor, value)
            yield
        finally:
            active_swaps.reset(token)
            for (tensor, given), original, value in zip(pairs, originals, values, strict=True):
                if tensor._version > value._version:  # a recorded write belongs to the tensor that was given
                    note_capture(given)
                    _adopt(given, tensor)
                _adopt(tensor, original)


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors, by name, in place of its own, which stay as they are.

    Tied weights stay tied. Updates in place, as of running statistics, go to the given tensors. With `strict`, every
    parameter and buffer must be given. No other thread may use the module meanwhile.
    """
    dicts = parameter_and_buffer_dicts
    dicts = [dicts] if isinstance(dicts, Mapping) else dicts
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    chosen: dict[int, Any] = {}
    for name, value in (item for given in dicts for item in given.items()):
        if name not in own:
            raise KeyError(f"functional_call: the module has no parameter or buffer {name!r}")
        if chosen.setdefault(id(own[name]), value) is not value:
            raise ValueError(f"functional_call: {name!r} got two values, under this name or one that is tied to it")
    if strict and (missing := [name for name, tensor in own.items() if id(tensor) not in chosen]):
        raise KeyError(f"functional_call: strict=True, but there is no value for {missing}")
    pairs = [(tensor, to_tensor(chosen[id(tensor)])) for tensor in set(own.values()) if id(tensor) in chosen]
    if not tie_weights and sum(id(tensor) in chosen for tensor in own.values()) > len(pairs):
        raise NotImplementedError("functional_call cannot untie weights: leave tie_weights=True")

    def kept_apart(value: Any) -> Any:
        """The module's own tensors change on the way in and out, which arguments and results must not."""
        if not any(id(x) in chosen for x in leaves(value)):
            return value
        return map_leaves(lambda x: _double(x) if id(x) in chosen else x, value)

    args, kwargs = kept_apart((() if args is None else args if isinstance(args, tuple) else (args,), kwargs or {}))
    with swapped(pairs):
        return kept_apart(module(*args, **kwargs))
