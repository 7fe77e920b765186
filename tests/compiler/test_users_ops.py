"""Users' ops and hooks in a compiled function: whatever their code reads or does, it is as it would be uncompiled."""

import collections
import functools
import logging
import types
import warnings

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
@pytest.mark.parametrize("name", ["backward", "vjp"])
def test_a_replaced_backward_is_followed(name, inside):
    op = as_function()
    del op.__self__.backward

    def replace(n):
        setattr(op.__self__, name, staticmethod(lambda ctx, g: g * n))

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
    wrap = ad.compile if kind == "tensor" or declare is as_hook else whole
    assert_close(gradients(wrap, op, inside, *changes), gradients(eager, op, inside, *changes))


def test_a_rule_may_have_keyword_defaults_or_be_partial():
    def clipped(g, *, most=0.5):
        return g.clamp(max=most)

    for rule in (clipped, functools.partial(clipped, most=0.25)):
        op = as_function(backward=rule)
        assert_close(gradients(whole, op, False), gradients(eager, op, False))


def test_a_rule_reads_the_list_that_its_own_call_was_given():
    class Scale(ad.autograd.Function):
        @staticmethod
        def forward(ctx, x, scales):
            ctx.scales = scales
            return x * 1

        @staticmethod
        def backward(ctx, g):
            return g * ctx.scales[0], None

    compiled, w = whole(lambda x, scales: Scale.apply(x, scales)), ad.ones((), requires_grad=True)
    compiled(w, [2.0])
    y = compiled(w, scales := [2.0])
    scales[0] = 3.0
    with pytest.raises(RuntimeError, match="has changed since"):
        y.backward()


@pytest.mark.parametrize("declare", [as_function, as_array_rule])
@pytest.mark.parametrize(
    "make, change",
    [
        (lambda: [1, 2, 3, 4, 5], list.pop),
        (lambda: {1, 2, 3, 4, 5}, set.pop),
        (lambda: collections.deque([1, 2, 3, 4, 5]), lambda data: data.rotate()),
        (lambda: collections.Counter("abcde"), dict.popitem),
        (lambda: np.ones(2), lambda data: np.add(data, 1, out=data)),
    ],
)
def test_a_rehearsal_leaves_outside_data_as_it_was(make, change, declare):
    data = make()
    op = declare(backward=lambda g: (change(data), g)[1])
    with pytest.warns(EagerWarning, match="data"):
        ad.compile(lambda x: op(x))(ad.ones(2, requires_grad=True))
    assert repr(data) == repr(make())


@pytest.mark.parametrize("declare", [as_function, as_primitive])
def test_a_rule_declared_inside_sees_its_closure_change(declare):
    scale, w = 2.0, ad.ones((), requires_grad=True)
    compiled = whole(lambda x: declare(backward=lambda g: g * scale)(x))
    assert ad.autograd.grad(compiled(w), w)[0].item() == 2
    y, scale = compiled(w), 3.0
    with pytest.raises(RuntimeError, match="reads scale, which has changed since"):
        y.backward()
    assert ad.autograd.grad(compiled(w), w)[0].item() == 3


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


def test_a_write_that_changed_nothing_while_recording_raises_later():
    slope = np.ones(2)

    @ad.primitive(x=lambda g: g * ad.tensor(slope))
    def sine(x):
        np.cos(x, out=slope)
        return np.sin(x)

    compiled = whole(lambda x: ad.autograd.grad(sine(x).sum(), x)[0])
    assert compiled(ad.zeros(2, dtype=ad.float64, requires_grad=True)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="sine has changed an outside ndarray"):
        compiled(ad.ones(2, dtype=ad.float64, requires_grad=True))


def test_a_body_that_only_sometimes_assigns_what_the_function_reads_runs_eagerly():
    top = 2.0

    @ad.primitive()
    def tracked(x):
        nonlocal top
        if x.max() > top:
            top = float(x.max())
        return x

    compiled = ad.compile(lambda x: tracked(x) / top)
    with pytest.warns(EagerWarning, match="reads top, which tracked may change"):
        assert [compiled(ad.tensor(x)).item() for x in (1.0, 8.0, 2.0)] == [0.5, 1, 0.25]


def test_a_body_runs_even_if_its_result_is_unused():
    @ad.primitive()
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    compiled = whole(lambda x: (check(x), x * 2)[1])
    assert compiled(ad.tensor(1.0)).item() == 2
    with pytest.raises(ValueError, match="negative"):
        compiled(ad.tensor(-1.0))


def test_a_body_may_log_filter_warnings_and_make_objects(caplog):
    class Solver:
        def __init__(self, scale):
            self.scale = scale

    def solve(x):
        logging.getLogger("solver").warning("solving")
        with warnings.catch_warnings(action="ignore"):
            return x * Solver(settings.scale).scale

    settings = Solver(2.0)
    op = as_primitive(solve, lambda g: g * settings.scale)
    got = gradients(whole, op, True)
    assert len(caplog.records) == len(got)
    assert_close(got, gradients(eager, op, True))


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
    assert {line.split()[0] for line in program.description} <= {"loop", "kernel"}
