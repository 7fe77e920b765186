import numpy as np
import pytest
from scipy import special

import autodiff as ad
from autodiff import kernels
from autodiff.kernels.cpu.loops import elementwise
from autodiff.kernels.formula import Formula

FUNCTIONS = {name: getattr(np, name) for name in ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "floor", "sign"]}
FUNCTIONS |= {name: getattr(np, name) for name in ["sin", "cos", "round", "asin", "acos", "atan"]}
FUNCTIONS |= {
    "erf": special.erf,
    "erfc": special.erfc,
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vector_functions_over_the_whole_range(name, dtype, guarded, rng):
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(float(info.smallest_subnormal)), np.log(float(info.max)), 4000))
    edges = [0, 1, 1e-6, 95, 500, np.inf, np.nan, info.max, info.tiny, np.log(float(info.max)) - 1e-3]
    x = np.concatenate([sizes, rng.uniform(0, 4, 4000), rng.uniform(0, 110, 2000), rng.uniform(700, 750, 99), edges])
    x = guarded(np.concatenate([x, -x]).astype(dtype))
    got = elementwise.evaluate(x, formula=Formula(lambda x: x.apply(name, FUNCTIONS[name], (x,)), 1))
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](x.astype(np.float64)).astype(dtype)
    # SciPy's float64 erfc rounds x * x, and flushes subnormal results.
    loose = name == "erfc" and dtype == np.float64
    rtol, atol = (1e-13, info.tiny) if loose else (6 * info.eps, 2 * info.smallest_subnormal)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)


SPECIAL = {
    "lgamma": lambda x: special.gammaln(np.where(x == -np.inf, np.inf, x)),
    # From a negative x, SciPy's own lose digits near the poles, or sum term by term.
    "digamma": lambda x: np.where(
        (x < 0) & (x != x.round()), special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - x.round())), special.digamma(x)
    ),
    "trigamma": lambda x: np.where(
        x < 0, (np.pi / np.sin(np.pi * (x - x.round()))) ** 2 - special.zeta(2, 1 + abs(x)), special.zeta(2, abs(x))
    ),
    "erfcx": special.erfcx,
    "log_ndtr": special.log_ndtr,
}


@pytest.mark.parametrize("name", SPECIAL)
def test_vector_special_functions(name, dtype, guarded, rng):
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(float(info.tiny)), np.log(float(info.max)), 2000))
    zeros = np.array([[1], [2], [1.4616321449683623]]) + rng.uniform(-1e-3, 1e-3, 100)
    x = np.concatenate([sizes, rng.uniform(0, 12, 4000), rng.uniform(0, 40, 500), *zeros, np.arange(25) / 2, [np.nan]])
    x = guarded(np.concatenate([x, -x, [np.inf] + [-np.inf] * (name != "trigamma")]).astype(dtype))
    got = elementwise.evaluate(x, formula=Formula(lambda x: x.apply(name, SPECIAL[name], (x,)), 1))
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        want = SPECIAL[name](wide).astype(dtype)
        # Below 0 the gamma family has zeros. SciPy's own float64 loses digits at those above 0, and rounds x * x.
        is_gamma, is_double = "gamma" in name, dtype == np.float64
        floor = np.where(x < 0, 4, 0.5 * is_double) if is_gamma else info.tiny / info.eps
        slack = 1 + np.minimum(wide**2, 1600) * (is_double and not is_gamma)
        close = abs(got - want) <= 8 * info.eps * slack * (abs(want) + floor)
    wrong = ~(close | (got == want) | (np.isnan(got) & np.isnan(want)))
    assert not wrong.any(), (x[wrong], got[wrong], want[wrong])


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sinusoids_near_their_zeros(name, dtype):
    x = (np.arange(0, 700_000, 37) * (np.pi / 2)).astype(dtype)
    got = elementwise.evaluate(x, formula=Formula(lambda x: x.apply(name, FUNCTIONS[name], (x,)), 1))
    np.testing.assert_allclose(got, FUNCTIONS[name](x.astype(np.float64)), rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["atan2", "hypot"])
def test_polar_coordinates(name, dtype, rng):
    info, function = np.finfo(dtype), getattr(np, name)
    edges = np.array([0, info.smallest_subnormal, info.tiny, 1, info.max / 2, np.inf, np.nan])
    values = np.concatenate([edges, -edges, rng.normal(0, 10, 100)]).astype(dtype)
    got = elementwise.evaluate(values[:, None], values, formula=Formula(lambda *xs: xs[0].apply(name, function, xs), 2))
    with np.errstate(over="ignore"):  # under Wine, NumPy's hypot flags one for these edges
        want = function(values[:, None].astype(np.float64), values).astype(dtype)
    np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))


def test_powers(rng):
    edges = np.array([0, 1e-42, 0.5, 1, 2, 3, 2.5, 2**23 + 1, 1e30, np.inf, np.nan])
    values = np.concatenate([edges, -edges, rng.normal(0, 10, 100)]).astype(np.float32)
    x, y = values[:, None], values
    got = elementwise.evaluate(x, y, formula=Formula(lambda x, y: x**y, 2))
    with np.errstate(all="ignore"):
        want = (x.astype(np.float64) ** y).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=1.2e-7, atol=2e-45)
    np.testing.assert_array_equal(np.signbit(got[want == want]), np.signbit(want[want == want]))


@pytest.mark.parametrize("shape", [(3000, 3), (1409, 6), (1000, 7)])
def test_short_rows(draw, close, shape):
    x, y, z = draw(*shape, order=(0, 1)), draw(shape[1]), draw()
    close(elementwise.evaluate(x, y, z, formula=Formula(lambda x, y, z: x * y - z, 3)), x * y.astype(np.float64) - z)


def test_broadcasting_and_layouts(draw, close, rng):
    formula = Formula(lambda x, y: x * (1 - y * y), 2)
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 17, 35], rng.integers(0, 5))
        x, y = (draw(*np.where(rng.random(len(shape)) < 0.25, 1, shape)[rng.integers(2) :].tolist()) for _ in "xy")
        close(elementwise.evaluate(x, y, formula=formula), np.asarray(x * (1 - y.astype(np.float64) ** 2)))


def test_truth_values_in_and_out(draw):
    x, y = draw(5, 67, order=(0, 1)), draw(67)
    mask = elementwise.evaluate(x, y, formula=Formula(lambda x, y: (x > y) & ~(x > 1), 2))
    np.testing.assert_array_equal(mask, (x > y) & (x <= 1), strict=True)
    choose = Formula(lambda mask, x: x.apply("where", np.where, (mask, x, 0)), 2)
    for condition in (mask, mask[:, :1]):
        np.testing.assert_array_equal(elementwise.evaluate(condition, x, formula=choose), np.where(condition, x, 0))


def test_update_writes_each_row_in_place(draw, close):
    rows = [[draw(*shape) for _ in range(3)] for shape in [(3, 50), (1,), (4, 5, 6), (0,)]]
    wanted = [(w - 0.1 * (0.9 * v + g), 0.9 * v + g) for w, v, g in rows]
    kernels.update(Formula(lambda w, v, g, rate, keep: (w - rate * (keep * v + g), keep * v + g), 5), rows, (0.1, 0.9))
    for row, want in zip(rows, wanted, strict=True):
        close(row[0], want[0])
        close(row[1], want[1])


def test_copies_between_any_layouts(draw, rng):
    for _ in range(200):
        shape = rng.choice([1, 2, 3, 16, 37, 70], rng.integers(1, 4)).tolist()
        source = draw(*np.where(rng.random(len(shape)) < 0.15, 1, shape).tolist())[:: rng.choice([1, -1])]
        whole = draw(*shape[:-1], 2 * shape[-1])
        want, part = whole.copy(), [np.s_[..., ::2], np.s_[..., : shape[-1]]][rng.integers(2)]
        want[part] = source
        kernels.copy_into(whole[part], source)
        np.testing.assert_array_equal(whole, want)


def test_copies_of_many_short_axes(draw, rng):
    for _ in range(30):
        shape = [rng.integers(1, 4), rng.integers(70, 700), *rng.integers(2, 5, rng.integers(3, 5))]
        source, whole = draw(*shape)[..., :: rng.choice([1, -1])], draw(*shape[:-1], shape[-1] + 1)
        want, part = whole.copy(), np.s_[..., 1:]
        want[part] = source
        kernels.copy_into(whole[part], source)
        np.testing.assert_array_equal(whole, want)
        np.testing.assert_array_equal(kernels.copy(source, order=range(source.ndim)), source)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)])
def test_specialised_formulas_give_what_numpy_does(dtype):
    formula = Formula(lambda x, y: ad.where(x <= -1e-5, ad.minimum(x, y), ad.maximum(y, x) * 0.1) + 3, 2)
    values = np.array([np.nan, -np.inf, -2, -1e-6, 0, 1.5, np.inf], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    on_scalars = np.array(list(map(formula.specialised(dtype, scalars=True), x, y)))
    for found in on_scalars, formula.specialised(dtype, scalars=False)(x, y):
        np.testing.assert_array_equal(found, formula.numpy(x, y), strict=True)


def test_update_refuses_arrays_of_different_shapes(draw):
    formula = Formula(lambda w, v, g: (w - g, v + g), 3)
    for row in ([draw(50), draw(40), draw(50)], [draw(50), draw(1), draw(50)], [draw(50), draw(50), draw(40)]):
        with pytest.raises(ValueError, match="shape"):
            kernels.update(formula, [row], ())


def test_windows_with_more_axes_than_a_loop_has(draw, close):
    x, y = draw(2, 3, 2, 3, 2, 19, order=range(6)), draw(3, 1, 3, 1, 19, order=range(5))
    windows = x.transpose(0, 3, 2, 1, 4, 5)
    got = elementwise.evaluate(x, windows, y, formula=Formula(lambda x, y, z: x * y - z, 3))
    close(got, x * windows.astype(np.float64) - y)
