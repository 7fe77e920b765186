"""Searching for architectures: in a space of your own, by compound scaling, and in RegNet's design space."""

from .design import RegNetDesign, error_edf, sample_regnets
from .reinforcement import reinforce
from .scaling import Scaling, scaled_efficientnet, scaling_grid
from .space import Choice, Repeat, Space
from .strategies import evolve, exhaustive, random
from .trials import Result, Trial

__all__ = [
    "Choice", "RegNetDesign", "Repeat", "Result", "Scaling", "Space", "Trial", "error_edf", "evolve", "exhaustive",
    "random", "reinforce", "sample_regnets", "scaled_efficientnet", "scaling_grid",
]  # fmt: skip
