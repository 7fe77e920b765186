"""Recurrent layers, as ONNX's own, which take sequences of any length."""

from typing import Any

import numpy as np

from autodiff.onnx.forms.table import form
from autodiff.onnx.graph import NoForm, Value, concatenate, where

# For each kind: ONNX's operator, its attributes, and which of our gates it has first, second and so on.
_KINDS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "tanh": ("RNN", {}, [0]),
    "relu": ("RNN", {"activations": ["Relu"]}, [0]),
}


def _regated(x: Value, order: list[int]) -> Value:
    """A weight or a bias with its gates in another order, and with an axis for the one direction."""
    rows = np.arange(x.shape[0]).reshape(len(order), -1)[order].reshape(1, -1)
    return x.at(0, rows) if x.array is None else x.graph.constant(x.array[rows])


@form("recurrent")
def _recurrent(
    x: Value,
    h: Value | None,
    c: Value | None,
    w_ih: Value,
    w_hh: Value,
    b_ih: Value | None,
    b_hh: Value | None,
    lengths: Value | None,
    *,
    kind: str,
    reverse: bool,
    keep: bool,
) -> tuple:
    if x.ndim == 2 or x.dtype.itemsize == 8:  # one step of a cell is faster as products, and runtimes lack float64
        raise NoForm
    (name, attributes, order), (rows, size) = _KINDS[kind], w_hh.shape
    biases = [_regated(x.like(np.zeros(rows) if bias is None else bias), order) for bias in (b_ih, b_hh)]
    arrays = [bias.array for bias in biases if bias.array is not None]
    bias = x.like(np.hstack(arrays)) if len(arrays) == 2 else concatenate(biases, 1)
    states = [h, c] if kind == "lstm" else [h]
    y, *lasts = x.op(
        name,
        *[_regated(x.like(weight), order) for weight in (w_ih, w_hh)],
        bias,
        lengths and lengths.to(np.int32),
        *[state and state.unsqueeze(0) for state in states],
        hidden_size=size,
        direction="reverse" if reverse else "forward",
        outputs=1 + len(states),
        **attributes,
    )
    lasts = [last.op("Squeeze", axes=[0]) for last in lasts]
    if lengths is not None:  # ONNX Runtime gives zeros for an empty sequence, and not the first state
        is_empty = (lengths == 0).unsqueeze(1)
        lasts = [where(is_empty, state, last) if state else last for state, last in zip(states, lasts, strict=True)]
    return y.op("Squeeze", axes=[1]), *lasts
