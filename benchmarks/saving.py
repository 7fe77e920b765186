"""The peak memory that saving takes on top of what the run holds, as a share of the model's size; and its time.

It reads the peak of the resident set from /proc, and so needs Linux.
"""

import re
import tempfile
import time
from pathlib import Path

import autodiff as ad
import nn
import optim


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    job()
    return resident("VmHWM") - before, time.perf_counter() - start


if __name__ == "__main__":
    model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3)))
    optimizer, batches = optim.Adam(model.parameters()), [(ad.randn(2, 4096), ad.randn(2, 4096))]
    size = sum(4 * parameter.numel() for parameter in model.parameters())

    def fit(**options):
        nn.fit(model, batches, nn.functional.mse_loss, optimizer, progress=False, **options)

    fit(), fit()
    print(f"a model of {size / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            "nn.save, the model": lambda: nn.save(f"{folder}/model", model),
            "nn.save, with Adam": lambda: nn.save(f"{folder}/adam", model, optimizer),
            "a step of fit": fit,
            "a step of fit and its checkpoint": lambda: fit(checkpoint=f"{folder}/fit"),
            "ad.save(model.state_dict())": lambda: ad.save(model.state_dict(), f"{folder}/weights"),
        }
        for name, job in jobs.items():
            peak, seconds = measure(job)
            print(f"{name:34}{peak / size:6.2f}×{seconds:7.2f} s")
