"""`__torch_function__`: subclasses of Tensor, other classes, and modes."""

import copy
import inspect
import pickle
import subprocess
import sys

import pytest

pytestmark = pytest.mark.aliased


def _metres():
    import torch

    return type("Metres", (torch.Tensor,), {})


def test_results_keep_the_class():
    import torch
    from torch.nn.functional import interpolate, pad

    Metres = _metres()
    plain = torch.rand(2, 3, 4, requires_grad=True)
    x = plain.as_subclass(Metres)
    results = [
        x + 1,
        1 - x,
        plain * x,
        plain.add(x),
        x[0],
        x.mT,
        x.data,
        x.sum(),
        torch.cat([plain, x]),
        pad(x, (1, 1)),
    ]
    results += [*x.max(1), *x.split(1), *x, interpolate(x, 2), torch.fft.rfft(x), torch.linalg.norm(x), x.double()]
    results += [torch.zeros_like(x), torch.rand_like(x), torch.sum(input=x), torch.where(plain > 0, plain, x), x == 1]
    assert [type(y) for y in results] == [Metres] * len(results), [type(y) for y in results]
    assert type(plain + 1) is type(x.as_subclass(torch.Tensor)) is type(torch.tensor(x.detach())) is torch.Tensor
    assert type(x.size()) is torch.Size and repr(Metres([1.0])).startswith("Metres([1.")
    (x * 2).sum().backward()
    assert plain.grad.eq(2).all()
    with pytest.raises(TypeError):
        x + plain.as_subclass(_metres())
    Finer = type("Finer", (Metres,), {})
    assert type(x + plain.as_subclass(Finer)) is Finer


def test_layers_keep_the_class():
    import torch
    from torch import nn

    Metres = _metres()
    image, sequence = torch.rand(2, 4, 8, 8).as_subclass(Metres), torch.rand(2, 4, 8).as_subclass(Metres)
    on_images = [nn.Conv2d(4, 4, 3), nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval()]
    on_images += [nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Dropout()]
    on_images += [nn.ReLU(), nn.GELU(), nn.PReLU(), nn.Flatten(), nn.Upsample(4), nn.ZeroPad2d(1), nn.Softmax(1)]
    on_sequences = [nn.Linear(8, 2), nn.LayerNorm(8), nn.RMSNorm(8), nn.TransformerEncoderLayer(8, 2, 8)]
    results = {layer: layer(image) for layer in on_images} | {layer: layer(sequence) for layer in on_sequences}
    results |= {layer: layer(sequence)[0] for layer in (nn.LSTM(8, 2), nn.GRU(8, 2))}
    results |= {layer: layer(sequence[0]) for layer in [nn.GRUCell(8, 2), nn.RNNCell(8, 2)]}
    results |= {layer: layer(sequence.long()) for layer in [nn.Embedding(2, 2)]}
    results |= {loss: loss(sequence, torch.rand(2, 4, 8)) for loss in (nn.MSELoss(), nn.CrossEntropyLoss())}
    lost = [layer for layer, y in results.items() if type(y) is not Metres]
    assert not lost, lost


def test_a_function_keeps_the_class_that_its_forward_gives():
    import torch

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, g: 2 * g)

    Metres, x = _metres(), torch.ones(1, requires_grad=True)
    (y := Double.apply(x.as_subclass(Metres))).backward()
    assert type(y) is Metres and x.grad.item() == 2


def test_an_override_sees_each_call_once():
    import torch

    class Logged(torch.Tensor):
        def __new__(cls, data, label):
            return torch.Tensor._make_subclass(cls, data)

        def __init__(self, data, label):
            self.label = label

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen = []
    x = Logged(torch.ones(2, 3), "a")
    for _ in range(300):  # enough for a call record
        del seen[:]
        torch.nn.functional.normalize(x), torch.stack([x, x]), x.add_(1), x.T
        assert seen == [torch.nn.functional.normalize, torch.stack, torch.Tensor.add_, torch.Tensor.T.__get__], seen
    with torch._C.DisableTorchFunctionSubclass():
        assert type(x + 1) is torch.Tensor and not torch.overrides.has_torch_function([x])
    assert torch.overrides.has_torch_function([x]) and x.label == "a"
    assert "eps" in inspect.signature(torch.nn.functional.normalize).parameters


def test_copies_keep_class_and_attributes():
    import torch

    globals()["Metres"] = Metres = type("Metres", (torch.Tensor,), {"__module__": __name__})
    x = Metres([1.0, 2.0])
    x.unit = "m"
    for other in (copy.copy(x), pickle.loads(pickle.dumps(x))):
        assert (type(other), other.unit, other.tolist()) == (Metres, "m", [1, 2])


def test_parameters():
    import torch
    from torch import nn

    class Tagged(nn.Parameter):
        def __new__(cls, data, tag):
            made = super().__new__(cls, data)
            made.tag = tag
            return made

    Metres, model = _metres(), nn.Module()
    model.a, model.b = Tagged(torch.ones(2), "t"), nn.Parameter(Metres([2.0, 3.0]))
    assert [type(p) for p in model.parameters()] == [Tagged, Metres] and model.a.tag == "t"
    assert type(model.a * 2) is torch.Tensor and not isinstance(model.b * 2, nn.Parameter)
    (model.a * model.b).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert (model.a.tolist(), model.b.tolist()) == ([-1, -2], [1, 2])


def test_modes_see_every_call_innermost_first():
    import torch

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((self, func))
            return torch.zeros(*args) if func is torch.ones else func(*args, **kwargs or {})

    seen = []
    with Mode() as outer, Mode() as inner:
        y = torch.exp(torch.ones(1))
    assert seen == [(inner, torch.ones), (outer, torch.zeros), (inner, torch.exp), (outer, torch.exp)], seen
    assert y.item() == torch.ones(1).item() == 1


FIRST_USE = """
import torch
code = torch.sum.__code__
class Unused(torch.Tensor): pass
with torch.overrides.BaseTorchFunctionMode():
    torch.ones(2).exp()
assert torch.sum.__code__ is code
class Like:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func
import os
for name, args in [("mean", [Like()]), ("add", [torch.ones(1), Like()]), ("exp", [Like()]), ("cat", [[Like()]])]:
    if not os.fork():
        os._exit(getattr(torch, name)(*args) is not getattr(torch, name))
    assert os.wait()[1] == 0, name
x = torch.ones(2)
x.__class__ = Unused
assert type(x.exp()) is Unused
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_nothing_is_armed_before_a_first_use_which_is_honoured():
    done = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True)
    assert not done.returncode, done.stderr
