"""Small names that PyTorch programs call, beside PyTorch."""

import importlib
import itertools

import numpy as np
import pytest

import autodiff as ad
import nn

X = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "arguments",
    [((2, 3), (1, 2)), ((3, 3), (1, 1), 8), ((2, 2, 2), (3, 0, 7)), ((), ()), ((0, 2), (1, 1)), ((1, 4), (99, 2), 7)],
)
def test_as_strided(arguments, torch):
    def run(lib):
        x = lib.tensor(X, requires_grad=True)
        y = x[1:].as_strided(*arguments)
        (y * y).sum().backward()
        return y.shape, y.tolist(), x.grad.tolist()

    assert run(ad) == run(torch)


def test_as_strided_is_a_view_within_bounds():
    x = ad.zeros(3, 3)
    x.as_strided((3,), (4,)).fill_(1)
    assert x.tolist() == np.eye(3).tolist()
    with pytest.raises(ValueError, match="needs 13 elements"):
        x.as_strided((4,), (4,))


@pytest.mark.parametrize("name", ["zeros", "ones", "full", "arange", "eye", "linspace", "logspace"])
def test_factories_fill_out(name, torch):
    arguments = {"full": ((3,), 0.1), "linspace": (0, 0.1, 3), "logspace": (0, 0.1, 3)}.get(name, (3,))
    want = getattr(torch, name)(*arguments, dtype=torch.float64).numpy()
    out = ad.full(want.shape, 7, dtype=ad.float64)
    assert getattr(ad, name)(*arguments, out=out) is out
    np.testing.assert_allclose(out, want, 1e-14)


def test_random_factories_fill_out():
    out = ad.zeros(2, 5, dtype=ad.int64)
    ad.randperm(5, out=out[1])
    assert out.sort().values.tolist() == [[0] * 5, [*range(5)]]
    with pytest.raises(ValueError, match="shape"):
        ad.randn(3, out=ad.zeros(2))


def test_small_names(torch):
    def run(lib):
        x, path = lib.tensor(X), importlib.import_module(f"{lib.__name__}.distributions.normal")
        assert path.Normal is lib.distributions.Normal
        assert importlib.import_module(f"{lib.__name__}.utils.data.sampler").Sampler is lib.utils.data.Sampler
        return (
            [x.to(dtype).is_signed() for dtype in (lib.bool, lib.uint8, lib.int8, lib.cfloat)],
            (x.size()[1:].numel(), lib.Size([2, 3]).numel(), lib.zeros(x.size()).view(x.size()[::-1]).shape),
            [f(x, 1).round(decimals=6).tolist() for f in (lib.special.softmax, lib.special.log_softmax)],
        )

    assert run(ad) == run(torch)


def outcome(call, error):
    try:
        call()
    except error:
        return "raises"
    return "passes"


def test_assert_close(torch):
    def run(lib):
        x = lib.ones(2)
        values = [x, x + 1e-6, x + 1e-3, x.double(), x.double() + 1e-6, x[:1], x * np.nan, x * np.inf, x.long()]
        options = [{}, {"check_dtype": False, "equal_nan": True}, {"rtol": 0, "atol": 0.01}]
        return [
            outcome(lambda a=a, b=b, o=o: lib.testing.assert_close({"a": [a]}, {"a": [b]}, **o), AssertionError)
            for a, b, o in itertools.product(values, values, options)
            if a.dtype == b.dtype or "check_dtype" not in o
        ]

    assert run(ad) == run(torch)
    with pytest.raises(AssertionError, match=r"item 0: 1 of 2 .* at \(1,\), got 2.0 and expected 3.0"):
        ad.testing.assert_close([ad.tensor([1.0, 2])], [ad.tensor([1.0, 3])])


@pytest.mark.parametrize("name", ["jacobian", "hessian", "vjp", "jvp", "hvp", "vhp"])
@pytest.mark.parametrize("f", [lambda a, b: (a * b) ** 2, lambda a, b: a * a, lambda a, b: a * a + b])
def test_strict_raises_where_pytorch_does(name, f, torch):
    def run(lib):
        x = lib.tensor(2.0), lib.tensor(3.0)
        extra = [x] if name in ("jvp", "hvp", "vhp") else []
        return outcome(lambda: getattr(lib.autograd.functional, name)(f, x, *extra, strict=True), RuntimeError)

    assert run(ad) == run(torch)


def test_an_ensemble():
    models, x = [nn.Linear(3, 2) for _ in range(2)], ad.randn(4, 3)
    state = ad.func.stack_module_state(models)
    found = ad.vmap(lambda *state: ad.functional_call(models[0], state, x))(*state)
    ad.testing.assert_close(found, ad.stack([model(x) for model in models]))
    assert state[0]["weight"].is_leaf and state[0]["weight"].requires_grad
