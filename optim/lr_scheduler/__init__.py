"""Schedules of the learning rate. Call a scheduler's `step()` after the optimizer's, once per epoch or per batch."""

from optim.lr_scheduler.base import LRScheduler
from optim.lr_scheduler.combining import ChainedScheduler, SequentialLR
from optim.lr_scheduler.cycles import CosineAnnealingLR, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from optim.lr_scheduler.factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from optim.lr_scheduler.plateau import ReduceLROnPlateau

# The older name, which much code extends.
_LRScheduler = LRScheduler
