"""Constraints on a weight that hold after every optimizer step. Each function changes a module, and returns it."""

import functools
from typing import Any

import numpy as np

import autodiff as ad
from autodiff import Tensor
from autodiff.ops.casting import uncast
from autodiff.ops.declare import accumulating, in_fallback

from ..module import Module
from .parametrize import register_parametrization
from .weight_scaling import largest_gain, norm_except, output_axis, random_directions, unit, weight_named, with_length

__all__ = ["near_orthogonal", "orthogonal", "spectral_norm", "unitary", "weight_norm"]


def _tall(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """x, transposed if `shape` has more columns than rows."""
    return x.mT if shape[-2] < shape[-1] else x


@accumulating
def _from_skew(x: Tensor, cayley: bool) -> Tensor:
    """Orthonormal columns, from the skew-Hermitian matrix that has the lower triangle of x (..., n, k)."""
    n, k = x.shape[-2:]
    identity = ad.eye(n, dtype=x.dtype, device=x.device)
    lower = x.tril() if n == k else x.tril() @ identity[:k]
    skew = lower - lower.mT.conj()
    q = ad.linalg.solve(identity - skew / 2, identity + skew / 2) if cayley else ad.linalg.matrix_exp(skew)
    return q[..., :k]


@accumulating
def _from_reflections(x: Tensor) -> Tensor:
    """Orthonormal columns, from the reflections below the diagonal of x (..., n, k) and the signs on it."""
    n, k = x.shape[-2:]
    identity = ad.eye(n, k, dtype=x.dtype, device=x.device)
    normals = x.tril(-1) + identity
    # The product of all the reflections is I - N T⁻¹ Nᵀ, where T is the upper triangle of NᵀN with half its diagonal.
    triangle = normals.mT @ normals * (1 - identity[:k] / 2)
    q = identity - normals @ ad.linalg.solve_triangular(triangle, normals[..., :k, :].mT, upper=True)
    return ad.where(x.diagonal(0, -2, -1)[..., None, :] < 0, -q, q)


class _Orthogonal(Module):
    """With trivialization, the map gives a rotation of the buffer `base`, and so starts from the identity."""

    def __init__(self, shape: tuple[int, ...], orthogonal_map: str, use_trivialization: bool = True) -> None:
        self.shape, self.orthogonal_map, self.use_trivialization = shape, orthogonal_map, use_trivialization
        self.register_buffer("base", None)

    @uncast
    def forward(self, original: Tensor) -> Tensor:
        x = _tall(original, self.shape)
        kind = self.orthogonal_map
        q = _from_reflections(x) if kind == "householder" else _from_skew(x, kind == "cayley")
        return _tall(q if self.base is None else self.base @ q, self.shape)

    def right_inverse(self, value: Tensor) -> Tensor:
        if value.shape != self.shape:
            raise ValueError(f"orthogonal: expected a tensor of shape {self.shape}, got {value.shape}")
        matrix = in_fallback(_tall(value, self.shape)).detach().numpy()
        diagonal = np.eye(*matrix.shape[-2:], dtype=np.bool_)
        if self.use_trivialization:
            q, r = np.linalg.qr(matrix, mode="complete")
            q[..., : matrix.shape[-1]] *= np.where(r[..., diagonal].real < 0, -1, 1)[..., None, :]
            self.base = ad.tensor(q, value.dtype)
            original = np.broadcast_to(-1.0 * diagonal, matrix.shape)
        elif self.orthogonal_map == "householder":
            packed, scales = np.linalg.qr(matrix, mode="raw")
            original = packed.swapaxes(-1, -2)
            # Where LAPACK reflects nothing, the map still does, and the sign undoes that.
            original[..., diagonal] = np.where((original[..., diagonal] < 0) != (scales == 0), -1, 1)
        else:
            raise NotImplementedError(f"orthogonal: assigning with {self.orthogonal_map} needs use_trivialization")
        return _tall(ad.tensor(original, value.dtype), self.shape).contiguous()


def _matrices(module: Module, name: str, asker: str) -> Tensor:
    weight = weight_named(module, name, asker)
    if weight.ndim < 2:
        raise ValueError(f"{asker}: expected a matrix or a stack of them, but {name} has shape {weight.shape}")
    return weight


def orthogonal(
    module: Module, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Module:
    """Keep the rows or the columns of each matrix (..., m, n) orthonormal, whichever are fewer. Complex: unitary.

    The map is "matrix_exp" (the default if square or complex), "cayley" or "householder" (real only). The weight
    starts as the Q of its own QR decomposition, and so does any value assigned to it.
    """
    weight = _matrices(module, name, "orthogonal")
    maps = ["matrix_exp", "cayley"] + ([] if weight.is_complex() else ["householder"])
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] or weight.is_complex() else "householder"
    if orthogonal_map not in maps:
        raise ValueError(f"orthogonal: the map of a {weight.dtype} weight is one of {maps}, got {orthogonal_map!r}")
    constraint = _Orthogonal(weight.shape, orthogonal_map, use_trivialization)
    return register_parametrization(module, name, constraint, unsafe=True)


def unitary(module: Module, name: str = "weight", orthogonal_map: str | None = None) -> Module:
    """`orthogonal` for a weight that must be complex: WᴴW = I."""
    weight = _matrices(module, name, "unitary")
    if not weight.is_complex():
        raise TypeError(f"unitary: expected a complex weight, but {name} is {weight.dtype}; use orthogonal")
    return orthogonal(module, name, orthogonal_map)


class _NearOrthogonal(Module):
    """U diag(1 + margin tanh(p)) V, where U and V have orthonormal columns and rows."""

    def __init__(self, shape: tuple[int, ...], margin: float) -> None:
        rank, self.margin = min(shape[-2:]), margin
        self.left = _Orthogonal((*shape[:-1], rank), "cayley")
        self.right = _Orthogonal((*shape[:-2], rank, shape[-1]), "cayley")

    @uncast
    def forward(self, left: Tensor, spectrum: Tensor, right: Tensor) -> Tensor:
        return self.left(left) * (1 + self.margin * spectrum.tanh())[..., None, :] @ self.right(right)

    def right_inverse(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, singular, right = ad.linalg.svd(value, full_matrices=False)
        # On the margin itself a singular value would have no gradient, so those beyond it restart at 1.
        offsets = (singular - 1) / self.margin
        spectrum = ad.where(offsets.abs() < 1, offsets, 0).atanh()
        return self.left.right_inverse(left), spectrum, self.right.right_inverse(right)


def near_orthogonal(module: Module, name: str = "weight", margin: float = 0.1) -> Module:
    """Keep the singular values of each matrix (..., m, n) within `margin` of 1 (Vorontsov et al., 2017).

    The weight keeps its singular vectors; singular values that lie outside the margin start at 1.
    """
    if not 0 < margin <= 1:
        raise ValueError(f"near_orthogonal: the margin must be above 0 and at most 1, got {margin}")
    shape = _matrices(module, name, "near_orthogonal").shape
    return register_parametrization(module, name, _NearOrthogonal(shape, margin))


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        self.dim = dim

    def forward(self, length: Tensor, direction: Tensor) -> Tensor:
        return with_length(direction, length, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except(weight, self.dim), weight


def _rename_older_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let the state of `nn.utils.weight_norm` load, as published speech models have it."""
    older = f"{prefix}{name}_g", f"{prefix}{name}_v"
    if all(key in state for key in older):
        for number, key in enumerate(older):
            state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Train the length (`original0`) and the direction (`original1`) of each slice along `dim` apart; None: of all."""
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(functools.partial(_rename_older_keys, name))
    return module


class _SpectralNorm(Module):
    # So that the estimate is good from the first step.
    FIRST_ITERATIONS = 15

    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            u, v = random_directions(weight, dim, eps)
            self.register_buffer("_u", u)
            self.register_buffer("_v", v)
            largest_gain(weight, dim, u, v, self.FIRST_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return unit(weight, self.eps)
        iterations = self.n_power_iterations if self.training else 0
        return weight / largest_gain(weight, self.dim, self._u, self._v, iterations, self.eps)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """Divide a weight by its largest singular value, with axis `dim` (by default the outputs') as the rows.

    The value is an estimate, which each read in training refines by `n_power_iterations` steps.
    """
    weight = weight_named(module, name, "spectral_norm")
    dim = output_axis(module, weight, dim, n_power_iterations)
    return register_parametrization(module, name, _SpectralNorm(weight, n_power_iterations, dim, eps))
