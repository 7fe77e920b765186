"""Schedules of the learning rate. Call a scheduler's `step()` after the optimizer's, once per epoch or per batch."""

from .base import LRScheduler
from .combining import ChainedScheduler, SequentialLR
from .cycles import CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from .factors import ConstantLR, ExponentialLR, LambdaLR, LinearLR, MultiplicativeLR, MultiStepLR, PolynomialLR, StepLR
from .plateau import ReduceLROnPlateau

# The older name, which much code extends.
_LRScheduler = LRScheduler
