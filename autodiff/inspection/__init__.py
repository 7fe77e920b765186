"""Looking at tensors, graphs and running code. Everything here loads on first use."""
