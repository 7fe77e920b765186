"""`numpy.random` itself. A draw is a constant: write `mean + scale * randn(n)` for one that has a gradient."""

from numpy.random import *  # noqa: F403
