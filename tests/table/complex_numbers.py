from autodiff.ops.pointwise.complex_numbers import complex_view, pairs_view
from tests.table import Case, positive


def parts(lib, results):
    return [lib.view_as_real(lib.resolve_conj(y)) if y.is_complex() else y for y in results]


def on_complex(name, call, *shapes):
    """A case whose complex inputs and outputs are pairs of reals, so that every check covers both parts."""

    def on_pairs(lib, *pairs):
        return parts(lib, call(lib, *(lib.view_as_complex(pair) for pair in pairs)))

    return Case(f"complex-{name}", on_pairs, [(*shape, 2) for shape in shapes])


def functions(*names):
    return on_complex("-".join(names), lambda lib, z: [getattr(lib, name)(z) for name in names], (3,))


CASES = [
    Case(
        "complex-views",
        lambda lib, x: pairs_view(complex_view(x) * 2j),
        [(3, 2)],
        lambda x: x[:, ::-1] * [-2, 2],
        torch=False,
    ),
    functions("real", "imag", "conj", "abs", "sgn", "angle"),
    functions("exp", "log", "sqrt", "rsqrt", "square", "reciprocal", "neg", "expm1", "log1p"),
    functions("sin", "cos", "tan", "tanh", "sigmoid", "sinc"),
    functions("asin", "acos", "atan", "asinh", "acosh", "atanh"),
    functions("sum", "mean", "prod", "var", "std", "norm"),
    on_complex("scans", lambda lib, z: (z.cumsum(0), z.cumprod(1), z.norm(1, 0), z.cov()), (2, 3)),
    on_complex("arithmetic", lambda lib, z, w: (z * w, z / w - w.real, z.conj() + 2j, z**w, z**2), (2, 2), (2,)),
    on_complex("matmul", lambda lib, a, b: [a @ b.conj()], (2, 2, 3), (3, 2)),
    Case("complex-polar", lambda lib, r, t: parts(lib, [lib.complex(r, t), lib.polar(r, t)]), [positive(2, 3), (3,)]),
]
