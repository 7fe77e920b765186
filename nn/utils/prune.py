"""Pruning: a weight becomes the product of the parameter `<name>_orig` and the buffer `<name>_mask` before each call.

An `amount` is a count if it is a whole number, and else a share of what earlier pruning has left.
"""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import autodiff as ad
from autodiff import Tensor
from autodiff.ops.declare import axis

from ..module import Module
from ..module.hooks import hooks_of
from .parameter_tools import parameters_to_vector

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured", "PruningContainer",
    "RandomStructured", "RandomUnstructured", "custom_from_mask", "global_unstructured", "identity", "is_pruned",
    "l1_unstructured", "ln_structured", "random_structured", "random_unstructured", "remove",
]  # fmt: skip


def _hook_key(module: Module, name: str) -> int | None:
    """The key of the hook that prunes `name`."""
    hooks = module._forward_pre_hooks.items()
    return next((key for key, hook in hooks if isinstance(hook, BasePruningMethod) and hook.computes == name), None)


def _scores_for(weight: Tensor, scores: Tensor | None) -> Tensor:
    if scores is not None and scores.shape != weight.shape:
        raise ValueError(f"prune: importance_scores must have the shape {weight.shape}, got {scores.shape}")
    return (weight if scores is None else scores).detach()


class BasePruningMethod:
    """The hook that masks a weight. A subclass defines `compute_mask`, and sets `PRUNING_TYPE`.

    That says what `compute_mask` is shown of a weight that is pruned already: the remaining elements ("unstructured"),
    the remaining slices along `self.dim` ("structured"), or all of it ("global").
    """

    PRUNING_TYPE: str
    _tensor_name: str

    @property
    def computes(self) -> str:
        """The name of the weight."""
        return self._tensor_name

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask`, with more zeros where the scores `t` say so."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_mask")

    def apply_mask(self, module: Module) -> Tensor:
        """The pruned weight."""
        original = getattr(module, f"{self.computes}_orig")
        return original * getattr(module, f"{self.computes}_mask").to(original.dtype)

    def __call__(self, module: Module, inputs: tuple) -> None:
        setattr(module, self.computes, self.apply_mask(module))

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """Prune a module's parameter by the method that the arguments make, and return the hook."""
        method: Any = cls(*args, **kwargs)
        method._tensor_name, key, weight = name, _hook_key(module, name), getattr(module, name)
        if key is None:
            if name not in module._parameters:
                raise ValueError(f"prune: {type(module).__name__} has no parameter {name!r}")
            mask = method.compute_mask(_scores_for(weight, importance_scores), default_mask=ad.ones_like(weight))
            delattr(module, name)
            module.register_parameter(f"{name}_orig", weight)
            module.register_forward_pre_hook(method)
        else:
            earlier = module._forward_pre_hooks[key]
            method = PruningContainer(*(earlier if isinstance(earlier, PruningContainer) else [earlier]), method)
            mask = method.compute_mask(_scores_for(weight, importance_scores), getattr(module, f"{name}_mask"))
            module._forward_pre_hooks[key] = method
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """A pruned copy of a tensor."""
        mask = ad.ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_scores_for(t, importance_scores), mask)

    def remove(self, module: Module) -> None:
        """Make the pruned weight a parameter again, with its zeros."""
        original = getattr(module, f"{self.computes}_orig")
        original.data = self.apply_mask(module)
        for suffix in ("", "_orig", "_mask"):
            delattr(module, self.computes + suffix)
        setattr(module, self.computes, original)


class PruningContainer(BasePruningMethod):
    """The methods that have pruned one weight, in order."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Add a method for the same weight."""
        if vars(self).setdefault("_tensor_name", method.computes) != method.computes:
            raise ValueError(f"this container prunes {self.computes!r}, not {method.computes!r}")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, index: int) -> BasePruningMethod:
        return self._pruning_methods[index]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """What the last method makes of the part that `default_mask` has left."""
        return _pruned_further(self[-1], t, default_mask)


def _pruned_further(method: Any, scores: Tensor, mask: Tensor) -> Tensor:
    mask = mask.clone()
    left: Any = ...
    if method.PRUNING_TYPE == "unstructured":
        left = mask == 1
    elif method.PRUNING_TYPE == "structured":
        dim = axis(method.dim, mask.ndim, "prune")
        left = (*[slice(None)] * dim, _slices(mask, dim).any(1))
    elif method.PRUNING_TYPE != "global":
        raise ValueError(f"PRUNING_TYPE must be 'unstructured', 'structured' or 'global', got {method.PRUNING_TYPE!r}")
    mask[left] = method.compute_mask(scores[left], default_mask=mask[left]).to(mask.dtype)
    return mask


def _slices(x: Tensor, dim: int) -> Tensor:
    """A row for each slice along `dim`."""
    if x.ndim < 2:
        raise ValueError(f"structured pruning needs a weight with at least 2 axes, got shape {x.shape}")
    return x.movedim(dim, 0).flatten(1)


class _ByRank(BasePruningMethod):
    def __init__(self, amount: float) -> None:
        if (
            not isinstance(amount, numbers.Real)
            or amount < 0
            or (amount > 1 and not isinstance(amount, numbers.Integral))
        ):
            raise ValueError(f"prune: amount must be a count, or a share from 0.0 to 1.0; got {amount!r}")
        self.amount: Any = amount

    def _kept(self, scores: Tensor) -> Tensor:
        """For a vector of scores: 0 at the lowest `amount` of them, and 1 elsewhere."""
        count = int(self.amount) if isinstance(self.amount, numbers.Integral) else round(self.amount * len(scores))
        if count > len(scores):
            raise ValueError(f"prune: amount={count} is more than the {len(scores)} that are left")
        return ad.ones_like(scores).index_fill(0, scores.topk(count, largest=False).indices, 0)

    def _without_slices(self, mask: Tensor, scores: Tensor, dim: int) -> Tensor:
        return (mask.movedim(dim, -1) * self._kept(scores).to(mask.dtype)).movedim(-1, dim).contiguous()


class Identity(BasePruningMethod):
    """Prunes nothing."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class L1Unstructured(_ByRank):
    """Prunes the elements of least magnitude."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * self._kept(t.abs().flatten()).reshape(t.shape).to(default_mask.dtype)


class RandomUnstructured(_ByRank):
    """Prunes elements at random."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask * self._kept(ad.rand(t.numel(), device=t.device)).reshape(t.shape).to(default_mask.dtype)


class LnStructured(_ByRank):
    """Prunes the slices along `dim` of least `n`-norm."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, n: float | str, dim: int = -1) -> None:
        super().__init__(amount)
        self.n, self.dim = n, dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_slices(default_mask, _slices(t, self.dim).norm(self.n, 1), self.dim)


class RandomStructured(_ByRank):
    """Prunes slices along `dim` at random."""

    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        super().__init__(amount)
        self.dim = dim

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return self._without_slices(default_mask, ad.rand(len(_slices(t, self.dim)), device=t.device), self.dim)


class CustomFromMask(BasePruningMethod):
    """Prunes where a given mask is 0."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise ValueError(f"prune: the mask must have the shape {default_mask.shape}, got {self.mask.shape}")
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: Module, name: str) -> Module:
    """Give a parameter a mask of ones, as before loading a pruned state. Like the next five, it returns the module."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Module, name: str, amount: float) -> Module:
    """Prune elements of a parameter at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Module, name: str, amount: float, importance_scores: Tensor | None = None) -> Module:
    """Prune the elements of a parameter whose values, or `importance_scores`, have the least magnitude."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: float, dim: int) -> Module:
    """Prune slices of a parameter along `dim` at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Module, name: str, amount: float, n: float | str, dim: int, importance_scores: Tensor | None = None
) -> Module:
    """Prune the slices of a parameter along `dim` whose values, or `importance_scores`, have the least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Module:
    """Prune a parameter where `mask` is 0."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type,
    importance_scores: dict[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several (module, name) parameters as one vector, by `pruning_method(**kwargs)`."""
    method, places = pruning_method(**kwargs), [(module, name) for module, name in parameters]
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured needs an unstructured method, and {pruning_method.__name__} is none")
    weights = {place: getattr(*place) for place in places}
    scores = [_scores_for(weight, (importance_scores or {}).get(place)) for place, weight in weights.items()]
    masks = [getattr(module, f"{name}_mask", ad.ones_like(weight)) for (module, name), weight in weights.items()]
    joint = _pruned_further(method, parameters_to_vector(scores), parameters_to_vector(masks))
    for (place, weight), mask in zip(weights.items(), joint.split([x.numel() for x in masks]), strict=True):
        custom_from_mask(*place, mask.reshape(weight.shape))


def remove(module: Module, name: str) -> Module:
    """Make pruning permanent: `name` is a parameter again, with its zeros, and the mask goes."""
    if (key := _hook_key(module, name)) is None:
        raise ValueError(f"prune.remove: {name!r} is not pruned in {type(module).__name__}")
    module._forward_pre_hooks.pop(key).remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Whether some parameter in or under a module has a mask."""
    hooks = (hook for part in module.modules() for hook in hooks_of(part, "_forward_pre_hooks"))
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)
