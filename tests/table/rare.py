"""Special functions, spectrograms and packed factorisations. tests/engine/test_rare_functions.py has their options."""

import numpy as np
from scipy import special

from tests.table import Case, integers, positive, uniform
from tests.table.linalg import complex_normal


def of_scipy(name, numpy, values=None):
    """PyTorch has no gradient for most of these."""
    return Case(name, lambda lib, x: getattr(lib.special, name)(x), [values or positive(3)], numpy, torch=False)


def ldl_solved(lib, packed, b):
    """The zeros on the diagonal call for a block of two rows."""
    a = packed.double() + packed.mT - 2 * packed.diagonal().diag() + lib.eye(3).flip(0) * 9
    return lib.linalg.ldl_solve(*lib.linalg.ldl_factor(a.to(b.dtype)), b)


def with_a_singular_one(lib, x):
    found = lib.linalg.inv_ex(lib.stack([x + 4 * lib.eye(2).to(x), 0 * x]))
    return found.inverse[0], found.info


CASES = [
    of_scipy("bessel_j0", special.j0, (3,)),
    of_scipy("bessel_y1", special.y1),
    of_scipy("modified_bessel_k1", special.k1),
    of_scipy("scaled_modified_bessel_k0", special.k0e),
    of_scipy("airy_ai", lambda x: special.airy(x)[0], (3,)),
    Case("zeta", lambda lib, q: lib.special.zeta(2.5, q), [positive(3)]),
    Case(
        "legendre_polynomial_p",
        lambda lib, x: lib.special.legendre_polynomial_p(x, 4),
        [uniform(-1, 1, 3)],
        lambda x: special.eval_legendre(4, x),
        torch=False,
    ),
    Case("frexp", lambda lib, x: lib.frexp(x), [(4,)], np.frexp),
    Case("stft", lambda lib, x, w: lib.stft(x, 4, 2, window=w, return_complex=True), [(6,), (4,)]),
    Case("istft", lambda lib, z, w: lib.istft(z, 4, 2, window=w), [complex_normal(3, 3), positive(4)]),
    Case("slice_scatter", lambda lib, x, y: lib.slice_scatter(x, y, 1, 0, 3, 2), [(2, 3), (2, 2)]),
    Case("geqrf", lambda lib, a: lib.geqrf(a.double() + lib.eye(3, 2)), [integers(9, 3, 2)]),
    Case("householder_product", lambda lib, a, tau: lib.linalg.householder_product(a, tau), [(3, 2), (2,)]),
    Case(
        "ldl_solve",
        ldl_solved,
        [integers(3, 3, 3), (3, 1)],
        lambda a, b: np.linalg.solve(a + a.T - 2 * np.diag(a.diagonal()) + np.eye(3)[::-1] * 9, b),
        torch=False,
    ),
    Case(
        "inv_ex",
        with_a_singular_one,
        [(2, 2)],
        lambda x: (np.linalg.inv(x + 4 * np.eye(2)), np.array([0, 1])),
        torch=False,
        replays=False,
    ),
]
