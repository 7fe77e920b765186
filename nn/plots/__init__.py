"""Plots of training, of layers and of optimizers. Each is a picture in a notebook, and prints as text.

Pictures need the `plots` extra; the text does not.
"""

from .annotations import annotated
from .base import Plot
from .curves import history
from .images import feature_maps, filters
from .layers import activations, gradient_flow
from .trajectories import optimizer_paths

__all__ = ["Plot", "activations", "annotated", "feature_maps", "filters", "gradient_flow", "history", "optimizer_paths"]
