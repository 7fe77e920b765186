"""NumPy's functions on tensors, with NumPy's meanings. `calls` and its tables load on first use."""
