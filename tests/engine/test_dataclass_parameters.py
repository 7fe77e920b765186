"""Dataclasses and named tuples as the arguments and results of transforms."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

import autodiff as ad
from autodiff import trees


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


def test_a_compiled_gradient_follows_the_fields():
    @dataclasses.dataclass
    class Spring:
        stiffness: float
        lengths: np.ndarray

    gradient = ad.compile(ad.grad(lambda spring: spring.stiffness * np.sum(spring.lengths**2)), fullgraph=True)
    for k in np.arange(1.0, 30):
        found = gradient(Spring(k, np.array([1, k])))
        assert found.stiffness == 1 + k * k and found.lengths.tolist() == [2 * k, 2 * k * k]


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("make", [lambda k: ad.tensor([k, 1.0]), lambda k: ad.tensor(k), float])
def test_a_recording_sees_the_fields_that_a_transform_reads(registered, make, monkeypatch):
    @dataclasses.dataclass
    class Spring:
        length: ad.Tensor
        units: list

    if registered:
        monkeypatch.setitem(trees.REGISTERED, Spring, None)  # so that the entry goes afterwards
        del trees.REGISTERED[Spring]
        ad.utils._pytree.register_dataclass(Spring)
    outside, gradient = (
        Spring(make(0.0), [ad.ones(())]),
        ad.grad(lambda spring: (spring.length**2 * spring.units[0]).sum()),
    )

    def step(spring, x):
        return gradient(spring).length + gradient(outside).length + gradient(Spring(2 * x, [x])).length

    compiled = ad.compile(step, fullgraph=True)
    for k, j, unit in [(1.0, 1.0, 1.0), (2.0, 1.0, 3.0), (2.0, 5.0, 4.0), (2.0, 5.0, 2.0)]:
        outside.length, x = make(j), ad.tensor(unit)
        assert compiled(Spring(make(k), [x]), x + 1).flatten()[0] == 2 * (k * unit + j) + 4 * (unit + 1) ** 2
