"""What star imports give, and how modules print, against PyTorch."""

import pytest

from tests.interpreters import aliased, real

OBSOLETE = {"Container", "CrossMapLRN2d", "NLLLoss2d"}
LAYERS = """
    Linear(2,3,False) Bilinear(1,2,3) Conv2d(2,4,3) Conv1d(2,4,3,2,1,2,2,False,'reflect') Conv2d(1,1,1,padding='same')
    ConvTranspose2d(2,4,3,2,1,1) BatchNorm2d(3) InstanceNorm1d(3) LayerNorm(3) RMSNorm(3) GroupNorm(1,2) LSTM(2,3)
    GRU(2,3,2,False,True,0.5,True) RNN(2,3) RNNCell(2,3,nonlinearity='relu') LSTMCell(2,3) Embedding(4,2,0,1.0)
    EmbeddingBag(4,2) Dropout() Dropout2d(0.1) MaxPool2d(2) AvgPool2d(2) LPPool1d(2,2) ReLU() ReLU6(True)
    AdaptiveAvgPool2d((1,1)) ELU() LeakyReLU(0.2,True) RReLU() Hardtanh() Threshold(1,2) PReLU() GELU() Softplus()
    Softmax(1) Hardshrink() Hardswish() GLU() Flatten() Unflatten(1,(2,2)) Upsample(scale_factor=2.0) Upsample(4)
    PixelShuffle(2) ZeroPad2d(1) ConstantPad1d(1,2.0) ReflectionPad2d(1) Unfold(2) Fold(4,2) LocalResponseNorm(2)
    Tanh() MSELoss() CrossEntropyLoss() Identity() Sequential(Sigmoid(),ModuleList([SiLU(),SiLU()]))
"""


def printed():
    import torch

    class Mine(torch.nn.Module):
        def __init__(self, width=3):
            super().__init__()
            self.width = width

    return [repr(eval(layer, vars(torch.nn).copy())) for layer in LAYERS.split()] + [repr(Mine())]


def imported(*modules):
    names = {module: {} for module in modules}
    for module, namespace in names.items():
        exec(f"from {module} import *", namespace)
    return {module: set(namespace) for module, namespace in names.items()}


@pytest.mark.usefixtures("torch")
def test_modules_print_as_in_pytorch():
    assert aliased.call(printed) == real.call(printed)


@pytest.mark.usefixtures("torch")
def test_a_star_import_hides_no_name_that_pytorchs_would_leave():
    modules = "torch.nn", "torch.nn.functional", "torch.optim", "torch.utils.data"
    ours, theirs = aliased.call(imported, "torch", *modules), real.call(imported, *modules)
    for module in modules:
        assert ours[module] <= theirs[module] and len(ours[module]) > 0.6 * len(theirs[module]), module
    for module in "torch.nn", "torch.optim":
        assert {name for name in theirs[module] - ours[module] if name[0].isupper()} <= OBSOLETE
    assert {"Variable", "grad", "gradcheck"} <= aliased.call(imported, "torch.autograd")["torch.autograd"]
    assert {"tensor", "float32", "conv2d"} <= ours["torch"] and not {"random", "numpy", "grad"} & ours["torch"]
