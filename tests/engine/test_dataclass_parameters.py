"""Dataclasses and named tuples as the arguments and results of transforms."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

import autodiff as ad


class Line(NamedTuple):
    slope: float
    offset: float


@dataclasses.dataclass(frozen=True, slots=True)
class Model:
    line: Line
    scale: np.ndarray
    name: str = "fit"

    def __post_init__(self):
        assert (self.scale > 0).all()

    def __call__(self):
        return np.sum(self.line.slope**2 * self.line.offset / self.scale)


MODEL = Model(Line(3.0, 2.0), np.array([1.0, 2.0]))


def test_the_gradient_has_the_form_of_the_parameters():
    found = ad.grad(lambda model: model())(MODEL)
    assert type(found) is Model and type(found.line) is Line and found.name is None
    assert found.line == (18, 13.5) and found.scale.tolist() == [-18, -4.5]
    assert ad.hessian(lambda model: model())(MODEL).line.slope.line.offset == 9
    assert ad.jvp(lambda model: model(), (MODEL,), (found,))[1] == 2 * 18**2 + 13.5**2 + 4.5**2
    assert ad.gradcheck(lambda model: model(), [MODEL], order=2, forward=True)
    with pytest.raises(ValueError, match="must be a Model"):
        ad.jvp(lambda model: model(), (MODEL,), (1.0,))


def test_vmap_maps_over_the_fields_and_leaves_a_constant_alone():
    @dataclasses.dataclass
    class State:
        position: np.ndarray

    def step(state, model):
        assert model is MODEL
        return State(state.position * model())

    assert ad.vmap(step, in_dims=(0, None))(State(np.arange(2.0)), MODEL).position.tolist() == [0, 27]


def test_a_cached_property_is_computed_from_the_tracked_fields():
    @dataclasses.dataclass
    class Noise:
        sigma: float

        @functools.cached_property
        def variance(self):
            return self.sigma**2

    noise = Noise(3.0)
    assert noise.variance == 9 and ad.grad(lambda noise: noise.variance)(noise).sigma == 6
