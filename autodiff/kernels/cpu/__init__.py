"""The CPU back end: planners in Python, and kernels in Numba that run on explicit vectors."""
