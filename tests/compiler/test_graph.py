"""The graph of ops holds all that a call does, and its patterns keep the eager values."""

import copy

import numpy as np
import pytest

import autodiff as ad
import nn
import optim
from autodiff.compiler import recording
from autodiff.core.handlers import ArrayOp
from autodiff.core.tape import OPS
from autodiff.graph import patterns
from autodiff.kernels.draft import results_of, room_for
from autodiff.kernels.strided import array_at
from nn import functional as F
from tests.compiler.replays import assert_close, whole


def interpret(graph, arrays):
    """Run a graph's ops one by one on arrays, with no use of their steps. Gives the arrays of its results."""
    memory, views = dict(zip(graph.given, arrays, strict=True)), {}

    def array_of(value):
        if value in views:
            return views[value]
        if value.slot not in memory:
            block = graph.draft.blocks[value.slot]
            memory[value.slot] = room_for(block)
            memory[value.slot][...] = 77 if block.values is None else block.values
        return array_at(memory[value.slot], value, value.byte_strides)

    for node in graph.nodes:
        found = node.op.forward(*(value and array_of(value) for value in node.inputs), **node.options)
        for value, array in zip(filter(None, node.outputs), results_of(found), strict=True):
            assert (array.shape, array.dtype) == (value.shape, value.dtype)
            if value.slot in node.reads:
                views[value] = array
            else:
                array_of(value)[...] = array
    return [array_of(graph.draft.whole(block)) for block in graph.results]


@pytest.fixture
def interpreted(monkeypatch):
    """Compiled functions give the first call's result from their program, and later ones from the interpreter."""
    graphs, program = [], recording.program

    def noted(*args):
        graphs.append(patterns.rewritten(*args))
        return graphs[-1]

    def interpreting(*args, steady):
        made, graph = program(*args), graphs.pop()
        first = [made.run]
        made.run = lambda arrays: first.pop()(arrays) if first else interpret(graph, arrays)
        return made

    monkeypatch.setattr(recording, "rewritten", noted)
    monkeypatch.setattr(recording, "program", interpreting)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Linear(8, 3)

    def features(self, x):
        x = self.conv(x)
        y = self.norm(self.conv(x))
        y += x
        return F.relu(y, inplace=True)

    def forward(self, x):
        y = self.features(x).flatten(1) + ad.rand(8, dtype=x.dtype)
        y[:, ::2] *= 2
        return self.last(ad.cat([y[:, 3:], y.T[:3].T.tanh()], 1))


def trained(wrap):
    ad.manual_seed(0)
    model = Network().double()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    losses = [step(ad.randn(4, 2, 2, 2, dtype=ad.float64), ad.randint(3, (4,))) for _ in range(4)]
    return losses, list(model.state_dict().values()), [parameter.grad for parameter in model.parameters()]


def test_interpreting_a_training_step_op_by_op_gives_the_eager_values(interpreted):
    assert_close(trained(whole), trained(lambda step: step))


def test_interpreting_a_graph_after_its_patterns_gives_the_eager_values(interpreted):
    model = evaluating()
    compiled = whole(ad.no_grad()(model.features))
    for x in ad.randn(3, 4, 2, 2, 2, dtype=ad.float64):
        assert_close(compiled(x.clone()), model.features(x).detach())


def test_a_graph_prints_its_ops_views_and_writes():
    def function(x, total):
        x.exp()
        total[0] = (x.T * 2).sum()
        return total + 1

    compiled = whole(function)
    compiled(ad.ones(2, 3), ad.zeros(2))
    assert compiled.explain(ops=True).splitlines() == [
        "input %0: float32[2, 3]",
        "input %1: float32[2]",
        "%0.1: float32[3, 2] strides (1, 3) = permute(%0, order=(1, 0))",
        "constant %2: float32[] = 2.0",
        "%3: float32[3, 2] strides (1, 3) = mul(%0.1, %2)",
        "%4: float32[] = sum(%3, dims=(-2, -1), keepdim=False)",
        "%1.1: float32[] = basic_index(%1, key=(0, Ellipsis))",
        "item assignment(%1.1, %4); writes %1.1",
        "constant %5: float32[] = 1.0",
        "%6: float32[2] = add(%1, %5)",
        "%7: float32[2] = result(%6)",
        "return %7",
    ]


def evaluating():
    ad.manual_seed(0)
    model = Network().double().eval()
    with ad.no_grad():
        for values in (model.norm.weight, model.norm.bias, model.norm.running_mean, model.norm.running_var):
            values.uniform_(0.5, 2)
    return model


def written_between(m, x):
    y = m.conv(x := x * 1)
    x[0] = 0
    return m.norm(y).relu() + x


def written_through_a_view(m, x):
    y = m.conv(x)
    y[0].zero_()
    return m.norm(y)


def written_afterwards(m, x):
    y = m.norm(m.conv(x))
    y[0] *= 2
    return y.relu()


# Each function, and those of conv, fused_conv, fused_norm, batch_norm_eval, add and relu that its graph is left with.
BLOCKS = {
    "residual": (Network.features, "conv fused_conv"),
    "residual first": (lambda m, x: F.silu((y := m.conv(x)) + m.norm(m.conv(y))), "conv fused_conv"),
    "two branches": (lambda m, x: (m.norm(m.conv(x)) + m.norm(m.conv(-x))).relu(), "fused_conv fused_conv"),
    "sum after activation": (lambda m, x: m.norm(m.conv(x)).relu() + m.conv(x), "fused_conv fused_conv"),
    "two activations": (lambda m, x: F.silu(m.norm(m.conv(x))).relu(), "fused_conv relu"),
    "broadcast sum": (lambda m, x: m.norm(m.conv(x)) + x[0], "fused_conv add"),
    "used twice": (lambda m, x: m.norm(y := m.conv(x)) * y, "conv batch_norm_eval"),
    "returned": (lambda m, x: (y := m.norm(m.conv(x)), y.relu()), "fused_conv relu"),
    "no weight": (
        lambda m, x: F.batch_norm(m.conv(x), m.norm.running_mean, m.norm.running_var),
        "fused_conv",
    ),
    "input written between": (written_between, "conv fused_norm add"),
    "written through a view": (written_through_a_view, "conv batch_norm_eval"),
    "written afterwards": (written_afterwards, "fused_conv relu"),
}


def ops_of(compiled):
    names = [line.split(" = ", 1)[-1].split("(")[0] for line in compiled.explain(ops=True).splitlines()]
    return " ".join(
        name for name in names if name in ("conv", "fused_conv", "fused_norm", "batch_norm_eval", "add", "relu")
    )


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_written_by_hand_fuses_as_far_as_is_safe(block):
    function, model = ad.no_grad()(BLOCKS[block][0]), evaluating()
    compiled = whole(function)
    for _ in range(2):
        x = ad.randn(4, 2, 2, 2, dtype=ad.float64)
        assert_close(compiled(model, x), function(model, x))
    assert ops_of(compiled) == BLOCKS[block][1]


@pytest.mark.parametrize("use", [None, "in the loss", "written", "hooked"])
def test_backward_folds_an_activation_into_its_norm_if_nothing_else_needs_the_gradient_between(use):
    def gradient(x):
        y = F.batch_norm(x := x.detach().requires_grad_(), None, None, training=True)
        if use == "written":
            y.detach().mul_(2)
        elif use == "hooked":
            y.register_hook(lambda g: g * x)
        loss = F.silu(y).square().sum()
        return ad.autograd.grad(loss + (y * x).sum() if use == "in the loss" else loss, x)[0]

    compiled, x = ad.compile(gradient), ad.randn(6, 3, dtype=ad.float64)
    for _ in range(2):
        assert_close(compiled(x), gradient(x))
    (line,) = [line for line in compiled.explain(ops=True).splitlines() if "batch_norm backward" in line]
    assert ("activation='silu'" in line) == (use is None)


@pytest.mark.parametrize("use", [None, "in the loss", "after a norm"])
def test_backward_folds_a_relu_into_the_pooling_after_it(use):
    def gradient(x):
        x = x.detach().requires_grad_()
        y = F.relu(F.batch_norm(x, None, None, training=True) if use == "after a norm" else x - 1)
        loss = F.max_pool2d(y, 2).exp().sum()
        return ad.autograd.grad(loss + (y * x).sum() if use == "in the loss" else loss, x)[0]

    compiled, x = whole(gradient), ad.randn(2, 3, 4, 4, dtype=ad.float64)
    for _ in range(2):
        assert_close(compiled(x), gradient(x))
    selections = [
        line for line in compiled.explain(ops=True).splitlines() if " = where(" in line or " = relu backward(" in line
    ]
    assert ["[2, 3, 2, 2]" in line for line in selections] == {None: [True], "in the loss": [False]}.get(use, [])


def test_a_pattern_leaves_what_a_later_backward_reads():
    model, x = evaluating(), ad.randn(4, 2, 2, 2, dtype=ad.float64)
    twin = copy.deepcopy(model)
    whole(model.features)(x).sum().backward()
    twin.features(x).sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_new_op_may_lay_its_result_out_otherwise(monkeypatch):
    negated = ArrayOp("negated", lambda skip, x, activation: np.asfortranarray(np.maximum(-x, 0)))
    monkeypatch.setitem(patterns.STAGES, OPS["neg"], patterns.PRODUCT)
    monkeypatch.setitem(patterns.FUSED_FORMS, OPS["neg"], negated)
    compiled, x = whole(lambda x: (-x).relu().view(-1) + 1), ad.randn(3, 4)
    assert_close(compiled(x), 1 + (-x).relu().flatten())
    assert "negated" in compiled.explain()
