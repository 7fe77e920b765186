"""The kernels' NumPy forms: what runs where no entry of the registry does, and what back ends are tested against."""
