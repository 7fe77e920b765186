"""The ops of neural networks. `nn.functional` checks their arguments, and is what loads all of them but softmax."""
