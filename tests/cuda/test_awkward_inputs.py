"""Values and layouts that a GPU's usual formulas get wrong."""

import itertools
import math

import numpy as np
import pytest
from scipy import special

import autodiff as ad
import optim
from nn import functional as F


def cuda(values, **options):
    return ad.tensor(values, device="cuda", **options)


def all_pairs(numerators, divisors, dtype):
    return np.array([*itertools.product(numerators, divisors)], dtype).T


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
def test_division_of_floats_is_numpys(name, dtype):
    sizes = [0.0, 0.1, 0.3, 1.0, 2.5, 6.0, 6e4, math.inf, math.nan]
    x, y = all_pairs(*[[*sizes, *np.negative(sizes)]] * 2, dtype)
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x, y)
    got = getattr(ad, name)(cuda(x), cuda(y)).cpu().numpy()
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_division_of_integers_is_exact(dtype):
    limits = np.iinfo(dtype)
    divisors = [1, 7, limits.max - 2, *([-7, limits.min] if limits.min else [])]
    x, y = all_pairs([0, 14, limits.max, limits.max - 5, limits.min, limits.min + 1], divisors, dtype)
    for name in ("floor_divide", "remainder", "fmod"):
        np.testing.assert_array_equal(getattr(ad, name)(cuda(x), cuda(y)).cpu(), getattr(np, name)(x, y), strict=True)
    towards_zero = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in np.stack([x, y], 1).tolist()]
    assert ad.div(cuda(x), cuda(y), rounding_mode="trunc").tolist() == towards_zero


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_ignored_label_passes_on_no_gradient(bad, rng):
    scores, labels = rng.standard_normal((3, 4)), [1, -100, 2]
    x = cuda(scores, requires_grad=True)
    F.cross_entropy(x, cuda(labels), reduction="none").backward(cuda(np.array([1, bad, 1])))
    want = special.softmax(scores, 1) - np.eye(4)[[1, 0, 2]]
    np.testing.assert_allclose(x.grad.cpu(), want * [[1], [0], [1]])


NORMS = {
    "batch": lambda x: F.batch_norm(x.T, None, None, training=True).T,
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x[:, None], 1)[:, 0],
    "instance": lambda x: F.instance_norm(x[None])[0],
}


def standardized(rows):
    rows = rows.astype(np.float64)
    return (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("name", NORMS)
def test_normalisation_with_an_outlier_first(name, rng):
    rows = rng.standard_normal((2, 50_000)).astype(np.float32)
    rows[:, 0] = 12345.678, -1e6
    np.testing.assert_allclose(NORMS[name](cuda(rows)).cpu(), standardized(rows), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", NORMS)
def test_normalisation_of_a_reversed_view(name, rng):
    rows = rng.standard_normal((3, 5))
    np.testing.assert_allclose(NORMS[name](cuda(rows)[::-1, ::-1]).cpu(), standardized(rows[::-1, ::-1]))


@pytest.mark.parametrize(("reduce", "ufunc"), [("amax", np.maximum), ("amin", np.minimum), ("sum", np.add)])
def test_scatter_reduce_of_the_largest_integers(reduce, ufunc):
    base, values = np.array([1, 2**63 + 1], np.uint64), np.array([2**63, 5, 3, 2**63 - 9], np.uint64)
    index = np.array([0, 0, 1, 1])
    got = cuda(base).scatter_reduce(0, cuda(index), cuda(values), reduce)
    ufunc.at(base, index, values)
    assert got.tolist() == base.tolist()


@pytest.mark.parametrize("order", [1, 2, 40])
def test_polygamma_and_its_gradient(order):
    points = np.array([4.5, 9, 30], np.float32)
    y = ad.polygamma(order - 1, x := cuda(points, requires_grad=True))
    y.sum().backward()
    for got, n in ((y.detach(), order - 1), (x.grad, order)):
        assert got.dtype == ad.float32
        np.testing.assert_allclose(got.cpu(), special.polygamma(n, np.float64(points)), rtol=1e-5)


def test_empty_tensors():
    x, index = ad.ones(0, 3, device="cuda", requires_grad=True), ad.zeros(0, dtype=ad.int64, device="cuda")
    x[index, index].sum().backward()
    assert x.grad.is_cuda and x.grad.shape == (0, 3)
    for function in (ad.linalg.inv, ad.linalg.cholesky, ad.linalg.lu_factor):
        with pytest.raises(NotImplementedError, match=r"\.cpu\(\)"):
            function(ad.ones(0, 2, 2, device="cuda"))


@pytest.mark.parametrize("sources", [(0,), (1, 0)], ids=["its own", "another"])
def test_a_gradient_may_be_a_view_of_a_parameter(sources, rng):
    want = rng.standard_normal((len(sources), 40, 40))
    parameters = [cuda(x, requires_grad=True) for x in want]
    for at, source in enumerate(sources):
        parameters[at].grad = parameters[source].detach().T
        want[at] -= 0.5 * want[source].T
    optim.SGD(parameters, 0.5).step()
    np.testing.assert_allclose(ad.stack(parameters).detach().cpu(), want)


def attention_and_gradients(arrays, **options):
    ad.manual_seed(0)
    inputs = [cuda(x, requires_grad=True) for x in arrays]
    y = F.scaled_dot_product_attention(*inputs, **options)
    y.sin().sum().backward()
    return [x.cpu().numpy() for x in (y.detach(), *(x.grad for x in inputs))]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("dropout_p", [0, 0.3])
@pytest.mark.parametrize("kind", ["bool", "float", "causal"])
def test_attention_keeps_hidden_what_a_mask_hides(kind, dropout_p, bad, rng):
    q, k, v = (rng.standard_normal((2, 2, length, 4)) for length in (3, 5, 5))
    shown = np.arange(5) < 3
    masks = {"bool": shown, "float": np.where(shown, 0, -np.inf)}
    options = {"is_causal": True} if kind == "causal" else {"attn_mask": cuda(masks[kind][None])}
    options["dropout_p"] = dropout_p
    want = attention_and_gradients((q, k, v), **options)
    k[..., 3:, :] = v[..., 3:, :] = bad
    for got, expected in zip(attention_and_gradients((q, k, v), **options), want, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12, equal_nan=False)


def test_attention_shows_an_infinite_value_only_to_the_queries_that_see_it(rng):
    q, k, v = rng.standard_normal((3, 1, 4, 2))
    want = attention_and_gradients((q, k, v), is_causal=True)[0].copy()
    v[0, 2, 0], v[0, 3, 0] = math.inf, math.nan
    want[0, 2:, 0] = math.inf, math.nan
    np.testing.assert_allclose(attention_and_gradients((q, k, v), is_causal=True)[0], want)
