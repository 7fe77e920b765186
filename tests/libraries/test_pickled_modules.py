"""Whole modules that one of the two libraries has pickled, called by the other."""

import importlib
import io

import numpy as np
import pytest

from tests import interpreters
from tests.libraries.harness import difference, plain, require

# Each layer, by the shapes of its inputs. Negative lengths stand for an input of whole numbers.
LAYERS = {
    ((2, 4, 6, 6),): """Linear(6,3) Conv2d(4,2,3,padding='same') Conv2d(4,4,3,2,1,groups=2,padding_mode='reflect')
        ConvTranspose2d(4,2,3,2,1,1) BatchNorm2d(4) InstanceNorm2d(4,affine=True) GroupNorm(2,4) LayerNorm(6) RMSNorm(6)
        LocalResponseNorm(2) MaxPool2d(2) AvgPool2d(3,2,1) AdaptiveAvgPool2d(1) AdaptiveMaxPool2d(2) LPPool2d(2,2)
        Upsample(scale_factor=2,mode='bilinear') UpsamplingNearest2d(8) PixelShuffle(2) ZeroPad2d(1) ReflectionPad2d(1)
        ConstantPad2d(1,2.0) Flatten() Unflatten(1,(2,2)) Unfold(2) Identity() Dropout(0.1) Dropout2d() ReLU(True)
        ReLU6() LeakyReLU(0.2) PReLU(4) ELU(2.0) SELU() GELU('tanh') SiLU() Mish() Hardswish() Hardsigmoid() Hardtanh()
        Sigmoid() Tanh() Softplus(2) Softmax(1) LogSoftmax(1) GLU() Threshold(0,1)
        Sequential(Linear(6,6,False),Sequential(ReLU()))""",
    ((2, 4, 6),): """Conv1d(4,2,3) BatchNorm1d(4) MaxPool1d(2) RNN(6,3,nonlinearity='relu') GRU(6,3,bias=False)
        LSTM(6,3,2,batch_first=True,bidirectional=True) TransformerEncoderLayer(6,2,8,activation='gelu')
        TransformerEncoder(TransformerEncoderLayer(6,2,8,activation=torch.tanh,batch_first=True),2)""",
    ((2, 6),): "LSTMCell(6,3) GRUCell(6,3) RNNCell(6,3)",
    ((-2, 3),): "Embedding(5,3,padding_idx=0) EmbeddingBag(5,3)",
    ((2, 4, 6),)
    * 2: "Transformer(6,2,1,1,8,batch_first=True) Bilinear(6,6,2) MSELoss() SmoothL1Loss() BCEWithLogitsLoss()",
    ((2, 4, 6),) * 3: "MultiheadAttention(6,2)",
    ((2, 5), (-2,)): "CrossEntropyLoss(label_smoothing=0.1) NLLLoss()",
}
CASES = [(source, shapes) for shapes, sources in LAYERS.items() for source in sources.split()]


def called(torch, module, shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(5, size=np.abs(x)) if x[0] < 0 else rng.standard_normal(x, np.float32) for x in shapes]
    return plain([module(*map(torch.tensor, inputs)), module.state_dict()])


def saved():
    import torch

    modules, file = [eval(source, vars(torch.nn) | {"torch": torch}).eval() for source, _ in CASES], io.BytesIO()
    torch.save(modules, file)
    return file.getvalue(), [called(torch, module, shapes) for module, (_, shapes) in zip(modules, CASES, strict=True)]


def loaded(content, library="torch"):
    torch = importlib.import_module(library)

    results = []
    for module, (_, shapes) in zip(torch.load(io.BytesIO(content), weights_only=False), CASES, strict=True):
        try:
            results.append(repr(module) and called(torch, module, shapes))
        except AttributeError as error:
            results.append(str(error))
    return results


@pytest.mark.large
@pytest.mark.parametrize(("writer", "reader"), [("real", "aliased"), ("aliased", "real"), ("real", "native")])
def test_a_pickled_layer_computes_the_same_in_the_other_library(writer, reader):
    require("torch")
    content, expected = getattr(interpreters, writer).call(saved)
    results = loaded(content, "autodiff") if reader == "native" else getattr(interpreters, reader).call(loaded, content)
    assert not [result for result in results if isinstance(result, str)]
    for (source, _), result, wanted in zip(CASES, results, expected, strict=True):
        difference(result, wanted, 1e-4, source)
