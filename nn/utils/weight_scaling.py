"""Weight and spectral normalisation: the arithmetic, and the forms that run before each `forward`.

These forms store `weight_g` and `weight_v`, or `weight_orig`, `weight_u` and `weight_v`, as older checkpoints do.
"""

from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.ops.casting import uncast
from autodiff.ops.declare import axis

from ..layers import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ..module import Module
from ..parameter import Parameter

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]


def weight_named(module: Module, name: str, asker: str, kind: type[Tensor] = Tensor) -> Any:
    """The tensor that a module has under `name`, or an error."""
    weight = getattr(module, name, None)
    if not isinstance(weight, kind):
        raise ValueError(f"{asker}: {type(module).__name__} has no {kind.__name__.lower()} named {name!r}")
    return weight


def norm_except(x: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`, with the other axes kept at length 1. None or -1: the norm of all of x."""
    if dim is None or dim == -1:
        return x.norm()
    others = [other for other in range(x.ndim) if other != axis(dim, x.ndim, "weight_norm")]
    return x.norm(2, others, keepdim=True) if others else x.abs()


def with_length(direction: Tensor, length: Tensor, dim: int | None) -> Tensor:
    """`direction`, scaled so that its `norm_except` is `length`."""
    return direction * (length / norm_except(direction, dim))


def unit(x: Tensor, eps: float) -> Tensor:
    """x over its norm, or over `eps` if that is larger."""
    return x / x.norm().clamp(min=eps)


def output_axis(module: Module, weight: Tensor, dim: int | None, iterations: int) -> int:
    """The axis that spectral normalisation takes as the rows. It also checks the number of iterations."""
    if iterations < 1:
        raise ValueError(f"spectral_norm: n_power_iterations must be positive, got {iterations}")
    transposed = isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d) and weight.ndim > 1
    return axis(int(transposed) if dim is None else dim, weight.ndim, "spectral_norm")


def random_directions(weight: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    """First guesses at the left and right singular vectors."""
    rows = weight.shape[dim]
    u, v = (unit(ad.randn(size).to(weight), eps) for size in (rows, weight.numel() // rows))
    return u, v


@uncast
def largest_gain(
    weight: Tensor, dim: int, u: Tensor, v: Tensor, iterations: int, eps: float, v_first: bool = False
) -> Tensor:
    """uᴴ W v, after power iterations that move u and v, in place, towards W's first singular vectors."""
    matrix = weight.movedim(dim, 0).reshape(weight.shape[dim], -1)
    fixed = matrix.detach()
    updates = [(u, fixed, v), (v, fixed.mT.conj(), u)]
    for target, factor, source in updates[:: -1 if v_first else 1] * iterations:
        target.copy_(unit(factor @ source, eps))
    # Copies, since a second forward pass moves them before the backward pass of the first.
    return u.conj().clone() @ (matrix @ v.clone())


class _Rescaling:
    """A hook that computes the weight named `computes` from the members whose names add `suffixes` to it."""

    computes: str
    suffixes: tuple[str, ...]

    @property
    def name(self) -> str:
        """`computes`, under PyTorch's name."""
        return self.computes

    def members(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.computes + suffix) for suffix in self.suffixes]

    def weight(self, module: Module, learning: bool) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: tuple) -> None:
        setattr(module, self.computes, self.weight(module, module.training))

    @classmethod
    def remove(cls, module: Module, name: str, asker: str) -> Any:
        hooks = module._forward_pre_hooks
        for key, hook in hooks.items():
            if isinstance(hook, cls) and hook.computes == name:
                weight = Parameter(hook.weight(module, False).detach())
                for suffix in cls.suffixes:
                    delattr(module, name + suffix)
                setattr(module, name, weight)
                del hooks[key]
                return module
        raise ValueError(f"{asker}: {name!r} is not normalised that way in {type(module).__name__}")


class _ByLength(_Rescaling):
    suffixes = "_g", "_v"

    def __init__(self, name: str, dim: int | None) -> None:
        self.computes, self.dim = name, dim

    def weight(self, module: Module, learning: bool) -> Tensor:
        length, direction = self.members(module)
        return with_length(direction, length, self.dim)


class _BySpectrum(_Rescaling):
    suffixes = "_orig", "_u", "_v"

    def __init__(self, name: str, dim: int, iterations: int, eps: float) -> None:
        self.computes, self.dim, self.iterations, self.eps = name, dim, iterations, eps

    def weight(self, module: Module, learning: bool) -> Tensor:
        original, u, v = self.members(module)
        return original / largest_gain(original, self.dim, u, v, self.iterations * learning, self.eps, v_first=True)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """`parametrizations.weight_norm`, with the parameters `<name>_g` and `<name>_v`. Returns the module."""
    weight = weight_named(module, name, "weight_norm", Parameter)
    module.register_parameter(f"{name}_g", Parameter(norm_except(weight.detach(), dim), weight.requires_grad))
    module.register_parameter(f"{name}_v", weight)
    delattr(module, name)
    module.register_forward_pre_hook(rescale := _ByLength(name, dim))
    rescale(module, ())
    return module


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """`parametrizations.spectral_norm`, with the members `<name>_orig`, `_u` and `_v`. Returns the module."""
    weight = weight_named(module, name, "spectral_norm", Parameter)
    dim = output_axis(module, weight, dim, n_power_iterations)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, direction in zip(("_u", "_v"), random_directions(weight, dim, eps), strict=True):
        module.register_buffer(name + suffix, direction)
    delattr(module, name)
    # The same memory, so that initialising the weight before the first call still takes effect.
    setattr(module, name, weight.data)
    module.register_forward_pre_hook(_BySpectrum(name, dim, n_power_iterations, eps))
    return module


def remove_weight_norm(module: Module, name: str = "weight") -> Module:
    """Undo `weight_norm`, leaving the present weight as a parameter."""
    return _ByLength.remove(module, name, "remove_weight_norm")


def remove_spectral_norm(module: Module, name: str = "weight") -> Module:
    """Undo `spectral_norm`, leaving the present weight as a parameter."""
    return _BySpectrum.remove(module, name, "remove_spectral_norm")
