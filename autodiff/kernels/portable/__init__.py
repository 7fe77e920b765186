"""Functions for every device, written once over kernels of the registry.

Nearly every op calls one of them, often on a few numbers. So each does small NumPy arrays in place, before it asks the
registry, and again whatever a planner declines.
"""
