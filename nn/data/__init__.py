"""Data sets, samplers and the loader: `torch.utils.data`, with torchvision's data sets and transforms."""

from nn.data import datasets, transforms
from nn.data.collate import *
from nn.data.dataset import *
from nn.data.images import *
from nn.data.loader import *
from nn.data.samplers import *
from nn.data.sharding import *
from nn.data.worker_info import *
