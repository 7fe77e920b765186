"""Pickles as a release wrote them: `python tests/stored/write_pickles.py`, with that release on the path."""

import contextlib
import functools
import gzip
import pickle
from pathlib import Path

import autodiff as ad
import nn
import optim

NAMESPACES = (
    "ad ad.autograd ad.linalg ad.distributions nn nn.functional nn.utils nn.data nn.data.datasets nn.data.transforms"
)
NAMESPACES += " nn.ops nn.metrics optim optim.lr_scheduler"


def public(path):
    """The object at a dotted path such as "ad.linalg.qr"."""
    first, *rest = path.split(".")
    return functools.reduce(getattr, rest, {"ad": ad, "nn": nn, "optim": optim}[first])


def train(model, optimizer, scheduler):
    """The losses of three steps."""
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (model(ad.arange(4).view(2, 2)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    optimizer.zero_grad()
    return losses


def _run():
    ad.manual_seed(0)
    attention = nn.TransformerEncoderLayer(2, 1, 3, dropout=0.0, activation=nn.functional.gelu)
    last = nn.utils.weight_norm(nn.Linear(2, 1))
    model = nn.Sequential(nn.Embedding(4, 2), attention, nn.BatchNorm1d(2), last)
    optimizer = optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return model, optimizer, optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.02, 2, scale_fn=float)


def _public_names():
    """The pickle of each class and function that has one, by its public path."""
    found = {}
    for space in NAMESPACES.split():
        for name, value in vars(public(space)).items():
            is_ours = callable(value) and value.__module__.startswith(("autodiff", "nn", "optim"))
            if is_ours and not name.startswith(("_", "inner_paths")):
                with contextlib.suppress(pickle.PicklingError, AttributeError):
                    found[f"{space}.{name}"] = pickle.dumps(value, 0)
    return found


def _module_classes():
    """The classes of modules and of tensors, with those that have no public name."""
    nn.models.names()
    classes = [nn.Module, ad.Tensor]
    for cls in classes:
        classes += cls.__subclasses__()
    leaves = [cls for cls in classes if cls.__name__[0] != "_" or not cls.__subclasses__()]
    return {pickle.dumps(cls, 0): cls.__name__ for cls in leaves}


if __name__ == "__main__":
    stored = {"names": _public_names(), "classes": _module_classes()}
    train(*(run := _run()))
    tensors = ad.arange(6.0).view(2, 3).T, nn.Parameter(ad.ones(2)), ad.tensor([[1, 5]]).max(1), ad.ones(2, 3).size()
    stored |= {"tensors": pickle.dumps(tensors), "run": pickle.dumps(run), "losses": train(*run)}
    Path(__file__).with_name(f"pickles-{ad.__version__}.gz").write_bytes(gzip.compress(pickle.dumps(stored), mtime=0))
