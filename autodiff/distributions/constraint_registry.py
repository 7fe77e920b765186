"""For each constraint, a transform from unconstrained numbers onto it.

`biject_to` gives one that is one to one and has a Jacobian, as a sampler needs. `transform_to` may give a cheaper one
with spare parameters, which suits an optimizer.
"""

from collections.abc import Callable
from typing import Any

from autodiff.distributions import constraints, transforms
from autodiff.distributions.constraints import Constraint
from autodiff.distributions.transforms import AffineTransform, ComposeTransform, ExpTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]


class ConstraintRegistry:
    """Call it with a constraint to get the transform that is registered for its class."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Callable[[Any], Transform] | None = None) -> Any:
        """Make `factory(constraint)` the transform for a constraint's class. Without `factory`, this is a decorator."""
        kind = type(constraint) if isinstance(constraint, Constraint) else constraint
        if not (isinstance(kind, type) and issubclass(kind, Constraint)):
            raise TypeError(f"register: expected a constraint or its class, got {constraint!r}")
        if factory is None:
            return lambda function: self.register(kind, function)
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        # Not by its bases, whose sets are larger.
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__} constraints")
        return self._registry[type(constraint)](constraint)


def _onto_interval(constraint: Any) -> Transform:
    low, high = constraint.lower_bound, constraint.upper_bound
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return transforms.SigmoidTransform()
    return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])


def _with_common_rows() -> ConstraintRegistry:
    registry = ConstraintRegistry()
    rows: dict[Any, Callable[[Any], Transform]] = {
        constraints.real: lambda c: transforms.identity_transform,
        constraints.less_than: lambda c: ComposeTransform([ExpTransform(), AffineTransform(c.upper_bound, -1)]),
        constraints.interval: _onto_interval,
        constraints.half_open_interval: _onto_interval,
        constraints.corr_cholesky: lambda c: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda c: transforms.IndependentTransform(
            registry(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform([*map(registry, c.cseq)], c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform([*map(registry, c.cseq)], c.dim),
    }
    for above in (constraints.greater_than, constraints.greater_than_eq):
        rows[above] = lambda c: ComposeTransform([ExpTransform(), AffineTransform(c.lower_bound, 1)])
    for constraint, factory in rows.items():
        registry.register(constraint, factory)
    return registry


biject_to = _with_common_rows()
"""`biject_to(constraint)` is a bijection from free reals onto the constrained set, with a Jacobian."""
transform_to = _with_common_rows()
"""`transform_to(constraint)` maps free reals onto the constrained set, though not always one to one."""
biject_to.register(constraints.simplex, lambda c: transforms.StickBreakingTransform())
transform_to.register(constraints.simplex, lambda c: transforms.SoftmaxTransform())
transform_to.register(constraints.lower_cholesky, lambda c: transforms.LowerCholeskyTransform())
transform_to.register(constraints.positive_definite, lambda c: transforms.PositiveDefiniteTransform())
transform_to.register(constraints.positive_semidefinite, lambda c: transforms.PositiveDefiniteTransform())
