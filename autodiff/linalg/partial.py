"""A few singular values or eigenvalues of a large matrix."""

from autodiff.core import Operand, Tensor
from autodiff.errors import InputError
from autodiff.linalg.common import adjoint, matrices
from autodiff.linalg.factorizations import cholesky, qr
from autodiff.linalg.spectra import eigh, svd
from autodiff.linalg.systems import solve_triangular
from autodiff.ops.declare import export
from autodiff.random import randn


@export
def svd_lowrank(
    A: Operand, q: int | None = 6, niter: int | None = 2, M: Operand | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """U (..., m, q), S (..., q) and V (..., n, q) with A - M ≈ U diag(S) Vᴴ, by Halko's random projection.

    Take q a little above the rank that you need. Each of `niter` power steps sharpens the result.
    """
    a = matrices(A, "svd_lowrank")
    a = a if M is None else a - M
    if a.shape[-2] < a.shape[-1]:
        v, values, u = svd_lowrank(adjoint(a), q, niter)
        return u, values, v
    width = min(6 if q is None else q, a.shape[-1])
    basis = qr(a @ randn(a.shape[-1], width, dtype=a.dtype, device=a.device)).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(a @ qr(adjoint(a) @ basis).Q).Q
    u, values, vh = svd(adjoint(basis) @ a, full_matrices=False)
    return basis @ u, values, adjoint(vh)


@export
def pca_lowrank(A: Operand, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of m samples (..., m, n) less their mean: V's q columns (default: 6) are the principal axes."""
    a = matrices(A, "pca_lowrank")
    if (q is not None and not 0 <= q <= min(a.shape[-2:])) or niter < 0:
        raise InputError(f"pca_lowrank: expected 0 ≤ q ≤ {min(a.shape[-2:])} and niter ≥ 0, got {q} and {niter}")
    return svd_lowrank(a - a.mean(-2, keepdim=True) if center else a, q, niter)


@export
def lobpcg(
    A: Operand,
    k: int | None = None,
    B: Operand | None = None,
    X: Tensor | None = None,
    n: int | None = None,
    iK: Tensor | None = None,
    niter: int | None = None,
    tol: float | None = None,
    largest: bool | None = None,
    method: str | None = None,
    tracker: None = None,
    ortho_iparams: dict | None = None,
    ortho_fparams: dict | None = None,
    ortho_bparams: dict | None = None,
) -> tuple[Tensor, Tensor]:
    """The k largest (or smallest) w (..., k), and v (..., m, k), with A v = w B v for symmetric A and definite B.

    It finds them exactly, by `eigh`. So X only gives the default k, and the options of PyTorch's iteration are unused.
    """
    if tracker is not None:
        raise NotImplementedError("lobpcg solves directly, so it has no steps for a tracker to follow")
    a, count = matrices(A, "lobpcg", square=True), k or (1 if X is None else X.shape[-1])
    if not 0 < count <= a.shape[-1]:
        raise InputError(f"lobpcg: a matrix of shape {a.shape} does not have {count} eigenvalues")
    if B is None:
        values, vectors = eigh(a)
    else:
        lower = cholesky(B)
        values, vectors = eigh(solve_triangular(lower, adjoint(solve_triangular(lower, a, upper=False)), upper=False))
        vectors = solve_triangular(adjoint(lower), vectors, upper=True)
    if largest is None or largest:
        values, vectors = values.flip(-1), vectors.flip(-1)
    return values[..., :count], vectors[..., :count]
