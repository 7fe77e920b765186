"""Functions of functions: gradients, forward mode, batching, and the check against finite differences."""
