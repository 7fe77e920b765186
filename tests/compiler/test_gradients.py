"""Gradients through a compiled function, and of transforms inside one."""

import copy

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.compiler.compiled import EagerWarning
from tests.compiler.replays import assert_close, whole


def test_gradients_accumulate_and_results_are_kept():
    w = ad.ones(3, requires_grad=True)

    @whole
    def accumulate(x):
        (y := w * x).sum().backward()
        return y.detach()

    results = [accumulate(ad.full((3,), float(n))) for n in (1, 2, 3, 4)]
    assert [y[0].item() for y in results] == [1, 2, 3, 4] and w.grad.tolist() == [10] * 3


def test_a_module_stays_differentiable_and_shares_its_state():
    def gradients(wrap):
        ad.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()).double()
        outer, x = nn.Sequential(wrap(model)), ad.randn(4, 3, dtype=ad.float64, requires_grad=True)
        for _ in range(2):
            outer(outer(x).T.T * 2).T.sin().sum().backward()
        return x.grad, [parameter.grad for parameter in outer.parameters()], outer.state_dict(), model.state_dict()

    assert_close(gradients(whole), gradients(lambda model: model))
    twin = copy.deepcopy(whole(nn.Linear(2, 2)))
    assert isinstance(twin, nn.Linear) and twin(ad.ones(2)).requires_grad and "linear" in twin.explain()


def test_an_unused_output_brings_no_gradient():
    x, y = (ad.zeros(2, requires_grad=True) for _ in range(2))
    whole(lambda x, y: (2 * x, (x + y).sqrt(), x + 1))(x, y)[0].sum().backward()
    assert x.grad.tolist() == [2, 2] and y.grad is None


def test_what_backward_cannot_do_raises():
    x, function = ad.ones(2, requires_grad=True), whole(lambda x: (x * x).sum())
    with pytest.raises(NotImplementedError, match="first derivatives"):
        ad.autograd.grad(function(x), x, create_graph=True)
    y = function(x)
    x.data.mul_(2)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()
    assert ad.hessian(function)(x.detach()).tolist() == [[2, 0], [0, 2]]


class Unfinished(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        raise ValueError("no gradient yet")


def scales_and_decays(x, scale):
    y = x * scale
    scale.copy_(scale / 2)
    return y


def overwrites_a_saved_result(x, scale):
    y = x.exp()
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (scales_and_decays, RuntimeError, "overwritten"),
        (overwrites_a_saved_result, RuntimeError, "overwritten"),
        (lambda x, scale: Unfinished.apply(x), ValueError, "no gradient yet"),
    ],
)
def test_a_gradient_that_would_raise_does_so_only_in_backward(function, error, message):
    def history(step):
        x, scale = ad.tensor([1.0, 2.0], dtype=ad.float64, requires_grad=True), ad.ones(2).double()
        results = [step(x, scale) for _ in range(3)]
        for y in results:
            with pytest.raises(error, match=message):
                y.sum().backward()
        return [y.detach() for y in results], scale

    with pytest.warns(EagerWarning, match=message):
        got = history(ad.compile(function))
    assert_close(got, history(function))


def test_a_replay_makes_older_saved_values_stale():
    w, halve = ad.ones(2, requires_grad=True), whole(lambda w: w.data.mul_(0.5).sum())
    halve(w)
    y = (w * w).sum()
    halve(w)
    with pytest.raises(RuntimeError, match="overwritten"):
        y.backward()


class Softplus(ad.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.sigmoid()
        return x.exp().log1p()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


@ad.primitive(x=lambda g, x: g * np.cos(x.numpy()))
def sine(x):
    return np.sin(x)


@pytest.mark.parametrize("op", [Softplus.apply, sine])
def test_users_ops_see_each_calls_values(op):
    gradient = ad.grad(lambda x: op(x * 2).sum())
    compiled = whole(gradient)
    for x in ad.randn(3, 4, dtype=ad.float64):
        assert_close(compiled(x), gradient(x))


def bumps(x):
    return (x.sin() * x.sum()).sum()


TRANSFORMED = {
    "value_and_grad": ad.value_and_grad(bumps),
    "hessian": ad.hessian(bumps),
    "jacfwd": ad.jacfwd(lambda x: x * bumps(x)),
    "vmap": ad.vmap(ad.grad(bumps)),
    "hvp": lambda x: ad.hvp(bumps, x, x * 2),
    "vjp": lambda x: ad.vjp(ad.exp, x)[1](x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms_see_each_calls_values(name):
    compiled = whole(TRANSFORMED[name])
    for x in ad.randn(2, 3, dtype=ad.float64):
        assert_close(compiled(x), TRANSFORMED[name](x))


def test_a_compiled_gradient_takes_and_gives_numpy_values():
    gradient = whole(ad.grad(lambda x: (x**3).sum()))
    assert [gradient(x) for x in (1.0, 2.0, 3.0)] == [3, 12, 27] and len(gradient._entries) == 1
    np.testing.assert_array_equal(gradient(np.arange(3.0)), np.array([0.0, 3, 12]), strict=True)


def test_updating_a_saved_value_in_place_works_as_it_does_eagerly():
    def function(x):
        y = x.exp()
        y += 1
        return y.sum()

    x = ad.zeros(2, requires_grad=True)
    whole(function)(x).backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x * 1])
def test_a_view_from_which_another_result_was_computed_takes_no_hook_but_passes_its_gradient_on(base):
    x = ad.ones(2, 2, requires_grad=True)
    _, row, score = whole(lambda x: (y := base(x), row := y[0], row.sum()))(x)
    with pytest.raises(RuntimeError, match="passes it by"):
        row.register_hook(print)
    (score + 2 * row[1]).backward()
    assert x.grad.tolist() == [[1, 3], [0, 0]]


def test_a_gradient_that_would_be_incomplete_cannot_be_asked_for():
    features, score = whole(lambda x: (y := x * 2, y.sum()))(ad.ones(2, requires_grad=True))
    hook = lambda: features.grad_fn.register_prehook(print)  # noqa: E731
    for ask in (features.retain_grad, hook, lambda: ad.autograd.grad(score + features.sum(), features)):
        with pytest.raises(RuntimeError, match="passes it by"):
            ask()
    score.retain_grad()
    (3 * score).backward()
    assert score.grad == 3


@pytest.mark.parametrize("used", [[0], [0, 1], [17], [1, 5, 9]])
def test_any_few_of_many_results_may_get_gradients(used):
    def gradients(wrap):
        weights = [ad.full((2,), n / 10, dtype=ad.float64, requires_grad=True) for n in range(18)]
        results = wrap(lambda: [(weights[0] * w).sin() for w in weights])()
        sum(results[i].sum() for i in used).backward()
        return [w.grad for w in weights]

    assert_close(gradients(whole), gradients(lambda f: f))
