import math

import numpy as np

from autodiff.ops.product.products import _unrounded_matmul
from tests.table import Case, integers


def einsum(equation, *shapes):
    return Case(f"einsum-{equation}", lambda lib, *xs: lib.einsum(equation, *xs), list(shapes))


def named(name, *shapes, **options):
    return Case(name, lambda lib, *xs: getattr(lib, name)(*xs, **options), list(shapes))


def complex_vector(rng):
    return rng.standard_normal(3) + 1j * rng.standard_normal(3)


CASES = [
    named("mm", (2, 3), (3, 2)),
    named("bmm", (2, 1, 3), (2, 3, 2)),
    named("mv", (2, 3), (3,)),
    named("dot", (3,), (3,)),
    Case("vdot", lambda lib, x, y, z: lib.vdot(x, y + z).imag, [complex_vector, complex_vector, (3,)]),
    named("inner", (2, 3), (2, 1, 3)),
    named("outer", (2,), (3,)),
    named("addmm", (2,), (2, 3), (3, 2), beta=0.5, alpha=2),
    Case(
        "unrounded matmul",
        lambda lib, a, b: _unrounded_matmul(a, b).to(a.dtype),
        [(2, 2, 3), (3, 2)],
        np.matmul,
        torch=False,
    ),
    named("addmv", (2,), (2, 3), (3,), beta=0),
    named("addr", (2, 3), (2,), (3,)),
    named("baddbmm", (1, 2), (2, 1, 3), (2, 3, 2), alpha=-1),
    named("addbmm", (1, 2), (2, 1, 3), (2, 3, 2), beta=2),
    named("cross", (3, 2), (3, 1), dim=0),
    named("kron", (2, 2), (2, 1, 3)),
    Case(
        "tensordot",
        lambda lib, x, y: [lib.tensordot(x, y, dims) for dims in (0, 1, ([0, 1], [1, 0]))],
        [(2, 3), (3, 2)],
    ),
    einsum("bij,bjk->bik", (2, 1, 3), (2, 3, 2)),
    einsum("...ij, ...jk -> k...i", (2, 1, 2, 3), (2, 3, 1)),
    einsum("ba,aC", (2, 3), (3, 2)),
    einsum("iij,j->ji", (2, 2, 3), (3,)),
    einsum("iii", (2, 2, 2)),
    einsum("i...->i", (2, 3)),
    einsum("ij,ij,->j", (1, 3), (2, 3), ()),
    einsum("ij,jk,kl,l,m->im", (2, 3), (3, 2), (2, 3), (3,), (2,)),
    einsum("bqhd,bkhd->bhqk", (2, 2, 2, 3), (2, 1, 2, 3)),
    einsum("bdn,bn->db", (2, 3, 2), (2, 2)),
    einsum("bd,bn,bd->nbd", (2, 3), (2, 2), (2, 3)),
    einsum("ij,jk->ik", (2, 0), (0, 3)),
    Case(
        "einsum-lists",
        lambda lib, x, y: (lib.einsum(x, [..., 1], y, [1, 2], [2, ...]), lib.einsum(x, [1, 0])),
        [(2, 3), (3, 2)],
    ),
    Case("einsum-integers", lambda lib, x: lib.einsum("ij,kj", [x, x]), [integers(5, 2, 3)], lambda x: x @ x.T),
    *(
        Case(f"cdist-{p}", lambda lib, x, y, p=p: lib.cdist(x, y, p), [(2, 2, 3), (3, 3)])
        for p in (0, 0.5, 1, 2, 3, math.inf)
    ),
    Case(
        "cdist-squared",
        lambda lib, x, y: lib.cdist(x, y) ** 2,
        [(2, 3), (1, 3)],
        lambda x, y: np.square(x - y).sum(1)[:, None],
    ),
]
