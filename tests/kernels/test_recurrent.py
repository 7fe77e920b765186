import itertools

import numpy as np
import pytest

from autodiff import kernels
from autodiff.kernels import cores
from autodiff.kernels.cpu import blocking
from autodiff.kernels.reference import recurrent as reference

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
every_kind = pytest.mark.parametrize("kind", GATES)


def layer(draw, kind, leading, features, size):
    """The seven inputs, and the three incoming gradients."""
    batch, rows = leading[-1], GATES[kind] * size
    h0, gh, c0, gc = (draw(batch, size) if i < 2 or kind == "lstm" else None for i in range(4))
    w_ih, w_hh = draw(rows, features), draw(rows, size)
    w_ih /= np.sqrt(features)
    w_hh /= np.sqrt(size)
    gy = draw(*leading, size) if len(leading) == 2 else None
    return [draw(*leading, features), h0, c0, w_ih, w_hh, draw(rows), draw(rows)], [gy, gh, gc]


def both_ways(library, inputs, incoming, lengths, kind, reverse, wanted=(True,) * 7):
    """y, h_n and c_n, followed by the seven gradients."""
    needs = tuple(bool(want) and array is not None for want, array in zip(wanted, inputs, strict=True))
    y, h, c, *residuals = library.recurrent(*inputs, lengths, kind=kind, reverse=reverse, keep=True)
    arrays = (*incoming, *inputs[:5], lengths, y, *residuals)
    return y, h, c, *library.recurrent_backward(*arrays, kind=kind, reverse=reverse, needs=needs)


def compare(close, inputs, incoming, *options):
    wide = ([None if array is None else array.astype(np.float64) for array in group] for group in (inputs, incoming))
    results = both_ways(kernels, inputs, incoming, *options)
    for got, want in zip(results, both_ways(reference, *wide, *options), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            close(got, want)
    return results


@every_kind
@pytest.mark.parametrize("reverse", [False, True])
def test_the_reference_agrees_with_pytorch(kind, reverse, torch, rng):
    inputs, incoming = layer(lambda *shape: rng.standard_normal(shape), kind, (5, 3), 4, 6)
    lengths, side = np.array([2, 5, 1]), int(reverse)
    make = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(kind, torch.nn.RNN)
    module = make(4, 6, bidirectional=True, **({"nonlinearity": kind} if GATES[kind] == 1 else {})).double()
    for parameter, values in zip(module.all_weights[side], inputs[3:], strict=True):
        parameter.data.copy_(torch.tensor(values))
    x, *initial = (torch.tensor(array, requires_grad=True) for array in inputs[:3] if array is not None)
    state = tuple(item.expand(2, -1, -1) for item in initial)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, finals = module(packed, state if kind == "lstm" else state[0])
    outputs = [torch.nn.utils.rnn.pad_packed_sequence(y)[0].chunk(2, 2)[side]]
    outputs += [final[side] for final in (finals if kind == "lstm" else [finals])]
    seeds = [torch.tensor(array) for array in incoming if array is not None]
    wanted = [*outputs, *torch.autograd.grad(outputs, [x, *initial, *module.all_weights[side]], seeds)]
    results = [array for array in both_ways(reference, inputs, incoming, lengths, kind, reverse) if array is not None]
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want.detach().numpy(), rtol=0, atol=1e-13)


@every_kind
def test_random_shapes_layouts_and_absent_operands(kind, draw, close, rng):
    for _ in range(40):
        steps, batch = rng.choice([1, 2, 3, 6]).item(), rng.choice([0, 1, 2, 3, 7, 20]).item()
        leading = (batch,) if rng.random() < 0.2 else (steps, batch)
        features, size = rng.choice([1, 3, 16, 37]).item(), rng.choice([3, 5, 16, 20, 33, 64, 70, 131]).item()
        inputs, incoming = layer(draw, kind, leading, features, size)
        inputs = [None if i in (1, 2, 5, 6) and rng.random() < 0.3 else array for i, array in enumerate(inputs)]
        incoming = [None if rng.random() < 0.25 else array for array in incoming]
        lengths = rng.integers(1, steps + 1, batch) if len(leading) == 2 and rng.random() < 0.5 else None
        reverse = bool(rng.integers(2))
        results = compare(close, inputs, incoming, lengths, kind, reverse, rng.random(7) < 0.8)
        inferred = kernels.recurrent(*inputs, lengths, kind=kind, reverse=reverse, keep=False)
        np.testing.assert_equal(inferred, results[:3])


@every_kind
def test_one_of_everything(kind, draw, close):
    compare(close, *layer(draw, kind, (1, 1), 1, 1), np.array([1]), kind, False)


@pytest.mark.usefixtures("other_caches")
def test_the_blocks_of_other_caches(draw, close):
    compare(close, *layer(draw, "lstm", (3, 5), 9, 201), None, "lstm", False)


@every_kind
def test_threads_share_out_the_units_of_large_weights(kind, draw, close, monkeypatch):
    monkeypatch.setattr(blocking, "WEIGHT_BYTES_PER_SAMPLE", 0)
    compare(close, *layer(draw, kind, (4, 5), 9, 201), np.array([4, 1, 2, 4, 3]), kind, True)


@every_kind
@pytest.mark.parametrize("batch", [6, 8])
@pytest.mark.parametrize("threads", [2, 3, 6])
def test_groups_of_samples_on_threads_of_their_own(kind, batch, threads, draw, close, rng, monkeypatch):
    monkeypatch.setattr(blocking, "PREFETCHED_GATE_BYTES", 0)
    cores.set_num_threads(threads)
    inputs, incoming = layer(draw, kind, (23, batch), 3, 17)
    lengths, reverse = rng.integers(1, 24, batch), bool(rng.integers(2))
    inputs[0][np.arange(23)[:, None] >= lengths] = np.nan
    results = compare(close, inputs, incoming, lengths, kind, reverse)
    np.testing.assert_equal(kernels.recurrent(*inputs, lengths, kind=kind, reverse=reverse, keep=False), results[:3])


@every_kind
@pytest.mark.parametrize("leading", [(90,), (1, 90)])
def test_one_step_in_groups(kind, leading, draw, close):
    compare(close, *layer(draw, kind, leading, 3, 17), np.ones(90, np.int64), kind, True)


@pytest.mark.parametrize(("forward", "backward"), [(3, 1), (3, 2), (3, 4), (1, 3)])
def test_the_thread_count_may_change_before_backward(forward, backward, draw, close):
    inputs, incoming = layer(draw, "gru", (15, 12), 3, 17)
    wanted = both_ways(kernels, inputs, incoming, None, "gru", False)[3:]
    cores.set_num_threads(forward)
    y, _, _, *residuals = kernels.recurrent(*inputs, None, kind="gru", reverse=False, keep=True)
    cores.set_num_threads(backward)
    arrays, needs = (*incoming, *inputs[:5], None, y, *residuals), tuple(want is not None for want in wanted)
    for got, want in zip(
        kernels.recurrent_backward(*arrays, kind="gru", reverse=False, needs=needs), wanted, strict=True
    ):
        if want is not None:
            close(got, want)


def test_broadcast_and_reversed_operands(draw, close):
    inputs, incoming = layer(draw, "lstm", (4, 5), 9, 21)
    inputs = [array[::-1] for array in inputs]
    for shape in [(1,), (21,), (5, 1), (4, 1, 21)]:
        incoming = [np.broadcast_to(draw(*shape), (4, 5, 21)), np.broadcast_to(draw(1), (5, 21)), incoming[2][::-1]]
        compare(close, inputs, incoming, np.array([4, 9, 1, 9, 2, 9, 4, 9, 3])[::-2], "lstm", False)


@every_kind
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_affects_nothing(kind, reverse, draw):
    (inputs, incoming), lengths = layer(draw, kind, (5, 4), 3, 19), np.array([5, 1, 3, 2])
    wanted, padding = both_ways(kernels, inputs, incoming, lengths, kind, reverse), np.arange(5)[:, None] >= lengths
    inputs[0][padding] = incoming[0][padding] = np.nan
    results = both_ways(kernels, inputs, incoming, lengths, kind, reverse)
    np.testing.assert_equal(results, wanted)
    assert not results[0][padding].any() and not results[3][padding].any()


@every_kind
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_huge_and_tiny_inputs(kind, scale, draw, close):
    (x, _, _, w_ih, w_hh, _, _), incoming = layer(draw, kind, (3, 4), 5, 18)
    x *= scale
    results = compare(close, [x, None, None, w_ih, w_hh, None, None], incoming, None, kind, False)
    assert all(np.isfinite(array).all() for array in results if array is not None)


@every_kind
def test_nan_spreads_within_its_sample_only(kind, draw):
    inputs, _ = layer(draw, kind, (3, 2), 4, 5)
    inputs[0][1, 0, 2] = np.nan
    y = kernels.recurrent(*inputs, None, kind=kind, reverse=False, keep=False)[0]
    assert np.isnan(y[1:, 0]).all() and np.isfinite(y[0]).all() and np.isfinite(y[:, 1]).all()


@pytest.mark.parametrize("leading", [(3, 4), (4,)])
def test_backward_runs_twice_and_shares_no_memory(leading, draw):
    inputs, incoming = layer(draw, "lstm", leading, 5, 18)
    y, h, c, *residuals = kernels.recurrent(*inputs, None, kind="lstm", reverse=False, keep=True)
    arrays = (*incoming, *inputs[:5], None, y, *residuals)
    first, second = (kernels.recurrent_backward(*arrays, kind="lstm", reverse=False, needs=(True,) * 7) for _ in "12")
    np.testing.assert_equal(first, second)
    everything = [array for array in (*arrays, h, c, *first, *second) if array is not None]
    assert not any(np.may_share_memory(a, b) for a, b in itertools.combinations(everything, 2))
