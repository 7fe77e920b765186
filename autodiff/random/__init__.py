"""Random draws, and the generators that they come from."""

from autodiff.random import draws, generators
from autodiff.random.draws import *
from autodiff.random.draws import draw, in_order_of
from autodiff.random.generators import *
from autodiff.random.generators import current_generator, fork_rng

__all__ = [*draws.__all__, *generators.__all__]
