"""Compile the kernels of everyday models ahead of their first use: `python -m autodiff.nn.precompile`.

Kernels take their sizes at run time, so small models compile the code that large ones use.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator

import autodiff as ad
from autodiff import Tensor, optim
from autodiff.kernels.cpu.jit import current_cache

from . import functional as F
from . import models
from .layers import activation, normalization, pooling, recurrent
from .layers.containers import Sequential
from .layers.convolution import Conv1d, Conv2d, ConvTranspose2d
from .layers.dropouts import Dropout
from .layers.embeddings import Embedding
from .layers.linear import Linear
from .layers.transformer import TransformerEncoderLayer
from .module import Module
from .utils import clip_grad_norm_

_ACTIVATIONS = (
    activation.ReLU,
    activation.LeakyReLU,
    activation.GELU,
    activation.SiLU,
    activation.Tanh,
    activation.Sigmoid,
)


def _layers() -> Iterator[tuple[Module, Tensor]]:
    """Layers and small models, each with an input that is large enough for native code."""
    rows, sequences, images = ad.randn(128, 256), ad.randn(16, 48, 64), ad.randn(8, 32, 28, 28)
    for kind in _ACTIVATIONS:
        yield Sequential(Linear(256, 256), kind(), Dropout(0.1), Linear(256, 256, bias=False), kind()), rows
        yield Sequential(Conv2d(32, 32, 3), kind(), Conv2d(32, 32, 1), normalization.BatchNorm2d(32), kind()), images
    for norm in (normalization.LayerNorm, normalization.RMSNorm, normalization.BatchNorm1d):
        yield Sequential(Linear(256, 256), norm(256)), rows
    pools = pooling.MaxPool2d(2), pooling.AvgPool2d(2)
    for last in (*pools, normalization.GroupNorm(4, 32), ConvTranspose2d(32, 8, 4, 2)):
        yield Sequential(Conv2d(32, 32, 5), last), images
    yield Sequential(Conv1d(48, 48, 3), Conv1d(48, 48, 3)), sequences
    for core in (recurrent.RNN, recurrent.GRU, recurrent.LSTM):
        yield core(64, 64, num_layers=2, batch_first=True), sequences
    encoder = TransformerEncoderLayer(64, 4, 256, batch_first=True)
    yield Sequential(Embedding(500, 64), encoder), ad.randint(500, (16, 48))
    for name in ("resnet18", "mobilenet_v2", "efficientnet_b0"):
        yield models.create(name), ad.randn(2, 3, 96, 96)


def _train_and_predict(layer: Module, x: Tensor) -> None:
    output = layer(x)
    (output[0] if isinstance(output, tuple) else output).square().mean().backward()
    with ad.no_grad():
        layer.eval()(x)


def _functions() -> Iterator[Callable[[Tensor], Tensor]]:
    """Losses and common ops, as functions of a square matrix."""
    yield lambda x: F.cross_entropy(x, ad.randint(len(x), (len(x),)))
    yield lambda x: F.cross_entropy(few := x.view(-1, 4), ad.randint(4, (len(few),)))
    yield lambda x: F.nll_loss(x.log_softmax(-1), ad.randint(len(x), (len(x),)))
    yield lambda x: F.mse_loss(x, ad.rand_like(x)) + F.binary_cross_entropy_with_logits(x, ad.rand_like(x))
    yield lambda x: ad.cat([x.softmax(-1), x.T]) @ x[0]
    yield lambda x: F.scaled_dot_product_attention(heads := x.view(2, 4, -1, 64), heads, heads, is_causal=True)
    for unary in (ad.exp, ad.log, ad.sqrt, ad.rsqrt, ad.abs, ad.neg, ad.sin, ad.cos, ad.tanh, ad.sigmoid, ad.relu):
        yield lambda x, unary=unary: unary(x) * x  # type: ignore[misc]
    for binary, shape in itertools.product((ad.add, ad.sub, ad.mul, ad.div), ((), (256,), (256, 1), (256, 256))):
        yield lambda x, binary=binary, shape=shape: binary(x, ad.randn(shape, requires_grad=True)) * x  # type: ignore[misc]
    for reduction, dim in itertools.product((ad.sum, ad.mean, ad.var, ad.amax), (0, 1)):
        yield lambda x, reduction=reduction, dim=dim: reduction(x, dim)  # type: ignore[misc]


def precompile() -> None:
    """Run the common float32 layers, losses, ops and optimizers once, which leaves their kernels in the cache."""
    for layer, x in _layers():
        _train_and_predict(layer, x)
    x = ad.randn(256, 256, requires_grad=True)
    for function in _functions():
        function(x).sum().backward()
    clip_grad_norm_([x], 1.0)
    optimizers = optim.SGD([x], 0.1), optim.SGD([x], 0.1, 0.9), optim.SGD([x], 0.1, 0.9, weight_decay=0.1)
    for optimizer in (*optimizers, optim.Adam([x]), optim.AdamW([x]), optim.RMSprop([x])):
        optimizer.step()
        optimizer.step()


if __name__ == "__main__":
    argparse.ArgumentParser("python -m autodiff.nn.precompile", description=precompile.__doc__).parse_args()
    precompile()
    if current_cache().has_lost_code:
        sys.exit(1)
    print(f"tapegrad: {len([*current_cache().folder.glob('*.o')])} kernels are in {current_cache().folder}")
