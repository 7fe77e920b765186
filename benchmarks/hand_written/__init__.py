"""Models written as PyTorch's users write them, from functions and views. `torch` is the library of this process."""

import importlib
import os

torch = importlib.import_module(os.environ.get("BENCHMARK_LIBRARY", "autodiff"))
nn, F = torch.nn, torch.nn.functional
