import itertools
import warnings

import numpy as np
import pytest

import autodiff as ad
import nn

X = np.array([0.3, -0.7])
TRANSFORMS = {
    "jacrev": lambda lib, f: lib.func.jacrev(f),
    "jacfwd": lambda lib, f: lib.func.jacfwd(f),
    "grad": lambda lib, f: lib.func.grad(lambda x: f(x).sin().sum()),
    "vmap": lambda lib, f: lambda x: lib.func.vmap(f)(lib.stack([x, x * x])),
}


@pytest.mark.parametrize("names", [c for n in (1, 2, 3) for c in itertools.product(TRANSFORMS, repeat=n)], ids="-".join)
def test_nesting_matches_pytorch(names, torch):
    def run(lib):
        def f(x):
            return x.exp() * x.sum()

        for name in names:
            f = TRANSFORMS[name](lib, f)
        return f(lib.tensor(X)).numpy()

    with warnings.catch_warnings(action="ignore"):
        want = run(torch)
    np.testing.assert_allclose(run(ad), want, atol=1e-12)


def test_levels_are_not_confused():
    def forward(f):
        return lambda x: ad.jvp(f, (x,), (1.0,))[1]

    for outer, inner in itertools.product([ad.grad, forward], repeat=2):
        assert outer(lambda x, inner=inner: x * inner(lambda y: x + y)(1.0))(1.0) == 1


def test_floats_and_arrays_stay_the_callers():
    def f(x):
        s = x
        s += x * x
        return (s + x).sum()

    assert ad.value_and_grad(f)(3.0) == (15, 8)
    x = X.copy()
    assert type(ad.grad(f)(x)) is np.ndarray and (x == X).all()


def test_second_order_helpers():
    def f(x):
        return (x**3).sum()

    np.testing.assert_allclose(ad.hessian(f)(X), np.diag(6 * X))
    np.testing.assert_allclose(ad.hvp(f, X, X), 6 * X * X)
    assert ad.taylor(ad.exp, 0.0, 3)(0.5) == pytest.approx(1 + 0.5 + 0.125 + 0.125 / 6)
    assert ad.is_convex(f, [[1, 2]]) and not ad.is_convex(f, [X])


def test_random_draws_under_vmap():
    def noisy(x):
        return x + ad.randn(())

    with pytest.raises(RuntimeError, match="randomness"):
        ad.vmap(noisy)(ad.zeros(3))
    assert [len(set(ad.vmap(noisy, randomness=r)(ad.zeros(3)).tolist())) for r in ("same", "different")] == [1, 3]


def test_functional_call_gives_per_sample_gradients():
    model, x = nn.Linear(3, 2), ad.randn(4, 3)
    gradient = ad.grad(lambda p, x: ad.functional_call(model, p, x).sum())
    found = ad.vmap(gradient, (None, 0))(dict(model.named_parameters()), x)
    np.testing.assert_allclose(found["weight"].numpy()[:, 0], x.numpy())
    assert model.weight.is_leaf and model.weight.grad is None


def test_checkpoint_repeats_draws_and_writes_once():
    def run(call):
        ad.manual_seed(0)
        model, x, count = nn.Linear(3, 3), ad.randn(4, 3, requires_grad=True), ad.zeros(1)

        def block(x):
            count.add_(1)
            return model((model(x) * ad.rand(4, 3)).relu_()).sin()

        call(block, x).sum().backward()
        return [y.tolist() for y in (x.grad, model.weight.grad, count, ad.rand(1))]

    assert run(ad.utils.checkpoint.checkpoint) == run(lambda f, x: f(x))


def test_autograd_functional():
    x, functional = ad.tensor(X), ad.autograd.functional
    np.testing.assert_allclose(functional.jacobian(ad.exp, x), np.diag(np.exp(X)))
    np.testing.assert_allclose(functional.hessian(lambda a, b: (a * b).sum(), (x, x))[0][1], np.eye(2))
    np.testing.assert_allclose(functional.hvp(lambda a: (a**3).sum(), x, x)[1], 6 * X * X)
    for product in functional.vjp, functional.jvp:
        np.testing.assert_allclose(product(ad.exp, x, x)[1], X * np.exp(X))


def test_batched_seeds():
    x = ad.tensor(X, requires_grad=True)
    np.testing.assert_allclose(ad.autograd.grad(x * x, x, np.eye(2), is_grads_batched=True)[0], np.diag(2 * X))


@pytest.mark.parametrize("chunk_size", [1, 4, 7])
def test_jacobians_in_chunks_with_aux(chunk_size):
    def f(x):
        return x[:, None] * ad.tensor([1.0, 2, 3]), {"double": 2 * x, "label": "a"}

    want = np.eye(2)[:, None] * np.array([1, 2, 3])[:, None]
    for found, aux in ad.jacrev(f, has_aux=True, chunk_size=chunk_size)(X), ad.jacfwd(f, has_aux=True)(X):
        np.testing.assert_allclose(found, want)
        assert (aux["double"] == 2 * X).all() and aux["label"] == "a"
    np.testing.assert_allclose(ad.hessian(lambda x: ((x**3).sum(), x), has_aux=True)(X)[0], np.diag(6 * X))


def noisy_model():
    ad.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    return model, ad.randn(6, 3, requires_grad=True)


def test_checkpoint_around_dropout_and_batch_norm():
    def run(call):
        model, x = noisy_model()
        call(model, x).square().sum().backward()
        return [y.tolist() for y in (x.grad, *(p.grad for p in model.parameters()), *model.buffers(), ad.rand(1))]

    assert run(ad.checkpoint) == run(lambda f, x: f(x))


@pytest.mark.parametrize("observer", [ad.detect_anomaly, ad.watch])
def test_checkpoint_around_layers_that_an_observer_keeps_from_fusing(observer):
    ad.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.ReLU(), nn.MaxPool1d(2)).double()
    x = ad.randn(3, 2, 4, dtype=ad.float64, requires_grad=True)
    with observer():
        (found,) = ad.autograd.grad(ad.checkpoint(model, x).square().sum(), x)
    ad.testing.assert_close(found, ad.autograd.grad(model(x).square().sum(), x)[0])


@pytest.mark.parametrize(("randomness", "count"), [("different", 3), ("same", 1)])
def test_dropout_under_vmap(randomness, count):
    gradient = ad.grad(lambda x: ((y := nn.Dropout(0.5)(x)).sum(), y), has_aux=True)
    slopes, values = ad.vmap(gradient, randomness=randomness)(ad.ones(3, 64))
    assert slopes.tolist() == values.tolist() and len(set(map(tuple, values.tolist()))) == count


def test_a_checkpoint_may_recompute_into_memory_that_has_been_written_since():
    def gradient(call):
        h = x = ad.linspace(-1, 1, 128 * 64, dtype=ad.float64).reshape(128, 64).requires_grad_()
        for _ in range(6):
            hidden = h * call(lambda h: h.tanh() * 2, h)
            hidden[:, 0] += 1
            h = h + hidden
        del hidden
        return [ad.autograd.grad(h.sum(), x, retain_graph=again)[0] for again in (True, False)]

    ad.testing.assert_close(gradient(ad.checkpoint), gradient(lambda f, h: f(h)))
