"""What `autocast` does to the public functions: PyTorch's lists for the CPU, and the casts.

It is no handler. A listed function casts its arguments, and then runs with autocast off, so the ops that it calls take
their usual routes, and a product that is only a step of it keeps the precision of the whole.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np

from autodiff import dtypes
from autodiff.blocks import Block
from autodiff.core import OPS, Tensor, as_operand, mode, refresh, wrap
from autodiff.kernels import tuning
from autodiff.ops.effects import recorder
from autodiff.ops.memory import Copy

F = TypeVar("F", bound=Callable)


class Policy(Enum):
    """What becomes of a function's float arguments."""

    LOWER = auto()
    FLOAT32 = auto()
    WIDEST = auto()
    # They stay as they are, although the function is made of listed ones.
    KEEP = auto()


# `declare.function` looks its functions up here, and others are marked `@listed`. Some cast in their own bodies, since
# it depends on their arguments: `einsum`, `tensordot`, `inner`, `pad`, and through `layer_operands` the dense,
# convolutional and recurrent layers. `cat` and `stack`, which PyTorch lists as taking the widest dtype, always do.
# `cross_entropy` gives float32 without a cast. Beyond PyTorch's, the float32 list has all other losses and solvers.
_LISTS = {
    Policy.LOWER: "addbmm addmm baddbmm bmm matmul mm multi_dot prelu scaled_dot_product_attention vecdot",
    Policy.FLOAT32: """
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss ctc_loss
        hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss nll_loss
        poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        center_loss dice_loss gaussian_nll_loss sigmoid_focal_loss softmax_focal_loss multilabel_margin_loss
        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d max_unpool1d max_unpool2d max_unpool3d
        fractional_max_pool2d fractional_max_pool3d
        affine_grid grid_sample cdist nanquantile polar prod quantile trace view_as_complex
        fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn stft
        cholesky cholesky_inverse cholesky_solve cond det eig eigh eigvals eigvalsh frobenius_product inv logdet lstsq
        lu lu_factor lu_solve matrix_exp matrix_norm matrix_power matrix_rank pinv qr slogdet solve solve_triangular
        spectral_radius svd svdvals cholesky_ex inv_ex ldl_factor ldl_factor_ex ldl_solve lu_factor_ex solve_ex
        geqrf householder_product orgqr ormqr tensorinv tensorsolve triangular_solve
        """,
    Policy.WIDEST: "index_copy",
    Policy.KEEP: "addmv bilinear corrcoef cov mv",
}
POLICIES = {name: policy for policy, names in _LISTS.items() for name in names.split()}
_CASTABLE = dtypes.NARROW_FLOATS | {dtypes.float32}
_ARRAYS = (Tensor, np.ndarray)


class Settings(NamedTuple):
    """What the regions around a thread have chosen, besides `mode.autocast`. These hold while autocast is off too."""

    cpu_dtype: np.dtype = dtypes.bfloat16
    gpu_dtype: np.dtype = dtypes.float16
    shares_casts: bool = True


class _Thread(threading.local):
    settings = Settings()
    # Inside a region: the `_Casts` of tensors, by id.
    casts: dict[int, "_Casts"] | None = None


thread = _Thread()


def in_force() -> tuple[np.dtype | None, Settings]:
    """This thread's state, as `Region` takes it."""
    return mode.autocast, thread.settings


class Region(Block):
    """A block in which autocast lowers to `dtype`, or is off for None. The outermost one keeps the casts."""

    state = thread

    def __init__(self, dtype: np.dtype | None, settings: Settings) -> None:
        self._dtype, self._settings = dtype, settings

    def __enter__(self) -> Self:
        return self._open(self._dtype, self._settings)

    def _open(self, dtype: np.dtype | None, settings: Settings) -> Self:
        own: dict = {}
        restore = functools.partial(setattr, mode, "autocast", mode.autocast)
        self._begin({"settings": settings, "casts": own if thread.casts is None else thread.casts}, restore, own.clear)
        mode.autocast = dtype
        return self


class OwnCasts(Block):
    """A block that uses no cast from before it, which a recording would take for a constant."""

    state = thread

    def __enter__(self) -> Self:
        own: dict = {}
        return self._begin({"casts": own}, own.clear)


class _Casts(Copy):
    """The arrays that a tensor, and views of it, have been cast to. They last until it changes or goes."""

    __slots__ = ("arrays", "reference", "source")

    def __init__(self, tensor: Tensor, casts: dict) -> None:
        key = id(tensor)
        self.source, self.reference = tensor._array, weakref.ref(tensor, lambda _: casts.pop(key, None))
        self.arrays: dict[tuple, np.ndarray] | None = {}
        if not self.follow(self.source, any_size=True):
            self.release()

    def release(self) -> None:
        super().release()
        self.arrays = None


def _is_weight(x: Tensor) -> bool:
    return x._node is not None and x._node.op is None


def _earlier_casts(x: Tensor) -> dict[tuple, np.ndarray] | None:
    """Where the casts of x are kept, if they are: for a weight and its views, and for any large tensor."""
    casts, storage = thread.casts, x._storage
    if casts is None or not thread.settings.shares_casts or type(x._array) is not np.ndarray:
        return None
    if storage is not None and not storage.plain:  # traced, or open to writes that nothing hears of
        return None
    base = x._base
    holder = base if base is not None and base._storage is storage and _is_weight(base) else x
    if not _is_weight(holder) and x._array.nbytes < tuning.COPY_LEAST_BYTES:
        return None
    recorder()  # a call record would cast afresh each time
    known = casts.get(id(holder))
    if known is None or known.arrays is None or known.source is not holder._array:
        known = casts[id(holder)] = _Casts(holder, casts)
    return known.arrays


def _shared_cast(x: Tensor, dtype: np.dtype) -> Tensor:
    """x in `dtype`, to be read only.

    Its uses share the array but not the node, so their gradients add up in the dtype of x, and sharing changes no bit.
    """
    refresh(x)
    op, array = OPS["cast"], x._array
    if (earlier := _earlier_casts(x)) is None:
        return op.call(x, dtype=dtype)
    key = (dtype,) if x._base is None else (dtype, array.ctypes.data, array.shape, array.strides)
    if (found := earlier.get(key)) is None:
        earlier[key] = (y := op.call(x, dtype=dtype))._array
        return y
    return wrap(found, op.record([array], [x._node], {"dtype": dtype}, found) if mode.grad and x._node else None)


def is_castable(x: Any) -> bool:
    """Whether autocast applies to a value: a tensor on the CPU or an array, of floats no wider than float32."""
    if isinstance(x, Tensor):
        return x._array.dtype in _CASTABLE and not x.is_cuda
    return type(x) is np.ndarray and x.dtype in _CASTABLE


def in_dtype(x: Any, dtype: np.dtype) -> Any:
    """An argument, or a list of them, in `dtype` where autocast applies."""
    if type(x) in (list, tuple):
        return type(x)([in_dtype(item, dtype) for item in x])
    if not is_castable(x) or x.dtype == dtype:
        return x
    x = as_operand(x)
    return _shared_cast(x, dtype) if dtype in dtypes.NARROW_FLOATS else OPS["cast"].call(x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """x as a function on the float32 list takes it."""
    return x if mode.autocast is None else in_dtype(x, dtypes.float32)


def _float_dtypes(arguments: Iterable[Any]) -> set[np.dtype]:
    found = set()
    for x in arguments:
        if isinstance(x, _ARRAYS):
            found.add(x.dtype)
        elif type(x) in (list, tuple):
            found |= _float_dtypes(x)
    return found & dtypes.INEXACT


def _target(policy: Policy, lower: np.dtype, arguments: Any) -> np.dtype | None:
    """The dtype that a policy casts these arguments to, if any."""
    if policy is Policy.LOWER:  # beside a double, a rounded argument would only be widened again
        return lower if _float_dtypes(arguments) <= _CASTABLE else None
    if policy is Policy.WIDEST:
        return dtypes.float32 if len(_float_dtypes(arguments)) > 1 else None
    return dtypes.float32 if policy is Policy.FLOAT32 else None


def lowered(operands: Sequence[Any]) -> Sequence[Any]:
    """The operands of a product, as a function on the list of those that are lowered takes them."""
    dtype = None if mode.autocast is None else _target(Policy.LOWER, mode.autocast, operands)
    return operands if dtype is None else in_dtype(operands, dtype)


def run_under(policy: Policy, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Call a listed function while autocast is on. One that is given `out` casts nothing."""
    lower = mode.autocast
    try:
        mode.autocast = None
        if kwargs.get("out") is None and (dtype := _target(policy, lower, (*args, *kwargs.values()))) is not None:
            args, kwargs = in_dtype(args, dtype), {name: in_dtype(x, dtype) for name, x in kwargs.items()}
        return function(*args, **kwargs)
    finally:
        mode.autocast = lower


def _with_policy(function: F, policy: Policy) -> F:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if mode.autocast is None else run_under(policy, function, args, kwargs)

    return cast(F, public)


def listed(function: F) -> F:
    """A function that follows the policy which the lists give its name."""
    return _with_policy(function, POLICIES[function.__name__])


def in_float32(function: F) -> F:
    """A function of the library's own that counts as on the float32 list."""
    return _with_policy(function, Policy.FLOAT32)


def uncast(function: F) -> F:
    """A function that runs with autocast off, since its products need the precision of their operands."""
    return _with_policy(function, Policy.KEEP)
