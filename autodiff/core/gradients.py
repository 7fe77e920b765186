"""What the engine does with the gradients that rules return: undo broadcasting, cast, and add up."""

import functools
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from autodiff import dtypes, kernels
from autodiff.core.tape import OPS, Node
from autodiff.core.tensor import Tensor, wrap
from autodiff.kernels import DeviceArray, Formula, tuning

_ARRAYS = (ndarray, DeviceArray)
_ADD = Formula(lambda x, y: x + y, 2)


class Partial:
    """A gradient that a rule returns with more to say than its values. Each kind is defined beside its op."""

    shape = None

    def __init__(self, gradient: Any, where: Any = None) -> None:
        self.gradient, self.where = gradient, where

    def for_node(self, node: Node, source: Node | None) -> Any:
        """This gradient, from a rule of `source`, as a `Total` of `node` or as plain values."""
        raise NotImplementedError


class Piece(Partial):
    """A gradient that waits until its node's is complete, since many of a kind cost less together than one by one."""

    # Kinds are added up in the order of their turns.
    turn = 0

    def for_node(self, node: Node, source: Node | None) -> "Total":
        total = Total(node)
        total.pieces.append(self)
        return total

    @classmethod
    def add_all(cls, pieces: Sequence, total: "Total", on_tensors: bool, cache: dict) -> None:
        """Add all the pieces of this kind to `total.dense`. `cache` lasts for the backward pass."""
        raise NotImplementedError

    @classmethod
    def through_view(cls, total: "Total") -> Sequence | None:
        """For the node of a view, whose first piece is of this kind: its pieces as its source's, if they can be."""
        return None


class OfOutput(Piece):
    """The gradient of output number `where` of an op that has several. Together they make a tuple."""

    @classmethod
    def add_all(cls, pieces: Sequence, total: "Total", on_tensors: bool, cache: dict) -> None:
        outputs: list = [None] * total.node.shape
        for piece in pieces:
            earlier = outputs[piece.where]
            outputs[piece.where] = piece.gradient if earlier is None else earlier + piece.gradient
        total.dense = tuple(outputs)


class Total:
    """A node's gradient while it is more than one plain array."""

    __slots__ = ("dense", "mask", "node", "owned", "pieces", "terms")

    def __init__(self, node: Node) -> None:
        self.node, self.terms = node, 0
        self.dense: Any = None
        # Whether `dense` is the engine's own, so that it may add in place.
        self.owned = False
        # The `Mask` of the elements that count, while every term so far has had one.
        self.mask: Any = None
        self.pieces: list[Piece] = []

    def add(self, term: Any, mask: Any = None, owned: bool = False) -> "Total":
        """Add an array, a tensor or another `Total`."""
        if type(term) is Total:
            self.pieces += term.pieces
            return self if term.dense is None else self.add(term.dense, term.mask, term.owned)
        if self.dense is None:
            self.dense, self.mask, self.owned = term, mask, owned
            return self
        self.mask = None if mask is None or self.mask is None else self.mask | mask
        self.expect(1)
        if owned and term.dtype is self.dense.dtype:
            self.dense, term, self.owned = term, self.dense, True
        if not isinstance(self.dense, _ARRAYS):
            self.dense = self.dense + term
        elif not self.owned:
            self.dense = kernels.evaluate(_ADD, self.dense, term)
            self.owned = isinstance(self.dense, _ARRAYS)
        else:
            kernels.add_into(self.dense, term)
        return self

    def expect(self, terms: int) -> None:
        """Count terms that are about to be added to `dense`. Many would stall a 16-bit sum, so that is widened."""
        self.terms += terms
        if self.terms >= tuning.NARROW_TERMS and self.dense.dtype in dtypes.NARROW_FLOATS:
            self.dense = OPS["cast"].call(self.dense, dtype=dtypes.FALLBACK[self.dense.dtype])
            self.owned = isinstance(self.dense, _ARRAYS)

    def finish(self, on_tensors: bool, cache: dict) -> tuple[Any, Any, bool]:
        """The gradient (a tuple, for an op with several outputs), its mask, and whether the engine owns it."""
        kinds: dict[Any, None] = dict.fromkeys(map(type, self.pieces))
        for kind in sorted(kinds, key=lambda kind: kind.turn) if len(kinds) > 1 else kinds:
            pieces = [piece for piece in self.pieces if type(piece) is kind] if len(kinds) > 1 else self.pieces
            kind.add_all(pieces, self, on_tensors, cache)
        gradient = self.dense if self.terms < tuning.NARROW_TERMS else fit(self.dense, self.node, None)
        return gradient, None if kinds else self.mask, self.owned


def add(total: Any, gradient: Any, node: Node) -> Any:
    """The sum of two gradients of `node`."""
    kind = type(total)
    if kind is Total:
        return total.add(gradient)
    is_large = kind is ndarray and total.size >= tuning.NATIVE_ELEMENTS
    if is_large or type(gradient) is Total or node.dtype in dtypes.NARROW_FLOATS:
        return Total(node).add(total).add(gradient)
    return total + gradient


@functools.lru_cache(maxsize=1024)
def broadcast_axes(shape: tuple[int, ...], larger: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes along which `shape` repeats to become `larger`; None if it does not broadcast to that."""
    padded = (1,) * (len(larger) - len(shape)) + shape
    axes = tuple([i for i in range(len(larger)) if padded[i] != larger[i]])
    return axes if len(shape) <= len(larger) and all(padded[i] == 1 for i in axes) else None


def sum_to(x: Any, shape: tuple[int, ...], maker: Node | None = None) -> Any:
    """Undo the broadcast of `shape` to that of x, a tensor or an array, which a rule of `maker` may have returned."""
    axes = broadcast_axes(shape, x.shape)
    if axes is None:
        name = maker.name() if maker else "backward"
        raise RuntimeError(f"{name} gave a gradient of shape {x.shape} for an input of shape {shape}")
    if axes and type(x) is ndarray:
        return kernels.reduce_sum(x, axes=axes).reshape(shape)
    summed = OPS["sum"](x, dims=tuple([i - x.ndim for i in axes]), keepdim=True) if axes else x
    return OPS["reshape"](summed, shape=shape)


def fit(gradient: Any, node: Node, source: Node | None) -> Any:
    """A gradient that a rule of `source` returned, in the shape and dtype of `node`."""
    if gradient.shape != node.shape:
        if isinstance(gradient, Partial):
            return gradient.for_node(node, source)
        gradient = sum_to(gradient, node.shape, source)
    return gradient if gradient.dtype == node.dtype else OPS["cast"].call(gradient, dtype=node.dtype)


def fit_all(gradients: Sequence, parents: tuple, node: Node) -> list:
    """What a node's op has pulled, in the shapes and dtypes of the parents, and None for those that are None."""
    if len(gradients) != len(parents):
        raise ValueError(f"{node.name()} gave {len(gradients)} gradients for {len(parents)} inputs")
    fitted = []
    for parent, g in zip(parents, gradients):  # noqa: B905 (a keyword makes zip three times as slow)
        if parent is not None and g is not None and (g.shape != parent.shape or g.dtype is not parent.dtype):
            g = fit(g, parent, node)
        fitted.append(parent and g)
    return fitted


def conjugated(gradient: Any) -> Any:
    """Convert between the engine's complex gradients and PyTorch's, which users see."""
    return gradient.conj() if gradient.dtype in dtypes.COMPLEX else gradient


def run_hooks(node: Node, g: Any, mask: Any) -> tuple[Any, Any, bool]:
    """Show a node's gradient to its hooks, each of which may change or replace it."""
    on_tensors = isinstance(g, Tensor)
    shown = conjugated(g).clone() if on_tensors else wrap(kernels.copy(conjugated(g)))
    for hook in sorted((node.hooks or {}).values(), key=lambda hook: hasattr(hook, "runs_last")):
        result = hook(shown)
        if result is not None:
            if not isinstance(result, Tensor) or result.shape != node.shape or result.dtype != node.dtype:
                raise TypeError(f"a hook must return None or a {node.dtype} tensor of shape {node.shape}: {result!r}")
            shown, mask = result, None
    # Hooks may keep what they saw or returned.
    return conjugated(shown).clone() if on_tensors else kernels.copy(conjugated(shown._values("a hook"))), mask, False
