"""Linear algebra. Factors are combined so that the result does not depend on their signs, phases or order."""

import math

import numpy as np

from tests.table import Case, integers, normal


def complex_normal(*shape):
    return lambda rng: rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def adjoint(x):
    return x.conj().mT


def conditioned(values, *shape, spectrum=None):
    """Matrices with random singular vectors, and singular values well apart from each other and from 0."""

    def make(rng):
        u, _, vh = np.linalg.svd(values(*shape)(rng), full_matrices=False)
        return u * (spectrum or 1 + 0.7 * np.arange(min(shape[-2:]))) @ vh

    return make


def of_rank_two(rng):
    """Its last row is the sum of the others, exactly, in either precision."""
    rows = np.round(8 * rng.standard_normal((2, 3))) / 8
    return np.vstack([rows, rows.sum(0)])


def diagonalisable(values, *batch):
    """Matrices with eigenvalues near 2.5 and 0.5 ± i."""
    return lambda rng: np.array([[0.5, 1, 0], [-1, 0.5, 0], [0, 0, 2.5]]) + values(*batch, 3, 3)(rng) / 8


def dominant(values, *shape):
    return lambda rng: values(*shape)(rng) / 3 + 2 * np.eye(shape[-1])


def eigh(lib, a, triangle="L"):
    values, vectors = lib.linalg.eigh(a @ adjoint(a), triangle)
    return values, vectors * vectors[..., :1, :].conj()


def eig(lib, a):
    values, vectors = lib.linalg.eig(a)
    weights = (values / 2).exp()
    return weights.sum(-1), (vectors * weights.unsqueeze(-2)) @ adjoint(vectors)


def svd(lib, a, full):
    u, values, vh = lib.linalg.svd(a, full_matrices=full)
    return values, u[..., :1] @ vh[..., :1, :], u[..., 1:2] @ adjoint(u[..., 1:2]), abs(vh[..., 1, :]) ** 2


def null_projector(lib, a):
    rest = lib.linalg.svd(a).Vh[..., a.shape[-2] :, :]
    return adjoint(rest) @ rest


def complete_qr(lib, a):
    q, r = lib.linalg.qr(a, "complete")
    return q @ r, q[..., 2:] @ adjoint(q[..., 2:])


def outside_range(a):
    return np.eye(a.shape[-2]) - a @ np.linalg.pinv(a)


def lu_solve(lib, a, b):
    factors = lib.linalg.lu_factor(a)
    return [
        lib.linalg.lu_solve(*factors, b, left=left, adjoint=flag) for left in (True, False) for flag in (True, False)
    ]


def linalg(name, *args, **options):
    return lambda lib, *tensors: getattr(lib.linalg, name)(*tensors, *args, **options)


def cases_for(kind, values):
    def case(name, call, *inputs, **options):
        return Case(f"linalg {name}, {kind}", call, list(inputs), **options)

    def matrix(*shape):
        return conditioned(values, *shape)

    square, tall, wide = matrix(2, 3, 3), matrix(4, 2), matrix(2, 4)
    return [
        case("solve", linalg("solve"), matrix(2, 2, 2), values(2, 2, 1), numpy=np.linalg.solve, empty=True),
        case("solve_triangular", linalg("solve_triangular", upper=True), dominant(values, 3, 3), values(3, 2)),
        case("inv", linalg("inv"), square, numpy=np.linalg.inv, empty=True),
        case("det", linalg("det"), square, numpy=np.linalg.det, empty=True),
        case("slogdet", linalg("slogdet"), square, numpy=np.linalg.slogdet, empty=True),
        case("cholesky", lambda lib, a: lib.linalg.cholesky(a @ adjoint(a)), square, empty=True),
        case("cholesky upper", lambda lib, a: lib.linalg.cholesky(a @ adjoint(a), upper=True), matrix(2, 2)),
        case("cholesky_solve", lambda lib, b, a: lib.cholesky_solve(b, a.tril()), values(2, 1), dominant(values, 2, 2)),
        case("qr tall", linalg("qr"), matrix(2, 3, 2), numpy=np.linalg.qr, empty=True),
        case("qr wide", linalg("qr"), lambda rng: values(2, 3)(rng) / 3 + np.eye(2, 3), numpy=np.linalg.qr),
        case("qr complete", complete_qr, tall, numpy=lambda a: (a, outside_range(a)), torch=False),
        case("lu", linalg("lu"), square, empty=True),
        case("lu tall", linalg("lu_factor"), tall),
        case("lu wide", linalg("lu_factor"), wide),
        case("lu_solve", lu_solve, matrix(2, 2), values(2, 2)),
        case("eigh", eigh, square, empty=True),
        case("eigvalsh", lambda lib, a: lib.linalg.eigvalsh(a + adjoint(a), "U"), square, empty=True),
        case("eig", eig, diagonalisable(values, 1), empty=True),
        case("eigvals", lambda lib, a: lib.linalg.eigvals(a).exp().sum(-1), diagonalisable(values, 2), empty=True),
        case("svd", lambda lib, a: svd(lib, a, True), square, empty=True),
        case("svd tall", lambda lib, a: svd(lib, a, False), tall),
        case("svd wide", lambda lib, a: svd(lib, a, True), wide),
        case("svd null space", null_projector, wide, numpy=lambda a: outside_range(adjoint(a)), torch=False),
        case("svdvals", linalg("svdvals"), matrix(2, 2, 3), numpy=np.linalg.svdvals, empty=True),
        case("pinv tall", linalg("pinv"), matrix(2, 3, 2), numpy=np.linalg.pinv, empty=True),
        case("pinv wide, repeated values", linalg("pinv"), conditioned(values, 2, 3, spectrum=[2, 2])),
        case("lstsq", lambda lib, a, b: lib.linalg.lstsq(a, b).solution, tall, values(4, 2)),
        case("matrix_exp", linalg("matrix_exp"), values(2, 2, 2), empty=True),
        case("matrix_norm", lambda lib, a: [lib.linalg.matrix_norm(a, p) for p in ORDERS], matrix(2, 2, 3)),
        case("vecdot", linalg("vecdot", dim=0), values(3, 2), values(3, 1)),
        case(
            "frobenius_product",
            linalg("frobenius_product"),
            *(values(2, 2, 3), values(2, 3)),
            numpy=lambda a, b: np.linalg.trace(adjoint(a) @ b),
            torch=False,
        ),
    ]


ORDERS = ["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf]
SQUARE = conditioned(normal, 3, 3)

CASES = [
    *cases_for("real", normal),
    *cases_for("complex", complex_normal),
    Case("linalg solve one vector", linalg("solve"), [conditioned(normal, 3, 2, 2), (2,)]),
    Case("linalg solve vectors", linalg("solve"), [conditioned(normal, 3, 2, 2), (3, 2)]),
    Case("linalg solve shared matrices", linalg("solve"), [conditioned(normal, 2, 1, 2, 2), (2, 1, 3, 2, 1)]),
    Case("linalg solve from the right", linalg("solve", left=False), [SQUARE, (2, 1, 3)]),
    Case(
        "linalg solve_triangular many small",
        lambda lib, a, b: [lib.linalg.solve_triangular(a, b, upper=upper) for upper in (True, False)],
        [dominant(normal, 3, 2, 2), (2, 2)],
    ),
    Case(
        "linalg solve_triangular unit, from the right",
        linalg("solve_triangular", upper=False, left=False, unitriangular=True),
        [(3, 3), (2, 1, 3)],
    ),
    Case("linalg cholesky_inverse", lambda lib, a: lib.cholesky_inverse(a.triu(), True), [dominant(normal, 3, 3)]),
    Case("linalg det of rank 2", lambda lib, a: a.det(), [of_rank_two], lambda a: 0.0, torch=False),
    Case(
        "linalg values off the tape",
        lambda lib, a: [
            f(a.double()).sum().real for f in (lib.linalg.eigvals, lib.linalg.eigvalsh, lib.linalg.svdvals)
        ],
        [integers(5, 3, 3)],
    ),
    Case("linalg logdet", lambda lib, a: a.logdet(), [dominant(normal, 2, 2, 2)], empty=True),
    Case("linalg matrix_power", lambda lib, a: [(a / 2).matrix_power(n) for n in (-3, 0, 1, 6)], [SQUARE]),
    Case("linalg pinv of rank 1", lambda lib, a, b: lib.linalg.pinv(a @ b, rtol=1e-4), [(3, 1), (1, 2)]),
    Case("linalg pinv hermitian", lambda lib, a: lib.linalg.pinv(a @ a.mT, hermitian=True), [SQUARE]),
    Case("linalg matrix_rank", lambda lib, a: lib.linalg.matrix_rank(a, atol=1.2) * a, [SQUARE]),
    Case("linalg multi_dot", lambda lib, *xs: lib.linalg.multi_dot(xs), [(2,), (2, 3), (3, 1), (1, 2)]),
    Case("linalg cross", linalg("cross"), [(3, 3), (1, 3)], np.cross),
    Case("linalg diagonal", linalg("diagonal", offset=1), [(2, 2, 3)]),
    Case(
        "linalg norm",
        lambda lib, a: [
            *(lib.linalg.norm(a), lib.linalg.norm(a[0], 1), lib.linalg.norm(a[0, 0], 3)),
            *(lib.linalg.norm(a, math.inf, (2, 0), True), lib.linalg.norm(a, 1, -1), lib.linalg.norm(a, dim=(0, 1))),
        ],
        [(2, 2, 3)],
    ),
    Case(
        "linalg cond",
        lambda lib, a: [lib.linalg.cond(a, p) for p in ORDERS],
        [SQUARE],
        lambda a: [np.linalg.cond(a, p) for p in ORDERS],
        torch=False,
    ),
    Case(
        "linalg spectral_radius",
        linalg("spectral_radius"),
        [lambda rng: np.array([[1, 2, 0], [-2, 1, 0], [0, 0, 0.5]]) + normal(2, 3, 3)(rng) / 8],
        lambda a: abs(np.linalg.eigvals(a)).max(-1),
        torch=False,
    ),
]
