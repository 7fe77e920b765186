"""`nn.data`, at the path of `torch.utils.data`."""

from nn.data import *  # noqa: F403
