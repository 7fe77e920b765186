"""Data sets, samplers and the loader: `torch.utils.data`, with torchvision's data sets and transforms."""

from . import datasets, transforms
from .collate import *
from .dataset import *
from .images import *
from .loader import *
from .samplers import *
from .sharding import *
from .worker_info import *
