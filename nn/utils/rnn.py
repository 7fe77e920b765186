"""Batches of sequences of unequal length, under PyTorch's path."""

from ..layers.packed_sequences import *  # noqa: F403
