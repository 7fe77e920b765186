import numpy as np
from scipy import special

from tests.table import Case, flags, integers, positive, unary


def operator(name, apply, inputs=((2, 3), (3,))):
    return Case(name, lambda lib, *xs: apply(*xs), list(inputs), apply)


CASES = [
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
