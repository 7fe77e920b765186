"""tapegrad's layers, losses and data loading, under PyTorch's names.

The package loads as `autodiff.nn`, which no file of a user can hide, and `nn` is a second name for it (see
autodiff/compat/paths.py). So imports here are relative, and `optim` comes from `autodiff`.
"""

from typing import TYPE_CHECKING

from autodiff import marks
from autodiff.lazy import lazy_names

from . import attention, data, functional, init, metrics, utils
from .blocks.attending import *
from .blocks.branches import *
from .blocks.context import *
from .blocks.residual import *
from .blocks.rnns import *
from .blocks.stacks import *
from .classic.perceptrons import *
from .classic.stacked_rbms import *
from .classic.undirected import *
from .layers.activation import *
from .layers.attention import *
from .layers.containers import *
from .layers.convolution import *
from .layers.dropouts import *
from .layers.embeddings import *
from .layers.lazy import *
from .layers.linear import *
from .layers.losses import *
from .layers.normalization import *
from .layers.output_layers import *
from .layers.padding import *
from .layers.pooling import *
from .layers.recurrent import *
from .layers.resizing import *
from .layers.structured_filters import *
from .layers.synchronized import *
from .layers.transformer import *
from .module import Module as Module
from .parameter import Buffer as Buffer
from .parameter import Parameter as Parameter
from .parameter import UninitializedBuffer as UninitializedBuffer
from .parameter import UninitializedParameter as UninitializedParameter
from .train import History as History
from .train import fit as fit
from .train.checkpoints import load as load
from .train.checkpoints import save as save
from .train.evaluation import evaluate as evaluate
from .utils.building import factory_kwargs as factory_kwargs

marks.library(__file__, trusted=False)

# Displays, architectures and parallel training load on first access.
if TYPE_CHECKING:
    from . import models, ops, parallel, plots, search
    from .inspection.summary import summary as summary
else:
    _LAZY = {name: f"{__name__}.{name}" for name in ("models", "ops", "parallel", "plots", "search")}
    __getattr__, __dir__ = lazy_names(globals(), _LAZY | {"summary": f"{__name__}.inspection.summary:summary"})
