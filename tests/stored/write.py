"""Files as each version wrote them, and what they hold.

`python tests/stored/write.py` adds those of today's versions. Run it once, when a version changes, and keep the rest.
"""

import contextlib
import itertools
from pathlib import Path

import numpy as np

import autodiff as ad
import nn
import optim
from autodiff.serialization import FORMAT_VERSION
from nn.data import DataLoader, TensorDataset
from nn.train.checkpoints import VERSION

FOLDER = Path(__file__).parent


def values():
    return {
        "tensors": [ad.arange(6.0).view(2, 3).T, ad.ones(2, requires_grad=True), ad.tensor(True), ad.zeros(0, 2)],
        "arrays": (np.array([1 + 2j]), np.array([3j], np.complex64), np.arange(3, dtype=np.uint8), np.float16(1.5)),
        (1, None): [2**70, -float("inf"), 1j, "é"],
    }


def narrow_floats():
    return {name: ad.tensor([[1.5, -0.0], [2**-20, float("inf")]], name) for name in ("bfloat16", "float16")}


def untrained(seed=0, lr=0.1, gamma=0.5):
    """A model, optimizer, scheduler and loader."""
    ad.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    optimizer = optim.Adam(model.parameters(), lr)
    x = ad.linspace(-1, 1, 16).view(8, 2)
    loader = DataLoader(TensorDataset(x, x.prod(1, keepdim=True)), 2, shuffle=True)
    return model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, gamma), loader


def listed(run):
    """The same run, on a list of batches."""
    return *run[:3], list(DataLoader(run[3].dataset, 2))


def fit(run, epochs=2, loss=nn.functional.mse_loss, **options):
    model, optimizer, scheduler, loader = run
    return nn.fit(model, loader, loss, optimizer, epochs, scheduler=scheduler, patience=5, progress=False, **options)


def stop_in_second_epoch(run, path):
    calls = itertools.count(1)

    def loss(output, y):
        if next(calls) == 7:
            raise InterruptedError
        return nn.functional.mse_loss(output, y)

    path.unlink(missing_ok=True)
    with contextlib.suppress(InterruptedError):
        fit(run, loss=loss, checkpoint=path, checkpoint_every=1)


if __name__ == "__main__":
    ad.save(values(), FOLDER / f"values-{FORMAT_VERSION}.safetensors")
    ad.save(narrow_floats(), FOLDER / f"narrow-{FORMAT_VERSION}.safetensors")
    nn.save(FOLDER / f"untrained-{VERSION}.safetensors", *untrained(), extra={"epoch": 0})
    stop_in_second_epoch(untrained(), FOLDER / f"fit-loader-{VERSION}.safetensors")
    stop_in_second_epoch(listed(untrained()), FOLDER / f"fit-list-{VERSION}.safetensors")
