"""`ad.scipy.stats` beside SciPy: in the middle, in the tails, at the ends of the support and beyond them."""

import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import stats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# Sets of shape parameters for each family. The first serves for gradients.
CONTINUOUS = {
    **{name: [()] for name in ["norm", "cauchy", "gumbel_l", "gumbel_r", "laplace", "logistic", "expon", "uniform"]},
    **{name: [()] for name in ["halfcauchy", "halfnorm", "rayleigh"]},
    **{name: [(4.5,), (2,), (1,), (0.5,)] for name in ["chi2", "gamma", "invgamma", "pareto", "weibull_min"]},
    "beta": [(2.5, 1.5), (1, 1), (0.5, 30)],
    "f": [(3, 9), (2, 3), (1, 1)],
    "genpareto": [(0,), (0.3,), (-0.5,), (-1,), (2,)],
    "lognorm": [(0.7,)],
    "t": [(4.5,), (1.5,), (300,), (np.inf,)],
    "truncnorm": [(-1, 2), (0, np.inf), (-np.inf, 0.5), (9, 12)],
    "vonmises": [(2,)],
}
DISCRETE = {
    "bernoulli": [(0.3,), (0,), (1,)],
    "betabinom": [(7, 2, 0.5)],
    "binom": [(7, 0.3), (7, 0), (7, 1), (0, 0.5)],
    "geom": [(0.3,)],
    "nbinom": [(2.5, 0.3), (2, 1)],
    "poisson": [(2.5,), (0,)],
}
Z = np.array([-np.inf, -30, -2, -1, 0, 2.0**-30, 0.25, 0.75, 1, 1.5, 2, 7, 10, 30, np.inf, np.nan])
SHARES = np.array([-1, 0, 1e-6, 0.1, 0.5, 0.8, 1, 2, np.nan])


def compare(name, method, *args, rtol=1e-9, atol=0.0):
    got, want = (getattr(getattr(lib, name), method)(*args) for lib in (stats, scipy.stats))
    assert np.shape(got) == np.shape(want), (method, args)
    assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=f"{method}{args}")


@pytest.mark.parametrize("name", [name for name in CONTINUOUS if name != "vonmises"])
def test_continuous_values(name):
    for shapes in CONTINUOUS[name]:
        parameters = *shapes, 0.5, 2
        for method in ("cdf", "sf", "logcdf", "logsf"):
            # Where one tail is tiny, several of SciPy's take the other, or its logarithm, with few digits.
            compare(name, method, 0.5 + 2 * (np.delete(Z, 5) if name == "truncnorm" else Z), *parameters, atol=1e-15)
        for method in ("pdf", "logpdf"):
            compare(name, method, 0.5 + 2 * Z[1:-2], *parameters, atol=1e-15)
        for method in ("ppf", "isf"):
            compare(name, method, SHARES, *parameters, rtol=1e-8)
        for method in ("mean", "var", "std", "entropy", "median"):
            # SciPy integrates some entropies numerically, and finds none for a normal that is cut unusually.
            if not (name == "truncnorm" and method == "entropy" and shapes != (-1, 2)):
                compare(name, method, *parameters, rtol=1e-7)
        compare(name, "interval", 0.9, *parameters)
    compare(name, "logpdf", 1.5, *shapes, 0, [1, 0, -1, np.nan])
    if shapes and name not in ("genpareto", "truncnorm"):
        compare(name, "cdf", 1.5, -1, *shapes[1:])


def test_a_narrow_slice_of_a_truncated_normal():
    """SciPy 1.17 loses half its digits here."""
    assert_allclose(stats.truncnorm.cdf(Z[5], 0, np.inf), Z[5] * np.sqrt(2 / np.pi), rtol=1e-13)


def test_von_mises_values():
    compare("vonmises", "logpdf", Z[1:-2], [[2], [900]], 0.5)
    compare("vonmises", "entropy", 2)
    compare("vonmises", "cdf", 1.0, 2)


@pytest.mark.parametrize("name", [name for name in CONTINUOUS if name not in ("vonmises", "uniform", "truncnorm")])
def test_far_tails_invert(name):
    frozen, shares = getattr(stats, name)(*CONTINUOUS[name][0]), np.array([1e-5, 1e-20, 1e-80])
    if name != "pareto":  # whose lower end is 1
        assert_allclose(frozen.logcdf(frozen.ppf(shares)), np.log(shares), rtol=1e-9)
    if name != "beta":
        assert_allclose(frozen.logsf(frozen.isf(shares)), np.log(shares), rtol=1e-9)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_values(name):
    for shapes in DISCRETE[name]:
        for method in ("pmf", "logpmf", "cdf", "sf", "logcdf", "logsf"):
            compare(name, method, 2 + np.delete(Z, -2), *shapes, 2, atol=1e-15)
        for method in ("mean", "var", "std", "entropy", "median"):
            compare(name, method, *shapes, 2, atol=1e-15)
    compare(name, "pmf", 1, -1, *shapes[1:])


@pytest.mark.parametrize(
    "name",
    [name if name == "poisson" else pytest.param(name, marks=pytest.mark.large) for name in CONTINUOUS | DISCRETE],
)
def test_gradients_to_second_order(name):
    """Two of the points lie outside most supports, where no NaN may reach the parameters."""
    family, shapes = getattr(stats, name), [*map(float, (CONTINUOUS | DISCRETE)[name][0])]
    fixed = shapes[: name in ("binom", "betabinom")]

    def continuous(x, q, *parameters):
        if name == "vonmises":
            return family.logpdf(x, *parameters), family.entropy(*parameters)
        tails = [getattr(family, method)(x, *parameters) for method in ("pdf", "cdf", "sf")]
        inside = [getattr(family, method)(family.ppf(q, *parameters), *parameters) for method in ("logcdf", "logsf")]
        ends = family.cdf(np.array([-np.inf, np.inf]), *parameters)
        return *tails, *inside, ends, family.isf(q, *parameters), family.entropy(*parameters)

    def discrete(*parameters):
        methods = ["pmf"] + ["cdf", "sf"] * (name != "betabinom")
        values = [getattr(family, method)(np.array([-1, 0, 1, 3, 9]), *fixed, *parameters) for method in methods]
        return *values, family.var(*fixed, *parameters)

    if name in DISCRETE:
        assert ad.gradcheck(discrete, shapes[len(fixed) :], order=2)
    else:
        assert ad.gradcheck(continuous, [np.array([-3, 0.9, 1.7, 4]), np.array([0.2, 0.7]), *shapes, 0.3, 1.2], order=2)


RNG = np.random.default_rng(0)
ROOT, X = RNG.normal(size=(3, 3)), RNG.normal(size=(4, 3))
COV, LOW_RANK, P = ROOT @ ROOT.T + np.eye(3), ROOT[:, :2] @ ROOT[:, :2].T, np.array([0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    ("name", "method", "args"),
    [
        ("multivariate_normal", "logpdf", (X, X[0], COV)),
        ("multivariate_normal", "pdf", (X[:1], P, P)),
        ("multivariate_normal", "logpdf", (X[0], 1.0, 2.0)),
        ("multivariate_normal", "logpdf", (0.5,)),
        ("multivariate_normal", "logpdf", (X.reshape(2, 2, 3), P, 2)),
        ("multivariate_normal", "logpdf", (np.stack([ROOT[:, 0], ROOT[:, 2]]), None, LOW_RANK, True)),
        ("multivariate_normal", "logpdf", (X, P, COV, True)),
        ("multivariate_normal", "entropy", (P, COV)),
        ("multivariate_t", "logpdf", (X, P, COV, 3.5)),
        ("dirichlet", "logpdf", (np.stack([P, P[::-1]], 1), 9 * P)),
        ("dirichlet", "pdf", (P[:2], [1, 2, 3])),
        *[("dirichlet", method, (9 * P,)) for method in ("mean", "var", "entropy")],
        ("multinomial", "logpmf", ([[1, 2, 3], [1, 1, 1], [-1, 4, 3]], 6, P)),
        ("multinomial", "pmf", ([0, 2, 3], [5, 4], [0, 0.5, 0.5])),
        ("multinomial", "entropy", (5, P)),
        *[(name, "logpdf", (np.stack([COV, 2 * COV], -1), 4.5, np.diag(P))) for name in ("wishart", "invwishart")],
        *[(name, "pdf", (P, 2, 1.5)) for name in ("wishart", "invwishart")],
    ],
)
def test_multivariate_values(name, method, args):
    compare(name, method, *args)


@pytest.mark.large
def test_multivariate_gradients():
    def densities(x, root, alpha, df):
        cov, shares = root @ root.T, alpha / alpha.sum()
        return (
            stats.multivariate_normal.logpdf(x, alpha, cov),
            stats.multivariate_normal.logpdf(root[:, :2] @ x[:2], None, root[:, :2] @ root[:, :2].T, True),
            stats.multivariate_t.logpdf(x, alpha, cov, df),
            stats.dirichlet.logpdf(shares, df * alpha),
            stats.multinomial.logpmf([0, 1, 2], 3, shares),
            stats.wishart.logpdf(cov, df, alpha) + stats.invwishart.logpdf(COV, df, cov),
            stats.entropy(alpha) + stats.entropy(alpha, x**2, base=2),
        )

    assert ad.gradcheck(densities, [X[0], ROOT + 2 * np.eye(3), 5 * P, 4.5], order=2)


def test_frozen_forms_and_scipys_own_methods():
    assert_allclose(ad.grad(lambda a: stats.gamma(a, scale=2).mean() + stats.norm(a).logpdf(1.0))(3.0), 0)
    assert_allclose(ad.grad(lambda m: stats.multivariate_normal(m, seed=1).logpdf([0, 0]))(np.ones(2)), [-1, -1])
    ours, theirs = pickle.loads(pickle.dumps(stats.gamma(2, 1))), scipy.stats.gamma(2, 1)
    assert_allclose(ours.rvs(3, 0), theirs.rvs(3, 0))
    assert ours.moment(3) == theirs.moment(3) and ours.support() == theirs.support()
    assert_allclose(stats.multivariate_t.logpdf(X, P, 2, np.inf), scipy.stats.multivariate_normal.logpdf(X, P, 2))
    assert_allclose(stats.multivariate_normal(P, 2).cov, 2 * np.eye(3))
    assert stats.norm.fit([1, 3]) == (2, 1) and stats.skew is scipy.stats.skew
    assert_allclose(stats.entropy(abs(X), P, 2, 1), scipy.stats.entropy(abs(X), P, 2, 1))
    with pytest.raises(Exception, match="gradient"):
        ad.grad(lambda kappa: stats.vonmises.cdf(1.0, kappa))(2.0)


@pytest.mark.large
def test_dtypes_and_replay():
    def energy(x, scale):
        return (stats.norm.logpdf(x, 0, scale) + stats.gamma(2, scale=scale).logpdf(x)).sum()

    compiled = ad.compile(ad.grad(energy, 1), fullgraph=True)
    for scale in (1.0, 2.0, 3.0):
        got = compiled(ad.tensor([1.0, 2.0]), ad.tensor(scale))
        assert got.dtype == ad.float32
        assert_allclose(got, 5 / scale**3 + 3 / scale**2 - 6 / scale, rtol=1e-5, atol=1e-6)
    assert type(stats.norm.cdf(0)) is np.float64 and stats.rayleigh.mean(ad.tensor(1.0)).dtype == ad.float32


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: stats.gamma.pdf(1), TypeError, "needs its shape parameters a"),
        (lambda: stats.norm.pdf(1, 0, loc=1), TypeError, "takes the parameters loc, scale"),
        (lambda: stats.poisson.pmf(1, 2, scale=2), TypeError, "takes the parameters mu, loc"),
        (lambda: stats.norm.interval(2), ValueError, "confidence"),
        (lambda: stats.multivariate_normal.logpdf(X, P, np.eye(2)), ValueError, "expected a matrix"),
        (lambda: stats.multivariate_normal.logpdf(X, P, -COV), np.linalg.LinAlgError, "positive definite"),
        (lambda: stats.dirichlet.pdf(2 * P, P), ValueError, "sum to 1"),
        (lambda: stats.wishart.pdf(COV, 2, COV), ValueError, "df must exceed 2"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "method", "shapes"),
    [
        ("gamma", "pdf", [6.0]),
        ("beta", "pdf", [2.0, 3.0]),
        ("rayleigh", "pdf", []),
        ("weibull_min", "pdf", [2.5]),
        ("norm", "pdf", []),
        *(("gumbel_r", method, []) for method in ("pdf", "cdf", "sf", "logsf")),
    ],
)
def test_a_point_of_no_density_spoils_no_gradient(name, method, shapes):
    def total(lib, p):
        return getattr(getattr(lib, name), method)(np.array([-2000, 0, 0.4, 2]), *p[:-1], scale=p[-1]).sum()

    p = np.array([*shapes, 1.5])
    with np.errstate(all="ignore"):
        expected = [(total(scipy.stats, p + h) - total(scipy.stats, p - h)) / 2e-6 for h in 1e-6 * np.eye(len(p))]
    np.testing.assert_allclose(ad.grad(lambda p: total(ad.scipy.stats, p))(p), expected, rtol=1e-5, atol=1e-9)
