"""Users' ops and hooks in a compiled function: whatever their code reads or does, it is as it would be uncompiled."""

import types

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import assert_close, whole


def as_function(forward=lambda x: x * 1, backward=lambda g: g):
    class Custom(ad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(g)

    return Custom.apply


def as_primitive(forward=lambda x: x * 1, backward=lambda g: g):
    return ad.primitive(x=lambda g: backward(g))(lambda x: forward(x))


def as_opaque_rule(forward=lambda x: x * 1, backward=lambda g: g):
    return ad.primitive(x=lambda g: backward(g.numpy()))(lambda x: forward(x))


def as_array_rule(forward=lambda x: x * 1, backward=lambda g: g):
    return ad.primitive(first_order=lambda g: [backward(g)])(lambda x: forward(x))


def as_hook(backward):
    def hooked(x):
        (y := x * 1).register_hook(backward)
        return y

    return hooked


OPS = [as_function, as_primitive, as_opaque_rule, as_array_rule]


def gradients(wrap, op, inside, before=lambda n: None, between=lambda n: None):
    """The results and gradients of four calls, whose backward pass runs `inside` the wrapped function or after it."""

    @wrap
    def step(x):
        y = op(x * x).sum()
        return (y.detach(), *ad.autograd.grad(y, x)) if inside else y

    found = []
    for n in (2.0, 2.0, 3.0, 5.0):
        before(n)
        result = step(x := ad.tensor([1.0, len(found) - 1.5], dtype=ad.float64, requires_grad=True))
        between(n)
        found.append(result if inside else (result, *ad.autograd.grad(result, x)))
    return found


def eager(function):
    return function


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("declare", OPS)
def test_an_op_that_reads_a_changing_number_is_replayed(declare, part, inside):
    scale = 0.0

    def change(n):
        nonlocal scale
        scale = n

    op = declare(**{part: lambda x: x * scale})
    assert_close(gradients(whole, op, inside, change), gradients(eager, op, inside, change))


@pytest.mark.parametrize("declare", OPS)
def test_a_rule_reads_what_holds_when_backward_runs(declare):
    class Settings:
        scale = 0.0

    op = declare(backward=lambda g: g * Settings.scale)
    changes = lambda n: setattr(Settings, "scale", 1.0), lambda n: setattr(Settings, "scale", n)
    assert_close(gradients(whole, op, False, *changes), gradients(eager, op, False, *changes))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Identity()])
def test_a_changed_rule_raises_if_the_call_cannot_be_repeated(layer):
    class Settings:
        scale = 1.0

    op, w = as_function(backward=lambda g: g * Settings.scale), ad.ones(2, requires_grad=True)
    y = whole(lambda w: op(layer(w) * layer.training).sum())(w)
    Settings.scale = 2.0
    layer.train(isinstance(layer, nn.Dropout))
    with pytest.raises(RuntimeError, match="reads scale, which has changed since"):
        y.backward()


@pytest.mark.parametrize("inside", [True, False])
def test_a_replaced_backward_is_followed(inside):
    op = as_function()

    def replace(n):
        op.__self__.backward = staticmethod(lambda ctx, g: g * n)

    assert_close(gradients(whole, op, inside, replace), gradients(eager, op, inside, replace))


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("declare", [*OPS, as_hook])
@pytest.mark.parametrize("kind", ["dict", "record", "array", "tensor"])
def test_a_rule_follows_other_data(kind, declare, inside):
    table, record, array, tensor = {"scale": 1.0}, types.SimpleNamespace(scale=1.0), np.ones(()), ad.ones(()).double()

    def change(n):
        table["scale"] = record.scale = array[...] = n
        tensor.mul_(0).add_(n)

    rule = {
        "dict": lambda g: g * table["scale"],
        "record": lambda g: g * record.scale,
        "array": lambda g: g * float(array),
        "tensor": lambda g: tensor * g,
    }[kind]
    changes = (change,) if inside else (lambda n: change(1.0), change)
    op = declare(backward=rule)
    assert_close(gradients(ad.compile, op, inside, *changes), gradients(eager, op, inside, *changes))


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("part", ["forward", "backward"])
@pytest.mark.parametrize("declare", OPS)
@pytest.mark.parametrize("effect", ["count", "append", "print", "numpy draw", "draw", "write"])
def test_an_ops_effects_happen_once_a_call(effect, declare, part, inside, capsys):
    def history(wrap):
        ad.manual_seed(0)
        count, log, generator, total = 0, [], np.random.default_rng(0), ad.zeros(())

        def act(x):
            nonlocal count
            if effect == "count":
                count += 1
            elif effect == "append":
                log.append(0)
            elif effect == "print":
                print("here")
            elif effect == "write":
                total.add_(1)
            return x * (generator.random() if effect == "numpy draw" else ad.rand(()).item() if effect == "draw" else 1)

        found = gradients(wrap, declare(**{part: act}), inside)
        return found, (count, log, total.item(), capsys.readouterr().out)

    (got, effects), (want, wanted_effects) = history(ad.compile), history(eager)
    assert_close(got, want)
    assert effects == wanted_effects


@pytest.mark.parametrize("inside", [True, False])
def test_a_body_that_leaves_something_for_its_rule_runs_eagerly(inside):
    kept = {}

    @ad.primitive(x=lambda g: g * kept["slope"])
    def sine(x):
        kept["slope"] = np.cos(x)
        return np.sin(x)

    with pytest.warns(EagerWarning, match="sine changes an item"):
        got = gradients(ad.compile, sine, inside)
    assert_close(got, gradients(eager, sine, inside))


SETTINGS = types.SimpleNamespace(scale=1.0)


def closes_over_an_argument(x, other):
    return ad.primitive()(lambda x: x * other.numpy())(x)


def closes_over_a_result(x, other):
    doubled = other * 2
    return ad.primitive()(lambda x: x * doubled.numpy())(x)


def closes_over_a_loop_variable(x, other):
    for power in (2, 3):
        x = ad.primitive()(lambda x: x + power)(x)  # noqa: B023
    return x


def reads_a_passing_value(x, other):
    before, SETTINGS.scale = SETTINGS.scale, 7.0
    x = ad.primitive()(lambda x: x * SETTINGS.scale)(x)
    SETTINGS.scale = before
    return x


def declares_a_formula(x, other):
    return ad.elementwise()(lambda x: x * SETTINGS.scale)(x)


def takes_an_option(x, other):
    return ad.primitive()(lambda x, *, holder: x * holder.value.numpy())(x, holder=types.SimpleNamespace(value=other))


@pytest.mark.filterwarnings("ignore::autodiff.compiler.compiled.EagerWarning")
@pytest.mark.parametrize(
    "function",
    [
        closes_over_an_argument,
        closes_over_a_result,
        closes_over_a_loop_variable,
        reads_a_passing_value,
        declares_a_formula,
        takes_an_option,
    ],
)
def test_an_op_declared_inside_sees_each_calls_values(function, monkeypatch):
    compiled = ad.compile(function)
    for scale in (2.0, 2.0, 3.0):
        monkeypatch.setattr(SETTINGS, "scale", scale)
        x, other = ad.randn(2, dtype=ad.float64), ad.randn(2, dtype=ad.float64)
        assert_close(compiled(x, other), function(x, other))


def test_a_rule_in_tensor_ops_becomes_kernels():
    op = as_function(backward=lambda g: -g)
    y = whole(lambda x: op(x * x).sum())(ad.ones(2, requires_grad=True))
    y.backward(retain_graph=True)
    (program,) = y.grad_fn.parents[0].op.programs.values()
    assert {line.split()[0] for line in program.describe()} <= {"loop", "kernel"}
