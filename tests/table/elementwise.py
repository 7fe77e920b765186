from operator import attrgetter

import numpy as np
from scipy import special

from tests.table import Case, flags, integers, positive, unary, uniform


def operator(name, apply, inputs=((2, 3), (3,))):
    return Case(name, lambda lib, *xs: apply(*xs), list(inputs), apply)


def named(*names, inputs=((2, 3), (3,))):
    """Cases of functions, such as "special.i1", that PyTorch has under the same name."""
    return [Case(name, lambda lib, *xs, name=name: attrgetter(name)(lib)(*xs), list(inputs)) for name in names]


def signed(*shape):
    return lambda rng: rng.integers(1, 9, shape) * rng.choice([-1, 1], shape)


GAPS = [0, np.nan, -np.inf]
PREDICATES = ["isnan", "isinf", "isfinite", "isposinf", "isneginf", "isreal", "signbit", "logical_not"]
CASES = [
    *(unary(name, getattr(np, name)) for name in ["floor", "ceil", "trunc", "round", "sinc", "exp2", "sinh", "cosh"]),
    *(unary(name, getattr(np, name)) for name in ["arctan", "arcsinh", "deg2rad", "rad2deg", "angle"]),
    *(unary(name, getattr(np, name), uniform(-0.9, 0.9, 2, 3)) for name in ["tan", "arcsin", "arccos", "arctanh"]),
    *(unary(name, getattr(np, name), uniform(1.2, 3, 2, 3)) for name in ["log2", "log10", "arccosh"]),
    *named("frac", "erfc", "i0", inputs=[(2, 3)]),
    *named(*(f"special.{name}" for name in ["i1", "i0e", "i1e", "ndtr", "log_ndtr", "erfcx"]), inputs=[(5,)]),
    *named("rsqrt", "lgamma", "digamma", "special.entr", inputs=[positive(4)]),
    *named("logit", "erfinv", "special.ndtri", inputs=[uniform(0.1, 0.9, 4)]),
    *named("atan2", "hypot", "logaddexp", "logaddexp2", "copysign", "fmax", "fmin", "remainder", "fmod", "rsub"),
    *named("xlogy", "special.xlog1py", inputs=[(2, 3), positive(3)]),
    *named("lerp", "addcmul", "addcdiv", inputs=[(2, 3), (3,), uniform(0.2, 1, 2, 1)]),
    *named("logical_and", "logical_or", "logical_xor", inputs=[integers(2, 2, 3), flags(3)]),
    *named("gcd", "lcm", "heaviside", "isclose", inputs=[integers(4, 2, 3), signed(3)]),
    Case("ldexp", lambda lib, x, n: lib.ldexp(x, n), [(2, 3), integers(5, 3)], np.ldexp),
    Case("nextafter", lambda lib, x, y: lib.nextafter(x, y), [(2, 3), (3,)], np.nextafter),
    Case("polygamma", lambda lib, x: (lib.polygamma(2, x), x.polygamma(3), x.mvlgamma(2)), [uniform(1, 3, 4)]),
    Case(
        "incomplete-gamma",
        lambda lib, a, x: (lib.special.gammainc((a + 1).to(x.dtype), x), lib.special.gammaincc(x.new_tensor(2.5), x)),
        [integers(4, 3), positive(2, 3)],
    ),
    Case("options", lambda lib, x: (x.sigmoid().logit(0.3), x.round(decimals=1), x.clamp_min(0).clip(max=1)), [(6,)]),
    Case("div-rounded", lambda lib, x, y: [x.div(y, rounding_mode=m) for m in ("floor", "trunc")], [(2, 3), (3,)]),
    Case(
        "whole-division",
        lambda lib, x, y: (x // y, x % y, 7 // y, -7 % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x.floor()),
        [signed(3, 4), signed(4)],
    ),
    operator("shifts", lambda x, y: (x << y, x >> y, 1 << y), [signed(2, 3), integers(4, 3)]),
    Case("nan_to_num", lambda lib, x: (x * x.new_tensor([1, 0, 0]) + x.new_tensor(GAPS)).nan_to_num(1, 2, 3), [(3,)]),
    Case(
        "predicates",
        lambda lib, x: [getattr(lib, name)(x + x.new_tensor(GAPS)) for name in PREDICATES],
        [(2, 3)],
    ),
    *(
        unary(name, getattr(np, name))
        for name in ["abs", "sign", "square", "exp", "expm1", "sin", "cos", "tanh", "conj"]
    ),
    *(unary(name, getattr(np, name), positive(2, 3)) for name in ["log", "log1p", "sqrt", "reciprocal"]),
    unary("neg", np.negative),
    unary("erf", special.erf),
    unary("sigmoid", special.expit),
    unary("relu", lambda x: np.maximum(x, 0)),
    operator("add", lambda x, y: x + y),
    operator("sub", lambda x, y: x - y, [(2, 1), (3,)]),
    operator("mul", lambda x, y: x * y, [(), (2, 3)]),
    operator("div", lambda x, y: x / y, [(2, 3), positive(2, 1)]),
    operator("pow", lambda x, y: x**y, [positive(2, 3), (3,)]),
    operator("powers", lambda x: x**2 + x**3 + x**0.5 + x**-1 + x**1.7 + 2**x + x**0, [positive(4)]),
    operator("numbers", lambda x: (1 - x) * 2 + 3 / (x + 1e5), [(3,)]),
    operator("scalars", lambda x, y: x * y - x / (y * y + 1), [(), ()]),
    operator("comparisons", lambda x, y: (x < y, x <= y, x > y, x >= 0, x == y, x != x)),
    operator("bitwise", lambda x, y: (x & y, x | y, x ^ y, ~x), [integers(9, 2, 3), integers(9, 3)]),
    Case("alpha", lambda lib, x, y: lib.add(x, y, alpha=2).sub(y, alpha=0.5), [(2, 3), (3,)], lambda x, y: x + 1.5 * y),
    Case("maximum", lambda lib, x, y: lib.maximum(x, y), [(2, 3), (3,)], np.maximum),
    Case("minimum", lambda lib, x, y: lib.minimum(x, y), [(2, 3), (2, 3)], np.minimum, empty=True),
    Case("where", lambda lib, *xs: lib.where(*xs), [flags(2, 1), (2, 3), (3,)], np.where),
    Case("where-after-views", lambda lib, m, x: lib.where(m, x.exp().T[None], 0), [flags(2, 3, 1), (2, 3)]),
    Case("masked_fill", lambda lib, x, m: x.masked_fill(m, 2.0), [(2, 3), flags(3)], lambda x, m: np.where(m, 2, x)),
    Case("clamp", lambda lib, x: x.clamp(-0.5, 0.5) + x.clamp(min=0.1), [(2, 3)], empty=True),
    Case("clamp-tensors", lambda lib, *xs: lib.clamp(*xs), [(2, 4), (4,), (2, 1)], np.clip),
    Case("clone", lambda lib, x: x.clone(), [(2, 3)], np.copy, empty=True),
]
