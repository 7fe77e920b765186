"""The ops of neural networks, each with kernels of its own. `nn.functional` checks their arguments."""
