"""One step of each kind of recurrent layer, on vectors of hidden units. The number of gates tells the kinds apart.

`from_x` and `from_h` hold each gate's share of the two products, biases included. A state is (h, c) for an LSTM and
(h,) for a plain layer. A GRU's is h and the candidate's `from_h`, which is there only for the backward pass.
"""

from autodiff.kernels.cpu.simd import Vector, lanewise, maximum, sigmoid, tanh, where


def _lstm(from_x: tuple, from_h: tuple, before: tuple, relu: Vector) -> tuple:
    i, f, g, o = (a + b for a, b in zip(from_x, from_h, strict=True))
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    c = f * before[1] + i * g
    return (i, f, g, o), (o * tanh(c), c)


def _lstm_backward(gates: tuple, before: tuple, after: tuple, d_after: tuple, relu: Vector) -> tuple:
    (i, f, g, o), (dh, dc), squashed = gates, d_after, tanh(after[1])
    dc = dc + dh * o * (1 - squashed * squashed)
    di, df = dc * g * (i * (1 - i)), dc * before[1] * (f * (1 - f))
    dg, do = dc * i * (1 - g * g), dh * squashed * (o * (1 - o))
    return (di, df, dg, do), (di, df, dg, do), (dh.like(0), dc * f)


def _gru(from_x: tuple, from_h: tuple, before: tuple, relu: Vector) -> tuple:
    r, z = sigmoid(from_x[0] + from_h[0]), sigmoid(from_x[1] + from_h[1])
    n = tanh(from_x[2] + r * from_h[2])
    return (r, z, n), ((1 - z) * n + z * before[0], from_h[2])


def _gru_backward(gates: tuple, before: tuple, after: tuple, d_after: tuple, relu: Vector) -> tuple:
    (r, z, n), dh = gates, d_after[0]
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * after[1] * (r * (1 - r)), dh * (before[0] - n) * (z * (1 - z))
    return (dr, dz, dn), (dr, dz, dn * r), (dh * z, dh.like(0))


def _plain(from_x: tuple, from_h: tuple, before: tuple, relu: Vector) -> tuple:
    total = from_x[0] + from_h[0]
    h = where(relu, maximum(total, 0), tanh(total))
    return (h,), (h,)


def _plain_backward(gates: tuple, before: tuple, after: tuple, d_after: tuple, relu: Vector) -> tuple:
    (h,), (dh,) = gates, d_after
    d_total = where(relu, where(h <= 0, 0, dh), dh * (1 - h * h))
    return (d_total,), (d_total,), (dh.like(0),)


@lanewise
def advance(from_x: tuple, from_h: tuple, before: tuple, relu: Vector) -> tuple:
    """The activated gates, and the state after the step."""
    return {4: _lstm, 3: _gru, 1: _plain}[len(from_x)](from_x, from_h, before, relu)


@lanewise
def retreat(gates: tuple, before: tuple, after: tuple, d_after: tuple, dy: Vector, relu: Vector) -> tuple:
    """The gradients for `from_x`, `from_h` and `before`; the last without what flows back through `from_h`."""
    backward = {4: _lstm_backward, 3: _gru_backward, 1: _plain_backward}[len(gates)]
    return backward(gates, before, after, (d_after[0] + dy, *d_after[1:]), relu)
