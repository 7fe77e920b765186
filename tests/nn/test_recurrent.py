import numpy as np
import pytest

import autodiff as ad
import nn
from nn.utils import rnn
from tests.twins import assert_same_results, twins


def state(tensors):
    return tensors if len(tensors) == 2 else tensors[0] if tensors else None


KINDS = [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})]


@pytest.mark.parametrize(("name", "kind"), KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"batch_first": True, "bias": False}]
)
@pytest.mark.parametrize("form", ["batched", "stateless", "unbatched", "packed"])
def test_layers_match_pytorch(torch, rng, name, kind, options, form):
    def call(lib, layer, x, *hx):
        if form != "packed":
            return layer(x, state(hx))
        packed = lib.nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], layer.batch_first, enforce_sorted=False)
        y, final = layer(packed, state(hx))
        return y.data, lib.nn.utils.rnn.pad_packed_sequence(y, True, -1, 6)[0], final

    batch = () if form == "unbatched" else (3,)
    sizes = [] if form == "stateless" else [kind.get("proj_size", 5), 5][: 1 + (name == "LSTM")]
    shapes = [(*batch, 4, 6) if options.get("batch_first") else (4, *batch, 6)]
    shapes += [(4 if options.get("bidirectional") else 1, *batch, size) for size in sizes]
    assert_same_results(torch, twins(torch, name, 6, 5, **kind, **options), call, [*map(rng.standard_normal, shapes)])


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("bias", [True, False])
def test_cells_in_a_loop_match_pytorch(torch, rng, name, batch, bias):
    def call(lib, cell, x):
        states = [None]
        for step in x:
            states.append(cell(step, states[-1]))
        return states[1:]

    assert_same_results(torch, twins(torch, name, 6, 5, bias), call, [rng.standard_normal((4, *batch, 6))])


@pytest.mark.parametrize("batch", [1, 256])
def test_a_cell_shares_its_weights_with_other_ops_and_batch_sizes(torch, rng, batch):
    def call(lib, cell, x):
        h = cell(x, cell(x, cell(x)))
        return cell(x[:1], h[:1]), h, cell.weight_hh[1], cell.weight_ih * 2, cell.bias_ih[[0, 0]]

    assert_same_results(torch, twins(torch, "GRUCell", 6, 40), call, [rng.standard_normal((batch, 6))])


@pytest.mark.parametrize("padding", [99, np.nan])
@pytest.mark.parametrize("create_graph", [False, True])
def test_padding_is_ignored(rng, padding, create_graph):
    layer, values = nn.GRU(3, 2, 2, bidirectional=True).double(), rng.standard_normal((4, 2, 3))
    values[2:, 1] = padding
    x = ad.tensor(values, requires_grad=True)
    (y, h), (alone, h_alone) = layer(x, lengths=[4, 2]), layer(x[:2, 1])
    np.testing.assert_allclose(y[:2, 1].detach(), alone.detach())
    np.testing.assert_allclose(h[:, 1].detach(), h_alone.detach())
    gradients = ad.autograd.grad(y.sum() + h.sum(), [x, *layer.parameters()], create_graph=create_graph)
    assert not y[2:, 1].any() and not gradients[0][2:, 1].any()
    assert all(np.isfinite(gradient.detach().numpy()).all() for gradient in gradients)


def test_dropout_acts_between_layers_in_training():
    layer, x = nn.LSTM(3, 4, 2, dropout=1), ad.randn(5, 2, 3)
    assert ad.equal(layer(x)[0], layer(x + 1)[0]) and layer(x)[0].all()
    assert not ad.equal(layer.eval()(x)[0], layer(x + 1)[0])


def test_frozen_layers_pass_gradients_and_no_grad_gives_the_same_values():
    layer, x = nn.LSTM(3, 4).requires_grad_(False), ad.randn(5, 2, 3)
    assert ad.gradcheck(lambda x: layer(x)[0], [x])
    assert ad.equal(layer(x)[0], layer.requires_grad_()(x)[0])
    assert layer(x[:, :0])[0].shape == (5, 0, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GRU(3, 2)(ad.zeros(0, 2, 3)), "at least one step"),
        (lambda: nn.GRU(3, 2)(ad.zeros(1, 2, 4)), "3 features"),
        (lambda: nn.GRU(3, 2)(ad.zeros(1, 2, 3), ad.zeros(1, 1, 2)), r"\(1, 2, 2\)"),
        (lambda: nn.GRU(3, 2)(ad.zeros(1, 2, 3), lengths=[1, 2]), "0 to 1, got 2"),
        (lambda: nn.GRU(3, 2)(ad.zeros(1, 2, 3), lengths=[1]), "2 lengths"),
        (lambda: nn.LSTM(3, 2)(ad.zeros(1, 2, 3), ad.zeros(2, 1, 2, 2)), "a pair"),
        (lambda: nn.LSTMCell(3, 2)(ad.zeros(2, 3), (ad.zeros(2, 2), ad.zeros(1, 2))), r"c to have shape \(2, 2\)"),
        (lambda: nn.GRUCell(3, 2)(ad.zeros(2, 4)), "the input"),
        (lambda: nn.GRU(3, 2, proj_size=1), "proj_size"),
        (lambda: nn.RNN(3, 2, nonlinearity="gelu"), "gelu"),
        (lambda: rnn.pack_padded_sequence(ad.zeros(3, 2), [1, 2]), "enforce_sorted"),
        (lambda: rnn.pack_padded_sequence(ad.zeros(3, 2), [1, 0]), "got 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_packing_matches_pytorch_and_round_trips(torch, rng):
    arrays = [rng.integers(9, size=(n, 2)) for n in (2, 5, 1, 3)]
    ours, theirs = (lib.nn.utils.rnn.pack_sequence([*map(lib.tensor, arrays)], False) for lib in (ad, torch))
    for got, want in zip([*ours, *rnn.unpack_sequence(ours)], [*(x.numpy() for x in theirs), *arrays], strict=True):
        np.testing.assert_array_equal(got.numpy(), want, strict=True)
