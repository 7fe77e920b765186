"""gradcheck fails wrong rules and passes right ones, in any units, and says truly why."""

import re

import numpy as np
import pytest

import autodiff as ad
import nn

X = np.array([0.7, -1.3, 2.1])
# Enough elements that `fast=True` takes random directions.
MANY = np.random.default_rng(0).uniform(0.5, 2, 24) * np.tile([1, -1], 12)


def op(function, rule):
    return ad.primitive(x=rule)(lambda x: function(x))


def through_autograd(f, x, **options):
    return ad.autograd.gradcheck(f, ad.tensor(x, requires_grad=True), **options)


MODES = {
    "plain": lambda f, x: ad.gradcheck(f, [x]),
    "fast": lambda f, x: ad.gradcheck(f, [np.outer(np.linspace(1, 1.001, 16), x)], fast=True, forward=True),
    "second order": lambda f, x: ad.gradcheck(f, [x], order=2),
    "autograd": through_autograd,
}
modes = pytest.mark.parametrize("check", MODES.values(), ids=MODES)


def table(rows):
    return pytest.mark.parametrize("row", rows.values(), ids=rows)


def failure(f, x, **options):
    with pytest.raises(ad.GradcheckError) as caught:
        ad.gradcheck(f, [x], **options)
    return str(caught.value)


def numbers(message):
    return [float(x) for x in re.search(r"gives (\S+), but finite differences give (\S+)\. ", message).groups()]


NOT_LINEAR = {
    "forgets g": lambda g: ad.ones_like(g),
    "squares g": lambda g: g * g,
    "cubes g": lambda g: g**3,
    "abs": abs,
    "relu, as in guided backprop": ad.relu,
    "sign": ad.sign,
    "clips at 1": lambda g: g.clamp(-1, 1),
    "clips at 1000": lambda g: g.clamp(-1000, 1000),
    "clips the norm": lambda g: g / (g.norm() / 5).clamp(min=1),
    "adds a constant": lambda g: g + 1e-9,
    "drops small values": lambda g: g * (abs(g) > 1e-4),
    "tests g instead of using it": lambda g: (g != 0) * 1.0,
    "largest element": lambda g: g.max() * ad.ones_like(g),
}


@modes
@table(NOT_LINEAR)
@pytest.mark.parametrize("reduce", [np.asarray, np.sum])
def test_rules_that_are_not_linear_in_g(check, row, reduce):
    if reduce is np.sum and row is NOT_LINEAR["largest element"]:
        assert check(op(lambda x: np.sum(x * x), lambda g, x: row(g) * 2 * x), X)  # of one element, it is g
        return
    with pytest.raises(ad.GradcheckError, match=r"input 0 at .*A rule (ignores|is not linear in) g"):
        check(op(lambda x: reduce(x * x), lambda g, x: row(g) * 2 * x), X)


def test_a_rule_that_scales_with_g_but_does_not_add_up():
    def rule(g, x):
        return g.sign() * abs(g).max() * 2 * x

    assert "for their sum" in failure(op(np.square, rule), MANY, fast=True)


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


WRONG = {
    "sums g": (np.square, lambda g, x: g.sum() * 2 * x, X),
    "averages g": (np.square, lambda g, x: g.mean() * 2 * x, X),
    "reverses g": (np.square, lambda g, x: g.flip(-1) * 2 * x, X),
    "drops a factor": (np.square, lambda g, x: g * x, X),
    "drops a sign": (np.cos, lambda g, x: g * x.sin(), X),
    "forgets the inner derivative": (lambda x: np.sin(3 * x), lambda g, x: g * (3 * x).cos(), X),
    "takes the input for the output": (np.tanh, lambda g, x: g * (1 - x * x), X),
    "keeps softmax's diagonal alone": (softmax, lambda g, out: g * out * (1 - out), X),
    "forgets to divide a mean": (np.mean, lambda g, x: g * ad.ones_like(x), X),
    "forgets relu's mask": (lambda x: np.maximum(x, 0), lambda g: g, X),
    "forgets relu's mask, in microns": (lambda x: np.maximum(x, 0), lambda g: g, X * 1e-6),
    "holds the mean constant": (lambda x: x - x.mean(), lambda g: g, X),
    "does not transpose": (lambda x: x.cumsum(-1), lambda g: g.cumsum(-1), X),
    "passes straight through": (np.round, lambda g: g, X),
    "gives zero": (np.exp, lambda g: 0 * g, X),
    "gives NaN": (np.exp, lambda g: g * np.nan, X),
    "a sign, in joules": (lambda x: 1.6e-19 * x * x, lambda g, x: -g * 3.2e-19 * x, X),
    "1% of 1e20": (lambda x: 1e20 * x * x, lambda g, x: g * 2.02e20 * x, X),
    "1%, at small inputs": (lambda x: 1 / x, lambda g, x: -1.01 * g / x**2, X * 5e-6),
    "1%, at tiny inputs": (lambda x: 1 / x, lambda g, x: -1.01 * g / x**2, X * 1e-19),
    "1%, at large inputs": (np.log, lambda g, x: 1.01 * g / x, abs(X) * 1e9),
    "1%, of a wave far from 0": (np.sin, lambda g, x: 1.01 * g * x.cos(), X * 1e9),
    "1%, where tiny inputs hardly count": (np.exp, lambda g, out: 1.01 * g * out, X * 1e-17),
    "1%, at zeros": (np.exp, lambda g, out: 1.01 * g * out, np.zeros(3)),
    "1%, under an offset": (lambda x: 1e9 + np.sin(x), lambda g, x: 1.01 * g * x.cos(), X),
    "zero, under an offset": (lambda x: 1e12 + x, lambda g: 0 * g, X),
    "the small one of mixed inputs": (np.square, lambda g, x: g * x * (2 + (x < 1e-3)), np.array([5e-6, 1, 1e9])),
    "the small one of mixed outputs": (np.exp, lambda g, x, out: g * out * (1 + (x < 0)), np.array([-44.0, 1, 46])),
    "a slope where there is none": (lambda x: softmax(x).sum(), lambda g, x: 1e-9 * g * x, X),
    "1%, in float32": (lambda x: np.exp(x.astype("f")).astype("d"), lambda g, out: 1.01 * g * out, X),
}


@modes
@table(WRONG)
def test_wrong_rules(check, row):
    with pytest.raises(ad.GradcheckError, match=r"the derivative is wrong|0 / 0") as caught:
        check(op(*row[:2]), row[2])
    claimed, measured = numbers(str(caught.value))
    assert claimed != pytest.approx(measured, rel=1e-3, abs=0)


RIGHT = {
    "joules": (lambda x: 1.6e-19 * x**3, X),
    "1e20": (lambda x: 1e20 * x.sin(), X),
    "small inputs": (lambda x: 1 / x, X * 5e-6),
    "small inputs near the domain's edge": (lambda x: x.log() + x.sqrt(), abs(X) * 1e-19),
    "large inputs": (lambda x: x**3, X * 1e9),
    "a wave far from 0": (ad.sin, X * 1e9),
    "a fast wave": (lambda x: (1e6 * x).sin(), X),
    "times since 1970": (lambda x: (-((x - 1.7e9) ** 2)).exp(), X + 1.7e9),
    "mixed inputs": (lambda x: x * x.abs().log(), np.array([5e-6, -1, 1e9])),
    "mixed inputs, summed": (lambda x: (x * x + x.sin() + x.abs()).sum(), np.array([1e-9, -1, 1e9])),
    "mixed outputs": (lambda x: (1e-19 * x.exp(), 1e20 * x.sin()), X),
    "an offset": (lambda x: 1e12 + x.sin(), X),
    "an offset that cancels": (lambda x: (x + 1e8) - 1e8 + x, X),
    "zeros among small inputs": (lambda x: (x / 1e-9).tanh(), np.array([0, 1e-9, -2e-9])),
    "zeros alone, on a tiny scale": (lambda x: (x / 1e-19).tanh(), np.zeros(3)),
    "what rounding left of a zero": (lambda x: x.exp() - 1 + x, np.array([-2.2e-16, 1e-20, 1])),
    "a flat point": (lambda x: x**3, np.zeros(3)),
    "a minimum": (lambda x: ((x - 1) ** 2).sum() + x.cos().sum() * 0, np.ones(3)),
    "a constant": (lambda x: x.softmax(-1).sum(), X),
    "nothing but rounding": (lambda x: (x - x.mean()).sum() + (x.sin() ** 2 + x.cos() ** 2 - 1), X),
    "saturation": (lambda x: (x.tanh(), x.sigmoid(), (1 + x.exp()).log()), np.array([-40.0, -30, 25])),
    "a tail lost to rounding": (lambda x: x * (1 + (x / 2**0.5).erf()), np.array([-7.0, -6, -5])),
    "close to a kink": (lambda x: (x - 1).relu(), np.array([1 + 1e-7, 1 - 1e-7, 1e-9])),
    "close to a pole": (lambda x: 1 / (1 - x), np.array([1 - 1e-7, 0.5, 0])),
}


@pytest.mark.parametrize("mode", ["plain", "fast", "autograd", pytest.param("second order", marks=pytest.mark.large)])
@table(RIGHT)
def test_right_rules_in_awkward_units(mode, row):
    assert MODES[mode](*row)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("unit", "size"), [(1, 1), (1e-19, 5e-6), (1e20, 1e9)])
@pytest.mark.parametrize("reduce", [np.asarray, np.sum])
def test_one_percent_in_one_element_is_named(fast, unit, size, reduce):
    x = np.random.default_rng(0).uniform(1, 2, (100, 30) if fast else (3, 4)) * size
    slips = np.ones(x.shape)
    slips[1, 2] = 1.01
    message = failure(op(lambda x: reduce(unit * x * x), lambda g, x: g * 2 * unit * x * slips), x, fast=fast)
    assert "input 0 at (1, 2)" in message and "No kink" in message
    assert numbers(message) == pytest.approx([2.02 * unit * x[1, 2], 2 * unit * x[1, 2]], rel=1e-4, abs=0)


@pytest.mark.parametrize("fast", [False, True])
def test_a_small_input_does_not_hide_behind_a_large_one(fast):
    @ad.primitive(a=lambda g: 1e6 * g, b=lambda g, b: 1e-3 * g * b)
    def mix(a, b):
        return 1e6 * a + 1e-3 * b * b

    with pytest.raises(ad.GradcheckError, match="input 1"):
        ad.gradcheck(mix, [MANY, MANY], fast=fast)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("inner", [lambda g, x: g * x.sin(), lambda g, x: -abs(g) * x.sin()])
def test_a_fault_of_the_second_order_alone(fast, inner):
    cosine = op(np.cos, inner)
    sine, x = op(lambda x: 1e-19 * np.sin(x), lambda g, x: 1e-19 * g * cosine(x)), ad.tensor(MANY, requires_grad=True)
    assert ad.autograd.gradcheck(sine, x, fast_mode=fast)
    with pytest.raises(ad.GradcheckError, match="order 2"):
        ad.autograd.gradgradcheck(sine, x, fast_mode=fast)


def test_a_composite_that_differs_from_the_first_order_rule():
    @ad.primitive(first_order=lambda g, x: (g * 2e-19 * x,), composite=lambda x: 2e-19 * x * x)
    def energy(x):
        return 1e-19 * x * x

    assert ad.gradcheck(energy, [X])
    assert "create_graph=True" in failure(energy, X, order=2)
    assert "forward mode" in failure(energy, X, forward=True)
    assert "forward mode" in failure(energy, MANY, forward=True, fast=True)


CAUSES = {
    "A kink explains this: the slope is 0 on the left and 1 on the right": (ad.relu, 0.0),
    "does not explain this": (op(np.abs, lambda g: 3 * g), 0.0),
    "jumps": (ad.floor, 1.0),
    "not finite": (ad.sqrt, 0.0),
    "different values for the same input": (lambda x: x * np.random.default_rng().random(), 1.0),
    "leaves nothing to check": (lambda x: 1e20 + x, 1.0),
}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_the_true_one(cause, fast):
    f, x = CAUSES[cause]
    assert cause in failure(f, np.full(20, x), fast=fast)


@pytest.mark.parametrize(
    ("scale", "slip", "options"),
    [
        (1, 1.01, {"rtol": 0.02}),
        (1, 1.01, {"rtol": 0.005}),
        (1, 1.01, {"atol": 0.2, "rtol": 0}),
        (1, 1.01, {"atol": 0.05, "rtol": 0}),
        (1e-19, -1, {"atol": 1e-5}),
        (1e-19, -1, {"eps": 1e-6, "atol": 1e-25}),
        (1, 1, {"eps": 0.1}),
        (1, 1, {"eps": 0.1, "atol": 0.02}),
        (1, 1, {"eps": 1e-15}),
        (1, 1, {"eps": 1e-4}),
    ],
)
def test_explicit_options_mean_what_they_do_in_pytorch(torch, scale, slip, options):
    def passes(lib):
        def f(x):
            y = scale * x**3
            return y.detach() + slip * (y - y.detach())

        x = lib.tensor(np.append(X, 0), requires_grad=True)
        return lib.autograd.gradcheck(f, x, raise_exception=False, **options)

    assert passes(ad) == passes(torch)


def test_a_bad_step_is_not_blamed_on_the_rule():
    message = failure(lambda x: x**3, np.ones(1), eps=0.1)
    assert numbers(message) == pytest.approx([3, 3.01]) and "The step is at fault" in message


def test_steps_outside_the_domain_are_left_out():
    def logit(p):
        if not ((p > 0) & (p < 1)).all():
            raise ValueError("not a probability")
        return (p / (1 - p)).log()

    assert ad.gradcheck(logit, [np.array([1e-9, 0.5, 1 - 1e-7])])


def test_fast_mode_takes_few_evaluations():
    calls = []
    assert ad.gradcheck(lambda x: calls.append(1) or x.tanh(), [ad.randn(50, 50)], fast=True)
    assert len(calls) < 20


@pytest.mark.parametrize("fast", [False, True])
def test_modules_complex_numbers_and_draws(fast):
    assert ad.gradcheck(nn.Linear(3, 4), [ad.randn(3, 2).T], order=2, fast=fast, forward=True)
    assert ad.gradcheck(lambda z: z.exp() * z.conj() * ad.rand(6), [MANY[:6] + 1j], order=2, fast=fast, forward=True)


def test_gradcheck_of_a_float32_model_with_dropout_and_batch_norm():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)), ad.randn(6, 3)
    before = model.state_dict()
    assert ad.gradcheck(lambda x: model(x), [x]) and ad.gradcheck(model, [x])
    ad.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_overflow_in_large_units_is_not_called_nonlinear():
    assert ad.gradcheck(lambda x: x / np.linalg.norm(x), [np.array([0.5, 1.2, 2]) * 1e-100], order=2)
