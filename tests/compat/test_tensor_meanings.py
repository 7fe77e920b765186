"""Tensors mean what PyTorch's do under the alias. `--real-torch` checks these tests against PyTorch itself."""

import math

import numpy as np
import pytest

pytestmark = pytest.mark.aliased


def test_a_write_through_numpy_reaches_the_tensor():
    import torch

    x = torch.zeros(2, 3).t().clone()
    x.numpy()[0] = 1
    np.asarray(x)[1] += 2
    array = x.numpy()
    x += 1
    assert x.tolist() == array.tolist() == [[2, 2], [3, 3], [1, 1]]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_a_write_through_numpy_changes_later_results_alone(name, early):
    import torch

    layer, x = torch.nn.Linear(512, 512), torch.randn(256, 512)
    written = x if name == "x" else getattr(layer, name).detach()
    with torch.no_grad():
        array = written.numpy() if early else None
        for _ in range(6):  # enough for the weight to be kept in a packed copy
            before = layer(x).clone()
        pending = layer(x)
        (array if early else written.numpy())[...] = 1
        torch.testing.assert_close(pending, before)
        torch.testing.assert_close(layer(x), x @ layer.weight.T.clone() + layer.bias, rtol=1e-4, atol=1e-3)


def test_a_write_that_the_tape_can_see_is_still_an_error():
    import torch

    x, scale = torch.ones(3, requires_grad=True), torch.ones(3)
    y = (x * scale).sum()
    scale.numpy()
    scale.add_(1)
    with pytest.raises(RuntimeError):
        y.backward()


def test_numbers_and_constructors_take_tensors_that_require_grad():
    import torch

    loss = (torch.ones(2, requires_grad=True) * 1.5).sum()
    assert (float(loss), complex(loss), math.exp(loss), "%.1f" % loss) == (3, 3, math.exp(3), "3.0")  # noqa: UP031
    made = [
        torch.tensor([loss, loss]),
        torch.tensor([3.0, loss]),
        torch.Tensor([loss, 3]),
        torch.as_tensor([loss, loss]),
    ]
    made += [torch.FloatTensor([loss, loss]), torch.tensor(loss.expand(2)), loss.new_tensor([loss, loss])]
    for x in made:
        assert (x.tolist(), x.dtype, x.requires_grad) == ([3, 3], torch.float32, False), x
    with pytest.raises((TypeError, RuntimeError)):
        np.asarray(loss)


def test_what_numpys_functions_give():
    import torch

    x = torch.arange(6.0).reshape(2, 3)
    arrays = [np.stack([x, x]), np.concatenate([x, x]), np.where(x > 1, x, 0), np.zeros_like(x), np.dot(x, x.T)]
    arrays += [np.sort(x), np.unique(x), np.tile(x, 2), np.expand_dims(x, 0), np.copy(x), np.linalg.norm(x, axis=0)]
    assert {type(array) for array in arrays} == {np.ndarray}
    tensors = [np.exp(x), np.transpose(x, (1, 0)), np.argmax(x, axis=1), np.clip(x, 1, 2), np.reshape(x, (3, 2))]
    tensors += [np.squeeze(x), np.repeat(x, 2, axis=0), np.argsort(x), np.round(x, 1), np.cumsum(x, axis=0)]
    assert {type(tensor) for tensor in tensors} == {torch.Tensor}
    assert np.transpose(x, (1, 0)).tolist() == x.T.tolist() and np.stack([x, x]).astype(int).sum() == 30


def test_a_uint8_index_is_a_mask():
    import torch

    x, mask = torch.arange(3.0), torch.tensor([1, 0, 1], dtype=torch.uint8)
    with pytest.warns(UserWarning, match="uint8"):
        assert x[mask].tolist() == x[mask.numpy()].tolist() == x[None][:, mask][0].tolist() == [0, 2]
        x[mask] = torch.tensor([7.0, 7.0])
    assert x.tolist() == [7, 1, 7]


def test_a_list_of_indices_stands_for_a_tuple():
    import torch

    x, rows = torch.arange(9).reshape(3, 3), [[0, 1], [1, 2]]
    assert x[rows].tolist() == x[[torch.tensor(row) for row in rows]].tolist() == [1, 5]
    assert x[[slice(None), 1]].tolist() == [1, 4, 7] and x[[0, 1]].shape == (2, 3) and x[rows,].shape == (2, 2, 3)
    x[rows] = -1
    assert (x < 0).nonzero().tolist() == rows


def test_out_takes_the_shape_of_the_result():
    import torch

    out, indices = torch.empty(0), torch.empty(0, dtype=torch.int64)
    assert torch.add(torch.ones(2, 2), 1, out=out) is out and out.tolist() == [[2, 2], [2, 2]]
    with pytest.warns(UserWarning, match="resized"):
        torch.max(torch.tensor([[1.0, 3.0]]), 1, out=(out, indices))
    assert (out.tolist(), indices.tolist()) == ([3], [1])
    assert torch.arange(3, out=torch.LongTensor()).tolist() == [0, 1, 2]


def test_the_parts_of_complex_numbers_are_views():
    import torch

    z = torch.zeros(2, 2, dtype=torch.complex64).t()
    for _ in range(300):  # also once the calls are hot
        z.real[0] += 1
        torch.view_as_real(z)[1, :, 1] += 1
    imag = z.imag
    z *= 2
    assert z.tolist() == [[600, 600], [600j, 600j]] and imag.tolist() == [[0, 0], [600, 600]]
    x = torch.ones(3, 2)
    torch.view_as_complex(x).mul_(1j)
    assert x.tolist() == [[-1, 1]] * 3


def test_writes_to_parts_of_complex_numbers_have_gradients():
    import torch

    def f(a, b):
        z = torch.complex(a, a * a) * (1 + 2j)
        real = z.real
        z.imag[:2] = b[:2].sin()
        z.real[2] *= b[2]
        x = torch.stack([a, b], -1)
        torch.view_as_complex(x)[1:] = z[1:] * z[:2]
        return torch.view_as_real(z * z), x * x, real * 2

    inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    weights = [torch.randn_like(y) for y in f(*inputs)]

    def total(*xs):
        return sum((y * w).sum() for y, w in zip(f(*xs), weights, strict=True))

    direction = [torch.randn_like(x) for x in inputs]

    def slope(*xs):
        found = torch.autograd.grad(total(*xs), xs, create_graph=True)
        return sum((g * d).sum() for g, d in zip(found, direction, strict=True))

    for function in (total, slope):
        ends = [function(*(x + step * d for x, d in zip(inputs, direction, strict=True))) for step in (1e-6, -1e-6)]
        found = sum(
            (g * d).sum() for g, d in zip(torch.autograd.grad(function(*inputs), inputs), direction, strict=True)
        )
        torch.testing.assert_close(found, (ends[0] - ends[1]) / 2e-6, rtol=1e-6, atol=1e-6)


def test_the_median_of_nothing():
    import torch

    assert torch.empty(0).median().isnan()


def test_a_function_may_fill_a_buffer_whose_earlier_rows_are_saved():
    import torch

    class Fill(torch.autograd.Function):
        @staticmethod
        def forward(ctx, buffer, value, column):
            ctx.column = column
            buffer.data[:, column] = value
            return buffer

        @staticmethod
        def backward(ctx, g):
            return g, g[:, ctx.column], None

    x = torch.tensor([2.0, 3.0], requires_grad=True)
    powers = Fill.apply(torch.zeros(2, 3), x, 0)
    for column in (1, 2):
        powers = Fill.apply(powers, powers[:, column - 1] * x, column)
    powers[:, 2].sum().backward()
    assert powers.tolist() == [[2, 4, 8], [3, 9, 27]] and x.grad.tolist() == [12, 27]


@pytest.mark.parametrize("writes", [[0], [slice(None)], [0, 1], [1, slice(None), 1], [0] + [1] * 70, [[0]]])
def test_a_write_through_data_that_hits_a_saved_value_is_an_error(writes):
    import torch

    if "tapegrad" not in torch.__version__:
        pytest.skip("PyTorch does not see it, and gives a wrong gradient")
    x, table = torch.ones(3, requires_grad=True), torch.ones(2, 3)
    y = (x * table[0]).sum()
    for key in writes:
        table.data[key] = 5
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()


@pytest.mark.parametrize("part", [slice(None), slice(1, None)])
def test_mark_dirty(part):
    import torch

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    def derivatives(exp_):
        x = torch.tensor([0.5, 1.0], requires_grad=True)
        y = x * 2
        target = y[part] if part.start else y
        assert exp_(target) is target
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.sum(), x)

    torch.testing.assert_close(derivatives(Exp.apply), derivatives(torch.Tensor.exp_))
    with pytest.raises(RuntimeError, match="leaf"):
        Exp.apply(torch.ones(2, requires_grad=True))


def test_a_function_takes_keywords_and_gives_broadcast_gradients_and_plain_values():
    import torch

    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias, scale=1.0):
            ctx.scale = scale
            return (x + scale * bias).sum(), x.mean().item()

        @staticmethod
        def backward(ctx, g, _):
            return None, ctx.scale * g.expand(2, 3), None

    bias = torch.zeros(3, requires_grad=True)
    total, mean = Shift.apply(torch.ones(2, 3), bias, scale=4.0)
    total.backward()
    assert bias.grad.tolist() == [8, 8, 8] and type(mean) is float


def test_detect_anomaly_stops_only_at_a_nan_in_backward():
    import torch

    x = torch.tensor([0.0, 1.0], requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        x.log().sum().backward()
        assert x.grad.tolist() == [math.inf, 1] and (x / x).isnan().any()
        with pytest.raises(RuntimeError, match=r"(?i)nan"):
            (x.sqrt() * 0).sum().backward()


def test_the_random_state_is_bytes():
    import torch

    state, first = torch.get_rng_state(), torch.rand(3)
    torch.set_rng_state(torch.ByteTensor(state.byte().tolist()))
    assert torch.equal(torch.rand(3), first)
    with pytest.raises(RuntimeError, match="state"):
        torch.set_rng_state(torch.ones(5056, dtype=torch.uint8))
