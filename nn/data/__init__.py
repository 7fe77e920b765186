"""Data sets, samplers and the loader: `torch.utils.data`, with torchvision's data sets and transforms."""

from . import datasets, io, transforms
from .collate import *
from .dataset import *
from .grids import *
from .loader import DataLoader as DataLoader
from .samplers import *
from .sharding import *
from .worker_info import *
