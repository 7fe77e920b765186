"""The rules of users' primitives, written as for arrays: they work under every transform, or raise where in doubt."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import autodiff as ad

X = np.array([0.3, -0.8, 1.4])


def written_into_an_array(g, x):
    slopes = np.zeros(x.shape)
    for i in range(x.size):
        slopes[i] = g[i] * np.cos(x[i])
    return slopes


def added_to_an_array(g, x):
    total = np.zeros(len(x))
    total += g * np.cos(x)
    return total


def needing_real_arrays(g, x):
    assert type(x) is np.ndarray
    return g * np.cos(x)


def with_array_methods(g, x):
    slopes = x.copy().astype(float)
    return np.diag(np.cos(slopes)).transpose().dot(g) * x.size / x.size(0)


RULES = [
    (scipy.special.ndtr, lambda g, x: g * scipy.stats.norm.pdf(x)),
    (scipy.special.dawsn, lambda g, x: g * (1 - 2 * x * scipy.special.dawsn(x))),
    (np.sin, lambda g, x: g * np.cos(np.unwrap(x, period=100))),
    (np.sin, lambda g, x: np.array([a * np.cos(b) for a, b in zip(g, x, strict=True)])),
    (np.sin, written_into_an_array),
    (np.sin, added_to_an_array),
    (np.sin, needing_real_arrays),
    (np.sin, with_array_methods),
]


@pytest.mark.parametrize(("function", "rule"), RULES)
def test_a_rule_in_numpy_serves_every_first_derivative(function, rule):
    op = ad.primitive(x=rule)(lambda x: function(x))
    slopes = (function(X + 1e-6) - function(X - 1e-6)) / 2e-6
    gradient = ad.grad(lambda x: op(x).sum())
    for found in (
        gradient(X),
        ad.jvp(op, (X,), (np.ones(3),))[1],
        np.diag(ad.jacobian(op)(X)),
        np.diag(ad.jacfwd(op)(X)),
        ad.vmap(gradient)(np.stack([2 * X, X]))[1],
    ):
        np.testing.assert_allclose(found, slopes, rtol=1e-7)


def test_higher_orders_need_tensor_ops_or_a_composite():
    def sine(rule, **options):
        return ad.primitive(x=rule, **options)(lambda x: np.sin(x))

    assert ad.gradcheck(sine(with_array_methods), [X], order=2)
    assert ad.gradcheck(sine(needing_real_arrays, composite=ad.sin), [X], order=2, forward=True)
    with pytest.raises(RuntimeError, match="no higher orders"):
        ad.hessian(sine(needing_real_arrays))(X)


def test_forward_mode_of_an_opaque_complex_rule():
    op = ad.primitive(z=lambda g, z: np.asarray(g) * 2 * np.asarray(z) + np.conj(g))(lambda z: z * z + z.conj())
    z, t = X + 1j * X[::-1], 1 - 2j * X
    np.testing.assert_allclose(ad.jvp(op, (z,), (t,))[1], 2 * z * t + t.conj())


@pytest.mark.parametrize("kind", ["x", "joint", "first_order"])
def test_the_gradient_of_an_unused_output_is_zeros(kind):
    def slope(g, x):
        return g[0] * np.cos(x) - g[1] * np.sin(x)

    op = ad.primitive(**{kind: slope})(lambda x: (np.sin(x), np.cos(x)))
    np.testing.assert_allclose(ad.grad(lambda x: op(x)[1].sum())(X), -np.sin(X))
    np.testing.assert_allclose(ad.jacobian(lambda x: op(x)[0])(X), np.diag(np.cos(X)))
    compiled = ad.compile(ad.grad(lambda x: op(x)[1].sum()), fullgraph=True)
    np.testing.assert_allclose([compiled(X), compiled(2 * X)], -np.sin([X, 2 * X]))


@pytest.mark.parametrize(
    "call",
    [
        "x.std()",
        "x.var(axis=0)",
        "(2 * x - x.mean())[1:].std()",
        "np.exp(x).T.std()",
        "(np.ones(3) * g).var()",
        "x.max(0)[0]",
        "x.min(axis=0)",
        "x.repeat(2)",
        "x.sort()",
        "x.nonzero()[0]",
    ],
)
@pytest.mark.parametrize("transform", [ad.grad, ad.hessian])
def test_a_method_with_two_meanings_raises(call, transform):
    op = ad.primitive(x=eval(f"lambda g, x: g * {call}"))(lambda x: x)
    with pytest.raises(TypeError, match=r"ambiguous.*NumPy's meaning.*PyTorch's"):
        transform(lambda x: op(x).sum())(X)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("np.std(x)", X.std()),
        ("x.std(ddof=0)", X.std()),
        ("x.std(correction=1)", X.std(ddof=1)),
        ("x.std(dim=0)", X.std(ddof=1)),
        ("ad.std(x)", X.std(ddof=1)),
        ("x.max()", X.max()),
        ("x.max(dim=0).values", X.max()),
        ("x[None].transpose(0, 1)[2, 0]", X[2]),
        ("x.repeat(2, axis=0)[1]", X[0]),
        ("((x > 0) * 0.1)[0]", 0.1),
    ],
)
def test_a_call_with_one_meaning_works(call, expected):
    op = ad.primitive(x=eval(f"lambda g, x: g * {call}"))(lambda x: x)
    x = ad.tensor(X, requires_grad=True)
    (gradient,) = ad.autograd.grad(op(x).sum(), x, create_graph=True)
    assert type(gradient) is ad.Tensor
    np.testing.assert_allclose([gradient.tolist(), ad.grad(lambda x: op(x).sum())(X)], expected, rtol=1e-14)


def test_a_faulty_rule_shows_its_error_on_tensors_and_on_arrays():
    op = ad.primitive(x=lambda g, x: g.tobytes().wrong)(lambda x: x)
    with pytest.raises(AttributeError, match=r"(?s)tobytes.*Given arrays.*wrong"):
        ad.grad(op)(1.0)


def _skips_zeros(g, x):
    found = np.zeros_like(x)
    found[g != 0] = (g * np.cos(x))[g != 0]
    return found


@pytest.mark.parametrize(
    "rule",
    [
        _skips_zeros,
        lambda g, x: g * np.cos(x) if np.any(g) else np.zeros(x.shape),
        lambda g, x: np.where(g == 0, 0, g * np.cos(x)),
        lambda g, x: g * np.cos(x) if np.all(x < 9) else np.nan,
    ],
)
def test_a_rule_may_branch_on_its_gradient_or_its_input(rule):
    sine, x = ad.primitive(x=rule)(lambda x: np.sin(x)), np.array([0.3, -1.0, 2.0])
    for jacobian in (ad.jacrev, ad.jacfwd):
        np.testing.assert_allclose(jacobian(sine)(x), np.diag(np.cos(x)))
    np.testing.assert_allclose(ad.vmap(ad.grad(lambda x: sine(x).sum()))(x[:, None]), np.cos(x)[:, None])
