"""`autodiff.trees.specs`, where PyTorch keeps it."""

import sys

from autodiff.trees import specs

sys.modules[__name__] = specs
