import numpy as np
from scipy import special

from tests.table import Case, flags, integers, positive


def reduction(name, numpy, dim, keepdim=False, shape=(2, 3, 2), **options):
    def call(lib, x):
        return getattr(lib, name)(x, dim, keepdim)

    return Case(f"{name}-{dim}-{keepdim}", call, [shape], lambda x: numpy(x, axis=dim, keepdims=keepdim), **options)


def product(*shapes, **options):
    return Case(f"matmul-{shapes}", lambda lib, a, b: a @ b, list(shapes), np.matmul, **options)


def calls(name, *argument_lists, values=(2, 3, 4), **options):
    """One case for a function of PyTorch's with several sets of arguments; a dict at the end holds keywords."""

    def call(lib, x):
        results = []
        for given in argument_lists:
            *args, keywords = given if given and type(given[-1]) is dict else (*given, {})
            result = getattr(x, name)(*args, **keywords)
            results += result if isinstance(result, tuple) else [result]
        return results

    return Case(f"{name}-{argument_lists}", call, [values], **options)


def holes(x):
    """x of shape (3, 4), with NaN in two of its rows."""
    return x + x.new_tensor([[0, np.nan, 0, 0], [0, 0, 0, 0], [np.nan, 0, np.nan, 0]])


def with_zeros(x):
    """x of shape (3, 4), with rows that hold no zero, one and two."""
    return x * x.new_tensor([[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])


REDUCTIONS = {"sum": np.sum, "mean": np.mean, "amax": np.max, "amin": np.min, "logsumexp": special.logsumexp}
INTERPOLATIONS = ["lower", "higher", "nearest", "midpoint"]
CASES = [
    *(reduction(name, numpy, (0, -1), True) for name, numpy in REDUCTIONS.items()),
    *(reduction(name, numpy, 1, empty=True) for name, numpy in REDUCTIONS.items()),
    Case("reduce-all", lambda lib, x: (x.sum(), x.mean(), x.amax()), [(2, 3)], lambda x: (x.sum(), x.mean(), x.max())),
    Case("reduce-scalar", lambda lib, x: (x.sum(), x.mean(0), x.amax(-1)), [()], lambda x: (x, x, x)),
    reduction("argmax", np.argmax, -2),
    reduction("argmin", np.argmin, None, True),
    *(calls(name, (), (1,), (-1, True)) for name in ["max", "min", "median", "prod"]),
    *(calls(name, (0,), values=()) for name in ["max", "median", "mode", "prod", "cumsum", "cummax", "sort"]),
    *(calls(name, (), (False,), (1, False, True), ((0, -1), {"correction": 2})) for name in ["var", "std"]),
    *(calls(name, (0,), (-1,), values=(3, 5)) for name in ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"]),
    *(calls(name, (1,), empty=True) for name in ["cumsum", "cumprod", "prod", "var", "sort", "max", "logcumsumexp"]),
    *(calls(name, (), (1,), ((0, 2), True), values=flags(2, 2, 2)) for name in ["any", "all"]),
    *(calls(name, (1,), (0, True), values=integers(3, 4, 7)) for name in ["max", "min"]),
    *(calls(name, (1,), (-2,), values=integers(3, 4, 7)) for name in ["cummax", "cummin", "cumprod", "count_nonzero"]),
    *(calls("norm", (p,), (p, -1), (p, (0, 1), True), values=(2, 3)) for p in [2, 1, 3, 0.5, -1, np.inf, -np.inf]),
    calls("sort", (), (0, True), ({"dim": 1, "descending": True, "stable": True},)),
    calls("argsort", ({"stable": True},), ({"dim": 0, "descending": True, "stable": True},), values=integers(3, 5, 6)),
    calls("topk", (2,), (1, 0, False), (3, 1), (0,)),
    calls("kthvalue", (2,), (3, 1, True)),
    calls("renorm", (2, 0, 3.5), (1, -1, 5)),
    calls("diff", (), (2, 1)),
    calls("quantile", (0.3,), (0.6, 1, True), *((0.4, -1, {"interpolation": way}) for way in INTERPOLATIONS)),
    calls("unique", (True, True, True), (True, True, True, 0), values=integers(2, 6, 2), vmap=False),
    calls("unique_consecutive", (True, True), (True, True, 1), values=integers(2, 2, 7), vmap=False),
    calls("bincount", (), (None, 9), values=integers(5, 8), vmap=False),
    Case("bincount-weights", lambda lib, i, w: i.bincount(w), [integers(3, 6), (6,)], np.bincount, False, vmap=False),
    Case("mode", lambda lib, x: (x.mode().values, x.mode(0, True).values), [integers(3, 4, 7)]),
    Case("aminmax", lambda lib, x: tuple(x.aminmax(dim=1)), [(2, 3)], lambda x: (x.min(1), x.max(1)), torch=False),
    Case("moments", lambda lib, x: (*lib.var_mean(x, 0), *lib.std_mean(x, dim=1, keepdim=True)), [(3, 4)]),
    Case("quantiles", lambda lib, x: x.quantile(x.new_tensor([0.1, 0.5, 1]), 0, True), [(4, 2)]),
    Case("products-at-zeros", lambda lib, x: (with_zeros(x).prod(1), with_zeros(x).cumprod(1)), [(3, 4)]),
    Case("skipping-nan", lambda lib, x: (holes(x).nansum(), holes(x).nanmean(1), holes(x).nanmedian()), [(3, 4)]),
    Case("ranks-without-nan", lambda lib, x: (*holes(x).nanmedian(1), holes(x).nanquantile(0.3, 1)), [(3, 4)]),
    Case("dist", lambda lib, x, y: (lib.dist(x, y), x.dist(y, 1), lib.max(x, y)), [(2, 3), (3,)]),
    Case("cov", lambda lib, x: (x.cov(), x[0].cov(correction=0), x.corrcoef()), [(3, 5)]),
    Case(
        "cov-weighted",
        lambda lib, x, f, a: lib.cov(x, fweights=f + 1, aweights=a),
        [(2, 4), integers(3, 4), positive(4)],
    ),
    Case("diff-joined", lambda lib, x, y: lib.diff(x, dim=0, prepend=y, append=y), [(2, 3), (1, 3)]),
    Case(
        "trapezoid",
        lambda lib, y, x: (lib.trapezoid(y, x, dim=0), lib.trapezoid(y, dx=0.5), lib.cumulative_trapezoid(y, y * y)),
        [(4, 3), (4,)],
    ),
    Case(
        "searchsorted",
        lambda lib, rows, x: [lib.searchsorted(rows.sort().values, x, right=right) for right in (False, True)],
        [integers(5, 2, 6), integers(6, 2, 4)],
    ),
    Case(
        "bucketize-isin",
        lambda lib, x, y: (lib.bucketize(x, y.sort().values), lib.isin(x, y), lib.isin(x, y, invert=True)),
        [integers(6, 2, 4), integers(5, 3)],
    ),
    product((2, 3), (3, 2)),
    product((3,), (3,)),
    product((2, 2, 3), (3,)),
    product((3,), (2, 3, 2)),
    product((2, 1, 2, 3), (2, 3, 1)),
    product((2, 2, 3), (2, 3, 2), empty=True),
]
