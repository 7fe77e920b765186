"""NumPy's functions on tensors, with NumPy's meanings. `dispatch` and its tables load on first use."""
