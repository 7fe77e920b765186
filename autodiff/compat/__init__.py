"""PyTorch's paths and older spellings. Only this package and the facade reach `nn` and `optim`."""
