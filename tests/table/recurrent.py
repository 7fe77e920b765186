"""Recurrent layers as functions of their inputs, states and weights."""

from tests.table import Case


def with_weights(layer, weights):
    """The layer, computing with `weights` in place of its parameters."""
    for (name, _), weight in zip(list(layer.named_parameters()), weights, strict=True):
        delattr(layer, name)
        setattr(layer, name, weight)
    return layer


def lstm(lib, x, h, c, *weights):
    y, state = with_weights(lib.nn.LSTM(2, 1), weights)(x, (h, c))
    return y, *state


def packed_gru(lib, x, *weights):
    rnn, layer = lib.nn.utils.rnn, with_weights(lib.nn.GRU(1, 1, bias=False, bidirectional=True), weights)
    y, h = layer(rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False))
    return rnn.pad_packed_sequence(y)[0], h


CASES = [
    Case("lstm", lstm, [(2, 2, 2), (1, 2, 1), (1, 2, 1), (4, 2), (4, 1), (4,), (4,)]),
    Case("gru-packed", packed_gru, [(3, 2, 1), *[(3, 1)] * 4]),
    Case(
        "rnn-cell",
        lambda lib, x, h, *weights: with_weights(lib.nn.RNNCell(1, 2, False, "relu"), weights)(x, h),
        [(2, 1), (2, 2), (2, 1), (2, 2)],
    ),
    Case("pad_sequence", lambda lib, *xs: lib.nn.utils.rnn.pad_sequence(xs, True, 7, "left"), [(1, 2), (3, 2)]),
]
