"""`autograd.Function` beside PyTorch's, and the ways in which a custom op could lose a gradient."""

import gc
import weakref

import numpy as np
import pytest

import autodiff as ad
import nn

X = np.array([0.3, -0.7])


def function(lib, forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (lib.autograd.Function,), methods).apply


def what_it_sees(lib):
    seen = []
    w, constant = lib.nn.Parameter(lib.ones(2)), lib.ones(2)
    w.label, x = "w", lib.ones(2, requires_grad=True) * 2

    def describe(*tensors):
        seen.extend((t.requires_grad, t is w, isinstance(t, lib.nn.Parameter), hasattr(t, "label")) for t in tensors)

    def forward(ctx, x, w, constant, again):
        describe(x, w, constant, x * w)
        seen.extend([again is x, x.is_leaf, ctx.needs_input_grad, lib.is_grad_enabled()])
        ctx.save_for_backward(x, w, constant, y := x * w, x + 1)
        ctx.stashed = [x, constant]
        return y, "text", 3, None

    def backward(ctx, g, *_):
        describe(*ctx.saved_tensors, *ctx.stashed)
        seen.extend([ctx.saved_tensors[0].is_leaf, ctx.saved_tensors[1].is_leaf, ctx.needs_input_grad])
        return g, g, None, None

    y, *others = function(lib, forward, backward)(x, w, constant, x)
    y.sum().backward()
    return seen, others


def recomputing(lib):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach().requires_grad_(ctx.saved_tensors[0].requires_grad)
        with lib.enable_grad():
            x.sin().backward(g)
        return x.grad

    return function(lib, forward, backward)


def with_an_inner_graph(lib):
    def forward(ctx, x):
        with lib.enable_grad():
            ctx.save_for_backward(x, y := x.sin())
        return y.detach()

    return function(lib, forward, lambda ctx, g: lib.autograd.grad(*ctx.saved_tensors[::-1], g))


def differentiating_its_input(lib):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, g):
        with lib.enable_grad():
            return lib.autograd.grad(ctx.saved_tensors[0].sin(), ctx.saved_tensors, g)

    return function(lib, forward, backward)


def asking(lib, question=lambda ctx: ctx.saved_tensors[0].requires_grad):
    def forward(ctx, x):
        if x.requires_grad:
            ctx.save_for_backward(x)
        return x.sin()

    return function(lib, forward, lambda ctx, g: g * ctx.saved_tensors[0].cos() if question(ctx) else None)


def stashing(lib):
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    return function(lib, forward, lambda ctx, g: g * ctx.x.cos())


def test_it_sees_what_pytorchs_sees(torch):
    assert what_it_sees(ad) == what_it_sees(torch)


@pytest.mark.parametrize("make", [recomputing, with_an_inner_graph, differentiating_its_input, asking, stashing])
def test_common_idioms_give_the_gradient(make):
    x = ad.tensor(X, requires_grad=True)
    make(ad)(2 * x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 * np.cos(2 * X))
    np.testing.assert_allclose(ad.grad(lambda x: make(ad)(x).sum())(X), np.cos(X))


@pytest.mark.parametrize("sine", [asking(ad), asking(ad, lambda ctx: ctx.needs_input_grad[0]), stashing(ad)])
def test_inputs_count_as_tracked_under_every_transform(sine):
    assert ad.gradcheck(sine, [X], order=2, forward=True)
    np.testing.assert_allclose(ad.vmap(ad.grad(sine))(X), np.cos(X))
    np.testing.assert_allclose(ad.jacfwd(sine)(X), np.diag(np.cos(X)))
    np.testing.assert_allclose(ad.compile(ad.grad(lambda x: sine(x).sum()), fullgraph=True)(X), np.cos(X))


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x[0].zero_(), lambda x: x.detach().mul_(2)])
def test_a_write_to_an_input_raises_and_changes_nothing(write):
    x = ad.ones(2, requires_grad=True) * 1
    with pytest.raises(RuntimeError, match="read-only"):
        function(ad, lambda ctx, x: write(x), None)(x)
    assert x.tolist() == [1, 1]


def with_state(lib, wrap=lambda f: f):
    """A layer that centres its input, and keeps a running mean, a count and a bank of rows up to date."""
    mean, count, bank, results = lib.zeros(2), lib.zeros(()), lib.eye(2), []

    def forward(ctx, x, mean, count, bank):
        mean.mul_(0.5).add_(x.mean(0))
        ctx.save_for_backward(x, mean, bank)
        ctx.count = count
        return (x - mean) @ bank

    def backward(ctx, g):
        x, mean, bank = ctx.saved_tensors
        gradient = g @ bank.T + mean
        bank[0] += x[0]
        ctx.count += 1
        return gradient, None, None, None

    layer = function(lib, forward, backward)
    loss = wrap(lambda x: layer(x, mean, count, bank).square().sum())
    for step in range(3):
        x = (lib.arange(4.0).view(2, 2) + step).requires_grad_()
        loss(x).backward()
        results += [*x.grad.flatten().tolist(), *mean.tolist(), count.item(), *bank.flatten().tolist()]
    return results


def test_it_may_update_constant_inputs(torch):
    np.testing.assert_allclose(with_state(ad), with_state(torch), 1e-6)
    with pytest.warns(UserWarning, match="uncompiled"):
        assert with_state(ad, ad.compile) == with_state(ad)


@pytest.mark.parametrize("write", [lambda out, y: out.copy_(y), lambda out, y: out.add_(y)])
def test_state_that_forward_wrote_has_no_derivative(write):
    def forward(ctx, x, slope, scale):
        ctx.save_for_backward(write(slope, x.cos()) if scale is None else scale)
        return x.sin()

    f = function(ad, forward, lambda ctx, g: (g * ctx.saved_tensors[0], None, None))
    first = ad.grad(lambda x, scale: f(x, ad.zeros(2, dtype=ad.float64), scale).square().sum())
    assert np.isfinite(ad.jacobian(first)(ad.tensor(X), ad.tensor(1.0)).numpy()).all()
    with pytest.raises(RuntimeError, match="opaque"):
        ad.jacobian(first)(ad.tensor(X), None)


def test_vmap_would_update_a_constant_once_for_each_sample():
    count = ad.zeros(())
    counted = function(ad, lambda ctx, x, count: x + count.add_(1), None)
    with pytest.raises(RuntimeError, match="read-only"):
        ad.vmap(lambda x: counted(x, count))(ad.ones(3))
    assert count.item() == 0


def test_a_compiled_function_follows_its_saved_constants():
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x * scale

    scaled, w = function(ad, forward, lambda ctx, g: (g * ctx.saved_tensors[0], None)), nn.Parameter(ad.ones(2))
    buffer = ad.ones(2)
    loss = ad.compile(lambda scale: scaled(scaled(w, scale), buffer).sum(), fullgraph=True)
    for scale in ad.arange(6.0).view(3, 2):
        buffer += 1
        assert ad.autograd.grad(loss(scale.clone()), w)[0].tolist() == (scale * buffer).tolist()


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd])
def test_inputs_keep_their_attributes(transform, trained):
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x * getattr(w, "scale", 1)

    scaled = function(ad, forward, lambda ctx, g: (g * getattr(ctx.saved_tensors[0], "scale", 1), None))
    w = nn.Parameter(ad.ones(()), requires_grad=trained)
    w.scale = 3
    assert transform(lambda x: scaled(x, w))(2.0) == 3


def test_a_dict_among_the_arguments_stays_shared():
    def forward(ctx, x, shared):
        shared["input"], ctx.shared = x, shared
        return x * 1

    x, shared = ad.ones((), requires_grad=True), {"strength": 1}
    y = function(ad, forward, lambda ctx, g: (g * ctx.shared["strength"], None))(x, shared)
    shared["strength"] = 5
    assert ad.autograd.grad(y, x)[0].item() == 5


@pytest.mark.parametrize("name", ["saved_tensors", "stashed"])
def test_checkpoint_keeps_what_forward_filled_in_place(name):
    def forward(ctx, x):
        slope = ad.zeros_like(x)
        slope[:] = x.cos()
        setattr(ctx, name, (slope,))
        return x.sin()

    x, sine = ad.tensor(X, requires_grad=True), function(ad, forward, lambda ctx, g: g * getattr(ctx, name)[0])
    ad.checkpoint(sine, x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), np.cos(X))


@pytest.mark.parametrize("transform", [ad.jacobian, ad.jacfwd])
def test_a_backward_that_uses_up_its_context_runs_once(transform):
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    sine = function(ad, forward, lambda ctx, g: ctx.saved_tensors[0].mul_(g))
    np.testing.assert_allclose(ad.grad(lambda x: sine(x).sum())(X), np.cos(X))
    with pytest.raises(RuntimeError, match="overwritten"):
        transform(sine)(X)


def test_keywords_defaults_and_older_names():
    class Power(ad.autograd.Function):
        @staticmethod
        def forward(x, n=2):
            return x**n

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, ctx.n = inputs
            ctx.device = x.device
            ctx.save_for_backward(x)

        @staticmethod
        def vjp(ctx, g):
            return g * ctx.n * ctx.saved_variables[0] ** (ctx.n - 1), None

    assert ad.gradcheck(lambda x: Power.apply(x) + Power.apply(x, n=3), [X], order=2)
    with pytest.raises(TypeError, match="by position"):
        stashing(ad)(x=ad.ones(1))


def test_only_what_was_saved_can_go_stale():
    scale, x = ad.ones(2), ad.ones(2, requires_grad=True)

    def forward(ctx, x):
        ctx.save_for_backward(scale)
        return x.view(2) * scale

    scaled, h = function(ad, forward, lambda ctx, g: g * ctx.saved_tensors[0]), x * 1
    h += scaled(h)
    h.sum().backward(retain_graph=True)
    assert x.grad.tolist() == [2, 2]
    scale *= 3
    with pytest.raises(RuntimeError, match="overwritten"):
        h.sum().backward()


def test_backward_frees_the_context():
    kept = []

    def forward(ctx, x):
        ctx.slope = x.cos()
        kept.append(weakref.ref(ctx.slope))
        return x.sin()

    gc.disable()
    try:
        loss = function(ad, forward, lambda ctx, g: g * ctx.slope)(ad.ones(2, requires_grad=True)).sum()
        assert kept[0]() is not None
        loss.backward()
        assert kept[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("transform", [ad.grad, ad.jacfwd, lambda f: lambda a: ad.vmap(ad.grad(f))(np.array([a]))])
@pytest.mark.parametrize(
    "scaled",
    [
        lambda a, x: ad.primitive(x=lambda g: g * a)(lambda x: x * a)(x),
        lambda a, x: function(ad, lambda ctx, x: x * a, lambda ctx, g: g * a)(x),
        lambda a, x: function(ad, lambda ctx, x, more: x * more[0], lambda ctx, g: (g * a, None))(x, [a * 1]),
    ],
)
def test_an_argument_of_a_transform_must_be_an_input(transform, scaled):
    with pytest.raises(TypeError, match="not one of its inputs"):
        transform(lambda a: scaled(a, ad.ones(2)).sum() + a)(2.0)


def test_a_function_inside_a_transform_may_read_parameters():
    w = nn.Parameter(ad.tensor(3.0))
    assert ad.grad(function(ad, lambda ctx, x: x * w, lambda ctx, g: g * w))(2.0) == 3


def test_results_that_a_function_keeps_are_copied():
    kept = {"output": ad.zeros(5000), "gradient": ad.ones(5000)}

    class Reusing(ad.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            fresh = x + y
            return kept["output"].copy_(x), fresh, fresh

        @staticmethod
        def backward(ctx, *gradients):
            return kept["gradient"], gradients[1]

    x, y = (ad.full((5000,), value, requires_grad=True) for value in (2.0, 3.0))
    reused, first, second = Reusing.apply(x, y)
    (reused + 7 * first).sum().backward()
    for tensor in (*kept.values(), second.detach()):
        tensor[:] = -1
    assert [z.unique().tolist() for z in (reused, first, x.grad, y.grad)] == [[2], [5], [1], [7]]
