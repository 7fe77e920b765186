"""`SummaryWriter`, which writes logs for TensorBoard. It needs the `tensorboard` extra."""

from autodiff.tensorboard.writer import *
