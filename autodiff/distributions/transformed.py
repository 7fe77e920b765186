"""The distribution of a function of a random value."""

from collections.abc import Sequence
from typing import Any, Self

from autodiff.core import Operand, Tensor, as_operand
from autodiff.distributions import constraints
from autodiff.distributions.base import Distribution, Independent, Shape
from autodiff.distributions.transforms import ComposeTransform, Transform
from autodiff.distributions.utils import _sum_rightmost, derived
from autodiff.grad_mode import no_grad
from autodiff.ops.pointwise.conditional import where


class TransformedDistribution(Distribution):
    """The distribution of `transforms`, one or a list, applied in turn to draws from `base_distribution`.

    The base is expanded to the transforms' batch, and its events grow to the axes that the transforms act on.
    """

    _batched: tuple[str, ...] = ()
    _shared = ("transforms",)

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        parts: Any = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(parts, list | tuple) or not all(isinstance(part, Transform) for part in parts):
            raise ValueError(f"{type(self).__name__}: expected a Transform or a list of them, got {transforms!r}")
        self.transforms: list[Transform] = list(parts)
        base, whole = base_distribution, ComposeTransform(self.transforms)
        shape, inner, needed = (*base.batch_shape, *base.event_shape), len(base.event_shape), whole.domain.event_dim
        if len(shape) < needed:
            raise ValueError(
                f"{type(self).__name__}: the transforms act on {needed} axes, but draws have shape {shape}"
            )
        result = whole.forward_shape(shape)
        if (expanded := tuple(whole.inverse_shape(result))) != shape:
            base = base.expand(expanded[: len(expanded) - inner])
        self.base_dist: Any = Independent(base, needed - inner) if needed > inner else base
        cut = len(result) - (whole.codomain.event_dim + max(inner - needed, 0))
        super().__init__(result[:cut], result[cut:], validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        shape = ComposeTransform(self.transforms).inverse_shape((*batch_shape, *self.event_shape))
        new.base_dist = self.base_dist.expand(shape[: len(shape) - len(self.base_dist.event_shape)])
        return new

    has_rsample = derived(lambda self: self.base_dist.has_rsample)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        """The range of the last transform."""
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        more = len(self.event_shape) - last.event_dim
        return constraints.independent(last, more) if more > 0 else last

    def _forwards(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            draws = self._forwards(self.base_dist.sample(sample_shape))
            # A transform's cache knows the draws by identity, so they are detached only under a transform of functions.
            return draws if draws._trace is None and not draws.requires_grad else draws.detach()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._forwards(self.base_dist.rsample(sample_shape))

    def _checked(self, value: Operand) -> Tensor:
        value = as_operand(value)
        if self._validate_args:
            self._validate_sample(value)
        return value

    def log_prob(self, value: Operand) -> Tensor:
        y, axes, stretches = self._checked(value), len(self.event_shape), []
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            axes += transform.domain.event_dim - transform.codomain.event_dim
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), axes - transform.domain.event_dim))
            y = x
        total = _sum_rightmost(self.base_dist.log_prob(y), axes - len(self.base_dist.event_shape))
        for stretch in stretches:
            total = total - stretch
        return total

    def _monotonize_cdf(self, value: Any) -> Any:
        """A probability of the lower tail, or that of the upper where the transforms reverse the order."""
        sign = ComposeTransform(self.transforms).sign
        if isinstance(sign, Tensor):
            return where(sign > 0, value, 1 - value)
        return value if sign > 0 else 1 - value

    def cdf(self, value: Operand) -> Tensor:
        x = as_operand(value)
        for transform in reversed(self.transforms):
            x = transform.inv(x)
        return self._monotonize_cdf(self.base_dist.cdf(x))

    def icdf(self, value: Operand) -> Tensor:
        return self._forwards(self.base_dist.icdf(self._monotonize_cdf(value)))
