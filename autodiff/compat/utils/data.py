"""`nn.data`, at the path of `torch.utils.data`."""

import sys

from autodiff.nn.data import *  # noqa: F403

# PyTorch's is a package, with these modules.
__path__: list[str] = []
dataloader = dataset = sampler = sys.modules[__name__]
