"""`spsolve` and `cg`, with derivatives for the right-hand side and for the matrix's values."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.linalg

from autodiff import dtypes, kernels
from autodiff.core import Operand, Tensor, as_operand, primitive, wrap
from autodiff.core.levels import levels
from autodiff.errors import InputError
from autodiff.kernels import tuning
from autodiff.ops.declare import in_fallback
from autodiff.ops.effects import forbid_replay, recorder
from autodiff.ops.elementwise import promoted
from autodiff.ops.product.sparse_products import sampled_product
from autodiff.ops.product.sparsity import Pattern, is_scipy_sparse
from autodiff.scipy.callbacks import Run, as_one_tensor, values_of
from autodiff.scipy.calls import like_scipy, rest_of
from autodiff.sparse import SparseTensor, from_scipy
from autodiff.transforms.implicit_function import implicit, refusing
from autodiff.transforms.programs import Program

__all__ = ["cg", "spsolve"]
__getattr__ = rest_of(scipy.sparse.linalg)
# For each pattern, its latest factors and what they are of. The backward pass needs them again, as may a loop.
_factors: weakref.WeakKeyDictionary[Pattern, tuple[np.ndarray, Any]] = weakref.WeakKeyDictionary()


class _Direct(NamedTuple):
    """SuperLU, with this order of the columns."""

    ordering: str | None

    def solve(self, pattern: Pattern, values: np.ndarray, b: np.ndarray, transposed: bool) -> tuple[np.ndarray, int]:
        known, factors = _factors.get(pattern, (None, None))
        if known is None or factors is None or known.dtype != values.dtype or not np.array_equal(known, values):
            matrix = scipy.sparse.csc_array((values, tuple(pattern.compact)), pattern.shape)
            try:
                factors = scipy.sparse.linalg.splu(matrix, self.ordering)
            except RuntimeError as error:
                raise np.linalg.LinAlgError(f"spsolve: the matrix cannot be factorised: {error}") from None
            _factors[pattern] = values.copy(), factors
        return factors.solve(b, "T" if transposed else "N"), 0

    def for_gradients(self) -> "_Direct":
        return self


class _Iterative(NamedTuple):
    """Conjugate gradients, with the keywords of SciPy's function."""

    x0: np.ndarray | None
    rtol: float
    atol: float
    maxiter: int | None
    M: Any
    callback: Callable | None
    must_converge: bool = False

    def _checked(self, x: np.ndarray, info: int) -> tuple[np.ndarray, int]:
        if info and self.must_converge:
            raise RuntimeError(f"cg: the system for the gradient has not converged in {info} iterations; raise maxiter")
        return x, info

    def run(self, times: Callable[[np.ndarray], np.ndarray], b: np.ndarray) -> tuple[np.ndarray, int]:
        """Solve for a vector b by SciPy's loop, given the product with the matrix."""
        operator = scipy.sparse.linalg.LinearOperator((b.size, b.size), times, dtype=b.dtype)
        options = self._asdict()
        del options["must_converge"]
        x, info = scipy.sparse.linalg.cg(operator, b, **options)
        return self._checked(np.array(x, b.dtype), info)

    def _run_natively(self, times: Callable, b: np.ndarray, matrix: tuple) -> tuple[np.ndarray, int]:
        """The same iterations, without a preconditioner."""
        x = np.zeros_like(b) if self.x0 is None or not b.any() else np.reshape(self.x0, b.shape).astype(b.dtype)
        r = b - times(x)
        # Scaled, so that no square overflows or vanishes.
        scale = np.abs(b).max(initial=0) or 1
        vectors = np.stack([x, r, np.zeros_like(b)]) / scale
        enough = max(self.atol / scale, self.rtol * float(np.linalg.norm(b / scale))) ** 2
        squares, most = [1.0, float(vectors[1] @ vectors[1])], 10 * len(b) if self.maxiter is None else self.maxiter
        while (left := most + 2 - len(squares)) > 0 and squares[-1] > enough:
            given, count = np.array([*squares[-2:], enough], float), min(left, tuning.ITERATIONS_AT_ONCE)
            vectors, shares = kernels.conjugate_gradients(vectors, given, *matrix, count=count)
            squares += shares.sum(1).tolist()
        return self._checked(vectors[0] * scale, 0 if squares[-1] <= enough else max(most, 1))

    def solve(self, pattern: Pattern, values: np.ndarray, b: np.ndarray, transposed: bool) -> tuple[np.ndarray, int]:
        starts, columns, order = pattern.by_columns if transposed else pattern.by_rows
        ordered = values if order is None else values[order]

        def times(x: np.ndarray) -> np.ndarray:
            return kernels.sparse_product(ordered, x.reshape(-1, 1), starts, columns, None)[:, 0]

        if self.M is None and self.callback is None and b.dtype in dtypes.KERNEL_FLOATS:
            x, info = self._run_natively(times, b[:, 0], (ordered, starts, columns))
        else:
            x, info = self.run(times, b[:, 0])
        return x[:, None], info

    def for_gradients(self) -> "_Iterative":
        """A gradient has a scale of its own, and nobody would see its `info`."""
        rtol = self.rtol or 1e-10
        return self._replace(x0=None, rtol=rtol, atol=0.0, callback=None, must_converge=True)


def _pull(g: tuple, out: tuple, values: Tensor, needs: tuple, pattern: Pattern, transposed: bool, method: Any) -> list:
    for_b, _ = _sparse_solve(values, g[0], pattern=pattern, transposed=not transposed, method=method.for_gradients())
    factors = (out[0], for_b) if transposed else (for_b, out[0])
    return [-sampled_product(*factors, pattern=pattern) if needs[0] else None, for_b if needs[1] else None]


@primitive(joint=_pull)
def _sparse_solve(values: np.ndarray, b: np.ndarray, *, pattern: Pattern, transposed: bool, method: Any) -> tuple:
    """The solution for the columns of b, and SciPy's `info`."""
    if kernels.is_on_gpu(b):
        raise kernels.no_gpu_form("solving a sparse system")
    x, info = method.solve(pattern, np.asarray(values), np.asarray(b), transposed)
    return x, np.int64(info)


def _solved(A: Any, b: Operand, method: Any, name: str) -> tuple[Tensor, Tensor]:
    if is_scipy_sparse(b) or isinstance(b, SparseTensor):
        raise TypeError(f"{name}: the right-hand side must be dense")
    matrix = from_scipy(A) if is_scipy_sparse(A) else as_operand(A)
    if not isinstance(matrix, SparseTensor):
        raise TypeError(f"{name}: expected a sparse matrix; solve a dense one with ad.scipy.linalg.solve")
    pattern, values = matrix._entries()
    values, rhs = promoted((values, b), True)
    if pattern.shape != (len(rhs),) * 2 or values.ndim != 1 or rhs.ndim > 2:
        raise InputError(f"{name}: expected shapes (n, n) and (n,) or (n, k), got {matrix.shape} and {rhs.shape}")
    columns = in_fallback(rhs if rhs.ndim == 2 else rhs.unsqueeze(1))
    x, info = _sparse_solve(in_fallback(values), columns, pattern=pattern, transposed=False, method=method)
    return (x.squeeze(1) if x.shape[1] == 1 else x).to(rhs.dtype), info


@like_scipy
def spsolve(A: Any, b: Operand, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """The x with A x = b, for a sparse A (n, n) and a dense b (n,) or (n, k), by SuperLU. A singular A raises.

    A sparse tensor keeps its factors for the backward pass, and for further calls while its values stay the same.
    """
    return _solved(A, b, _Direct(permc_spec), "spsolve")[0]


@like_scipy
def cg(
    A: Any,
    b: Operand,
    x0: Operand | None = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
    callback: Callable | None = None,
) -> tuple[Any, Any]:
    """The x with A x = b (n,), by conjugate gradients; and 0, or the number of iterations if they have not converged.

    A: symmetric and positive definite. It is sparse, dense, or a function that multiplies a tensor (n,) by it.
    M: a preconditioner, as SciPy takes it. Inside `compile`, `vmap` and `jvp`, the second result is a tensor.
    """
    if M is not None or callback is not None:
        forbid_replay("cg has a preconditioner or a callback")
    rhs = as_operand(b)
    if rhs.ndim not in (1, 2) or rhs.shape[1:] not in ((), (1,)):
        raise InputError(f"cg: b must be a vector, got shape {rhs.shape}")
    if not (rtol >= 0 and atol >= 0):
        raise InputError(f"cg: rtol and atol must be at least 0, got {rtol} and {atol}")
    method = _Iterative(None if x0 is None else values_of(x0), rtol, atol, maxiter, M, callback)
    if is_scipy_sparse(A) or isinstance(A, SparseTensor):
        x, info = _solved(A, rhs, method, "cg")
        return x, info if recorder() or levels() else int(info)
    return _without_entries(
        A if callable(A) else as_operand(A).matmul, Run(A, b), as_one_tensor(rhs).reshape(-1), method
    )


def _without_entries(times: Callable, run: Run, b: Tensor, method: _Iterative) -> tuple[Tensor, int]:
    """`cg` for a matrix that is known by its products."""
    if isinstance(times, scipy.sparse.linalg.LinearOperator):
        raise TypeError("cg: a LinearOperator takes no tensors; pass the function that multiplies by it")
    product = run.on_tensors(times)
    x, info = method.run(run.on_arrays(times), run.values(b))
    if not run.is_tracked:
        return wrap(x), info
    # The function may have changed by the time of the backward pass.
    program, backward = Program(product, wrap(x)), method.for_gradients()

    def solve(g: np.ndarray, transposed: bool) -> np.ndarray:
        return backward.run(lambda v: program.of_arguments(wrap(v.reshape(-1))).numpy(), g)[0]

    def residual(x: Tensor) -> Tensor:
        return program(x, *program.captured) - b

    return implicit(residual, wrap(x), solve=refusing("cg has not converged") if info else solve), info
