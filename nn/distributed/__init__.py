"""What layers, losses and loaders know of the other ranks. `nn.parallel` builds training on it."""

from autodiff import marks

marks.library(__file__, trusted=True)
