"""One recurrent layer in one direction, as one op."""

import functools
from typing import Any

from autodiff import dtypes, kernels
from autodiff.core import Array, Tensor, mode, primitive
from autodiff.errors import InputError
from autodiff.ops.casting import uncast
from autodiff.ops.declare import accumulating
from autodiff.ops.neural.linear import linear, linear_composite
from autodiff.ops.overriding import overridable
from autodiff.ops.pointwise.conditional import relu, where
from autodiff.ops.pointwise.transcendental import tanh
from autodiff.ops.product.products import Outer
from autodiff.ops.shape.joining import stack
from autodiff.ops.tensors.conversion import layer_operands
from autodiff.ops.tensors.creation import arange

# How many gates each kind of layer has.
GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _step(kind: str, from_x: Tensor, from_h: Tensor, h: Tensor, c: Any) -> tuple[Tensor, Any]:
    """The next h and c, from the products of the input and of the state with their weights."""
    if kind == "lstm":
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    if kind == "gru":
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
        return new + (x_update + h_update).sigmoid() * (h - new), None
    return (relu if kind == "relu" else tanh)(from_x + from_h), None


@accumulating(like="x")
def _unrolled(
    x: Tensor,
    h: Any,
    c: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    lengths: Tensor | None,
    w_hr: Tensor | None = None,
    *,
    kind: str,
    reverse: bool,
    keep: bool = False,
) -> tuple:
    """The layer in ordinary ops, a step at a time."""
    sequence = x if x.ndim == 3 else x[None]
    steps, batch, _ = sequence.shape
    if h is None:
        h = x.new_zeros(batch, w_hh.shape[1])
    if c is None and kind == "lstm":
        c = x.new_zeros(batch, w_hh.shape[0] // 4)
    active = None if lengths is None else (arange(steps)[:, None] < lengths.cpu()).to(x.device)[..., None]
    dense = linear if x.dtype in kernels.REGISTRY["linear"].dtypes else linear_composite
    from_x = dense(sequence if active is None else where(active, sequence, 0), w_ih, b_ih)
    outputs = []
    for t in reversed(range(steps)) if reverse else range(steps):
        new_h, new_c = _step(kind, from_x[t], dense(h, w_hh, b_hh), h, c)
        outputs.append(new_h if w_hr is None else dense(new_h, w_hr, None))
        h = outputs[-1] if active is None else where(active[t], outputs[-1], h)
        c = new_c if active is None or c is None else where(active[t], new_c, c)
    if x.ndim == 2:
        return None, h, c
    y = stack(outputs[::-1] if reverse else outputs)
    return y if active is None else where(active, y, 0), h, c


def _gradients(
    g: tuple, x: Any, h: Any, w_ih: Any, w_hh: Any, lengths: Any, residuals: Any, kind: str, reverse: bool, needs: tuple
) -> tuple:
    arrays = *g, x, None, None, w_ih, w_hh, lengths, None, *residuals
    if x.ndim == 3 or h is None:
        return *kernels.recurrent_backward(*arrays, kind=kind, reverse=reverse, needs=needs[:7]), None
    # A cell in a loop: the engine multiplies out its weights' gradients once, for all the steps.
    dx, dh, dc, *_, from_x, from_h = kernels.recurrent_backward(
        *arrays, kind=kind, reverse=reverse, needs=needs[:3] + (False,) * 4, products=True
    )
    # Copies, since a hook may write to the inputs before then.
    weights = Outer(from_x, kernels.copy(x)), Outer(from_h, kernels.copy(h))
    return dx, dh, dc, *weights, Outer(from_x), Outer(from_h), None


@primitive(composite=_unrolled, first_order=_gradients, outputs=3)
def recurrent(
    x: Array,
    h: Array | None,
    c: Array | None,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None,
    b_hh: Array | None,
    lengths: Array | None,
    *,
    kind: str,
    reverse: bool,
    keep: bool,
) -> tuple:
    return kernels.recurrent(x, h, c, w_ih, w_hh, b_ih, b_hh, lengths, kind=kind, reverse=reverse, keep=keep)


@functools.lru_cache(maxsize=1024)
def _check(kind: str, name: str, *shapes: Any) -> None:
    """Raise unless every operand has the shape that those of x, w_ih and w_hr imply. An absent one has None."""
    x, _, _, w_ih, _, _, _, w_hr = shapes
    size, features, batch = w_ih[0] // GATES[kind], w_ih[-1], x[-2]
    rows, fed_back = size * GATES[kind], size if w_hr is None else w_hr[0]
    wanted = {
        "the input": (*x[:-1], features),
        "h": (batch, fed_back),
        "c": (batch, size),
        "weight_ih": (rows, features),
        "weight_hh": (rows, fed_back),
        "bias_ih": (rows,),
        "bias_hh": (rows,),
        "weight_hr": (fed_back, size),
    }
    for shape, (role, expected) in zip(shapes, wanted.items(), strict=True):
        if shape not in (None, expected):
            raise InputError(f"{name}: expected {role} to have shape {expected}, got {shape}")


def _keeps_wide_state(kind: str, x: Tensor, state: Any) -> bool:
    """Whether PyTorch's autocast leaves the state in float32. Then the products are not lowered here either."""
    blends_state = kind == "gru" or (kind == "lstm" and x.ndim == 2)
    return blends_state and getattr(x if state is None else state, "dtype", None) not in dtypes.NARROW_FLOATS


def recurrent_layer(
    kind: str, name: str, x: Tensor, h: Any, c: Any, weights: tuple, lengths: Any = None, reverse: bool = False
) -> tuple:
    """(y, h_n, c_n) from x (T, B, I) with T ≥ 1, or from x (B, I) for one step, where y is None.

    States are (B, H), None meaning zeros; only the kind "lstm" has c. `weights` are w_ih, w_hh, b_ih, b_hh and w_hr,
    of which the last three may be None. Past its entry in `lengths`, (B,) int64, a sample keeps its state and gives 0.
    """
    if mode.autocast is not None and _keeps_wide_state(kind, x, c if kind == "lstm" else h):
        return uncast(recurrent_layer)(kind, name, x, h, c, weights, lengths, reverse)
    operands = layer_operands((x, h, c), *weights)
    _check(kind, name, *[None if operand is None else operand._array.shape for operand in operands])
    x, h, c, w_ih, w_hh, b_ih, b_hh, w_hr = operands
    if w_hr is not None or x.dtype not in kernels.REGISTRY["recurrent"].dtypes or 0 in x.shape:
        return _unrolled(x, h, c, w_ih, w_hh, b_ih, b_hh, lengths, w_hr, kind=kind, reverse=reverse)
    keep = mode.grad and (w_hh.requires_grad or any(tensor is not None and tensor.requires_grad for tensor in operands))
    return recurrent(x, h, c, w_ih, w_hh, b_ih, b_hh, lengths, kind=kind, reverse=reverse, keep=keep)


# The layers call this directly, as `nn.functional` has no recurrent functions.
overridable({"recurrent_layer": recurrent_layer})
