"""A Python loop over a dynamic length becomes a loop in the file."""

import pytest

import autodiff as ad
import nn
from tests.export.harness import assert_agrees, exported, kinds_in, run

AXES = [{0: "batch", 1: "time"}]


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u = nn.Parameter(ad.randn(32, 6) / 3), nn.Parameter(ad.randn(8, 32) / 3)
        self.lstm, self.gru, self.head = nn.LSTMCell(6, 8), nn.GRUCell(6, 8), nn.Linear(8, 3)

    def by_hand(self, x):
        h = c = x.new_zeros(x.size(0), 8)
        outputs = []
        for t in range(x.size(1)):
            i, f, g, o = (x[:, t] @ self.w.T + h @ self.u).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h.unsqueeze(0))
        y = ad.cat(outputs).transpose(0, 1).contiguous()
        return self.head(y.view(y.size(0) * y.size(1), 8)), h, c

    def from_none(self, x):
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.lstm(step, state)
            outputs.append(self.head(state[0]))
        return ad.stack(outputs, 1), outputs[-1]

    def backwards(self, x):
        h, outputs = ad.zeros(len(x), 8), []
        for t in reversed(range(x.shape[1])):
            outputs.insert(0, h := self.gru(x[:, t, :], h))
        return ad.stack(outputs, -1)

    def into_a_tensor(self, x):
        y, h = ad.zeros(*x.shape[:2], 8), ad.zeros(len(x), 8)
        for t in range(1, x.size(1) + 1):
            y[:, t - 1] = h = self.gru(x[:, t - 1 : t].squeeze(1), h) / t
        return y

    def in_step(self, x):
        total = 0
        for step, is_kept in zip(x.transpose(0, 1), (x > 0).transpose(0, 1), strict=True):
            total = total * 0.5 + step * is_kept
        return total

    def in_layers(self, x):
        for _ in range(2):
            h, outputs = x[:, :1], []
            for step in x.split(1, 1):
                outputs += [h := (h + step).tanh()]
            x = ad.cat(outputs, 1)
        return x

    def first_apart(self, x):
        for t in range(x.size(1)):
            h = x[:, t].exp() if t == 0 else (h * x[:, t]).sin()  # noqa: F821
        return h


@pytest.mark.parametrize(
    "name", ["by_hand", "from_none", "backwards", "into_a_tensor", "in_step", "in_layers", "first_apart"]
)
def test_loops_of_any_length(name):
    model = getattr(Cells(), name)
    source = exported(model, ad.randn(1, 3, 6), dynamic_shapes=AXES)
    assert kinds_in(source).count("Loop") == 1 + (name == "in_layers")
    for shape in (3, 19, 6), (2, 2, 6):
        assert_agrees(source, model, ad.randn(shape))


def test_an_lstm_with_a_projection_which_onnx_lacks():
    model = nn.LSTM(6, 8, proj_size=3, batch_first=True, bidirectional=True)
    assert_agrees(exported(model, ad.randn(2, 5, 6), dynamic_shapes=AXES), model, ad.randn(3, 12, 6))


def test_a_check_in_a_loop_is_made_in_every_turn():
    def model(x):
        total = 0
        for step in x.unbind(1):
            assert step.max() < 100
            total = total + step
        return total

    source, x = exported(model, ad.randn(2, 5, 6), dynamic_shapes=AXES), ad.randn(2, 30, 6)
    assert_agrees(source, model, x)
    x[0, 17] = 200
    with pytest.raises(Exception, match=r"does not serve these inputs.*assert step"):
        run(source, x)


def with_a_late_turn(x):
    return sum(x[:, t] * (2 if t == 50 else 1) for t in range(x.size(1)))


def with_the_turn_before_last(x):
    return [x[:, t] * 2 for t in range(x.size(1))][-2]


def with_a_count_of_its_own(x):
    return sum(step * i for i, step in enumerate(x.unbind(1)))


def with_a_growing_tensor(x):
    y = x[:, 0]
    for t in range(x.size(1)):
        y = ad.cat([y, x[:, t]], 1)
    return y


def nested(x):
    return sum(x[:, s] * x[:, t] for s in range(x.size(1)) for t in range(x.size(1)))


@pytest.mark.parametrize("model", [with_the_turn_before_last, with_a_count_of_its_own, with_a_growing_tensor, nested])
def test_a_loop_whose_turns_differ_raises_unless_its_length_is_fixed(model):
    with pytest.raises(ad.onnx.ExportError, match=r"test_loops.py:\d+ .* only where a size is 5"):
        exported(model, ad.randn(2, 5, 6), dynamic_shapes=AXES)
    assert_agrees(exported(model, ad.randn(2, 5, 6), dynamic_shapes=[{0: "batch"}]), model, ad.randn(3, 5, 6))


def test_a_branch_on_a_turn_that_the_check_never_reaches_raises():
    with pytest.raises(ad.onnx.ExportError, match="only where a size is 5"):
        exported(with_a_late_turn, ad.randn(2, 5, 6), dynamic_shapes=AXES)


def with_a_reset(x):
    h = x[:, 0]
    for i, step in enumerate(x.unbind(1)):
        h = h + step if i != 30 else step
    return h


def with_a_window(x):
    return ad.stack([step * 2 for step in x.unbind(1)][-50:]).sum(0)


@pytest.mark.parametrize("model", [with_a_reset, with_a_window])
def test_turns_that_python_counts_raise_though_they_matter_only_in_long_loops(model):
    with pytest.raises(ad.onnx.ExportError, match=r"(?s)time=\d+.*loops over a dynamic length at.*test_loops.py:\d+"):
        exported(model, ad.randn(2, 5, 6), dynamic_shapes=AXES)
