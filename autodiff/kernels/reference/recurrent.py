"""Recurrent layers, one step at a time."""

from typing import Any

import numpy as np


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _step(kind: str, from_x: np.ndarray, from_h: np.ndarray, h: np.ndarray, c: np.ndarray) -> tuple:
    """The next h and c, and the function from their gradients to those of from_x, from_h, h and c."""
    total = from_x + from_h
    if kind == "lstm":
        i, f, g, o = np.split(total, 4, axis=1)
        i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
        squashed = np.tanh(f * c + i * g)

        def lstm_backward(dh: np.ndarray, dc: np.ndarray) -> tuple:
            dc = dc + dh * o * (1 - squashed**2)
            parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)
            return np.hstack(parts), np.hstack(parts), 0, dc * f

        return o * squashed, f * c + i * g, lstm_backward
    if kind == "gru":
        r, z, _ = np.split(_sigmoid(total), 3, axis=1)
        x_candidate, h_candidate = (np.split(product, 3, axis=1)[2] for product in (from_x, from_h))
        n = np.tanh(x_candidate + r * h_candidate)

        def gru_backward(dh: np.ndarray, dc: np.ndarray) -> tuple:
            dn = dh * (1 - z) * (1 - n**2)
            dr, dz = dn * h_candidate * r * (1 - r), dh * (h - n) * z * (1 - z)
            return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z, dc

        return (1 - z) * n + z * h, c, gru_backward
    new, slope = (np.maximum(total, 0), total > 0) if kind == "relu" else (np.tanh(total), 1 - np.tanh(total) ** 2)
    return new, c, lambda dh, dc: (dh * slope, dh * slope, 0, dc)


def _or_zeros(array: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.zeros(shape, dtype) if array is None else array


def _sequence(x: np.ndarray, lengths: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """x as (T, B, I) with zeros for padding, and the mask (T, B, 1) of the steps that count."""
    x = x if x.ndim == 3 else x[None]
    limits = np.full(x.shape[1], len(x)) if lengths is None else lengths
    active = np.arange(len(x))[:, None, None] < limits[:, None]
    return np.where(active, x, 0), active


def recurrent(
    x: Any, h0: Any, c0: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, lengths: Any, **options: Any
) -> tuple:
    """(y, h_n, c_n), and with `keep` the residuals: each step's two products, and the h and c that enter it."""
    sequence, active = _sequence(x, lengths)
    h, c = (_or_zeros(state, (x.shape[-2], w_hh.shape[1]), x.dtype) for state in (h0, c0))
    from_x = sequence @ w_ih.T + (0 if b_ih is None else b_ih)
    from_h, (y, hs, cs) = np.empty_like(from_x), np.empty((3, len(sequence), *h.shape), x.dtype)
    for t in range(len(sequence))[:: -1 if options["reverse"] else 1]:
        from_h[t], hs[t], cs[t] = h @ w_hh.T + (0 if b_hh is None else b_hh), h, c
        new_h, new_c, _ = _step(options["kind"], from_x[t], from_h[t], h, c)
        y[t], h, c = np.where(active[t], new_h, 0), np.where(active[t], new_h, h), np.where(active[t], new_c, c)
    residuals = (from_x, from_h, hs, cs) if options["keep"] else ()
    return y if x.ndim == 3 else None, h, c if options["kind"] == "lstm" else None, *residuals


def recurrent_backward(
    *arrays: Any, kind: str, reverse: bool, needs: tuple[bool, ...], products: bool = False
) -> tuple:
    """The gradients of `recurrent` for x, h0, c0, w_ih, w_hh, b_ih and b_hh; None where `needs` is false."""
    gy, gh_n, gc_n, x, _h0, _c0, w_ih, w_hh, lengths, _y, from_x, from_h, hs, cs = arrays
    sequence, active = _sequence(x, lengths)
    gy = _or_zeros(gy, hs.shape, x.dtype)
    dh, dc = (_or_zeros(gradient, hs.shape[1:], x.dtype) for gradient in (gh_n, gc_n))
    d_from_x, d_from_h = np.empty_like(from_x), np.empty_like(from_h)
    for t in range(len(sequence))[:: 1 if reverse else -1]:
        *_, backward = _step(kind, from_x[t], from_h[t], hs[t], cs[t])
        for_x, for_h, direct, for_c = backward(dh + gy[t], dc)
        d_from_x[t], d_from_h[t] = np.where(active[t], for_x, 0), np.where(active[t], for_h, 0)
        dh, dc = np.where(active[t], direct + d_from_h[t] @ w_hh, dh), np.where(active[t], for_c, dc)
    dw_ih, dw_hh = np.einsum("tbg,tbi->gi", d_from_x, sequence), np.einsum("tbg,tbh->gh", d_from_h, hs)
    gradients = (d_from_x @ w_ih).reshape(x.shape), dh, dc, dw_ih, dw_hh, d_from_x.sum((0, 1)), d_from_h.sum((0, 1))
    needed = tuple(gradient if need else None for gradient, need in zip(gradients, needs, strict=True))
    return (*needed, d_from_x[0], d_from_h[0]) if products else needed
