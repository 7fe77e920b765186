"""`autodiff.pytrees`, where PyTorch keeps it."""

import sys

from autodiff import pytrees

sys.modules[__name__] = pytrees
