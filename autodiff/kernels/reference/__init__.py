"""Plain NumPy forms of the kernels, with the same names and arguments: the oracle that back ends are tested against."""
