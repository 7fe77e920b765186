"""Schedules of the learning rate. Call a scheduler's `step()` after the optimizer's, once per epoch or per batch."""

from ..optimizer import Optimizer
from .base import LRScheduler
from .combining import ChainedScheduler, SequentialLR
from .cycles import CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from .plateau import ReduceLROnPlateau
from .scaled import ConstantLR, ExponentialLR, LambdaLR, LinearLR, MultiplicativeLR, MultiStepLR, PolynomialLR, StepLR

# The older name, which much code extends.
_LRScheduler = LRScheduler
