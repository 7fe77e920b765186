"""`nn.data`, at the path of `torch.utils.data`."""

from autodiff.paths import inner_paths
from nn.data import *  # noqa: F403

inner_paths(__name__, "dataloader dataset sampler")
