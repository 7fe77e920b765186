"""Kernels that pass once over memory: formulas, copies, reductions and lookups."""
