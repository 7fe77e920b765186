"""Transforms that are made of others."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from autodiff.core import Tensor
from autodiff.distributions import constraints
from autodiff.distributions.constraints import Constraint
from autodiff.distributions.transforms.base import Shape, Transform, with_more_axes
from autodiff.distributions.utils import _sum_rightmost
from autodiff.ops.shape.joining import cat, stack


def _cached(parts: Sequence[Transform], cache_size: int) -> list[Transform]:
    return [part.with_cache(cache_size) for part in parts] if cache_size else list(parts)


class ComposeTransform(Transform):
    """Applies `parts` in turn. With a `cache_size`, each of them remembers its last call."""

    bijective = property(lambda self: all(part.bijective for part in self.parts))

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = _cached(parts, cache_size)

    def _event_dims(self) -> list[int]:
        """The axes of an event before each part and after the last: the fewest that suit every part."""
        dims, lacking = [0], 0
        for part in self.parts:
            lacking = max(lacking, part.domain.event_dim - dims[-1])
            dims.append(dims[-1] + part.codomain.event_dim - part.domain.event_dim)
        return [dim + lacking for dim in dims]

    @constraints.dependent_property(is_discrete=False)
    def domain(self) -> Constraint:
        """That of the first part, with as many axes as any part needs."""
        first = self.parts[0].domain if self.parts else constraints.real
        return with_more_axes(first, self._event_dims()[0] - first.event_dim)

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> Constraint:
        """That of the last part, with as many axes as any part needs."""
        last = self.parts[-1].codomain if self.parts else constraints.real
        return with_more_axes(last, self._event_dims()[-1] - last.event_dim)

    @property
    def sign(self) -> Any:
        return math.prod(part.sign for part in self.parts)

    @property
    def inv(self) -> Transform:
        return ComposeTransform([part.inv for part in reversed(self.parts)])

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else ComposeTransform(self.parts, cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms, last = [], len(self.parts) - 1
        for i, (part, dims) in enumerate(zip(self.parts, self._event_dims(), strict=False)):
            after = y if i == last else part(x)
            terms.append(_sum_rightmost(part.log_abs_det_jacobian(x, after), dims - part.domain.event_dim))
            x = after
        return functools.reduce(operator.add, terms) if terms else x.new_zeros(x.shape)

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposeTransform) and self.parts == other.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


identity_transform = ComposeTransform([])
"""The transform that changes nothing."""


class IndependentTransform(Transform):
    """`base_transform` with `reinterpreted_batch_ndims` more axes to an event, over which its Jacobian is summed."""

    bijective = property(lambda self: self.base_transform.bijective)

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    @constraints.dependent_property(is_discrete=False)
    def domain(self) -> Constraint:
        """That of the base, with more axes."""
        return constraints.independent(self.base_transform.domain, self.reinterpreted_batch_ndims)

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> Constraint:
        """That of the base, with more axes."""
        return constraints.independent(self.base_transform.codomain, self.reinterpreted_batch_ndims)

    @property
    def sign(self) -> Any:
        return self.base_transform.sign

    def _checked(self, x: Tensor, constraint: Constraint) -> Tensor:
        if x.ndim < constraint.event_dim:
            raise ValueError(f"{self}: expected at least {constraint.event_dim} dimensions, got shape {x.shape}")
        return x

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(self._checked(x, self.domain))

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(self._checked(y, self.codomain))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base_transform.inverse_shape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_transform}, {self.reinterpreted_batch_ndims})"


class _SideBySide(Transform):
    """Gives each of `transforms` one piece of its argument along `dim`."""

    bijective = property(lambda self: all(part.bijective for part in self.transforms))

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim = _cached(tseq, cache_size), dim

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        raise NotImplementedError

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        raise NotImplementedError

    def _paired(self, *wholes: Tensor) -> Any:
        return zip(self.transforms, *map(self._pieces, wholes), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return self._joined([part(piece) for part, piece in self._paired(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._joined([part.inv(piece) for part, piece in self._paired(y)], self.dim)


class CatTransform(_SideBySide):
    """Applies each of `tseq` to one of the consecutive pieces along `dim`, whose `lengths` are 1 unless given."""

    def __init__(
        self, tseq: Sequence[Transform], dim: int = 0, lengths: Sequence[int] | None = None, cache_size: int = 0
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        self.lengths = [1] * len(self.transforms) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.transforms):
            raise ValueError(f"CatTransform: got {len(self.transforms)} transforms and {len(self.lengths)} lengths")
        self.length = sum(self.lengths)

    @constraints.dependent_property
    def domain(self) -> Constraint:
        """Those of the parts, side by side."""
        return constraints.cat([part.domain for part in self.transforms], self.dim, self.lengths)

    @constraints.dependent_property
    def codomain(self) -> Constraint:
        """Those of the parts, side by side."""
        return constraints.cat([part.codomain for part in self.transforms], self.dim, self.lengths)

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        return x.split(self.lengths, self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return cat(pieces, dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        axes = self.event_dim
        terms = [
            _sum_rightmost(part.log_abs_det_jacobian(*pair), axes - part.event_dim)
            for part, *pair in self._paired(x, y)
        ]
        dim = self.dim % x.ndim - x.ndim + axes
        return cat(terms, dim) if dim < 0 else functools.reduce(operator.add, terms)


class StackTransform(_SideBySide):
    """Applies each of `tseq` to one slice along `dim`."""

    @constraints.dependent_property
    def domain(self) -> Constraint:
        """Those of the parts, stacked."""
        return constraints.stack([part.domain for part in self.transforms], self.dim)

    @constraints.dependent_property
    def codomain(self) -> Constraint:
        """Those of the parts, stacked."""
        return constraints.stack([part.codomain for part in self.transforms], self.dim)

    def _pieces(self, x: Tensor) -> Sequence[Tensor]:
        return x.unbind(self.dim)

    def _joined(self, pieces: list[Tensor], dim: int) -> Tensor:
        return stack(pieces, dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return stack([part.log_abs_det_jacobian(*pair) for part, *pair in self._paired(x, y)], self.dim)
