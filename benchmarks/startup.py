"""Seconds from starting Python to the end of a first CNN step, beside PyTorch's to import and build an optimizer.

It also times the compilation of a new elementwise formula.
"""

import os
import subprocess
import sys
import tempfile
import time

OURS = """
import autodiff as ad, nn, optim
def block(a, b): return nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)
model = nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 49, 10))
optimizer = optim.Adam(model.parameters())
nn.functional.cross_entropy(model(ad.randn(32, 1, 28, 28)), ad.randint(10, (32,))).backward()
optimizer.step()
"""
FORMULAS = """
import statistics, time
import autodiff as ad
x, times = ad.rand(100_000), []
for function in (ad.exp, ad.log, ad.tanh, ad.sin, ad.erf, ad.sqrt, ad.sigmoid):
    formula = ad.elementwise(x=lambda g: g)(lambda x: function(x * x + 1) / (x + 2))
    start = time.perf_counter()
    formula(x)
    times.append(time.perf_counter() - start)
print(f"\\nThe first call of a new formula takes {statistics.median(times) * 1e3:.0f} ms.")
"""
THEIRS = "import torch; torch.optim.Adam(torch.nn.Linear(1, 1).parameters())"


def seconds(script, **environment):
    # An installed package has its bytecode, so a checkout must be let write its own.
    environment = os.environ | environment | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (seconds(OURS, TAPEGRAD_CACHE=cache) for _ in range(4))
    theirs = min(seconds(THEIRS) for _ in range(3))
    print("| Start | Seconds | Share of PyTorch's |\n|---|---|---|")
    for name, value in {"Warm cache": min(warm), "Empty cache": cold, "PyTorch": theirs}.items():
        print(f"| {name} | {value:.2f} | {value / theirs:.2f} |", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        seconds(FORMULAS, TAPEGRAD_CACHE=cache)
