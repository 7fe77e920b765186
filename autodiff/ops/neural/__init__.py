"""The ops of neural networks. Only softmax is public here: `nn` checks the arguments of the rest, and loads them."""
