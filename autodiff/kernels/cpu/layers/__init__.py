"""The kernels of the other layers."""
