"""tapegrad's layers, losses and data loading, under PyTorch's names."""

import importlib
from typing import Any

from autodiff import marks
from nn import data, functional, init, metrics, utils
from nn.blocks.attending import *
from nn.blocks.branches import *
from nn.blocks.context import *
from nn.blocks.shortcuts import *
from nn.blocks.stacks import *
from nn.checkpoints import load, save
from nn.containers import *
from nn.evaluation import evaluate
from nn.layers.activation import *
from nn.layers.attention import *
from nn.layers.convolution import *
from nn.layers.convolution_variants import *
from nn.layers.dropouts import *
from nn.layers.linear import *
from nn.layers.losses import *
from nn.layers.normalization import *
from nn.layers.padding import *
from nn.layers.pooling import *
from nn.layers.pooling_variants import *
from nn.layers.recurrent import *
from nn.layers.recurrent_variants import *
from nn.layers.resizing import *
from nn.layers.sequences import *
from nn.layers.stacked_rbms import *
from nn.layers.synchronized import *
from nn.layers.threshold import *
from nn.layers.transformer import *
from nn.layers.undirected import *
from nn.module import Module
from nn.parameter import Buffer, Parameter
from nn.training import History, fit

marks.library(__file__, trusted=False)


def __getattr__(name: str) -> Any:
    """Displays, architectures and parallel training load on first access."""
    if name in ("models", "ops", "parallel", "plots", "search"):
        return importlib.import_module(f"nn.{name}")
    if name == "summary":
        return importlib.import_module("nn.summaries").summary
    raise AttributeError(f"module 'nn' has no attribute {name!r}")
